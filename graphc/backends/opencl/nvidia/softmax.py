"""The running softmax of one band of queries, on scores as tensor cores leave them: two rows to a thread."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.engine import Engine, Sums
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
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


class Softmax:
    def __init__(
        self, engine: Engine, kernel: Attention, scope: Scope, first_query: Value, exact: bool
    ) -> None:
        k = self._k = engine.k
        self._engine, self._kernel, self._scope = engine, kernel, scope
        # A plain scale rides in the exponential's multiply-add; the tops are then kept scaled too.
        self._scale = None if exact else _plain_scale(kernel)
        self._tops, self._totals = (
            k.variable(k.constant(start, dtypes.float32, 2)) for start in (-math.inf, 0)
        )
        query_count, self._key_count = (scope.size(extent(axes)) for axes in (kernel.query, kernel.key))
        rows = [first_query + engine.warp % 4 * 16 + engine.lane // 4 + down for down in (0, 8)]
        self._queries = [k.minimum(row, query_count - 1) for row in rows]

        def keys_seen(query: Value) -> Value:
            return query + self._key_count - query_count + 1 if kernel.causal else self._key_count

        self._seen = [keys_seen(query) for query in self._queries]
        self._seen_by_all = keys_seen(k.minimum(first_query, query_count - 1))

    def _largest(self, a: Value, b: Value) -> Value:
        """A NaN is passed over here, and spreads through its weight."""
        return self._k.library("fmax", a, b)

    def _modify(self, scores: Sums, first_key: Value) -> None:
        k, kernel = self._k, self._kernel
        for number, block in enumerate(scores):
            raw, modified = block.get(), {}
            for across in (0, 1):
                key = k.minimum(
                    first_key + self._engine.lane % 4 * 2 + (number * 8 + across), self._key_count - 1
                )
                column = self._scope.at({kernel.key[0]: key})
                column.hoist([kernel.score])
                for down, query in enumerate(self._queries):
                    at = 2 * down + across
                    modified[at] = (
                        column.at({kernel.query[0]: query}).with_result(k.lane(raw, at)).value(kernel.score)
                    )
            block.set(k.joined([modified[at] for at in range(4)]))

    def _hide_unseen(self, scores: Sums, first_key: Value) -> None:
        k = self._k
        with k.when(first_key + 8 * len(scores) > self._seen_by_all):
            room = k.joined(
                [seen - first_key - self._engine.lane % 4 * 2 for seen in self._seen for _ in (0, 1)]
            )
            for number, block in enumerate(scores):
                keys = k.joined([k.index(number * 8 + at % 2) for at in range(4)])
                block.set(k.select(keys < room, block.get(), -math.inf))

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

    def absorb(self, scores: Sums, first_key: Value) -> Value:
        """Turn scores into weights in place. Returns what each row's earlier weights shrink by."""
        k = self._k
        if self._scale is None:
            self._modify(scores, first_key)
        self._hide_unseen(scores, first_key)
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

    def normaliser(self) -> Value:
        k = self._k
        totals = ptx.lanewise(k, lambda total: ptx.across_quad(k, total, operator.add), self._totals.get())
        return self.for_each_element(
            k.select(totals.equals(0), 0, 1 / totals) if self._kernel.zero_if_masked else 1 / totals
        )
