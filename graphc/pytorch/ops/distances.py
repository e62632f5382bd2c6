"""Distances between all pairs of rows."""

from __future__ import annotations

import math

from graphc.ir.structured import MAX
from graphc.pytorch.ops.arguments import totals_by_row
from graphc.pytorch.ops.selection import rows_of
from graphc.pytorch.registry import Call, lowers
from graphc.tensors import Tensor, creation, maths
from graphc.tensors.operands import cast, widen
from graphc.tensors.reductions import reduce


def norm(x: Tensor, p: float) -> Tensor:
    """Along the last axis."""
    if p == 0:
        return cast(x != 0, x.dtype).sum(-1)
    if math.isinf(p):
        return maths.maximum(reduce(MAX, abs(x), -1, False), 0) if p > 0 else abs(x).min(-1)
    total = maths.pow(abs(x), p).sum(-1)
    return maths.sqrt(total) if p == 2 else maths.pow(total, 1 / p)


def _differences(x: Tensor, y: Tensor) -> Tensor:
    return maths.subtract(widen(x)[..., :, None, :], widen(y)[..., None, :, :])


@lowers("_cdist_forward")
def cdist(x: Tensor, y: Tensor, p: float, mode: int | None) -> Tensor:
    return norm(_differences(x, y), p)


@lowers("_cdist_backward")
def cdist_backward(g: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    """The gradient of `x`. It is 0 where the norm has a kink."""
    gaps, distances = _differences(x, y), widen(distances)[..., None]
    if p == 0 or math.isinf(p):
        slopes = maths.where((abs(gaps) == distances) & (p != 0), maths.sign(gaps), 0)
    else:
        slopes = maths.where(gaps == 0, 0, maths.sign(gaps) * maths.pow(abs(gaps) / distances, p - 1))
    return maths.multiply(maths.where(distances == 0, 0, slopes), g[..., None]).sum(-2)


def _pair_numbers(x: Tensor) -> Tensor:
    """For rows i < j, their place in the list of pairs. The others have -1."""
    count = x.shape[0]
    i, j = creation.iota(count)[:, None], creation.iota(count)
    return maths.where(i < j, i * count - i * (i + 1) // 2 + j - i - 1, -1)


@lowers("_pdist_forward")
def pdist(x: Tensor, p: float, *, call: Call) -> Tensor:
    return totals_by_row(cdist(x, x, p, None).flatten(), _pair_numbers(x).flatten(), call.shape[0])


@lowers("_pdist_backward")
def pdist_backward(g: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    places = maths.maximum(_pair_numbers(x), _pair_numbers(x).T)
    return cdist_backward(rows_of(g, places), x, x, p, rows_of(distances, places))
