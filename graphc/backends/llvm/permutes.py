"""Elementwise kernels that pick the same columns from every row, as resizing and interleaving do.

One vector of columns goes down a block of rows, so its indices are worked out once. Where they lie close
together, two loads and a permutation then take the place of a gather.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import NamedTuple

from graphc.backends.llvm.partitions import STRIP_ROWS, in_strips
from graphc.backends.llvm.template import Lowered, Span, Template, prefetch_ahead, scalar_loop
from graphc.codegen.builder import Builder
from graphc.codegen.conversions import in_registers
from graphc.codegen.folds import folded_lanes
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope, conjuncts
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import Loops, at_start, extent, loads_in, variables_under
from graphc.symbolic import Dim, Size, at_most, linear_in, nominal, variables

_FAR = 2**61
_AHEAD, _LARGE = 4096, 1 << 20  # elements; the hardware does not foresee the next block of rows


class _Pick(NamedTuple):
    """A load, taken apart into what its column decides and what its row does."""

    load: Node
    offset: Size  # within its row
    of_column: list[Node]  # conditions
    of_row: list[Node]


def _pick_of(load: Node, kernel: Loops) -> _Pick | None:
    *leading, last = kernel.outer

    def axes_under(node: Node) -> frozenset[Dim]:
        return variables_under(node).intersection(kernel.outer)

    lookups = [lookup["variable"] for lookup in load.inputs[1:] if last in axes_under(lookup)]
    if not lookups and linear_in(load["offset"], last) is not None:
        return None
    offset = load["offset"] - at_start(load["offset"], [last, *lookups])
    conditions = conjuncts(load.inputs[0])
    of_column = [x for x in conditions if last in axes_under(x)]
    used = [*of_column, *(lookup for lookup in load.inputs[1:] if lookup["variable"] in variables(offset))]
    if not variables(offset).union(*map(axes_under, used)).isdisjoint(leading):
        return None
    return _Pick(load, offset, of_column, [x for x in conditions if x not in of_column])


def _permuted(k: Builder, parts: list[Value], places: Value) -> Value:
    """The lanes of two vectors, end to end, at `places`."""
    low, high = (k.pure("permute", part, places & places.lanes - 1, dtype=part.dtype) for part in parts)
    return k.select(places < places.lanes, low, high)


def _reader(columns: Scope, pick: _Pick, ahead: int) -> Callable[[Scope], Value]:
    """It touches nothing before the first element that a lane wants, or after the last."""
    k, lanes, pointer = columns.k, columns.lanes, columns.buffers[pick.load["slot"]]
    wanted = k.constant(True, dtypes.bool_, lanes) if columns.mask is None else columns.mask
    wanted = reduce(and_, map(columns.spread, pick.of_column), wanted)
    offsets = k.splat(columns.size(pick.offset), lanes)
    first = folded_lanes(k.select(wanted, offsets, _FAR), k.minimum)
    reach = k.maximum(folded_lanes(k.select(wanted, offsets, -_FAR), k.maximum) - first, -1)
    first = k.select(reach < 0, 0, first)  # even under an empty mask, an address on no page is slow
    is_near, places = reach < 2 * lanes, k.convert(offsets - first, dtypes.int32)
    masks = {at: k.ramp(lanes, dtypes.int32) + at <= k.convert(reach, dtypes.int32) for at in (0, lanes)}

    def read(row: Scope) -> Value:
        for lookup in pick.load.inputs[1:]:
            row.value(lookup)
        start = k.advance(pointer, row.size(pick.load["offset"] - pick.offset))
        result, conditions = k.variable(k.constant(0, pointer.dtype, lanes)), [*map(row.value, pick.of_row)]
        with k.when(reduce(and_, conditions, is_near)):
            parts = [k.load(start, first + at, lanes, mask) for at, mask in masks.items()]
            if ahead:
                k.statement("prefetch", start, first + ahead, level=1)
            permuted = _permuted(k, parts, places)
            result.set(k.select(wanted, permuted, 0) if pick.of_column else permuted)
        with k.when(reduce(and_, conditions, ~is_near)):
            result.set(k.load(start, offsets, lanes, wanted))
        return k.convert(result.get(), in_registers(pick.load.dtype))

    return read


def lower(template: Template, scope: Scope, kernel: Loops) -> Lowered | None:
    """None if the kernel is not of this kind."""
    rows, last = kernel.outer[:-1], kernel.outer[-1]
    picks = [pick for load in loads_in(kernel.roots) if (pick := _pick_of(load, kernel))]
    is_dense = all(linear_in(store.place["offset"], last) == 1 for store in kernel.stores)
    if not picks or not is_dense or at_most(extent(rows), STRIP_ROWS):
        return None
    lanes = template.host.vector_bytes // max(4, *(pick.load.dtype.itemsize for pick in picks))
    ahead = _AHEAD * (nominal(extent(kernel.outer)) >= _LARGE)

    def go_down(columns: Scope, down: Span) -> None:
        columns.hoist(store.value for store in kernel.stores)
        readers = {
            pick.load: _reader(columns, pick, ahead) for pick in picks if pick.load not in columns.known
        }
        with scalar_loop(columns, down) as (row, _):
            for load, read in readers.items():
                row.known[load] = read(row)
            row.store(kernel.stores)
            if ahead:
                prefetch_ahead(row, [store.place for store in kernel.stores], last, ahead, level=1)

    return in_strips(template, scope, kernel, rows, lanes, go_down)
