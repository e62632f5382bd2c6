"""What ops' gradient rules have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.tensors.core import Tensor

# One for each input, in its shape and any float dtype. None where nothing flows.
Gradients: TypeAlias = "Sequence[Tensor | None]"
GradientRule: TypeAlias = "Callable[..., Gradients]"  # see `Op.gradient`


def widened(rule: GradientRule) -> GradientRule:
    """`rule` in float32 or wider, so that a 16-bit gradient is rounded once."""
    return lambda t, *tensors, **attributes: rule(t, *map(t.widen, tensors), **attributes)


def to_first(t: Toolkit, g: Tensor, y: Tensor, *inputs: Tensor, **_: object) -> Gradients:
    return [g, *[None] * (len(inputs) - 1)]


def to_none(t: Toolkit, g: Tensor, y: Tensor, *inputs: Tensor, **_: object) -> Gradients:
    return [None] * len(inputs)
