"""A run of nodes that graphc can lower, which becomes one program."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from graphc.importing.refusals import UnsupportedError
from graphc.ir.control import DEFINITIONS, walk_with_sizes
from graphc.ir.sources import LEAF
from graphc.ir.views import RESHAPE, inverse_permutation
from graphc.program.program import Program
from graphc.pytorch.arrays import copied_leaf
from graphc.pytorch.calls import Dim, Input, Output, ProgramCall
from graphc.pytorch.examples import SYMBOLIC, dtype_of, example_of, formula_of, is_dense, memory_order
from graphc.pytorch.interpreter import Interpreter
from graphc.pytorch.symbols import Symbols
from graphc.pytorch.weights import Weight
from graphc.symbolic import dim
from graphc.tensors import Tensor, creation, shapes
from graphc.tensors.operands import wrap


class Source(NamedTuple):
    """Where PyTorch has a symbol's value: a node that is the number, or an axis of one."""

    node: Node
    axis: int | None = None


class Compiled(NamedTuple):
    """A call, what it takes, and the members that it gives."""

    call: ProgramCall
    weights: Sequence[Node]
    inputs: Sequence[Node]
    dims: Sequence[Source]
    results: Sequence[Node]


@dataclass(frozen=True)
class Surroundings:
    """What the segments of one graph share."""

    module: torch.fx.GraphModule
    sources: dict[Any, Source]  # by symbol
    weights: Collection[Node]
    packed: Collection[Node]
    device: str
    math: str

    def note_symbols_of(self, node: Node) -> None:
        example = example_of(node)
        sizes = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        for axis, size in sizes:
            if isinstance(size, SYMBOLIC):
                self.sources.setdefault(formula_of(size), Source(node, axis))


def _if_moved(order: Sequence[int]) -> tuple[int, ...] | None:
    return None if list(order) == sorted(order) else tuple(order)


def _before_reshapes(x: Tensor) -> tuple[Tensor, tuple[int, ...] | None]:
    """And the shape that it then needs. A program that reads it under another one would store it twice."""
    node, shape = x.node, tuple(size if isinstance(size, int) else -1 for size in x.shape)
    while node.op is RESHAPE and shape.count(-1) < 2 and 0 not in shape:
        node = node.inputs[0]
    return (x, None) if node is x.node else (wrap(node, x.history), shape)


class Segment:
    def __init__(self, around: Surroundings) -> None:
        self._around = around
        self._interpreter = Interpreter(Symbols(self._symbol), self._input)
        self.members: dict[Node, None] = {}
        self._inputs: dict[Node, Tensor] = {}
        self._dims: dict[Dim, Source] = {}

    def add(self, node: Node) -> None:
        self._interpreter.lower(node)
        self.members[node] = None

    @property
    def asserts(self) -> bool:
        return bool(self._interpreter.checks or self._interpreter.witness.node.inputs)

    def _symbol(self, symbol: Any) -> Any:
        """Dims are numbered as they are met, so that equal graphs share a compilation."""
        if (source := self._around.sources.get(symbol)) is None:
            raise UnsupportedError(f"nothing gives the value of the symbol {symbol}")
        if source.node.target is torch.ops.aten._local_scalar_dense.default:
            self._interpreter.lower(source.node)
            return self._interpreter.values[source.node]
        if not symbol.is_integer:
            raise UnsupportedError("graphc takes a float that changes only as a tensor")
        example = example_of(source.node)
        lowest = 0 if source.axis is not None else example.node.shape_env.var_to_range[symbol].lower
        parts = [
            Dim(f"d{len(self._dims) + at}", sign) for at, sign in enumerate([1, -1][: 1 + bool(lowest < 0)])
        ]
        self._dims.update(dict.fromkeys(parts, source))
        return sum(dim(part.name) * part.sign for part in parts)

    def _input(self, node: Node) -> Any:
        example = example_of(node)
        if node.op == "get_attr" and not isinstance(example, torch.Tensor):
            return operator.attrgetter(node.target)(node.graph.owning_module)
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError(f"graphc cannot read a {type(example).__name__}")
        if node.graph.owning_module is not self._around.module:  # a body's constant
            return copied_leaf(operator.attrgetter(node.target)(node.graph.owning_module))
        shape, order = self._interpreter.symbols.shape(example), memory_order(example)
        x = creation.input(f"x{len(self._inputs)}", [shape[at] for at in order], dtype_of(example))
        self._inputs[node] = x
        return shapes.transpose(x, inverse_permutation(order))

    def compiled(self, results: Sequence[Node]) -> Compiled:
        interpreter, around = self._interpreter, self._around
        orders = [memory_order(example_of(node)) for node in results]
        stored = [
            _before_reshapes(shapes.transpose(interpreter.values[x], order))
            for x, order in zip(results, orders)
        ]
        values = list(map(interpreter.checked, [x for x, _ in stored] or [creation.zeros(())]))
        nodes = walk_with_sizes((x.node for x in values), DEFINITIONS.size_of)
        leaves = {node["storage"] for node in nodes if node.op is LEAF}
        weights: dict[Node, Weight] = {}
        inputs: dict[Node, Input] = {}
        for node, x in self._inputs.items():
            if x.storage not in leaves:
                continue
            example = example_of(node)
            order = _if_moved(memory_order(example))
            if node in around.weights and example.is_cpu and is_dense(example) and not x.node.formulas:
                weights[node] = Weight(x.storage, order, node in around.packed)
                if node in around.packed:
                    x.storage.name = None  # only a leaf that no call can replace is prepared
            else:
                inputs[node] = Input(str(x.name), order)
        program = Program(values, around.device, threads=torch.get_num_threads(), math=around.math)
        given = {str(size) for node in inputs for size in self._inputs[node].shape}
        dims = {key: x for key, x in self._dims.items() if key.name in program.dims and key.name not in given}
        outputs = [
            Output(shape, _if_moved(inverse_permutation(order)), example_of(node).device)
            for node, order, (_, shape) in zip(results, orders, stored)
        ]
        is_random = any(storage.random for storage in leaves)
        call = ProgramCall(program, [*weights.values()], [*inputs.values()], [*dims], outputs, is_random)
        return Compiled(call, list(weights), list(inputs), list(dims.values()), results)
