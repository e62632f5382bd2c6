"""The table of ONNX ops.

An op is a function on tensors. Its inputs come in order, with None for one that is left out. Its attributes
come by name, with the schema's defaults. A node with an attribute that the function does not name is refused,
so a newer opset never silently changes a result. An op without a function here is expanded to the body that
its schema defines, if it has one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from graphc.importing.refusals import UnsupportedError

if TYPE_CHECKING:
    from onnx import NodeProto

    from graphc.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Option = TypeVar("Option")
Body = Callable[..., list[Any]]  # a graph-valued attribute, from its inputs to its outputs


@dataclass(frozen=True)
class Call:
    """What an op gets if it has a parameter named `call`."""

    version: int  # the opset in which the op last changed
    outputs: Sequence[str]
    readers: Mapping[str, Sequence[NodeProto]]  # of each value in the graph
    # Whatever goes wrong inside, in subgraphs too, is one `UnsupportedError`, so another way can be tried.
    attempt: Callable[[], AbstractContextManager[None]]
    strings: Callable[[Iterable[str]], Tensor]  # a vector of them
    value_of: Callable[[str], Any]  # by its name in the graph

    def uses(self, *outputs: int) -> bool:
        return any(at < len(self.outputs) and self.outputs[at] for at in outputs)


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    signature: inspect.Signature
    attributes: frozenset[str]


OPS: dict[tuple[str, str], Lowering] = {}


def op(*names: str, domain: str = "", also: Iterable[str] = ()) -> Callable[[Function], Function]:
    """`also` names the attributes that the function takes through `**`."""

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        lowering = Lowering(function, signature, frozenset({*signature.parameters, *also}))
        OPS.update({(domain, name): lowering for name in names})
        return function

    return register


def ops(table: Mapping[str, Callable[..., Any]]) -> None:
    for name, function in table.items():
        op(name)(function)


def chosen(attribute: str, value: object, options: Mapping[Any, Option]) -> Option:
    if value not in options:
        raise UnsupportedError(f"{attribute}={value!r} is not supported")
    return options[value]
