"""Finding the dims' values from a call's shapes, and checking everything that depends on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphc.errors import LimitError, ShapeError, UsageError
from graphc.ir.node import Node
from graphc.passes.trace import Trace
from graphc.symbolic import Dim, Evaluator, dim, linear_in, substitute, variables
from graphc.tensors.operands import as_int


def _name(leaf: Node) -> str:
    return f"input '{leaf['storage'].name}'"


def dim_value(name: object, value: object) -> int:
    size = as_int(value, "the call", f"dim '{name}'")
    if size < 0:
        raise ShapeError(f"dim '{name}' cannot be negative, but the call gives {size}")
    if size >= 2**62:
        raise LimitError(f"dim '{name}' must be below 2**62, but the call gives {size}")
    return size


def _solve(formula: Dim, actual: int, values: Mapping[str, int]) -> tuple[str, int] | None:
    """The one unknown dim of `formula`, and the value that comes nearest to making it `actual`."""
    rest = substitute(formula, {dim(name): value for name, value in values.items()})
    unknowns = list(variables(rest))
    step = linear_in(rest, unknowns[0]) if len(unknowns) == 1 else None
    if not isinstance(step, int):
        return None
    return str(unknowns[0]), max((actual - int(rest - unknowns[0] * step)) // step, 0)


def bind_dims(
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

    while solved := next(filter(None, (_solve(size, actual, values) for size, actual, _ in formulas)), None):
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
    for requirement, place in trace.requirements.items():
        requirement.check(sizes, place)
    return sizes
