"""From stages to loaded programs, whose binaries are kept on disk."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyopencl as cl

from graphc.backends import disk_cache
from graphc.backends.opencl.build_processes import BuildProcesses
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.launcher import Launcher
from graphc.backends.opencl.nvidia.errata import REPLACEMENTS, without_misassembled
from graphc.backends.opencl.plain import PlainLauncher, built
from graphc.backends.opencl.printer import PREAMBLE, Printer
from graphc.backends.opencl.template import Stage
from graphc.errors import DeviceError

Rewrite = Callable[[bytes], bytes]
Functions = Callable[[str], Any]

_PATIENCE = 180  # seconds, for another process
_UNFINISHED = "exit; //unfinished"


class KernelSource(NamedTuple):
    name: str
    text: str


@lru_cache(maxsize=1024)
def source_of(stage: Stage) -> KernelSource:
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
    return KernelSource(name, head + name + text)


class Program:
    """Some kernels, which are built together. `Compiler.finish` loads them, unless the cache had them."""

    def __init__(self, key: str, text: str, rewrite: Rewrite | None) -> None:
        self.key, self.text, self.rewrite = key, text, rewrite
        self.functions: Functions | None = None
        self.elsewhere: Future[bytes | None] | None = None  # None after a cache hit


class Compiler:
    def __init__(
        self, context: cl.Context, hardware: Hardware, launcher: Launcher, processes: BuildProcesses
    ) -> None:
        self._context, self._hardware, self._launcher, self._processes = (
            context,
            hardware,
            launcher,
            processes,
        )

    def start(
        self, sources: Iterable[KernelSource], rewrite: Rewrite | None = None, following: int = 0
    ) -> Program:
        """`following` more programs are to come."""
        hardware, text = self._hardware, "\n".join([PREAMBLE, *(x.text for x in sorted(set(sources)))])
        edits = repr(REPLACEMENTS), "" if rewrite is None else rewrite.__qualname__
        key = disk_cache.key_for(
            self._launcher.name, hardware.name, hardware.driver, *hardware.build_options, *edits, text
        )
        program = Program(key, text, rewrite)
        program.functions = self.cached(key)
        if program.functions is None:
            self._processes.expect(1 + following)
            program.elsewhere = self._processes.offer(text, rewrite)
        return program

    def _load(self, kept: bytes) -> Functions:
        return self._launcher.load(kept.decode() if self._hardware.keeps_binaries else kept)

    def cached(self, key: str) -> Functions | None:
        if binary := disk_cache.read(key):
            with suppress(cl.Error, DeviceError):  # a driver may turn down its own old binary
                return self._load(binary)
        return None

    def finish(self, program: Program) -> Functions:
        if program.functions is None:
            assert program.elsewhere is not None
            binary = None
            with suppress(TimeoutError):
                binary = None if program.elsewhere.cancel() else program.elsewhere.result(_PATIENCE)
            if binary is None:
                binary, program.functions = self.compile(program.text, program.rewrite)
            else:
                program.functions = self._load(binary)
            disk_cache.write(program.key, binary)
        return program.functions

    def compile(self, text: str, rewrite: Rewrite | None) -> tuple[bytes, Functions]:
        """What the cache keeps, and the loaded program."""
        launcher, hardware = self._launcher, self._hardware
        gives_ptx = hardware.capability is not None and not hardware.keeps_binaries
        try:
            if isinstance(launcher, PlainLauncher) and rewrite is None and not gives_ptx:
                program = built(self._context, hardware, text)
                binary = text.encode() if hardware.keeps_binaries else bytes(program.binaries[0])
                return binary, launcher.functions_of(program)
            # The driver assembles the PTX that it makes, which is wasted on any that is yet to be changed.
            draft = re.sub(
                r"^void k\w+\(.*\{$", rf'\g<0> __asm__ volatile("{_UNFINISHED}");', text, flags=re.MULTILINE
            )
            binary = bytes(built(self._context, hardware, draft).binaries[0]).replace(
                _UNFINISHED.encode(), b""
            )
            binary = without_misassembled(binary)
            binary = launcher.finished(rewrite(binary) if rewrite else binary)
            return binary, launcher.load(binary)
        except cl.Error as error:
            raise self._failure(text, str(error)) from None

    def _failure(self, text: str, log: str) -> DeviceError:
        folder = Path(tempfile.mkdtemp(prefix="graphc-build-"))
        (folder / "source.cl").write_text(text, "utf-8")
        (folder / "build.log").write_text(log, "utf-8")
        lines = log.splitlines()
        reason = next((line for line in lines if "error" in line), lines[0]).strip()
        return DeviceError(
            f"{self._hardware.name} could not build a kernel: {reason}; its source and log are in {folder}"
        )
