"""Split-KV: attention whose keys are split among work-groups, which would otherwise be idle.

Each part leaves a record for each query: its unnormalised sums, its maximum and total weight.
A second stage joins the records and does the kernel's own stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.portable.vectors import Vectors
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Setting, Stage, Template, Workspace, workspace_store
from graphc.codegen import maths
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir.node import Node
from graphc.schedule.kernels import RESULT, SIDE, Attention, Store, extent, flat_index
from graphc.symbolic import Size, at_most, ceil_div, round_up

_SECTOR = 8  # elements


class Split(NamedTuple):
    parts: int = 1
    first_row: Size = 0  # the batch's queries are counted in one run, and those before this one are not split


def fewest_keys(kernel: Attention) -> Size:
    """That any query sees."""
    return extent(kernel.key) - (extent(kernel.query) - 1) * kernel.causal


def may_split(kernel: Attention, shortest_part: int) -> bool:
    return not kernel.is_gradient and not at_most(fewest_keys(kernel), 2 * shortest_part - 1)


def parts_at_most(kernel: Attention, shortest_part: int, sizes: Sizes) -> int:
    """It changes seldom, since decoding brings one more key with every call."""
    count = fewest_keys(kernel) // shortest_part
    if isinstance(count, int) or not sizes.exceeds(count, 1):
        return count if isinstance(count, int) else 1
    return sizes.about(count + 1) // 2


class SplitKV:
    """A split stage takes a `Split`'s two numbers among its arguments, and `workspace` as its last."""

    def __init__(self, kernel: Attention, split_at: Callable[[Sizes], Split]) -> None:
        self._kernel, self._split_at, self._dtype = kernel, split_at, kernel.q.dtype
        self._rows = kernel.batch + kernel.query
        self._vectors = Vectors(kernel.width, 4 if extent(kernel.width) % 4 == 0 else 1)
        width = round_up(extent(kernel.width), _SECTOR)
        self._record = width + _SECTOR
        self.workspace = Workspace(self._dtype, self._count)
        self.sums = self._store(kernel.width[0], RESULT(shape=(), dtype=self._dtype))
        self.statistics = [
            self._store(width + at, SIDE(name=name, shape=(), dtype=self._dtype))
            for at, name in enumerate(("row_max", "total"))
        ]

    def _store(self, column: Size, value: Node) -> Store:
        return workspace_store(self._kernel, flat_index(self._rows) * self._record + column, value)

    def _count(self, sizes: Sizes) -> Size:
        parts, first_row = self._split_at(sizes)
        return 0 if parts == 1 else parts * (extent(self._rows) - first_row) * self._record

    def of_part(self, scope: Scope, template: Template, part: Value, first_row: Value) -> Scope:
        """The scope in which `sums` and `statistics` go to this part's records."""
        rows = scope.size(extent(self._rows)) - first_row
        records = scope.k.advance(
            template.workspaces[-1], (part * rows - first_row) * scope.size(self._record)
        )
        return scope.with_buffer(records)

    def joining(self, setting: Setting, workspaces: Sequence[Workspace]) -> Stage:
        return Stage(self._kernel, setting, self._join, workspaces=workspaces)

    def _join(self, template: Template) -> None:
        kernel, vectors = self._kernel, self._vectors
        k, parts, first_row = template.k, template.argument(), template.argument()
        rows, in_a_row = map(template.scope.size, (extent(self._rows), vectors.count))
        with template.each_item((rows - first_row) * in_a_row) as number:
            row = template.scope.at_offset(self._rows, first_row + number // in_a_row)
            scope = vectors.at(row, number % in_a_row)
            highest = k.variable(k.constant(-math.inf, self._dtype))
            with k.unrolled(0, parts, times=4) as part:
                own = self.of_part(scope, template, part, first_row).value(self.statistics[0].place)
                highest.set(k.maximum(own, highest.get()))
            row_max = k.select(highest.get().equals(-math.inf), 0, highest.get())
            sums, total = (k.variable(k.constant(0, self._dtype, lanes)) for lanes in (vectors.lanes, 1))
            with k.unrolled(0, parts, times=4) as part:
                record = self.of_part(scope, template, part, first_row)
                own_max, own_total = (record.value(store.place) for store in self.statistics)
                weight = maths.softmax_weight(k, own_max - row_max)
                sums.set(k.fma(record.spread(self.sums.place), weight, sums.get()))
                total.set(k.fma(own_total, weight, total.get()))
            weight = total.get()
            normaliser = 1 / (k.select(weight.equals(0), 1, weight) if kernel.zero_if_masked else weight)
            scope.with_result(sums.get() * normaliser).store(kernel.element_stores)
            with k.when((number % in_a_row).equals(0)):
                row.with_result(row_max=row_max, normaliser=normaliser).store(kernel.row_stores)

    def join(self, stage: Stage, sizes: Sizes) -> Call:
        split = self._split_at(sizes)
        items = (extent(self._rows) - split.first_row) * self._vectors.count
        return stage.over(ceil_div(items, GROUP) if split.parts > 1 else 0, *split)
