"""Layers' first values. They are drawn on the host, so building a model compiles nothing."""

from __future__ import annotations

import math

import numpy as np

from graphc.errors import DTypeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, DTypeLike, as_dtype
from graphc.tensors import Parameter
from graphc.tensors.operands import as_int
from graphc.tensors.random import keys


def count(value: object, layer: str, name: str, lowest: int = 0) -> int:
    """A constructor's argument that is a fixed size."""
    number = as_int(value, layer, name)
    if number < lowest:
        raise ShapeError(f"{layer}: {name} must be at least {lowest}, not {number}")
    return number


def weight_dtype(dtype: DTypeLike | None) -> DType:
    found = dtypes.float32 if dtype is None else as_dtype(dtype)
    if not dtypes.is_float(found):
        raise DTypeError(f"a layer's weights must be floats, not {found}")
    return found


def _generator() -> np.random.Generator:
    return np.random.default_rng(keys.draw())


def constant(shape: tuple[int, ...], value: float, dtype: DTypeLike | None) -> Parameter:
    return Parameter(np.full(shape, value, weight_dtype(dtype)))


def normal(shape: tuple[int, ...], std: float, dtype: DTypeLike | None) -> Parameter:
    values = _generator().standard_normal(shape, np.float32)
    values *= std
    return Parameter(values, dtype=weight_dtype(dtype))


def uniform(shape: tuple[int, ...], bound: float, dtype: DTypeLike | None) -> Parameter:
    values = _generator().random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return Parameter(values, dtype=weight_dtype(dtype))


def by_fan_in(shape: tuple[int, ...], fan_in: int, dtype: DTypeLike | None) -> Parameter:
    """Uniform within `1 / sqrt(fan_in)`, as PyTorch starts its products' weights and biases."""
    return uniform(shape, fan_in**-0.5 if fan_in else 0.0, dtype)


def xavier(shape: tuple[int, ...], dtype: DTypeLike | None) -> Parameter:
    """Uniform within `sqrt(6 / (fan_in + fan_out))`."""
    fans = (shape[0] + shape[1]) * math.prod(shape[2:])
    return uniform(shape, math.sqrt(6 / max(fans, 1)), dtype)
