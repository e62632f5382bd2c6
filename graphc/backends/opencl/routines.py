"""A plan's kernels, each lowered by the best tier that takes it, and built."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from graphc.backends.opencl.compiler import Compiler, KernelSource, Program, source_of
from graphc.backends.opencl.hardware import Hardware
from graphc.backends.opencl.template import Lowering, Setting, Stage, Tier, Tuning
from graphc.errors import DeviceError
from graphc.ir.dtypes import DType
from graphc.schedule.kernels import Kernel
from graphc.schedule.plan import Plan

_Case = tuple[Kernel, Setting]
Tuned = Callable[[Kernel], tuple[Tuning, ...]]
# Where a case's functions are in the cache: its tier's name, and each stage's key and function name.
Whereabouts = tuple[str, list[tuple[str, str]]]


@dataclass(frozen=True, eq=False)
class Routine:
    kernel: Kernel
    lowering: Lowering
    functions: dict[Stage, Any]  # as the launcher has loaded them
    whereabouts: Whereabouts


class Routines(NamedTuple):
    of_launch: list[Routine]
    index_dtype: DType
    compiled: bool


class _Refused(Exception):
    def __init__(self, tier: Tier, error: DeviceError) -> None:
        self.tier, self.error = tier, error


@contextmanager
def _blaming(tier: Tier) -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        raise _Refused(tier, error) from None


@lru_cache(maxsize=512)
def _lowered(tier: Tier, kernel: Kernel, setting: Setting) -> Lowering | None:
    return tier.lower(kernel, setting)


def _cases(plan: Plan, setting: Setting, tuned: Tuned) -> list[_Case]:
    @cache
    def case(kernel: Kernel, is_guarded: bool) -> _Case:
        return kernel, replace(setting, is_guarded=is_guarded, tuned=tuned(kernel))

    return [case(x.kernel, x.writes_state and bool(plan.graph.checks)) for x in plan.launches]


def _batches(lowerings: Sequence[Lowering], is_portable: bool, hardware: Hardware) -> list[Sequence[Stage]]:
    """The stages that share a program. Each program costs a fixed time, which on a CPU is long."""
    if not hardware.is_gpu:
        return [[stage for lowering in lowerings for stage in lowering.stages]]
    if is_portable:
        return [lowering.stages for lowering in lowerings]
    return [[stage] for lowering in lowerings for stage in lowering.stages]


class RoutineBuilder:
    def __init__(self, compiler: Compiler, tiers: Sequence[Tier]) -> None:
        self._compiler, self.tiers = compiler, tiers
        self._warned: set[Tier] = set()

    def build(self, plan: Plan, setting: Setting, tuned: Tuned) -> Routines:
        cases, tiers = _cases(plan, setting, tuned), list(self.tiers)
        while True:
            try:
                routines, compiled = self._build(list(dict.fromkeys(cases)), tiers, setting.hardware)
                return Routines([routines[case] for case in cases], setting.index_dtype, compiled)
            except _Refused as refusal:
                if refusal.tier is tiers[-1]:
                    raise refusal.error from None
                tiers.remove(refusal.tier)
                if refusal.tier not in self._warned:
                    self._warned.add(refusal.tier)
                    message = f"using slower kernels than the {refusal.tier.name} tier's: {refusal.error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _build(
        self, cases: Sequence[_Case], tiers: Sequence[Tier], hardware: Hardware
    ) -> tuple[dict[_Case, Routine], bool]:
        taken = {
            case: next((tier, lowering) for tier in tiers if (lowering := _lowered(tier, *case)))
            for case in cases
        }
        batches = [
            (tier, batch)
            for tier in tiers
            for batch in _batches(
                [x for own, x in taken.values() if own is tier], tier is tiers[-1], hardware
            )
            if batch
        ]
        programs: dict[tuple[KernelSource, ...], tuple[Tier, Program]] = {}
        program_of: dict[Stage, Program] = {}
        try:
            for number, (tier, batch) in enumerate(batches):
                with _blaming(tier):
                    if (sources := tuple(map(source_of, batch))) not in programs:
                        following = len(batches) - number - 1
                        programs[sources] = (
                            tier,
                            self._compiler.start(sources, tier.rewrite_binary, following),
                        )
                    program_of |= dict.fromkeys(batch, programs[sources][1])
            # This process takes the longest that no other has begun, and waits for those last.
            longest_first = sorted(programs.values(), key=lambda pair: -len(pair[1].text))
            for waits in (False, True):
                for tier, program in longest_first:
                    if waits or not (program.elsewhere and program.elsewhere.running()):
                        with _blaming(tier):
                            self._compiler.finish(program)
        finally:
            for _, program in programs.values():
                if program.elsewhere:
                    program.elsewhere.cancel()
        routines = {}
        for case, (tier, lowering) in taken.items():
            names = {stage: source_of(stage).name for stage in lowering.stages}
            functions = {
                stage: self._compiler.finish(program_of[stage])(name) for stage, name in names.items()
            }
            places = [(program_of[stage].key, name) for stage, name in names.items()]
            routines[case] = Routine(case[0], lowering, functions, (tier.name, places))
        return routines, any(program.elsewhere for _, program in programs.values())

    def restore(self, plan: Plan, setting: Setting, tuned: Tuned, found: Sequence[Whereabouts]) -> Routines:
        """What `build` once gave, with no function written. `found` has an entry for each launch."""
        cases, routines = _cases(plan, setting, tuned), dict[_Case, Routine]()
        tiers, cached = {tier.name: tier for tier in self.tiers}, cache(self._compiler.cached)
        for case, (tier, places) in dict(zip(cases, found)).items():
            lowering, functions = _lowered(tiers[tier], *case), {}
            assert lowering is not None
            for stage, (key, name) in zip(lowering.stages, places, strict=True):
                if (program := cached(key)) is None:
                    raise DeviceError("a kernel has left the cache")
                functions[stage] = program(name)
            routines[case] = Routine(case[0], lowering, functions, (tier, places))
        return Routines([routines[case] for case in cases], setting.index_dtype, compiled=False)
