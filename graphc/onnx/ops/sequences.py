"""Sequences, which are lists of tensors, and optional values. Both exist only at import."""

from __future__ import annotations

import numpy as np

from graphc.errors import ShapeError
from graphc.onnx import folding
from graphc.onnx.ops.control import rounds
from graphc.onnx.ops.shapes import pieces
from graphc.onnx.registry import op, ops
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, shapes
from graphc.tensors.operands import as_axis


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
