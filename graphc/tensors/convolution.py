"""Convolution and its transpose, with PyTorch's arguments and layouts: windows under a product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import float32, float64
from graphc.ir.node import Node
from graphc.ir.views import WINDOW
from graphc.symbolic import Size, ceil_div, largest, product
from graphc.tensors import shapes
from graphc.tensors.creation import zeros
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
from graphc.tensors.overlaps import fold_windows
from graphc.tensors.products import contract

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

PerAxis: TypeAlias = "int | Sequence[int]"
Margins: TypeAlias = "Sequence[tuple[Size, Size]]"

_STORING_COST = 18  # of writing a value and reading it again, in multiply-adds
_MOST_PRODUCTS = 1 << 24  # of a pixel and a tap, that are held at once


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


def _checked(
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


def _batched(x: Tensor, rank: int, channels: Size, op: str) -> Tensor:
    complaint = f"{op}: the weight takes {channels} channels, but the input is {x.shape}"
    x = x if x.ndim == rank + 2 else x[None]
    return fit(x, shapes.replaced(x.shape, 1, channels), complaint)


def _finished(channels_last: Tensor, bias: Tensor | None, x: Tensor, op: str) -> Tensor:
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
    x, weight, bias = _checked(op, rank, x, weight, bias, groups)
    steps, gaps = per_axis(stride, rank, op, "stride"), per_axis(dilation, rank, op, "dilation")
    taps = weight.shape[2:]
    margins = margins_of(padding, taps, steps, gaps, op)
    patches = windows(_batched(x, rank, weight.shape[1] * groups, op), taps, steps, gaps, margins, 0, op)
    return _finished(correlate(patches, weight, groups), bias, x, op)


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


class _Phases(NamedTuple):
    """Along one axis, the outputs at neighbouring places modulo the stride that meet equally many taps."""

    number: int
    first_tap: int  # the first phase's
    taps: Size
    delay: int  # how many inputs before an output's own its first tap reads


def _phases_of(taps: Size, step: int, gap: int) -> list[_Phases]:
    """A dynamic number of taps is filled out with zeros to a multiple of the period."""
    period = step // math.gcd(step, gap)
    first_taps, found = {tap * gap % step: tap for tap in range(period)}, list[_Phases]()
    for phase in range(step):
        first = first_taps.get(phase, 0)
        met = ceil_div(taps - first if isinstance(taps, int) else taps, period) * (phase in first_taps)
        own = _Phases(1, first, met, first * gap // step)
        if found and found[-1]._replace(number=1, first_tap=found[-1].first_tap + found[-1].number) == own:
            own = found[-1]._replace(number=found.pop().number + 1)
        found.append(own)
    return found


def _some_phases(
    x: Tensor,
    weight: Tensor,
    phases: Sequence[_Phases],
    places: Sequence[tuple[Size, Size]],
    steps: Sequence[int],
    gaps: Sequence[int],
    groups: int,
) -> Tensor:
    """`[n, places..., groups, phases..., filters / groups]`, by a convolution with filters for each."""
    rank, (channels, filters) = len(steps), weight.shape[:2]
    shape = (x.shape[0], *(count for _, count in places), groups, *(own.number for own in phases), filters)
    if any(own.taps == 0 for own in phases):
        return zeros(shape, x.dtype)
    dilation, margins = (
        [gap // math.gcd(step, gap) for step, gap in zip(steps, gaps)],
        list[tuple[Size, Size]](),
    )
    for at in reversed(range(rank)):
        axis, own, (first, count), period = (
            at + 2,
            phases[at],
            places[at],
            steps[at] * dilation[at] // gaps[at],
        )
        weight = shapes.pad_along(weight, axis, 0, -weight.shape[axis] % period)
        weight = weight.reshape(shapes.replaced(weight.shape, axis, weight.shape[axis] // period, period))
        weight = shapes.narrow(shapes.narrow(weight, axis, 0, own.taps), axis + 1, own.first_tap, own.number)
        weight = shapes.flip(weight, axis)
        before = own.delay + (own.taps - 1) * dilation[at] - first
        margins.insert(0, (before, first + count - own.delay - x.shape[axis]))
    weight = shapes.reshape(weight, shapes.replaced(weight.shape, 0, groups, channels // groups))
    tap_axes, phase_axes = range(3, weight.ndim, 2), range(4, weight.ndim, 2)
    weight = shapes.flatten(shapes.transpose(weight, (0, *phase_axes, 2, 1, *tap_axes)), 0, rank + 1)
    x = shapes.pad(
        x, [(0, 0), (0, 0), *((largest(before, 0), largest(after, 0)) for before, after in margins)]
    )
    for axis, (before, after) in enumerate(margins, 2):
        x = shapes.narrow(
            x, axis, largest(-before, 0), x.shape[axis] - largest(-before, 0) - largest(-after, 0)
        )
    for axis, (taps, gap, (_, count)) in enumerate(zip(weight.shape[2:], dilation, places), 2):
        x = apply(WINDOW, x, axis=axis, size=taps, step=1, dilation=gap, count=count)  # there may be none
    return correlate(x, weight, groups).reshape(shape)


def by_phases(
    x: Tensor,
    weight: Tensor,
    steps: Sequence[int],
    gaps: Sequence[int],
    crops: Sequence[Size],
    wanted: Sequence[Size],
    groups: int,
) -> Tensor:
    """A transposed convolution, channels last. No zeros stand between inputs or taps, to spread a NaN."""
    rank, kinds = len(steps), list(map(_phases_of, weight.shape[2:], steps, gaps))
    places = [
        (crop // step, ceil_div(crop % step + size, step)) for crop, size, step in zip(crops, wanted, steps)
    ]

    def joined(*chosen: _Phases) -> Tensor:
        if len(chosen) == rank:
            return _some_phases(x, weight, chosen, places, steps, gaps, groups)
        return shapes.concat([joined(*chosen, own) for own in kinds[len(chosen)]], rank + 2 + len(chosen))

    interleaved = [axis for at in range(1, rank + 1) for axis in (at, rank + 1 + at)]
    n, filters = x.shape[0], weight.shape[1] * groups
    whole = shapes.transpose(joined(), (0, *interleaved, rank + 1, -1))
    whole = whole.reshape(n, *(count * step for (_, count), step in zip(places, steps)), filters)
    starts = (0, *(crop % step for crop, step in zip(crops, steps)), 0)
    return shapes.region(whole, starts, (1,) * whole.ndim, (n, *wanted, filters))


def _is_mostly_margin(
    x: Tensor, weight: Tensor, steps: Sequence[int], wanted: Sequence[Size], groups: int
) -> bool:
    """Whether the phases' products with their padding would cost more than storing each tap's product."""
    sizes = [size for size in (*x.shape[1:], *weight.shape, *wanted) if isinstance(size, int) and size]
    if len(sizes) < x.ndim - 1 + weight.ndim + len(wanted) or x.dtype not in (float32, float64):
        return False
    pixels = int(product(x.shape if isinstance(x.shape[0], int) else x.shape[1:]) // x.shape[1])
    depth, waste = int(x.shape[1]) // groups, int(product(wanted)) / int(product((*x.shape[2:], *steps)))
    # That way the weight is packed in every run, which takes enough pixels to be worth it.
    suits = 5 * int(weight.shape[1]) <= 2 * pixels and pixels * int(weight.size) <= _MOST_PRODUCTS * depth
    return suits and depth * waste > depth + _STORING_COST


def _by_taps(
    x: Tensor,
    weight: Tensor,
    steps: Sequence[int],
    gaps: Sequence[int],
    crops: Sequence[int],
    wanted: Sequence[Size],
    groups: int,
) -> Tensor:
    """As `by_phases`, but every pixel meets every tap in one product, whose windows are then added up."""
    rank, n, depth = len(steps), x.shape[0], x.shape[1] // groups
    left = shapes.moveaxis(weight.reshape(groups, depth, *weight.shape[1:]), 1, -1)
    right = shapes.moveaxis(x.reshape(n, groups, depth, *x.shape[2:]), 0, 2)
    # [filters, n, places..., taps...], with the first axis's taps last: those are added first.
    total = contract(left, right, batch=1, inner=1).flatten(0, 1)
    total = total.moveaxis(range(1, rank + 1), range(-1, -rank - 1, -1))
    for axis, (taps, step, gap, crop, size) in enumerate(
        zip(weight.shape[2:], steps, gaps, crops, wanted), 2
    ):
        length = largest((x.shape[axis] - 1) * step + (taps - 1) * gap + 1, crop + size)
        total = shapes.narrow(fold_windows(total, length, axis, taps, step, gap), axis, crop, size)
    return shapes.moveaxis(total, 0, -1)


def convolve_transposed(
    rank: int,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Tensor:
    op = f"conv_transpose{rank}d"
    x, weight, bias = _checked(op, rank, x, weight, bias, groups)
    steps, gaps = per_axis(stride, rank, op, "stride"), per_axis(dilation, rank, op, "dilation")
    crops = per_axis(padding, rank, op, "padding", lowest=0)
    extras = per_axis(output_padding, rank, op, "output_padding", lowest=0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps)):
        raise ShapeError(f"{op}: output_padding {extras} must be below the stride or the dilation")
    images = _batched(x, rank, weight.shape[0], op)
    wanted = [
        (size - 1) * step - 2 * crop + (taps - 1) * gap + 1 + extra
        for size, taps, step, gap, crop, extra in zip(
            images.shape[2:], weight.shape[2:], steps, gaps, crops, extras
        )
    ]
    for size in (*images.shape[2:], *wanted):
        images = require(images, 1, "<=", size, f"{op}: the input {x.shape} leaves no output")
    method = _by_taps if _is_mostly_margin(images, weight, steps, wanted, groups) else by_phases
    return _finished(method(images, weight, steps, gaps, crops, wanted, groups), bias, x, op)


def conv_transpose1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a weight `[channels, filters / groups, taps...]`."""
    return convolve_transposed(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a weight `[channels, filters / groups, taps...]`."""
    return convolve_transposed(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv3d`, with a weight `[channels, filters / groups, taps...]`."""
    return convolve_transposed(3, x, weight, bias, stride, padding, output_padding, groups, dilation)
