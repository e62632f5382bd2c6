"""Finding the dims' values from a call's shapes, and checking everything that depends on them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress

from graphc.errors import LimitError, ShapeError, UsageError
from graphc.ir.graph import Graph, walk
from graphc.ir.node import Node
from graphc.ir.origins import Origins
from graphc.passes.trace import Trace
from graphc.symbolic import Dim, Evaluator, Formulas, ceiling, dim, linear_in, substitute, variables
from graphc.tensors.operands import as_int

_MOST_BYTES = 2**63 - 1


def _name(leaf: Node) -> str:
    return f"input '{leaf['storage'].name}'"


def dim_value(name: object, value: object) -> int:
    size = value if type(value) is int else as_int(value, "the call", f"dim '{name}'")
    if size < 0:
        raise ShapeError(f"dim '{name}' cannot be negative, but the call gives {size}")
    if size >= 2**62:
        raise LimitError(f"dim '{name}' must be below 2**62, but the call gives {size}")
    return size


def solve(formula: Dim, actual: int, values: Mapping[str, int]) -> tuple[str, int] | None:
    """The one unknown dim of `formula`, and the value that comes nearest to making it `actual`."""
    rest = substitute(formula, {dim(name): value for name, value in values.items()})
    unknowns = list(variables(rest))
    step = linear_in(rest, unknowns[0]) if len(unknowns) == 1 else None
    if not isinstance(step, int):
        return None
    return str(unknowns[0]), max((actual - int(rest - unknowns[0] * step)) // step, 0)


def _bind_dims(
    trace: Trace, shapes: Sequence[tuple[Node, tuple[int, ...]]], given: Mapping[str, int]
) -> Evaluator:
    """The sizes of one run, from its inputs' actual `shapes` and the dims that the call has `given`."""
    values = dict(given)
    sources = dict.fromkeys(given, "the call")
    formulas: list[tuple[Dim, int, Node]] = []
    for leaf, shape in shapes:
        fixed_differ = any(
            isinstance(size, int) and size != actual for size, actual in zip(leaf.shape, shape)
        )
        if len(shape) != len(leaf.shape) or fixed_differ:
            raise ShapeError(f"{_name(leaf)} has shape {leaf.shape}, but the value has shape {shape}")
        for size, actual in zip(leaf.shape, shape):
            if isinstance(size, int):
                continue
            if not (size.atom and size.atom.is_variable):
                formulas.append((size, actual, leaf))
            elif values.setdefault(name := str(size), actual) != actual:
                raise ShapeError(
                    f"dim '{name}' is {values[name]} in {sources[name]} but {actual} in {_name(leaf)}"
                )
            else:
                sources.setdefault(name, _name(leaf))

    while not trace.dims <= values.keys() and (
        solved := next(filter(None, (solve(size, actual, values) for size, actual, _ in formulas)), None)
    ):
        values[solved[0]] = solved[1]
    if missing := sorted(trace.dims - values.keys()):
        raise UsageError(
            f"no input's shape gives the dim {', '.join(map(repr, missing))}; pass it in the call, "
            f"as in program({missing[0]}=...) or y.numpy(dims={{{missing[0]!r}: ...}})"
        )
    sizes = Evaluator(values)
    for size, actual, leaf in formulas:
        if sizes(size) != actual:
            raise ShapeError(
                f"{_name(leaf)} has size {actual} where its shape says {size}, which is {sizes(size)}"
            )
    return sizes


def _overflow(node: Node, sizes: Evaluator) -> str | None:
    """An empty axis is no excuse, since the others' strides are still worked out."""
    shape = sizes.shape(node.shape)
    if math.prod(max(size, 1) for size in shape) * node.dtype.itemsize > _MOST_BYTES:
        return f"{node.op.name}: a {node.dtype} value of shape {shape}"
    too_large = (formula for formula in node.formulas if abs(sizes(formula)) > _MOST_BYTES)
    return next((f"{node.op.name}: {formula} = {sizes(formula):,}" for formula in too_large), None)


class OverflowGuard:
    """For a graph's nodes whose sizes are known when it starts."""

    def __init__(self, graph: Graph, origins: Origins | None = None) -> None:
        kinds = {(node.shape, node.dtype, *node.formulas): node for node in walk(graph.roots)[::-1]}
        later = set(graph.defined)
        self._nodes = [
            x for x in reversed(kinds.values()) if not later or later.isdisjoint(variables(*x.formulas))
        ]
        self._origins = origins or Origins()
        self._safe = -1  # nothing overflows while no dim passes this
        self._refuse([node for node in self._nodes if not node.formulas], Evaluator({}))

    def check(self, sizes: Evaluator) -> None:
        largest = max(sizes.values.values(), default=0)
        if largest > self._safe:
            at_worst = ceiling(2 * largest + 1)
            if any(_overflow(node, at_worst) for node in self._nodes):
                self._refuse(self._nodes, sizes)
            else:
                self._safe = 2 * largest + 1

    def _refuse(self, nodes: Sequence[Node], sizes: Evaluator) -> None:
        for node in nodes:
            if culprit := _overflow(node, sizes):
                raise LimitError(f"{culprit} overflows 64 bits{sizes.place}{self._origins.place(node)}")


class _Reading:
    """For calls that pass these inputs and dims: where each dim stands, and what the shapes then must be."""

    def __init__(self, trace: Trace, leaves: Sequence[Node], given: Collection[str]) -> None:
        sizes = [size for leaf in leaves for size in leaf.shape]
        named = ((at, size) for at, size in enumerate(sizes) if isinstance(size, Dim) and size.atom)
        places = {str(size): at for at, size in named if size.atom and size.atom.is_variable}
        self._places = [(name, at) for name, at in places.items() if name not in given]
        self._is_enough = trace.dims <= {*places, *given} and variables(*sizes) <= set(map(dim, trace.dims))
        self._ranks, self._expected = [len(leaf.shape) for leaf in leaves], Formulas(sizes)

    def sizes(self, shapes: Sequence[tuple[int, ...]], given: Mapping[str, int]) -> Evaluator | None:
        """None if anything is amiss, or a dim must be solved for."""
        if not self._is_enough or list(map(len, shapes)) != self._ranks:
            return None
        actual, values = list(chain.from_iterable(shapes)), dict(given)
        for name, at in self._places:
            values[name] = actual[at]
        sizes = Evaluator(values)
        return sizes if self._expected(sizes) == actual else None


class Binder:
    """Decoding brings a new size with every call, so what can be worked out once is."""

    def __init__(self, trace: Trace) -> None:
        self._trace, facts = trace, trace.requirements
        self._margins = Formulas([fact.right - fact.left for fact in facts])
        self._must_be_zero = [fact.relation == "==" for fact in facts]
        self._readings: dict[tuple[object, ...], _Reading | None] = {}
        self._guard = OverflowGuard(trace.graph, trace.origins)

    def bind(
        self, leaves: Sequence[Node], shapes: Sequence[tuple[int, ...]], given: Mapping[str, int]
    ) -> Evaluator:
        """`shapes` are those of the inputs in `leaves`."""
        key = (*leaves, *given)
        reading = self._readings.get(key)
        sizes = reading.sizes(shapes, given) if reading else None
        if sizes is None:
            sizes = _bind_dims(self._trace, list(zip(leaves, shapes)), given)
            if reading is None:  # from the second time on, since many programs run only once
                self._readings[key] = _Reading(self._trace, leaves, given) if key in self._readings else None
        if not self._all_hold(sizes):
            for requirement, place in self._trace.requirements.items():
                requirement.check(sizes, place)
        self._guard.check(sizes)
        return sizes

    def _all_hold(self, sizes: Evaluator) -> bool:
        try:
            margins = self._margins(sizes)
        except ShapeError:  # a division by 0, which an earlier requirement may explain better
            return False
        return min(margins, default=0) >= 0 and not any(compress(margins, self._must_be_zero))
