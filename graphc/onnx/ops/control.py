"""Branches and loops.

Each becomes one node with a body. A loop that one body cannot stand for, as when a carry grows, is written
out, which takes a number of rounds that is known at import.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from graphc import control
from graphc.control import branches, regions
from graphc.errors import ShapeError
from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.control import DEFINITIONS, PLACEHOLDER, SIZE, walk_with_sizes
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.onnx import data_sizes, folding
from graphc.onnx.narrow import is_text
from graphc.onnx.registry import Body, Call, op
from graphc.symbolic import Size, largest
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import fit, is_from_data

Results = tuple[Any, ...]

_MOST_ROUNDS = 4096


def rounds(count: int) -> range:
    if not 0 < count <= _MOST_ROUNDS:
        raise UnsupportedError(f"it is written out, so it needs from 1 to {_MOST_ROUNDS} rounds, not {count}")
    return range(count)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise UnsupportedError("it passes on a sequence or an optional value")
    if any(map(is_text, values)):
        raise UnsupportedError("it passes on strings")
    return list(values)


def _is_true(condition: Tensor) -> bool:
    value = folding.fixed(condition)
    return value is not None and bool(value.all())


def _either(call: Call, usual: Callable[[], Results], at_import: Callable[[], Results]) -> Results:
    try:
        with call.attempt():
            return usual()
    except UnsupportedError as first:
        try:
            return at_import()
        except UnsupportedError as second:
            raise type(second)(f"{first}; so {second}", second.cure) from None


def _both_sides(condition: Tensor, sides: Sequence[Body]) -> Results:
    bodies, results = (regions.Body(), regions.Body()), []
    for body, side in zip(bodies, sides):
        with body:
            results.append(_tensors(side()))
    for true, false in zip(*results, strict=True):
        complaint = f"its branches give {true.dtype}{true.shape} and {false.dtype}{false.shape}"
        if (true.dtype, true.ndim) != (false.dtype, false.ndim):
            raise ShapeError(complaint)
        shape = tuple(
            branches.taken_size(condition, (a, b), bodies)
            if a == b or is_from_data(a, b)
            else data_sizes.size(maths.where(condition, *folding.from_sizes([a, b])), "If")
            for a, b in zip(true.shape, false.shape)
        )
        for body, x in zip(bodies, (true, false)):
            with body:
                body.results.append(fit(x, shape, complaint).node)
    return tuple(branches.branch(condition, bodies, [*results[0], *results[1]]))


@op("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body, call: Call) -> Results:
    def one_side() -> Results:
        return tuple((then_branch if folding.number(condition, "condition") else else_branch)())

    if (value := folding.pinned(condition)) is not None and value.dtype != object:
        return one_side()
    chosen = branches.as_condition(condition, "If", "the condition")
    return _either(call, partial(_both_sides, chosen, (then_branch, else_branch)), one_side)


def _looped(
    call: Call, carried: Sequence[Any], build: Callable[[bool], Results], written_out: Callable[[], Results]
) -> Results:
    """`build(True)` refuses shapes that may change with the round. `build(False)` checks them in each run."""
    if carried and all(_is_shape_arithmetic(x) for x in carried):
        with suppress(UnsupportedError), call.attempt():
            return written_out()
    try:
        return _either(call, partial(build, True), written_out)
    except UnsupportedError as error:
        with suppress(UnsupportedError), call.attempt():
            return build(False)
        raise error


def _is_shape_arithmetic(x: Any) -> bool:
    """Later ops may need its value at import, as a list of axes, say."""
    return isinstance(x, Tensor) and x.dtype == dtypes.int64 and x.ndim < 2 and folding.known(x) is not None


def _is_size_of_a_round(node: Node) -> bool:
    return node.op is SIZE and any(source.op is PLACEHOLDER for source in walk([node]))


def _split(
    before: Sequence[Tensor], results: Sequence[Any], strict: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """A round's new carries, and its values to stack."""
    results = _tensors(results)
    for old, new in zip(before, results):
        if strict and old.shape != new.shape:
            raise ShapeError(f"a round takes a carry from the shape {old.shape} to {new.shape}")
    if strict and any(
        map(_is_size_of_a_round, walk_with_sizes((x.node for x in results), DEFINITIONS.size_of))
    ):
        raise ShapeError("a shape depends on the round")  # written out it is a number, which may broadcast
    return results[: len(before)], results[len(before) :]


def _each_round(
    trips: Tensor | None, condition: Tensor | None, carried: Results, body: Body
) -> list[Results]:
    """The carries and scan outputs of every round, for a loop whose end is known at import."""
    limit = None if trips is None else folding.number(trips, "number of rounds")
    going, found = folding.literal(np.array(True)) if condition is None else condition, list[Results]()
    while (limit is None or len(found) < limit) and (condition is None or folding.number(going, "condition")):
        rounds(len(found) + 1)
        going, *results = body(folding.literal(np.array(len(found), np.int64)), going, *carried)
        carried = tuple(results[: len(carried)])
        found.append(tuple(results))
    return found


def _loop_written_out(
    trips: Tensor | None, condition: Tensor | None, carried: Results, body: Body
) -> Results:
    found, kept = _each_round(trips, condition, carried, body), len(carried)
    return *(found[-1][:kept] if found else carried), *map(shapes.stack, zip(*(own[kept:] for own in found)))


def _loop_rolled(
    trips: Tensor | None, condition: Tensor | None, carried: Results, body: Body, call: Call, strict: bool
) -> Results:
    starts, yes = _tensors(carried), folding.literal(np.array(True))
    limit = None if trips is None else trips.reshape(())

    def step(state: list[Tensor], at: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        going, *results = body(at, yes, *state)
        return going.reshape(()), *_split(state, results, strict)

    def counted(length: Size) -> Results:
        finals, stacks = control.scan(lambda *own: step(*own)[1:], starts, creation.iota(length))
        return *finals, *stacks

    if condition is None:
        if limit is None:
            raise UnsupportedError("it has neither a number of rounds nor a condition")
        return counted(data_sizes.size(maths.maximum(limit, 0), "Loop"))
    with regions.Body() as trial:
        state = [regions.placeholder(x.shape, x.dtype) for x in starts]
        going, after, stacked = step(state, regions.placeholder((), dtypes.int64))
    if limit is not None and _is_true(going):
        return counted(
            data_sizes.size(maths.where(condition.reshape(()), maths.maximum(limit, 0), 0), "Loop")
        )
    with suppress(UnsupportedError), call.attempt():  # a condition such as `i < 5`
        return counted(len(_each_round(trips, condition, carried, body)))

    def advanced(carry: tuple[Tensor, Tensor, list[Tensor]]) -> tuple[Tensor, Tensor, list[Tensor]]:
        _, at, state = carry
        going, state, _ = step(state, at)
        return going, at + 1, state

    bound = None if limit is None else folding.known(limit)
    is_kept = bound is not None and (bound.dtype == object or bound <= _MOST_ROUNDS)  # for a gradient
    _, count, finals = control.while_loop(
        lambda carry: carry[0] if limit is None else carry[0] & (carry[1] < limit),
        advanced,
        (condition.reshape(()), creation.zeros((), dtypes.int64), starts),
        max_steps=largest(folding.size(limit, "number of rounds"), 0) if is_kept else None,
    )
    if not stacked:
        return tuple(finals)
    # The stacks need their length first. That pass keeps only the work that the condition depends on.
    trial.results = [x.node for x in (going, *after)]
    if trial.random_keys():
        raise UnsupportedError("it draws random values, and has both a condition and scan outputs")
    return counted(data_sizes.size(count, "Loop"))


@op("Loop")
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *carried: Any, body: Body, call: Call
) -> Results:
    parts = trips, condition, carried, body
    return _looped(call, carried, partial(_loop_rolled, *parts, call), partial(_loop_written_out, *parts))


def _scan_batches(lengths: Tensor | None, *inputs: Tensor, scan_one: Callable[..., Results]) -> Results:
    """In opset 8, every input and output had a batch axis."""
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported; convert the model to opset 11")
    return tuple(control.scan(lambda _, row: ((), list(scan_one(*row))), (), list(inputs))[1])


_SCAN_ATTRIBUTES = [f"scan_{side}_{what}" for side in ("input", "output") for what in ("axes", "directions")]


@op("Scan", also=["body", "num_scan_inputs", *_SCAN_ATTRIBUTES])
def scan(*inputs: Tensor, call: Call, directions: Sequence[int] | None = None, **attributes: Any) -> Results:
    if call.version >= 9:
        return _scan(*inputs, call=call, **attributes)
    return _scan_batches(
        *inputs, scan_one=partial(_scan, call=call, scan_input_directions=directions, **attributes)
    )


def _scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    call: Call,
) -> Results:
    zeros, kept = itertools.repeat(0), len(inputs) - num_scan_inputs
    starts, given = list(inputs[:kept]), inputs[kept:]
    sources = [
        (x.flip(axis) if backwards else x).moveaxis(axis, 0)
        for x, axis, backwards in zip(given, scan_input_axes or zeros, scan_input_directions or zeros)
    ]

    def rolled(strict: bool) -> Results:
        finals, stacks = control.scan(lambda old, row: _split(old, body(*old, *row), strict), starts, sources)
        return *finals, *stacks

    def written_out() -> Results:
        state, scanned = starts, []
        for at in rounds(folding.fixed_size(sources[0].shape[0], "number of steps")):
            results = body(*state, *(x[at] for x in sources))
            state = results[:kept]
            scanned.append(results[kept:])
        return *state, *map(shapes.stack, zip(*scanned))

    results = _looped(call, starts, rolled, written_out)
    stacks = zip(results[kept:], scan_output_axes or zeros, scan_output_directions or zeros)
    return *results[:kept], *((x.flip(0) if back else x).moveaxis(0, axis) for x, axis, back in stacks)
