"""One band of queries' scores and their running softmax, as tensor cores leave them: two rows a thread."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import BAND, Engine, Sums
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.codegen.visibility import keys_seen
from graphc.ir import dtypes
from graphc.ir.elementwise import MULTIPLY
from graphc.ir.sources import value_of
from graphc.schedule.kernels import RESULT, Attention, extent

# Beyond this, rounding a row's largest scaled score moves it by enough to matter to its exponential.
_LARGE = 2.0**20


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
        self, engine: Engine, kernel: Attention, scope: Scope, first_query: Value, end_query: Value
    ) -> None:
        k = self._k = engine.k
        self._engine, self._kernel, self._scope = engine, kernel, scope
        self._key_count = scope.size(extent(kernel.key))
        self._rows = [first_query + engine.warp % 4 * 16 + engine.lane // 4 + down for down in (0, 8)]
        self._are_real = [row < end_query for row in self._rows]
        self.queries = [scope.at({kernel.query[0]: k.minimum(row, end_query - 1)}) for row in self._rows]
        for query in self.queries:
            query.hoist([kernel.score])
        # The keys that every query of the band sees.
        self._common = (
            keys_seen(scope, kernel, first_query + BAND - 1, 1)[0],
            keys_seen(scope, kernel, first_query, 1)[1],
        )

    def fetch(self, first_key: Value, count: int) -> list[Scope]:
        """A scope for each of the thread's keys in a tile, with its loads under way."""
        own = first_key + self._engine.lane % 4 * 2
        keys = (
            self._k.minimum(own + (block + across), self._key_count - 1)
            for block in range(0, count, 8)
            for across in (0, 1)
        )
        scopes = [self._scope.at({self._kernel.key[0]: key}) for key in keys]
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
        k, own = self._k, first_key + self._engine.lane % 4 * 2
        with k.when((first_key < self._common[0]) | (first_key + 8 * len(scores) > self._common[1])):
            ranges = [keys_seen(self._scope, self._kernel, row, 1) for row in self._rows for _ in (0, 1)]
            start, stop = (k.joined([bound - own for bound in bounds]) for bounds in zip(*ranges))
            for number, block in enumerate(scores):
                keys = k.joined([k.index(number * 8 + at % 2) for at in range(4)])
                is_seen = (keys >= start) & (keys < stop) if self._kernel.turned else keys < stop
                block.set(k.select(is_seen, block.get(), hidden))

    def store_rows(self, **sides: Value) -> None:
        k = self._k
        for row, (query, is_real) in enumerate(zip(self.queries, self._are_real)):
            with k.when(is_real & (self._engine.lane % 4).equals(0)):
                query.with_result(**{name: k.lane(side, row) for name, side in sides.items()}).store(
                    self._kernel.row_stores
                )


class Softmax:
    def __init__(self, k: GroupBuilder, kernel: Attention, scores: Scores, exact: bool) -> None:
        self._k, self._kernel, self._scores = k, kernel, scores
        # A plain scale rides in the exponential's multiply-add; the tops are then kept scaled too.
        self._scale = None if exact else _plain_scale(kernel)
        self._tops, self._totals = (
            k.variable(k.constant(start, dtypes.float32, 2)) for start in (-math.inf, 0)
        )

    def _largest(self, a: Value, b: Value) -> Value:
        """A NaN is passed over here, and spreads through its weight."""
        return self._k.library("fmax", a, b)

    def _rows(self, scores: Sums) -> list[list[Value]]:
        blocks = [ptx.lanes_of(self._k, block.get()) for block in scores]
        return [[value for block in blocks for value in block[first : first + 2]] for first in (0, 2)]

    def for_each_element(self, of_rows: Value) -> Value:
        return self._k.shuffle(of_rows, of_rows, [0, 0, 1, 1])

    def _exponents(self, scores: Sums, shift: Value) -> Callable[[Value], Value]:
        """What takes a block of scores to powers of two."""
        k = self._k
        if self._scale is None:
            return lambda block: (block - self.for_each_element(shift)) * ptx.LOG2_E
        factor = k.variable(k.constant(self._scale * ptx.LOG2_E, dtypes.float32))
        with k.when(ptx.any_in_warp(k, k.any(k.pure("abs", shift) > _LARGE))):
            for block in scores:
                block.set(block.get() * (self._scale * ptx.LOG2_E))
            factor.set(1)
        return lambda block: k.fma(block, factor.get(), -self.for_each_element(shift))

    def absorb(self, scores: Sums, first_key: Value, keys: Sequence[Scope]) -> Value:
        """Turn scores into weights in place. Returns what each row's earlier weights shrink by."""
        k = self._k
        if self._scale is None:
            self._scores.modify([scores], keys)
        self._scores.hide_unseen(scores, first_key, -math.inf)
        found = k.joined(
            [ptx.across_quad(k, _folded(row, self._largest), self._largest) for row in self._rows(scores)]
        )
        before = self._tops.get()
        top = self._largest(before, found if self._scale is None else found * (self._scale * ptx.LOG2_E))
        shift = k.select(top.equals(-math.inf), 0, top)
        exponents = self._exponents(scores, shift)
        for block in scores:
            block.set(ptx.lanewise(k, lambda x: ptx.exp2(k, x), exponents(block.get())))
        shrink = ptx.lanewise(
            k, lambda x: ptx.exp2(k, x), (before - shift) * (ptx.LOG2_E if self._scale is None else 1)
        )
        self._tops.set(top)
        self._totals.set(
            k.fma(
                self._totals.get(),
                shrink,
                k.joined([_folded(row, operator.add) for row in self._rows(scores)]),
            )
        )
        return self.for_each_element(shrink)

    def finish(self) -> Value:
        """Store the rows' statistics, and return what their sums are scaled by."""
        k, tops = self._k, self._tops.get()
        totals = ptx.lanewise(k, lambda total: ptx.across_quad(k, total, operator.add), self._totals.get())
        normaliser = 1 / (k.select(totals.equals(0), 1, totals) if self._kernel.zero_if_masked else totals)
        if self._kernel.row_stores:
            top = k.select(tops.equals(-math.inf), 0, tops if self._scale is None else tops * math.log(2))
            self._scores.store_rows(top=top, normaliser=normaliser)
        return self.for_each_element(normaliser)
