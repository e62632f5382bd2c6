"""Convolution, with PyTorch's arguments and layouts: windows under a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from graphc.errors import ShapeError, UsageError
from graphc.ir.node import Node
from graphc.ir.views import WINDOW
from graphc.symbolic import Size
from graphc.tensors import shapes
from graphc.tensors.operands import (
    Operand,
    apply,
    as_int,
    cast,
    fit,
    promoted,
    require,
    widen,
    wrap,
)
from graphc.tensors.products import contract

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

PerAxis: TypeAlias = "int | Sequence[int]"
Margins: TypeAlias = "Sequence[tuple[Size, Size]]"


def per_axis(value: PerAxis, rank: int, op: str, name: str, lowest: int = 1) -> tuple[int, ...]:
    numbers = tuple(as_int(item, op, name) for item in (value if isinstance(value, Sequence) else [value]))
    if len(numbers) not in (1, rank) or min(numbers) < lowest:
        raise ShapeError(f"{op}: {name} must be one or {rank} integers from {lowest} up, not {value}")
    return numbers * (rank // len(numbers))


def margins_of(
    padding: PerAxis | str, taps: Sequence[Size], steps: Sequence[int], gaps: Sequence[int], op: str
) -> Margins:
    """What a convolution's `padding` adds before and after each axis."""
    if not isinstance(padding, str):
        return [(width, width) for width in per_axis(padding, len(taps), op, "padding", lowest=0)]
    if padding != "valid" and (padding, set(steps)) != ("same", {1}):
        raise UsageError(f"{op}: padding is numbers, 'valid', or with a stride of 1 'same'; not {padding!r}")
    totals = [(size - 1) * gap * (padding == "same") for size, gap in zip(taps, gaps)]
    return [(total // 2, total - total // 2) for total in totals]


def windows(
    x: Tensor,
    taps: Sequence[Size],
    stride: Sequence[int],
    dilation: Sequence[int],
    margins: Margins,
    fill: float,
    op: str,
) -> Tensor:
    """`[..., space...]` as `[..., positions..., taps...]`."""
    first = x.ndim - len(taps)
    complaint = f"{op}: a window of {tuple(taps)} does not fit in the padded input {x.shape}"
    x = shapes.pad(x, [(0, 0)] * first + list(margins), constant_values=fill)
    for axis, (size, step, gap) in enumerate(zip(taps, stride, dilation), first):
        reach = (size - 1) * gap + 1
        x = require(x, reach, "<=", x.shape[axis], complaint)
        count = (x.shape[axis] - reach) // step + 1
        x = apply(WINDOW, x, axis=axis, size=size, step=step, dilation=gap, count=count)
    return x


def by_group(patches: Tensor, groups: Size, depth: Size) -> Tensor:
    """Channels go innermost: a result is stored that way, so the next layer reads whole runs of it."""
    return shapes.moveaxis(patches.reshape(shapes.replaced(patches.shape, 1, groups, depth)), (1, 2), (0, -1))


def is_by_group(left: Node, patches: Node) -> bool:
    """Whether a product's `left` side is these windows as `correlate` arranges them."""
    groups, depth = left.shape[0], left.shape[-1]
    return patches.shape[1] == groups * depth and by_group(wrap(patches), groups, depth).node is left


def correlate(patches: Tensor, weight: Tensor, groups: int) -> Tensor:
    """`[n, channels, positions..., taps...]` and `[filters, channels / groups, taps...]`, channels last."""
    rank = weight.ndim - 2
    filters, depth = weight.shape[:2]
    if depth == 1 and filters == groups:
        # A depthwise filter meets one channel, which is too thin for a matrix product.
        taps = shapes.moveaxis(weight[:, 0], 0, -1)
        terms = widen(shapes.moveaxis(patches, 1, -1)) * widen(taps)
        return terms.sum(range(rank + 1, 2 * rank + 1), dtype=terms.dtype)
    weight = shapes.reshape(weight, shapes.replaced(weight.shape, 0, groups, filters // groups))
    left, right = by_group(patches, groups, depth), shapes.moveaxis(weight, (2, 1), (-2, -1))
    result = contract(left, right, batch=1, inner=rank + 1)
    return shapes.flatten(shapes.moveaxis(result, 0, -2), -2)


def checked_operands(
    op: str, rank: int, x: Operand, weight: Operand, bias: Operand | None, groups: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    x, weight, *rest = promoted(op, x, weight, *([] if bias is None else [bias]))
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{op}: input and weight need {rank + 2} axes, but they are {x.shape} and {weight.shape}"
        )
    complaint = f"{op}: a weight of shape {weight.shape} does not divide into {groups} groups"
    if as_int(groups, op, "groups") < 1:
        raise ShapeError(complaint)
    return x, require(weight, weight.shape[0] % groups, "==", 0, complaint), rest[0] if rest else None


def batched(x: Tensor, rank: int, channels: Size, op: str) -> Tensor:
    complaint = f"{op}: the weight takes {channels} channels, but the input is {x.shape}"
    x = x if x.ndim == rank + 2 else x[None]
    return fit(x, shapes.replaced(x.shape, 1, channels), complaint)


def finished(channels_last: Tensor, bias: Tensor | None, x: Tensor, op: str) -> Tensor:
    if bias is not None:
        filters = channels_last.shape[-1:]
        channels_last += fit(
            bias, filters, f"{op}: the bias is {bias.shape}, but there are {filters[0]} filters"
        )
    result = shapes.moveaxis(cast(channels_last, x.dtype), -1, 1)
    return result if result.ndim == x.ndim else result[0]


def convolve(
    rank: int,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> Tensor:
    op = f"conv{rank}d"
    x, weight, bias = checked_operands(op, rank, x, weight, bias, groups)
    steps, gaps = per_axis(stride, rank, op, "stride"), per_axis(dilation, rank, op, "dilation")
    taps = weight.shape[2:]
    margins = margins_of(padding, taps, steps, gaps, op)
    patches = windows(batched(x, rank, weight.shape[1] * groups, op), taps, steps, gaps, margins, 0, op)
    return finished(correlate(patches, weight, groups), bias, x, op)


def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`[n, channels, length]` with a weight `[filters, channels / groups, taps]`."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`[n, channels, height, width]` with a weight `[filters, channels / groups, rows, columns]`."""
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`[n, channels, depth, height, width]` with a weight `[filters, channels / groups, taps...]`."""
    return convolve(3, x, weight, bias, stride, padding, dilation, groups)
