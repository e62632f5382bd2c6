"""Views: primitives that only say where each element comes from. Kernels fold them into their indexing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphc.ir.dtypes import Array
from graphc.ir.node import Node, Op, Type
from graphc.symbolic import Evaluator, Index, reshape_index


class View(Op):
    """By default the result has the attribute `shape`."""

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


class _Reshape(Rearrangement):
    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return values[0].reshape(sizes.shape(node.shape))

    def source_index(self, node: Node, index: Index) -> Index:
        return reshape_index(index, node.shape, node.inputs[0].shape)

    def result_index(self, node: Node, index: Index) -> Index:
        return reshape_index(index, node.inputs[0].shape, node.shape)


class _Relabel(Rearrangement):
    """The same axes under other formulas, which a requirement makes equal."""

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(0 if size == 1 else at for at, size in zip(index, node.inputs[0].shape))

    def result_index(self, node: Node, index: Index) -> Index:
        return tuple(0 if size == 1 else at for at, size in zip(index, node.shape))


class _Transpose(Rearrangement):
    def infer(self, node: Node) -> Type:
        return self.result_index(node, node.inputs[0].shape), node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return values[0].transpose(node["axes"])

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(index[at] for at in inverse_permutation(node["axes"]))

    def result_index(self, node: Node, index: Index) -> Index:
        return tuple(index[at] for at in node["axes"])


class _Broadcast(View):
    """Adds leading axes, and repeats axes whose size is the number 1."""

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.broadcast_to(values[0], sizes.shape(node.shape))

    def source_index(self, node: Node, index: Index) -> Index:
        shape = node.inputs[0].shape
        return tuple(0 if size == 1 else at for at, size in zip(index[len(index) - len(shape) :], shape))


class _Slice(View):
    """Along each axis, `shape` elements from `starts`, `steps` apart. They all lie inside the input."""

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.asarray(values[0][region(node, node.shape, sizes)])

    def source_index(self, node: Node, index: Index) -> Index:
        return tuple(start + at * step for at, start, step in zip(index, node["starts"], node["steps"]))


class _Window(View):
    """Sliding windows along `axis`: it becomes `count` positions, and a new last axis holds `size` taps."""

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


class _Packed(View):
    """A matmul's right side, of this `shape` and `dtype`, as its input holds it in the target's `layout`."""

    def infer(self, node: Node) -> Type:
        return node["shape"], node["dtype"]


class _Concat(Op):
    """Its inputs end to end along `axis`. Padding is a concatenation with constants."""

    def infer(self, node: Node) -> Type:
        shape = list(node.inputs[0].shape)
        shape[node["axis"]] = sum(part.shape[node["axis"]] for part in node.inputs)
        return tuple(shape), node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        return np.concatenate(values, node["axis"])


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
