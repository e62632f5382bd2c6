"""Branches and loops, which are written out at import; and sequences, which are lists of tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphc.errors import ShapeError
from graphc.onnx import folding
from graphc.onnx.model import UnsupportedError
from graphc.onnx.ops.shapes import pieces
from graphc.onnx.registry import Body, Call, op, ops
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, shapes
from graphc.tensors.operands import as_axis

_MOST_ROUNDS = 4096


def rounds(count: int) -> range:
    if not 0 < count <= _MOST_ROUNDS:
        raise UnsupportedError(
            f"a loop is written out, so it needs from 1 to {_MOST_ROUNDS} rounds, not {count}"
        )
    return range(count)


def steps_along(x: Tensor, axis: int) -> range:
    return rounds(folding.fixed_size(x.shape[axis], "number of steps"))


@op("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple((then_branch if folding.number(condition, "condition") else else_branch)())


@op("Loop")
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *carried: Any, body: Body
) -> tuple[Any, ...]:
    limit = None if trips is None else folding.number(trips, "number of rounds")
    going, state, scanned = folding.literal(np.array(True)) if condition is None else condition, carried, []
    for at in itertools.count():
        if (limit is not None and at >= limit) or (
            condition is not None and not folding.number(going, "condition")
        ):
            break
        rounds(at + 1)
        going, *results = body(folding.literal(np.array(at, np.int64)), going, *state)
        state = tuple(results[: len(carried)])
        scanned.append(results[len(carried) :])
    return *state, *map(shapes.stack, zip(*scanned))


@op("Scan")
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    call: Call,
) -> tuple[Tensor, ...]:
    if call.version < 9:
        raise UnsupportedError("opset 8 is too old; convert the model to 11")
    zeros, kept = itertools.repeat(0), len(inputs) - num_scan_inputs
    sources = [
        (x.flip(axis) if backwards else x).moveaxis(axis, 0)
        for x, axis, backwards in zip(inputs[kept:], scan_input_axes or zeros, scan_input_directions or zeros)
    ]
    state, scanned = list(inputs[:kept]), []
    for at in steps_along(sources[0], 0):
        results = body(*state, *(x[at] for x in sources))
        state = results[:kept]
        scanned.append(results[kept:])
    outputs = zip(zip(*scanned), scan_output_axes or zeros, scan_output_directions or zeros)
    return *state, *(
        shapes.stack(parts[:: -1 if backwards else 1], axis) for parts, axis, backwards in outputs
    )


def _position(position: Tensor | None, count: int, default: int) -> int:
    at = default if position is None else int(folding.number(position, "position"))
    if not -count <= at <= default:
        raise ShapeError(f"position {at} is outside a sequence of {count}")
    return at + count * (at < 0)


@op("SequenceInsert")
def insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    at = _position(position, len(sequence), len(sequence))
    return [*sequence[:at], x, *sequence[at:]]


@op("SequenceErase")
def erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    at = _position(position, len(sequence), len(sequence) - 1)
    return sequence[:at] + sequence[at + 1 :]


@op("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int, keepdims: int) -> list[Tensor]:
    axis = as_axis(axis, x.ndim, "SplitToSequence")
    if split is not None and split.ndim:
        return pieces(x, axis, folding.sizes(split, "size of the parts"))
    width, whole = 1 if split is None else folding.size(split, "size of the parts"), x.shape[axis]
    count = len(rounds(folding.fixed_size(ceil_div(whole, width), "number of parts")))
    parts = pieces(x, axis, [*[width] * (count - 1), whole - width * (count - 1)])
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


ops(
    {
        "SequenceEmpty": lambda *, dtype: [],
        "SequenceConstruct": lambda *parts: list(parts),
        "SequenceLength": lambda sequence: folding.literal(np.array(len(sequence), np.int64)),
        "SequenceAt": lambda sequence, at: sequence[_position(at, len(sequence), len(sequence) - 1)],
        "ConcatFromSequence": lambda parts, *, axis, new_axis: (shapes.stack if new_axis else shapes.concat)(
            parts, axis
        ),
        "Optional": lambda value=None, *, type: value,
        "OptionalGetElement": lambda value: value,
        "OptionalHasElement": lambda value=None: folding.literal(np.array(value is not None)),
    }
)
