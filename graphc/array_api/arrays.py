"""`Array`: a tensor with what the standard asks beyond one, such as a truth value and assignment."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from graphc.array_api import dispatch, meanings
from graphc.backends import open_device
from graphc.errors import DTypeError, IndexRangeError, ShapeError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType, DTypeLike, as_dtype
from graphc.ir.node import Node, is_recording
from graphc.ir.origins import History
from graphc.linalg import matrix_transpose
from graphc.symbolic import Shape, Size, product
from graphc.tensors import Tensor, compaction, dlpack, maths, products, shapes
from graphc.tensors.data import array_for, converted_array, natural_array
from graphc.tensors.operands import as_kind, holds_formulas, leaf_of
from graphc.tensors.storage import Contents

Operator = Callable[["Array", Any], Any]


def _operators(function: Callable[..., Any]) -> tuple[Operator, Operator, Operator]:
    """The operator, its reflection, and the one in place."""

    def forward(self: Array, other: Any, /) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else function(self, other)

    def in_place(self: Array, other: Any, /) -> Array:
        result = function(self, other)
        if result.shape != self.shape:
            raise ShapeError(
                f"an array of shape {self.shape} cannot take a result of {result.shape} in place"
            )
        if not np.can_cast(dtypes.working(result.dtype), dtypes.working(self.dtype), "same_kind"):
            raise DTypeError(f"an array of {self.dtype} cannot take a result of {result.dtype} in place")
        return self._become(converted(result, self.dtype))

    return forward, lambda self, other, /: function(other, self), in_place


def _elementwise(function: Callable[..., Tensor]) -> tuple[Operator, Operator, Operator]:
    return _operators(lambda x, y: dispatch.elementwise(function, x, y))


def power(x: Any, y: Any) -> Any:
    if type(y) is int and 0 < y <= 4:  # as a constant, it is multiplied out
        return dispatch.elementwise(maths.pow, x, options=(y,))
    return dispatch.elementwise(maths.pow, x, y)


def _is_basic(item: object) -> bool:
    if isinstance(item, slice):
        return all(bound is None or _is_position(bound) for bound in (item.start, item.stop, item.step))
    return item is None or item is Ellipsis or _is_position(item)


def _is_position(item: Any) -> bool:
    if isinstance(item, Tensor):
        return item._data is not None and not item.ndim and dtypes.is_integer(item.dtype)
    return type(item) is int or isinstance(item, np.integer)


def _with_ints(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*map(_with_ints, (item.start, item.stop, item.step)))
    return operator.index(item) if _is_position(item) else item


def _assigned(x: Tensor, key: Any, values: Any) -> Tensor:
    return x.at[key].set(values)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == dtypes.bool_


def _without_mask(item: Any) -> Any:
    """Its indices, whose number is then known to the program that writes a value at each."""
    return dispatch.call(compaction.nonzero, "dynamic", item) if _is_mask(item) and item.ndim else [item]


class Array(Tensor):
    """Either data in the host's memory, which nothing ever writes to, or a formula as any tensor is."""

    __slots__ = ("_data", "_device", "_formula")
    is_leaf = False  # assignment swaps the whole value
    _device: str
    _formula: Tensor | None  # for data, a leaf that is made when a formula first needs it

    def _tensor(self) -> Tensor:
        if self._formula is None:
            self._formula = leaf_of(Contents(np.asarray(self._data, order="C")))
        return self._formula

    def _become(self, other: Array) -> Self:
        self._data, self._formula = other._data, other._formula
        return self

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self._tensor().node

    @property
    def history(self) -> History:  # type: ignore[override]
        return self._tensor().history

    @property
    def shape(self) -> Shape:
        return (self.node if self._data is None else self._data).shape

    @property
    def dtype(self) -> DType:
        return (self.node if self._data is None else self._data).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def device(self) -> str:
        return self._device

    @property
    def T(self) -> Any:
        return dispatch.call(shapes.transpose, "view", self)

    @property
    def mT(self) -> Any:
        return dispatch.call(matrix_transpose, "view", self)

    def to_device(self, device: str, /, *, stream: Any = None) -> Array:
        """The same values. Functions of the result run on `device`."""
        return _made(device_named(device), self._data, self._formula)

    def numpy(
        self, *, device: str | None = None, optimize: bool = True, dims: Mapping[str, int] | None = None
    ) -> dtypes.Array:
        if self._data is not None:
            return np.array(self._data, order="C")
        return self._tensor().numpy(device=device or self._device, optimize=optimize, dims=dims)

    def __dlpack__(  # type: ignore[override]
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self.numpy(), max_version=max_version, dl_device=dl_device, copy=copy)

    def __bool__(self) -> bool:  # type: ignore[override]
        return bool(self.item())

    def __index__(self) -> int:
        if self.ndim or not dtypes.is_integer(self.dtype):
            raise DTypeError(f"an index is one integer, not {self.dtype}{self.shape}")
        return int(self)

    def __repr__(self) -> str:
        if self._data is None:
            return super().__repr__()
        return f"Array({np.array2string(self._data, separator=', ', prefix='Array(')}, dtype={self.dtype})"

    def __copy__(self) -> Array:
        return self.to_device(self._device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.__copy__()

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        return from_data, (self.numpy(),)

    def _checked(self, key: Any) -> tuple[Array, tuple[Any, ...]]:
        """The standard has its own error for a mask that does not fit, and any empty one fits."""
        items = tuple(map(_with_ints, key if isinstance(key, tuple) else [key]))
        if len(items) != 1 or not _is_mask(mask := items[0]):
            return self, items
        pairs = [pair for pair in zip(mask.shape, self.shape) if type(pair[0]) is type(pair[1]) is int]
        if mask.ndim > self.ndim or any(size not in (own, 0) for size, own in pairs):
            raise IndexRangeError(f"index: a mask of shape {mask.shape} does not fit {self.shape}")
        return self[tuple(map(slice, mask.shape))] if 0 in mask.shape else self, items

    def __getitem__(self, key: Any, /) -> Any:
        x, items = self._checked(key)
        if x._data is None or is_recording() or not all(map(_is_basic, items)):
            return dispatch.call(Tensor.__getitem__, "dynamic", x, tuple(map(_as_operand, items)))
        try:
            return holding(self._device, np.asarray(x._data[items]))
        except (IndexError, ValueError):
            return x._tensor()[items]  # it raises graphc's error

    def __setitem__(self, key: Any, value: Any, /) -> None:  # type: ignore[override]
        x, items = self._checked(key)
        if x is not self:  # nothing is selected
            return
        new = from_data(value, self.dtype, self._device, lossless=True) if _is_data(value) else value
        if np.ndim(new) and getattr(new, "_data", None) is not None and self._data is not None:
            items = tuple(index for item in items for index in _without_mask(item))
        if (
            self._data is None
            or getattr(new, "_data", None) is None
            or is_recording()
            or not all(map(_is_basic, items))
        ):
            self._become(dispatch.call(_assigned, "dynamic", self, tuple(map(_as_operand, items)), new))
            return
        data = self.numpy()
        try:
            data[items] = array_for(new._data, self.dtype, "the array")
        except (IndexError, ValueError):
            _assigned(self._tensor(), items, new)  # it raises graphc's error
            raise
        self._become(holding(self._device, data))

    def __pos__(self) -> Array:
        return self.__copy__()

    def __neg__(self) -> Any:
        return dispatch.elementwise(maths.negative, self)

    def __abs__(self) -> Any:
        return dispatch.elementwise(maths.abs, self)

    def __invert__(self) -> Any:
        return dispatch.elementwise(maths.invert, self)

    __hash__ = object.__hash__
    __eq__, __ne__ = _elementwise(maths.equal)[0], _elementwise(maths.not_equal)[0]
    __lt__, __gt__ = _elementwise(maths.less)[:2]
    __le__, __ge__ = _elementwise(maths.less_equal)[:2]
    __add__, __radd__, __iadd__ = _elementwise(maths.add)
    __sub__, __rsub__, __isub__ = _elementwise(maths.subtract)
    __mul__, __rmul__, __imul__ = _elementwise(maths.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _elementwise(maths.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _elementwise(meanings.floor_divide)
    __mod__, __rmod__, __imod__ = _elementwise(maths.remainder)
    __pow__, __rpow__, __ipow__ = _operators(power)
    __and__, __rand__, __iand__ = _elementwise(maths.bitwise_and)
    __or__, __ror__, __ior__ = _elementwise(maths.bitwise_or)
    __xor__, __rxor__, __ixor__ = _elementwise(maths.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _elementwise(maths.left_shift)
    __rshift__, __rrshift__, __irshift__ = _elementwise(maths.right_shift)
    __matmul__, __rmatmul__, __imatmul__ = _operators(
        lambda x, y: dispatch.call(products.matmul, "dynamic", x, y)
    )


def _is_data(value: object) -> bool:
    return isinstance(
        value, np.ndarray | np.generic | int | float | complex | list | tuple
    ) and not holds_formulas(value)


def _as_operand(item: Any) -> Any:
    """A list of indices is data, and no part of a program."""
    return from_data(item, None if item else dtypes.int64) if isinstance(item, list) else item


def device_named(name: object) -> str:
    return open_device(name).name  # type: ignore[arg-type]


def _made(device: str, data: dtypes.Array | None, formula: Tensor | None) -> Array:
    array = object.__new__(Array)
    array._device, array._data, array._formula = device, data, formula
    return array


def holding(device: str, data: dtypes.Array) -> Array:
    """Nothing may write to `data` from now on."""
    return _made(device, data, None)


def standing_for(device: str, formula: Tensor) -> Array:
    return _made(device, None, as_kind(Tensor, formula))


def from_data(
    data: object, dtype: DTypeLike | None = None, device: str | None = None, lossless: bool = False
) -> Array:
    """With a copy of it. If `lossless`, no float becomes an integer."""
    if dtype is None:
        array = natural_array(data, "asarray")
    else:
        array = (array_for if lossless else converted_array)(data, as_dtype(dtype), "asarray")
    return holding(device_named(device), np.array(array, order="C"))


def converted(x: Array, dtype: DType) -> Any:
    return x if x.dtype == dtype else dispatch.elementwise(maths.astype, x, options=(dtype,))
