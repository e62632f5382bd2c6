"""Views, concatenation, and writing into a slice."""

from __future__ import annotations

from collections.abc import Sequence

from graphc.ir.node import Node
from graphc.ir.structured import ASSIGN
from graphc.ir.views import BROADCAST, CONCAT, RELABEL, RESHAPE, SLICE, TRANSPOSE, WINDOW
from graphc.onnx.exporting.builder import Value
from graphc.onnx.exporting.translation import Compact, Translation, exports
from graphc.symbolic import Shape, Size, nonnegative
from graphc.tensors.shapes import replaced

_FIRST, _LAST = -(2**63), 2**63 - 1


def _added_units(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that make `long` of `short`, if any do."""
    rest, added = list(short), []
    for axis, size in enumerate(long):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if rest else added


def reshaped(t: Translation, x: Value, old: Shape, new: Shape) -> Value:
    if old == new:
        return x
    if added := _added_units(old, new):
        return x.op("Unsqueeze", added)
    if dropped := _added_units(new, old):
        return x.op("Squeeze", dropped)
    # Runtimes know more of a constant shape, in which 0 keeps a size and -1 takes what is left.
    dynamic = [axis for axis, size in enumerate(new) if not isinstance(size, int)]
    are_kept = all(old[axis : axis + 1] == (new[axis],) for axis in dynamic)
    if 0 not in new and (are_kept or len(dynamic) == 1):
        return x.op("Reshape", [size if isinstance(size, int) else 0 if are_kept else -1 for size in new])
    return x.op("Reshape", t.sizes.vector(new), allowzero=1)


def flipped(x: Value, axes: Sequence[int]) -> Value:
    count = len(axes)
    return x.op("Slice", [-1] * count, [_FIRST] * count, axes, [-1] * count) if axes else x


def narrowed(t: Translation, x: Value, axis: int, start: Size, stop: Size) -> Value:
    return x.op("Slice", t.sizes.vector((start,)), t.sizes.vector((stop,)), [axis])


def joined(parts: Sequence[Value], axis: int) -> Value:
    return parts[0].op("Concat", *parts[1:], axis=axis)


def _places(t: Translation, start: Size, step: Size, count: Size) -> Value:
    return t.iota(count) * t.sizes.scalar(step) + t.sizes.scalar(start)


def sliced(t: Translation, x: Value, old: Shape, starts: Shape, steps: Shape, shape: Shape) -> Value:
    """ONNX reads an end of -1 as the last element, so a slice that goes down is taken upwards and flipped."""
    cuts: list[tuple[Size, Size, Size, Size]] = []
    backwards = []
    for axis, (size, start, step, count) in enumerate(zip(old, starts, steps, shape)):
        if nonnegative(-step - 1):
            backwards.append(axis)
            start, step = start + (count - 1) * step, -step
        if not nonnegative(step - 1):
            x = x.op("Gather", _places(t, start, step, count), axis=axis)
        elif (start, step, count) != (0, 1, size):
            cuts.append((start, _LAST if start + count == size else start + count * step, axis, step))
    return flipped(x.op("Slice", *map(t.sizes.vector, zip(*cuts))) if cuts else x, backwards)


@exports(BROADCAST)
def _broadcast(t: Translation, node: Node) -> Compact:
    return t.compact(node.inputs[0])


@exports(RELABEL)
def _relabel(t: Translation, node: Node) -> Compact:
    (source,) = node.inputs
    value, shape = t.compact(source)
    first = len(node.shape) - len(shape)
    sides = zip(shape, source.shape[first:], node.shape[first:])
    return Compact(value, tuple(new if own == old else own for own, old, new in sides))


def _common_start(a: Shape, b: Shape) -> int:
    return next((axis for axis, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


@exports(RESHAPE)
def _reshape(t: Translation, node: Node) -> Compact:
    """Axes that it leaves alone stay compact. So do the others, if they all are."""
    old, new = node.inputs[0].shape, node.shape
    first = _common_start(old, new)
    kept = _common_start(old[first:][::-1], new[first:][::-1])
    source = t.compact(node.inputs[0]).padded(len(old))
    before, after = source.shape[:first], source.shape[len(old) - kept :]
    old, new = old[first : len(old) - kept], new[first : len(new) - kept]
    if old and set(source.shape[first : first + len(old)]) == {1}:
        old, new = (1,) * len(old), (1,) * len(new)
    old, new = before + old + after, before + new + after
    return Compact(reshaped(t, t.expanded(source, old), old, new), new)


@exports(TRANSPOSE)
def _transpose(t: Translation, node: Node) -> Compact:
    value, shape = t.compact(node.inputs[0]).padded(len(node.shape))
    return Compact(value.transposed(node["axes"]), tuple(shape[axis] for axis in node["axes"]))


@exports(SLICE)
def _slice(t: Translation, node: Node) -> Value:
    (source,) = node.inputs
    return sliced(t, t.full(source), source.shape, node["starts"], node["steps"], node.shape)


@exports(WINDOW)
def _window(t: Translation, node: Node) -> Value:
    """Those that are no convolution or pool, as in a filter's gradient."""
    firsts = _places(t, 0, node["step"], node["count"]).op("Unsqueeze", [1])
    places = firsts + _places(t, 0, node["dilation"], node["size"])
    taps = node["axis"] + 1
    windows = t.full(node.inputs[0]).op("Gather", places, axis=node["axis"])
    return windows.transposed([*range(taps), *range(taps + 1, len(node.shape)), taps])


@exports(CONCAT)
def _concat(t: Translation, node: Node) -> Value:
    return joined([t.full(part) for part in node.inputs], node["axis"])


@exports(ASSIGN)
def _assign(t: Translation, node: Node) -> Value:
    """The values grow to the base's size one axis at a time, from the last."""
    base, new = node.inputs
    starts, steps, shape, result = node["starts"], node["steps"], new.shape, t.full(new)
    for axis in reversed(range(len(shape))):
        start, step, count, size = starts[axis], steps[axis], shape[axis], base.shape[axis]
        if (start, step, count) == (0, 1, size):
            continue
        starts, steps = replaced(starts, axis, 0), replaced(steps, axis, 1)
        around = sliced(t, t.full(base), base.shape, starts, steps, replaced(shape, axis, size))
        if step == 1:
            before = [narrowed(t, around, axis, 0, start)] if start != 0 else []
            after = [narrowed(t, around, axis, start + count, _LAST)] if start + count != size else []
            result = joined([*before, result, *after], axis)
        else:
            along = (count,) + (1,) * (len(shape) - axis - 1)
            places = Compact(reshaped(t, _places(t, start, step, count), (count,), along), along)
            result = around.op("ScatterElements", t.expanded(places, shape), result, axis=axis)
        shape = replaced(shape, axis, size)
    return result
