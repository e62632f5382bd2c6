"""How far a result is from a reference, and how far it may be."""

from __future__ import annotations

import math

import numpy as np

from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DTypeLike, as_dtype
from graphc.tensors.data import read_array

_ONE_OP = {dtypes.float64: 1e-24, dtypes.float32: 1e-10, dtypes.float16: 1e-6, dtypes.bfloat16: 1e-4}
_WHOLE_MODEL = {dtypes.float64: 1e-20, dtypes.float32: 1e-7, dtypes.float16: 1e-4, dtypes.bfloat16: 1e-2}


def tolerance(dtype: DTypeLike, *, whole_model: bool = False) -> float:
    """The largest NMSE that one op, or a whole model, may have. Integers and bools are exact."""
    return (_WHOLE_MODEL if whole_model else _ONE_OP).get(dtypes.real_of(as_dtype(dtype)), 0.0)


def _in_float64(*arrays: Array) -> list[Array]:
    """As vectors. If one is complex, each has both parts."""
    wide = dtypes.complex128 if any(dtypes.is_complex(x.dtype) for x in arrays) else dtypes.float64
    return [dtypes.as_pairs(dtypes.convert(x, wide)).ravel() for x in arrays]


def nmse(reference: object, result: object) -> float:
    """`mean((reference - result)**2) / mean(reference**2)`, in float64.

    Where the reference is all zeros it is the plain mean squared error. It is infinite if the shapes differ,
    or if NaN and infinity do not stand in the same places.
    """
    expected, found = read_array(reference, "nmse"), read_array(result, "nmse")
    if expected.shape != found.shape:
        return math.inf
    if np.array_equal(expected, found):
        return 0.0
    exact = not (dtypes.is_inexact(expected.dtype) or dtypes.is_inexact(found.dtype))
    expected, found = _in_float64(expected, found)
    finite = np.isfinite(expected) & np.isfinite(found)
    if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
        return math.inf
    expected, found = expected[finite], found[finite]
    scale = float(np.abs(expected).max(initial=0))
    with np.errstate(over="ignore", under="ignore"):
        if not scale:
            return float(np.mean(found**2)) if found.size else 0.0
        # Scaled first, so that squares of very large or very small values stay in range.
        error = float(np.mean((expected / scale - found / scale) ** 2) / np.mean((expected / scale) ** 2))
    # Large integers that differ may be one float64.
    return max(error, math.ulp(0)) if exact else error


def largest_error(expected: Array, found: Array) -> float:
    """Infinite where only one side is NaN."""
    a, b = _in_float64(expected, found)
    differ = (a != b) & ~(np.isnan(a) & np.isnan(b))
    with np.errstate(over="ignore", invalid="ignore"):
        errors = np.abs(a[differ] - b[differ])
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
