"""Activations as layers. They accept PyTorch's `inplace` and ignore it: the compiler plans all memory."""

from __future__ import annotations

from abc import ABC, abstractmethod

from graphc.nn.module import Module
from graphc.tensors import Tensor, activations, maths
from graphc.tensors.operands import Operand, as_float, cast, widen


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    is_linear = x * beta > threshold
    # The cap keeps the branch that is not taken, and so its gradient, finite.
    capped = maths.where(is_linear, threshold, x * beta)
    return maths.where(is_linear, x, maths.log1p(maths.exp(capped)) / beta)


def _relu6(x: Tensor) -> Tensor:
    return maths.where(x >= 6, 6, activations.relu(x))  # unlike clip, it has no gradient at its bounds


class _TakesInplace(Module):
    def __init__(self, inplace: bool = False) -> None:
        pass


class _Pointwise(_TakesInplace, ABC):
    """A formula of several steps. It works in float32 or wider, and rounds once."""

    @abstractmethod
    def formula(self, x: Tensor) -> Tensor: ...

    def forward(self, x: Operand) -> Tensor:
        x = as_float(x, type(self).__name__)
        return cast(self.formula(widen(x)), x.dtype)


class ReLU(_TakesInplace):
    """`maximum(x, 0)`."""

    def forward(self, x: Operand) -> Tensor:
        return activations.relu(x)


class GELU(Module):
    """`x` times the normal distribution function at `x`, or with "tanh" its usual approximation."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Operand) -> Tensor:
        return activations.gelu(x, self.approximate)


class SiLU(_TakesInplace):
    """`x * sigmoid(x)`."""

    def forward(self, x: Operand) -> Tensor:
        return activations.silu(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Operand) -> Tensor:
        return maths.tanh(x)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Operand) -> Tensor:
        return maths.sigmoid(x)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def _axis(self, x: Tensor) -> int:
        """Without `dim`, PyTorch's choice."""
        return int(x.ndim not in (0, 1, 3)) if self.dim is None else self.dim


class Softmax(_AlongAxis):
    """`exp(x)`, scaled to sum to 1 along `dim`."""

    def forward(self, x: Operand) -> Tensor:
        x = as_float(x, "Softmax")
        return activations.softmax(x, self._axis(x))


class LogSoftmax(_AlongAxis):
    """`log(softmax(x))` along `dim`, without overflow."""

    def forward(self, x: Operand) -> Tensor:
        x = as_float(x, "LogSoftmax")
        return activations.log_softmax(x, self._axis(x))


class LeakyReLU(_Pointwise):
    """`x` above 0, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def formula(self, x: Tensor) -> Tensor:
        return maths.where(x > 0, x, x * self.negative_slope)


class ELU(_Pointwise):
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def formula(self, x: Tensor) -> Tensor:
        return maths.where(x > 0, x, self.alpha * maths.expm1(maths.where(x > 0, 0, x)))


class Softplus(_Pointwise):
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def formula(self, x: Tensor) -> Tensor:
        return _softplus(x, self.beta, self.threshold)


class Mish(_Pointwise):
    """`x * tanh(softplus(x))`."""

    def formula(self, x: Tensor) -> Tensor:
        return x * maths.tanh(_softplus(x))


class ReLU6(_Pointwise):
    """`x`, kept between 0 and 6."""

    def formula(self, x: Tensor) -> Tensor:
        return _relu6(x)


class Hardsigmoid(_Pointwise):
    """`relu6(x + 3) / 6`."""

    def formula(self, x: Tensor) -> Tensor:
        return _relu6(x + 3) / 6


class Hardswish(_Pointwise):
    """`x * relu6(x + 3) / 6`."""

    def formula(self, x: Tensor) -> Tensor:
        return x * _relu6(x + 3) / 6
