"""Values that are known at import: constants, and arithmetic on shapes.

Each ONNX op is written once, on tensors. Where one needs a value, such as Reshape's shape, the primitives
under that tensor are evaluated here. What depends on dims is an object array of formulas, with 0 and 1 for
bools and `_Ratio`s for floats.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphc.errors import ShapeError
from graphc.importing.refusals import DataDependentError, UnsupportedError
from graphc.ir import dtypes
from graphc.ir import elementwise as ew
from graphc.ir.control import DEFINITIONS, PLACEHOLDER, Control, walk_with_sizes
from graphc.ir.dtypes import Array
from graphc.ir.graph import postorder, walk
from graphc.ir.node import Node, Op
from graphc.ir.sources import FORMULA, LEAF, REQUIRE, constant, scalar_of
from graphc.ir.structured import GATHER, Composite, Reduce
from graphc.ir.views import CONCAT, View
from graphc.symbolic import Dim, Evaluator, Size, ceil_div, largest, nonnegative, smallest, variables
from graphc.tensors import Tensor, creation, shapes
from graphc.tensors.operands import built, distinct, leaf_of, scalar
from graphc.tensors.storage import HOST, Contents
from graphc.weak import WeakKeys

# Later opsets turned many attributes into inputs, so an op may get either.
Given: TypeAlias = "Tensor | Sequence[Any] | float | None"

_LARGEST_EVALUATED, _LARGEST_FOLDED = 1 << 16, 64
_values: WeakKeys[Node, Array | None] = WeakKeys()
# Leaves that may be written after the import, each with whether an op may yet pin it to its value.
_variables: WeakKeys[Node, bool] = WeakKeys()
_pinned: WeakKeys[Node, None] = WeakKeys()
_literals: WeakKeys[Node, None] = WeakKeys()


class _NoFormula(Exception):
    """The value depends on dims in a way that integer formulas cannot follow."""


class _Ratio(NamedTuple):
    top: Size
    bottom: Size


def _exact(value: Any) -> _Ratio:
    """A float that no rounding has touched: a formula over a small power of two."""
    if not isinstance(value, _Ratio) and math.isfinite(value):
        value = _Ratio(*float(value).as_integer_ratio())
    if not isinstance(value, _Ratio) or not isinstance(value.bottom, int) or 1024 % value.bottom:
        raise _NoFormula
    return value


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio:
    if b.top == 0 or not nonnegative(b.top):
        raise _NoFormula
    return _Ratio(a.top * b.bottom, a.bottom * b.top)


def _is_positive(size: Size) -> Size:
    return smallest(largest(size, 0), 1)


def _differ(a: Size, b: Size) -> Size:
    return _is_positive(a - b) + _is_positive(b - a)


_ON_SIZES: dict[Op, Callable[..., Size]] = {
    ew.NEGATIVE: operator.neg,
    ew.ABS: abs,
    ew.ADD: operator.add,
    ew.SUBTRACT: operator.sub,
    ew.MULTIPLY: operator.mul,
    ew.FLOOR_DIVIDE: lambda a, b: 0 if b == 0 else a // b,
    ew.REMAINDER: lambda a, b: 0 if b == 0 else a % b,
    ew.MINIMUM: smallest,
    ew.MAXIMUM: largest,
    ew.EQUAL: lambda a, b: 1 - _differ(a, b),
    ew.NOT_EQUAL: _differ,
    ew.LESS: lambda a, b: _is_positive(b - a),
    ew.LESS_EQUAL: lambda a, b: 1 - _is_positive(a - b),
    ew.WHERE: lambda condition, a, b: b + condition * (a - b),
}
_ON_TRUTHS: dict[Op, Callable[..., Size]] = {
    **_ON_SIZES,
    ew.INVERT: lambda a: 1 - a,
    ew.AND: smallest,
    ew.OR: largest,
    ew.XOR: _differ,
}
_ON_RATIOS: dict[Op, Callable[[_Ratio, _Ratio], _Ratio]] = {
    ew.ADD: lambda a, b: _Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    ew.SUBTRACT: lambda a, b: _Ratio(a.top * b.bottom - b.top * a.bottom, a.bottom * b.bottom),
    ew.MULTIPLY: lambda a, b: _Ratio(a.top * b.top, a.bottom * b.bottom),
    ew.DIVIDE: _quotient,
}


def _converted(value: Any, node: Node) -> Any:
    if node.dtype.itemsize < 4 and node.dtype != dtypes.bool_:
        raise _NoFormula  # a size need not fit
    if not dtypes.is_float(node.inputs[0].dtype):
        if dtypes.is_float(node.dtype):
            return _Ratio(value, 1)
        return _differ(value, 0) if node.dtype == dtypes.bool_ else value
    if dtypes.is_float(node.dtype):
        return value
    top, bottom = value if isinstance(value, _Ratio) else _exact(value)
    if node.dtype == dtypes.bool_:
        return _differ(top, 0)
    return largest(top, 0) // bottom - largest(-top, 0) // bottom


def _element(op: Op, node: Node, *operands: Any) -> Any:
    dtype = node.inputs[-1].dtype
    operands = tuple(int(value) if isinstance(value, bool) else value for value in operands)
    if op is ew.CAST:
        return _converted(operands[0], node)
    if not dtypes.is_float(dtype):
        table = _ON_TRUTHS if dtype == dtypes.bool_ else _ON_SIZES
        if op in table:
            return table[op](*operands)
    elif op in _ON_RATIOS:
        return _ON_RATIOS[op](*map(_exact, operands))
    elif op in (ew.FLOOR, ew.CEIL):
        top, bottom = operands[0] if isinstance(operands[0], _Ratio) else _exact(operands[0])
        return _Ratio(top // bottom if op is ew.FLOOR else ceil_div(top, bottom), 1)
    raise _NoFormula


def _formulas(items: Iterable[Any], node: Node) -> Array:
    """An object array; or an ordinary one, if no dim is left."""
    array = np.fromiter(items, object)
    parts = (part for item in array for part in (item if isinstance(item, _Ratio) else (item,)))
    if not any(isinstance(part, Dim) for part in parts):
        numbers = [item.top / item.bottom if isinstance(item, _Ratio) else item for item in array]
        array = np.array(numbers).astype(node.dtype)
    return array.reshape(node.shape)


def _symbolically(node: Node, values: list[Array]) -> Array:
    op = node.op
    if isinstance(op, View) or op in (CONCAT, REQUIRE):
        return _formulas(op.evaluate(node, values, Evaluator({})).flat, node)
    if op is GATHER and all(index.dtype != object for index in values[1:]):
        return _formulas(values[0][(slice(None),) * node["axis"] + (*values[1:], ...)].flat, node)
    if isinstance(op, Reduce):
        rows = np.moveaxis(values[0], node["axes"], range(len(node["axes"]))).reshape(-1, int(node.size)).T
        return _formulas(
            (functools.reduce(functools.partial(_element, op.combine, node), x) for x in rows), node
        )
    if isinstance(op, ew.Elementwise):
        return _formulas(
            (_element(op, node, *x) for x in zip(*(v.astype(object).flat for v in values))), node
        )
    raise _NoFormula


def _is_within_reach(node: Node) -> bool:
    return not node.formulas and int(node.size) <= _LARGEST_EVALUATED


def _evaluated(node: Node) -> Array | None:
    if node.op is LEAF:
        storage = node["storage"]
        return None if storage.name or storage.random else storage.contents.on(HOST)
    if node.op is FORMULA:
        return _formulas([node["formula"]], node)
    if not _is_within_reach(node) or node.op is PLACEHOLDER or isinstance(node.op, Control):
        return None
    values = [value for source in node.inputs if (value := _values[source]) is not None]
    if len(values) < len(node.inputs):
        return None
    if isinstance(node.op, Composite):
        return _value(node.op.body(node))
    if any(value.dtype == object for value in values):
        try:
            return _symbolically(node, values)
        except _NoFormula:
            return None
    if node.op is ew.CHECK_INDEX and np.any((values[0] >= node["size"]) | (values[0] < -node["size"])):
        return None  # the run reports it
    with np.errstate(all="ignore"):
        return np.asarray(node.op.evaluate(node, values, Evaluator({})))


def _value(root: Node) -> Array | None:
    for node in postorder([root], lambda n: n.inputs if n not in _values and _is_within_reach(n) else ()):
        if node not in _values:
            _values[node] = _evaluated(node)
    return _values[root]


def stored(x: Tensor) -> Array:
    """The value of a float initializer, without a copy."""
    return x.node["storage"].contents.on(HOST) if x.is_leaf else scalar_of(x.node).reshape((1,) * x.ndim)


def hold_back(weights: Iterable[Tensor]) -> None:
    """Nothing is folded from these leaves, unless an op cannot do without their values."""
    for x in weights:
        _variables[x.node] = True


def never_fold(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The user's tensors, which may be written or differentiated. They may hold an import's constants."""
    for node in walk(x.node for x in tensors.values()):
        if node.op is LEAF and node not in _pinned and (node in _variables or node not in _literals):
            _variables[node], _values[node] = False, None
    opaque = {
        name: distinct(x) for name, x in tensors.items() if dtypes.is_float(x.dtype) and known(x) is not None
    }
    for x in opaque.values():
        _values[x.node] = None
    return {**tensors, **opaque}


def is_pinned(x: Tensor) -> bool:
    return x.node in _pinned


def _variables_under(x: Tensor) -> list[Node]:
    """The weights, and the initializers that a call may replace."""
    leaves = (node for node in walk([x.node]) if node.op is LEAF and node not in _pinned)
    return [node for node in leaves if node in _variables or node["storage"].default_for]


def known(x: Tensor) -> Array | None:
    """The value of `x`, if that depends on constants and dims alone."""
    value = _value(x.node)
    return None if value is None or _variables_under(x) else value


def pinned(x: Tensor) -> Array | None:
    """`known`, for an op that cannot do without: the initializers that it reads become constants."""
    if (value := _value(x.node)) is None:
        return None
    leaves = _variables_under(x)
    if any(_variables.get(leaf) is False for leaf in leaves):
        return None
    for leaf in leaves:
        leaf["storage"].default_for = _pinned[leaf] = None
    return value


def fixed(x: Tensor) -> Array | None:
    """The value of `x`, if that depends on constants alone."""
    value = known(x)
    return None if value is None or value.dtype == object else value


def literal(array: Array, copy: bool = True) -> Tensor:
    """A leaf; but one number, a long run of one integer or a long range is a formula that rules can read."""
    is_long = array.size > _LARGEST_FOLDED and array.dtype in (dtypes.bool_, dtypes.int64)
    if array.size == 1 or (is_long and array.min() == array.max()):
        return built(constant(array.flat[0], dtypes.as_dtype(array.dtype), array.shape))
    if is_long and array.flat[-1] == array.size - 1 and np.array_equal(array.ravel(), np.arange(array.size)):
        return creation.iota(array.size).reshape(array.shape)
    leaf = creation.tensor(array) if copy else leaf_of(Contents(array))
    _literals[leaf.node] = None
    return leaf


def from_sizes(sizes: Iterable[Size]) -> Tensor:
    parts = [scalar(size, dtypes.int64, "Shape") for size in sizes]
    return shapes.stack(parts) if parts else creation.zeros(0, dtypes.int64)


def folded(x: Tensor) -> Tensor:
    """A small tensor without the steps that led to it, if its value is known."""
    if not x.node.inputs or not isinstance(x.size, int) or x.size > _LARGEST_FOLDED:
        return x
    value = known(x)
    if value is None or (value.dtype == object and x.dtype != dtypes.int64):
        return x
    return from_sizes(value.flat).reshape(x.shape) if value.dtype == object else literal(value)


def dependence_on(x: Tensor, what: str) -> UnsupportedError:
    """The refusal for a `what` that must be known at import, and is not."""
    nodes = walk_with_sizes([x.node], DEFINITIONS.size_of)
    leaves = [node["storage"] for node in nodes if node.op is LEAF]
    if inputs := [storage.name for storage in leaves if storage.name]:
        names = ", ".join(map(repr, inputs[:4])) + ", ..." * (len(inputs) > 4)
        return DataDependentError(f"the {what} must be known at load, but depends on data ({names})", inputs)
    if any(_variables.get(node) is False for node in nodes):
        return DataDependentError(f"the {what} must be known at load, but depends on a given tensor")
    if any(storage.random for storage in leaves):
        return DataDependentError(f"the {what} must be known at load, but depends on random data")
    if any(node.op is PLACEHOLDER or isinstance(node.op, Control) for node in nodes):
        return DataDependentError(f"the {what} must be known at load, but depends on a loop or a branch")
    if dims := variables(*(formula for node in nodes for formula in node.formulas)):
        names = ", ".join(sorted(repr(str(name)) for name in dims))
        return UnsupportedError(
            f"the {what} must be fixed, but depends on {names}; give load their dims=", ()
        )
    return UnsupportedError(f"the {what} is made by too large a computation, or by an index out of range")


def _listed(given: Given, what: str, allowed: tuple[type, ...]) -> list[Any]:
    if not isinstance(given, Tensor):
        return [] if given is None else list(given) if isinstance(given, Sequence) else [given]
    value = pinned(given)
    if value is None or not all(isinstance(item, allowed) for item in value.ravel().tolist()):
        raise dependence_on(given, what)
    return value.ravel().tolist()


def numbers(given: Given, what: str) -> list[Any]:
    return _listed(given, what, (int, float))


def sizes(given: Given, what: str) -> list[Size]:
    return [item if isinstance(item, Dim) else int(item) for item in _listed(given, what, (int, float, Dim))]


def _only(items: list[Any], what: str) -> Any:
    if len(items) != 1:
        raise ShapeError(f"the {what} must be one value, not {len(items)}")
    return items[0]


def number(given: Given, what: str) -> Any:
    return _only(numbers(given, what), what)


def size(given: Given, what: str) -> Size:
    return _only(sizes(given, what), what)  # type: ignore[no-any-return]


def fixed_size(size: Size, what: str) -> int:
    """Refuses a size that depends on dims."""
    return int(number(from_sizes([size]), what))
