"""Ops that move or convert elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.structured import ASSIGN, GATHER
from graphc.ir.views import WINDOW, inverse_permutation
from graphc.pytorch.examples import is_dense, memory_order
from graphc.pytorch.ops.arguments import typed
from graphc.pytorch.registry import Call, lower_all, lowers
from graphc.symbolic import Size, at_most, largest, nonnegative, smallest
from graphc.tensors import Tensor, creation, maths, shapes
from graphc.tensors.operands import apply, as_axis, as_size, cast, require


@lowers(
    *["view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze"],
    *["prims.reshape", "prims.squeeze", "prims.split_dim", "prims.collapse", "prims.collapse_view"],
)
def reshape(x: Tensor, *ignored: Any, call: Call) -> Tensor:
    return shapes.reshape(x, call.shape)


@lowers("view.dtype", "prims.view_of_dtype")
def reinterpret(x: Tensor, dtype: Any, *, call: Call) -> Tensor:
    """Between widths, the bytes are little-endian."""
    old, new = (dtypes.unsigned(own) for own in (x.dtype, call.dtype))
    words = maths.bitcast(x, old)
    if old.itemsize > new.itemsize:
        words = words[..., None] >> cast(creation.iota(old.itemsize // new.itemsize) * 8 * new.itemsize, old)
    elif old.itemsize < new.itemsize:
        shifts = cast(creation.iota(new.itemsize // old.itemsize) * 8 * old.itemsize, new)
        words = (cast(words, new).reshape(*call.shape, shifts.shape[0]) << shifts).sum(-1, dtype=new)
    words = cast(words, new).reshape(call.shape)
    return words != 0 if call.dtype == dtypes.bool_ else maths.bitcast(words, call.dtype)


@lowers(
    *["alias", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy", "conj_physical"],
    *["prims.view_of", "prims.clone", "prims.convert_element_type", "prims.device_put", "prims.copy_strided"],
)
def unchanged(x: Tensor, *ignored: Any, call: Call) -> Tensor:
    return converted(x, call.dtype)


def converted(x: Tensor, dtype: dtypes.DType) -> Tensor:
    """PyTorch takes a float to a narrow integer by way of int64, so it wraps."""
    wraps = (
        dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and (dtype.itemsize < 4 or dtype.kind == "u")
    )
    return cast(cast(x, dtypes.int64) if wraps and dtype != dtypes.uint64 else x, dtype)


@lowers("copy")
def copy(target: Tensor, x: Tensor, non_blocking: bool, *, call: Call) -> Tensor:
    return converted(x, call.dtype).broadcast_to(call.shape)


@lowers("prims.broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Any, axes: Sequence[int], *, call: Call) -> Tensor:
    placed = dict(zip(axes, x.shape))
    return x.reshape([placed.get(at, 1) for at in range(len(shape))]).broadcast_to(call.shape)


def _start(start: Any, size: Size) -> Size:
    """Counted from the front, and clamped."""
    if isinstance(start, Tensor):
        return as_size(maths.clip(maths.where(start < 0, start + size, start), 0, size), "slice")
    if start is None or nonnegative(start):
        return 0 if start is None else start  # beyond the end, PyTorch has made the slice empty
    return largest(start + size * smallest(largest(-start, 0), 1), 0)


def _inside(x: Tensor, axis: int, start: Size, count: Size, step: Size) -> Tensor:
    """PyTorch's guards see to it, but nothing here has proved it."""
    reach = (start + (count - 1) * step + 1) * (1 if at_most(1, count) or start == 0 else smallest(count, 1))
    return require(
        x, reach, "<=", x.shape[axis], f"slice: {count} from {start} is beyond axis {axis} of {x.shape}"
    )


@lowers("slice")
def sliced(x: Tensor, dim: int, start: Any, end: Any, step: Size, *, call: Call) -> Tensor:
    axis = as_axis(dim, x.ndim, "slice")
    if call.node.meta.get("unbacked_bindings"):
        return x[(slice(None),) * axis + (slice(start, end, step),)]
    start, count = _start(start, x.shape[axis]), call.shape[axis]
    return shapes.narrow(_inside(x, axis, start, count, step), axis, start, count, step)


@lowers("slice_scatter")
def slice_scatter(x: Tensor, values: Tensor, dim: int, start: Any, end: Any, step: Size) -> Tensor:
    axis = as_axis(dim, x.ndim, "slice_scatter")
    start, values = _start(start, x.shape[axis]), cast(values, x.dtype)
    if values.shape == x.shape and (start, step) == (0, 1):
        return values
    starts, steps = shapes.replaced((0,) * x.ndim, axis, start), shapes.replaced((1,) * x.ndim, axis, step)
    return apply(
        ASSIGN, _inside(x, axis, start, values.shape[axis], step), values, starts=starts, steps=steps
    )


def _at(x: Tensor, dim: int, index: Any) -> tuple[Any, ...]:
    return (slice(None),) * as_axis(dim, x.ndim, "select") + (index,)


@lowers("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(x: Tensor, sizes: Any, dim: int, *, call: Call) -> list[Tensor]:
    axis = as_axis(dim, x.ndim, "split")
    counts = [call.shape_of(at)[axis] for at in range(len(call.results))]
    starts = itertools.accumulate(counts, initial=0)
    x = _inside(x, axis, 0, sum(counts), 1)
    return [shapes.narrow(x, axis, start, count) for start, count in zip(starts, counts)]


@lowers("cat", "prims.cat")
def concatenate(parts: Sequence[Tensor], dim: int, *, call: Call) -> Tensor:
    rank = len(call.shape)  # a vector without elements may stand among tensors of any rank
    kept = [cast(part, call.dtype) for part in parts if part.ndim == rank and 0 not in part.shape]
    return shapes.concat(kept, dim) if kept else creation.zeros(call.shape, call.dtype)


@lowers("roll")
def roll(x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    return shapes.roll(x, shifts, dims if dims and x.ndim else None)


@lowers("constant_pad_nd")
def pad(x: Tensor, widths: Sequence[Size], value: Any) -> Tensor:
    """A negative width crops."""
    margins: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(reversed(range(x.ndim)), widths[::2], widths[1::2]):
        start, cut = largest(-before, 0), largest(-after, 0)
        x = shapes.narrow(x, axis, start, x.shape[axis] - start - cut)
        margins[axis] = largest(before, 0), largest(after, 0)
    return shapes.pad(x, margins, constant_values=typed(value, x.dtype)) if x.ndim else x


@lowers("unfold")
def unfold(x: Tensor, dim: int, size: int, step: int, *, call: Call) -> Tensor:
    if not x.ndim or 0 in call.shape:
        return creation.zeros(call.shape, x.dtype) if 0 in call.shape else x.reshape(call.shape)
    axis = as_axis(dim, x.ndim, "unfold")
    x = _inside(x, axis, size - 1, call.shape[axis], step)
    return apply(WINDOW, x, axis=axis, size=size, step=step, dilation=1, count=call.shape[axis])


def _diagonal_of(x: Tensor, offset: int, first: int, second: int, count: Size) -> tuple[Tensor, list[Tensor]]:
    steps = creation.iota(count)
    return shapes.moveaxis(x, (first, second), (-2, -1)), [steps + max(-offset, 0), steps + max(offset, 0)]


@lowers("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int, *, call: Call) -> Tensor:
    matrices, places = _diagonal_of(x, offset, first, second, call.shape[-1])
    return apply(GATHER, matrices, *places, axis=x.ndim - 2)


@lowers("diagonal_scatter")
def diagonal_scatter(x: Tensor, values: Tensor, offset: int, first: int, second: int) -> Tensor:
    matrices, places = _diagonal_of(x, offset, first, second, values.shape[-1])
    return shapes.moveaxis(matrices.at[(..., *places)].set(cast(values, x.dtype)), (-2, -1), (first, second))


def _memory(x: Tensor, shape: Any, strides: Any, offset: Any, call: Call) -> tuple[Tensor, Tensor]:
    """`x` as it lies in PyTorch's memory, and the places in that which the strides name."""
    example = call.argument(0)
    own = call.interpreter.symbols.size(example.storage_offset())
    whole = call.interpreter.symbols.size(example.untyped_storage().nbytes()) // x.dtype.itemsize
    if not is_dense(example) or own != 0 or whole != x.size:
        raise UnsupportedError("graphc cannot read memory outside a view")
    places = creation.full((), 0 if offset is None else offset, dtypes.int64)
    for size, stride in zip(shape, strides):
        places = places[..., None] + creation.iota(size) * stride
    return shapes.transpose(x, memory_order(example)).flatten(), places


@lowers("as_strided", "prims.as_strided")
def as_strided(x: Tensor, shape: Any, strides: Any, offset: Any, *, call: Call) -> Tensor:
    memory, places = _memory(x, shape, strides, offset, call)
    return memory[places]


@lowers("as_strided_scatter", "prims.as_strided_scatter")
def as_strided_scatter(
    x: Tensor, values: Tensor, shape: Any, strides: Any, offset: Any, *, call: Call
) -> Tensor:
    memory, places = _memory(x, shape, strides, offset, call)
    order = memory_order(call.argument(0))
    written = memory.at[places].set(cast(values, x.dtype)).reshape([x.shape[at] for at in order])
    return shapes.transpose(written, inverse_permutation(order))


lower_all(
    {
        "detach": maths.without_gradient,
        "expand": lambda x, sizes, *, implicit, call: x.broadcast_to(call.shape),
        "permute prims.transpose": shapes.transpose,
        "t": shapes.transpose,
        "transpose": lambda x, first, second: shapes.swapaxes(x, first, second) if x.ndim else x,
        "flip prims.rev": lambda x, dims: shapes.flip(x, dims) if x.ndim else x,
        "repeat": shapes.tile,
        "select": lambda x, dim, index: x[_at(x, dim, index)],
        "select_scatter": lambda x, values, dim, index: x.at[_at(x, dim, index)].set(cast(values, x.dtype)),
        "unbind": lambda x, dim, *, call: [x[_at(x, dim, at)] for at in range(len(call.results))],
        "tril": shapes.tril,
        "triu": shapes.triu,
    }
)
