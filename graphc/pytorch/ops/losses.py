"""The gradients of losses and layers that PyTorch does not decompose."""

from __future__ import annotations

from typing import Any

from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import typed
from graphc.pytorch.ops.elementwise import pointwise
from graphc.pytorch.registry import lowers
from graphc.tensors import Tensor, creation, indexing, maths
from graphc.tensors.operands import cast, widen

_MEAN = 1  # of the rows' losses


def _as_rows(g: Tensor, x: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """The scores as a matrix, and the gradient of each of a row's terms."""
    rows = widen(x).reshape(x.shape if x.ndim == 2 else (1, x.size))
    return widen(g).reshape(g.size, 1) / (rows.size if reduction == _MEAN else rows.shape[1]), rows


@lowers("multi_margin_loss_backward")
def multi_margin_backward(
    g: Tensor, x: Tensor, labels: Tensor, power: int, margin: Any, weights: Tensor | None, reduction: int
) -> Tensor:
    g, rows = _as_rows(g, x, reduction)
    labels = indexing.checked(
        labels.reshape(rows.shape[0], 1), rows.shape[1], "multi_margin_loss", wrap=False
    )
    is_label = creation.iota(rows.shape[1]) == labels
    excess = typed(margin, rows.dtype) - indexing.pick_along(rows, labels, 1) + rows
    g = g if weights is None else g * weights.flatten()[labels]
    slopes = maths.where((excess > 0) & ~is_label, g if power == 1 else 2 * g * excess, 0)
    return maths.where(is_label, -slopes.sum(1, keepdims=True), slopes).reshape(x.shape)


@lowers("multilabel_margin_loss_backward")
def multilabel_margin_backward(
    g: Tensor, x: Tensor, labels: Tensor, reduction: int, is_label: Tensor
) -> Tensor:
    """A row's labels end at its first negative one."""
    g, rows = _as_rows(g, x, reduction)
    labels = labels.reshape(rows.shape)
    listed = maths.where((labels < 0).cumsum(1) == 0, labels, -1)
    times = (listed[:, :, None] == creation.iota(rows.shape[1])).sum(1)
    is_close = (1 - rows[:, :, None] + rows[:, None, :] > 0) & (times == 0)[:, None, :]
    pairs = cast(is_close, dtypes.int64) * times[:, :, None]
    return maths.multiply(pairs.sum(1) - pairs.sum(2), g).reshape(x.shape)


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(
    g: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> list[Tensor]:
    axes = [axis for axis in range(g.ndim) if axis != dim % g.ndim]
    to_length = (widen(g) * direction).sum(axes, keepdims=True)
    scale, norms = (widen(part).reshape(to_length.shape) for part in (length, norms))
    to_direction = scale / norms * (g - direction * to_length / (norms * norms))
    return [to_direction, (to_length / norms).reshape(length.shape)]


pointwise({"hardshrink_backward softshrink_backward": lambda g, x, bound: maths.where(abs(x) <= bound, 0, g)})
