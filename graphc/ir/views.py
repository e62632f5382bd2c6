"""Views: primitives that only say where each element comes from. Kernels fold them into their indexing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from graphc.ir import checks
from graphc.ir.checks import expect
from graphc.ir.dtypes import Array
from graphc.ir.forms import Saved, at_least
from graphc.ir.gradients import Gradients
from graphc.ir.node import Node, Op, Type
from graphc.symbolic import Evaluator, Fact, Index, Shape, Size, nonnegative, product, reshape_index, smallest

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor


class View(Op):
    """By default the result has the attribute `shape`."""

    takes_complex = True

    def infer(self, node: Node) -> Type:
        return node["shape"], node.inputs[0].dtype

    def source_index(self, node: Node, index: Index) -> Index:
        """Where in the input the element at `index` stands."""
        raise NotImplementedError


class Rearrangement(View):
    """A view that shows every element of its input exactly once."""

    def result_index(self, node: Node, index: Index) -> Index:
        """Where in the result the input's element at `index` stands."""
        raise NotImplementedError


def before_rearrangements(node: Node) -> Node:
    while isinstance(node.op, Rearrangement):
        (node,) = node.inputs
    return node


class _Reshape(Rearrangement):
    saved = Saved(1, shape="sizes")

    def bounds(self, x: Node, shape: Shape) -> Iterator[Fact]:
        yield x.size, "==", product(shape)

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return values[0].reshape(sizes.shape(node.shape))

    def source_index(self, node: Node, index: Index) -> Index:
        return reshape_index(index, node.shape, node.inputs[0].shape)

    def result_index(self, node: Node, index: Index) -> Index:
        return reshape_index(index, node.inputs[0].shape, node.shape)

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Gradients:
        return [t.apply(self, g, shape=x.shape)]


class _Relabel(Rearrangement):
    """The same axes under other formulas, which a requirement makes equal."""

    saved = Saved(1, shape="sizes")

    def check(self, x: Node, shape: Shape) -> None:
        expect(len(x.shape) == len(shape), "its ranks differ")

    def bounds(self, x: Node, shape: Shape) -> Iterator[Fact]:
        return ((own, "==", size) for own, size in zip(x.shape, shape))

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(0 if size == 1 else at for at, size in zip(index, node.inputs[0].shape))

    def result_index(self, node: Node, index: Index) -> Index:
        return tuple(0 if size == 1 else at for at, size in zip(index, node.shape))

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Gradients:
        return [t.apply(self, g, shape=x.shape)]


class _Transpose(Rearrangement):
    saved = Saved(1, axes="counts")

    def check(self, x: Node, axes: Sequence[int]) -> None:
        expect(sorted(axes) == list(range(len(x.shape))), "its axes are not its input's, each once")

    def infer(self, node: Node) -> Type:
        return self.result_index(node, node.inputs[0].shape), node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return values[0].transpose(node["axes"])

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(index[at] for at in inverse_permutation(node["axes"]))

    def result_index(self, node: Node, index: Index) -> Index:
        return tuple(index[at] for at in node["axes"])

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, x: Tensor, axes: Sequence[int]) -> Gradients:
        return [g.permute(inverse_permutation(axes))]


class _Broadcast(View):
    """Adds leading axes, and repeats axes whose size is the number 1."""

    saved = Saved(1, shape="sizes")

    def check(self, x: Node, shape: Shape) -> None:
        stretches = all(old in (1, new) for old, new in zip(reversed(x.shape), reversed(shape)))
        expect(stretches and len(x.shape) <= len(shape), "its input does not broadcast to its shape")

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.broadcast_to(values[0], sizes.shape(node.shape))

    def source_index(self, node: Node, index: Index) -> Index:
        shape = node.inputs[0].shape
        return tuple(0 if size == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape))

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, x: Tensor, shape: Shape) -> Gradients:
        before = (1,) * (g.ndim - x.ndim) + x.shape
        repeated = [axis for axis, size in enumerate(shape) if size != before[axis]]
        return [(g.sum(repeated) if repeated else g).reshape(x.shape)]


class _Slice(View):
    """Along each axis, `shape` elements from `starts`, `steps` apart. They all lie inside the input."""

    saved = Saved(1, starts="sizes", steps="sizes", shape="sizes")

    def check(self, x: Node, starts: Shape, steps: Shape, shape: Shape) -> None:
        expect(len(x.shape) == len(starts) == len(steps) == len(shape), "its ranks differ")

    def bounds(self, x: Node, starts: Shape, steps: Shape, shape: Shape) -> Iterator[Fact]:
        """Along each axis, the first and the last element lie inside, if there are any."""
        for size, start, step, count in zip(x.shape, starts, steps, shape):
            yield checks.not_zero(step)
            yield from (*checks.in_int64(start), *checks.in_int64(step))
            for end in (start, start + (count - 1) * step):
                yield 0, "<=", smallest(count, 1) * end
                yield smallest(count, 1) * (end + 1), "<=", size

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.asarray(values[0][region(node, node.shape, sizes)])

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(start + at * step for at, start, step in zip(index, node["starts"], node["steps"]))

    def gradient(
        self, t: Toolkit, g: Tensor, y: Tensor, x: Tensor, starts: Shape, steps: Shape, shape: Shape
    ) -> Gradients:
        """Where it can be a view, which fuses into its reader, it is one."""
        margins = [(start, size - start - count) for start, size, count in zip(starts, x.shape, shape)]
        if set(steps) == {1} and all(nonnegative(width) for pair in margins for width in pair):
            return [g.pad(margins)]
        cuts = zip(starts, steps, shape)
        if shape == x.shape and all((start, step) in ((0, 1), (size - 1, -1)) for start, step, size in cuts):
            return [t.region(g, starts, steps, shape)]
        return [t.assign(t.zeros(x.shape, x.dtype), g, starts=starts, steps=steps)]


class _Window(View):
    """Sliding windows along `axis`: it becomes `count` positions, and a new last axis holds `size` taps."""

    saved = Saved(1, axis="count", size="size", step="count", dilation="count", count="size")

    def check(self, x: Node, axis: int, size: Size, step: int, dilation: int, count: Size) -> None:
        checks.has_axes(x, axis + 1)
        expect(step and dilation, "it does not move")

    def bounds(self, x: Node, axis: int, size: Size, step: int, dilation: int, count: Size) -> Iterator[Fact]:
        reach = (count - 1) * step + (size - 1) * dilation + 1
        yield smallest(count, 1) * smallest(size, 1) * reach, "<=", x.shape[axis]

    def infer(self, node: Node) -> Type:
        shape = list(node.inputs[0].shape)
        shape[node["axis"]] = node["count"]
        return (*shape, node["size"]), node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        positions, taps = np.ogrid[: sizes(node["count"]), : sizes(node["size"])]
        windows: Array = np.take(values[0], positions * node["step"] + taps * node["dilation"], node["axis"])
        return np.moveaxis(windows, node["axis"] + 1, -1)

    def source_index(self, node: Node, index: Index) -> Index:
        *source, tap = index
        source[node["axis"]] = source[node["axis"]] * node["step"] + tap * node["dilation"]
        return tuple(source)

    def gradient(
        self,
        t: Toolkit,
        g: Tensor,
        y: Tensor,
        x: Tensor,
        axis: int,
        size: Size,
        step: int,
        dilation: int,
        count: Size,
    ) -> Gradients:
        return [t.fold_windows(g, x.shape[axis], axis, size, step, dilation)]


class _Packed(View):
    """A matmul's right side, of this `shape` and `dtype`, as its input holds it in the target's `layout`."""

    def infer(self, node: Node) -> Type:
        return node["shape"], node["dtype"]


class _Concat(Op):
    """Its inputs end to end along `axis`. Padding is a concatenation with constants."""

    saved, takes_complex = Saved(at_least(1), axis="count"), True

    def check(self, *parts: Node, axis: int) -> None:
        for part in parts:
            checks.has_axes(part, axis + 1)
        rest = {(part.dtype, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
        expect(len(rest) == 1, "its inputs differ in dtype, or along another axis")

    def infer(self, node: Node) -> Type:
        shape = list(node.inputs[0].shape)
        shape[node["axis"]] = sum(part.shape[node["axis"]] for part in node.inputs)
        return tuple(shape), node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.concatenate(values, node["axis"])

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, *parts: Tensor, axis: int) -> Gradients:
        counts = [part.shape[axis] for part in parts]
        return [t.narrow(g, axis, start, count) for start, count in zip(accumulate([0, *counts]), counts)]


RESHAPE = _Reshape("reshape")
RELABEL = _Relabel("relabel")
TRANSPOSE = _Transpose("transpose")
BROADCAST = _Broadcast("broadcast")
SLICE = _Slice("slice")
WINDOW = _Window("window")
PACKED = _Packed("packed")
CONCAT = _Concat("concat")


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def only_unit_axes_differ(reshape: Node) -> bool:
    before, after = ([size for size in x.shape if size != 1] for x in (reshape.inputs[0], reshape))
    return before == after


def region(node: Node, shape: Index, sizes: Evaluator) -> tuple[slice, ...]:
    """NumPy's slices for a node's `starts` and `steps`."""
    slices = []
    for start, step, count in zip(
        sizes.shape(node["starts"]), sizes.shape(node["steps"]), sizes.shape(shape)
    ):
        stop = start + count * step
        slices.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
    return tuple(slices)
