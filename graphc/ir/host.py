"""The functions that a host call can name. A file holds only such a name, and never code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphc.ir.dtypes import Array
from graphc.ir.gradients import Gradients
from graphc.ir.node import Type

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor


@dataclass(frozen=True)
class HostFunction:
    """It takes any number of leading batch axes, the same on all its inputs and results."""

    name: str
    # `(*inputs, texts, places)`, of nodes. It raises `Malformed` for those that `run` cannot take.
    results: Callable[..., Sequence[Type]]
    # `(call, *arrays)`, where `call` is the node. It leaves the arrays as they are.
    run: Callable[..., Sequence[Array]]
    # From its first input, what can stand in for that so that the call neither fails nor has an effect.
    harmless: Callable[[Tensor], Tensor | int]
    # `(gradients, results, *inputs)`, of tensors. A result that nothing flows to has None for a gradient.
    gradient: Callable[..., Gradients] | None = None

    def __post_init__(self) -> None:
        if HOST_FUNCTIONS.setdefault(self.name, self) is not self:
            raise ValueError(f"another host function is called {self.name!r}")


HOST_FUNCTIONS: dict[str, HostFunction] = {}
