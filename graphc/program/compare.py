"""`compare`: a program's results and costs, optimized against unoptimized."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from graphc.backends import open_device
from graphc.errors import UsageError
from graphc.program.blame import blame
from graphc.program.codecs import Codecs
from graphc.program.definition import define
from graphc.program.experiment import Difference, Experiment
from graphc.program.options import check_threads, chosen
from graphc.program.program import Program
from graphc.program.rehearsal import Draws, Rehearsal
from graphc.program.rules import UserRule, checked_rules
from graphc.program.variants import Variants
from graphc.report.lines import code_at, full_place
from graphc.symbolic import Size, dim, substitute
from graphc.tensors import random
from graphc.tensors.core import Tensor
from graphc.tensors.operands import Operand

_MOST_ROUNDS = 10
_ENOUGH_SECONDS = 0.3


@dataclass(frozen=True)
class Cost:
    kernels: int
    seconds: float  # of the quickest run
    peak_memory: Size  # bytes; a formula if a size from data has no bound


@dataclass(frozen=True)
class Report:
    """What `compare` found. Print it for a table."""

    device: str
    outputs: list[Difference]  # then the leaves that a run would overwrite
    optimized: Cost
    unoptimized: Cost
    culprit: str | None = None  # the first rule or fusion that breaks the tolerance
    line: str | None = None  # the user's "file:line" at which it does
    code: str = ""  # that line's text
    accomplices: tuple[str, ...] = ()  # the optimizations without which it does no harm
    disable: tuple[str, ...] = ()  # what to disable for a clean result: the culprit, and any further ones
    failure: str | None = None  # why the optimized run gave no results

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def nmse(self) -> float:
        """The worst of the outputs'."""
        return max((output.nmse for output in self.outputs), default=0.0)

    @property
    def speedup(self) -> float:
        return self.unoptimized.seconds / self.optimized.seconds

    def __repr__(self) -> str:
        width = max([len("unoptimized"), *(len(output.name) for output in self.outputs)])

        def row(name: str, *cells: object) -> str:
            return f"{name:<{width}}" + "".join(f"{cell:>15}" for cell in cells)

        verdict = "agree" if self.ok else "DIFFER"
        lines = [f"optimized and unoptimized {verdict} on {self.device}; speed-up {self.speedup:.2f}x"]
        lines.append(row("", "NMSE", "allowed", "largest error"))
        for output in self.outputs:
            figures = (f"{value:.2g}" for value in (output.nmse, output.tolerance, output.largest_error))
            lines.append(row(output.name, *figures) + "  differs" * (not output.ok))
        lines.append(row("", "kernels", "ms", "peak bytes"))
        for name, cost in (("optimized", self.optimized), ("unoptimized", self.unoptimized)):
            peak = f"{cost.peak_memory:,}" if isinstance(cost.peak_memory, int) else "from data"
            lines.append(row(name, cost.kernels, f"{cost.seconds * 1e3:.3f}", peak))
        lines += [f"the optimized run failed: {self.failure}"] * bool(self.failure)
        return "\n".join(lines + self._findings())

    def _findings(self) -> list[str]:
        if self.culprit is None:
            return ["no rule or fusion is at fault: equal runs give different results"] * (not self.ok)
        company = f" together with {', '.join(self.accomplices)}" * bool(self.accomplices)
        return [
            f"culprit: {self.culprit}{company}, at {self.line}",
            *[f"    {self.code}"] * bool(self.code),
            f"the results agree with disable={list(self.disable)}",
        ]


def _costs(sides: list[Rehearsal], values: Mapping[str, Any]) -> list[Cost]:
    """The sides take turns, so that a change in the machine's load falls on both."""
    for _ in range(_MOST_ROUNDS):
        for side in sides:
            if side.failure is None:
                side.run(side.own(values))
        if sum(sum(side.seconds[1:]) for side in sides) > _ENOUGH_SECONDS:
            break
    costs = []
    for side in sides:
        plan, sizes = side.runner.compilation.plan, side.runner.sizes(side.own(values))
        known: dict[Any, Size] = {dim(name): size for name, size in sizes.values.items()}
        costs.append(Cost(len(plan.launches), min(side.seconds), substitute(plan.peak_memory, known)))
    return costs


def compare(
    outputs: object,
    values: Mapping[str, Any] | None = None,
    device: str | None = None,
    optimize: bool = True,
    *,
    updates: Mapping[Tensor, Operand] | None = None,
    threads: int | None = None,
    disable: Iterable[str] = (),
    rules: Iterable[UserRule] = (),
    tolerance: float | None = None,
    math: str = "default",
) -> Report:
    """Run `outputs` optimized and unoptimized, on the inputs and dims in `values`, and report on both.

    If they differ, find the rule or fusion at fault. The options are `compile`'s, and `tolerance` replaces
    each result's own limit on the NMSE. `outputs` may be a `Program`, which brings its own options. What
    `updates` would write is compared too. Both sides get the same random draws, and neither a leaf nor the
    random sequence changes.
    """
    if not isinstance(values, Mapping | None):
        raise UsageError(
            f"compare: values is a dict of inputs and dims by name, not a {type(values).__name__}"
        )
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise UsageError(f"compare: tolerance is an NMSE of 0 or more, not {tolerance!r}")
    check_threads(threads)
    if isinstance(outputs, Program):
        if updates:
            raise UsageError("compare: a program has its own updates; pass its outputs to compare others")
        definition, device, threads = outputs._written, device or outputs.device, threads or outputs._threads
        own, variants = outputs._choice, outputs._variants
        choice = chosen(
            optimize and outputs._optimize, disable, (*own.rules, *checked_rules(rules)), own.math
        )
        choice = choice.only(set(choice.names) - own.off)
    else:
        definition, choice = define(outputs, updates), chosen(optimize, disable, rules, math)
        variants = Variants(definition)
    values = Codecs(definition).encoded(values or {}, {})
    experiment = Experiment(
        definition, values, open_device(device), threads, Draws(random.keys.state), tolerance
    )
    optimized = experiment.rehearsal(choice)
    if optimized.own(values).keys() != values.keys():
        optimized.runner.sizes(values)  # raises, with the names that it knows
    if (other := experiment.runnable(variants)) is not experiment:
        experiment, optimized = other, other.rehearsal(choice)
    differences = experiment.differences(optimized)
    fast, slow = _costs([optimized, experiment.unoptimized], values)
    report = Report(experiment.device.name, differences, fast, slow, failure=optimized.failure)
    if report.ok or (found := blame(experiment, choice)) is None:
        return report
    return replace(
        report,
        culprit=found.culprit,
        line=full_place(found.origin),
        code=code_at(found.origin),
        accomplices=found.accomplices,
        disable=found.disable,
    )
