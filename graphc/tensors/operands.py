"""What every array function does first: make tensors of its operands, and agree on dtype and shape."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, Unpack

import numpy as np

from graphc.errors import DTypeError, GraphcError, ShapeError
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.control import DEFINITIONS, deep_walk
from graphc.ir.dtypes import Array, DType
from graphc.ir.graph import walk
from graphc.ir.node import FOLLOWED, Fields, Node, Op
from graphc.ir.origins import History, Origins, callers_origin, history_of, origins_in
from graphc.ir.sources import CONSTANT, FORMULA, IOTA, LEAF, REQUIRE, constant, value_of
from graphc.ir.structured import DISTINCT, GATHER, Composite
from graphc.ir.views import BROADCAST, CONCAT, RELABEL
from graphc.symbolic import Dim, Requirement, Shape, Size, at_most, dim, largest, smallest, variables
from graphc.tensors import core
from graphc.tensors.broadcasting import common_size, dims_stretch
from graphc.tensors.data import as_double, converted_array, is_python_data, natural_array
from graphc.tensors.storage import Contents, Storage

if TYPE_CHECKING:
    from graphc.tensors.core import Tensor

Scalar: TypeAlias = "complex | Dim | np.generic"
Operand: TypeAlias = "Tensor | Scalar | Array | Sequence[Any]"
ShapeLike: TypeAlias = "Size | str | Sequence[Size | str]"
Axes: TypeAlias = "int | Sequence[int] | None"


_ON_SIZES: dict[Op, Callable[..., Size]] = {
    ew.NEGATIVE: operator.neg,
    ew.ADD: operator.add,
    ew.SUBTRACT: operator.sub,
    ew.MULTIPLY: operator.mul,
    ew.FLOOR_DIVIDE: operator.floordiv,
    ew.REMAINDER: operator.mod,
    ew.MINIMUM: smallest,
    ew.MAXIMUM: largest,
}
_serials = itertools.count()


Kind = TypeVar("Kind", bound="Tensor")


def wrap(node: Node, history: History = None) -> Tensor:
    """A node that exists already. The `history` of a tensor that it is part of tells its lines."""
    tensor = object.__new__(core.Tensor)
    tensor.node, tensor.history = node, history
    return tensor


def as_kind(kind: type[Kind], x: Tensor) -> Kind:
    """The same formula, as a subclass of `Tensor`."""
    tensor = object.__new__(kind)
    tensor.node, tensor.history = x.node, x.history
    return tensor


def as_parameter(leaf: Tensor) -> core.Parameter:
    parameter = as_kind(core.Parameter, leaf)
    parameter.requires_grad = True
    return parameter


def built(source: Node) -> Tensor:
    """A node without inputs that the user's line is building."""
    return wrap(source, history_of(source, ()))


def apply(op: Op, *inputs: Tensor, **attributes: Any) -> Tensor:
    node = op(*[tensor.node for tensor in inputs], **attributes)
    return wrap(node, history_of(node, [tensor.history for tensor in inputs]))


def origins_of(tensors: Iterable[Tensor]) -> Origins:
    return DEFINITIONS.with_lines(origins_in(tensor.history for tensor in tensors))


def rebuilt(sources: Sequence[Tensor], work: Callable[[], Sequence[Node]]) -> list[Tensor]:
    """The nodes that `work` makes of those under `sources`, as tensors that keep the sources' lines."""
    if FOLLOWED.get() is not None:
        return list(map(wrap, work()))
    origins = Origins(known := origins_of(sources))
    roots = origins.following(work, otherwise=callers_origin())
    added = origins.only(node for node in deep_walk(roots, stop=known) if node not in known)
    history = added.as_history(tensor.history for tensor in sources)
    return [wrap(root, history) for root in roots]


def composite(**fields: Unpack[Fields]) -> Callable[[Callable[..., Tensor]], Composite]:
    """Make an op of a function on tensors. Its caller has checked the arguments: a body requires nothing."""
    return lambda body: Composite(
        body.__name__.strip("_").lower(),
        lambda *inputs, **attributes: body(*map(wrap, inputs), **attributes).node,
        **fields,
    )


def before_broadcast(node: Node) -> Node:
    return node.inputs[0] if node.op is BROADCAST else node


def number_or_node(node: Node) -> Any:
    """An operand as it was given."""
    return value_of(node) if node.op is CONSTANT else before_broadcast(node)


def distinct(x: Tensor) -> Tensor:
    """`x` as a tensor that `grad` tells from every other. Equal formulas are otherwise one node."""
    return apply(DISTINCT, x, serial=next(_serials)) if dtypes.is_inexact(x.dtype) else x


def leaf_of(contents: Contents) -> Tensor:
    return built(LEAF(storage=Storage(contents), shape=contents.shape, dtype=contents.dtype))


def is_scalar(value: object) -> bool:
    """Whether `value` takes its dtype from the tensor that it meets."""
    return isinstance(value, int | float | complex | Dim | np.generic)


def derived(result: Tensor, *operands: object) -> Tensor:
    """`result`, which like a number takes other tensors' dtypes if it was computed from dims alone."""
    from_dims = any(isinstance(value, Dim | core.DimScalar) for value in operands)
    if not from_dims or not all(is_scalar(value) or isinstance(value, core.DimScalar) for value in operands):
        return result
    return as_kind(core.DimScalar, result)


def scalar_dtype(value: object) -> DType:
    """The dtype of a scalar that meets no tensor."""
    if isinstance(value, bool | np.bool_):
        return dtypes.bool_
    if isinstance(value, complex | np.complexfloating):
        return dtypes.complex64
    return dtypes.int64 if isinstance(value, int | Dim | np.integer) else dtypes.float32


def scalar(value: Any, dtype: DType, op: str) -> Tensor:
    """A number or a `Dim` as a tensor of `dtype`, which must be able to hold it."""
    low, high = dtypes.limits(dtype)

    def complaint() -> str:  # NumPy is slow to spell a dtype
        return f"{op}: {value} does not fit in {dtype}"

    if isinstance(value, Dim):
        result = cast(built(FORMULA(formula=value)), dtype)
        if dtypes.is_integer(dtype) and dtype != dtypes.int64:
            result = require(result, int(low), "<=", value, complaint(), DTypeError)
            result = require(result, value, "<=", int(high), complaint(), DTypeError)
        return result
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, complex) and dtypes.is_complex(dtype):
        return built(constant(number, dtype))
    if not isinstance(number, int | float):
        raise DTypeError(f"{op}: expected a real number, but got {value!r}")
    if dtypes.is_integer(dtype) and not low <= number <= high:
        raise DTypeError(complaint())
    return built(constant(as_double(number, op) if dtypes.is_inexact(dtype) else number, dtype))


def holds_formulas(value: object) -> bool:
    """Whether there is a tensor or a dim in a list, at any depth. NumPy would read such a tensor's value."""
    if not isinstance(value, list | tuple):
        return False
    kinds = set(map(type, value))
    if any(issubclass(kind, core.Tensor | Dim) for kind in kinds):
        return True
    return any(issubclass(kind, list | tuple) for kind in kinds) and any(map(holds_formulas, value))


def as_tensor(value: Operand, op: str, beside: DType | None = None) -> Tensor:
    """Python's floats are float32, or take the float dtype that they will stand `beside`."""
    if isinstance(value, core.Tensor):
        return value
    if is_scalar(value):
        own = scalar_dtype(value)
        is_double = beside is not None and dtypes.real_of(beside) == dtypes.float64 and dtypes.is_inexact(own)
        return scalar(value, dtypes.promote(own, dtypes.float64) if is_double else own, op)
    if holds_formulas(value):
        return core.shapes.stack(value)  # type: ignore[arg-type]
    return leaf_of(Contents(np.array(natural_array(value, op, beside), order="C")))


def converted(value: Operand, dtype: DType, op: str) -> Tensor:
    """`value` converted to `dtype`, which must be able to hold it if it is Python's ints or a dim."""
    value = size_if_formula(value)
    if is_scalar(value):
        return scalar(value, dtype, op)
    if is_python_data(value) and not holds_formulas(value):
        return leaf_of(Contents(np.array(converted_array(value, dtype, op), order="C")))
    return cast(as_tensor(value, op, dtype), dtype)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else apply(ew.CAST, x, dtype=dtype)


def as_float(value: Operand, op: str) -> Tensor:
    x = as_tensor(value, op)
    return x if dtypes.is_inexact(x.dtype) else cast(x, dtypes.float32)


def widen(x: Tensor) -> Tensor:
    """A 16-bit float as float32; anything else as it is."""
    return cast(x, dtypes.working(x.dtype))


def _widest_float(values: Iterable[Operand]) -> DType | None:
    """The common float dtype of the tensors and arrays among `values`, if there is one."""
    found = [value.dtype for value in values if isinstance(value, core.Tensor | np.ndarray)]
    floats = [dtype for dtype in found if dtype in dtypes.FLOATS + dtypes.COMPLEX]
    return reduce(dtypes.promote, floats) if floats else None


def promoted(op: str, *values: Operand, floating: bool = False) -> list[Tensor]:
    """`values` as tensors of their common dtype, which with `floating` is a float or complex."""
    plain = [value for value in values if type(value) is core.Tensor]
    kinds = {tensor.node.dtype for tensor in plain}
    if len(plain) == len(values) and len(kinds) == 1 and (not floating or dtypes.is_inexact(*kinds)):
        return plain
    beside = _widest_float(values) if any(isinstance(value, list | tuple) for value in values) else None
    tensors = [None if is_scalar(value) else as_tensor(value, op, beside) for value in values]
    common = dtypes.bool_
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, core.DimScalar):
            if floating and not dtypes.is_inexact(tensor.dtype):
                continue
            try:
                common = dtypes.promote(common, tensor.dtype)
            except DTypeError as error:
                raise DTypeError(f"{op}: {error}") from None
    weak = [tensor.dtype for tensor in tensors if isinstance(tensor, core.DimScalar)]
    for own in (*weak, *(scalar_dtype(value) for value in values if is_scalar(value))):
        if common == dtypes.bool_ or (dtypes.is_inexact(own) and not dtypes.is_inexact(common)):
            common = own
        elif dtypes.is_complex(own):
            common = dtypes.complex_of(common)
    if floating and not dtypes.is_inexact(common):
        common = dtypes.float32
    if weak and dtypes.is_integer(common) and common != dtypes.int64:
        tensors = [
            converted(tensor, common, op) if isinstance(tensor, core.DimScalar) else tensor
            for tensor in tensors
        ]
    return [scalar(v, common, op) if t is None else cast(t, common) for v, t in zip(values, tensors)]


def require(
    x: Tensor,
    left: Size,
    relation: Literal["==", "<="],
    right: Size,
    complaint: str,
    error: type[GraphcError] = ShapeError,
) -> Tensor:
    """`x`, on a condition that fails now if it can never hold, and is otherwise checked before launch."""
    requirement = Requirement(left, relation, right, complaint, error)
    return apply(REQUIRE, x, requirement=requirement) if requirement.is_open() else x


def require_step(x: Tensor, step: Size, op: str) -> Tensor:
    """A dynamic step goes forwards, unless it is negative or 0 at every size."""
    complaint = f"{op}: the step {step} must not be 0, nor change its sign with the sizes"
    return require(x, 1, "<=", -step if at_most(step, 0) else step, complaint)


def fit(x: Tensor, shape: Shape, complaint: str) -> Tensor:
    """`x` under `shape`, whose sizes must equal its own."""
    if x.shape == shape:
        return x
    if x.ndim != len(shape):
        raise ShapeError(complaint)
    for own, wanted in zip(x.shape, shape):
        x = require(x, own, "==", wanted, complaint)
    return apply(RELABEL, x, shape=shape)


def simplest(sizes: Iterable[Size]) -> Size:
    """Of sizes that must be equal, the one to go on with: a number, or else the shortest formula."""
    return min(sizes, key=lambda size: (isinstance(size, Dim), len(str(size)), str(size)))


def _is_single(size: Size) -> bool:
    """Whether it is 1 unless it is empty, as `x[:1]` and `x[-1:]` of a dynamic axis are."""
    return isinstance(size, Dim) and at_most(size, 1)


def _stretched_size(sizes: Iterable[Size]) -> Size:
    others = {size for size in sizes if size != 1}
    if len(others) > 1 and dims_stretch() and all(isinstance(size, Dim) for size in others):
        return common_size(others)
    return simplest({size for size in others if not _is_single(size)} or others or {1})


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that `shapes` broadcast to. A dim that may be more than 1 never stretches."""
    if len(with_axes := set(shapes) - {()}) == 1:
        return with_axes.pop()
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(map(_stretched_size, columns))


def stretch(x: Tensor, shape: Shape, complaint: str) -> Tensor:
    """`x` broadcast to `shape`."""
    if x.shape == shape:
        return x
    if x.ndim > len(shape):
        raise ShapeError(complaint)
    wanted = shape[len(shape) - x.ndim :]
    for axis, (own, size) in enumerate(zip(x.shape, wanted)):
        if dims_stretch() and isinstance(own, Dim) and size not in (1, own):
            x = require(x, (own - 1) * (own - size), "==", 0, complaint)
            last = stretch(scalar(own - 1, dtypes.int64, "broadcast"), (size,), complaint)
            x = apply(GATHER, x, apply(ew.MINIMUM, built(IOTA(size=size)), last), axis=axis)
        elif _is_single(own) and not at_most(size, 1):
            # The filler makes the size the number 1. It exists only where the result is empty.
            filler = constant(0, x.dtype, (*x.shape[:axis], 1 - own, *x.shape[axis + 1 :]))
            x = apply(CONCAT, require(x, smallest(size, 1), "<=", own, complaint), built(filler), axis=axis)
    x = fit(x, tuple(1 if own == 1 else size for own, size in zip(x.shape, wanted)), complaint)
    if x.shape == shape:
        return x
    if x.node.op is CONSTANT:
        return built(CONSTANT(bits=x.node["bits"], shape=shape, dtype=x.dtype))
    return apply(BROADCAST, x, shape=shape)


def broadcast(op: str, *tensors: Tensor) -> list[Tensor]:
    shapes = [tensor.shape for tensor in tensors]
    if len(set(shapes)) == 1:
        return list(tensors)
    shape = common_shape(shapes)
    complaint = f"{op}: shapes do not broadcast: {' and '.join(map(str, shapes))}"
    return [stretch(tensor, shape, complaint) for tensor in tensors]


def as_int(value: object, op: str, what: str) -> int:
    try:
        return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise DTypeError(f"{op}: {what} must be an integer, not {value!r}") from None


def size_if_formula(value: object) -> Any:
    """A tensor such as `gc.minimum(seq, 512)` as the size that it is; anything else unchanged."""
    if not isinstance(value, core.DimScalar):
        return value
    sizes: dict[Node, Size] = {}
    for node in walk([value.node]):
        if node.dtype != dtypes.int64 or node.op not in (FORMULA, CONSTANT, *_ON_SIZES):
            return value
        if node.inputs:
            sizes[node] = _ON_SIZES[node.op](*(sizes[source] for source in node.inputs))
        else:
            sizes[node] = node["formula"] if node.op is FORMULA else value_of(node)
    return sizes[value.node]


def is_computed(value: object) -> bool:
    """Whether it is a tensor, and more than a formula in the dims."""
    return isinstance(size_if_formula(value), core.Tensor)


def as_int64(x: Tensor) -> Tensor:
    """The largest unsigned values stay large, and do not pass for small negative ones."""
    return cast(core.maths.minimum(x, 2**63 - 1) if x.dtype == dtypes.uint64 else x, dtypes.int64)


def integer_scalar(value: Any, op: str, what: str) -> Tensor:
    x = value if isinstance(value, core.Tensor) else as_tensor(as_size(value, op), op)
    if not dtypes.is_integer(x.dtype):
        raise DTypeError(f"{op}: {what} must be an integer, not {value!r}")
    if x.ndim:
        raise ShapeError(f"{op}: {what} must be one integer, but its shape is {x.shape}")
    return as_int64(x)


def size_from_data(count: Tensor, op: str, most: Size | None = None) -> Dim:
    """The dim whose value a run reads from the integer scalar `count`, which is at most `most`."""
    count = integer_scalar(count, op, "a size") + 0  # a node of its own, which tells in which body it is read
    return DEFINITIONS.dim_for(count.node, op, most, count.history, callers_origin())


def is_from_data(*sizes: Size) -> bool:
    return any(map(DEFINITIONS.defines, variables(*sizes)))


def as_size(value: object, op: str) -> Size:
    if isinstance(value, str):
        return dim(value)
    value = size_if_formula(value)
    if isinstance(value, core.Tensor):
        return size_from_data(value, op)
    return value if isinstance(value, Dim) else as_int(value, op, "a size")


def as_offset(value: object, op: str) -> Size | Tensor:
    """An integer that decides no shape, so that no run waits for it."""
    return integer_scalar(value, op, "an offset") if is_computed(value) else as_size(value, op)


def as_sizes(sizes: object, op: str) -> Shape:
    many = isinstance(sizes, list | tuple) or (isinstance(sizes, np.ndarray | core.Tensor) and sizes.ndim > 0)
    return tuple(as_size(size, op) for size in (sizes if many else [sizes]))  # type: ignore[attr-defined]


def as_shape(shape: object, op: str) -> Shape:
    sizes = as_sizes(shape, op)
    for size in sizes:
        Requirement(0, "<=", size, f"{op}: the shape {sizes} has a negative size").is_open()
    return sizes


def as_axis(axis: object, rank: int, op: str) -> int:
    number = as_int(axis, op, "an axis")
    if not -rank <= number < rank:
        raise ShapeError(f"{op}: axis {number} is out of range for {rank} axes")
    return number % rank


def as_axes(axes: Axes, rank: int, op: str) -> tuple[int, ...]:
    """Distinct axes, in the order given. None means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank, op) for axis in (axes if isinstance(axes, Iterable) else [axes]))
    if len(set(found)) < len(found):
        raise ShapeError(f"{op}: an axis is repeated in {axes}")
    return found
