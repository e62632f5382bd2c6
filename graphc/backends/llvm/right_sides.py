"""The kinds of right side that a product can have, and how each is multiplied with a tile of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from graphc.backends.llvm import amx, codes, routines
from graphc.backends.llvm.blocking import STRIP
from graphc.backends.llvm.layouts.dots import Dots
from graphc.backends.llvm.layouts.panels import DEPTH, STREAMS, streams_for
from graphc.backends.llvm.layouts.quantized import Codes
from graphc.backends.llvm.left_sides import LeftSide
from graphc.backends.llvm.packing import Block, in_panels, pack
from graphc.backends.llvm.template import Span, contiguity, steps, sweep
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import extent

_LONE_STRIP, _LONE_STEPS = 2048, 8

# Multiplies one tile, given its part of the left side, its sums and its height.
Multiply = Callable[[Value, Value, Value], None]


class Panel(NamedTuple):
    multiply: Multiply
    numbers: Value | None = None  # where they lie, if they are in working precision


# Given a panel's columns, and how far along their strip they start.
Panels = Callable[[Span, Value], Panel]
# What every routine takes first: a, b, c, the depth, and whether to add.
_Call = tuple[Value, Value, Value, Value, Value]


class RightSide:
    """One that is worked out and packed as the product goes. A `panel` has more columns for a lone row."""

    has_lone_routine = True

    def __init__(self, left: LeftSide, batch: Value) -> None:
        self.template, self.kernel, self.k, self.host = left.template, left.kernel, left.k, left.template.host
        self.scope, self.batch, self.rows = left.scope, batch, left.rows
        self.width = self.host.panel_width(self.kernel.left.dtype)
        self.a_row, self.tile_rows = left.stride_in_words, self.host.tile_rows
        self.strides, self._for_left = left.layout(self.width)
        self.may_be_lone = self.has_lone_routine and isinstance(self.strides, routines.Strides)
        rows = self.scope.size(extent(self.kernel.rows))
        self.is_lone = rows.equals(1) if self.may_be_lone else self.k.constant(False, dtypes.bool_)

    @property
    def panel_columns(self) -> Value:
        return self.k.select(self.is_lone, STREAMS * self.width, self.k.index(self.width))

    @property
    def strip_columns(self) -> Value:
        return self.k.index(STRIP)

    @property
    def tile_count(self) -> Value:
        return (self.rows.count + self.tile_rows - 1) // self.tile_rows

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def tiles(self, start: Value) -> AbstractContextManager[tuple[Value, Value]]:
        return routines.tiles(self.k, self.host, self.rows.count, start)

    def panels(self, inner: Span, strip: Span, slab: Span) -> Panels:
        """Get a strip ready, for one block of the slab's steps."""
        k, value = self.k, self.kernel.right
        assert value
        right = in_panels(self.template, value.dtype, DEPTH, STRIP)
        self._pack(value, inner, strip, right)

        def panel(columns: Span, along: Value) -> Panel:
            b = k.advance(right.data, along // self.width * right.panel_stride)
            return self._by(value.dtype, b, k.index(right.panel_stride), inner, columns, None)

        return panel

    def _by(
        self, kind: routines.Kind, b: Value, stride: Value, inner: Span, columns: Span, ahead: Value | None
    ) -> Panel:
        """What is `ahead` of `b` is fetched a little in every round, spread evenly over the tiles."""
        k, words = self.k, self._words(inner)
        step = k.index(0) if ahead is None else k.index(routines.UNROLL * self.width) // self.tile_count + 1
        fetched = k.variable(k.index(0) if ahead is None else ahead)

        def multiply(a: Value, c: Value, height: Value) -> None:
            shared = a, b, c, words, inner.start
            if isinstance(kind, Dots) and kind.words_at_once > 1:
                k.call(
                    amx.multiply_tile(kind.instruction, self.a_row, self.width),
                    *shared,
                    height,
                    fetched.get(),
                    step,
                )
            else:
                if self.may_be_lone:
                    with k.when(self.is_lone):
                        self._multiply_row(kind, shared, inner, columns, stride)
                with k.when(~self.is_lone):
                    tile = routines.multiply_tile(self.host, kind, self.strides)
                    k.call(tile, *shared, *self._for_left, height, fetched.get(), step)
            fetched.set(fetched.get() + step * (words // routines.UNROLL))

        return Panel(multiply, b if kind == self.kernel.left.dtype else None)

    def _pack(self, value: Node, inner: Span, strip: Span, right: Block) -> None:
        pack(self.template, self.scope, value, inner, strip, right)

    def _multiply_row(
        self, kind: routines.Kind, call: _Call, inner: Span, columns: Span, stride: Value
    ) -> None:
        self.k.call(routines.multiply_row(self.host, kind), *call, self._panels_in(columns), stride)

    def _words(self, inner: Span) -> Value:
        return inner.count

    def _panels_in(self, columns: Span) -> Value:
        return (columns.count + self.width - 1) // self.width


class RowMajor(RightSide):
    """One that runs along its columns. A lone row multiplies it where it lies, a few long rows at a time."""

    @property
    def strip_columns(self) -> Value:
        return self.k.select(self.is_lone, _LONE_STRIP, self.k.index(STRIP))

    @property
    def panel_columns(self) -> Value:
        return self.k.select(self.is_lone, _LONE_STRIP, self.k.index(self.width))

    def _pack(self, value: Node, inner: Span, strip: Span, right: Block) -> None:
        with self.k.when(~self.is_lone):
            super()._pack(value, inner, strip, right)

    def _multiply_row(
        self, kind: routines.Kind, call: _Call, inner: Span, columns: Span, stride: Value
    ) -> None:
        k, value, (a, _, c, _, add) = self.k, self.kernel.right, call
        assert value
        partial, zero = (
            self.template.scratch(value.dtype, _LONE_STRIP + self.width),
            k.constant(0, value.dtype),
        )
        with k.loop(0, k.maximum(inner.count, 1), _LONE_STEPS) as first:
            few = Span(inner.axes, inner.start + first, k.minimum(_LONE_STEPS, inner.count - first))

            def absorb(lanes: Scope, at: Value) -> None:
                total = k.variable(k.select(first > 0, k.load(partial, at, self.width), zero))
                with steps(lanes, few) as (step, later):
                    total.set(
                        routines.multiply_add(k, k.load(a, first + later), step.spread(value), total.get())
                    )
                k.store(partial, at, total.get(), lanes.mask)

            sweep(self.scope, columns, self.width, absorb)
        with k.loop(0, columns.count, self.width) as at:
            routines.add_to(k, k.advance(c, at), {0: k.variable(k.load(partial, at, self.width))}, add)


class Weight(RightSide):
    """One that was packed beforehand, and streams in from memory."""

    steps_in_a_word = 1

    @property
    def strip_columns(self) -> Value:
        return self.panel_columns

    @property
    def _weight(self) -> Value:
        assert self.kernel.packed is not None
        buffer = self.scope.buffers[self.kernel.packed]
        words = self.k.as_pointer(buffer, dtypes.uint32)
        return words if isinstance(self.kernel.layout, Dots) else buffer

    def _place(self, column: Value) -> tuple[Value, Value]:
        """Where a panel starts, and how far the next is, within a lone row's panels."""
        layout, steps, number = self.kernel.layout, extent(self.kernel.inner), column // self.width
        streams, length = streams_for(int(extent(self.kernel.columns)), self.width)
        size = int(layout.rows(steps) if isinstance(layout, Codes | Dots) else steps) * self.width
        place = (self.batch * streams + number % streams) * length + number // streams
        return place * size, self.k.index(size * length if streams > 1 else size)

    def panels(self, inner: Span, strip: Span, slab: Span) -> Panels:
        return lambda columns, _: self._panel(inner, columns, slab)

    def _panel(self, inner: Span, columns: Span, slab: Span) -> Panel:
        k, kernel, (start, stride) = self.k, self.kernel, self._place(columns.start)
        assert kernel.packed is not None
        here = start + inner.start // self.steps_in_a_word * self.width
        # A block fetches the next of its own length, which for a short one is in the next panel.
        whole = DEPTH * self.steps_in_a_word
        later = k.select(inner.count < whole, inner.start, slab.start) // self.steps_in_a_word * self.width
        in_next_panel = self._place(columns.start + self.width)[0] + later - here
        ahead = k.select(inner.start + 2 * whole > slab.start + slab.count, in_next_panel, DEPTH * self.width)
        kind = kernel.layout if isinstance(kernel.layout, Dots) else kernel.slots[kernel.packed]
        return self._by(kind, k.advance(self._weight, here), stride, inner, columns, ahead)


class NarrowWeight(Weight):
    """For dot products, which take several steps from each word."""

    def __init__(self, dots: Dots, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dots, self.steps_in_a_word = dots, dots.steps_in_a_word

    def _words(self, inner: Span) -> Value:
        at_once = self._dots.words_at_once
        return (inner.count + (self.steps_in_a_word * at_once - 1)) // self.steps_in_a_word & -at_once


class MatrixWeight(NarrowWeight):
    """For the matrix unit, whose tiles are always whole."""

    has_lone_routine = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tile_rows = 2 * amx.SIDE

    @contextmanager
    def in_use(self) -> Iterator[None]:
        amx.configure(self.k, self.template.scratch(dtypes.uint32, 16))
        yield
        amx.release(self.k)

    @contextmanager
    def tiles(self, start: Value) -> Iterator[tuple[Value, Value]]:
        with self.k.loop(start, self.rows.count, self.tile_rows) as row:
            yield row, self.k.minimum(self.tile_rows, self.rows.count - row)


class QuantisedWeight(Weight):
    def __init__(self, layout: Codes, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._codes = layout

    def _panel(self, inner: Span, columns: Span, slab: Span) -> Panel:
        k, host, width, layout = self.k, self.host, self.width, self._codes
        start, stride = self._place(columns.start)
        panel, widened = k.advance(self._weight, start), self.template.scratch(dtypes.float32, DEPTH * width)
        with k.when(~self.is_lone):
            k.call(codes.widen(host, layout), panel, inner.start, inner.count, widened)

        def multiply(a: Value, c: Value, height: Value) -> None:
            with k.when(self.is_lone):
                row = codes.multiply_row(host, layout)
                k.call(row, panel, inner.start, inner.count, a, c, self._panels_in(columns), stride)
            with k.when(~self.is_lone), k.loop(0, inner.count, layout.run) as start:
                step, count = inner.start + start, k.minimum(layout.run, inner.count - start)
                operands = k.advance(a, start), k.advance(widened, start * width), c
                scales = k.advance(panel, codes.header_of(layout, step, width))
                k.call(
                    routines.multiply_scaled_tile(host, self.strides),
                    *operands,
                    count,
                    step,
                    *self._for_left,
                    height,
                    scales,
                )

        return Panel(multiply)


def right_side(left: LeftSide, batch: Value) -> RightSide:
    arguments, kernel, layout = (left, batch), left.kernel, left.kernel.layout
    if isinstance(layout, Dots):
        return (MatrixWeight if layout.words_at_once > 1 else NarrowWeight)(layout, *arguments)
    if isinstance(layout, Codes):
        return QuantisedWeight(layout, *arguments)
    if kernel.right is None:
        return Weight(*arguments)
    return (RowMajor if contiguity([kernel.right], kernel.columns[-1]) > 0 else RightSide)(*arguments)
