"""Activations. Those that are not here, such as Mish, are expanded to their definitions."""

from __future__ import annotations

from collections.abc import Callable

from graphc.ir.structured import MAX
from graphc.onnx.ops.elementwise import in_float32
from graphc.onnx.ops.shapes import as_matrix
from graphc.onnx.registry import Call, op, ops
from graphc.passes.recognise import softmax_total
from graphc.tensors import Tensor, activations, maths
from graphc.tensors.creation import iota
from graphc.tensors.operands import as_axis, cast, widen, wrap
from graphc.tensors.reductions import reduce
from graphc.tensors.shapes import along

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Sigmoid": maths.sigmoid,
    "Relu": activations.relu,
    "Gelu": activations.gelu,
    "LeakyRelu": lambda x, *, alpha: maths.where(x < 0, x * alpha, x),
    "PRelu": lambda x, slope: maths.where(x < 0, x * slope, x),
    "ThresholdedRelu": lambda x, *, alpha: maths.where(x > alpha, x, 0),
    "Elu": in_float32(lambda x, *, alpha: maths.where(x < 0, alpha * maths.expm1(x), x)),
    "Selu": in_float32(lambda x, *, alpha, gamma: gamma * maths.where(x < 0, alpha * maths.expm1(x), x)),
    "Celu": in_float32(lambda x, *, alpha: maths.where(x < 0, alpha * maths.expm1(x / alpha), x)),
    "Softplus": in_float32(lambda x: maths.maximum(x, 0) + maths.log1p(maths.exp(-abs(x)))),
    "Softsign": in_float32(lambda x: x / (1 + abs(x))),
    "HardSigmoid": in_float32(lambda x, *, alpha, beta: maths.clip(x * alpha + beta, 0, 1)),
}
ops(ACTIVATIONS)


def _log_of_total(shifted: Tensor, axes: tuple[int, ...]) -> Tensor:
    """log(sum(exp(x))) where the largest x is 0. ONNX keeps a result near 0 accurate, so the 1 stays out."""
    tops = cast(shifted == 0, shifted.dtype)
    return maths.log1p(
        (maths.exp(shifted) - tops).sum(axes, keepdims=True) + (tops.sum(axes, keepdims=True) - 1)
    )


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = widen(x) - maths.without_gradient(reduce(MAX, widen(x), axis, True))
    return cast(shifted - _log_of_total(shifted, (axis,)), x.dtype)


@op("Log")
def log(x: Tensor) -> Tensor:
    """Where it is a step of a LogSoftmax that was written out, it is as accurate as that op."""
    found = softmax_total(x.node)
    return (
        maths.log(x)
        if found is None
        else cast(_log_of_total(widen(wrap(found[0], x.history)), found[1]), x.dtype).reshape(x.shape)
    )


def _hardmax(x: Tensor, axis: int) -> Tensor:
    axis = as_axis(axis, x.ndim, "Hardmax")
    return cast(along(iota(x.shape[axis]), axis, x.ndim) == x.argmax(axis, keepdims=True), x.dtype)


def _register(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name)
    def over_axis(x: Tensor, *, axis: int, call: Call) -> Tensor:
        if call.version >= 13 or as_axis(axis, x.ndim, name) == x.ndim - 1:
            return function(x, axis)
        return function(as_matrix(x, axis=axis), 1).reshape(x.shape)  # all the axes from `axis` on


_register("Softmax", activations.softmax)
_register("LogSoftmax", _log_softmax)
_register("Hardmax", _hardmax)
