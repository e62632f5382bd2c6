"""Online-softmax attention. The lanes of a vector are queries, so the softmax never sums across lanes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from graphc.backends.llvm import microkernels
from graphc.backends.llvm.packing import PackBuffer, in_panels, pack, row_major
from graphc.backends.llvm.template import (
    LINE,
    Lowered,
    Span,
    Template,
    all_of,
    block_of,
    scalar_loop,
    vector_loop,
)
from graphc.codegen import maths
from graphc.codegen.loop_ir import Function, Value
from graphc.codegen.scope import Scope
from graphc.codegen.visibility import diagonal, keys_seen
from graphc.ir import dtypes
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.schedule.axes import with_shared_heads_as_queries
from graphc.schedule.expressions import converted
from graphc.schedule.kernels import LOAD, RESULT, SIDE, Attention, extent, loads_in
from graphc.symbolic import Evaluator, Size, ceil_div, linear_in, round_up, variables

# Keys in one step of the softmax. It fixes the order of the sums, so it must not depend on sizes or threads.
_KEY_BLOCK = 192
# Each task packs every key anew, so it should have many queries.
_FEW_QUERIES, _MOST_QUERIES = 256, 2048
_ROOM = 1 << 18  # numbers of scratch, for a task's queries and outputs
_STREAMS = 4  # of keys, and of values
_TASK_WORK = 200_000  # multiply-adds below which a task is not worth handing to another thread


def _masks(kernel: Attention) -> list[Node]:
    """The parts of the score, such as masks, that differ for each query and key: they are packed first."""
    scored: set[Node] = set()
    loaded: set[Node] = set()
    order, both = walk([kernel.score]), {*kernel.query, *kernel.key}
    for node in order:
        if node.op in (RESULT, SIDE) or not scored.isdisjoint(node.inputs):
            scored.add(node)
        elif (node.op is LOAD and both <= variables(node["offset"])) or not loaded.isdisjoint(node.inputs):
            loaded.add(node)
    used = dict.fromkeys(source for node in order if node in scored for source in node.inputs)
    return [node for node in used if node in loaded and node.dtype in (dtypes.bool_, kernel.q.dtype)]


class _ScoreProduct(NamedTuple):
    """Scratch for one of the score's products."""

    depth: int
    queries: PackBuffer
    keys: PackBuffer
    products: Value  # of one panel of queries, key by key


class _Attention:
    def __init__(self, template: Template, kernel: Attention, is_narrow: bool = False) -> None:
        """A narrow one takes at most one short vector of queries, as in decoding. It gives the same bits."""
        self.template, self.k, self.kernel = template, template.k, kernel
        self._for_queries = template.tiled_for(template.host.narrow) if is_narrow else template
        self.dtype = dtype = kernel.q.dtype
        self.lanes, self.width = self._for_queries.host.panel_width(dtype), int(extent(kernel.width))
        self.value_lanes = template.host.panel_width(dtype)
        self.numbers_per_query = self.width + sum(int(extent(axes)) for _, _, axes in kernel.pairs)
        most = min(round_up(_ROOM // self.numbers_per_query + 1, _FEW_QUERIES), _MOST_QUERIES)
        self.most_queries = most = self.lanes if is_narrow else most
        self.pairs = [
            _ScoreProduct(
                depth,
                in_panels(self._for_queries, dtype, depth, most),
                row_major(template, dtype, _KEY_BLOCK, depth),
                template.scratch(dtype, (_KEY_BLOCK + 1) * self.lanes),
            )
            for depth in (int(extent(axes)) for _, _, axes in kernel.pairs)
        ]
        self.scores, self.values = self.pairs[0].products, in_panels(template, dtype, _KEY_BLOCK, self.width)
        self.output = row_major(template, dtype, most, self.width)
        self.factors = template.scratch(dtype, self.lanes)
        self.row_maxima, self.row_sums = (template.scratch(dtype, most) for _ in range(2))

    def _filled(self, value: float) -> Value:
        return self.k.constant(value, self.dtype, self.lanes)

    def _panel(self, buffer: PackBuffer, first: Value) -> Value:
        return self.k.advance(buffer.data, first // buffer.stride * buffer.panel_stride)

    def _multiply(self, template: Template, *strides: int) -> Function:
        return microkernels.multiply(template.host, self.dtype, microkernels.Strides(*strides))

    def _output_of(self, query: Value) -> Value:
        return self.k.advance(self.output.data, query * self.output.stride)

    def _keys_seen(self, scope: Scope, queries: Span) -> tuple[Value, Value]:
        return keys_seen(scope, self.kernel, queries.start, queries.count)

    def _rescale(self, first: Value, count: Value, factors: Value) -> None:
        k = self.k
        k.store(self.factors, 0, factors)
        with k.loop(0, count) as query:
            output, factor = self._output_of(first + query), k.load(self.factors, query)
            with k.loop(0, self.width, self.value_lanes) as at:
                k.store(output, at, k.load(output, at, self.value_lanes) * factor)

    def _in_lanes(self, scope: Scope, queries: Span) -> Scope:
        mask = self.k.ramp(self.lanes, dtypes.int32) < self.k.convert(queries.count, dtypes.int32)
        return scope.along(self.kernel.query[0], queries.start, self.lanes, mask)

    def _modify_scores(self, scope: Scope, queries: Span, keys: Span, row_max: Value) -> Value:
        """Turn the products into scores, and return the largest so far."""
        k, kernel, lanes = self.k, self.kernel, self.lanes
        masks = {node: in_panels(self._for_queries, self.dtype, _KEY_BLOCK, lanes) for node in _masks(kernel)}
        for node, packed in masks.items():
            pack(self._for_queries, scope, converted(node, self.dtype), keys, queries, packed)
        scope = self._in_lanes(scope, queries)
        scope.hoist([kernel.score])
        largest = k.variable(row_max)
        edge = diagonal(scope, kernel, k.index(0)) if kernel.causal else None
        with scalar_loop(scope, keys) as (key_scope, key):
            key_scope = key_scope.with_products(
                [k.load(pair.products, key * lanes, lanes) for pair in self.pairs]
            )
            for node, packed in masks.items():
                key_scope.known[node] = k.convert(k.load(packed.data, key * lanes, lanes), node.dtype)
            score = key_scope.spread(kernel.score)
            if edge is not None:
                query = keys.start + key - edge
                lane = k.convert(query * kernel.heads - queries.start, dtypes.int32)
                sees = (
                    k.ramp(lanes, dtypes.int32) <= lane
                    if kernel.transposed
                    else k.ramp(lanes, dtypes.int32) >= lane
                )
                score = k.select(sees, score, 0 if kernel.is_gradient else -math.inf)
            k.store(self.scores, key * lanes, score)
            # A NaN is passed over here, and spreads through its weight.
            largest.set(k.maximum(score, largest.get()))
        return largest.get()

    def _softmax_step(self, first: Value, queries: Span, keys: Span, old_max: Value, row_max: Value) -> None:
        """Turn the scores into weights, and rescale what earlier keys added to the new row maximum."""
        k, lanes, scores = self.k, self.lanes, self.scores
        shift, added = k.select(row_max.equals(-math.inf), 0, row_max), k.variable(self._filled(0))
        # Two keys at once, to hide an exponential's latency. An odd count is padded with a score of -inf.
        k.store(scores, keys.count * lanes, self._filled(-math.inf))
        with k.loop(0, keys.count * lanes, 2 * lanes) as at:
            two = maths.softmax_weight(
                k, k.load(scores, at, 2 * lanes) - k.shuffle(shift, shift, range(2 * lanes))
            )
            k.store(scores, at, two)
            for start in (0, lanes):
                added.set(added.get() + k.shuffle(two, two, range(start, start + lanes)))
        rescale = maths.softmax_weight(k, old_max - shift)
        k.store(self.row_maxima, first, row_max)
        k.store(self.row_sums, first, k.fma(k.load(self.row_sums, first, lanes), rescale, added.get()))
        with k.when((keys.start > 0) & k.any(rescale.differs(1))):
            self._rescale(first, queries.count, rescale)

    def _absorb(self, scope: Scope, first: Value, queries: Span, keys: Span, skipped: Value) -> None:
        """Add keys to one panel of queries. They start `skipped` rows into the packed block."""
        k = self.k
        for pair in self.pairs:
            rows = k.advance(pair.keys.data, skipped * pair.keys.stride)
            multiply = self._multiply(self._for_queries, pair.keys.stride, 1, self.lanes)
            k.call(multiply, rows, self._panel(pair.queries, first), pair.products, pair.depth, 0, keys.count)
        old_max = k.load(self.row_maxima, first, self.lanes)
        row_max = self._modify_scores(scope, queries, keys, old_max)
        if not self.kernel.is_gradient:
            self._softmax_step(first, queries, keys, old_max, row_max)
        multiply = self._multiply(self.template, 1, self.lanes, self.output.stride)
        with k.loop(0, self.width, self.value_lanes) as column:
            values = k.advance(self._panel(self.values, column), skipped * self.value_lanes)
            output = k.advance(self._output_of(first), column)
            k.call(multiply, self.scores, values, output, keys.count, 1, queries.count)

    def _normalise(self, scope: Scope, first: Value, queries: Span) -> None:
        k, kernel = self.k, self.kernel
        row_max, row_sum = (k.load(rows, first, self.lanes) for rows in (self.row_maxima, self.row_sums))
        is_empty = row_sum.equals(0) if kernel.zero_if_masked else scope.size(extent(kernel.key)).equals(0)
        normaliser = 1 / k.select(is_empty, 1, row_sum)
        k.store(self.factors, 0, normaliser)
        statistics = {"row_max": k.select(row_max.equals(-math.inf), 0, row_max), "normaliser": normaliser}
        self._in_lanes(scope, queries).with_result(**statistics).store(kernel.row_stores)

    def _finish(self, scope: Scope, first: Value, queries: Span) -> None:
        k, stores = self.k, self.kernel.element_stores
        if not self.kernel.is_gradient:
            self._normalise(scope, first, queries)
        with scalar_loop(scope, queries) as (row, query):

            def finish(lanes: Scope, at: Value) -> None:
                total = k.load(self._output_of(first + query), at, self.value_lanes)
                result = total if self.kernel.is_gradient else total * k.load(self.factors, query)
                lanes.with_result(result).store(stores)

            vector_loop(
                row,
                all_of(scope, self.kernel.width),
                self.value_lanes,
                finish,
                [store.value for store in stores],
            )

    def _prefetch(self, scope: Scope, keys: Span) -> None:
        """A few queries wait for memory, which gives several streams far more than it gives one."""
        k, kernel, share = self.k, self.kernel, (keys.count + _STREAMS - 1) // _STREAMS
        with k.loop(0, share) as step:
            for stream, (value, (across,)) in product(
                range(_STREAMS), ((kernel.k, kernel.depth), (kernel.v, kernel.width))
            ):
                key = keys.start + k.minimum(stream * share + step, keys.count - 1)
                for load in loads_in([value]):
                    if len(load.inputs) == 1 and linear_in(load["offset"], across) == 1:
                        start = scope.at({kernel.key[0]: key, across: 0}).size(load["offset"])
                        for at in range(0, int(across.extent), LINE // load.dtype.itemsize):
                            k.statement("prefetch", scope.buffers[load["slot"]], start + at, level=2)

    def run(self, scope: Scope, queries: Span) -> None:
        k, kernel, template = self.k, self.kernel, self.template

        def panel_at(first: Value) -> Span:
            return Span(kernel.query, queries.start + first, k.minimum(self.lanes, queries.count - first))

        for (q, _, depth), pair in zip(kernel.pairs, self.pairs):
            # What scratch holds may be subnormal, which would slow down every lane.
            with k.loop(0, pair.depth * self.lanes, self.lanes) as at:
                k.store(self._panel(pair.queries, queries.count - 1), at, self._filled(0))
            pack(self._for_queries, scope, q, all_of(scope, depth), queries, pair.queries)
        with k.loop(0, queries.count, self.lanes) as first:
            k.store(self.row_maxima, first, self._filled(-math.inf))
            k.store(self.row_sums, first, self._filled(0))
        with k.loop(0, queries.count * self.output.stride, self.lanes) as at:
            k.store(self.output.data, at, self._filled(0))
        start, stop = self._keys_seen(scope, queries)
        with k.loop(start // _KEY_BLOCK * _KEY_BLOCK, stop, _KEY_BLOCK) as first_key:
            keys = Span(kernel.key, first_key, k.minimum(_KEY_BLOCK, stop - first_key))
            if self._for_queries is not template:
                self._prefetch(scope, keys)
            for (_, key_side, depth), pair in zip(kernel.pairs, self.pairs):
                pack(template, scope, key_side, keys, all_of(scope, depth), pair.keys)
            pack(template, scope, kernel.v, keys, all_of(scope, kernel.width), self.values)
            with k.loop(0, queries.count, self.lanes) as first:
                own_start, own_stop = self._keys_seen(scope, panel_at(first))
                skipped = (
                    k.maximum(own_start - first_key, 0) & -self.lanes if kernel.transposed else k.index(0)
                )
                seen = Span(
                    kernel.key, first_key + skipped, k.minimum(keys.count, own_stop - first_key) - skipped
                )
                with k.when(seen.count > 0):
                    self._absorb(scope, first, panel_at(first), seen, skipped)
        with k.loop(0, queries.count, self.lanes) as first:
            self._finish(scope, first, panel_at(first))


@dataclass(frozen=True)
class QueryBlocks:
    """Each task takes a block of one batch's queries, whose length is the kernel's one argument."""

    extents: tuple[Size, Size, Size]  # batches, queries and keys
    multiple: int
    longest: int
    work_per_score: int  # multiply-adds

    def at(self, sizes: Evaluator, threads: int) -> tuple[int, int]:
        batches, queries, keys = sizes.shape(self.extents)
        if not batches * queries:
            return 0, 1
        worthwhile = queries * keys * self.work_per_score // _TASK_WORK
        count = max(
            ceil_div(queries, self.longest),
            min(ceil_div((threads.bit_length() + 2) * (threads - 1), batches), worthwhile),
            min(ceil_div(16 * threads - 16, batches), queries // _FEW_QUERIES),
        )
        length = round_up(ceil_div(queries, count), self.multiple)
        return batches * ceil_div(queries, length), length


def _may_decode(kernel: Attention) -> bool:
    return (
        kernel.causal and not kernel.is_gradient and extent(kernel.query) != extent(kernel.key) * kernel.heads
    )


def lower(template: Template, kernel: Attention) -> Lowered:
    kernel = with_shared_heads_as_queries(kernel)
    attention, block_queries = _Attention(template, kernel), template.argument()
    narrow = _Attention(template, kernel, is_narrow=True) if _may_decode(kernel) else None
    query_count = template.scope.size(extent(kernel.query))
    blocks = (query_count + block_queries - 1) // block_queries
    scope = template.scope.at_offset(kernel.batch, template.task // blocks)
    # Under a causal mask the longest block goes first, so that short tasks even out the end.
    number = template.task % blocks if kernel.transposed else blocks - 1 - template.task % blocks
    k, queries = template.k, block_of(scope, kernel.query, query_count, number, block_queries)
    is_few = query_count <= narrow.lanes if narrow else k.constant(False, dtypes.bool_)
    for own, condition in ((narrow, is_few), (attention, is_few.equals(False))):
        if own and condition.constant is not False:
            with k.when(condition):
                own.run(scope.at(), queries)
    extents = extent(kernel.batch), extent(kernel.query), extent(kernel.key)
    return template.finish(
        QueryBlocks(extents, attention.lanes, attention.most_queries, attention.numbers_per_query)
    )
