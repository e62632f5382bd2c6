"""Operands as tensor cores need them: 16-bit matrices whose lines are contiguous and start on 16 bytes.

An operand that already lies so in memory is read where it is, and a product gathers one that lies in runs of
16 bytes. Any other is first worked out into a workspace.
A float32 operand is written there as three bfloat16 parts, which add up to it exactly. For TF32 it is
rounded, with its lines along the sum, and each of its numbers counts as two elements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from graphc.backends.opencl.builder import GroupBuilder
from graphc.backends.opencl.hardware import GROUP
from graphc.backends.opencl.nvidia.runs import (
    CHUNK,
    depends_on,
    load_of_runs,
    runs_along,
    stride_along,
    worked_out,
)
from graphc.backends.opencl.sizes import Sizes
from graphc.backends.opencl.template import Call, Setting, Stage, Template, Workspace
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.dtypes import DType
from graphc.ir.elementwise import CAST
from graphc.ir.node import Node
from graphc.schedule.kernels import ALWAYS, LOAD, Axes, Kernel, at_start, extent
from graphc.symbolic import Size, at_most, ceil_div, nonnegative, product, round_up, variables

HALF_LINE = 32  # elements; lines that do not start on this load at under half the rate
MOST_BATCH_AXES = 3  # a TMA descriptor has five


class Precision(NamedTuple):
    dtype: DType  # what the tensor cores multiply
    parts: int

    @property
    def is_half(self) -> bool:
        return self.parts == 1 and self.dtype in dtypes.HALVES

    @property
    def halves(self) -> int:
        """The elements of a tile that one number takes."""
        return int(self.dtype.itemsize) // 2

    @property
    def products(self) -> list[tuple[int, int]]:
        """The pairs of parts that matter, the smallest first: tensor cores truncate as they add."""
        pairs = [(left, right) for left in range(self.parts) for right in range(self.parts - left)]
        return sorted(pairs, key=lambda pair: -sum(pair))


def precision_of(*operands: Node, allows_tf32: bool = False) -> Precision | None:
    if any(operand.dtype != dtypes.float32 for operand in operands):
        return None
    stored = {operand.inputs[0].dtype if operand.op is CAST else operand.dtype for operand in operands}
    if len(stored) == 1 and stored <= set(dtypes.HALVES):
        return Precision(stored.pop(), 1)
    return Precision(dtypes.float32, 1) if allows_tf32 else Precision(dtypes.bfloat16, 3)


def _split(k: GroupBuilder, x: Value) -> list[Value]:
    """Parts are cut off, not rounded: all have one sign, so a product that overflows does so the right way.

    An infinity goes in the last part, which meets only the other side's first, and leaves its sign in the
    first. So it meets a 0 only if the whole other number is 0.
    """

    def leading(value: Value) -> Value:
        return k.bitcast(k.bitcast(value, dtypes.uint32) & 0xFFFF0000, dtypes.float32)

    is_infinite = k.pure("abs", x).equals(math.inf)
    high = k.select(is_infinite, k.select(x < 0, k.constant(-1, x.dtype), 1), leading(x))
    middle = k.select(is_infinite, 0, leading(x - high))
    return [
        k.convert(k.bitcast(part, dtypes.uint32) >> 16, dtypes.uint16)
        for part in (high, middle, x - high - middle)
    ]


def _to_tf32(k: GroupBuilder, x: Value) -> Value:
    """Tensor cores would cut it off, and that bias adds up from layer to layer."""
    bits = k.bitcast(x, dtypes.uint32)
    rounded = k.bitcast(bits + 0xFFF + (bits >> 13 & 1) & 0xFFFFE000, dtypes.float32)
    return k.select(x.equals(x), rounded, math.nan)


class Matrix(NamedTuple):
    """An operand inside a kernel. Its coordinates are the element, the line, and then the batch axes."""

    address: Value
    extents: list[Value]
    strides: list[Value]  # in bytes, from the lines' on


@dataclass(frozen=True)
class Operand:
    value: Node  # for 16-bit floats, before it is widened
    parts: int
    batch: Axes  # only those that it depends on
    lines: Axes
    elements: Axes
    alignment: int  # in elements: what its lines must start on, to be read where they are
    may_gather: bool = False
    halves: int = 1

    @staticmethod
    def of(
        value: Node,
        precision: Precision,
        batch: Axes,
        lines: Axes,
        elements: Axes,
        alignment: int = CHUNK,
        may_gather: bool = False,
    ) -> Operand:
        own_batch = tuple(axis for axis in batch if depends_on(value, axis))
        stored = value.inputs[0] if precision.is_half else value
        may_gather &= precision.is_half
        return Operand(
            stored, precision.parts, own_batch, lines, elements, alignment, may_gather, precision.halves
        )

    @cached_property
    def gathered(self) -> Node | None:
        """The load, if this is no matrix in memory, but threads can copy it in runs of 16 bytes."""
        if not self.may_gather or replace(self, alignment=CHUNK)._placement is not None:
            return None
        load = load_of_runs(self.value, self.elements)
        return load if load and len(load.inputs) == 1 else None

    @cached_property
    def _placement(self) -> list[Size] | None:
        """The first offset and the strides, if this is a matrix in a buffer. They may still be misaligned."""
        load = self.value
        if load.dtype not in dtypes.HALVES or load.op is not LOAD or load.inputs != (ALWAYS,):
            return None
        own = {*self.lines, *self.batch, *self.elements}
        strides = [
            stride_along(load["offset"], axes) for axes in (self.lines, *((axis,) for axis in self.batch))
        ]
        found = [stride for stride in strides if stride is not None and stride != 0 and nonnegative(stride)]
        if (
            len(found) < len(strides)
            or variables(*found) & own
            or stride_along(load["offset"], self.elements) != 1
        ):
            return None
        found.insert(0, at_start(load["offset"], own))
        misses = [size % self.alignment for size in found]
        return None if any(isinstance(miss, int) and miss != 0 for miss in misses) else found

    @property
    def straddles(self) -> bool:
        """Whether it is read where it lies, though its lines are known to start inside cache lines."""
        misses = [size % HALF_LINE for size in (self._placement or [])[1:2]]
        return any(isinstance(miss, int) and miss != 0 for miss in misses) and not at_most(
            self._length, HALF_LINE
        )

    @property
    def may_be_staged(self) -> bool:
        if self._placement is None:
            return not self.gathered
        return any(size % self.alignment != 0 for size in self._placement)

    def staged_chunks(self, sizes: Sizes) -> Size:
        """How many times 8 numbers of each part must be worked out at these sizes."""
        if not self.may_be_staged:
            return 0
        if self._placement is not None and all(
            sizes.is_zero(size % self.alignment) for size in self._placement
        ):
            return 0
        return extent(self.batch + self.lines) * self._line_length // (CHUNK * self.halves)

    @property
    def _length(self) -> Size:
        return extent(self.elements) * self.halves

    @property
    def _line_length(self) -> Size:
        return round_up(self._length, max(self.alignment, CHUNK * self.halves))

    def workspace(self) -> Workspace:
        """Laid out as [batch, part, line, element]."""
        dtype = dtypes.float16 if self.halves == 1 else dtypes.float32
        return Workspace(dtype, lambda sizes: self.staged_chunks(sizes) * CHUNK * self.parts)

    def coordinates(self, scope: Scope, part: int) -> list[Value]:
        """The batch coordinates. The part is folded into the last."""
        *leading, last = [scope.bound[axis] for axis in self.batch] or [scope.k.index(0)]
        return [*leading, last * self.parts + part] if self.batch or self.parts > 1 else []

    def matrix(self, scope: Scope, workspace: Value) -> Matrix:
        k = scope.k
        assert isinstance(k, GroupBuilder)
        batch = [axis.extent for axis in self.batch] or [1] * (self.parts > 1)
        batch[-1:] = [size * self.parts for size in batch[-1:]]
        dense = [
            self._line_length * extent(self.lines) * product(batch[at + 1 :]) for at in range(len(batch))
        ]

        def in_bytes(sizes: list[Size]) -> list[Value]:
            return [k.convert(scope.size(size), dtypes.uint64) * 2 for size in sizes]

        place = [k.address(workspace), *in_bytes([self._line_length, *dense])]
        if self._placement is not None:
            direct = in_bytes(self._placement)
            is_aligned = (
                sum(scope.size(size % self.alignment) for size in self._placement) + k.index(0)
            ).equals(0)
            direct[0] += k.address(scope.buffers[self.value["slot"]])
            place = [k.select(is_aligned, *choices) for choices in zip(direct, place)]
        return Matrix(
            place[0],
            [scope.size(size) for size in (self._length, extent(self.lines), *batch)],
            place[1:],
        )

    def stage(self, number: int, template: Template) -> None:
        """Work it out into the workspace with this number: 8 numbers of each part for each work-item."""
        k, scope, workspace = template.k, template.scope, template.workspaces[number]
        length, lines = scope.size(self._line_length // self.halves), scope.size(extent(self.lines))
        item = k.group * GROUP + k.item
        row, first = item // (length // CHUNK), item % (length // CHUNK) * CHUNK
        if self.halves > 1 and runs_along(self.value, self.lines) > runs_along(self.value, self.elements):
            rows = scope.size(extent(self.batch + self.lines))  # neighbours then read neighbours
            row, first = item % rows, item // rows * CHUNK
        is_real = (row < scope.size(extent(self.batch + self.lines))) & (
            first < scope.size(extent(self.elements))
        )
        with k.when(is_real):
            chunk = worked_out(
                scope.at_offset(self.batch + self.lines, row), self.value, self.elements, first
            )
            chunk = _to_tf32(k, chunk) if self.halves > 1 else chunk
            for part, bits in enumerate(_split(k, chunk) if self.parts > 1 else [chunk]):
                line = (row // lines * self.parts + part) * lines + row % lines
                k.store(workspace, k.multiple_of(line * length + first, CHUNK), bits)


class Staging:
    """The stages that prepare a kernel's operands. Their workspaces come first among the kernel's."""

    def __init__(self, kernel: Kernel, setting: Setting, operands: list[Operand], *others: Workspace) -> None:
        self.workspaces = [*(operand.workspace() for operand in operands), *others]
        self._copies = [
            (operand, Stage(kernel, setting, partial(operand.stage, at), workspaces=self.workspaces))
            for at, operand in enumerate(operands)
            if operand.may_be_staged
        ]
        self.stages = [stage for _, stage in self._copies]

    def calls(self, sizes: Sizes) -> list[Call]:
        return [stage.over(ceil_div(operand.staged_chunks(sizes), GROUP)) for operand, stage in self._copies]
