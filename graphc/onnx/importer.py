"""A whole model: its inputs and their dims, its outputs, and one report of all that is refused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from graphc.errors import FormatError
from graphc.ir.dtypes import Array, DType
from graphc.ir.graph import walk
from graphc.ir.sources import REQUIRE, SHAPED_BY
from graphc.onnx.folding import literal
from graphc.onnx.interpreter import REFUSED, Interpreter
from graphc.onnx.model import DataDependentError, Model, UnsupportedError
from graphc.onnx.reading import Source, dtype_of
from graphc.symbolic import Dim, Size, dim, substitute, variables
from graphc.tensors import Tensor, creation
from graphc.tensors.operands import apply, fit

_NAMES_SHOWN = 8


def declared_dtype(info: ValueInfoProto) -> DType:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"it has the type {str(kind).removesuffix('_type')}, and not tensor")
    return dtype_of(info.type.tensor_type.elem_type)


def _declared_shape(info: ValueInfoProto) -> list[Size]:
    """A dim's name is only a label, whatever it looks like. A dim without one is a dim of its own."""
    if not info.type.tensor_type.HasField("shape"):
        raise UnsupportedError("the model does not say how many axes it has")
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else dim(f"{info.name}_{at}" if axis.dim_param in ("", "?") else str(axis.dim_param))
        for at, axis in enumerate(info.type.tensor_type.shape.dim)
    ]


def _report(source: Source, refusals: Sequence[tuple[str, str, UnsupportedError]]) -> UnsupportedError:
    groups: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for what, name, error in refusals:
        groups[what, str(error)][repr(name)] = None
    lines = [f"{source.name} cannot be imported:"]
    for (what, why), names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        lines.append(f"  {repr(what)[1:-1]} {', '.join(list(names)[:_NAMES_SHOWN])}{more}: {why}")
    if dependent := [error.inputs for _, _, error in refusals if isinstance(error, DataDependentError)]:
        return DataDependentError("\n".join(lines), frozenset().union(*dependent))
    return UnsupportedError("\n".join(lines))


def _equal_dims(outputs: Iterable[Tensor], order: Sequence[Dim]) -> dict[Dim, Size]:
    """The dims that the graph needs to be other dims, or polynomials of them. The first named stays."""
    found: dict[Dim, Size] = {}
    for node in walk(x.node for x in outputs):
        if node.op is REQUIRE and node["requirement"].relation == "==":
            sides = [
                substitute(side, found) for side in (node["requirement"].left, node["requirement"].right)
            ]
            if all(isinstance(side, Dim) and all(atom.is_variable for atom in side.atoms) for side in sides):
                solved = [(a, b) for a, b in (sides, sides[::-1]) if a in order and a not in variables(b)]
                if solved:
                    name, value = max(solved, key=lambda pair: order.index(pair[0]))
                    found = _composed(found, {name: value})  # type: ignore[dict-item]
    return found


def _composed(first: Mapping[Dim, Size], then: Mapping[Dim, Size]) -> dict[Dim, Size]:
    return {**{name: substitute(value, then) for name, value in first.items()}, **then}


def _relabelled(x: Tensor, equal: Mapping[Dim, Size]) -> Tensor:
    shape = tuple(substitute(size, equal) for size in x.shape)
    return fit(x, shape, f"input {x.name!r} is declared as {x.shape}, which the model uses as {shape}")


def imported(
    source: Source,
    constants: Mapping[str, Array] | None = None,
    shapes: Mapping[str, Sequence[Size]] | None = None,
) -> Model:
    """`constants` stand in for some inputs, and `shapes` for what the model declares of others."""
    graph, interpreter = source.model.graph, Interpreter(source)
    values = interpreter.initializers(graph) | {name: literal(x) for name, x in (constants or {}).items()}
    inputs: dict[str, Tensor] = {}
    for info in (info for info in graph.input if info.name not in values):
        try:
            dtype = declared_dtype(info)
            shape = shapes[info.name] if shapes and info.name in shapes else _declared_shape(info)
            inputs[info.name] = creation.input(info.name, list(shape), dtype)
        except UnsupportedError as error:
            values[info.name] = REFUSED
            interpreter.refusals.append(("input", info.name, error))

    def outputs_with(equal: Mapping[Dim, Size]) -> list[Any]:
        results = interpreter.run(values | {name: _relabelled(x, equal) for name, x in inputs.items()})
        for at, info in enumerate(graph.output):
            try:
                if info.type.tensor_type.elem_type or not (
                    info.type.HasField("tensor_type")
                    or results[at] is REFUSED
                    or isinstance(results[at], Tensor)
                ):
                    declared_dtype(info)
            except UnsupportedError as error:
                results[at] = REFUSED
                interpreter.refusals.append(("output", info.name, error))
        if any(x is REFUSED for x in results):
            raise _report(source, interpreter.refusals)
        if not all(isinstance(x, Tensor) for x in results):
            raise FormatError(f"{source.name}: an output that is declared as a tensor is not one")
        return results

    # Two labels for one size would stand between ops as checks, and keep them from being recognised.
    order = list(dict.fromkeys(size for x in inputs.values() for size in x.shape if isinstance(size, Dim)))
    outputs = outputs_with({})
    if equal := _equal_dims(outputs, order):
        outputs = outputs_with(equal)
    for x in inputs.values():  # a program takes every input, also one that only lends its shape
        outputs = [apply(SHAPED_BY, output, _relabelled(x, equal)) for output in outputs]
    return Model(inputs, {info.name: output for info, output in zip(graph.output, outputs)})
