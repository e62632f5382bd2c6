"""An exported ATen graph, which can be built on any inputs and weights."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from graphc.errors import ShapeError
from graphc.importing.refusals import UnsupportedError
from graphc.ir.node import built_at, place_of
from graphc.ir.sources import EFFECT, SHAPED_BY
from graphc.pytorch.arrays import copied_leaf
from graphc.pytorch.examples import example_of
from graphc.pytorch.guards import Guard, guards_of, unsqueezed
from graphc.pytorch.interpreter import Interpreter, is_arithmetic, report
from graphc.pytorch.symbols import Symbols
from graphc.tensors import Tensor
from graphc.tensors.operands import apply, fit

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER)
_WRITES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


class _AfterRefusal(UnsupportedError):
    """It needs the result of a node that is already refused."""


def _no_value(symbol: Any) -> Any:
    raise _AfterRefusal(f"nothing gives the value of the symbol {symbol}")


def _outside(node: torch.fx.Node) -> Any:
    if node.op != "get_attr":
        raise _AfterRefusal(f"graphc cannot take the value of {node.name}")
    value = operator.attrgetter(node.target)(node.graph.owning_module)
    return copied_leaf(value) if isinstance(value, torch.Tensor) else value


class ExportedGraph:
    """It keeps the graph alone, and so none of the module's weights."""

    def __init__(self, program: Any, name: str, input_names: Sequence[str]) -> None:
        self._name, self._graph, signature = name, program.graph, program.graph_signature
        specs = list(zip(signature.input_specs, self._graph.find_nodes(op="placeholder")))
        self.inputs = dict(zip(input_names, (x for spec, x in specs if spec.kind == InputKind.USER_INPUT)))
        self._weights = {x: _own_name(spec) for spec, x in specs if spec.kind in _WEIGHTS}
        self._constants = {
            x: copied_leaf(program.constants[spec.target])
            for spec, x in specs
            if spec.kind == InputKind.CONSTANT_TENSOR and x.users
        }
        results = list(zip(signature.output_specs, self._graph.output_node().args[0]))
        returned = (x for spec, x in results if spec.kind == OutputKind.USER_OUTPUT)
        self._outputs = dict(zip(program.call_spec.out_spec.context, returned, strict=True))
        self.written = {_own_name(spec): x for spec, x in results if spec.kind in _WRITES}
        examples = [example_of(node) for node in self.inputs.values()]
        self.guards: list[Guard] = guards_of(examples[0].fake_mode.shape_env) if examples else []
        self.guards += unsqueezed(self._graph)

    def _bound(self, inputs: Mapping[str, Tensor]) -> Interpreter:
        interpreter = Interpreter(symbols := Symbols(_no_value), _outside)
        sizes = [
            pair for name, x in inputs.items() for pair in zip(example_of(self.inputs[name]).shape, x.shape)
        ]
        # Where PyTorch has found two sizes to be one, the first stands for both.
        for size, own in sizes:
            symbols.learn(size, own)
        for name, x in inputs.items():
            shape = symbols.shape(example_of(self.inputs[name]))
            with built_at((self._name, name)):
                x = fit(x, shape, f"input {name!r} has shape {x.shape}, which the module uses as {shape}")
            interpreter.values[self.inputs[name]] = x
            interpreter.witness = apply(SHAPED_BY, interpreter.witness, x)  # a program takes every input
        for guard in self.guards:
            complaint = f"{self._name} was traced at sizes for which {guard.shown(symbols.values)}"
            try:
                with built_at(origin := (guard.file, guard.line)):
                    interpreter.witness = symbols.required(interpreter.witness, guard.fact, complaint)
            except ShapeError as error:  # fixed sizes break it now, and no traceback leads to its line
                raise ShapeError(f"{error}{place_of(origin)}") from None
        return interpreter

    def build(self, inputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        interpreter, refusals = self._bound(inputs), list[tuple[torch.fx.Node, UnsupportedError]]()
        interpreter.values |= self._constants
        interpreter.values |= {node: weights[name] for node, name in self._weights.items() if name in weights}
        for node in self._graph.nodes:
            if node.op == "call_function" and not is_arithmetic(node):
                try:
                    interpreter.lower(node)
                except UnsupportedError as error:
                    if isinstance(error.__cause__, ShapeError) and not refusals:  # of these inputs
                        raise error.__cause__ from None
                    refusals += [] if isinstance(error, _AfterRefusal) and refusals else [(node, error)]
        if refusals:
            raise report(f"{self._name} cannot be imported", refusals)
        for name, node in self.written.items():
            if weights[name].is_leaf:
                value = interpreter.value(node).detach()
                interpreter.witness = apply(EFFECT, interpreter.witness, weights[name], value)
        return {name: interpreter.checked(interpreter.value(node)) for name, node in self._outputs.items()}


def _own_name(spec: Any) -> str:
    return str(spec.target).removeprefix("module.")
