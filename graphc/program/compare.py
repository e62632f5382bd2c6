"""`compare`: a program's results and costs, optimized against unoptimized."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import LEAF
from graphc.passes.trace import Trace
from graphc.program.program import Program
from graphc.program.structure import flatten
from graphc.report.error import nmse, tolerance
from graphc.runtime.runner import Runner
from graphc.tensors import random
from graphc.tensors.core import Tensor
from graphc.tensors.operands import Operand
from graphc.tensors.storage import Contents, Storage

_MOST_ROUNDS = 10
_ENOUGH_SECONDS = 0.3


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
class Cost:
    kernels: int
    seconds: float  # of the quickest run
    peak_memory: int  # bytes


@dataclass(frozen=True)
class Report:
    """What `compare` found. Print it for a table."""

    device: str
    outputs: list[Difference]  # then the leaves that a run would overwrite
    optimized: Cost
    unoptimized: Cost
    culprit: str | None = None  # the rule or fusion at fault; None if there is no fault, or it is not known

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
            lines.append(row(name, cost.kernels, f"{cost.seconds * 1e3:.3f}", f"{cost.peak_memory:,}"))
        return "\n".join(lines)


class _Rehearsal:
    """A program's own kernels, writing to stand-ins for the leaves that it updates."""

    def __init__(self, program: Program, values: Mapping[str, Any], threads: int | None) -> None:
        real, self._values = program._runner, values
        leaves = list(real.trace.leaves)
        self._stand_ins: list[tuple[Storage, Array | None]] = []
        for number in real.trace.graph.updated:
            leaf = leaves[number]
            stand_in, contents = Storage(name=leaf["storage"].name), leaf["storage"].contents
            leaves[number] = LEAF(storage=stand_in, shape=leaf.shape, dtype=leaf.dtype)
            self._stand_ins.append((stand_in, contents.to_numpy() if contents else None))
        trace = replace(real.trace, leaves=tuple(leaves))
        self._runner = Runner(trace, real.device, real.compilation.recipe.disabled, threads)
        self.seconds: list[float] = []

    def run(self) -> list[Array]:
        """From the same state and random draws each time."""
        memory, draws = self._runner.device.memory, random.keys.state
        for stand_in, value in self._stand_ins:
            if value is not None:
                stand_in.write(Contents(memory.upload(value.copy()), memory))
        try:
            begin = time.perf_counter()
            outputs = self._runner.run(self._values, fetch=True)
            self.seconds.append(time.perf_counter() - begin)
        finally:
            random.keys.state = draws
        return outputs

    def results(self) -> list[Array]:
        """The outputs, and then the updated leaves."""
        outputs = self.run()
        return outputs + [leaf.contents.to_numpy() for leaf, _ in self._stand_ins if leaf.contents]

    def cost(self) -> Cost:
        plan = self._runner.compilation.plan
        return Cost(len(plan.launches), min(self.seconds), self._runner.sizes(self._values)(plan.peak_memory))


def _largest_error(expected: Array, found: Array) -> float:
    """Infinite where only one side is NaN."""
    a, b = (dtypes.convert(x, dtypes.float64).ravel() for x in (expected, found))
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    with np.errstate(over="ignore"):
        errors = np.abs(a[differ] - b[differ])
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))


def _tolerances(trace: Trace) -> list[float]:
    """A float result is as rough as the narrowest float that it is made from. Others are exact."""
    roughest: dict[Node, float] = {}
    for node in walk(trace.graph.roots):
        roughest[node] = max(
            [tolerance(node.dtype, whole_model=True), *map(roughest.__getitem__, node.inputs)]
        )
    results = (*trace.graph.outputs, *trace.graph.updates)
    return [roughest[node] if dtypes.is_float(node.dtype) else 0.0 for node in results]


def _update_names(trace: Trace) -> list[str]:
    names = (trace.leaves[number]["storage"].name for number in trace.graph.updated)
    return [f"update[{name or at!r}]" for at, name in enumerate(names)]


def compare(
    outputs: object,
    values: Mapping[str, Any] | None = None,
    device: str | None = None,
    optimize: bool = True,
    *,
    updates: Mapping[Tensor, Operand] | None = None,
    threads: int | None = None,
    disable: Iterable[str] = (),
) -> Report:
    """Run `outputs` optimized and unoptimized, on the inputs and dims in `values`, and report on both.

    The options are `compile`'s. What `updates` would write is compared too. Both sides get the same random
    draws, and neither a leaf nor the random sequence changes.
    """
    if not isinstance(values, Mapping | None):
        raise UsageError(
            f"compare: values is a dict of inputs and dims by name, not a {type(values).__name__}"
        )
    programs = (
        Program(outputs, device, optimize, updates=updates, threads=threads, disable=disable),
        Program(outputs, device, False, updates=updates, threads=threads),
    )
    optimized, unoptimized = (_Rehearsal(program, values or {}, threads) for program in programs)
    trace = programs[0]._runner.trace
    names = [name for name, _ in flatten(outputs)[0]] + _update_names(trace)
    differences = [
        Difference(name, nmse(expected, found), _largest_error(expected, found), allowed)
        for name, found, expected, allowed in zip(
            names, optimized.results(), unoptimized.results(), _tolerances(trace), strict=True
        )
    ]
    for _ in range(_MOST_ROUNDS):
        optimized.run()
        unoptimized.run()
        if sum(optimized.seconds[1:] + unoptimized.seconds[1:]) > _ENOUGH_SECONDS:
            break
    return Report(programs[0].device, differences, optimized.cost(), unoptimized.cost())
