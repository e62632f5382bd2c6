"""NumPy's functions on tensors. Those that need values run the graph, and give arrays."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphc.ir import dtypes
from graphc.ir.elementwise import STOP_GRADIENT
from graphc.ir.graph import postorder
from graphc.ir.node import Node
from graphc.ir.sources import EFFECT, LEAF, SHAPED_BY
from graphc.tensors import core

_SHAPE_READERS = (np.empty_like, np.zeros_like, np.ones_like, np.full_like)


def _flattened(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flattened(item)
    else:
        yield value


def _with_values(argument: Any) -> Any:
    if isinstance(argument, core.Tensor):
        array = argument.numpy()
        array.flags.writeable = False  # a write to this copy would be lost
        return array
    return type(argument)(map(_with_values, argument)) if type(argument) in (list, tuple) else argument


def _differentiable_inputs(node: Node) -> Sequence[Node]:
    if node.op is STOP_GRADIENT or not dtypes.is_inexact(node.dtype):
        return ()
    return node.inputs[:1] if node.op in (SHAPED_BY, EFFECT) else node.inputs


def _cuts_a_gradient(arguments: object, result: object) -> bool:
    arrays = (item for item in _flattened(result) if isinstance(item, np.ndarray | np.generic))
    if not any(array.dtype.kind == "c" or array.dtype in dtypes.FLOATS for array in arrays):
        return False
    roots = [item.node for item in _flattened(arguments) if isinstance(item, core.Tensor)]
    return any(
        node.op is LEAF and node["storage"].trainable for node in postorder(roots, _differentiable_inputs)
    )


def array_function(
    self: core.Tensor,
    function: Callable[..., Any],
    types: Collection[type],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """`Tensor.__array_function__`."""
    run: Any = np.empty(0).__array_function__  # NumPy's own code, unless a third library's array takes part
    others = tuple(kind for kind in types if not issubclass(kind, core.Tensor))
    try:
        # First as they are: np.shape needs no value, and np.swapaxes calls our method and gives a tensor.
        result = run(function, others, arguments, options)
    except (TypeError, AttributeError):
        valued = {name: _with_values(value) for name, value in options.items()}
        result = run(function, others, _with_values(arguments), valued)
    is_inside_numpy = sys._getframe(1).f_globals.get("__name__", "").startswith("numpy.")
    if (
        not is_inside_numpy
        and function not in _SHAPE_READERS
        and _cuts_a_gradient([arguments, *options.values()], result)
    ):
        warnings.warn(
            f"NumPy's {function.__name__} gave an array, which cuts the gradient to a Parameter; "
            "use graphc's function to keep it, or pass x.numpy() or x.detach() if you want only the value",
            stacklevel=2,
        )
    return result
