"""The standard's sorting, searching and set functions."""

from __future__ import annotations

from typing import Any, NamedTuple

from graphc.array_api.dispatch import for_each_shape, on_arrays
from graphc.ir import dtypes
from graphc.ir.structured import GATHER
from graphc.tensors import Tensor, compaction, maths, shapes, sorting, statistics
from graphc.tensors.creation import iota
from graphc.tensors.operands import apply, as_tensor, promoted


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@on_arrays
def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """`x` sorted along `axis`. It is stable, asked to be or not."""
    return sorting.sort(x, axis, descending=descending)


@on_arrays
def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x` along `axis`. It is stable, asked to be or not."""
    return sorting.argsort(x, axis, descending=descending)


@on_arrays
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero."""
    return compaction.nonzero(x)


@for_each_shape
def searchsorted(x1: Tensor, x2: Any, /, *, side: str = "left", sorter: Tensor | None = None) -> Tensor:
    """Where each of `x2` would go in the sorted vector `x1`."""
    return statistics.searchsorted(x1, x2, side, sorter)


def _unique(x: Tensor) -> UniqueAllResult:
    """Unlike in `gc`, each NaN is a value of its own."""
    flat = x.ravel()
    keys = flat[:, None]
    if dtypes.is_inexact(x.dtype):
        parts = (flat.real, flat.imag) if dtypes.is_complex(x.dtype) else (flat,)
        numbers = maths.where(flat.isnan(), iota(flat.size), 0)
        keys = shapes.stack([*map(sorting.sort_keys, parts), numbers], -1)
    _, indices, inverse, counts = sorting.unique(keys, True, True, True, axis=0)
    return UniqueAllResult(apply(GATHER, flat, indices, axis=0), indices, inverse.reshape(x.shape), counts)


@on_arrays
def unique_all(x: Tensor, /) -> UniqueAllResult:
    """The distinct elements, sorted; where each comes first; which each element is; how often each comes."""
    return _unique(x)


@on_arrays
def unique_counts(x: Tensor, /) -> UniqueCountsResult:
    """See `unique_all`."""
    return UniqueCountsResult(*_unique(x)[::3])


@on_arrays
def unique_inverse(x: Tensor, /) -> UniqueInverseResult:
    """See `unique_all`."""
    return UniqueInverseResult(*_unique(x)[::2])


@on_arrays
def unique_values(x: Tensor, /) -> Tensor:
    """See `unique_all`."""
    return _unique(x).values


@for_each_shape
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`."""
    x, table = promoted("isin", x1, x2)
    if dtypes.is_complex(x.dtype):  # they have no order to search by
        return (x[..., None] == table.ravel()).any(-1) ^ invert
    table = sorting.sort(table, None)
    places = statistics.searchsorted(table, x)
    is_found = (apply(GATHER, table, places, axis=0) == x) & (places < as_tensor(table.size, "isin"))
    return is_found ^ invert
