"""Weights packed for dot-product instructions, which multiply and add 2 or 4 narrow numbers in each word."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from graphc.backends.llvm.layouts.panels import interleaved_panels, with_packed
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.dtypes import DType
from graphc.ir.graph import postorder
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, constant, value_of
from graphc.ir.structured import MATMUL
from graphc.ir.views import BROADCAST, CONCAT, WINDOW, View, before_rearrangements
from graphc.ir.windows import paddings, under_windows, with_windows
from graphc.schedule.channels import stored_channels_last
from graphc.symbolic import Size, product, round_up
from graphc.tensors import shapes
from graphc.tensors.convolution import by_group, is_by_group
from graphc.tensors.core import Tensor
from graphc.tensors.operands import apply, cast, wrap


@dataclass(frozen=True)
class DotProduct:
    """An instruction, and its layout: panels of 32-bit words, each with one column's next values along K."""

    left: DType
    right: DType
    instruction: str  # LLVM's name for it
    words_at_once: int = 1

    @property
    def k_per_word(self) -> int:
        return 4 // self.left.itemsize

    def rows(self, k_size: Size) -> Size:
        return round_up(k_size, self.k_per_word * self.words_at_once) // self.k_per_word


def _range(root: Node) -> tuple[float, float]:
    """Bounds on an int32 value, from the narrow values that it is made of."""

    def is_followed(node: Node) -> bool:
        return node.op in (ew.ADD, ew.SUBTRACT, CONCAT) or isinstance(node.op, View)

    found: dict[Node, tuple[float, float]] = {}
    for node in postorder([root], lambda node: node.inputs if is_followed(node) else ()):
        if node.op is CONSTANT:
            found[node] = value_of(node), value_of(node)
        elif not is_followed(node):
            found[node] = dtypes.limits(node.inputs[0].dtype if node.op is ew.CAST else node.dtype)
        else:
            lows, highs = zip(*map(found.__getitem__, node.inputs))
            if node.op is ew.ADD:
                found[node] = sum(lows), sum(highs)
            elif node.op is ew.SUBTRACT:
                found[node] = lows[0] - highs[1], highs[0] - lows[1]
            else:
                found[node] = min(lows), max(highs)
    return found[root]


def _fits(operand: Node, dtype: DType) -> bool:
    if operand.dtype != dtypes.int32 or not dtypes.is_integer(dtype):
        return operand.dtype == dtype
    (low, high), (lowest, highest) = _range(operand), dtypes.limits(dtype)
    return lowest <= low and high <= highest


def _packed(matmul: Node, dots: DotProduct, width: int) -> Node:
    batch, _, k_size, columns = map(product, MATMUL.groups(matmul))
    words, per_word = dots.rows(k_size), dots.k_per_word
    matrix = cast(wrap(matmul.inputs[1]), dots.right).reshape(batch, k_size, columns)
    padded = shapes.pad(matrix, [(0, 0), (0, words * per_word - k_size), (0, 0)])
    panels = interleaved_panels(
        shapes.flatten(padded.reshape(batch, words, per_word, columns).mT, 2), width * per_word
    )
    return with_packed(matmul, panels, dots)


def _as_bytes(operand: Node, k_axes: range, dtype: DType) -> tuple[Tensor, Tensor] | None:
    """`operand` as `bytes - zero`, with bytes that fit `dtype`, and one zero along the `k_axes`."""
    if _fits(operand, dtype):
        outer = tuple(size for at, size in enumerate(operand.shape) if at not in k_axes)
        return wrap(operand), wrap(constant(0, operand.dtype, outer))
    codes, zero = (
        operand.inputs if operand.op is ew.SUBTRACT else (operand, constant(0, operand.dtype, operand.shape))
    )
    if codes.op is not ew.CAST or codes.inputs[0].dtype not in dtypes.BYTES:
        return None
    own = zero.inputs[0].shape if zero.op is BROADCAST else ()
    varies = any(size != 1 and at in k_axes for at, size in enumerate(own, len(operand.shape) - len(own)))
    if zero.op not in (CONSTANT, BROADCAST) or varies:
        return None
    shift = int(dtypes.limits(dtype)[0] - dtypes.limits(codes.inputs[0].dtype)[0])
    counts = tuple(1 if at in k_axes else size for at, size in enumerate(zero.shape))
    first = shapes.squeeze(shapes.region(wrap(zero), (0,) * len(counts), (1,) * len(counts), counts), k_axes)
    return wrap(codes) + shift, first + shift


def _without_zero_points(matmul: Node, dots: DotProduct, width: int) -> Node | None:
    """`(a - z) @ (b - w)` is `a @ b - z * sum(b) - w * sum(a - z)`, exactly, since integers wrap."""
    batch, rows, summed, columns = map(len, MATMUL.groups(matmul))
    left_k, right_k = range(batch + rows, batch + rows + summed), range(batch, batch + summed)
    left, right = matmul.inputs
    sides = _as_bytes(left, left_k, dots.left), _as_bytes(right, right_k, dots.right)
    if not (sides[0] and sides[1]):
        return None
    (a, z), (b, w) = sides[0], sides[1]

    def for_rows(x: Tensor) -> Tensor:
        return x.reshape(x.shape + (1,) * columns)

    def for_columns(x: Tensor) -> Tensor:
        return shapes.expand_dims(x, range(batch, batch + rows))

    result = wrap(_packed(apply(MATMUL, a, b, **matmul.attributes).node, dots, width))
    if value_of(z.node) != 0:
        result -= for_rows(z) * for_columns(b.sum(right_k, dtype=b.dtype))
    if value_of(w.node) != 0:
        result -= for_columns(w) * for_rows(wrap(left).sum(left_k, dtype=a.dtype))
    return result.node


def _byte_convolution(matmul: Node, dots: DotProduct, width: int) -> Node | None:
    """Its image is stored once as bytes, padded with its zero point, and with whole words of channels."""
    left, right = matmul.inputs
    image, spare = before_rearrangements(left), -left.shape[-1] % dots.k_per_word
    if image.op is not WINDOW or left.shape[: matmul["batch"]] != (1,) or not is_by_group(left, image):
        return None
    if (
        len(MATMUL.groups(matmul)[-1]) != 1
        or not _fits(right, dots.right)
        or (spare == 0 and _fits(left, dots.left))
    ):
        return None
    image, views = under_windows(image)
    margins = list(paddings(image))
    image = margins[-1].inside if margins else image
    found = _as_bytes(image, range(len(image.shape)), dots.left)
    if not found or not _fits(found[1].node, dots.left) or min(x["axis"] for x in views) < 2:
        return None
    codes, zero = (cast(x, dots.left) for x in found)
    for _, axis, before, after in reversed(margins):
        codes = shapes.pad_along(codes, axis, before, after, zero)
    codes = shapes.pad_along(codes, 1, 0, spare, zero)
    patches = stored_channels_last(codes.node, codes.node) if margins or spare != 0 else codes.node
    rows = cast(by_group(wrap(with_windows(patches, views)), 1, codes.shape[1]), left.dtype)
    weight = shapes.pad_along(wrap(right), len(right.shape) - 2, 0, spare)
    totals = wrap(_packed(apply(MATMUL, rows, weight, **matmul.attributes).node, dots, width))
    return (totals - found[1] * wrap(right).sum(range(len(right.shape) - 1), dtype=right.dtype)).node


def with_dots(matmul: Node, widths: Mapping[DotProduct, int]) -> Node | None:
    """The matmul by a weight that is packed for the first instruction which its operands fit."""
    _, _, k_size, _ = map(product, MATMUL.groups(matmul))
    for dots, width in widths.items() if k_size != 0 else ():
        takes_bytes = dots.left.itemsize == 1 and matmul.dtype == dtypes.int32
        if takes_bytes and (rewritten := _byte_convolution(matmul, dots, width)):
            return rewritten
        if _fits(matmul.inputs[0], dots.left) and _fits(matmul.inputs[1], dots.right):
            return _packed(matmul, dots, width)
        if takes_bytes and (rewritten := _without_zero_points(matmul, dots, width)):
            return rewritten
    return None
