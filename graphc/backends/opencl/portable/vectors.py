"""Cutting a group of axes into short vectors, so that neighbouring work-items touch neighbouring memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphc.backends.opencl.hardware import VECTOR_BYTES
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, extent, loads_in
from graphc.symbolic import Dim, Size, ceil_div, linear_in, nominal, variables

_MOST_LANES = 8


class Place(NamedTuple):
    """A place beyond the end stands at the last real one, so that loading there needs no branch."""

    scope: Scope
    is_real: Value

    @property
    def real_lanes(self) -> Value:
        mask = self.scope.mask
        return self.is_real if mask is None else mask if self.is_real.constant else mask & self.is_real


@dataclass(frozen=True)
class Vectors:
    """The vectors along the last of `axes`, in row-major order. Each run's last one may be partly masked."""

    axes: Axes
    lanes: int = 1
    is_whole: bool = False  # a promise that no vector is partly masked, where that cannot be proved

    @property
    def count(self) -> Size:
        return extent(self.axes[:-1]) * ceil_div(self.axes[-1].extent, self.lanes)

    def at(self, scope: Scope, number: Value) -> Scope:
        k, (*leading, last), lanes = scope.k, self.axes, self.lanes
        if leading:
            in_a_run = scope.size(ceil_div(last.extent, lanes))
            scope, number = scope.at_offset(tuple(leading), number // in_a_run), number % in_a_run
        if lanes == 1:  # a scope that is spread along another axis stays so
            return scope.at({last: number})
        first = number * lanes
        is_whole = self.is_whole or last.extent % lanes == 0
        mask = None if is_whole else k.ramp(lanes, k.index_dtype) < scope.size(last.extent) - first
        return scope.along(last, first, lanes, mask)

    def near(self, scope: Scope, number: Value, tile: int | None = None) -> Place:
        """`at`, for a number that may be beyond the end: as far as whole `tile`s reach, if that is given."""
        k = scope.k
        if tile is not None and self.count % tile == 0:
            return Place(self.at(scope, number), k.constant(True, dtypes.bool_))
        count = scope.size(self.count)
        return Place(self.at(scope, k.minimum(number, count - 1)), number < count)


def contiguity(roots: Sequence[Node], axis: Dim, others: Axes = ()) -> int:
    """How well the accesses under `roots` go along `axis`. Those that move along `others` too count most."""
    total = 0
    for load in loads_in(roots):
        step, weight = linear_in(load["offset"], axis), 1 + 3 * bool(variables(load["offset"]) & set(others))
        total += weight * (1 if step == 1 else 0 if step == 0 else -1)
    return total


def lanes_along(roots: Sequence[Node], axis: Dim) -> int:
    """As many as fill one access of the widest type that lies along `axis`, unless the axis is too short."""
    widths = [load.dtype.itemsize for load in loads_in(roots) if linear_in(load["offset"], axis) == 1]
    lanes = min(VECTOR_BYTES // max(widths, default=VECTOR_BYTES), _MOST_LANES)
    while axis.extent % lanes != 0 and nominal(axis.extent) < 8 * lanes:
        lanes //= 2
    return lanes


def unpadded(axes: Axes, lanes: int) -> Vectors:
    """Vectors with no gaps between runs: of `lanes` if that can be, and else of 1."""
    return Vectors(axes, lanes if len(axes) == 1 or axes[-1].extent % lanes == 0 else 1)
