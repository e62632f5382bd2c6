"""What a traced graph says of its values. Each node has an example: a tensor without data, or a symbol."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max

from graphc.importing.refusals import UnsupportedError
from graphc.ir import dtypes
from graphc.ir.dtypes import DType

DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ANY_SIZE = 1009  # for a size that has no example


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("val")


def is_number(node: torch.fx.Node) -> bool:
    return isinstance(example_of(node), (int, float, *SYMBOLIC))


def formula_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def dtype_of(example: Any) -> DType:
    """Refuses a kind of tensor that graphc does not have."""
    if example.layout != torch.strided or example.is_nested:
        raise UnsupportedError("graphc has no sparse or nested tensors")
    if example.dtype not in DTYPES:
        raise UnsupportedError(f"graphc takes no {str(example.dtype).removeprefix('torch.')} from PyTorch")
    if example.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"graphc cannot read tensors on {example.device.type}")
    if example.is_neg():
        raise UnsupportedError("graphc cannot read a view that is negated by a flag")
    return DTYPES[example.dtype]


def _typical(size: Any) -> int:
    """Its value in the example. Unlike `int(size)`, this makes PyTorch guard on nothing."""
    if isinstance(size, int):
        return size
    formula = formula_of(size).xreplace(size.node.shape_env.backed_var_to_val)
    return int(formula.xreplace(dict.fromkeys(formula.free_symbols, sympy.Integer(_ANY_SIZE))))


def memory_order(example: Any) -> tuple[int, ...]:
    """The axes from the outermost in memory. One whose stride means nothing keeps its place."""
    strides = list(map(_typical, example.stride()))
    placed = [at for at, size in enumerate(example.shape) if formula_of(size) != 1 and strides[at]]
    moved = dict(zip(placed, sorted(placed, key=lambda at: -strides[at])))
    return tuple(moved.get(at, at) for at in range(example.ndim))


def is_dense(example: Any) -> bool:
    """Whether its elements surely fill their memory, in some order of its axes."""
    step = sympy.Integer(1)
    for at in reversed(memory_order(example)):
        size, stride = formula_of(example.shape[at]), formula_of(example.stride(at))
        # PyTorch gives an empty axis the stride of one element.
        stride = stride.replace(lambda x: isinstance(x, Max) and x.args[0] == 1, lambda x: Max(*x.args[1:]))
        if size != 1 and sympy.expand(stride - step) != 0:
            return False
        step *= size
    return True
