"""`cond`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphc.control.prints import is_print, split_off_prints
from graphc.control.regions import Body, note_absorbed, with_effects
from graphc.control.trees import Tree, tree_map
from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.control import BRANCH, DEFINITIONS, result_of
from graphc.ir.node import Node
from graphc.ir.sources import constant
from graphc.symbolic import Size, largest, variables
from graphc.symbolic.extremes import upper_bound
from graphc.tensors.core import Tensor
from graphc.tensors.operands import (
    as_tensor,
    converted,
    fit,
    is_from_data,
    is_scalar,
    promoted,
    rebuilt,
    simplest,
    size_from_data,
)


def check_functions(op: str, **functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise UsageError(
                f"{op}: {name} must be a function that builds tensors, not a {type(function).__name__}"
            )


def as_condition(value: Any, op: str, what: str) -> Tensor:
    if not isinstance(value, Tensor) and Tree.of(value).kind:
        raise UsageError(f"{op}: {what} must be one value, not {Tree.of(value)}")
    condition = as_tensor(value, op)
    if condition.node.size != 1:
        raise ShapeError(
            f"{op}: {what} must be one value, but its shape is {condition.shape}; "
            "reduce it with any() or all(), or choose element by element with gc.where"
        )
    return condition.reshape(()).astype(bool)


def branch(condition: Tensor, bodies: Sequence[Body], results: Sequence[Tensor] = ()) -> list[Tensor]:
    """The primitive, over two bodies whose `results` have been checked. Those tensors tell their lines."""
    count, sources = len(bodies[0].results), [condition, *results, *bodies[0].prints, *bodies[1].prints]
    return split_off_prints(rebuilt(sources, lambda: _closed(condition, bodies)), count)


def _closed(condition: Tensor, bodies: Sequence[Body]) -> list[Node]:
    effects, printed = [], []
    for body in bodies:
        with body:
            printed.append(body.take_prints())
    for body, done in zip(bodies, printed):
        with body:
            if any(printed):
                body.results.append(done or constant(False, dtypes.bool_))
            effects.append(body.take_effects())
    written, count = list(dict.fromkeys(leaf for own in effects for leaf in own)), len(bodies[0].results)
    for body, own in zip(bodies, effects):
        body.results += [own.get(leaf, leaf) for leaf in written]
    captures = list(dict.fromkeys(node for body in bodies for node in body.captures()))
    token = BRANCH(condition.node, *captures, regions=tuple(body.region(captures) for body in bodies))
    note_absorbed(token, bodies)
    results = [result_of(token, "final", at) for at in range(count + len(written))]
    return with_effects(results[:count], dict(zip(written, results[count:])))


def _bound(size: Size) -> Size | None:
    """In the dims of a call alone."""
    while defined := list(filter(None, map(DEFINITIONS.size_of, variables(size)))):
        bound = upper_bound(size, {x["dim"]: x["most"] for x in defined if x["most"] is not None})
        if bound == size:
            return None
        size = bound
    return size


def taken_size(condition: Tensor, sizes: Sequence[Size], bodies: Sequence[Body]) -> Size:
    """One for both sides. Where data decides, a branch of its own finds it, so the other side cannot fail."""
    if sizes[0] == sizes[1] or not is_from_data(*sizes):
        return simplest(sizes)
    counters = Body(), Body()
    for counter, body, size in zip(counters, bodies, sizes):
        counter.made |= body.made
        with counter:
            counter.results = [converted(size, dtypes.int64, "cond").node]
            counter.take_prints()  # the branch itself has them, and the effects
            counter.take_effects()
    (count,) = branch(condition, counters)
    bounds = [bound for bound in map(_bound, sizes) if bound is not None]
    return size_from_data(count, "cond", largest(*bounds) if len(bounds) == len(sizes) else None)


def _agreed(name: str, values: Sequence[Any], bodies: Sequence[Body], condition: Tensor) -> list[Tensor]:
    """Add one result to each body. A Python number takes the other's dtype."""
    dtype = promoted("cond", *values)[0].dtype if any(map(is_scalar, values)) else None
    tensors = []
    for value, body in zip(values, bodies):
        with body:
            tensors.append(
                converted(value, dtype, "cond") if dtype and is_scalar(value) else as_tensor(value, "cond")
            )
    true, false = tensors
    complaint = (
        f"cond: {name} is {true.dtype}{true.shape} from true_fun, "
        f"but {false.dtype}{false.shape} from false_fun"
    )
    if true.dtype != false.dtype or true.ndim != false.ndim:
        raise (ShapeError if true.dtype == false.dtype else DTypeError)(complaint)
    shape = tuple(taken_size(condition, sizes, bodies) for sizes in zip(true.shape, false.shape))
    for at, body in enumerate(bodies):
        with body:
            tensors[at] = fit(tensors[at], shape, complaint)
        body.results.append(tensors[at].node)
    return tensors


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands)` if the one value in `pred` is true, and else `false_fun(*operands)`.

    Both are called once, to build the branches, and must give the same structure, shapes and dtypes, but for
    sizes from data. A run works out only the branch that it takes, so the other cannot fail.
    """
    check_functions("cond", true_fun=true_fun, false_fun=false_fun)
    condition, bodies, results = as_condition(pred, "cond", "pred"), (Body(), Body()), []
    operands = tree_map(lambda value: as_tensor(value, "cond"), operands)
    for body, function in zip(bodies, (true_fun, false_fun)):
        with body:
            results.append(function(*operands))
    if all(x is None or is_print(x) for x in results) and any(x is None for x in results):
        results = [None, None]  # a side that is only a print, as in JAX
    tree = Tree.of(results[0])
    try:
        true, false = (tree.leaves(result, "the result") for result in results)
    except UsageError as error:
        raise UsageError(f"cond: from false_fun {error} from true_fun") from None
    agreed = [
        x
        for (name, first), (_, second) in zip(true, false)
        for x in _agreed(name, (first, second), bodies, condition)
    ]
    return tree.holding(branch(condition, bodies, agreed))
