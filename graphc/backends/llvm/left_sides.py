"""How a product reads its left side: packed into scratch, in place, or through an indirection buffer."""

from __future__ import annotations

import math

from graphc.backends.llvm.blocking import SLAB
from graphc.backends.llvm.host import Host
from graphc.backends.llvm.layouts.dots import DotProduct
from graphc.backends.llvm.layouts.panels import BLOCK_K
from graphc.backends.llvm.microkernels import UNROLL, Indirection, Strides, transpose_block
from graphc.backends.llvm.packing import pack, row_major
from graphc.backends.llvm.template import Span, Template, is_whole_vectors, vector_loop
from graphc.codegen.conversions import in_memory
from graphc.codegen.loop_ir import Value
from graphc.codegen.scope import Scope, load_under_zero_padding
from graphc.ir import dtypes
from graphc.ir.elementwise import BITCAST, CAST
from graphc.ir.node import Node
from graphc.schedule.expressions import converted
from graphc.schedule.kernels import ALWAYS, Product, extent, loads_in, variables_under
from graphc.symbolic import at_most, linear_in

_PAGE = 4096
_SHORTEST_RUN, _MOST_RUNS = 8, 256


def _k_per_word(kernel: Product) -> int:
    return kernel.layout.k_per_word if isinstance(kernel.layout, DotProduct) else 1


class LeftSide:
    """A task's rows, which are multiplied one K block at a time."""

    row_multiple: int | None = None  # a task's first row must be a multiple of this
    # Where rows are overlapping windows, how much of each is new to the cache. All of K is then one slab.
    unique_k = 0
    stride: int  # from one row of a block to the next

    def __init__(self, template: Template, kernel: Product, scope: Scope, rows: Span) -> None:
        self.template, self.kernel, self.k, self.scope, self.rows = template, kernel, template.k, scope, rows
        self.k_per_word = _k_per_word(kernel)

    @property
    def block_k(self) -> int:
        return BLOCK_K * self.k_per_word

    @property
    def stride_in_words(self) -> int:
        return self.stride // self.k_per_word

    def layout(self, c_row: int) -> tuple[Strides | Indirection, tuple[int, ...]]:
        """How the microkernels find its numbers, and the further arguments that they then take."""
        # One microkernel serves every stride, where there are registers for a pointer to each row.
        if self.template.host.has_row_pointers:
            return Strides(None, 1, c_row), (self.stride_in_words,)
        return Strides(self.stride_in_words, 1, c_row), ()

    def prepare(self, slab: Span) -> None:
        pass

    def block(self, slab: Span, done: Value) -> Value:
        """The address of the K block that starts at `done` in the slab."""
        raise NotImplementedError

    def k_block_of(self, slab: Span, done: Value) -> Span:
        first, k_size = slab.start + done, self.scope.size(extent(slab.axes))
        return Span(slab.axes, first, self.k.minimum(self.block_k, k_size - first))


class Packed(LeftSide):
    def __init__(self, template: Template, kernel: Product, scope: Scope, rows: Span) -> None:
        super().__init__(template, kernel, scope, rows)
        self._operand, host = _as_multiplied(kernel), template.host
        dtype = self._operand.dtype
        room = SLAB + 2 * host.panel_width(kernel.left.dtype)
        self._scratch = row_major(template, dtype, room, self.block_k)._replace(majors=SLAB)
        self.stride = self._scratch.stride
        # Rows that are transposed as they are packed must start on a whole vector.
        vectors = (host.panel_width(dtype), transpose_block(host, dtype))
        self.row_multiple = next((n for n in vectors if is_whole_vectors(kernel.rows[-1], n)), None)

    def prepare(self, slab: Span) -> None:
        k, dots = self.k, self.kernel.layout
        with k.loop(0, slab.count, self.block_k) as done:
            block, k_block = self.block(slab, done), self.k_block_of(slab, done)
            pack(
                self.template,
                self.scope,
                self._operand,
                self.rows,
                k_block,
                self._scratch._replace(data=block),
            )
            at_once = dots.k_per_word * dots.words_at_once if isinstance(dots, DotProduct) else 1
            if extent(k_block.axes) % at_once != 0:
                with k.loop(0, self.rows.count) as row:
                    k.store(block, row * self.stride + k_block.count, k.constant(0, block.dtype, at_once))

    def block(self, slab: Span, done: Value) -> Value:
        return self.k.advance(self._scratch.data, done // self.block_k * self.rows.count * self.stride)


class InPlace(LeftSide):
    def __init__(self, load: Node, template: Template, kernel: Product, scope: Scope, rows: Span) -> None:
        super().__init__(template, kernel, scope, rows)
        self._load, self.stride = load, int(linear_in(load["offset"], kernel.rows[0]) or 0)

    def block(self, slab: Span, done: Value) -> Value:
        kernel = self.kernel
        corner = self.scope.at({kernel.rows[0]: self.rows.start, kernel.inner[0]: slab.start + done})
        return self.k.advance(corner.buffers[self._load["slot"]], corner.size(self._load["offset"]))


class Indirect(LeftSide):
    """Indirect convolution, with no im2col: a row is a few runs, whose addresses are in a table."""

    stride = 1
    _LANES = 4

    def __init__(
        self, load: Node, run: int, template: Template, kernel: Product, scope: Scope, rows: Span
    ) -> None:
        super().__init__(template, kernel, scope, rows)
        self._load, self._run, self._runs = load, run, int(extent(kernel.inner)) // run
        self.unique_k, self._run_stride = (
            int(kernel.inner[-1].extent) // self.k_per_word,
            SLAB + 2 * self._LANES,
        )
        self._table = template.scratch(dtypes.int64, self._runs * self._run_stride)
        self.row_multiple = math.lcm(self._LANES, template.host.tile_rows)

    def layout(self, c_row: int) -> tuple[Strides | Indirection, tuple[int, ...]]:
        return Indirection(self._run_stride, c_row), (self._run // self.k_per_word,)

    def prepare(self, slab: Span) -> None:
        k, load, size = self.k, self._load, self._load.dtype.itemsize
        start = k.address_of(self.scope.buffers[load["slot"]])
        zeros = k.address_of(
            k.pure("zeros", dtype=load.dtype, lanes=1, pointer=True, nbytes=self.block_k * size)
        )
        with k.loop(0, self._runs) as run:

            def store_addresses(rows: Scope, at: Value) -> None:
                address = k.select(
                    rows.value(load.inputs[0]), start + rows.size(load["offset"] * size), zeros
                )
                k.store(self._table, run * self._run_stride + at, k.splat(address, rows.lanes))

            vector_loop(
                self.scope.at_offset(slab.axes, run * self._run), self.rows, self._LANES, store_addresses
            )

    def block(self, slab: Span, done: Value) -> Value:
        return self.k.advance(self._table, (slab.start + done) // self._run * self._run_stride)


def _as_multiplied(kernel: Product) -> Node:
    """The left side in the type that the microkernels take it in."""
    left, dots = kernel.left, kernel.layout
    if not isinstance(dots, DotProduct):
        return left
    was_widened = left.op is CAST and left.inputs[0].dtype == dots.left
    return BITCAST(left.inputs[0] if was_widened else converted(left, dots.left), dtype=in_memory(dots.left))


def _direct_load(kernel: Product, host: Host) -> Node | None:
    """The left side's one load, if the microkernels could read its rows in place."""
    dots = kernel.layout if isinstance(kernel.layout, DotProduct) else None
    load, word = load_under_zero_padding(kernel.left, dots.left if dots else None), _k_per_word(kernel)
    if not load or len(load.inputs) > 1 or (dots and dots.words_at_once > 1) or not host.has_row_pointers:
        return None
    stride, k_stride = (linear_in(load["offset"], axes[-1]) for axes in (kernel.rows, kernel.inner))
    if k_stride != 1 or not isinstance(stride, int) or stride % word or kernel.inner[-1].extent % word != 0:
        return None
    # Rows that are whole pages apart conflict in the caches' sets, unless a slab spans most of a page,
    # as it does when the right side is a prepacked weight.
    period = _PAGE * (2 if kernel.right is None else 1)
    spreads = stride * load.dtype.itemsize % period or not stride
    is_read_once = at_most(extent(kernel.columns), host.panel_width(load.dtype))
    return load if spreads or is_read_once else None


def _run_of(kernel: Product, load: Node) -> int | None:
    """The length of a run along K, if the left side suits `Indirect`. No run spans two K blocks."""
    last, k_size, guard = kernel.inner[-1], extent(kernel.inner), load.inputs[0]
    if (kernel.layout and not isinstance(kernel.layout, DotProduct)) or not (
        isinstance(k_size, int) and k_size and isinstance(last.extent, int)
    ):
        return None
    if loads_in([guard]) or last in variables_under(guard):
        return None
    block = BLOCK_K * (word := _k_per_word(kernel))
    run = last.extent if k_size <= block else math.gcd(last.extent, block)
    return run if run >= max(_SHORTEST_RUN, UNROLL * word) and k_size <= run * _MOST_RUNS else None


def left_side(template: Template, kernel: Product, scope: Scope, rows: Span) -> LeftSide:
    arguments, load = (template, kernel, scope, rows), _direct_load(kernel, template.host)
    if load and load.inputs == (ALWAYS,) and len(kernel.rows + kernel.inner) == 2:
        return InPlace(load, *arguments)
    if load and (run := _run_of(kernel, load)):
        return Indirect(load, run, *arguments)
    return Packed(*arguments)
