"""Each primitive on a batch. A rule gets the node for one example, the batch's size and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from graphc.ir.elementwise import Elementwise
from graphc.ir.graph import walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import CONSTANT
from graphc.ir.structured import ARGSORT, ASSIGN, CUMSUM, GATHER, MATMUL, SCATTER, Composite, Reduce
from graphc.ir.views import BROADCAST, CONCAT, RELABEL, RESHAPE, SLICE, TRANSPOSE, WINDOW
from graphc.symbolic import Size
from graphc.tensors import Tensor, shapes
from graphc.tensors.activations import LAYER_NORM, RMS_NORM
from graphc.tensors.attention import ATTENTION_STATISTIC, TILED
from graphc.tensors.creation import positions
from graphc.tensors.fourier import FOURIER
from graphc.tensors.operands import apply, before_broadcast, wrap


class Mapped(NamedTuple):
    value: Tensor
    is_batched: bool

    def whole(self, size: Size) -> Tensor:
        """With the batch's axis."""
        if self.is_batched:
            return self.value
        source = wrap(before_broadcast(self.value.node), self.value.history)
        return source.broadcast_to((size, *self.value.shape))


Rule = Callable[..., Tensor]

# How each attribute that counts or lists axes changes with a further first axis.
_SHIFTED: dict[str, Callable[[Any, Size], Any]] = {
    "axis": lambda axis, size: axis + 1,
    "axes": lambda axes, size: tuple(axis + 1 for axis in axes),
    "shape": lambda shape, size: (size, *shape),
    "starts": lambda starts, size: (0, *starts),
    "steps": lambda steps, size: (1, *steps),
}


def _with_first_axis(node: Node, size: Size, *inputs: Mapped) -> Tensor:
    attributes = {
        name: _SHIFTED[name](x, size) if name in _SHIFTED else x for name, x in node.attributes.items()
    }
    return apply(node.op, *(x.whole(size) for x in inputs), **attributes)


def _transpose(node: Node, size: Size, x: Mapped) -> Tensor:
    return shapes.transpose(x.value, (0, *(axis + 1 for axis in node["axes"])))


def _broadcast(node: Node, size: Size, x: Mapped) -> Tensor:
    added = range(1, 1 + len(node.shape) - len(node.inputs[0].shape))
    return apply(BROADCAST, shapes.expand_dims(x.value, added), shape=(size, *node.shape))


def _matmul(node: Node, size: Size, left: Mapped, right: Mapped) -> Tensor:
    """Against a side that all examples share, they are more rows or columns of one product."""
    batch, inner = node["batch"], node["inner"]
    if left.is_batched and right.is_batched:
        return apply(MATMUL, left.value, right.value, batch=batch + 1, inner=inner)
    if left.is_batched:
        rows = shapes.moveaxis(left.value, 0, batch)
        return shapes.moveaxis(apply(MATMUL, rows, right.value, **node.attributes), batch, 0)
    # The sides change places, so that the shared one, often a weight, is the one that is packed.
    _, own_rows, _, own_columns = map(len, MATMUL.groups(node))

    def inner_moved(x: Tensor, source: int, destination: int) -> Tensor:
        return shapes.moveaxis(x, range(source, source + inner), range(destination, destination + inner))

    rows = shapes.moveaxis(inner_moved(right.value, 1 + batch, 1 + batch + own_columns), 0, batch)
    product = apply(MATMUL, rows, inner_moved(left.value, batch + own_rows, batch), **node.attributes)
    columns = range(batch + 1, batch + 1 + own_columns)
    return shapes.moveaxis(product, [batch, *columns], [0, *range(product.ndim - own_columns, product.ndim)])


def _own_indices(size: Size, indices: Sequence[Mapped]) -> list[Tensor]:
    """With a first one, which is the example's number."""
    whole = [x.whole(size) for x in indices]
    return [positions(whole[0].shape, [0]).broadcast_to(whole[0].shape), *whole]


def _gather(node: Node, size: Size, table: Mapped, *indices: Mapped) -> Tensor:
    axis = node["axis"]
    if not any(x.is_batched for x in indices):
        return apply(GATHER, table.value, *(x.value for x in indices), **node.attributes | {"axis": axis + 1})
    if table.is_batched:
        picked = apply(GATHER, table.value.moveaxis(0, axis), *_own_indices(size, indices), **node.attributes)
    else:
        picked = apply(GATHER, table.value, *(x.whole(size) for x in indices), axis=axis)
    return shapes.moveaxis(picked, axis, 0)


def _scatter(node: Node, size: Size, table: Mapped, values: Mapped, *indices: Mapped) -> Tensor:
    axis, sides = node["axis"], (table.whole(size), values.whole(size))
    if not any(x.is_batched for x in indices):
        return apply(SCATTER, *sides, *(x.value for x in indices), **node.attributes | {"axis": axis + 1})
    moved = (shapes.moveaxis(side, 0, axis) for side in sides)
    return shapes.moveaxis(apply(SCATTER, *moved, *_own_indices(size, indices), **node.attributes), axis, 0)


def _norm(node: Node, size: Size, x: Mapped, eps: Mapped, *affine: Mapped) -> Tensor:
    return apply(node.op, x.whole(size), eps.value, *(part.whole(size) for part in affine), **node.attributes)


RULES: dict[Op, Rule] = {
    **dict.fromkeys((RESHAPE, RELABEL, SLICE, WINDOW, CONCAT, ASSIGN, CUMSUM, ARGSORT), _with_first_axis),
    **dict.fromkeys((*TILED, ATTENTION_STATISTIC, FOURIER), _with_first_axis),
    **dict.fromkeys((LAYER_NORM, RMS_NORM), _norm),
    TRANSPOSE: _transpose,
    BROADCAST: _broadcast,
    MATMUL: _matmul,
    GATHER: _gather,
    SCATTER: _scatter,
}


def _is_pointwise(node: Node) -> bool:
    if not isinstance(node.op, Composite):
        return isinstance(node.op, Elementwise) or node.op is CONSTANT
    steps = (x for x in walk([node.op.body(node)], stop=node.inputs) if x not in node.inputs)
    return all(x.shape == node.shape for x in node.inputs) and all(map(_is_pointwise, steps))


def rule_for(node: Node, inputs: Sequence[Mapped]) -> Rule | None:
    """A composite that has none is batched as its body."""
    if node.op in (LAYER_NORM, RMS_NORM) and inputs[1].is_batched:
        return None
    is_along_axes = isinstance(node.op, Reduce | Composite) and "axes" in node.attributes
    return RULES.get(node.op) or (_with_first_axis if is_along_axes or _is_pointwise(node) else None)
