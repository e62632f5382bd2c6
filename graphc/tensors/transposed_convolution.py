"""Transposed convolution: a convolution for each phase of the stride, or one product and col2im."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from graphc.errors import ShapeError
from graphc.ir.dtypes import float32, float64, is_float
from graphc.ir.gradients import Gradients
from graphc.ir.views import WINDOW
from graphc.symbolic import Size, at_most, ceil_div, largest, product
from graphc.tensors import shapes
from graphc.tensors.convolution import (
    PerAxis,
    batched,
    by_group,
    checked_operands,
    correlate,
    finished,
    per_axis,
)
from graphc.tensors.creation import zeros
from graphc.tensors.operands import (
    Operand,
    apply,
    cast,
    composite,
    require,
    widen,
)
from graphc.tensors.overlaps import fold_windows
from graphc.tensors.products import contract

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor

_STORING_COST = 18  # of writing a value and reading it again, in multiply-adds
_MANY_FILTERS = 16  # they fill a vector, so they go last
# Of a pixel and a tap, that are held at once. Beyond the cache, storing them costs three times as much.
_CACHED_PRODUCTS, _MOST_PRODUCTS = 1 << 24, 1 << 26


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


def _is_quicker_by_taps(
    x: Tensor, weight: Tensor, steps: Sequence[int], wanted: Sequence[Size], groups: int
) -> bool:
    """Whether the phases' products with their padding would cost more than storing each tap's product."""
    sizes = [size for size in (*x.shape[1:], *weight.shape, *wanted) if isinstance(size, int) and size]
    if len(sizes) < x.ndim - 1 + weight.ndim + len(wanted) or x.dtype not in (float32, float64):
        return False
    pixels = int(product(x.shape if isinstance(x.shape[0], int) else x.shape[1:]) // x.shape[1])
    depth, waste = int(x.shape[1]) // groups, int(product(wanted)) / int(product((*x.shape[2:], *steps)))
    # A few filters are packed in every run, which takes enough pixels to be worth it.
    filters = int(weight.shape[1])
    suits = filters >= _MANY_FILTERS or 5 * filters <= 2 * pixels
    products = pixels * int(weight.size) // max(depth, 1)
    storing = _STORING_COST * (1 if products <= _CACHED_PRODUCTS else 3)
    # Each tap of a phase loads its pixels again, which few filters do not hide.
    return suits and products <= _MOST_PRODUCTS and depth * (waste + 1.25 / filters) > depth + storing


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
    is_last = at_most(_MANY_FILTERS, weight.shape[1])
    # The first axis's taps come last, since those are added first.
    if is_last:  # [n, places..., filters, taps...]
        total = contract(right.moveaxis(1, -1), left.moveaxis((-1, 1), (1, -1)), batch=1, inner=1)
        total = (
            total.moveaxis(0, -2)
            .flatten(-2)
            .moveaxis(range(rank + 1, 2 * rank + 1), range(-1, -rank - 1, -1))
        )
    else:  # [filters, n, places..., taps...]
        total = contract(left, right, batch=1, inner=1).flatten(0, 1)
        total = total.moveaxis(range(1, rank + 1), range(-1, -rank - 1, -1))
    geometry = zip(x.shape[2:], weight.shape[2:], steps, gaps, crops, wanted)
    for axis, (count, taps, step, gap, crop, size) in enumerate(geometry, 1 if is_last else 2):
        length = largest((count - 1) * step + (taps - 1) * gap + 1, crop + size)
        total = shapes.narrow(fold_windows(total, length, axis, taps, step, gap), axis, crop, size)
    return total if is_last else shapes.moveaxis(total, 0, -1)


def _filters_gradient(patches: Tensor, g: Tensor, groups: int) -> Tensor:
    """Of `correlate`, given that of its result with the channels first."""
    rank, (n, filters, *places), depth = g.ndim - 2, g.shape, patches.shape[1] // groups
    if depth == 1 and filters == groups:
        terms = widen(patches) * widen(g).reshape(*g.shape, *[1] * rank)
        return terms.sum((0, *range(2, g.ndim)), dtype=terms.dtype)[:, None]
    left = by_group(patches, groups, depth).moveaxis(range(1, rank + 2), range(-rank - 1, 0))
    right = g.reshape(n, groups, filters // groups, *places).moveaxis((1, 2), (0, -1))
    return contract(left, right, batch=1, inner=rank + 1).moveaxis((-1, -2), (1, 2)).flatten(0, 1)


def _gradient(
    t: Toolkit,
    g: Tensor,
    y: Tensor,
    result: Tensor,
    x: Tensor,
    weight: Tensor,
    steps: Sequence[int],
    gaps: Sequence[int],
    crops: Sequence[int],
    groups: int,
) -> Gradients:
    """That of the image is the convolution of `g`. The weight has the gradient that it would have there."""
    patches = cast(shapes.moveaxis(g, -1, 1), x.dtype)
    for axis, (taps, step, gap, crop) in enumerate(zip(weight.shape[2:], steps, gaps, crops), 2):
        missing = (x.shape[axis] - 1) * step + (taps - 1) * gap + 1 - crop - patches.shape[axis]
        patches = shapes.pad_along(patches, axis, crop, largest(missing, 0))
    for axis, (taps, step, gap) in enumerate(zip(weight.shape[2:], steps, gaps), 2):
        patches = apply(WINDOW, patches, axis=axis, size=taps, step=step, dilation=gap, count=x.shape[axis])
    to_image, to_weight = (
        correlate(patches, weight, groups).moveaxis(-1, 1),
        _filters_gradient(patches, x, groups),
    )
    return None, to_image.reshape(x.shape), to_weight.reshape(weight.shape)  # groups round a dynamic size


@composite(gradient=_gradient)
def TRANSPOSED_CONVOLUTION(result: Tensor, x: Tensor, weight: Tensor, **geometry: object) -> Tensor:
    """`result`, whichever way it was made. Its gradient op by op would be far slower."""
    return result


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
    x, weight, bias = checked_operands(op, rank, x, weight, bias, groups)
    steps, gaps = per_axis(stride, rank, op, "stride"), per_axis(dilation, rank, op, "dilation")
    crops = per_axis(padding, rank, op, "padding", lowest=0)
    extras = per_axis(output_padding, rank, op, "output_padding", lowest=0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps)):
        raise ShapeError(f"{op}: output_padding {extras} must be below the stride or the dilation")
    images = batched(x, rank, weight.shape[0], op)
    wanted = [
        (size - 1) * step - 2 * crop + (taps - 1) * gap + 1 + extra
        for size, taps, step, gap, crop, extra in zip(
            images.shape[2:], weight.shape[2:], steps, gaps, crops, extras
        )
    ]
    for size in (*images.shape[2:], *wanted):
        images = require(images, 1, "<=", size, f"{op}: the input {x.shape} leaves no output")
    method = _by_taps if _is_quicker_by_taps(images, weight, steps, wanted, groups) else by_phases
    result = method(images, weight, steps, gaps, crops, wanted, groups)
    if is_float(x.dtype):
        result = apply(
            TRANSPOSED_CONVOLUTION, result, images, weight, steps=steps, gaps=gaps, crops=crops, groups=groups
        )
    return finished(result, bias, x, op)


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
