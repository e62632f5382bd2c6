"""The preview domain for training: gradients, and steps of optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from graphc.autodiff import grad
from graphc.importing.refusals import UnsupportedError
from graphc.onnx.registry import Call, chosen, op
from graphc.tensors import Tensor, maths
from graphc.tensors.operands import cast

_training = partial(op, domain="ai.onnx.preview.training")
Results = tuple[Tensor, ...]


@_training("Gradient")
def gradient(*inputs: Tensor, xs: list[str], zs: list[str] | None, y: str, call: Call) -> Results:
    if any(call.value_of(name) is not x for name, x in zip([*xs, *(zs or ())], inputs, strict=True)):
        raise UnsupportedError("its inputs must be the values that xs and zs name")
    return tuple(grad(call.value_of(y).sum(), list(inputs[: len(xs)])))


def _stepped(step: Callable[..., Results], given: Sequence[Tensor], kinds: int, decay: float) -> Results:
    """All the weights come first, then their gradients, and then each kind of state. So do the results."""
    count = len(given) // kinds
    groups = (given[at::count] for at in range(count))
    results = [step(x, g + decay * x, *state) for x, g, *state in groups]
    return tuple(cast(x, given[0].dtype) for kind in zip(*results) for x in kind)


@_training("Momentum")
def momentum(
    rate: Tensor, done: Tensor, *given: Tensor, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Results:
    looks_ahead = chosen("mode", mode, {"standard": False, "nesterov": True})

    def step(x: Tensor, g: Tensor, velocity: Tensor) -> Results:
        velocity = alpha * velocity + maths.where(done > 0, beta, 1.0) * g
        return x - rate * (g + alpha * velocity if looks_ahead else velocity), velocity

    return _stepped(step, given, 3, norm_coefficient)


@_training("Adagrad")
def adagrad(
    rate: Tensor, done: Tensor, *given: Tensor, decay_factor: float, epsilon: float, norm_coefficient: float
) -> Results:
    def step(x: Tensor, g: Tensor, squares: Tensor) -> Results:
        squares += g * g
        return x - rate / (1 + done * decay_factor) * g / (squares.sqrt() + epsilon), squares

    return _stepped(step, given, 3, norm_coefficient)


@_training("Adam")
def adam(
    rate: Tensor,
    done: Tensor,
    *given: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> Results:
    rate = maths.where(done > 0, rate * maths.sqrt(1 - beta**done) / (1 - alpha**done), rate)

    def step(x: Tensor, g: Tensor, mean: Tensor, squares: Tensor) -> Results:
        mean, squares = alpha * mean + (1 - alpha) * g, beta * squares + (1 - beta) * g * g
        return (1 - norm_coefficient_post) * (x - rate * mean / (squares.sqrt() + epsilon)), mean, squares

    return _stepped(step, given, 4, norm_coefficient)
