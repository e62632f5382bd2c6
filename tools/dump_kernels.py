"""Write the source of every kernel of a fixed set of programs, for every target, or compare two such folders.

    python tools/dump_kernels.py before
    python tools/dump_kernels.py after --compare before
    python tools/dump_kernels.py hopper --targets wgmma --programs 'attention-*' --assemble

Nothing is run, so no target's hardware is needed.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))
from graphc import backends
from graphc.backends.interface import Device
from graphc.backends.llvm import device as cpu
from graphc.backends.llvm.host import host_for
from graphc.backends.llvm.printer import Printer
from graphc.backends.opencl.compiler import source_of
from graphc.backends.opencl.device import target_for
from graphc.backends.opencl.printer import PREAMBLE
from graphc.backends.opencl.template import Setting
from graphc.backends.opencl.tiers import tiers_for
from graphc.ir import dtypes
from graphc.runtime.compilation import compiled
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.tensors.storage import HOST
from tests.backends.nvidia.emulator.device import h100
from tools import offline_ptx
from tools.sample_programs import SAMPLES


class Recorder(Device):
    """A device that keeps the source of the kernels that it is asked to build."""

    name, memory = "recorder", HOST
    target: Target
    suffix: str
    preamble = ""
    numbered: str  # a pattern for the names whose numbers mean nothing

    def sources(self, plan: Plan) -> Iterator[str]:
        raise NotImplementedError

    def build(self, plan: Plan) -> object:
        self._found += self.sources(plan)
        return SimpleNamespace(compiled=False)

    def text_of(self, program: str) -> str:
        self._found: list[str] = []
        compiled.cache_clear()
        open_named = backends._open
        with mock.patch.object(
            backends, "_open", lambda name: self if name == self.name else open_named(name)
        ):
            SAMPLES[program](device=self.name)
        sources = dict.fromkeys(map(self._renumbered, self._found))
        named = (re.sub(r"\bk[0-9a-f]{16}\b", f"kernel{at:02}", text) for at, text in enumerate(sources))
        return "\n".join([self.preamble, *named])

    def _renumbered(self, source: str) -> str:
        """So that a value which is made and never used changes nothing."""
        numbers: dict[str, int] = {}
        return re.sub(self.numbered, lambda found: f"v{numbers.setdefault(found[0], len(numbers))}", source)


class Cpu(Recorder):
    suffix, numbered = ".ll", r"(?<=%)v\d+"

    def __init__(self, triple: str, model: str, features: str) -> None:
        self._host = host_for(f"{triple}-unknown-linux-gnu", model, features)
        self.target = cpu.CpuDevice(self._host).target

    def sources(self, plan: Plan) -> Iterator[str]:
        kernels = dict.fromkeys(launch.kernel for launch in plan.launches)
        functions = [cpu.lower(kernel, self._host).function for kernel in kernels]
        for function in functions:
            printer = Printer(function)
            functions += [callee for callee in printer.callees.values() if callee not in functions]
            yield printer.text


class OpenCL(Recorder):
    suffix, numbered, preamble = ".cl", r"(?<![\w.])v\d+", PREAMBLE

    def __init__(self, tier: str) -> None:
        hardware = h100(units=132)
        self._hardware = replace(hardware, capability=None) if tier == "portable" else hardware
        self._tiers, self.target = tiers_for(self._hardware, tier), target_for(self._hardware)

    def sources(self, plan: Plan) -> Iterator[str]:
        cases = ((launch.kernel, launch.writes_state and bool(plan.graph.checks)) for launch in plan.launches)
        for kernel, guarded in dict.fromkeys(cases):
            is_replayed = self._hardware.capability is not None
            setting = Setting(self._hardware, dtypes.int32, is_replayed=is_replayed, is_guarded=guarded)
            lowering = next(filter(None, (tier.lower(kernel, setting) for tier in self._tiers)))
            yield from (source_of(stage).text for stage in lowering.stages)


_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512vnni,+avx512bf16"
NVIDIA = ("wgmma", "mma")
TARGETS = {
    "avx2": partial(Cpu, "x86_64", "haswell", _AVX2),
    "avx512": partial(Cpu, "x86_64", "znver4", _AVX512),
    "amx": partial(Cpu, "x86_64", "sapphirerapids", f"{_AVX512},+amx-tile,+amx-int8,+amx-bf16"),
    "neon": partial(Cpu, "aarch64", "neoverse-v1", "+neon,+dotprod,+bf16"),
    **{tier: partial(OpenCL, tier) for tier in ("portable", *NVIDIA)},
}


def dump(folder: Path, target: str, programs: list[str]) -> Iterator[Path]:
    recorder = TARGETS[target]()
    (folder / target).mkdir(parents=True, exist_ok=True)
    for program in programs:
        path = folder / target / (program + recorder.suffix)
        path.write_text(recorder.text_of(program))
        yield path


def print_usage(path: Path) -> None:
    ptx = offline_ptx.to_ptx(path.read_text())
    path.with_suffix(".ptx").write_text(ptx)
    for usage in offline_ptx.assemble(ptx):
        print(
            f"{path.parent.name}/{path.stem} {usage.kernel}: {usage.registers} registers, "
            f"{usage.spilled_bytes} bytes spilled, {usage.shared_bytes:,} bytes shared",
            *usage.warnings,
            sep="\n  ",
        )


def differences(old: Path, new: Path, targets: list[str], patterns: list[str]) -> tuple[int, list[str]]:
    """How many files there are in the two, and a line for each that is not the same in both."""
    names = {
        path.relative_to(folder)
        for folder in (old, new)
        for path in folder.glob("*/*.[cl]l")
        if path.parent.name in targets and any(fnmatch(path.stem, pattern) for pattern in patterns)
    }
    lines = []
    for name in sorted(names):
        if missing := [folder for folder in (old, new) if not (folder / name).exists()]:
            lines.append(f"{name}: not in {missing[0]}")
            continue
        before, after = ((folder / name).read_text().splitlines() for folder in (old, new))
        if before != after:
            pairs = enumerate(zip(before, after), 1)
            first = next((at for at, (a, b) in pairs if a != b), min(len(before), len(after)) + 1)
            lines.append(f"{name}: differs from line {first}; {len(before)} lines became {len(after)}")
    return len(names), lines


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--programs", nargs="+", default=["*"], metavar="PATTERN")
    parser.add_argument("--assemble", action="store_true", help="print NVIDIA kernels' registers and spills")
    parser.add_argument("--compare", type=Path, metavar="OLD", help="fail if this folder has other kernels")
    parser.add_argument("--no-dump", action="store_true", help="compare the folder as it is")
    options = parser.parse_args(arguments)
    programs = [name for name in SAMPLES if any(fnmatch(name, pattern) for pattern in options.programs)]
    if not programs:
        parser.error(
            f"no program matches; besides op-*, there are {', '.join(n for n in SAMPLES if n[:3] != 'op-')}"
        )
    for target in [] if options.no_dump else options.targets:
        for path in dump(options.folder, target, programs):
            if options.assemble and target in NVIDIA:
                print_usage(path)
    if options.compare is None:
        return 0
    count, lines = differences(options.compare, options.folder, options.targets, options.programs)
    print(*lines, f"{len(lines)} of {count} files differ", sep="\n")
    return int(bool(lines) or not count)


if __name__ == "__main__":
    sys.exit(main())
