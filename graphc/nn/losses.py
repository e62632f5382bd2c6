"""Losses. They work in float32 or wider, and give that dtype."""

from __future__ import annotations

import math

from graphc.autodiff.reverse import Toolkit
from graphc.errors import DTypeError, ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.gradients import Gradients
from graphc.ir.structured import GATHER, MAX
from graphc.symbolic import at_most
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import iota
from graphc.tensors.indexing import checked, pick_along
from graphc.tensors.operands import (
    Operand,
    apply,
    as_axis,
    as_float,
    as_tensor,
    cast,
    composite,
    converted,
    fit,
    promoted,
    stretch,
    widen,
)
from graphc.tensors.reductions import reduce

# PyTorch's bounds, which keep the loss of a sure and wrong answer finite, and its gradient.
_LOWEST_LOG, _LOWEST_VARIANCE = -100.0, 1e-12


def _reduced(losses: Tensor, reduction: str, op: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"{op}: reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _alike(input: Operand, target: Operand, op: str) -> tuple[Tensor, Tensor]:
    """They do not broadcast: `[n, 1]` against `[n]` would silently compare every pair."""
    x, y = map(widen, promoted(op, input, target, floating=True))
    return x, fit(y, x.shape, f"{op}: the input has shape {x.shape}, but the target has shape {y.shape}")


def _times(weight: Operand, losses: Tensor) -> Tensor:
    """`weight * losses`, in which a weight of 0 also cancels an infinite loss, and its gradient."""
    return maths.multiply(weight, maths.where(maths.equal(weight, 0) & (losses == math.inf), 0, losses))


def _weighted(terms: Tensor, weight: Operand | None, op: str) -> Tensor:
    """The weight may repeat to fill the terms, but never the terms to fill the weight."""
    if weight is None:
        return terms
    terms, weight = promoted(op, terms, weight)
    complaint = f"{op}: a weight of shape {weight.shape} does not fit the input {terms.shape}"
    return _times(stretch(weight, terms.shape, complaint), terms)


def _class_axis(logits: Tensor, target: Tensor) -> int:
    """PyTorch has the classes second, and language models have them last. The labels' shape tells which."""
    last = logits.ndim - 1
    if last < 2:
        return last
    fitting = [at for at in (1, last) if target.shape in (shapes.replaced(logits.shape, at), logits.shape)]
    if len(fitting) == 2:
        raise ShapeError(
            f"cross_entropy: with logits {logits.shape} and a target {target.shape}, the classes "
            "could be the second axis or the last; pass axis=1 or axis=-1"
        )
    return fitting[0] if fitting else last


def _top_and_total(logits: Tensor) -> tuple[Tensor, Tensor]:
    top = maths.without_gradient(reduce(MAX, logits, -1, True))
    return top, maths.exp(logits - top).sum(-1, keepdims=True)


def _surprise_gradient(t: Toolkit, g: Tensor, y: Tensor, logits: Tensor, labels: Tensor) -> Gradients:
    """One elementwise formula. Through the body it would be a scatter, and stored exponentials."""
    top, total = _top_and_total(logits)
    classes = logits.shape[-1]
    narrow = dtypes.int32 if at_most(classes, 2**31) else dtypes.int64
    is_label = cast(iota(classes), narrow) == cast(labels, narrow)[..., None]
    # A row that is ignored may have every class masked, which makes its total NaN.
    scale = maths.where((top == -math.inf) & (g[..., None] == 0), 0, g[..., None] / total)
    top = maths.where(top == -math.inf, 0, top)
    # Not `logits - top`: a value that both passes share is stored, and this one is as large as the logits.
    shares = maths.exp(-(top - logits)) * scale
    return [shares - maths.where(is_label, g[..., None], 0), None]


@composite(gradient=_surprise_gradient)
def SURPRISE(logits: Tensor, labels: Tensor) -> Tensor:
    """`-log_softmax(logits)` at each row's label."""
    top, total = _top_and_total(logits)
    chosen = pick_along(logits, labels[..., None], logits.ndim - 1)
    return (maths.log(total) + (top - chosen)).squeeze(-1)


def cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Tensor:
    """`-log(softmax(input)[target])`, for logits and labels from 0 up. A float target holds probabilities.

    The classes are on `axis`: by default the second or the last, whichever the labels lack. `weight` has one
    value for each class. The mean is over the labels other than `ignore_index`.
    """
    op = "cross_entropy"
    logits = widen(as_float(input, op))
    target = as_tensor(target, op, logits.dtype)
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"{op}: label_smoothing must be from 0 to 1, not {label_smoothing}")
    if not logits.ndim:
        raise ShapeError(f"{op}: the logits need an axis of classes")
    axis = _class_axis(logits, target) if axis is None else as_axis(axis, logits.ndim, op)
    complaint = f"{op}: the target {target.shape} does not fit logits {logits.shape}, classes on axis {axis}"
    are_probabilities = dtypes.is_float(target.dtype) and target.ndim == logits.ndim
    if not are_probabilities and not dtypes.is_integer(target.dtype):
        raise DTypeError(f"{op}: labels must be integers, not {target.dtype}")
    target = fit(
        target, logits.shape if are_probabilities else shapes.replaced(logits.shape, axis), complaint
    )
    logits, classes = shapes.moveaxis(logits, axis, -1), logits.shape[axis]
    if weight is not None:
        weight = converted(weight, logits.dtype, op)
        weight = fit(
            weight, (classes,), f"{op}: weight has shape {weight.shape}, but there are {classes} classes"
        )

    def surprises(logits: Tensor) -> Tensor:
        return -logits.log_softmax() if weight is None else _times(weight, -logits.log_softmax())

    def smoothed(losses: Tensor, logits: Tensor) -> Tensor:
        if not label_smoothing:
            return losses
        return _times(1 - label_smoothing, losses) + label_smoothing * surprises(logits).mean(-1)

    if are_probabilities:
        losses = _times(shapes.moveaxis(target, axis, -1), surprises(logits)).sum(-1)
        return _reduced(smoothed(losses, logits), reduction, op)

    kept = cast(target, dtypes.int64) != ignore_index
    labels = checked(maths.where(kept, target, 0), classes, op, wrap=False)
    losses = apply(SURPRISE, logits, labels)
    counted = cast(kept, logits.dtype)
    if weight is not None:
        own_weight = apply(GATHER, weight, labels, axis=0)
        losses, counted = _times(own_weight, losses), counted * own_weight
    losses = maths.where(kept, smoothed(losses, maths.where(kept[..., None], logits, 0)), 0)
    return losses.sum() / counted.sum() if reduction == "mean" else _reduced(losses, reduction, op)


def mse_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """`(input - target) ** 2`, for two tensors of one shape."""
    x, y = _alike(input, target, "mse_loss")
    return _reduced((x - y) * (x - y), reduction, "mse_loss")


def _floored_logs(p: Tensor) -> tuple[Tensor, Tensor]:
    return maths.maximum(maths.log(p), _LOWEST_LOG), maths.maximum(maths.log1p(-p), _LOWEST_LOG)


def _binary_surprise_gradient(t: Toolkit, g: Tensor, y: Tensor, p: Tensor, target: Tensor) -> Gradients:
    """Through the logs it would be NaN at 0 and 1."""
    log_yes, log_no = _floored_logs(p)
    return [g * (p - target) / maths.maximum(p * (1 - p), _LOWEST_VARIANCE), g * (log_no - log_yes)]


@composite(gradient=_binary_surprise_gradient)
def BINARY_SURPRISE(p: Tensor, target: Tensor) -> Tensor:
    log_yes, log_no = _floored_logs(p)
    return (target - 1) * log_no - target * log_yes


def binary_cross_entropy(
    input: Operand, target: Operand, weight: Operand | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`-(target * log(input) + (1 - target) * log(1 - input))`, for probabilities. No log is below -100."""
    op = "binary_cross_entropy"
    losses = apply(BINARY_SURPRISE, *_alike(input, target, op))
    return _reduced(_weighted(losses, weight, op), reduction, op)


def binary_cross_entropy_with_logits(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """`binary_cross_entropy(sigmoid(input), target)`, without overflow. `pos_weight` favours positives."""
    op = "binary_cross_entropy_with_logits"
    x, y = _alike(input, target, op)
    # One test picks both halves, so that the slope is right at 0 too.
    above, below = maths.where(x > 0, x, 0), maths.where(x > 0, 0, x)
    tail = maths.log1p(maths.exp(below - above))
    losses = _times(_weighted(y, pos_weight, op), tail - below) + _times(1 - y, tail + above)
    return _reduced(_weighted(losses, weight, op), reduction, op)
