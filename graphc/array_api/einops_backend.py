"""Tensors for `einops.rearrange` and the rest. einops finds any subclass of its `AbstractBackend`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einops._backends import AbstractBackend

from graphc import array_api as xp
from graphc.array_api.dispatch import call
from graphc.ir import dtypes
from graphc.tensors import Tensor, products


class Backend(AbstractBackend):  # type: ignore[misc]
    framework_name = "graphc"

    reshape, transpose = staticmethod(xp.reshape), staticmethod(xp.permute_dims)
    add_axis, tile, arange = staticmethod(xp.expand_dims), staticmethod(xp.tile), staticmethod(xp.arange)
    stack_on_zeroth_dimension = staticmethod(xp.stack)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return dtypes.is_inexact(x.dtype)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Any:
        return getattr(xp, operation)(x, axis=axes)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Any:
        return xp.concat(tensors, axis=axis)

    def einsum(self, pattern: str, *operands: Tensor) -> Any:
        return call(products.einsum, "dynamic", pattern, *operands)
