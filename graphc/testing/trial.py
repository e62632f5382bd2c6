"""A case of the op-diff harness, and its trial in one dtype: the graph, its data and the right answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from graphc.backends import open_device
from graphc.backends.interface import Device
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType, DTypeLike, as_dtype
from graphc.ir.elementwise import CAST, WHERE
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node
from graphc.ir.origins import origins_in
from graphc.ir.structured import ASSIGN, CUMSUM, GATHER, MATMUL, SCATTER, SUM
from graphc.ir.views import CONCAT, View
from graphc.passes.trace import trace
from graphc.program.definition import define
from graphc.program.rehearsal import Draws, Rehearsal, Result, results_of, tolerances
from graphc.report.error import nmse
from graphc.runtime.compilation import UNOPTIMIZED, Switches
from graphc.symbolic import Evaluator, product, variables
from graphc.tensors import Tensor, creation
from graphc.tensors.operands import as_int, as_shape, cast, wrap
from graphc.tensors.reductions import MEAN


def as_dtypes(given: Any) -> tuple[DType, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(dict.fromkeys(map(as_dtype, given if several else [given])))


@dataclass(frozen=True)
class Case:
    """See `diff` for the fields."""

    name: str
    function: Callable[..., object]
    inputs: tuple[Any, ...]  # shapes and arrays
    dtypes: tuple[DType, ...]
    dims: Mapping[str, int]
    weights: int
    tolerance: float | None

    @classmethod
    def checked(
        cls,
        function: Callable[..., object],
        inputs: Sequence[object],
        dtypes: Iterable[DTypeLike],
        dims: Mapping[str, int] | None = None,
        weights: int = 0,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> Case:
        if not isinstance(inputs, list | tuple) or not all(
            isinstance(given, list | tuple | np.ndarray) for given in inputs
        ):
            raise UsageError("diff: inputs is a list with a shape or an array for each argument: [(8, 5)]")
        specs = tuple(given if isinstance(given, np.ndarray) else as_shape(given, "diff") for given in inputs)
        named = variables(*(size for spec in specs if isinstance(spec, tuple) for size in spec))
        for missing in sorted(set(map(str, named)) - set(dims or ())):
            raise UsageError(f"diff: the dim {missing!r} needs a size, as in dims={{{missing!r}: 7}}")
        if not 0 <= as_int(weights, "diff", "weights") <= len(specs):
            raise UsageError(f"diff: {weights} of {len(specs)} inputs cannot be weights")
        name = name or getattr(function, "__name__", "function")
        return cls(name, function, specs, as_dtypes(dtypes), dict(dims or {}), weights, tolerance)


def _seeded(generator: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Array:
    if dtypes.is_complex(dtype):
        return dtypes.from_pairs(_seeded(generator, (*shape, 2), dtypes.real_of(dtype)))
    if dtypes.is_float(dtype):
        return dtypes.convert(np.asarray(generator.uniform(-2, 2, shape)), dtype)
    low, high = dtypes.limits(dtype)
    return np.asarray(generator.integers(max(int(low), -2), min(int(high), 2), shape, endpoint=True), dtype)


def _only_moves_data(result: Node) -> bool:
    def moves(node: Node) -> bool:
        chooses = node.op in (CONCAT, GATHER, ASSIGN, WHERE) or (node.op is SCATTER and not node["add"])
        return chooses or isinstance(node.op, View) or not node.inputs

    floats = postorder([result], lambda node: [x for x in node.inputs if dtypes.is_inexact(x.dtype)])
    return all(map(moves, floats))


def _squared_terms(result: Node) -> Tensor | None:
    """If `result` is a sum: that of its terms' squares, which is its own square unless they cancel."""
    while isinstance(result.op, View) or result.op is CAST:
        result = result.inputs[0]
    if result.op not in (SUM, MEAN, CUMSUM, MATMUL) or not dtypes.is_float(result.dtype):
        return None
    squares = ((cast(wrap(source), dtypes.float64) ** 2).node for source in result.inputs)
    total = wrap(result.op(*squares, **result.attributes))
    if result.op is MEAN:
        return total / product(result.inputs[0].shape[axis] for axis in result["axes"])
    return total


def _mean_finite(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if finite.size else 0.0


class Trial:
    def __init__(self, case: Case, dtype: DType, seed: int, draws: Draws) -> None:
        self.case, self.dtype, self.draws = case, dtype, draws
        generator = np.random.default_rng(seed)
        made = case.function(*(self._leaf(at, generator) for at in range(len(case.inputs))))
        writes = isinstance(made, Mapping) and any(isinstance(key, Tensor) for key in made)
        self.definition = define((), made) if writes else define(made, None)  # type: ignore[arg-type]
        if not self.definition.roots:
            raise UsageError(f"diff: {case.name} returns no tensor, so there is nothing to compare")
        traced = self.definition.traced()
        self.needs_float64 = any(
            dtypes.real_of(node.dtype) == dtypes.float64 for node in walk(traced.graph.roots)
        )
        self._allowed = tolerances(traced, whole_model=False)
        for key, node in results_of(traced).items():
            if case.tolerance is not None or _only_moves_data(node):
                self._allowed[key] = case.tolerance or 0.0
        self.expected = self._on_reference(self.definition.outputs, self.definition.updates)
        self._leeway: dict[Result, float] = {
            at: self._cancellation(at, node) for at, node in enumerate(self.definition.outputs)
        }

    def _leaf(self, at: int, generator: np.random.Generator) -> Tensor:
        spec, is_shape = self.case.inputs[at], isinstance(self.case.inputs[at], tuple)
        data = (
            _seeded(generator, Evaluator(dict(self.case.dims)).shape(spec), self.dtype) if is_shape else spec
        )
        if at >= len(self.case.inputs) - self.case.weights:
            return creation.tensor(data)
        name = f"{self.case.name} {self.dtype} {at}"
        return creation.input(name, spec if is_shape else data.shape, data.dtype).set(data)

    def _on_reference(self, outputs: Sequence[Node], updates: Mapping[Node, Node]) -> dict[Result, Array]:
        reference = Rehearsal(
            trace(outputs, updates, self.definition.origins),
            open_device("reference"),
            UNOPTIMIZED,
            self.draws,
        )
        return reference.results(reference.own(self.case.dims))

    def _cancellation(self, at: int, result: Node) -> float:
        """The factor that turns a sum's NMSE into one against the size of its terms, if those are larger."""
        if (terms := _squared_terms(result)) is None:
            return 1.0
        of_terms = _mean_finite(self._on_reference([terms.node], {})[0])
        own = _mean_finite(dtypes.convert(self.expected[at], dtypes.float64) ** 2)
        return (own or 1.0) / of_terms if of_terms > own else 1.0

    @property
    def tolerance(self) -> float:
        return max(self._allowed.values())

    def worst(self, found: Mapping[Result, Array]) -> tuple[float, float]:
        """The NMSE and the tolerance of the result that does worst."""
        scores = [
            (nmse(expected, found[key]) * self._leeway.get(key, 1.0), self._allowed[key])
            if expected.dtype == found[key].dtype
            else (np.inf, self._allowed[key])
            for key, expected in self.expected.items()
        ]
        return max(scores, key=lambda score: (score[0] > score[1], *score))


def measure(trials: Sequence[Trial], device: Device) -> list[tuple[float, float]]:
    """Each trial's worst NMSE and its tolerance, from one optimized program. They share dims and draws."""
    if not trials:
        return []
    outputs = [node for trial in trials for node in trial.definition.outputs]
    updates = {leaf: value for trial in trials for leaf, value in trial.definition.updates.items()}
    origins = origins_in(trial.definition.origins.as_history() for trial in trials)
    program = Rehearsal(trace(outputs, updates, origins), device, Switches(), trials[0].draws)
    found = program.results(program.own(trials[0].case.dims))
    in_order = iter([found.pop(at) for at in range(len(outputs))])
    return [
        trial.worst(found | dict(enumerate(islice(in_order, len(trial.definition.outputs)))))
        for trial in trials
    ]
