"""Activations. Those that are not here, such as Mish, are expanded to their definitions."""

from __future__ import annotations

from collections.abc import Callable

from graphc.onnx.ops.elementwise import in_float32
from graphc.onnx.ops.shapes import along, as_matrix
from graphc.onnx.registry import Call, op, ops
from graphc.tensors import Tensor, activations, maths
from graphc.tensors.creation import iota
from graphc.tensors.operands import as_axis, cast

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
_register("LogSoftmax", activations.log_softmax)
_register("Hardmax", _hardmax)
