"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphc.errors import UsageError
from graphc.optim.optimizer import Optimizer, Params
from graphc.tensors import Tensor, maths


class SGD(Optimizer):
    """`velocity = momentum * velocity + gradient`, then `parameter -= lr * velocity`.

    `foreach` and `fused` change nothing: every update is fused.
    """

    _optional_terms = ("momentum",)  # without it, no velocity is kept

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**numbers, "nesterov": bool(nesterov), "maximize": bool(maximize)})

    def check(self, settings: Mapping[str, Any]) -> None:
        super().check(settings)
        if settings["nesterov"] and (not settings["momentum"] or settings["dampening"]):
            raise UsageError("SGD: nesterov needs a momentum above 0, and no dampening")

    def update(
        self,
        parameter: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        settings: Mapping[str, Any],
        step: Tensor,
    ) -> Tensor:
        direction = (-gradient if settings["maximize"] else gradient) + settings["weight_decay"] * parameter
        if (momentum := settings["momentum"]) is not None:
            share = maths.where((step == 1) | (momentum == 0), 1, 1 - settings["dampening"])
            velocity = state["momentum_buffer"] = momentum * state["momentum_buffer"] + share * direction
            direction = direction + momentum * velocity if settings["nesterov"] else velocity
        move: Tensor = settings["lr"] * direction
        return parameter - move
