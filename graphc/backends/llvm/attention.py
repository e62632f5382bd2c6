"""Online-softmax attention. The lanes of a vector are queries, so the softmax never sums across lanes."""

from __future__ import annotations

import math

from graphc.backends.llvm import routines
from graphc.backends.llvm.packing import Block, in_panels, pack, row_major
from graphc.backends.llvm.product import finish_rows
from graphc.backends.llvm.template import Lowered, Span, Template, block_of, ceil_div, round_up, steps
from graphc.codegen import maths
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.expressions import converted
from graphc.schedule.kernels import LOAD, RESULT, Attention, extent
from graphc.symbolic import Evaluator, variables

# Keys that are absorbed at once. It fixes the order of the sums, so it must not depend on sizes or threads.
_KEYS = 192
_MOST_QUERIES = 256
_TASK_WORK = 200_000  # multiply-adds below which a task is not worth handing to another thread


def _tables(kernel: Attention) -> list[Node]:
    """The parts of the score, such as masks, that are loaded for each query: they are packed beforehand."""
    scored: set[Node] = set()
    loaded: set[Node] = set()
    order = walk([kernel.score])
    for node in order:
        if node.op is RESULT or not scored.isdisjoint(node.inputs):
            scored.add(node)
        elif (node.op is LOAD and kernel.query[0] in variables(node["offset"])) or not loaded.isdisjoint(
            node.inputs
        ):
            loaded.add(node)
    used = dict.fromkeys(source for node in order if node in scored for source in node.inputs)
    return [node for node in used if node in loaded and node.dtype in (dtypes.bool_, kernel.q.dtype)]


class _Attention:
    def __init__(self, template: Template, kernel: Attention) -> None:
        self.template, self.kernel, self.k = template, kernel, template.k
        self.dtype = dtype = kernel.q.dtype
        self.lanes = template.host.panel_width(dtype)
        self.depth, self.width = int(extent(kernel.depth)), int(extent(kernel.width))
        self.q = in_panels(template, dtype, self.depth, _MOST_QUERIES)
        self.keys, self.values = (
            row_major(template, dtype, _KEYS, size) for size in (self.depth, self.width)
        )
        self.scores = in_panels(template, dtype, _KEYS + 1, self.lanes)
        self.totals = in_panels(template, dtype, self.width, _MOST_QUERIES)
        self.tops, self.weights = (template.scratch(dtype, _MOST_QUERIES) for _ in range(2))
        self.query_count, self.key_count = (
            template.scope.size(extent(axes)) for axes in (kernel.query, kernel.key)
        )

    def _filled(self, value: float) -> Value:
        return self.k.constant(value, self.dtype, self.lanes)

    def _panel(self, block: Block, first: Value) -> Value:
        return self.k.advance(block.data, first // self.lanes * block.panel_stride)

    def _multiply(
        self,
        a: Value,
        strides: tuple[int, int],
        b: Value,
        c: Value,
        rows: Value | int,
        depth: Value | int,
        add: bool,
    ) -> None:
        routine = routines.multiply(
            self.template.host, self.dtype, routines.Strides(*strides, self.lanes), False
        )
        self.k.call(routine, a, b, c, rows, 1, depth, 0, int(add))

    def _scale_totals(self, totals: Value, factor: Value | None) -> None:
        """With None, clear them."""
        with self.k.loop(0, self.width * self.lanes, self.lanes) as at:
            self.k.store(
                totals,
                at,
                self._filled(0) if factor is None else self.k.load(totals, at, self.lanes) * factor,
            )

    def _keys_seen(self, queries: Span) -> Value:
        """How many keys the last of `queries` sees."""
        hidden = self.query_count - queries.start - queries.count if self.kernel.causal else 0
        return self.key_count - hidden

    def _modify_scores(self, scope: Scope, queries: Span, keys: Span, top: Value) -> Value:
        """Scale and mask the scores in place, and return the largest so far."""
        k, kernel, lanes = self.k, self.kernel, self.lanes
        tables = {node: in_panels(self.template, self.dtype, _KEYS, lanes) for node in _tables(kernel)}
        for node, table in tables.items():
            pack(self.template, scope, converted(node, self.dtype), keys, queries, table)
        ramp = k.ramp(lanes, dtypes.int32)
        scope = scope.along(
            kernel.query[0], queries.start, lanes, ramp < k.convert(queries.count, dtypes.int32)
        )
        scope.hoist([kernel.score])
        largest = k.variable(top)
        with steps(scope, keys) as (key_scope, key):
            key_scope = key_scope.with_result(k.load(self.scores.data, key * lanes, lanes))
            for node, table in tables.items():
                key_scope.known[node] = k.convert(k.load(table.data, key * lanes, lanes), node.dtype)
            score = key_scope.spread(kernel.score)
            if kernel.causal:
                first_to_see = k.maximum(
                    keys.start + key + self.query_count - self.key_count - queries.start, 0
                )
                score = k.select(ramp >= k.convert(first_to_see, dtypes.int32), score, -math.inf)
            k.store(self.scores.data, key * lanes, score)
            largest.set(
                k.maximum(score, largest.get())
            )  # a NaN is passed over here, and spreads through its weight
        return largest.get()

    def _absorb(self, scope: Scope, first: Value, queries: Span, keys: Span) -> None:
        """Add one block of keys to one panel of queries."""
        k, lanes, scores = self.k, self.lanes, self.scores.data
        self._multiply(
            self.keys.data,
            (self.keys.stride, 1),
            self._panel(self.q, first),
            scores,
            keys.count,
            self.depth,
            add=False,
        )
        old_top = k.load(self.tops, first, lanes)
        top = self._modify_scores(scope, queries, keys, old_top)
        shift = k.select(top.equals(-math.inf), 0, top)
        added = k.variable(self._filled(0))
        # Two keys at once, since an exponential is one long chain. An odd count gets a key that weighs nothing.
        k.store(scores, keys.count * lanes, self._filled(-math.inf))
        with k.loop(0, keys.count * lanes, 2 * lanes) as at:
            pair = maths.softmax_weight(
                k, k.load(scores, at, 2 * lanes) - k.shuffle(shift, shift, range(2 * lanes))
            )
            k.store(scores, at, pair)
            for start in (0, lanes):
                added.set(added.get() + k.shuffle(pair, pair, range(start, start + lanes)))
        rescale = maths.softmax_weight(k, old_top - shift)
        k.store(self.tops, first, top)
        k.store(self.weights, first, k.fma(k.load(self.weights, first, lanes), rescale, added.get()))
        totals = self._panel(self.totals, first)
        with k.when(keys.start > 0):
            self._scale_totals(totals, rescale)
        self._multiply(
            self.values.data, (1, self.values.stride), scores, totals, self.width, keys.count, add=True
        )

    def _finish(self, scope: Scope, first: Value, queries: Span) -> None:
        k, kernel = self.k, self.kernel
        weight, totals = k.load(self.weights, first, self.lanes), self._panel(self.totals, first)
        self._scale_totals(
            totals,
            k.select(weight.equals(0) if kernel.zero_if_masked else self.key_count.equals(0), 0, 1 / weight),
        )
        rows = row_major(self.template, self.dtype, self.lanes, self.width)
        k.call(
            routines.transpose(self.template.host, self.dtype),
            totals,
            self.lanes,
            rows.data,
            rows.stride,
            self.width,
            self.lanes,
        )
        finish_rows(
            self.template,
            scope,
            kernel.stores,
            queries,
            Span(kernel.width, k.index(0), k.index(self.width)),
            rows,
        )

    def run(self, scope: Scope, queries: Span) -> None:
        k, kernel, template = self.k, self.kernel, self.template
        depth, width = (
            Span(axes, k.index(0), k.index(int(extent(axes)))) for axes in (kernel.depth, kernel.width)
        )

        def panel_at(first: Value) -> Span:
            return Span(kernel.query, queries.start + first, k.minimum(self.lanes, queries.count - first))

        pack(template, scope, kernel.q, depth, queries, self.q)
        with k.loop(0, queries.count, self.lanes) as first:
            k.store(self.tops, first, self._filled(-math.inf))
            k.store(self.weights, first, self._filled(0))
            self._scale_totals(self._panel(self.totals, first), None)
        with k.loop(0, self._keys_seen(queries), _KEYS) as first_key:
            keys = Span(kernel.key, first_key, k.minimum(_KEYS, self._keys_seen(queries) - first_key))
            pack(template, scope, kernel.k, keys, depth, self.keys)
            pack(template, scope, kernel.v, keys, width, self.values)
            with k.loop(0, queries.count, self.lanes) as first:
                seen = k.minimum(keys.count, self._keys_seen(panel_at(first)) - first_key)
                with k.when(seen > 0):
                    self._absorb(scope, first, panel_at(first), Span(kernel.key, first_key, seen))
        with k.loop(0, queries.count, self.lanes) as first:
            self._finish(scope, first, panel_at(first))


def lower(template: Template, kernel: Attention) -> Lowered:
    attention, block_queries = _Attention(template, kernel), template.argument()
    blocks = (attention.query_count + block_queries - 1) // block_queries
    scope = template.scope.at_offset(kernel.batch, template.task // blocks)
    # Last block first: under a causal mask it is the longest, and short tasks even out the end.
    number = blocks - 1 - template.task % blocks
    attention.run(scope, block_of(scope, kernel.query, attention.query_count, number, block_queries))
    lanes, work_for_each_pair = attention.lanes, attention.depth + attention.width

    def partition(sizes: Evaluator, threads: int) -> tuple[int, int]:
        batches, queries, keys = (sizes(extent(axes)) for axes in (kernel.batch, kernel.query, kernel.key))
        if not batches * queries:
            return 0, 1
        worthwhile = queries * keys * work_for_each_pair // _TASK_WORK
        count = max(ceil_div(queries, _MOST_QUERIES), min(ceil_div(4 * threads - 4, batches), worthwhile))
        length = round_up(ceil_div(queries, count), lanes)
        return batches * ceil_div(queries, length), length

    return template.finish(partition)
