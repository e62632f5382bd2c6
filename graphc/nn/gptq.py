"""GPTQ: rounding a matrix column by column, so that the later columns make up for the earlier ones' errors.

A row's error `e` costs `e @ H @ e`, where the Hessian `H` is the sum of `outer(x, x)` over sample inputs.
With `H = L.T @ D @ L` and `L` unit lower triangular, that is the sum of `D[j] * (L[j] @ e) ** 2`. So
column `j` takes the code that brings `L[j] @ e` nearest to 0, and `D[j]` is what its rounding costs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType
from graphc.nn.module import Module
from graphc.nn.quantized_weight import QuantizedWeight
from graphc.nn.rounding import SCALE_DTYPES, best_scales, finite_floats, group_of, packed, padded
from graphc.program.program import Program
from graphc.tensors import Tensor, creation
from graphc.tensors.operands import leaf_of
from graphc.tensors.storage import Contents

DAMPING = 0.2  # of the median input's power; with less, the codes fit the samples and no other data
_BLOCK = 32  # columns that take the errors of all earlier blocks in one product
_CHUNK = 1 << 21  # weights that are rounded at once


@contextmanager
def recording(modules: Iterable[Module]) -> Iterator[dict[Module, list[tuple[Any, ...]]]]:
    """The arguments of each call of each, in the graphs that are built meanwhile."""
    calls: dict[Module, list[tuple[Any, ...]]] = {module: [] for module in modules}

    def recorded(module: Module, *inputs: Any, **options: Any) -> Any:
        calls[module].append((*inputs, *options.values()))
        return type(module).forward(module, *inputs, **options)

    watched = [module for module in calls if "forward" not in vars(module)]
    for module in watched:
        vars(module)["forward"] = partial(recorded, module)
    try:
        yield calls
    finally:
        for module in watched:
            del vars(module)["forward"]


@cache
def _outer_sum(threads: int | None) -> Program:
    a, b = creation.input("a", ("samples", "rows")), creation.input("b", ("samples", "columns"))
    return Program(a.T @ b, "cpu", threads=threads)


@cache
def _scaler(bits: int, group: int, threads: int | None) -> Program:
    groups = creation.input("groups", ("rows", "count", group))
    costs = creation.input("costs", ("count", group)).broadcast_to(groups.shape)
    scales = best_scales(groups.flatten(0, 1), bits, costs.flatten(0, 1))
    return Program(scales.reshape(groups.shape[:2]).astype(SCALE_DTYPES[bits]), "cpu", threads=threads)


class Samples:
    """All that rounding needs to know of a matrix's inputs."""

    def __init__(self, width: int, threads: int | None = None) -> None:
        self.hessian, self.count, self.threads = np.zeros((width, width), np.float32), 0, threads
        self.pull: Array | None = None  # the sum of `outer(x, miss)`

    def add(self, inputs: Array, misses: Array | None = None) -> None:
        """Rows of float32. `misses` is what the float matrix's results for them lack of the wanted ones."""
        if len(inputs):
            self.count += len(inputs)
            self.hessian += _outer_sum(self.threads)(inputs, inputs)
            if misses is not None:
                pull = _outer_sum(self.threads)(inputs, misses)
                self.pull = pull if self.pull is None else self.pull + pull

    def damped(self, damping: float) -> Array:
        """The fewer the samples, the nearer to the identity, which stands for plain rounding."""
        powers = self.hessian.diagonal()
        # A few inputs have most of the power, so the mean is too large. Its share is for a median of 0.
        usual = max(np.median(powers), 1e-3 * powers.mean()) or 1.0
        hessian = self.hessian.astype(np.float64)
        np.fill_diagonal(hessian, powers + usual * (damping + len(powers) / max(self.count, 1)))
        return hessian


def _fed_back(columns: Array, steps: Array, lower: Array, bits: int) -> Array:
    """The codes. Each weight of `columns`, which is `[width, rows]`, has its scale in `steps`."""
    middle, errors, codes = 2 ** (bits - 1), np.empty_like(columns), np.empty(columns.shape, np.uint8)
    divisors = np.where(steps == 0, np.inf, steps)
    for first in range(0, len(columns), _BLOCK):
        block = slice(first, first + _BLOCK)
        for at, column in enumerate(columns[block] + lower[block, :first] @ errors[:first], first):
            wanted = column + lower[at, first:at] @ errors[first:at]
            nearest = np.rint(wanted / divisors[at]).clip(-middle, middle - 1)
            codes[at], errors[at] = nearest + middle, columns[at] - nearest * steps[at]
    return codes


def rounded_rows(
    name: str,
    matrix: Array,
    samples: Samples,
    bits: int,
    group_size: int | None = None,
    damping: float = DAMPING,
) -> Iterator[tuple[Array, Array]]:
    """The codes and scales of a few rows at a time."""
    if not all(np.isfinite(sums).all() for sums in (samples.hessian, samples.pull) if sums is not None):
        raise UsageError(
            f"quantize: in calibration, the inputs of '{name}' or its results hold NaN or infinity"
        )
    hessian, width = samples.damped(damping), matrix.shape[1]
    shift = None if samples.pull is None else np.linalg.solve(hessian, samples.pull).T.astype(np.float32)
    # The strongest inputs go first, while most columns are left to make up for them.
    order, group = np.argsort(-hessian.diagonal(), kind="stable"), group_of(width, bits, group_size)
    places = np.argsort(order)
    factor = np.linalg.cholesky(hessian[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
    lower = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    costs = np.pad((factor.diagonal() ** 2)[places], (0, -width % group), "edge").reshape(-1, group)
    del hessian, factor
    step = max(_CHUNK // width, 1024)
    for first in range(0, len(matrix), step):
        rows = finite_floats(name, matrix[first : first + step])
        rows = rows if shift is None else rows + shift[first : first + step]
        groups = padded(rows, group).reshape(len(rows), -1, group)
        scales = _scaler(bits, group, samples.threads)(groups, (costs / costs.max()).astype(np.float32))
        steps = dtypes.convert(scales, dtypes.float32).T[order // group]
        codes = _fed_back(rows.T[order], steps, lower, bits)
        yield packed(padded(codes[places].T, group), bits), scales


def assembled(
    pieces: Iterable[tuple[Array, Array]], like: Tensor, bits: int, dtype: DType, activation_bits: int | None
) -> QuantizedWeight:
    *rows, width = map(int, like.shape)
    codes, scales = (
        leaf_of(Contents(np.ascontiguousarray(np.concatenate(parts)).reshape(*rows, -1)))
        for parts in zip(*pieces)
    )
    return QuantizedWeight(codes, scales, bits, width, dtype, activation_bits)
