"""PyTorch's rules for arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from graphc.autodiff import gradient as autodiff
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.structured import SCATTER
from graphc.pytorch.examples import DTYPES
from graphc.pytorch.registry import Call
from graphc.symbolic import Size
from graphc.tensors import Tensor, indexing
from graphc.tensors.creation import zeros
from graphc.tensors.operands import apply, as_axes, as_axis, cast, distinct, fit, scalar


def typed(value: Any, dtype: DType) -> Tensor:
    """A tensor or a number in `dtype`. An int wraps, as it does in PyTorch."""
    if isinstance(value, Tensor):
        return cast(value, dtype)
    if isinstance(value, int) and dtypes.is_integer(dtype):
        low, high = map(int, dtypes.limits(dtype))
        value = (value - low) % (high - low + 1) + low
    return scalar(value, dtype, "a number")


def common_operands(call: Call, *values: Any) -> list[Tensor]:
    """The op's first arguments, in the dtype that PyTorch compares them in."""
    examples = (call.argument(at) for at in range(len(values)))
    _, common = elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)
    return [typed(value, DTYPES[common]) for value in values]


def asserted(call: Call, truth: Tensor, message: str) -> None:
    """A run raises unless all of `truth` holds."""
    fails = cast(~truth.all(), dtypes.int64)
    call.interpreter.checks.append(indexing.checked(fails, 1, message, wrap=False) != 0)


def totals_by_row(terms: Tensor, rows: Tensor, count: Size) -> Tensor:
    """`count` sums, each of the terms that name it. A term that names none is dropped."""
    return apply(SCATTER, zeros((count, *terms.shape[1:]), terms.dtype), terms, rows, axis=0, add=True)


def with_axis(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """PyTorch lets a scalar pass for a vector."""
    x = x if x.ndim else x.reshape(1)
    return x, as_axis(dim, x.ndim, "dim")


def reduced_axes(x: Tensor, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """None and an empty list mean all."""
    return as_axes(dims if x.ndim and dims not in ([], ()) else None, x.ndim, "dim")


def gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
    """Those of the `inputs` of `function`, by graphc's own rules."""
    inputs = list(map(distinct, inputs))
    result = function(*inputs)
    return autodiff.gradients([result], [fit(gradient, result.shape, "a gradient")], inputs)
