"""What happens to gradients before an optimizer gets them: matching, clipping and accumulating."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from graphc.autodiff import grad
from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.graph import walk
from graphc.nn.state import load_state
from graphc.optim.groups import parameter_list
from graphc.tensors import Tensor, maths, shapes
from graphc.tensors.creation import tensor
from graphc.tensors.operands import Operand, as_float, cast, fit, leaf_of, widen
from graphc.tensors.storage import Contents

Gradient = TypeVar("Gradient", bound="Tensor | None")


def zeros_for(parameter: Tensor) -> Tensor:
    """A leaf for state beside `parameter`. Small steps would vanish in 16 bits, so it has at least 32."""
    return leaf_of(
        Contents(np.zeros([int(size) for size in parameter.shape], dtypes.working(parameter.dtype)))
    )


def as_reals(x: Tensor) -> Tensor:
    return shapes.stack([x.real, x.imag], -1) if dtypes.is_complex(x.dtype) else x


def trainable(parameters: Sequence[Tensor], caller: str) -> list[Tensor]:
    found = [parameter for parameter in parameters if parameter.requires_grad]
    if not found:
        raise UsageError(f"{caller}: there is nothing to train, since no parameter has requires_grad set")
    return found


def gradients_of(loss: Tensor, trained: list[Tensor], caller: str) -> list[Tensor]:
    gradients = grad(loss, trained)
    if set(walk([loss.node])).isdisjoint(parameter.node for parameter in trained):
        raise UsageError(
            f"{caller}: the loss uses none of these parameters, so nothing would be trained. "
            "A model's astype makes new ones: call it before model.parameters()"
        )
    return gradients


def _listed(grads: Iterable[Gradient] | None, caller: str) -> list[Gradient]:
    if isinstance(grads, Tensor | Mapping) or not isinstance(grads, Iterable):
        raise UsageError(f"{caller}: grads is a list of gradients, not a {type(grads).__name__}")
    return list(grads)


def paired_gradients(
    parameters: Sequence[Tensor], loss: Tensor | None, grads: Iterable[Tensor | None] | None, caller: str
) -> dict[Tensor, Tensor]:
    """The gradient of each parameter to be trained. `grads` covers all parameters, or the trainable ones."""
    if (loss is None) == (grads is None) or isinstance(loss, list | tuple):
        raise UsageError(f"{caller}: give either a loss, as in updates(loss), or updates(grads=[...])")
    trained = trainable(parameters, caller)
    if loss is not None:
        return dict(zip(trained, gradients_of(loss, trained, caller)))
    given = _listed(grads, caller)
    if len(given) not in (len(parameters), len(trained)):
        frozen = f", {len(trained)} of them trainable" * (len(trained) < len(parameters))
        raise ShapeError(
            f"{caller}: there are {len(given)} gradients for {len(parameters)} parameters{frozen}"
        )
    pairs = {}
    for number, (parameter, value) in enumerate(
        zip(trained if len(given) == len(trained) else parameters, given)
    ):
        if value is not None and parameter.requires_grad:
            gradient = as_float(value, caller)
            complaint = (
                f"{caller}: gradient {number} has shape {gradient.shape}, but its parameter {parameter.shape}"
            )
            pairs[parameter] = fit(gradient, parameter.shape, complaint)
    return pairs


def clip_by_global_norm(grads: Iterable[Gradient], max_norm: float | Tensor) -> list[Gradient]:
    """The gradients, scaled down by one factor where their joint Euclidean norm is above `max_norm`."""
    caller = "clip_by_global_norm"
    if not isinstance(max_norm, Tensor) and not max_norm > 0:
        raise UsageError(f"{caller}: max_norm must be above 0, not {max_norm}")
    given = [None if value is None else as_float(value, caller) for value in _listed(grads, caller)]
    squares = [(x * x).sum() for x in (as_reals(widen(value)) for value in given if value is not None)]
    norm = maths.sqrt(reduce(maths.add, squares)) if squares else 0.0
    scale = maths.minimum(max_norm / (norm + 1e-6), 1)  # PyTorch's guard against a norm of 0
    return [None if value is None else cast(widen(value) * scale, value.dtype) for value in given]  # type: ignore[misc]


def as_weight(weight: Operand, caller: str) -> Tensor:
    """How much a batch counts in a mean over batches."""
    found = as_float(weight, caller)
    if found.shape:
        raise ShapeError(f"{caller}: weight is one number for the batch, but its shape is {found.shape}")
    return cast(found, dtypes.float32)


class GradientAccumulator:
    """The weighted mean of several batches' gradients, for a batch that does not fit in memory at once.

    One program adds to it with `updates`. Another hands `mean()` to an optimizer, along with `reset()`.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._parameters = parameter_list(params, "GradientAccumulator")
        self._sums = {leaf: zeros_for(leaf) for leaf in trainable(self._parameters, "GradientAccumulator")}
        self._weight = tensor(0.0)

    def updates(
        self,
        loss: Tensor | None = None,
        *,
        grads: Iterable[Tensor | None] | None = None,
        weight: Operand = 1.0,
    ) -> dict[Tensor, Tensor]:
        """Add one batch. Where batches differ in size, `weight` is the count that the loss is a mean over."""
        gradients = paired_gradients(self._parameters, loss, grads, "GradientAccumulator")
        if gradients.keys() - self._sums.keys():
            raise UsageError("GradientAccumulator: a parameter was frozen when it was made; make a new one")
        share = as_weight(weight, "GradientAccumulator")
        written = {self._weight: self._weight + share}
        for parameter, gradient in gradients.items():
            total = self._sums[parameter]
            written[total] = total + maths.where(share == 0, 0, share * cast(gradient, total.dtype))
        return written

    def mean(self) -> list[Tensor | None]:
        """The mean so far, in the parameters' order, with None for frozen ones. Of no batch, zeros."""
        scale = maths.where(self._weight == 0, 0, 1 / self._weight)
        return [self._sums[leaf] * scale if leaf in self._sums else None for leaf in self._parameters]

    def reset(self) -> dict[Tensor, Any]:
        """Updates that empty it."""
        return dict.fromkeys(self.state_dict().values(), 0)

    def state_dict(self) -> dict[str, Tensor]:
        return {"weight": self._weight} | {f"sums.{at}": leaf for at, leaf in enumerate(self._sums.values())}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        load_state(self.state_dict(), state_dict, strict=True, owner="GradientAccumulator")
