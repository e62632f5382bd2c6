"""From stages to a built program: one source text for them all, with its binary kept on disk."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from graphc.backends import disk_cache
from graphc.backends.opencl.builders import Builders
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.launcher import Launcher
from graphc.backends.opencl.plain import PlainLauncher, built
from graphc.backends.opencl.printer import PREAMBLE, Printer
from graphc.backends.opencl.template import Stage
from graphc.errors import DeviceError

Rewrite = Callable[[bytes], bytes]
Functions = Callable[[str], Any]


class Source(NamedTuple):
    name: str
    text: str


@lru_cache(maxsize=1024)
def source_of(stage: Stage) -> Source:
    hardware, template = stage.setting.hardware, stage.written
    # NVIDIA's driver gives more local memory than it reports.
    lacks_memory = template.k.local_bytes > hardware.local_bytes and hardware.capability is None
    if lacks_memory or stage.group_size > hardware.group_size:
        raise DeviceError(
            f"a kernel needs work-groups of {stage.group_size} with {template.k.local_bytes:,} bytes of "
            f"local memory, but {hardware.name} allows {hardware.group_size} and {hardware.local_bytes:,}"
        )
    # A CPU's compiler is slow enough without unrolling, and gains little by it.
    printer = Printer(stage.function, template.read_only, unrolls=hardware.is_gpu)
    if 8 * len(printer.parameters) > hardware.argument_bytes:
        raise DeviceError(
            f"a kernel takes {8 * len(printer.parameters)} bytes of arguments, "
            f"but {hardware.name} allows {hardware.argument_bytes}"
        )
    text = "\n".join([f"({', '.join(printer.parameters)}) {{", *printer.body, "}", ""])
    head = f"kernel __attribute__((reqd_work_group_size({stage.group_size}, 1, 1)))\nvoid "
    name = "k" + hashlib.sha256((head + text).encode()).hexdigest()[:16]
    return Source(name, head + name + text)


class Compiler:
    def __init__(
        self, context: cl.Context, hardware: Hardware, launcher: Launcher, builders: Builders
    ) -> None:
        self._context, self._hardware, self._launcher, self._builders = context, hardware, launcher, builders

    def build(self, sources: Iterable[Source], rewrite: Rewrite | None = None) -> tuple[Functions, bool]:
        """The program, and whether the driver's compiler had to run."""
        sources, hardware = sorted(set(sources)), self._hardware
        text = "\n".join([PREAMBLE, *(source.text for source in sources)])
        rewriter = "" if rewrite is None else rewrite.__qualname__
        key = disk_cache.key_for(
            self._launcher.name, hardware.name, hardware.driver, *hardware.build_options, rewriter, text
        )
        if (program := self._cached(key, text)) is not None:
            return program, False
        with self._builders.turn() as is_elsewhere:
            if not is_elsewhere:
                return self._compiled(key, text, rewrite), True
            self._builders.build(sources, rewrite)
            if disk_cache.read(key) is None:
                self._builders.dismiss()
        return self._cached(key, text) or self._compiled(key, text, rewrite), True

    def _cached(self, key: str, text: str) -> Functions | None:
        if (binary := disk_cache.read(key)) is not None:
            with suppress(cl.Error, DeviceError):  # a driver may turn down its own old binary
                return self._launcher.load(binary or text)
        return None

    def _compiled(self, key: str, text: str, rewrite: Rewrite | None) -> Functions:
        launcher = self._launcher
        try:
            program = built(self._context, self._hardware, text)
            binary = b"" if self._hardware.keeps_binaries else bytes(program.binaries[0])
            if isinstance(launcher, PlainLauncher) and rewrite is None:
                functions = launcher.functions_of(program)
            else:
                binary = launcher.finished(rewrite(binary) if rewrite else binary)
                functions = launcher.load(binary)
        except cl.Error as error:
            raise self._failure(text, str(error)) from None
        disk_cache.write(key, binary)
        return functions

    def _failure(self, text: str, log: str) -> DeviceError:
        folder = Path(tempfile.mkdtemp(prefix="graphc-build-"))
        (folder / "source.cl").write_text(text)
        (folder / "build.log").write_text(log)
        lines = log.splitlines()
        reason = next((line for line in lines if "error" in line), lines[0]).strip()
        return DeviceError(
            f"{self._hardware.name} could not build a kernel: {reason}; its source and log are in {folder}"
        )
