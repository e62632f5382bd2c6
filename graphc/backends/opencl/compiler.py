"""From stages to a built program: one source text for them all, with its binary kept on disk."""

from __future__ import annotations

import hashlib
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from graphc.backends import disk_cache
from graphc.backends.opencl.builders import Builders
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.printer import PREAMBLE, Printer
from graphc.backends.opencl.template import Stage
from graphc.errors import DeviceError
from graphc.ir.graph import NO_FAULT

Rewrite = Callable[[bytes], bytes]

_building = threading.Lock()


class Source(NamedTuple):
    name: str
    text: str


@lru_cache(maxsize=1024)
def source_of(stage: Stage, hardware: Hardware, guarded: bool) -> Source:
    """A `guarded` function also takes the run's checks and their number, and does nothing after a fault."""
    # NVIDIA's driver gives more local memory than it reports.
    lacks_memory = stage.local_bytes > hardware.local_bytes and hardware.capability is None
    if lacks_memory or stage.group_size > hardware.group_size:
        raise DeviceError(
            f"a kernel needs work-groups of {stage.group_size} with {stage.local_bytes:,} bytes of local "
            f"memory, but {hardware.name} allows {hardware.group_size} and {hardware.local_bytes:,}"
        )
    # A CPU's compiler is slow enough without unrolling, and gains little by it.
    printer = Printer(stage.function, stage.read_only, unrolls=hardware.is_gpu)
    parameters, body = printer.parameters, printer.body
    if guarded:
        parameters = [*parameters, "global const long *checks", "int check_count"]
        body = [
            "  bool is_sound = true;",
            "  for (int at = 0; at < check_count; at++)",
            f"    is_sound &= checks[at * {hardware.buffer_alignment // 8}] == (long){NO_FAULT % 2**64}UL;",
            "  if (!is_sound) return;",
            *body,
        ]
    if 8 * len(parameters) > hardware.argument_bytes:
        raise DeviceError(
            f"a kernel takes {8 * len(parameters)} bytes of arguments, "
            f"but {hardware.name} allows {hardware.argument_bytes}"
        )
    text = "\n".join([f"({', '.join(parameters)}) {{", *body, "}", ""])
    head = f"kernel __attribute__((reqd_work_group_size({stage.group_size}, 1, 1)))\nvoid "
    name = "k" + hashlib.sha256((head + text).encode()).hexdigest()[:16]
    return Source(name, head + name + text)


class Compiler:
    def __init__(self, context: cl.Context, hardware: Hardware, builders: Builders) -> None:
        self._context, self._hardware, self._builders = context, hardware, builders
        self._options = [
            "-cl-std=CL1.2",
            "-w",  # NVIDIA's compiler counts its warnings on the user's stderr
            *["-DON_A_CPU"] * (not hardware.is_gpu),
            *["-DON_NVIDIA"] * (hardware.capability is not None),
            *["-cl-fp32-correctly-rounded-divide-sqrt"] * hardware.rounds_correctly,
        ]

    def build(self, sources: Iterable[Source], rewrite: Rewrite | None = None) -> tuple[cl.Program, bool]:
        """The program, and whether the driver's compiler had to run."""
        sources = sorted(set(sources))
        text = "\n".join([PREAMBLE, *(source.text for source in sources)])
        rewriter = "" if rewrite is None else rewrite.__qualname__
        key = disk_cache.key_for(
            "opencl", self._hardware.name, self._hardware.driver, *self._options, rewriter, text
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

    def _cached(self, key: str, text: str) -> cl.Program | None:
        if (binary := disk_cache.read(key)) is not None:
            with suppress(cl.Error):  # a driver may turn down its own old binary; the source still builds
                return self._built(binary or text)
        return None

    def _compiled(self, key: str, text: str, rewrite: Rewrite | None) -> cl.Program:
        try:
            program = self._built(text)
            if rewrite is not None:
                program = self._built(rewrite(bytes(program.binaries[0])))
        except cl.Error as error:
            raise self._failure(text, str(error)) from None
        disk_cache.write(key, b"" if self._hardware.keeps_binaries else bytes(program.binaries[0]))
        return program

    def _built(self, code: str | bytes) -> cl.Program:
        context = self._context
        program = (
            cl.Program(context, code)
            if isinstance(code, str)
            else cl.Program(context, context.devices, [code])
        )
        # pyopencl warns of whatever a driver prints. The filter is the process's, so threads take turns.
        with _building, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program.build(self._options, cache_dir=False)  # type: ignore[arg-type]
        return program

    def _failure(self, text: str, log: str) -> DeviceError:
        folder = Path(tempfile.mkdtemp(prefix="graphc-build-"))
        (folder / "source.cl").write_text(text)
        (folder / "build.log").write_text(log)
        lines = log.splitlines()
        reason = next((line for line in lines if "error" in line), lines[0]).strip()
        return DeviceError(
            f"{self._hardware.name} could not build a kernel: {reason}; its source and log are in {folder}"
        )
