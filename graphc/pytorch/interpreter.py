"""Lowering the nodes of a functional ATen graph, one at a time."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from graphc.errors import GraphcError
from graphc.importing.patterns import thinned
from graphc.importing.refusals import UnsupportedError
from graphc.ir.node import Origin, built_at
from graphc.ir.sources import SHAPED_BY
from graphc.pytorch import ops  # noqa: F401  (fills the table)
from graphc.pytorch.examples import dtype_of, example_of, is_number
from graphc.pytorch.registry import Call, Lowering, lowering_of, name_of
from graphc.pytorch.symbols import Symbols
from graphc.tensors import Tensor, creation, maths
from graphc.tensors.operands import apply, cast, fit

# Keyword arguments that only the result's example is needed for, or that change no value.
_OF_THE_RESULT = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad"}
)
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_NOT_THE_MODELS = tuple(f"{folder}{os.sep}" for folder in (torch.__path__[0], os.path.dirname(__file__)))


def origin_of(node: torch.fx.Node) -> Origin:
    """The innermost line of the model's own code."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_NOT_THE_MODELS)] or frames
    return (own[-1][0], int(own[-1][1])) if own else ("PyTorch's graph", node.name)


def shown(node: torch.fx.Node) -> str:
    """The op's name, with that of the op that PyTorch decomposed into it."""
    name, whole = name_of(node.target), name_of(node.meta.get("original_aten") or node.target)
    return name if whole == name else f"{name} (in {whole})"


def is_arithmetic(node: torch.fx.Node) -> bool:
    """On symbolic numbers. Its example's formula says all that it does."""
    return is_number(node) and not node.meta.get("unbacked_bindings") and lowering_of(node.target) is None


def _arguments(node: torch.fx.Node, lowering: Lowering) -> tuple[list[Any], dict[str, Any]]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args), dict(node.kwargs)
    positional, named = [], {}
    for at, item in enumerate(node.target._schema.arguments):
        value = node.args[at] if at < len(node.args) else node.kwargs.get(item.name, item.default_value)
        if not item.kwarg_only:
            positional.append(value)
        elif item.name in lowering.signature.parameters:
            named[item.name] = value
        elif item.name not in _OF_THE_RESULT and value != item.default_value:
            raise UnsupportedError(f"its argument {item.name!r} is not supported")
    return positional, named


class Interpreter:
    """`outside` gives the value of a node that this has not lowered."""

    def __init__(self, symbols: Symbols, outside: Callable[[torch.fx.Node], Any]) -> None:
        self.symbols, self._outside = symbols, outside
        self.values: dict[torch.fx.Node, Any] = {}
        self.witness = creation.zeros(())  # every result is under the requirements that this is under
        self.checks: list[Tensor] = []  # bool scalars, whose index checks every run makes

    def value(self, argument: Any) -> Any:
        return torch.fx.map_arg(argument, self._of_node)

    def _of_node(self, node: torch.fx.Node) -> Any:
        if node not in self.values:
            example = example_of(node)
            self.values[node] = self.symbols.value(example) if is_number(node) else self._outside(node)
        return self.values[node]

    def lower(self, node: torch.fx.Node) -> None:
        """Raises `UnsupportedError` for whatever keeps graphc from running it."""
        if node.target is operator.getitem:
            self.values[node] = self.value(node.args[0])[node.args[1]]
            return
        for example in tree_leaves([example_of(x) for x in (node, *node.all_input_nodes)]):
            if isinstance(example, torch.Tensor):
                dtype_of(example)
        if (lowering := lowering_of(node.target)) is None:
            raise UnsupportedError("graphc does not have this op")
        positional, named = _arguments(node, lowering)
        if "call" in lowering.signature.parameters:
            named["call"] = Call(node, self)
        try:
            lowering.signature.bind(*positional, **named)
        except TypeError:
            raise UnsupportedError("graphc does not have this form of the op") from None
        try:
            with built_at(origin_of(node)):
                results = lowering.function(*self.value(positional), **self.value(named))
                self.values[node] = self._conformed(results, example_of(node), name_of(node.target))
        except UnsupportedError:
            raise
        except GraphcError as error:  # PyTorch has accepted the arguments
            raise UnsupportedError(str(error)) from error

    def _conformed(self, result: Any, example: Any, op: str) -> Any:
        if isinstance(example, list | tuple):
            return [self._conformed(*pair, op) for pair in zip(result, example, strict=True)]
        if not isinstance(example, torch.Tensor) or result is None:
            self.symbols.learn(example, result)
            return result
        if result.ndim != example.ndim and 1 in (result.size, example.ndim == 0):
            result = result.reshape([1] * example.ndim)  # PyTorch lets a scalar pass for one element
        for size, own in zip(example.shape, result.shape):
            if free_unbacked_symbols(size):
                self.symbols.learn(size, own)
        shape = self.symbols.shape(example)
        result = fit(thinned(result), shape, f"{op}: graphc's shape is {result.shape}, and PyTorch's {shape}")
        return thinned(cast(result, dtype_of(example))) if result.dtype != dtype_of(example) else result

    def checked(self, result: Tensor) -> Tensor:
        """`result`, in programs that make the graph's assertions."""
        for check in self.checks:
            result = maths.where(check, result, result)
        return apply(SHAPED_BY, result, self.witness)

    def body(self, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
        """The results of a loop's or a branch's graph."""
        inner = Interpreter(self.symbols.nested(), self._outside)
        for node, argument in zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            inner.values[node] = argument
            inner.symbols.learn(example_of(node), argument)
        for node in module.graph.nodes:
            if node.op == "call_function" and not is_arithmetic(node):
                try:
                    inner.lower(node)
                except UnsupportedError as error:
                    raise UnsupportedError(f"in its body, {shown(node)}: {error}") from None
        results = inner.value(tree_leaves(module.graph.output_node().args))
        return [inner.checked(x if isinstance(x, Tensor) else creation.full((), x)) for x in results]


def report(heading: str, refusals: Sequence[tuple[torch.fx.Node, UnsupportedError]]) -> UnsupportedError:
    """One error for all that was refused, with the first line of each kind."""
    first = {f"{shown(node)}: {error}": origin_of(node) for node, error in reversed(refusals)}
    lines = (f"\n  {what} ({file}:{line})" for what, (file, line) in reversed(first.items()))
    return UnsupportedError(f"{heading}:{''.join(lines)}")
