"""One band of queries' scores and their running softmax, as tensor cores leave them: two rows a thread."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import BAND, Sums
from graphc.backends.opencl.nvidia.key_loads import KeyLoads
from graphc.backends.opencl.portable.split_kv import SplitKV
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.codegen.visibility import keys_seen
from graphc.ir import dtypes
from graphc.ir.elementwise import MULTIPLY
from graphc.ir.sources import value_of
from graphc.schedule.kernels import RESULT, Attention, Store, extent

# Beyond this, rounding a row's largest scaled score moves it by enough to matter to its exponential.
_LARGE = 2.0**20
# A row's maximum stays where it is until a weight would pass 2 to this power, which is seldom.
_SLACK = 8


def _folded(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """In two chains, which with two rows keeps the adders busy."""
    chains = list(values[:2])
    for at, value in enumerate(values[2:]):
        chains[at % 2] = combine(chains[at % 2], value)
    return combine(*chains)


def _plain_scale(kernel: Attention) -> float | None:
    """The factor, if a small positive one is all that is done to a score."""
    score = kernel.score
    scale = 1.0 if score.op is RESULT else None
    if score.op is MULTIPLY and score.inputs[0].op is RESULT:
        scale = value_of(score.inputs[1])
    return scale if scale is not None and 0 < scale <= 1 else None


class Scores:
    """Where a thread's scores stand, and what is done to them before any softmax."""

    def __init__(
        self,
        k: GroupBuilder,
        kernel: Attention,
        scope: Scope,
        first_query: Value,
        own_query: Value,
        end_query: Value,
    ) -> None:
        """The band starts at `first_query`. The thread has `own_query` and the eighth after it."""
        self._k, self._kernel, self._scope, self._lane = k, kernel, scope, k.item % ptx.WARP
        self._key_count = scope.size(extent(kernel.key))
        self._rows = [own_query, own_query + 8]
        self._are_real = [row < end_query for row in self._rows]
        self.queries = [scope.at({kernel.query[0]: k.minimum(row, end_query - 1)}) for row in self._rows]
        for query in self.queries:
            query.hoist([kernel.score])
        # The keys that every query of the band sees.
        self._common = (
            keys_seen(scope, kernel, first_query + BAND - 1, 1)[0],
            keys_seen(scope, kernel, first_query, 1)[1],
        )

    def fetch(self, first_key: Value, count: int, shared: KeyLoads | None = None) -> list[Scope]:
        """A scope for each of the thread's keys in a tile, with its loads under way."""
        own = first_key + self._lane % 4 * 2
        keys = (
            self._k.minimum(own + (block + across), self._key_count - 1)
            for block in range(0, count, 8)
            for across in (0, 1)
        )
        scopes = [self._scope.at({self._kernel.key[0]: key}) for key in keys]
        if shared:
            shared.give(first_key, scopes)
        for scope in scopes:
            scope.hoist([self._kernel.score])
        return scopes

    def modify(self, products: Sequence[Sums], keys: Sequence[Scope]) -> None:
        """Leave the scores in place of the first products."""
        k = self._k
        for number, blocks in enumerate(zip(*products)):
            raw, scores = [block.get() for block in blocks], []
            for at, (query, key) in enumerate(itertools.product(self.queries, keys[2 * number :][:2])):
                both = replace(key, bound=query.bound | key.bound, known=query.known | key.known)
                scores.append(
                    both.with_products([k.lane(block, at) for block in raw]).value(self._kernel.score)
                )
            blocks[0].set(k.joined(scores))

    def hide_unseen(self, scores: Sums, first_key: Value, hidden: float) -> None:
        k, own = self._k, first_key + self._lane % 4 * 2
        with k.when((first_key < self._common[0]) | (first_key + 8 * len(scores) > self._common[1])):
            ranges = [keys_seen(self._scope, self._kernel, row, 1) for row in self._rows for _ in (0, 1)]
            start, stop = (k.joined([bound - own for bound in bounds]) for bounds in zip(*ranges))
            for number, block in enumerate(scores):
                keys = k.joined([k.index(number * 8 + at % 2) for at in range(4)])
                is_seen = (keys >= start) & (keys < stop) if self._kernel.transposed else keys < stop
                block.set(k.select(is_seen, block.get(), hidden))

    def each_row(self) -> Iterator[tuple[int, Scope]]:
        """A block for each of the thread's rows, which runs if the row is real."""
        for row, (query, is_real) in enumerate(zip(self.queries, self._are_real)):
            with self._k.when(is_real):
                yield row, query.at()

    def store_row(self, row: int, query: Scope, stores: Sequence[Store], **sides: Value) -> None:
        k = self._k
        with k.when((self._lane % 4).equals(0)):
            query.with_result(**{name: k.lane(side, row) for name, side in sides.items()}).store(stores)

    def store_sums(self, row: int, query: Scope, store: Store, sums: Sequence[Value]) -> None:
        """Up to a whole number of blocks."""
        (width,), own = self._kernel.width, self._lane % 4 * 2
        for first, block in zip(range(0, int(width.extent), 8), sums):
            query.along(width, own + first, 2).with_result(self._k.part(block, 2 * row, 2)).store([store])


class Softmax:
    """A weight is the exponential of its score less the row's maximum so far, or a value near that."""

    def __init__(self, k: GroupBuilder, kernel: Attention, scores: Scores, exact: bool) -> None:
        self._k, self._kernel, self._scores = k, kernel, scores
        # A plain scale rides in the exponential's multiply-add; the maxima are then kept scaled too.
        self._scale = None if exact else _plain_scale(kernel)
        self._maxima, self._totals, self._shifts, self._shrinks = (
            k.variable(k.constant(start, dtypes.float32, 2)) for start in (-math.inf, 0, 0, 1)
        )
        self._factor = k.variable(k.constant(1, dtypes.float32))
        # Most tiles leave the maxima alone, and need no rescaling. Gradients need the true ones.
        self._is_lazy = self._scale is not None and not kernel.row_stores
        self._limits = k.variable(k.constant(-1, dtypes.int32, 2))  # bits; a negative one is always passed
        self._has_moved = k.constant(True, dtypes.bool_)

    def _largest(self, a: Value, b: Value) -> Value:
        """A NaN is passed over here, and spreads through its weight."""
        return self._k.library("fmax", a, b)

    def _rows(self, scores: Sums) -> list[list[Value]]:
        blocks = [ptx.lanes_of(self._k, block.get()) for block in scores]
        return [[value for block in blocks for value in block[first : first + 2]] for first in (0, 2)]

    def _for_each_element(self, of_rows: Value) -> Value:
        return self._k.shuffle(of_rows, of_rows, [0, 0, 1, 1])

    def _passes_limit(self, scores: Sums) -> Value:
        """Positive floats are in the order of their bits, and one instruction compares three integers."""
        k, highest = self._k, []
        for row in self._rows(scores):
            bits = [k.bitcast(score, dtypes.int32) for score in row]
            chains = [k.constant(0, dtypes.int32)] * 2
            for at in range(0, len(bits), 2):
                chains[at // 2 % 2] = ptx.largest(k, chains[at // 2 % 2], *bits[at : at + 2])
            highest.append(k.maximum(*chains))
        return ptx.any_in_warp(k, k.any(k.joined(highest) > self._limits.get()))

    def _move_maxima(self, scores: Sums) -> None:
        k, factor = self._k, ptx.LOG2_E * (self._scale or 1)
        found = k.joined(
            [ptx.across_quad(k, _folded(row, self._largest), self._largest) for row in self._rows(scores)]
        )
        before = self._maxima.get()
        row_max = self._largest(before, found if self._scale is None else found * factor)
        shift = k.select(row_max.equals(-math.inf), 0, row_max)
        shrink = ptx.lanewise(
            k, lambda x: ptx.exp2(k, x), (before - shift) * (ptx.LOG2_E if self._scale is None else 1)
        )
        self._maxima.set(row_max)
        self._shifts.set(shift)
        self._shrinks.set(shrink)
        self._totals.set(self._totals.get() * shrink)
        if self._scale is None:
            return
        self._factor.set(factor)
        self._limits.set(k.bitcast((row_max + _SLACK) * (1 / factor), dtypes.int32))
        with k.when(ptx.any_in_warp(k, k.any(k.pure("abs", shift) > _LARGE))):
            for block in scores:
                block.set(block.get() * factor)
            self._factor.set(1)
            self._limits.set(-1)

    def absorb(self, scores: Sums, first_key: Value, keys: Sequence[Scope]) -> None:
        """Turn scores into weights in place."""
        k = self._k
        if self._scale is None:
            self._scores.modify([scores], keys)
        self._scores.hide_unseen(scores, first_key, -math.inf)
        if self._is_lazy:
            self._has_moved = self._passes_limit(scores)
        with k.when(self._has_moved):
            self._move_maxima(scores)
        shift = self._for_each_element(self._shifts.get())
        for block in scores:
            exponents = (
                (block.get() - shift) * ptx.LOG2_E
                if self._scale is None
                else k.fma(block.get(), self._factor.get(), -shift)
            )
            block.set(ptx.lanewise(k, partial(ptx.exp2, k), exponents))
        self._totals.set(
            self._totals.get() + k.joined([_folded(row, operator.add) for row in self._rows(scores)])
        )

    def shrink(self, sums: Sums) -> None:
        """Bring the sums of earlier tiles to the scale of the last one's weights."""
        with self._k.when(self._has_moved):
            for block in sums:
                block.set(block.get() * self._for_each_element(self._shrinks.get()))

    def statistics(self) -> tuple[Value, Value]:
        """The rows' maxima and total weights."""
        k, maxima = self._k, self._maxima.get()
        totals = ptx.lanewise(k, lambda total: ptx.across_quad(k, total, operator.add), self._totals.get())
        return maxima if self._scale is None else maxima * math.log(2), totals

    def finish(self, sums: Sequence[Value]) -> list[Value]:
        """Store the rows' statistics, and normalise their sums."""
        k, (maxima, totals) = self._k, self.statistics()
        normaliser = 1 / (k.select(totals.equals(0), 1, totals) if self._kernel.zero_if_masked else totals)
        if stores := self._kernel.row_stores:
            row_max = k.select(maxima.equals(-math.inf), 0, maxima)
            for row, query in self._scores.each_row():
                self._scores.store_row(row, query, stores, row_max=row_max, normaliser=normaliser)
        return [block * self._for_each_element(normaliser) for block in sums]

    def leave_part(self, parts: SplitKV, of_part: Callable[[Scope], Scope], sums: Sequence[Value]) -> None:
        maxima, totals = self.statistics()
        for row, query in self._scores.each_row():
            self._scores.store_sums(row, of_part(query), parts.sums, sums)
            self._scores.store_row(row, of_part(query), parts.statistics, row_max=maxima, total=totals)
