"""One graph on one set of values, with any choice of optimizations, against the unoptimized run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from graphc.backends.interface import Device
from graphc.errors import IndexRangeError, LimitError, LinAlgError, NaNError, ShapeError
from graphc.ir.dtypes import Array
from graphc.locks import cached_property
from graphc.passes.trace import Trace
from graphc.program.definition import Definition
from graphc.program.options import Optimizations
from graphc.program.rehearsal import Draws, Rehearsal, Result, results_of, tolerances
from graphc.program.rules import apply_rules
from graphc.program.variants import Variants
from graphc.report.error import largest_error, nmse
from graphc.runtime.compilation import UNOPTIMIZED

_WRONG_DATA = (IndexRangeError, LimitError, LinAlgError, NaNError, ShapeError)
# Rounding may keep a loop from converging as soon, and a rule may bring a loop of its own.
_TIMES_THE_ROUNDS, _SPARE_ROUNDS = 10, 1000


@dataclass(frozen=True)
class Difference:
    """How far one optimized result is from the unoptimized one."""

    name: str
    nmse: float
    largest_error: float
    tolerance: float  # of the NMSE

    @property
    def ok(self) -> bool:
        return self.nmse <= self.tolerance


@dataclass(frozen=True)
class Experiment:
    definition: Definition
    values: Mapping[str, Any]
    device: Device
    threads: int | None
    draws: Draws
    tolerance: float | None  # for every result; None for each one's own

    @cached_property
    def trace(self) -> Trace:
        return self.definition.traced()

    @cached_property
    def unoptimized(self) -> Rehearsal:
        return Rehearsal(self.trace, self.device, UNOPTIMIZED, self.draws, self.threads)

    @cached_property
    def expected(self) -> dict[Result, Array]:
        return self.unoptimized.watched_results(self.unoptimized.own(self.values))

    def runnable(self, variants: Variants) -> Experiment:
        """Itself, or that of the variant which a program would run on these values."""
        try:
            _ = self.expected
        except ShapeError:
            for variant in variants.candidates(self.unoptimized.runner, self.unoptimized.own(self.values)):
                with suppress(ShapeError):
                    _ = (other := replace(self, definition=variant.written)).expected
                    return other
            raise
        return self

    def rehearsal(self, choice: Optimizations, limits: Mapping[str, int] | None = None) -> Rehearsal:
        definition, _ = apply_rules(self.definition, choice.active_rules, limits)
        return Rehearsal(definition.traced(), self.device, choice.switches, self.draws, self.threads)

    def differences(self, rehearsal: Rehearsal) -> list[Difference]:
        """Of the outputs, and then of the leaves that a run would overwrite."""
        expected = self.expected
        try:
            most_rounds = _TIMES_THE_ROUNDS * self.unoptimized.rounds + _SPARE_ROUNDS
            found = rehearsal.watched_results(rehearsal.own(self.values), most_rounds)
        except _WRONG_DATA as error:  # the unoptimized run was sound, so this is a wrong result
            found, rehearsal.failure = {}, str(error)
        found = {key: value for key, value in found.items() if value.shape == expected[key].shape}
        names, allowed = self.definition.names, tolerances(self.trace, whole_model=True)
        return [
            Difference(
                names[key] if isinstance(key, int) else f"update[{key.name or at - len(names)!r}]",
                nmse(expected[key], found[key]) if key in found else math.inf,
                largest_error(expected[key], found[key]) if key in found else math.inf,
                allowed[key] if self.tolerance is None else self.tolerance,
            )
            for at, key in enumerate(results_of(self.trace))
        ]

    def breaks(self, choice: Optimizations, limits: Mapping[str, int] | None = None) -> bool:
        return not all(difference.ok for difference in self.differences(self.rehearsal(choice, limits)))
