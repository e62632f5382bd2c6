"""Ops that make a tensor. Its shape and dtype are the example's, and an `empty` one holds zeros."""

from __future__ import annotations

from typing import Any

from graphc.ir import dtypes
from graphc.pytorch.ops.arguments import typed
from graphc.pytorch.registry import Call, lower_all
from graphc.tensors import Tensor, creation
from graphc.tensors.operands import cast


def _filled(value: Any, call: Call) -> Tensor:
    return typed(value, call.dtype).broadcast_to(call.shape)


def _steps(start: Any, step: Any, call: Call, stop: Any = None) -> Tensor:
    if call.node.meta.get("unbacked_bindings"):
        return creation.arange(start, stop, step)
    is_real = any(
        isinstance(x, float) or (isinstance(x, Tensor) and dtypes.is_float(x.dtype)) for x in (start, step)
    )
    if is_real and not dtypes.is_float(call.dtype):  # PyTorch truncates the bounds, not the values
        start, step, is_real = typed(start, dtypes.int64), typed(step, dtypes.int64), False
    dtype = dtypes.float64 if is_real else dtypes.int64
    values = cast(creation.iota(call.shape[0]), dtype)
    values = values if isinstance(step, int) and step == 1 else values * typed(step, dtype)
    return values if isinstance(start, int) and start == 0 else values + typed(start, dtype)


lower_all(
    {
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided prims.empty_strided "
        "prims.empty_permuted zeros zeros_like new_zeros zero _efficientzerotensor": (
            lambda *ignored, call: _filled(0, call)
        ),
        "ones ones_like new_ones": lambda *ignored, call: _filled(1, call),
        "full full_like new_full fill scalar_tensor prims.fill prims.scalar_tensor": (
            lambda *arguments, call: _filled(arguments[-1], call)
        ),
        "arange.default": lambda stop, *, call: _steps(0, 1, call, stop),
        "arange": lambda start, stop, step=1, *, call: _steps(start, step, call, stop),
        "prims.iota": lambda length, *, start, step, call: _steps(start, step, call),
    }
)
