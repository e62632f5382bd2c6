"""Products of a few rows, which wait for their weights alone: those go from memory straight into registers.

A task is 16 columns of 16 rows, and a work-group's warps share its sum. The weights are the tensor cores'
first operand. Any order of a sum's terms will do if both sides agree, so each thread loads runs of 16 bytes.
As soon as it has used one, it loads the next in its place, from its next task if need be.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.nvidia import ptx
from graphc.backends.opencl.nvidia.codes import Codes, Planes, codes_in
from graphc.backends.opencl.nvidia.engine import new_sums
from graphc.backends.opencl.nvidia.runs import CHUNK, Stream, load_of_runs, load_words, words_of
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Setting, Stage, Template
from graphc.codegen.loop_ir import Value, Variable
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import Axes, Product, extent, loads_in
from graphc.symbolic import ceil_div, nominal

SIDE = 16  # a task's rows, and its columns
_QUAD = 4  # threads that share a row or column
_LOADS = 4  # of each of a thread's two columns, in flight; twice as many of a large weight, half of codes
_WARPS = 8  # in a work-group, unless there are few tasks
_RESIDENTS, _FEW_RESIDENTS = 3, 2  # work-groups that fit a compute unit; fewer take more registers each
_MANY_WEIGHTS = 1 << 22
_STRIDE = SIDE + 4  # of a row of sums in local memory, so that a warp's stores meet no bank twice


def _is_large(kernel: Product) -> bool:
    return nominal(extent(kernel.batch + kernel.inner + kernel.columns)) >= _MANY_WEIGHTS


class _Weights:
    """How a thread fetches one run of a column's weights, and makes pairs of 16-bit floats of it."""

    def __init__(self, inner: Axes, value: Node, codes: Codes | Planes | None) -> None:
        self._inner, self._value, self.codes = inner, value, codes
        self.run = codes.run if codes else CHUNK

    def _place(self, column: Scope, first: Value, later: int = 0) -> tuple[Scope, Value]:
        length = column.size(extent(self._inner))
        return column.at_offset(
            self._inner, column.k.minimum(first, length - self.run) + later
        ), first < length

    def fetch(self, column: Scope, first: Value, wanted: Value, stream: Stream) -> list[Value]:
        if self.codes is None:
            return [words_of(column, self._value, self._inner, first, wanted, stream)]
        place, is_inside = self._place(column, first)
        words = load_words(place, self.codes.load, is_inside & wanted, stream)
        return [
            words,
            *(self._place(column, first, at)[0].value(load) for load, at in self.codes.small_loads),
        ]

    def pairs(self, k: GroupBuilder, column: Scope, first: Value, fetched: Sequence[Value]) -> list[Value]:
        if self.codes is None:
            return ptx.lanes_of(k, fetched[0])
        place, is_inside = self._place(column, first)
        return self.codes.decoded(place, fetched[0], fetched[1:], is_inside)


class _Task(NamedTuple):
    scope: Scope
    first_row: Value
    first_column: Value


class _Gemv:
    def __init__(self, kernel: Product, weights: _Weights, loads: int, template: Template) -> None:
        self.k = k = template.k
        self.kernel, self.weights, self.loads, self.scope = kernel, weights, loads, template.scope
        self.warps, self.step = k.group_size // ptx.WARP, _QUAD * weights.run
        self.lane, self.warp = k.item % ptx.WARP, k.item // ptx.WARP
        self.start = self.warp * (loads * self.step) + self.lane % _QUAD * weights.run
        self.rows, self.columns = (self.scope.size(extent(axes)) for axes in (kernel.rows, kernel.columns))
        self.down, self.across = k.ceil_div(self.rows, SIDE), k.ceil_div(self.columns, SIDE)
        self.count = self.scope.size(extent(kernel.batch)) * self.down * self.across
        self.stream = Stream(k, is_large=_is_large(kernel))
        # Two, so that one barrier for each task is enough.
        self.exchange = k.local(dtypes.float32, 2 * self.warps * SIDE * _STRIDE)
        with k.when(template.argument().equals(0)):
            template.await_inputs()
        # Weights that are settled are on their way while the kernel before this one still runs.
        self.fetched = [
            [[*map(k.variable, run)] for run in pair] for pair in self._fetch(k.group, k.index(0))
        ]
        template.await_inputs()
        side = k.variable(k.index(0))
        with k.unrolled(k.group, self.count, template.groups, times=1) as number:
            self._do(number, number + template.groups, side.get())
            side.set(side.get() ^ 1)

    def _task(self, number: Value) -> _Task:
        scope = self.scope.at_offset(self.kernel.batch, number // self.down // self.across)
        return _Task(scope, number % self.down * SIDE, number // self.down % self.across * SIDE)

    def _own(self, scope: Scope, axes: Axes, first: Value) -> list[Scope]:
        """The thread's two rows or columns."""
        last = scope.size(extent(axes)) - 1
        return [scope.at_offset(axes, self.k.minimum(first + self.lane // _QUAD + at, last)) for at in (0, 8)]

    def _fetch(self, number: Value, base: Value) -> Iterator[list[list[Value]]]:
        task = self._task(self.k.minimum(number, self.count - 1))
        columns = self._own(task.scope, self.kernel.columns, task.first_column)
        for load in range(self.loads):
            first = base + self.start + load * self.step
            yield [self.weights.fetch(column, first, number < self.count, self.stream) for column in columns]

    def _do(self, number: Value, following: Value, side: Value) -> None:
        k, kernel, task = self.k, self.kernel, self._task(number)
        row, column = task.first_row + k.item // SIDE, task.first_column + k.item % SIDE
        result = task.scope.at_offset(kernel.rows, k.minimum(row, self.rows - 1))
        result = result.at_offset(kernel.columns, k.minimum(column, self.columns - 1))
        result.hoist(loads_in([store.value for store in kernel.stores]))
        sums, length = new_sums(k, SIDE), self.scope.size(extent(kernel.inner))
        stride = self.warps * self.loads * self.step
        with k.unrolled(0, length, stride, times=1) as base:
            is_last = base + stride >= length
            self._add(
                task,
                base,
                sums,
                self._fetch(k.select(is_last, following, number), k.select(is_last, 0, base + stride)),
            )

        exchange = k.advance(self.exchange, side * (self.warps * SIDE * _STRIDE))
        for half, block in enumerate(sums):
            for at, value in enumerate(ptx.lanes_of(k, block.get())):
                own_row = self.warp * SIDE + half * 8 + self.lane % _QUAD * 2 + at % 2
                k.store(exchange, own_row * _STRIDE + self.lane // _QUAD + at // 2 * 8, value)
        k.barrier()
        with k.when((k.item < SIDE * SIDE) & (row < self.rows) & (column < self.columns)):
            place = k.item // SIDE * _STRIDE + k.item % SIDE
            first, *others = (k.load(exchange, place + at * SIDE * _STRIDE) for at in range(self.warps))
            result.with_result(sum(others, first)).store(kernel.stores)

    def _row_pairs(self, row: Scope, first: Value, wanted: Value | None) -> list[Value]:
        k, (left,), codes = self.k, self.kernel.left.inputs, self.weights.codes
        runs = (
            words_of(row, left, self.kernel.inner, first + at, wanted)
            for at in range(0, self.weights.run, CHUNK)
        )
        return [x for words in runs for x in (codes.in_order(k, words) if codes else ptx.lanes_of(k, words))]

    def _add(
        self, task: _Task, base: Value, sums: list[Variable], following: Iterator[list[list[Value]]]
    ) -> None:
        """One round of the warp's terms, to the sums of the first 8 rows and of the second."""
        k, dtype, is_plain = self.k, self.kernel.left.inputs[0].dtype, self.weights.codes is None
        rows = self._own(task.scope, self.kernel.rows, task.first_row)
        columns = self._own(task.scope, self.kernel.columns, task.first_column)
        firsts, has_second = (
            [base + self.start + load * self.step for load in range(self.loads)],
            task.first_row + 8 < self.rows,
        )
        inputs = [self._row_pairs(rows[0], first, None) for first in firsts]
        seconds = [self._row_pairs(rows[1], first, has_second) for first in firsts if is_plain]
        for load, (first, variables) in enumerate(zip(firsts, self.fetched)):
            low, high = (
                self.weights.pairs(k, column, first, [variable.get() for variable in own])
                for column, own in zip(columns, variables)
            )
            fragments = [
                k.joined([low[at], high[at], low[at + 1], high[at + 1]]) for at in range(0, len(low), 2)
            ]
            for at, fragment in enumerate(fragments):
                ptx.multiply_fragments(k, dtype, sums[0], fragment, k.joined(inputs[load][2 * at :][:2]))
            with k.when(k.constant(True, dtypes.bool_) if is_plain else has_second):
                second = seconds[load] if is_plain else self._row_pairs(rows[1], first, None)
                for at, fragment in enumerate(fragments):
                    ptx.multiply_fragments(k, dtype, sums[1], fragment, k.joined(second[2 * at :][:2]))
            for own, values in zip(variables, next(following)):
                for variable, value in zip(own, values):
                    variable.set(value)


class Gemv:
    def __init__(self, kernel: Product, setting: Setting, weights: _Weights) -> None:
        self._kernel, length = kernel, extent(kernel.inner)
        across, down = (ceil_div(extent(axes), SIDE) for axes in (kernel.columns, kernel.rows))
        steps, loads = (
            ceil_div(nominal(length), _QUAD * weights.run),
            _LOADS // 2 if weights.codes else _LOADS << _is_large(kernel),
        )
        has_few_tasks = nominal(across) <= setting.hardware.units
        warps = 2 * _WARPS if has_few_tasks and steps > _WARPS * loads else _WARPS
        loads = max(min(ceil_div(steps, warps), loads), 1) if isinstance(length, int) else loads
        self._tasks, self._most = (
            extent(kernel.batch) * across * down,
            setting.hardware.units * (_FEW_RESIDENTS if weights.codes or _is_large(kernel) else _RESIDENTS),
        )
        write = partial(_Gemv, kernel, weights, loads)
        self.stages = [
            Stage(kernel, setting, write, warps * ptx.WARP, starts_early=True, needs_cache=_is_large(kernel))
        ]

    def calls(self, sizes: Sizes) -> list[Call]:
        assert self._kernel.right is not None
        is_settled = all(load["slot"] in sizes.settled for load in loads_in([self._kernel.right]))
        groups = self._most if sizes.exceeds(self._tasks, self._most) else self._tasks
        return [self.stages[0].over(groups, int(is_settled))]


def gemv_for(kernel: Product, setting: Setting) -> Gemv | None:
    """None unless each column's weights lie along the sum. Both sides are 16-bit floats."""
    assert kernel.right is not None
    (value,) = kernel.right.inputs
    codes = codes_in(value, kernel.inner)
    if codes is None and load_of_runs(value, kernel.inner) is None:
        return None
    return Gemv(kernel, setting, _Weights(kernel.inner, value, codes))
