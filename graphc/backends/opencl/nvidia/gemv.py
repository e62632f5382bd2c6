"""Products of a few rows, which wait for their weights alone: those go from memory straight into registers.

A work-group takes 16 columns of 16 rows, and its warps share the sum. The weights are the tensor cores' first
operand. Any order of a sum's terms will do if both sides agree, so each thread loads runs of 16 bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.codes import Codes, codes_in
from graphc.backends.opencl.nvidia.runs import CHUNK, load_of_runs, load_words, words_of
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Setting, Stage, Template
from graphc.codegen.loop_ir import Value, Variable
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import Product, extent, loads_in
from graphc.symbolic import ceil_div, nominal

SIDE = 16  # a work-group's rows, and its columns
_QUAD = 4  # threads that share a row or column
_LOADS = 4  # of each of a thread's two columns, in flight
_STRIDE = SIDE + 4  # of a row of sums in local memory, so that a warp's stores meet no bank twice


class _Weights:
    """How a thread fetches one run of a column's weights, and makes pairs of 16-bit floats of it."""

    def __init__(self, kernel: Product, value: Node, codes: Codes | None) -> None:
        self._kernel, self._value, self._codes = kernel, value, codes
        self.run = codes.run if codes else CHUNK

    def fetch(self, column: Scope, first: Value) -> list[Value]:
        k, inner, codes = column.k, self._kernel.inner, self._codes
        if codes is None:
            return [words_of(column, self._value, inner, first, is_streamed=True)]
        length = column.size(extent(inner))
        place = column.at_offset(inner, k.minimum(first, length - self.run))
        words = load_words(place, codes.load, first < length, is_streamed=True)
        return [words, *map(place.value, self._group_loads)]

    @property
    def _group_loads(self) -> list[Node]:
        return loads_in([self._codes.zero, self._codes.scale]) if self._codes else []

    def pairs(self, column: Scope, first: Value, fetched: Sequence[Value]) -> list[Value]:
        k, inner, codes = column.k, self._kernel.inner, self._codes
        assert isinstance(k, GroupBuilder)
        if codes is None:
            return ptx.lanes_of(k, fetched[0])
        length = column.size(extent(inner))
        place = column.at_offset(inner, k.minimum(first, length - self.run))
        place.known.update(zip(self._group_loads, fetched[1:]))
        return codes.decoded(
            k, fetched[0], place.value(codes.zero), k.select(first < length, place.value(codes.scale), 0)
        )


class Gemv:
    def __init__(self, kernel: Product, setting: Setting, weights: _Weights) -> None:
        self._kernel, self._weights, self._step = kernel, weights, _QUAD * weights.run
        steps = ceil_div(nominal(extent(kernel.inner)), self._step)
        self._across, self._down = (ceil_div(extent(axes), SIDE) for axes in (kernel.columns, kernel.rows))
        is_short_of_warps = 2 * nominal(self._across) <= 3 * setting.hardware.units
        loads = _LOADS if weights.run == CHUNK else _LOADS // 2
        self._warps = 16 if is_short_of_warps and steps > 8 * loads else 8
        self._loads = (
            max(min(ceil_div(steps, self._warps), loads), 1)
            if isinstance(extent(kernel.inner), int)
            else loads
        )
        self.stages = [Stage(kernel, setting, self._write, self._warps * ptx.WARP, starts_early=True)]

    def calls(self, sizes: Sizes) -> list[Call]:
        assert self._kernel.right is not None
        is_settled = all(load["slot"] in sizes.settled for load in loads_in([self._kernel.right]))
        return [self.stages[0].over(extent(self._kernel.batch) * self._across * self._down, int(is_settled))]

    def _write(self, template: Template) -> None:
        k, kernel = template.k, self._kernel
        with k.when(template.argument().equals(0)):
            template.await_inputs()
        across, down, rows, columns = map(
            template.scope.size, (self._across, self._down, extent(kernel.rows), extent(kernel.columns))
        )
        scope = template.scope.at_offset(kernel.batch, k.group // down // across)
        first_row, first_column = k.group % down * SIDE, k.group // down % across * SIDE
        lane, warp = k.item % ptx.WARP, k.item // ptx.WARP
        own_rows, own_columns = (
            [scope.at_offset(axes, k.minimum(first + lane // _QUAD + half, count - 1)) for half in (0, 8)]
            for axes, first, count in (
                (kernel.rows, first_row, rows),
                (kernel.columns, first_column, columns),
            )
        )
        start = warp * (self._loads * self._step) + lane % _QUAD * self._weights.run
        # Weights are on their way while the kernel before this one still runs.
        fetched = [
            [[*map(k.variable, values)] for values in pair] for pair in self._fetch(own_columns, start)
        ]
        template.await_inputs()

        row, column = first_row + k.item // SIDE, first_column + k.item % SIDE
        result = scope.at_offset(kernel.rows, k.minimum(row, rows - 1))
        result = result.at_offset(kernel.columns, k.minimum(column, columns - 1))
        result.hoist(loads_in([store.value for store in kernel.stores]))
        sums = self._sum(k, scope, own_rows, own_columns, first_row + 8 < rows, start, fetched)

        exchange = k.local(dtypes.float32, self._warps * SIDE * _STRIDE)
        for half, block in enumerate(sums):
            for at, value in enumerate(ptx.lanes_of(k, block.get())):
                own_row = warp * SIDE + half * 8 + lane % _QUAD * 2 + at % 2
                k.store(exchange, own_row * _STRIDE + lane // _QUAD + at // 2 * 8, value)
        k.barrier()
        with k.when((k.item < SIDE * SIDE) & (row < rows) & (column < columns)):
            seat = k.item // SIDE * _STRIDE + k.item % SIDE
            first, *others = (k.load(exchange, seat + at * SIDE * _STRIDE) for at in range(self._warps))
            result.with_result(sum(others, first)).store(kernel.stores)

    def _fetch(self, columns: Sequence[Scope], first: Value) -> Iterator[list[list[Value]]]:
        for number in range(self._loads):
            yield [self._weights.fetch(column, first + number * self._step) for column in columns]

    def _sum(
        self,
        k: GroupBuilder,
        scope: Scope,
        rows: Sequence[Scope],
        columns: Sequence[Scope],
        has_second_half: Value,
        start: Value,
        fetched: list[list[list[Variable]]],
    ) -> list[Variable]:
        """The warp's part of the sums, for the first 8 rows and the second."""
        kernel, length = self._kernel, scope.size(extent(self._kernel.inner))
        (left,), stride = kernel.left.inputs, self._warps * self._loads * self._step
        multiply = partial(ptx.multiply_fragments, k, left.dtype)
        sums = [k.variable(k.constant(0, dtypes.float32, 4)) for _ in rows]
        has_more_rounds = length.constant is None or length.constant > stride

        def row_pairs(row: Scope, first: Value, wanted: Value | None) -> list[Value]:
            runs = (
                words_of(row, left, kernel.inner, first + at, wanted)
                for at in range(0, self._weights.run, CHUNK)
            )
            return [word for words in runs for word in ptx.lanes_of(k, words)]

        with k.unrolled(0, length, stride, times=1) as base:
            firsts = [base + start + number * self._step for number in range(self._loads)]
            inputs = [row_pairs(rows[0], first, None) for first in firsts]
            if self._weights.run == CHUNK:
                seconds = [row_pairs(rows[1], first, has_second_half) for first in firsts]
            following = self._fetch(columns, base + start + stride)
            for number, (first, variables) in enumerate(zip(firsts, fetched)):
                low, high = (
                    self._weights.pairs(column, first, [variable.get() for variable in own])
                    for column, own in zip(columns, variables)
                )
                fragments = [
                    k.joined([low[at], high[at], low[at + 1], high[at + 1]]) for at in range(0, len(low), 2)
                ]
                for at, fragment in enumerate(fragments):
                    multiply(sums[0], fragment, k.joined(inputs[number][2 * at :][:2]))
                with k.when(has_second_half):
                    second = (
                        seconds[number] if self._weights.run == CHUNK else row_pairs(rows[1], first, None)
                    )
                    for at, fragment in enumerate(fragments):
                        multiply(sums[1], fragment, k.joined(second[2 * at :][:2]))
                for own, values in zip(variables, next(following)) if has_more_rounds else ():
                    for variable, value in zip(own, values):
                        variable.set(value)
        return sums


def gemv_for(kernel: Product, setting: Setting) -> Gemv | None:
    """None unless each column's weights lie along the sum. Both sides are 16-bit floats."""
    assert kernel.right is not None
    (value,) = kernel.right.inputs
    codes = codes_in(value, kernel.inner)
    if codes is None and load_of_runs(value, kernel.inner) is None:
        return None
    return Gemv(kernel, setting, _Weights(kernel, value, codes))
