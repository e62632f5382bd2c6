"""A plan's kernels, each lowered by the best tier that takes it, and built."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from graphc.backends.opencl.compiler import Compiler, source_of
from graphc.backends.opencl.template import Lowering, Setting, Stage, Tier
from graphc.errors import DeviceError
from graphc.ir.dtypes import DType
from graphc.schedule.kernels import Kernel
from graphc.schedule.plan import Plan

# A kernel, and whether it must hold back after a failed check.
_Case = tuple[Kernel, bool]


@dataclass(frozen=True, eq=False)
class Routine:
    kernel: Kernel
    lowering: Lowering
    functions: dict[Stage, Any]  # as the launcher has loaded them


class Routines(NamedTuple):
    of_launch: list[Routine]
    index_dtype: DType
    compiled: bool


@lru_cache(maxsize=512)
def _lowered(tier: Tier, kernel: Kernel, setting: Setting) -> Lowering | None:
    return tier.lower(kernel, setting)


class RoutineBuilder:
    def __init__(self, compiler: Compiler, tiers: Sequence[Tier]) -> None:
        self._compiler, self.tiers = compiler, tiers
        self._warned: set[Tier] = set()

    def build(self, plan: Plan, setting: Setting) -> Routines:
        cases = [(launch.kernel, launch.writes_state and bool(plan.graph.checks)) for launch in plan.launches]
        routines: dict[_Case, Routine] = {}
        compiled = False
        for tier in self.tiers:
            pending = [case for case in dict.fromkeys(cases) if case not in routines]
            try:
                compiled |= self._add_tier(tier, pending, setting, routines)
            except DeviceError as error:
                if tier is self.tiers[-1]:
                    raise
                if tier not in self._warned:
                    self._warned.add(tier)
                    warnings.warn(
                        f"using slower kernels than the {tier.name} tier's: {error}",
                        RuntimeWarning,
                        stacklevel=2,
                    )
        return Routines([routines[case] for case in cases], setting.index_dtype, compiled)

    def _add_tier(
        self, tier: Tier, cases: Sequence[_Case], setting: Setting, routines: dict[_Case, Routine]
    ) -> bool:
        lowerings = {case: _lowered(tier, case[0], replace(setting, is_guarded=case[1])) for case in cases}
        taken = {case: lowering for case, lowering in lowerings.items() if lowering}
        if not taken:
            return False
        sources = {
            case: {stage: source_of(stage) for stage in lowering.stages} for case, lowering in taken.items()
        }
        # Each program costs a fixed time, which only tensor-core kernels dwarf: they are built singly.
        batches = [list(taken)] if tier is self.tiers[-1] else [[case] for case in taken]

        def built(batch: list[_Case]) -> tuple[Callable[[str], Any], bool]:
            return self._compiler.build(
                (source for case in batch for source in sources[case].values()), tier.rewrite_binary
            )

        with ThreadPoolExecutor() as threads:
            programs = list(threads.map(built, batches))
        for batch, (function, _) in zip(batches, programs):
            for case in batch:
                functions = {stage: function(source.name) for stage, source in sources[case].items()}
                routines[case] = Routine(case[0], taken[case], functions)
        return any(compiled for _, compiled in programs)
