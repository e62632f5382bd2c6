"""`Tensor`: a formula over leaves."""

from __future__ import annotations

import copy
import importlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from graphc.errors import ShapeError, UsageError
from graphc.ir import dtypes
from graphc.ir.dtypes import Array, DType, DTypeLike
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.origins import History
from graphc.ir.sources import LEAF
from graphc.symbolic import Dim, Shape, Size
from graphc.tensors import (
    activations,
    compaction,
    complex_maths,
    complex_parts,
    creation,
    cumulative,
    dlpack,
    habits,
    indexing,
    logarithms,
    maths,
    numpy_functions,
    products,
    reductions,
    scattering,
    shapes,
    sorting,
    trigonometry,
)
from graphc.tensors.data import array_for
from graphc.tensors.operands import Operand, as_int, as_kind, as_tensor, built, derived
from graphc.tensors.storage import Contents, Storage

if TYPE_CHECKING:
    from graphc.tensors.operands import ShapeLike

__all__ = [
    "DimScalar",
    "Parameter",
    "Tensor",
    "TensorRunner",
    "compaction",
    "complex_maths",
    "maths",
    "run_tensors_with",
    "scattering",
    "shapes",
    "trigonometry",
]

Operator = Callable[["Tensor", Operand], "Tensor"]


class TensorRunner(NamedTuple):
    """How tensors run themselves. Each takes a tensor, and `device`, `optimize` and `dims` by name."""

    retrieve: Callable[..., tuple[Array, ...]]
    realize: Callable[..., Tensor]


_runner: TensorRunner


def run_tensors_with(runner: TensorRunner) -> None:
    """Compiling comes later in the import order, so `program/` hands this over."""
    global _runner
    _runner = runner


def _operator(function: Callable[[Operand, Operand], Tensor], reflected: bool = False) -> Operator:
    def method(self: Tensor, other: Operand) -> Tensor:
        if other is None or isinstance(other, str):
            return NotImplemented  # type: ignore[no-any-return]
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(function: Callable[[Operand, Operand], Tensor]) -> tuple[Operator, Operator]:
    return _operator(function), _operator(function, reflected=True)


@habits.advises_on_attributes
class Tensor:
    """A formula over leaves. Building one computes nothing, and checks shapes and dtypes at once.

    Make one with `gc.input`, `gc.tensor` or any array function. Tensors hash by identity.
    """

    __slots__ = ("__weakref__", "history", "node")
    __array_ufunc__ = None  # so that an array on the left leaves the operator to us

    node: Node
    history: History  # the lines that built it
    _data: Array | None = None  # of an array of `graphc.array_api` that is no formula

    def __init__(self) -> None:
        raise UsageError("make a Tensor with gc.tensor(data) or gc.input(name, shape)")

    @property
    def shape(self) -> Shape:
        """The sizes of the axes: ints, and `Dim`s where they are dynamic."""
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        size = self.node.size
        return habits.ElementCount(size) if isinstance(size, int) else size

    @property
    def name(self) -> str | None:
        """An input's name; None for any other tensor."""
        return self.storage.name if self.is_leaf else None

    @property
    def is_leaf(self) -> bool:
        return self.node.op is LEAF

    @property
    def storage(self) -> Storage:
        if not self.is_leaf:
            raise UsageError(
                f"only a leaf has a value to write, and this tensor is the result of {self.node.op.name}; "
                "use gc.input, gc.tensor or gc.Parameter, or make it a leaf with realize()"
            )
        return self.node["storage"]  # type: ignore[no-any-return]

    @property
    def requires_grad(self) -> bool:
        """Whether optimizers train this leaf."""
        return self.is_leaf and self.storage.trainable

    @requires_grad.setter
    def requires_grad(self, trainable: bool) -> None:
        self.storage.trainable = bool(trainable)

    def set(self, data: object) -> Self:
        """Give this leaf a copy of `data`. Every program sees it from its next run, and none recompiles."""
        what = f"input '{self.storage.name}'" if self.storage.name else "set: the leaf"
        array = array_for(data, self.dtype, what, copy=True)
        fixed_sizes_differ = any(
            isinstance(own, int) and own != new for own, new in zip(self.shape, array.shape)
        )
        if array.ndim != self.ndim or fixed_sizes_differ:
            raise ShapeError(f"{what} has shape {self.shape}, but the value has shape {array.shape}")
        self.storage.write(Contents(array))
        return self

    def numpy(
        self, *, device: str | None = None, optimize: bool = True, dims: Mapping[str, int] | None = None
    ) -> Array:
        """Run the graph on the leaves' values of now. Each graph structure is compiled once."""
        return _runner.retrieve(self, device=device, optimize=optimize, dims=dims)[0]

    def realize(
        self, *, device: str | None = None, optimize: bool = True, dims: Mapping[str, int] | None = None
    ) -> Tensor:
        """Run now, wait, and return a new leaf of fixed shape on the device. Of a leaf, a snapshot."""
        return _runner.realize(self, device=device, optimize=optimize, dims=dims)

    def item(self) -> Any:
        """The value of a tensor with one element, as a Python number."""
        values = self.numpy()
        if values.size != 1:
            raise ShapeError(f"item: it needs one element, but the shape is {values.shape}")
        return values.item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    __array_function__ = numpy_functions.array_function

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """`graphc.array_api`, which is loaded when it is first asked for."""
        namespace = importlib.import_module("graphc.array_api")
        if api_version not in (None, *namespace.REVISIONS):
            raise ValueError(f"the array API's revisions are {namespace.REVISIONS}, not {api_version!r}")
        return namespace

    @property
    def device(self) -> str:
        """Where it runs unless another device is named."""
        return self.__array_namespace__().__array_namespace_info__().default_device()  # type: ignore[no-any-return]

    def __dlpack__(self, *, stream: Any = None, dl_device: Any = None, **options: Any) -> Any:
        if contents := self.storage.contents if self.is_leaf else None:
            memory, buffer = contents.original
            if memory.dlpack_device(buffer, dl_device):
                return memory.export(buffer, **options)
        return dlpack.export(self.numpy(), dl_device=dl_device, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if contents := self.storage.contents if self.is_leaf else None:
            memory, buffer = contents.original
            return memory.dlpack_device(buffer, None) or dlpack.HOST
        return dlpack.HOST

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        name = f"{self.name!r}, " if self.name else ""
        return f"{type(self).__name__}({name}shape={self.shape}, dtype={self.dtype})"

    def __str__(self) -> str:
        leaves = (node["storage"] for node in walk([self.node]) if node.op is LEAF)
        if not all(storage.contents or storage.random for storage in leaves):
            return repr(self)
        try:
            return str(self.numpy())
        except UsageError:  # a dim that only a call can give
            return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A leaf's copy has a value of its own, so a copied model shares no weights."""
        if not self.is_leaf:
            return self
        restore, arguments = self.__reduce__()
        return restore(*arguments[:-1], copy.deepcopy(self.storage, memo))

    def __copy__(self) -> Tensor:
        restore, arguments = self.__reduce__()
        return restore(*(copy.deepcopy(part) if isinstance(part, Storage) else part for part in arguments))

    def __reduce__(self) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        if not self.is_leaf or self.storage.random:
            raise UsageError("only leaves can be pickled, and this tensor is a formula; use realize() first")
        return _leaf_on, (type(self), self.shape, self.dtype, self.storage)

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "a Tensor has no truth value, since it is computed later; "
            "choose with gc.where(condition, a, b) or gc.cond, or run it now with .item()"
        )

    def __len__(self) -> int:
        if not self.shape:
            raise UsageError("a tensor without axes has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        return indexing.Selection(self, index).get()

    def __setitem__(self, index: Any, values: Any) -> NoReturn:
        raise UsageError("a Tensor cannot be changed in place; write x = x.at[index].set(values)")

    @property
    def at(self) -> indexing.At:
        """`x.at[index].set(values)` and `.add`, `.multiply`, `.max` and `.min` give a changed tensor."""
        return indexing.At(self)

    @property
    def T(self) -> Tensor:
        """All axes reversed, as NumPy's. `mT` swaps only the last two."""
        return shapes.transpose(self)

    @property
    def mT(self) -> Tensor:
        return shapes.swapaxes(self, -2, -1)

    @property
    def real(self) -> Tensor:
        return complex_parts.real(self)

    @property
    def imag(self) -> Tensor:
        return complex_parts.imag(self)

    def reshape(self, *shape: ShapeLike) -> Tensor:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]

    def ravel(self) -> Tensor:
        return shapes.flatten(self)

    def permute(self, *axes: Any) -> Tensor:
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def transpose(self, *axes: Any) -> Tensor:
        """NumPy's: the axes in the order given."""
        if len(axes) == 2:
            first, second = (as_int(axis, "transpose", "an axis") for axis in axes)
            if self.ndim != 2 or (first % 2, second % 2) == (0, 1):
                raise _TwoMeanings(
                    f"transpose{axes} swaps two axes in PyTorch, but lists all the axes in NumPy and here; "
                    f"use swapaxes{axes}, or pass the whole order as a tuple"
                )
        return self.permute(*axes)

    def split(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _TwoMeanings(
            "x.split(n) makes parts of size n in PyTorch, but n parts in NumPy; "
            "use gc.split(x, number_of_parts, axis) or gc.split(x, [indices], axis)"
        )

    def masked_fill(self, mask: Operand, value: Operand) -> Tensor:
        """`value` where `mask` is true."""
        return maths.where(mask, value, self)

    def __pos__(self) -> Tensor:
        return self

    def __divmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tensor, Tensor]:
        return maths.floor_divide(other, self), maths.remainder(other, self)

    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = maths.negative, maths.abs, maths.invert
    __eq__, __ne__ = _operator(maths.equal), _operator(maths.not_equal)  # type: ignore[assignment]
    __lt__, __gt__ = _operators(maths.less)
    __le__, __ge__ = _operators(maths.less_equal)
    __add__, __radd__ = _operators(maths.add)
    __sub__, __rsub__ = _operators(maths.subtract)
    __mul__, __rmul__ = _operators(maths.multiply)
    __truediv__, __rtruediv__ = _operators(maths.divide)
    __floordiv__, __rfloordiv__ = _operators(maths.floor_divide)
    __mod__, __rmod__ = _operators(maths.remainder)
    __pow__, __rpow__ = _operators(maths.pow)
    __and__, __rand__ = _operators(maths.bitwise_and)
    __or__, __ror__ = _operators(maths.bitwise_or)
    __xor__, __rxor__ = _operators(maths.bitwise_xor)
    __lshift__, __rlshift__ = _operators(maths.left_shift)
    __rshift__, __rrshift__ = _operators(maths.right_shift)
    __matmul__, __rmatmul__ = _operators(products.matmul)

    abs, sign, floor, ceil, round = maths.abs, maths.sign, maths.floor, maths.ceil, maths.round
    exp, expm1, log, log1p, sqrt, rsqrt = (
        maths.exp,
        maths.expm1,
        maths.log,
        maths.log1p,
        maths.sqrt,
        maths.rsqrt,
    )
    sin, cos, tanh, erf, sigmoid = maths.sin, maths.cos, maths.tanh, maths.erf, maths.sigmoid
    tan, sinh, cosh = trigonometry.tan, trigonometry.sinh, trigonometry.cosh
    arcsin, arccos, arctan = trigonometry.arcsin, trigonometry.arccos, trigonometry.arctan
    exp2, log2, log10, cumprod = logarithms.exp2, logarithms.log2, logarithms.log10, cumulative.cumprod
    pow, maximum, minimum, clip, clamp = maths.pow, maths.maximum, maths.minimum, maths.clip, maths.clip
    isnan, isinf, isfinite = maths.isnan, maths.isinf, maths.isfinite
    astype, bitcast, detach = maths.astype, maths.bitcast, maths.stop_gradient
    sum, prod, mean, var, std = (
        reductions.sum,
        reductions.prod,
        reductions.mean,
        reductions.var,
        reductions.std,
    )
    max, min, argmax, argmin = reductions.max, reductions.min, reductions.argmax, reductions.argmin
    any, all, cumsum, logsumexp = reductions.any, reductions.all, reductions.cumsum, reductions.logsumexp
    flatten, swapaxes, broadcast_to, flip = shapes.flatten, shapes.swapaxes, shapes.broadcast_to, shapes.flip
    squeeze, expand_dims, unsqueeze = shapes.squeeze, shapes.expand_dims, shapes.expand_dims
    tile, tril, triu, pad, chunk = shapes.tile, shapes.tril, shapes.triu, shapes.pad, shapes.chunk
    moveaxis = shapes.moveaxis
    take, take_along_axis, matmul = indexing.take, indexing.take_along_axis, products.matmul
    nonzero, conj = compaction.nonzero, complex_parts.conj
    sort, argsort, topk = sorting.sort, sorting.argsort, sorting.topk
    relu, gelu, silu = activations.relu, activations.gelu, activations.silu
    softmax, log_softmax = activations.softmax, activations.log_softmax


def _leaf_on(kind: type[Tensor], shape: Shape, dtype: DType, storage: Storage) -> Tensor:
    return as_kind(kind, built(LEAF(storage=storage, shape=shape, dtype=dtypes.as_dtype(dtype))))


def _leaf(
    kind: type[Tensor], shape: Shape, dtype: DType, name: str | None, value: Array | None, trainable: bool
) -> Tensor:
    """The pickles of release 0.2.0 name this."""
    storage = Storage(None if value is None else Contents(value), name=name)
    storage.trainable = trainable
    return _leaf_on(kind, shape, dtype, storage)


class _TwoMeanings(ShapeError, UsageError):
    """A call that NumPy and PyTorch read differently, so that either reading would surprise someone."""


class DimScalar(Tensor):
    """A value computed from dims and numbers alone, such as `seq ** -0.5`. It promotes as a number does."""

    __slots__ = ()


class Parameter(Tensor):
    """A trainable leaf holding a copy of `data`. Set `requires_grad = False` to freeze it."""

    __slots__ = ()

    def __init__(self, data: object, requires_grad: bool = True, *, dtype: DTypeLike | None = None) -> None:
        leaf = creation.tensor(data, dtype)
        self.node, self.history = leaf.node, leaf.history
        self.requires_grad = requires_grad and dtypes.is_inexact(self.dtype)


Dim.as_scalar = lambda size: derived(as_tensor(size, "dim"), size)
Dim.__call__ = habits.refuse_size_call  # type: ignore[method-assign]
