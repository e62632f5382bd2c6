"""The table of ATen ops that graphc lowers itself. PyTorch's decompositions reduce the others to these.

A lowering is a function on tensors. It gets the op's positional arguments in order, defaults included, and
those of its keyword arguments that it names. One that it does not name must have its default, or the op is
refused. Its results are converted to the dtypes that PyTorch gives, and checked against those shapes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from graphc.ir.dtypes import DType
from graphc.pytorch.examples import dtype_of, example_of
from graphc.symbolic import Shape

if TYPE_CHECKING:
    from graphc.pytorch.interpreter import Interpreter

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Call:
    """What a lowering gets if it has a parameter named `call`."""

    node: torch.fx.Node
    interpreter: Interpreter

    @cached_property
    def results(self) -> list[Any]:
        """The examples of the op's results."""
        example = example_of(self.node)
        return list(example) if isinstance(example, list | tuple) else [example]

    @property
    def dtype(self) -> DType:
        """Of the first result."""
        return dtype_of(self.results[0])

    @property
    def shape(self) -> Shape:
        """Of the first result."""
        return self.shape_of(0)

    def shape_of(self, result: int) -> Shape:
        return self.interpreter.symbols.shape(self.results[result])

    def argument(self, at: int) -> Any:
        """The example of a positional argument."""
        return torch.fx.map_arg(self.node.args[at], example_of)

    def uses(self, result: int) -> bool:
        return any(user.args[1] == result and user.users for user in self.node.users)


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    signature: inspect.Signature


_LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[Function], Function]:
    """A name is "add" for all of aten.add's overloads, "add.Tensor" for one, or one such as "prims.add"."""

    def register(function: Function) -> Function:
        assert _LOWERINGS.keys().isdisjoint(names), names
        _LOWERINGS.update(dict.fromkeys(names, Lowering(function, inspect.signature(function))))
        return function

    return register


def lower_all(table: Mapping[str, Callable[..., Any]]) -> None:
    """Each key is some names, with spaces between."""
    for names, function in table.items():
        lowers(*names.split())(function)


def name_of(op: Any) -> str:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return f"higher_order.{op.name()}"
    is_op = isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return str(op).removesuffix(".default") if is_op else str(getattr(op, "__name__", op))


def lowering_of(op: Any) -> Lowering | None:
    if isinstance(op, torch._ops.HigherOrderOperator):
        return _LOWERINGS.get(name_of(op))
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    name = str(op).removeprefix("aten.")
    return _LOWERINGS.get(name) or _LOWERINGS.get(name.rpartition(".")[0])
