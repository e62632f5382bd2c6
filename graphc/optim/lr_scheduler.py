"""Learning-rate schedules. Each is a formula in its count of steps, so that count is all its state."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from graphc.errors import UsageError
from graphc.nn.state import check_names
from graphc.optim.optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LambdaLR", "LinearLR", "SequentialLR", "StepLR"]


class _Schedule:
    """It sets the first rate when it is made, and the next at each `step()`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._require(isinstance(optimizer, Optimizer), "the first argument is the optimizer", optimizer)
        self.optimizer = optimizer
        self._groups = list(optimizer.param_groups)
        self.base_lrs: list[float] = []
        for group in self._groups:
            # An earlier schedule, such as a warm-up, may have lowered the rate already.
            group.initial_lr = group["lr"] if group.initial_lr is None else group.initial_lr
            self.base_lrs.append(group.initial_lr)
        self._go_to(0, self.base_lrs)

    def _require(self, holds: bool, rule: str, value: object) -> None:
        if not holds:
            raise UsageError(f"{type(self).__name__}: {rule}, not {value!r:.80}")

    def _rate(self, base: float, step: int) -> float:
        raise NotImplementedError

    def _go_to(self, step: int, base_lrs: list[float]) -> None:
        rates = [self._rate(base, step) for base in base_lrs]
        for group, settings in [(group, group.checked({"lr": lr})) for group, lr in zip(self._groups, rates)]:
            group.assign(settings)
        self.last_epoch, self.base_lrs = step, base_lrs

    def step(self) -> None:
        """Move on by one. Call it after a training step, or after an epoch."""
        self._go_to(self.last_epoch + 1, self.base_lrs)

    def get_last_lr(self) -> list[float]:
        """Each group's rate now."""
        return [group["lr"] for group in self._groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": np.array(self.base_lrs)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_names(self.state_dict(), state_dict, type(self).__name__)
        rates = [float(rate) for rate in np.ravel(state_dict["base_lrs"])]
        self._require(len(rates) == len(self._groups), f"it needs {len(self._groups)} groups' rates", rates)
        self._go_to(int(state_dict["last_epoch"]), rates)


class StepLR(_Schedule):
    """The rate is multiplied by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self._require(step_size >= 1, "step_size must be at least 1", step_size)
        self._require(gamma >= 0, "gamma must be at least 0", gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        return base * self.gamma ** (step // self.step_size)


class CosineAnnealingLR(_Schedule):
    """The rate follows a cosine, which falls to `eta_min` at step `T_max` and then rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self._require(T_max >= 1, "T_max must be at least 1", T_max)
        self._require(eta_min >= 0, "eta_min must be at least 0", eta_min)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(math.pi * step / self.T_max)) / 2


class LinearLR(_Schedule):
    """A warm-up: the rate's factor goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        factors = start_factor, end_factor
        self._require(all(0 <= factor <= 1 for factor in factors), "the factors must be from 0 to 1", factors)
        self._require(total_iters >= 1, "total_iters must be at least 1", total_iters)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        done = min(step / self.total_iters, 1)
        return base * (self.start_factor * (1 - done) + self.end_factor * done)


class LambdaLR(_Schedule):
    """The rate's factor is `lr_lambda(step)`."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Callable[[int], float]) -> None:
        self._require(callable(lr_lambda), "lr_lambda must be a function of the step", lr_lambda)
        self.lr_lambda = lr_lambda
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        return base * self.lr_lambda(step)


class SequentialLR(_Schedule):
    """Schedules one after another. At each milestone the next one starts from its own step 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[_Schedule], milestones: Sequence[int]
    ) -> None:
        self._schedules, self._starts = list(schedulers), [0, *milestones]
        in_order = all(first <= second for first, second in pairwise(self._starts))
        fits = in_order and len(self._starts) == len(self._schedules)
        self._require(fits, "milestones must rise, with one between every two schedules", milestones)
        for schedule in self._schedules:
            self._require(
                schedule.optimizer is optimizer, "every schedule must be of this optimizer", schedule
            )
        super().__init__(optimizer)

    def _rate(self, base: float, step: int) -> float:
        current = bisect_right(self._starts, step) - 1
        return self._schedules[current]._rate(base, step - self._starts[current])
