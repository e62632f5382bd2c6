"""A whole model: its inputs and their dims, its outputs, and one report of all that is refused."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from onnx import GraphProto, ModelProto, ValueInfoProto

from graphc.errors import UsageError
from graphc.importing.model import Model
from graphc.importing.refusals import DataDependentError, UnsupportedError
from graphc.ir.dtypes import DType
from graphc.ir.graph import walk
from graphc.ir.node import built_at
from graphc.ir.sources import REQUIRE, SHAPED_BY
from graphc.onnx.folding import literal
from graphc.onnx.interpreter import REFUSED, Interpreter
from graphc.onnx.reading import Source, dtype_of
from graphc.runtime.binding import dim_value
from graphc.symbolic import Dim, Size, dim, substitute, variables
from graphc.tensors import Tensor, creation
from graphc.tensors.data import array_for
from graphc.tensors.operands import apply, fit

_NAMES_SHOWN = 8
# What exporters write for an axis whose size they do not know.
_ANY_SIZE = re.compile(r"\W*|_|-\d+|n/a|none|null|nan|unk|unknown|undefined|any|dyn|dynamic", re.IGNORECASE)
_FIRST_WITH_DEFAULTS = 4  # older formats had to list every weight among the inputs


def _declared_dtype(info: ValueInfoProto) -> DType:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"it has the type {str(kind).removesuffix('_type')}, and not tensor")
    return dtype_of(info.type.tensor_type.elem_type)


def _labels(info: ValueInfoProto) -> list[int | str]:
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else str(axis.dim_param)
        for axis in info.type.tensor_type.shape.dim
    ]


def _declared_shapes(graph: GraphProto) -> dict[str, list[Size]]:
    """A dim's name is only a label, whatever it looks like. A dim without one is a dim of its own."""
    shaped = {
        info.name: _labels(info) for info in fed_inputs(graph) if info.type.tensor_type.HasField("shape")
    }
    uses = Counter(label for labels in shaped.values() for label in labels)

    def size(label: int | str, own: str) -> Size:
        if isinstance(label, int):
            return label
        if label not in ("", "?") and not (uses[label] > 1 and _ANY_SIZE.fullmatch(label)):
            return dim(label)
        while own in uses:
            own += "_"
        return dim(own)

    return {
        name: [size(label, f"{name}_{at}") for at, label in enumerate(labels)]
        for name, labels in shaped.items()
    }


def _report(source: Source, refusals: Sequence[tuple[str, str, UnsupportedError]]) -> UnsupportedError:
    groups: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for what, name, error in refusals:
        groups[what, str(error)][repr(name)] = None
    lines = [f"{source.name} cannot be imported:"]
    for (what, why), names in groups.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        lines.append(f"  {repr(what)[1:-1]} {', '.join(list(names)[:_NAMES_SHOWN])}{more}: {why}")
    cures = [error.cure for _, _, error in refusals if error.cure is not None]
    is_dependent = any(isinstance(error, DataDependentError) for _, _, error in refusals)
    return (DataDependentError if is_dependent else UnsupportedError)(
        "\n".join(lines), frozenset().union(*cures) if len(cures) == len(refusals) else None
    )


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


def _relabelled(x: Tensor, equal: Mapping[Dim, Size], source: Source) -> Tensor:
    shape = tuple(substitute(size, equal) for size in x.shape)
    with built_at((source.name, repr(x.name)[1:-1])):
        return fit(x, shape, f"input {x.name!r} is declared as {x.shape}, which the model uses as {shape}")


def fed_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that have no initializer."""
    weights = {
        proto.name for proto in (*graph.initializer, *(item.values for item in graph.sparse_initializer))
    }
    return [info for info in graph.input if info.name not in weights]


def optional_inputs(model: ModelProto) -> list[str]:
    """The inputs whose initializer is only a default."""
    fed = {info.name for info in fed_inputs(model.graph)}
    has_defaults = model.ir_version >= _FIRST_WITH_DEFAULTS
    return [info.name for info in model.graph.input if has_defaults and info.name not in fed]


def _as_default(x: Tensor, name: str) -> Tensor:
    """A leaf, which a call may replace by this name."""
    if type(x) is not Tensor:  # refused, or of a type that no call can give
        return x
    leaf = x if x.is_leaf else x.realize(device="reference")
    leaf.storage.default_for = name
    return leaf


class _Importer:
    def __init__(self, source: Source) -> None:
        self._source, self._graph, self._interpreter = source, source.model.graph, Interpreter(source)
        self._values = self._interpreter.initializers(self._graph)
        self.inputs: dict[str, Tensor] = {}

    @contextmanager
    def _refusing(self, what: str, name: str, values: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            values[name] = REFUSED
            self._interpreter.refusals.append((what, name, error))

    def declare(self, constants: Mapping[str, object], shapes: Mapping[str, Sequence[Size]]) -> None:
        declared = {**_declared_shapes(self._graph), **shapes}
        for name in optional_inputs(self._source.model):
            self._values[name] = _as_default(self._values[name], name)
        for info in self._graph.input:
            if (name := info.name) in self._values and name not in constants and name not in shapes:
                continue
            with self._refusing("input", name, self._values):
                dtype = _declared_dtype(info)
                if name in constants:
                    self._values[name] = literal(array_for(constants[name], dtype, f"the constant {name!r}"))
                elif name in declared:
                    self.inputs[name] = creation.input(name, list(declared[name]), dtype)
                else:
                    raise UnsupportedError("the model does not say how many axes it has", ())

    def outputs(self, equal: Mapping[Dim, Size]) -> dict[str, Tensor]:
        inputs = {name: _relabelled(x, equal, self._source) for name, x in self.inputs.items()}
        results = dict(
            zip((info.name for info in self._graph.output), self._interpreter.run(self._values | inputs))
        )
        for info in self._graph.output:
            with self._refusing("output", info.name, results):
                if info.type.tensor_type.elem_type:
                    _declared_dtype(info)
                if not isinstance(results[info.name], Tensor) and results[info.name] is not REFUSED:
                    raise UnsupportedError("it is a sequence or an optional value, and not a tensor")
        if any(
            x is REFUSED
            for x in (*results.values(), *(self._values.get(info.name) for info in self._graph.input))
        ):
            raise _report(self._source, self._interpreter.refusals)
        # A program takes every input, also one that only lends its shape.
        taken = reduce(partial(apply, SHAPED_BY), inputs.values(), creation.zeros(()))
        return {name: apply(SHAPED_BY, x, taken) for name, x in results.items()}


def declared_inputs(source: Source) -> dict[str, Tensor]:
    """The inputs alone, which a model has even if its graph is refused."""
    importer = _Importer(source)
    importer.declare({}, {})
    return importer.inputs


def shapes_with(source: Source, dims: Mapping[str, int]) -> dict[str, list[Size]]:
    """The inputs' shapes, with these dims fixed."""
    declared = _declared_shapes(source.model.graph)
    names = sorted({str(size) for shape in declared.values() for size in shape if isinstance(size, Dim)})
    # A label such as "None" fixes every axis that bears it.
    labelled = [
        pair for info in source.model.graph.input for pair in zip(_labels(info), declared.get(info.name, ()))
    ]
    shared = {size: label for label, size in labelled if isinstance(label, str) and label in dims}
    if unknown := [name for name in dims if name not in (*names, *shared.values())]:
        raise UsageError(f"load: the model has no dim {unknown[0]!r}; its dims are {names}")
    dims = {**{str(size): dims[label] for size, label in shared.items()}, **dims}
    sizes: dict[Dim, Size] = {dim(name): dim_value(name, size) for name, size in dims.items()}
    return {name: [substitute(size, sizes) for size in shape] for name, shape in declared.items()}


def imported(
    source: Source,
    constants: Mapping[str, object] | None = None,
    shapes: Mapping[str, Sequence[Size]] | None = None,
) -> Model:
    """`constants` stand in for some inputs, and `shapes` for what the model declares of others."""
    names = [info.name for info in fed_inputs(source.model.graph)] + optional_inputs(source.model)
    if unknown := [name for name in constants or () if name not in names]:
        raise UsageError(f"load: the model has no input {unknown[0]!r}; its inputs are {names}")
    importer = _Importer(source)
    importer.declare(constants or {}, shapes or {})
    outputs = importer.outputs({})
    # Two labels for one size would stand between ops as checks, and keep them from being recognised.
    sizes = (size for x in importer.inputs.values() for size in x.shape)
    equal = _equal_dims(outputs.values(), [size for size in dict.fromkeys(sizes) if isinstance(size, Dim)])
    if equal:
        del outputs  # with the tensors that its nodes read from the file
        outputs = importer.outputs(equal)
    return Model(importer.inputs, outputs)
