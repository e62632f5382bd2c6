"""Rounding a matrix to the nearest codes, with a scale for each group of a row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np

from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.program.program import Program
from graphc.symbolic import ceil_div
from graphc.tensors import Tensor, creation, maths
from graphc.tensors.indexing import take_along_axis
from graphc.tensors.operands import leaf_of
from graphc.tensors.storage import Contents, Deferred

GROUP_UNIT = 32
# Small groups have many scales. bfloat16 halves them and keeps float32's range.
SCALE_DTYPES = {4: dtypes.bfloat16, 8: dtypes.float32}
# Where a group's largest weight is tried, in steps beyond the lowest code.
_OVERSHOOTS = np.arange(-7, 9, dtype=np.float32) / 5


def _steps(values: Tensor, bits: int) -> Tensor:
    """The nearest codes, counted from the middle one."""
    return maths.clip(maths.round(values), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def best_scales(groups: Tensor, bits: int, importance: Tensor | None = None) -> Tensor:
    """For each row, of several roundings with their least-squares scales, the one with the least error.

    An error counts by its `importance`, or else by its weight's magnitude: plain squares clip the large
    weights, and those matter most.
    """
    # There is one more code below the middle than above it, so the largest weight goes on that side.
    low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    peak = maths.where(high > -low, -high, -low)
    unit = (groups / maths.where(peak == 0, 1, peak))[:, None]
    steps = _steps(unit * (2 ** (bits - 1) + _OVERSHOOTS)[:, None], bits)
    counts = abs(unit) if importance is None else (importance / importance.min(-1, keepdims=True))[:, None]
    overlap = (counts * steps * unit).sum(-1)
    scales = overlap / maths.maximum((counts * steps * steps).sum(-1), 1)
    return peak * take_along_axis(scales, (scales * overlap).argmax(-1, keepdims=True))


@cache
def _scaler(bits: int) -> Program:
    groups = creation.input("groups", ("count", "size"))
    return Program(best_scales(groups, bits).astype(SCALE_DTYPES[bits]), "cpu")


@cache
def _rounder(bits: int) -> Program:
    groups, scales = (
        creation.input("groups", ("count", "size")),
        creation.input("scales", ("count", 1), SCALE_DTYPES[bits]),
    )
    steps = _steps(maths.where(scales == 0, 0, groups / scales), bits)
    return Program((steps + 2 ** (bits - 1)).astype(dtypes.uint8), "cpu")


def group_of(width: int, bits: int, group_size: int | None) -> int:
    """How many neighbours share a scale."""
    group_size = group_size or (GROUP_UNIT if bits == 4 else None)
    return min(group_size, ceil_div(width, GROUP_UNIT) * GROUP_UNIT) if group_size else width


def finite_floats(name: str, rows: Array) -> Array:
    values = dtypes.convert(rows, dtypes.float32)
    if not np.isfinite(values).all():
        raise UsageError(f"quantize: '{name}' holds NaN or infinity, which no code stands for")
    return values


def padded(rows: Array, group: int) -> Array:
    return np.pad(rows, [(0, 0), (0, spare)]) if (spare := -rows.shape[1] % group) else rows


def packed(codes: Array, bits: int) -> Array:
    return codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes


def quantized_rows(
    name: str,
    chunks: Callable[[], Iterable[Array]],
    shape: tuple[int, ...],
    dtype: DType,
    bits: int,
    group_size: int | None,
    activation_bits: int | None,
) -> QuantizedWeight:
    """Of the rows that `chunks` gives, as often as it is called. Codes are made when they are needed."""
    *rows, width = shape
    group = group_of(width, bits, group_size)

    def groups() -> Iterator[Array]:
        return (padded(finite_floats(name, chunk), group).reshape(-1, group) for chunk in chunks())

    scales = np.concatenate([_scaler(bits)(groups=values) for values in groups()])
    sizes = (*rows, ceil_div(width, group) * group * bits // 8)

    def make_codes() -> Array:
        codes, done = np.empty((len(scales), group * bits // 8), dtypes.uint8), 0
        for values in groups():
            own = slice(done, done := done + len(values))
            codes[own] = packed(_rounder(bits)(groups=values, scales=scales[own]), bits)
        return codes.reshape(sizes)

    leaves = (
        leaf_of(Contents(x)) for x in (Deferred(sizes, dtypes.uint8, make_codes), scales.reshape(*rows, -1))
    )
    return QuantizedWeight(next(leaves), next(leaves), bits, width, dtype, activation_bits)
