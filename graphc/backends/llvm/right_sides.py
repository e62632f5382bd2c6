"""How a product reads its right side, and which microkernel multiplies a tile of rows by it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from graphc.backends.llvm import amx, microkernels, quantized_microkernels
from graphc.backends.llvm.blocking import STRIP
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.backends.llvm.layouts.panels import BLOCK_K, STREAMS, streams_for
from graphc.backends.llvm.layouts.quantized import QuantizedLayout
from graphc.backends.llvm.left_sides import LeftSide
from graphc.backends.llvm.packing import PackBuffer, in_panels, pack
from graphc.backends.llvm.template import Span, contiguity, scalar_loop, vector_loop
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope
from graphc.ir import dtypes
from graphc.ir.node import Node
from graphc.schedule.kernels import extent
from graphc.symbolic import at_most, ceil_div

_GEMV_STRIP, _GEMV_K = 2048, 8
_MANY_PANELS = 64  # a microkernel for the last is not worth compiling
MOST_WISHED_PLACES = 4  # of an epilogue

# Multiplies one tile, given its part of the left side, its sums and its height.
Multiply = Callable[[Value, Value, Value], None]


class Panel(NamedTuple):
    multiply: Multiply
    numbers: Value | None = None  # their address, if they are in working precision


# Given a panel's columns, and how far along their strip they start.
Panels = Callable[[Span, Value], Panel]
# What every microkernel takes first: a, b, c, K, and whether to add.
_Call = tuple[Value, Value, Value, Value, Value]


class RightSide:
    """The general case: computed and packed strip by strip. A GEMV takes several panels as one."""

    has_gemv = True

    def __init__(self, left: LeftSide, batch: Value) -> None:
        self.template, self.kernel, self.k, self.host = left.template, left.kernel, left.k, left.template.host
        self.scope, self.rows = left.scope, left.rows
        self.matrix = batch if self.kernel.matrix is None else self.scope.value(self.kernel.matrix)
        self.width = self.host.panel_width(self.kernel.left.dtype)
        self.a_row, self.tile_rows = left.stride_in_words, self.host.tile_rows
        self.strides, self._left_arguments = left.layout(self.width)
        self.may_be_gemv = self.has_gemv and isinstance(self.strides, microkernels.Strides)
        wishes = self.tile_rows * (MOST_WISHED_PLACES + BLOCK_K // self.width)
        self.wishes = self.template.scratch(dtypes.int64, 1 + wishes)  # see `microkernels.Wishes`
        self.k.store(self.wishes, 0, self.k.index(0))
        rows = self.scope.size(extent(self.kernel.rows))
        self.is_gemv = rows.equals(1) if self.may_be_gemv else self.k.constant(False, dtypes.bool_)

    @property
    def panel_columns(self) -> Value:
        return self.k.select(self.is_gemv, STREAMS * self.width, self.k.index(self.width))

    @property
    def strip_columns(self) -> Value:
        return self.k.maximum(self.panel_columns, STRIP)

    @property
    def tile_count(self) -> Value:
        return (self.rows.count + self.tile_rows - 1) // self.tile_rows

    @contextmanager
    def in_use(self) -> Iterator[None]:
        yield

    def tiles(self, start: Value) -> AbstractContextManager[tuple[Value, Value]]:
        return microkernels.tiles(self.k, self.host, self.rows.count, start)

    def panels(self, k_block: Span, strip: Span, slab: Span) -> Panels:
        """Prepare one K block of a strip."""
        k, value = self.k, self.kernel.right
        assert value
        right = in_panels(self.template, value.dtype, BLOCK_K, max(STRIP, STREAMS * self.width))
        self._pack(value, k_block, strip, right)

        def panel(columns: Span, along: Value) -> Panel:
            b = k.advance(right.data, along // self.width * right.panel_stride)
            return self._panel_at(value.dtype, b, k.index(right.panel_stride), k_block, columns, None)

        return panel

    def _panel_at(
        self,
        right_format: microkernels.RightFormat,
        b: Value,
        stride: Value,
        k_block: Span,
        columns: Span,
        ahead: Value | None,
    ) -> Panel:
        """The panel at `b`. The block at offset `ahead` is prefetched, evenly over all its tiles' loops."""
        k, words = self.k, self._words(k_block)
        prefetch_stride = (
            k.index(0) if ahead is None else k.index(microkernels.UNROLL * self.width) // self.tile_count + 1
        )
        prefetch_at = k.variable(k.index(0) if ahead is None else ahead)

        def multiply(a: Value, c: Value, height: Value) -> None:
            shared = a, b, c, words, k_block.start
            if isinstance(right_format, DotProduct) and right_format.words_at_once > 1:
                k.call(
                    amx.multiply_tile(right_format.instruction, self.a_row, self.width),
                    *shared,
                    height,
                    prefetch_at.get(),
                    prefetch_stride,
                )
            else:
                if self.may_be_gemv:
                    with k.when(self.is_gemv):
                        self._gemv(right_format, shared, k_block, columns, stride)
                for vectors, suits in self._widths(columns).items():
                    with k.when(~self.is_gemv & suits):
                        tile = microkernels.multiply_tile(self.host, right_format, self.strides, vectors)
                        prefetches = prefetch_at.get(), prefetch_stride, self.wishes
                        k.call(tile, *shared, *self._left_arguments, height, *prefetches)
            prefetch_at.set(prefetch_at.get() + prefetch_stride * (words // microkernels.UNROLL))

        return Panel(multiply, b if right_format == self.kernel.left.dtype else None)

    def _widths(self, columns: Span) -> dict[int | None, Value]:
        """The microkernels' numbers of vectors, and when each serves. Only a last panel may need fewer."""
        size, most = extent(self.kernel.columns), self.host.tile_vectors
        lanes = self.width // most
        fewer = ceil_div(size % self.width, lanes) if isinstance(size, int) else most // 2
        if not 0 < fewer < most or at_most(_MANY_PANELS * self.width, size):
            return {None: self.k.constant(True, dtypes.bool_)}
        is_narrow = columns.count <= fewer * lanes
        return {fewer: is_narrow} | ({} if at_most(size, fewer * lanes) else {None: ~is_narrow})

    def _pack(self, value: Node, k_block: Span, strip: Span, right: PackBuffer) -> None:
        pack(self.template, self.scope, value, k_block, strip, right)

    def _gemv(
        self, right_format: microkernels.RightFormat, call: _Call, k_block: Span, columns: Span, stride: Value
    ) -> None:
        self.k.call(microkernels.gemv(self.host, right_format), *call, self._panels_in(columns), stride)

    def _words(self, k_block: Span) -> Value:
        return k_block.count

    def _panels_in(self, columns: Span) -> Value:
        return (columns.count + self.width - 1) // self.width


class RowMajor(RightSide):
    """A right side that is contiguous along N. A GEMV reads it in place, a few long rows at a time."""

    @property
    def strip_columns(self) -> Value:
        return self.k.select(self.is_gemv, _GEMV_STRIP, self.k.index(STRIP))

    @property
    def panel_columns(self) -> Value:
        return self.k.select(self.is_gemv, _GEMV_STRIP, self.k.index(self.width))

    def _pack(self, value: Node, k_block: Span, strip: Span, right: PackBuffer) -> None:
        with self.k.when(~self.is_gemv):
            super()._pack(value, k_block, strip, right)

    def _gemv(
        self, right_format: microkernels.RightFormat, call: _Call, k_block: Span, columns: Span, stride: Value
    ) -> None:
        k, value, (a, _, c, _, add) = self.k, self.kernel.right, call
        assert value
        partial, zero = (
            self.template.scratch(value.dtype, _GEMV_STRIP + self.width),
            k.constant(0, value.dtype),
        )
        with k.loop(0, k.maximum(k_block.count, 1), _GEMV_K) as first:
            few = Span(k_block.axes, k_block.start + first, k.minimum(_GEMV_K, k_block.count - first))

            def accumulate(lanes: Scope, at: Value) -> None:
                total = k.variable(k.select(first > 0, k.load(partial, at, self.width), zero))
                with scalar_loop(lanes, few) as (at_k, later):
                    total.set(
                        microkernels.multiply_add(
                            k, k.load(a, first + later), at_k.spread(value), total.get()
                        )
                    )
                k.store(partial, at, total.get(), lanes.mask)

            vector_loop(self.scope, columns, self.width, accumulate)
        with k.loop(0, columns.count, self.width) as at:
            microkernels.add_to(k, k.advance(c, at), {0: k.variable(k.load(partial, at, self.width))}, add)


class Weight(RightSide):
    """A prepacked weight, which streams in from memory."""

    k_per_word = 1

    @property
    def strip_columns(self) -> Value:
        return self.panel_columns

    @property
    def _weight(self) -> Value:
        assert self.kernel.packed is not None
        buffer = self.scope.buffers[self.kernel.packed]
        words = self.k.as_pointer(buffer, dtypes.uint32)
        return words if isinstance(self.kernel.layout, DotProduct) else buffer

    def _place(self, column: Value) -> tuple[Value, Value]:
        """The offset of the panel at `column`, and the stride between the panels that a GEMV takes."""
        layout, k_size, number = self.kernel.layout, extent(self.kernel.inner), column // self.width
        streams, length = streams_for(int(extent(self.kernel.columns)), self.width)
        size = (
            int(layout.rows(k_size) if isinstance(layout, QuantizedLayout | DotProduct) else k_size)
            * self.width
        )
        place = (self.matrix * streams + number % streams) * length + number // streams
        return place * size, self.k.index(size * length if streams > 1 else size)

    def panels(self, k_block: Span, strip: Span, slab: Span) -> Panels:
        return lambda columns, _: self._panel(k_block, columns, slab)

    def _panel(self, k_block: Span, columns: Span, slab: Span) -> Panel:
        k, kernel, (start, stride) = self.k, self.kernel, self._place(columns.start)
        assert kernel.packed is not None
        here = start + k_block.start // self.k_per_word * self.width
        # A K block prefetches the next of the same length. For the slab's last, that is in the next panel.
        whole = BLOCK_K * self.k_per_word
        later = k.select(k_block.count < whole, k_block.start, slab.start) // self.k_per_word * self.width
        in_next_panel = self._place(columns.start + self.width)[0] + later - here
        ahead = k.select(
            k_block.start + 2 * whole > slab.start + slab.count, in_next_panel, BLOCK_K * self.width
        )
        right_format = kernel.layout if isinstance(kernel.layout, DotProduct) else kernel.slots[kernel.packed]
        return self._panel_at(right_format, k.advance(self._weight, here), stride, k_block, columns, ahead)


class DotProductWeight(Weight):
    """For dot-product instructions, which take several values along K from each word."""

    def __init__(self, dots: DotProduct, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._dots, self.k_per_word = dots, dots.k_per_word

    def _words(self, k_block: Span) -> Value:
        at_once = self._dots.words_at_once
        return (k_block.count + (self.k_per_word * at_once - 1)) // self.k_per_word & -at_once


class MatrixWeight(DotProductWeight):
    """For AMX, whose tiles always have their full height."""

    has_gemv = False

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


class QuantizedWeight(Weight):
    def __init__(self, layout: QuantizedLayout, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._layout = layout

    def _panel(self, k_block: Span, columns: Span, slab: Span) -> Panel:
        k, host, width, layout = self.k, self.host, self.width, self._layout
        start, stride = self._place(columns.start)
        panel, widened = (
            k.advance(self._weight, start),
            self.template.scratch(dtypes.float32, BLOCK_K * width),
        )
        with k.when(~self.is_gemv):
            k.call(quantized_microkernels.widen(host, layout), panel, k_block.start, k_block.count, widened)

        def multiply(a: Value, c: Value, height: Value) -> None:
            with k.when(self.is_gemv):
                gemv = quantized_microkernels.gemv(host, layout)
                k.call(gemv, panel, k_block.start, k_block.count, a, c, self._panels_in(columns), stride)
            with k.when(~self.is_gemv), k.loop(0, k_block.count, layout.run) as start:
                first_k, count = k_block.start + start, k.minimum(layout.run, k_block.count - start)
                operands = k.advance(a, start), k.advance(widened, start * width), c
                scales = k.advance(panel, quantized_microkernels.header_of(layout, first_k, width))
                k.call(
                    microkernels.multiply_scaled_tile(host, self.strides),
                    *operands,
                    count,
                    first_k,
                    *self._left_arguments,
                    height,
                    scales,
                )

        return Panel(multiply)


def right_side(left: LeftSide, batch: Value) -> RightSide:
    arguments, kernel, layout = (left, batch), left.kernel, left.kernel.layout
    if isinstance(layout, DotProduct):
        return (MatrixWeight if layout.words_at_once > 1 else DotProductWeight)(layout, *arguments)
    if isinstance(layout, QuantizedLayout):
        return QuantizedWeight(layout, *arguments)
    if kernel.right is None:
        return Weight(*arguments)
    return (RowMajor if contiguity([kernel.right], kernel.columns[-1]) > 0 else RightSide)(*arguments)
