"""NumPy's indexing, for reading (`x[index]`) and for writing into a copy (`x.at[index]`)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from graphc.errors import DTypeError, IndexRangeError, ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.elementwise import CHECK_INDEX
from graphc.ir.structured import ASSIGN, GATHER, SCATTER
from graphc.ir.views import inverse_permutation
from graphc.symbolic import Dim, Shape, Size, at_most, ceil_div, largest, product, smallest
from graphc.tensors import core, maths, shapes
from graphc.tensors.compaction import true_indices
from graphc.tensors.creation import count_of_steps, positions
from graphc.tensors.data import is_python_data, read_array
from graphc.tensors.habits import advises_on_keywords
from graphc.tensors.operands import (
    Operand,
    apply,
    as_axis,
    as_int64,
    as_size,
    as_tensor,
    broadcast,
    cast,
    common_shape,
    converted,
    fit,
    holds_formulas,
    integer_scalar,
    is_computed,
    is_from_data,
    is_scalar,
    promoted,
    require,
    require_step,
    size_from_data,
    stretch,
)

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor
    from graphc.tensors.scattering import Reduction

COMBINERS = {"prod": maths.multiply, "max": maths.maximum, "min": maths.minimum}


class _OfMask(NamedTuple):
    """A mask's indices along one of its axes. They need no check, and with the others name no place twice."""

    indices: Tensor


def checked(indices: Operand, size: Size, caller: str, *, wrap: bool = True) -> Tensor:
    """Indices into an axis of `size`, as int64 from 0. Without `wrap`, a negative one is out of range."""
    empty_list = isinstance(indices, list | tuple) and not len(indices)
    index = as_tensor(np.zeros(0, dtypes.int64) if empty_list else indices, caller)
    if index.dtype == dtypes.bool_:
        raise UsageError(f"{caller}: it takes indices, not a mask; use x[mask] or gc.nonzero(mask)")
    if not dtypes.is_integer(index.dtype):
        raise DTypeError(f"{caller}: indices must be integers, not {index.dtype}")
    return apply(CHECK_INDEX, as_int64(index), size=size, wrap=wrap, caller=caller)


def _from_start(position: Size, size: Size) -> Size:
    """A position that counts from the end when it is negative, as a formula that holds for either sign."""
    return position + size * smallest(largest(-position, 0), 1)


def _resolve_computed(item: slice, step: Size, size: Size) -> tuple[Size, Size, Size]:
    """The clamping is done on tensors, since no size is negative. A start is read only if it must be."""
    backwards = at_most(step, 0)
    low, high = (-1, size - 1) if backwards else (0, size)

    def clamped(bound: Any, default: Size) -> Any:
        if bound is None:
            return default
        if not is_computed(bound):
            return smallest(largest(_from_start(as_size(bound, "index"), size), low), high)
        at = integer_scalar(bound, "index", "a slice's bound")
        return maths.clip(maths.where(at < 0, at + size, at), low, high)

    start, stop = (
        clamped(item.start, high if backwards else low),
        clamped(item.stop, low if backwards else high),
    )
    count = size_from_data(count_of_steps(stop - start, as_tensor(step, "index")), "slice", most=size)
    if is_computed(start):
        is_implied = step in (1, -1) and not is_computed(stop)
        start = stop - count * step if is_implied else size_from_data(maths.maximum(start, 0), "start", size)
    return start, step, count


def _resolve(item: slice, size: Size) -> tuple[Size, Size, Size]:
    """The start, step and count of a slice, clamped as NumPy clamps."""
    step = 1 if item.step is None else as_size(item.step, "index")
    if step == 0:
        raise ShapeError("index: a slice's step cannot be 0")
    if is_computed(item.start) or is_computed(item.stop):
        return _resolve_computed(item, step, size)
    if item.start is item.stop is None and step in (1, -1):
        # A size needs no clamp, though no proof may show it.
        return 0 if step == 1 else size - 1, step, size
    if item.stop is None and step == 1 and isinstance(item.start, int) and item.start < 0:
        return size - smallest(size, -item.start), 1, smallest(size, -item.start)  # a form that nests well
    start, stop = (
        None if bound is None else _from_start(as_size(bound, "index"), size)
        for bound in (item.start, item.stop)
    )
    # A start beyond the far end needs no clamp: the count is 0 then.
    if not at_most(step, 0):
        start, stop = (
            0 if start is None else largest(start, 0),
            size if stop is None else smallest(stop, size),
        )
        return start, step, largest(ceil_div(stop - start, step), 0)
    start, stop = (
        size - 1 if start is None else smallest(start, size - 1),
        -1 if stop is None else largest(stop, -1),
    )
    return start, step, largest(ceil_div(start - stop, -step), 0)


def _is_basic(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _is_position(item: object) -> bool:
    return isinstance(item, int | np.integer | Dim) and not isinstance(item, bool)


def _is_mask(item: object) -> bool:
    return isinstance(item, core.Tensor | np.ndarray) and item.dtype == dtypes.bool_


def _as_item(item: Any) -> Any:
    """Lists and other libraries' tensors as tensors or arrays, so that a mask shows its dtype."""
    if _is_basic(item) or _is_position(item) or isinstance(item, core.Tensor):
        return item
    if holds_formulas(item):
        return as_tensor(item, "index")
    array = read_array(item, "index")
    return array.astype(dtypes.int64) if not array.size and is_python_data(item) else array


def _axes_taken(item: Any) -> int:
    return int(item.ndim if _is_mask(item) else item is not None and item is not Ellipsis)


def _completed(index: Any, rank: int) -> list[Any]:
    """The index with slices for what it leaves out. An Ellipsis stays only where it stands for no axis."""
    items = list(map(_as_item, index if isinstance(index, tuple) else [index]))
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexRangeError("index: it can hold only one '...'")
    missing = rank - sum(map(_axes_taken, items))
    if missing < 0:
        raise IndexRangeError(f"index: {rank - missing} indices for a tensor with {rank} axes")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + bool(missing)] = [slice(None)] * missing
    return items


def _mask_complaint(mask: Any, x: Tensor, axis: int) -> str:
    return f"index: a mask of shape {mask.shape} does not fit {x.shape} from axis {axis} on"


def _with_masks_as_indices(x: Tensor, items: list[Any]) -> tuple[Tensor, list[Any]]:
    """`x`, which must have the masks' sizes, and one item for each of its axes."""
    expanded: list[Any] = []
    for item in items:
        if not _is_mask(item):
            expanded.append(item)
            continue
        first = sum(map(_axes_taken, expanded))
        if not item.ndim:  # it selects from a new axis
            x, item = shapes.expand_dims(x, first), item.reshape(1)
        for size, own in zip(item.shape, x.shape[first:]):
            x = require(x, own, "==", size, _mask_complaint(item, x, first))
        is_known = isinstance(item, np.ndarray)
        expanded += map(
            _OfMask,
            (as_tensor(at, "index") for at in item.nonzero()) if is_known else true_indices(item, "mask"),
        )
    return x, expanded


def _conformed(values: Operand, x: Tensor, shape: Shape, op: str) -> Tensor:
    """`values` in the dtype of `x`, and in the selected `shape`."""
    new = promoted(op, x, values)[1] if is_scalar(values) else as_tensor(values, op, x.dtype)
    dtypes.check_keeps_parts(new.dtype, x.dtype, op)
    if dtypes.is_inexact(new.dtype) and not dtypes.is_inexact(x.dtype):
        raise DTypeError(f"{op}: {new.dtype} values do not go into {x.dtype}; convert them with astype")
    new = new if new.dtype == x.dtype else converted(values, x.dtype, op)
    complaint = f"{op}: values of shape {new.shape} do not fit the selected {shape}"
    new = shapes.squeeze(new, [at for at in range(new.ndim - len(shape)) if new.shape[at] == 1])
    return stretch(new, shape, complaint)


class _Combining(ABC):
    """Updates that fold values into the selected places. Each of repeated indices takes part."""

    @abstractmethod
    def combine(self, values: Operand, reduction: Reduction, op: str) -> Tensor: ...

    def multiply(self, values: Operand) -> Tensor:
        """A tensor with the selected places multiplied by `values`."""
        return self.combine(values, "prod", "at.multiply")

    def max(self, values: Operand) -> Tensor:
        """A tensor with the selected places raised to `values`."""
        return self.combine(values, "max", "at.max")

    def min(self, values: Operand) -> Tensor:
        """A tensor with the selected places lowered to `values`."""
        return self.combine(values, "min", "at.min")


class Selection(_Combining):
    """The part of a tensor that an index names: a box cut by slices, then what index tensors pick from it."""

    def __init__(self, x: Tensor, index: Any) -> None:
        self._shape = x.shape  # a mask without axes adds one to `x`
        x, items = _with_masks_as_indices(x, _completed(index, x.ndim))
        is_basic = list(map(_is_basic, items))
        picking = not all(basic or _is_position(item) for basic, item in zip(is_basic, items))
        cuts: list[tuple[Size, Size, Size]] = []
        box_shape: list[Size] = []
        picks: dict[int, Tensor] = {}
        for item in (item for item in items if item is not Ellipsis):
            if item is None:
                box_shape.append(1)
                continue
            size = x.shape[len(cuts)]
            if isinstance(item, slice):
                cuts.append(_resolve(item, size))
                x = require_step(x, cuts[-1][1], "index")
                box_shape.append(cuts[-1][2])
            elif _is_position(item):
                at = as_size(item, "index")
                complaint = f"index: {at} is out of range for axis {len(cuts)} of {x.shape}"
                x = require(x, -size, "<=", at, complaint, IndexRangeError)
                x = require(x, at + 1, "<=", size, complaint, IndexRangeError)
                cuts.append((_from_start(at, size), 1, 1))
                if picking:  # beside index tensors, NumPy counts an int as one of them
                    picks[len(box_shape)] = as_tensor(0, "index")
                    box_shape.append(1)
            else:
                picks[len(box_shape)] = (
                    item.indices if isinstance(item, _OfMask) else checked(item, size, "index")
                )
                cuts.append((0, 1, size))
                box_shape.append(size)
        self._whole = x
        self._starts, self._steps, self._counts = (tuple(cut[field] for cut in cuts) for field in range(3))
        self._indices = broadcast("index", *picks.values()) if picks else []
        # Index tensors that stand apart put their axes first.
        places = [at for at, basic in enumerate(is_basic) if not basic]
        together = not picks or places[-1] - places[0] < len(places)
        self._where: dict[str, Any] = {"axis": min(picks, default=0) if together else 0}
        if any(isinstance(x, _OfMask) and x.indices.shape == self._indices[0].shape for x in items):
            self._where["distinct"] = True
        self._order = sorted(range(len(box_shape)), key=lambda axis: not together and axis not in picks)
        box = shapes.reshape(shapes.region(x, self._starts, self._steps, self._counts), box_shape)
        self._box = shapes.transpose(box, self._order)

    def get(self) -> Tensor:
        return apply(GATHER, self._box, *self._indices, **self._where) if self._indices else self._box

    def set(self, values: Operand) -> Tensor:
        """A tensor with `values` in the selected places. Of repeated indices the last wins."""
        return self._write(values, add=False)

    def add(self, values: Operand) -> Tensor:
        """A tensor with `values` added in the selected places. Repeated indices add up."""
        return self._write(values, add=True)

    def combine(self, values: Operand, reduction: Reduction, op: str) -> Tensor:
        new = _conformed(values, self._whole, self.get().shape, op)
        if not self._indices or "distinct" in self._where:
            return self.set(COMBINERS[reduction](self.get(), new))
        # As matrices, with a row for each place that the indices can name and for each that they do.
        first, named = self._where["axis"], self._indices[0]
        axes, leading = range(first, first + len(self._indices)), range(len(self._indices))
        table, rows = shapes.moveaxis(self._box, axes, leading), self._indices[0]
        for index, size in zip(self._indices[1:], table.shape[1:]):
            rows = rows * size + index
        new = shapes.moveaxis(new, range(first, first + named.ndim), range(named.ndim))
        height, width = product(table.shape[: len(axes)]), product(table.shape[len(axes) :])
        combined = core.scattering.scatter_reduce(
            table.reshape(height, width), rows.flatten(), new.reshape(named.size, width), reduction
        )
        return self._with_box(shapes.moveaxis(combined.reshape(table.shape), leading, axes))

    def _write(self, values: Operand, add: bool) -> Tensor:
        box = _conformed(values, self._whole, self.get().shape, "at.add" if add else "at.set")
        if self._indices and add and box.dtype == dtypes.bool_:
            counts = (cast(side, dtypes.int32) for side in (self._box, box))
            box = apply(SCATTER, *counts, *self._indices, add=True, **self._where) != 0
        elif self._indices:
            box = apply(SCATTER, self._box, box, *self._indices, add=add, **self._where)
        elif add:
            box = self._box + box
        return self._with_box(box)

    def _with_box(self, box: Tensor) -> Tensor:
        box = shapes.reshape(shapes.transpose(box, inverse_permutation(self._order)), self._counts)
        region = shapes.region(self._whole, self._starts, self._steps, self._counts)
        if not self._indices or region is not self._whole:
            box = apply(ASSIGN, self._whole, box, starts=self._starts, steps=self._steps)
        return box if box.ndim == len(self._shape) else shapes.reshape(box, self._shape)


class MaskedSelection(_Combining):
    """What one mask computed at run time selects. To write one value in all its places needs no sync."""

    def __init__(self, x: Tensor, items: list[Any], at: int) -> None:
        self._whole, self._items = x, tuple(items)
        mask, first = as_tensor(items[at], "index"), sum(map(_axes_taken, items[:at]))
        mask = fit(mask, x.shape[first : first + mask.ndim], _mask_complaint(mask, x, first))
        self._region = Selection(x, (*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :]))
        self._axis = sum(item is None or isinstance(item, slice) for item in items[:at])
        after = self._region.get().ndim - self._axis - mask.ndim
        self._mask, self._mask_rank = mask.reshape(mask.shape + (1,) * after), mask.ndim
        # NumPy gives the selected places one axis, which comes first if an int stands apart from the mask.
        places = [at for at, item in enumerate(items) if not _is_basic(item)]
        self._places_axis = self._axis if places[-1] - places[0] < len(places) else 0

    def get(self) -> Tensor:
        return Selection(self._whole, self._items).get()

    def set(self, values: Operand) -> Tensor:
        """A tensor with `values` in the selected places."""
        if self._has_one_for_each(values):
            return Selection(self._whole, self._items).set(values)
        return self._region.set(maths.where(self._mask, self._spread(values, "at.set"), self._region.get()))

    def add(self, values: Operand) -> Tensor:
        """A tensor with `values` added in the selected places."""
        if self._has_one_for_each(values):
            return Selection(self._whole, self._items).add(values)
        old = self._region.get()
        return self._region.set(maths.where(self._mask, old + self._spread(values, "at.add"), old))

    def combine(self, values: Operand, reduction: Reduction, op: str) -> Tensor:
        if self._has_one_for_each(values):
            return Selection(self._whole, self._items).combine(values, reduction, op)
        old = self._region.get()
        return self._region.set(
            maths.where(self._mask, COMBINERS[reduction](old, self._spread(values, op)), old)
        )

    def _has_one_for_each(self, values: Operand) -> bool:
        shape = () if is_scalar(values) else as_tensor(values, "at", self._whole.dtype).shape
        from_end = self._region.get().ndim - self._mask_rank + 1 - self._places_axis
        size = shape[-from_end] if from_end <= len(shape) else 1
        return size != 1 if isinstance(size, int) else is_from_data(size)

    def _spread(self, values: Operand, op: str) -> Tensor:
        old = self._region.get()
        before, after = old.shape[: self._axis], old.shape[self._axis + self._mask_rank :]
        selected = [*before, *after]
        selected.insert(self._places_axis, 1)
        try:
            new = _conformed(values, old, tuple(selected), op)
        except ShapeError as error:
            raise ShapeError(
                f"{error}, where the 1 stands for all the places that the mask selects; "
                "for a value each, use gc.where(mask, values, x)"
            ) from None
        return new.reshape(before + (1,) * self._mask_rank + after)


class At:
    """`x.at[index]`, which has `get`, `set`, `add`, `multiply`, `max` and `min`."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __getitem__(self, index: Any) -> Selection | MaskedSelection:
        items = _completed(index, self._x.ndim)
        picks = [at for at, item in enumerate(items) if not (_is_basic(item) or _is_position(item))]
        masks = [x for x in items if _is_mask(x) and (isinstance(x, core.Tensor) or not x.ndim)]
        if masks and len(picks) == 1:
            return MaskedSelection(self._x, items, picks[0])
        if not all(mask.ndim for mask in masks):
            raise UsageError("index: a mask without axes can stand beside ints and slices only")
        return Selection(self._x, tuple(items))


@advises_on_keywords
def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or in the flattened tensor."""
    x = shapes.flatten(x) if axis is None else as_tensor(x, "take")
    axis = as_axis(axis or 0, x.ndim, "take")
    return apply(GATHER, x, checked(indices, x.shape[axis], "take"), axis=axis)


def pick_along(x: Tensor, indices: Tensor, axis: int, **hints: bool) -> Tensor:
    """`take_along_axis` for indices that are already checked."""
    complaint = f"take_along_axis: indices of shape {indices.shape} do not fit {x.shape} along axis {axis}"
    if indices.ndim != x.ndim:
        raise ShapeError(complaint)
    shape = common_shape([shapes.replaced(x.shape, axis, 1), indices.shape])
    x = stretch(x, shapes.replaced(shape, axis, x.shape[axis]), complaint)
    grid = [positions(shape, [at]) for at in range(x.ndim)]
    grid[axis] = indices
    return apply(GATHER, x, *(stretch(index, shape, complaint) for index in grid), axis=0, **hints)


@advises_on_keywords
def take_along_axis(x: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    """From each line along `axis`, the elements that the matching line of `indices` names."""
    x = shapes.flatten(x) if axis is None else as_tensor(x, "take_along_axis")
    axis = as_axis(axis or 0, x.ndim, "take_along_axis")
    return pick_along(x, checked(indices, x.shape[axis], "take_along_axis"), axis)


def embedding(ids: Operand, table: Operand) -> Tensor:
    """The rows of `table` that `ids` name. Unlike an index, an id cannot be negative."""
    table = as_tensor(table, "embedding")
    if table.ndim < 1:
        raise ShapeError("embedding: the table has no rows")
    return apply(GATHER, table, checked(ids, table.shape[0], "embedding", wrap=False), axis=0)
