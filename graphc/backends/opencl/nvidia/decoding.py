"""Attention for a few queries, as in decoding. Keys and values go from memory straight into registers.

A work-group takes 16 queries. Its warps share the keys, and join their results in local memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import Sums, new_sums
from graphc.backends.opencl.nvidia.runs import CHUNK, load_of_runs, prefetch, words_of
from graphc.backends.opencl.nvidia.softmax import Scores, Softmax
from graphc.backends.opencl.portable.split_kv import Split, SplitKV, may_split, parts_at_most
from graphc.backends.opencl.portable.vectors import Vectors
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Setting, Stage, Template
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.codegen.visibility import keys_seen
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.axes import with_shared_heads_as_queries
from graphc.schedule.kernels import ALWAYS, Attention, Axes, extent
from graphc.symbolic import ceil_div

QUERIES = 16
_WARPS = GROUP // ptx.WARP
_STEP = 4 * CHUNK  # elements of a row that the four threads of a quad load at once
_LINE, _PREFETCHED_ROUNDS = 64, 4  # elements in a cache line
_WIDEST = 128
_SHORTEST_PART, _MOST_PARTS = 1024, 32  # keys; shorter parts gain less than joining them costs


def suits(kernel: Attention) -> bool:
    """Its operands are 16-bit floats."""
    depth, width = int(extent(kernel.depth)), int(extent(kernel.width))
    return not kernel.is_gradient and max(depth, width) <= _WIDEST and width % 4 == 0


class Decoding:
    def __init__(self, kernel: Attention, setting: Setting) -> None:
        kernel = with_shared_heads_as_queries(kernel)
        self._kernel, self._units = kernel, setting.hardware.units
        self._width = ceil_div(int(extent(kernel.width)), _STEP) * _STEP
        self._keys = (
            64 if max(self._width, int(extent(kernel.depth))) <= 64 else 32
        )  # that a warp takes at once
        self._blocks = ceil_div(extent(kernel.query), QUERIES)
        self.tasks = extent(kernel.batch) * self._blocks
        self._parts = SplitKV(kernel, self._split_at) if may_split(kernel, _SHORTEST_PART) else None
        spaces = [self._parts.workspace] if self._parts else []
        self.stages = [Stage(kernel, setting, self._write, workspaces=spaces, starts_early=True)]
        if self._parts:
            self.stages.append(self._parts.joining(setting, spaces))

    def _split_at(self, sizes: Sizes) -> Split:
        most = min(parts_at_most(self._kernel, _SHORTEST_PART, sizes), _MOST_PARTS)
        return Split(max(min(most, self._units // max(sizes.about(self.tasks), 1)), 1) if most > 1 else 1)

    def calls(self, sizes: Sizes) -> list[Call]:
        if self._parts is None:
            return [self.stages[0].over(self.tasks)]
        parts = self._split_at(sizes).parts
        return [self.stages[0].over(self.tasks * parts, parts), self._parts.join(self.stages[1], sizes)]

    def _write(self, template: Template) -> None:
        k, kernel = template.k, self._kernel
        k.shortcuts["softmax_weight"] = partial(ptx.exp, k)
        parts, blocks = template.argument() if self._parts else k.index(1), template.scope.size(self._blocks)
        part, task = k.group % parts, k.group // parts
        scope, first_query = template.scope.at_offset(kernel.batch, task // blocks), task % blocks * QUERIES
        end_query = k.minimum(first_query + QUERIES, scope.size(extent(kernel.query)))
        lane, warp = k.item % ptx.WARP, ptx.uniform(k, k.item // ptx.WARP)
        stride = parts * (_WARPS * self._keys)
        if template.setting.overlaps:
            # A diagonal from data may yet change, which costs no more than a wasted prefetch.
            self._prefetch(
                k,
                scope,
                part * _WARPS * self._keys,
                keys_seen(scope, kernel, first_query, QUERIES)[1],
                stride,
            )
        template.await_inputs()
        start, stop = keys_seen(scope, kernel, first_query, end_query - first_query)
        skipped = start // stride * stride
        scores = Scores(k, kernel, scope, first_query, first_query + lane // 4, end_query)
        softmax, sums = Softmax(k, kernel, scores, exact=False), new_sums(k, self._width)
        queries = [self._runs(query, kernel.q, kernel.depth, lane) for query in scores.queries]
        with k.unrolled(skipped + (part * _WARPS + warp) * self._keys, stop, stride, times=1) as first_key:
            self._absorb(scope, lane, first_key, queries, scores, softmax, sums)

        # Each warp leaves a record for each query, as the parts of a split do.
        record = self._width + 4
        records = k.local(dtypes.float32, _WARPS * QUERIES * record)
        statistics = softmax.statistics()
        for half in (0, 1):
            own = k.advance(records, (warp * QUERIES + half * 8 + lane // 4) * record)
            with k.when(first_query + half * 8 + lane // 4 < end_query):
                for at in range(0, len(sums), 2):
                    values = k.joined([k.part(block.get(), 2 * half, 2) for block in sums[at : at + 2]])
                    k.store(own, at // 4 * _STEP + lane % 4 * CHUNK + at % 4 * 2, values)
                with k.when((lane % 4).equals(0)):
                    k.store(own, self._width, k.joined([k.lane(side, half) for side in statistics]))
        k.barrier()
        vectors = Vectors(kernel.width, 4)
        with k.unrolled(k.item, (end_query - first_query) * int(vectors.count), GROUP, times=1) as number:
            query, vector = number // int(vectors.count), number % int(vectors.count)
            own_records = [k.advance(records, (at * QUERIES + query) * record) for at in range(_WARPS)]
            row = scope.at({kernel.query[0]: first_query + query})
            self._join_warps(template, row, vectors, vector, own_records, part, parts)

    def _prefetch(self, k: GroupBuilder, scope: Scope, start: Value, stop: Value, stride: Value) -> None:
        """Keys and values have left the L2 cache since the last token. They start on their way back."""
        kernel, length = self._kernel, _WARPS * self._keys
        sides = [
            (load_of_runs(x.inputs[0], axes), axes)
            for x, axes in ((kernel.k, kernel.depth), (kernel.v, kernel.width))
        ]
        with k.unrolled(
            start, k.minimum(stop, start + _PREFETCHED_ROUNDS * stride), stride, times=1
        ) as first:
            for key in (first + at + k.item for at in range(0, length, GROUP)):
                with k.when(key < stop):
                    for load, (axis,) in sides:
                        for element in (
                            range(0, int(axis.extent), _LINE) if load and load.inputs == (ALWAYS,) else ()
                        ):
                            assert load is not None
                            prefetch(scope.at({kernel.key[0]: key, axis: element}), load)

    def _runs(
        self, line: Scope, value: Node, axes: Axes, lane: Value, wanted: Value | None = None
    ) -> list[Value]:
        """The thread's pairs of one row of an operand."""
        k = line.k
        assert isinstance(k, GroupBuilder)
        starts = range(0, int(extent(axes)), _STEP)
        runs = (words_of(line, value.inputs[0], axes, start + lane % 4 * CHUNK, wanted) for start in starts)
        return [pair for words in runs for pair in ptx.lanes_of(k, words)]

    def _absorb(
        self,
        scope: Scope,
        lane: Value,
        first_key: Value,
        queries: Sequence[list[Value]],
        scores: Scores,
        softmax: Softmax,
        sums: Sums,
    ) -> None:
        k, kernel, count = scope.k, self._kernel, scope.size(extent(self._kernel.key))
        assert isinstance(k, GroupBuilder)
        dtype = kernel.q.inputs[0].dtype
        own_keys = [first_key + first + lane // 4 for first in range(0, self._keys, 8)]
        lines = [(scope.at({kernel.key[0]: k.minimum(key, count - 1)}), key < count) for key in own_keys]
        keys, values = (
            [self._runs(line, value, axes, lane, is_real) for line, is_real in lines]
            for value, axes in ((kernel.k, kernel.depth), (kernel.v, kernel.width))
        )
        key_scopes, products, (low, high) = (
            scores.fetch(first_key, self._keys),
            new_sums(k, self._keys),
            queries,
        )
        for at in range(0, len(low), 2):
            fragment = k.joined([low[at], high[at], low[at + 1], high[at + 1]])
            for block, pairs in zip(products, keys):
                ptx.multiply_fragments(k, dtype, block, fragment, k.joined(pairs[at : at + 2]))
        softmax.absorb(products, first_key, key_scopes)
        softmax.shrink(sums)
        for at in range(0, len(products), 2):
            weights = [value for block in products[at : at + 2] for value in ptx.lanes_of(k, block.get())]
            fragment = k.joined(ptx.pack_pairs(k, weights, dtype))
            for block, *pairs in zip(sums, values[at], values[at + 1]):
                ptx.multiply_fragments(
                    k, dtype, block, fragment, k.joined([ptx.transposed(k, x) for x in pairs])
                )

    def _join_warps(
        self,
        template: Template,
        row: Scope,
        vectors: Vectors,
        vector: Value,
        records: Sequence[Value],
        part: Value,
        parts: Value,
    ) -> None:
        k, kernel = template.k, self._kernel
        statistics = [ptx.lanes_of(k, k.load(record, self._width, 2)) for record in records]
        highest = reduce(k.maximum, (row_max for row_max, _ in statistics))
        row_max = k.select(highest.equals(-math.inf), 0, highest)
        sums, total = k.constant(0, dtypes.float32, 4), k.constant(0, dtypes.float32)
        for record, (own_max, own_total) in zip(records, statistics):
            weight = ptx.exp(k, own_max - row_max)
            sums, total = k.fma(k.load(record, vector * 4, 4), weight, sums), k.fma(own_total, weight, total)
        if self._parts:
            with k.when(parts > 1):
                own = self._parts.of_part(row, template, part, k.index(0))
                vectors.at(own, vector).with_result(sums).store([self._parts.sums])
                with k.when(vector.equals(0)):
                    own.with_result(row_max=highest, total=total).store(self._parts.statistics)
        with k.when(parts.equals(1)):
            is_empty = total.equals(0) if kernel.zero_if_masked else row.size(extent(kernel.key)).equals(0)
            normaliser = 1 / k.select(is_empty, 1, total)
            vectors.at(row, vector).with_result(sums * normaliser).store(kernel.element_stores)
            with k.when(vector.equals(0)):
                row.with_result(row_max=row_max, normaliser=normaliser).store(kernel.row_stores)
