"""How a function on tensors becomes one on arrays: it runs at once on data, and else builds its formula."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, Literal

import numpy as np

from graphc.array_api import arrays
from graphc.errors import UsageError
from graphc.ir import dtypes
from graphc.ir.control import DEFINITIONS, walk_with_sizes
from graphc.ir.node import Node, is_recording
from graphc.ir.sources import LEAF
from graphc.program.implicit import retrieve
from graphc.symbolic import Dim, Evaluator
from graphc.tensors import Tensor
from graphc.tensors.data import converted_array
from graphc.tensors.operands import as_kind, as_tensor, fit, is_from_data, promoted, scalar_dtype
from graphc.tensors.storage import HOST
from graphc.transforms.jit import Jitted, jit

Function = Callable[..., Any]
# On data: one program for all sizes; one for each shape, where that is far simpler; or none, for a view.
Running = Literal["dynamic", "fixed", "view"]
_OPERAND = object()


def _template(value: Any, operands: list[Any]) -> Any:
    """`value` with tuples for lists, and with a mark for each array or dim, which goes to `operands`."""
    if isinstance(value, list | tuple):
        return tuple([_template(item, operands) for item in value])
    if isinstance(value, slice):
        return _Slice(_template((value.start, value.stop, value.step), operands))
    if not isinstance(value, Tensor | np.ndarray | Dim):
        return value
    operands.append(arrays.from_data(value) if isinstance(value, np.ndarray) else value)
    return _OPERAND


class _Slice(tuple[Any, ...]):
    """A slice cannot be hashed."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is _Slice and tuple.__eq__(self, other)


def _filled(template: Any, operands: Iterator[Any]) -> Any:
    if isinstance(template, tuple):
        items = tuple(_filled(item, operands) for item in template)
        return slice(*items) if isinstance(template, _Slice) else items
    return next(operands) if template is _OPERAND else template


def _applied(function: Function, template: Any, *operands: Any) -> Any:
    arguments, options = _filled(template, iter(operands))
    return function(*arguments, **dict(options))


@lru_cache(maxsize=4096)
def _jitted(function: Function, template: Hashable, device: str) -> Jitted:
    return jit(lambda *x: _applied(function, template, *x), device=device)  # type: ignore[no-any-return]


def _each(change: Function, result: Any) -> Any:
    if not isinstance(result, tuple | list):
        return change(result)
    return getattr(type(result), "_make", tuple)(map(change, result))


def _viewed(node: Node) -> dtypes.Array:
    if node.op is LEAF:
        return node["storage"].contents.on(HOST)  # type: ignore[no-any-return]
    return np.asarray(node.op.evaluate(node, [_viewed(node.inputs[0])], Evaluator({})))


def _with_known_sizes(device: str, x: Tensor) -> Tensor:
    """The standard's shapes hold ints. A size from data is one too, if no input decides it."""
    if is_recording() or not is_from_data(*x.shape):
        return x
    leaves = (node["storage"] for node in walk_with_sizes([x.node], DEFINITIONS.size_of) if node.op is LEAF)
    if any(leaf.name or leaf.random for leaf in leaves):
        return x
    shape = tuple(map(int, retrieve(*(as_tensor(size, "shape") for size in x.shape), device=device)))
    return fit(x, shape, f"an array was made with the shape {shape}, but its data now gives another")


def _device_of(operands: Sequence[Any]) -> str:
    devices = {x.device for x in operands if isinstance(x, arrays.Array)}
    if len(devices) > 1:
        raise UsageError(f"the arrays are on {' and '.join(sorted(devices))}; move one with to_device")
    return devices.pop() if devices else arrays.device_named(None)


def call(function: Function, running: Running, *arguments: Any, **options: Any) -> Any:
    operands: list[Any] = []
    template = _template((arguments, tuple(options.items())), operands)
    device, data = _device_of(operands), [getattr(x, "_data", None) for x in operands]
    is_data = not is_recording() and all(x is not None for x in data)
    if is_data and running == "dynamic":
        return _each(partial(arrays.holding, device), _jitted(function, template, device)(*data))
    # An array may be assigned to later, so no formula holds the object itself.
    plain = (as_kind(Tensor, x) if isinstance(x, arrays.Array) else x for x in operands)
    result = _applied(function, template, *plain)
    if not is_data:
        return _each(lambda x: arrays.standing_for(device, _with_known_sizes(device, x)), result)
    values = (
        _each(lambda x: _viewed(x.node), result) if running == "view" else retrieve(result, device=device)[0]
    )
    return _each(partial(arrays.holding, device), values)


def on_arrays(function: Any, running: Running = "dynamic") -> Function:
    return wraps(function)(lambda *arguments, **options: call(function, running, *arguments, **options))


for_each_shape, as_view = partial(on_arrays, running="fixed"), partial(on_arrays, running="view")


@lru_cache(maxsize=256)
def _dtype_beside(own: dtypes.DType, others: tuple[dtypes.DType, ...]) -> dtypes.DType:
    zeros = (np.zeros((), dtype) for dtype in others)
    return promoted("array_api", own.type(0), *zeros)[0].dtype


def elementwise(function: Function, *operands: Any, options: tuple[Any, ...] = ()) -> Any:
    """Numbers are passed to the program, and equal shapes are flattened, so that few programs serve all."""
    known = [x for x in operands if not isinstance(x, int | float | complex | np.number | np.bool_)]
    if is_recording() or any(getattr(x, "_data", None) is None for x in known):
        return call(function, "dynamic", *operands, *options)
    beside, device = tuple(x.dtype for x in known), _device_of(known)
    data: list[Any] = [
        x._data
        if isinstance(x, Tensor)
        else converted_array(x, _dtype_beside(scalar_dtype(x), beside), function.__name__)
        for x in operands
    ]
    template = ((_OPERAND,) * len(data) + options, ())
    shape, *others = {x.shape for x in data if x.ndim} or [()]
    if others:
        return arrays.holding(device, _jitted(function, template, device)(*data))
    flat = [x.reshape(-1) if x.shape == shape else x for x in data]
    return arrays.holding(device, _jitted(function, template, device)(*flat).reshape(shape))
