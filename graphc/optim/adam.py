"""Adam, with weight decay in the gradient or apart from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphc.errors import UsageError
from graphc.optim.optimizer import Optimizer, Params
from graphc.tensors import Tensor, maths


def _bias_correction(beta: Tensor, step: Tensor) -> Tensor:
    """`1 - beta ** step`, without losing digits while the power is near 1."""
    return -maths.expm1(step * maths.log(beta))


class Adam(Optimizer):
    """`parameter -= lr * m / (sqrt(v) + eps)`, for unbiased running means of the gradient and its square.

    `foreach` and `fused` change nothing: every update is fused.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        if np.shape(betas) != (2,):
            raise UsageError(f"{type(self).__name__}: betas must be two numbers, not {betas!r}")
        numbers = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        switches = {
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, numbers | {name: bool(value) for name, value in switches.items()})

    def check(self, settings: Mapping[str, Any]) -> None:
        super().check(settings)
        if not all(0 <= np.float32(beta) < 1 for beta in settings["betas"]):
            raise UsageError(
                f"{type(self).__name__}: betas must be from 0 to below 1, not {settings['betas']}"
            )

    def update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        settings: Mapping[str, Any],
        step: Tensor,
    ) -> Tensor:
        lr = settings["lr"]
        beta1, beta2 = settings["betas"]
        gradient = -gradient if settings["maximize"] else gradient
        if settings["decoupled_weight_decay"]:
            parameter = parameter * (1 - lr * settings["weight_decay"])
        else:
            gradient = gradient + settings["weight_decay"] * parameter
        mean = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * gradient
        square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        if settings["amsgrad"]:
            square = state["max_exp_avg_sq"] = maths.maximum(state["max_exp_avg_sq"], square)
        # The corrections go into two scalars, which leaves each element one division.
        spread = maths.sqrt(square) * maths.rsqrt(_bias_correction(beta2, step)) + settings["eps"]
        move: Tensor = lr / _bias_correction(beta1, step) * mean / spread
        return parameter - move


class AdamW(Adam):
    """Adam, whose weight decay shrinks the parameter directly: `parameter *= 1 - lr * weight_decay`."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True
        )
