"""A whole model: its inputs and their dims, its outputs, and one report of all that is refused."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from onnx import GraphProto, ValueInfoProto

from graphc.errors import ShapeError, UsageError
from graphc.importing.model import Model
from graphc.importing.refusals import DataDependentError, UnsupportedError
from graphc.ir.control import DEFINITIONS, walk_with_sizes
from graphc.ir.dtypes import DType
from graphc.ir.graph import walk
from graphc.ir.node import built_at
from graphc.ir.sources import REQUIRE, SHAPED_BY
from graphc.onnx import boundary, folding
from graphc.onnx.initializers import Initializers, as_default, fed_inputs, optional_inputs
from graphc.onnx.interpreter import REFUSED, Interpreter
from graphc.onnx.ordering import all_nodes
from graphc.onnx.reading import Source
from graphc.onnx.weights import weights_of
from graphc.program.variants import Import, note_import
from graphc.runtime.binding import dim_value
from graphc.symbolic import Dim, Size, dim, solved, substitute
from graphc.tensors import Tensor, creation
from graphc.tensors.broadcasting import dims_stretch, dims_stretching
from graphc.tensors.data import array_for
from graphc.tensors.operands import apply, distinct, fit

_NAMES_SHOWN = 8
_READS_A_SHAPE = re.compile(r"Shape|Size|\w+Like")
# What exporters write for an axis whose size they do not know.
_ANY_SIZE = re.compile(r"\W*|_|-\d+|n/a|none|null|nan|unk|unknown|undefined|any|dyn|dynamic", re.IGNORECASE)


def declared_dtype(info: ValueInfoProto) -> DType:
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"it has the type {str(kind).removesuffix('_type')}, and not tensor")
    return boundary.code_dtype(info.type.tensor_type.elem_type)


def labels_of(info: ValueInfoProto) -> list[int | str]:
    return [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else str(axis.dim_param)
        for axis in info.type.tensor_type.shape.dim
    ]


def declared_shapes(graph: GraphProto) -> dict[str, list[Size]]:
    """A dim's name is only a label, whatever it looks like. A dim without one is a dim of its own."""
    shaped = {
        info.name: labels_of(info) for info in fed_inputs(graph) if info.type.tensor_type.HasField("shape")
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
    needs = (node["requirement"] for node in walk(x.node for x in outputs) if node.op is REQUIRE)
    facts = (
        (x.left, x.relation, x.right) for x in needs if isinstance(x.left, Dim) and isinstance(x.right, Dim)
    )
    return solved(facts, order)


def _relabelled(x: Any, name: str, equal: Mapping[Dim, Size], source: Source) -> Any:
    if not isinstance(x, Tensor):
        return x and [_relabelled(item, name, equal, source) for item in x]
    shape = tuple(substitute(size, equal) for size in x.shape)
    with built_at((source.name, repr(name)[1:-1])):
        return fit(x, shape, f"input {name!r} is declared as {x.shape}, which the model uses as {shape}")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """A value is a tensor, a sequence of them as a list, or None for an optional one that is absent."""
    return [x for value in values for x in ([value] if isinstance(value, Tensor) else value or ())]


def _measured(graph: GraphProto) -> list[str]:
    """The computed values whose shapes the graph reads."""
    read = {
        x for node in all_nodes(graph.node) if _READS_A_SHAPE.fullmatch(str(node.op_type)) for x in node.input
    }
    return [name for node in graph.node for name in node.output if name and name in read]


def _with_requirements(x: Tensor, measured: Iterable[Any], outputs: Iterable[Tensor]) -> Tensor:
    """A shape folds into formulas, which hold only under the requirements of the steps that led to it."""
    live = set(walk_with_sizes((y.node for y in outputs), DEFINITIONS.size_of))
    for y in measured:
        for node in walk([y.node], stop=live) if isinstance(y, Tensor) else ():
            if node.op is REQUIRE and node not in live:
                x = apply(REQUIRE, x, **node.attributes)
            live.add(node)
    return x


class Importer:
    """One import. With `containers`, inputs and outputs may be sequences and optional values."""

    def __init__(self, initializers: Initializers, containers: bool = False) -> None:
        self._initializers, self._containers = initializers, containers
        self._source = source = initializers.source
        self._graph, self._interpreter = source.model.graph, Interpreter(source)
        packed = self._interpreter.initializers(initializers.packed)
        packed |= {
            name: as_default(packed[name], name) for name in optional_inputs(source.model) if name in packed
        }
        self._values: dict[str, Any] = initializers.constants | initializers.tensors | packed
        self.constants: dict[str, Tensor] = {}
        self.inputs: dict[str, Any] = {}

    @contextmanager
    def _refusing(self, what: str, name: str, values: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            values[name] = REFUSED
            self._interpreter.refusals.append((what, name, error))

    def declare(self, constants: Mapping[str, object], shapes: Mapping[str, Sequence[Size]]) -> None:
        """Makes those of `inputs` that are not there yet."""
        declared = {**declared_shapes(self._graph), **shapes}
        for info in self._graph.input:
            name = info.name
            if name in self.inputs or (name in self._values and name not in constants and name not in shapes):
                continue
            with self._refusing("input", name, self._values):
                if self._containers and info.type.WhichOneof("value") in ("sequence_type", "optional_type"):
                    raise UnsupportedError("only a call can say what it holds", ())
                dtype = declared_dtype(info)
                if name in constants and boundary.is_encoded(kind := info.type.tensor_type.elem_type):
                    what = f"the constant {name!r}"
                    self.constants[name] = boundary.from_constant(constants[name], kind, self._source, what)
                elif name in constants:
                    value = array_for(constants[name], dtype, f"the constant {name!r}")
                    self.constants[name] = folding.literal(value)
                elif name in declared:
                    self.inputs[name] = creation.input(name, list(declared[name]), dtype)
                else:
                    raise UnsupportedError("the model does not say how many axes it has", ())

    def _outputs(self, weights: Mapping[str, Tensor], equal: Mapping[Dim, Size]) -> dict[str, Any]:
        kinds = {x.name: x.type.tensor_type.elem_type for x in (*self._graph.output, *self._graph.input)}
        fitted = partial(_relabelled, equal=equal, source=self._source)
        inputs = {
            name: boundary.from_input(x, kinds[name], self._source, partial(fitted, name=name))
            for name, x in self.inputs.items()
        }
        values = {**self._values, **self.constants, **weights, **inputs}
        names = [info.name for info in self._graph.output]
        found = self._interpreter.run(values, names + _measured(self._graph))
        results = dict(zip(names, found))
        for info in self._graph.output:
            with self._refusing("output", info.name, results):
                if info.type.tensor_type.elem_type:
                    declared_dtype(info)
                result = results[info.name]
                if not (self._containers or isinstance(result, Tensor) or result is REFUSED):
                    raise UnsupportedError("it is a sequence or an optional value, and not a tensor")
        if any(x is REFUSED for x in (*results.values(), *(values.get(x.name) for x in self._graph.input))):
            raise _report(self._source, self._interpreter.refusals)
        # A program takes every input, also one that only lends its shape.
        taken = reduce(partial(apply, SHAPED_BY), tensors_in(inputs.values()), creation.zeros(()))
        taken = _with_requirements(taken, found[len(names) :], tensors_in(results.values()))

        def tied(x: Any) -> Any:
            return apply(SHAPED_BY, x, distinct(taken)) if isinstance(x, Tensor) else x and [*map(tied, x)]

        return {name: boundary.as_output(x, kinds[name], self._source, tied) for name, x in results.items()}

    def _with_equal_dims_merged(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        outputs = self._outputs(weights, {})
        # Two labels for one size would stand between ops as checks, and keep them from being recognised.
        sizes = dict.fromkeys(size for x in tensors_in(self.inputs.values()) for size in x.shape)
        labels = [size for size in sizes if isinstance(size, Dim) and size.atom and size.atom.is_variable]
        if equal := _equal_dims(tensors_in(outputs.values()), labels):
            del outputs  # with the tensors that its nodes read from the file
            outputs = self._outputs(weights, equal)
        return outputs

    def outputs(self, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """From `inputs`, with `weights` in the place of some initializers."""
        try:
            outputs = self._with_equal_dims_merged(weights)
        except ShapeError as error:
            if isinstance(error, UnsupportedError) or dims_stretch():
                raise
            try:
                with dims_stretching():  # sizes that are never equal, such as n and n + 3, meet where n is 1
                    outputs = self._with_equal_dims_merged(weights)
            except ShapeError:
                raise error from None
        if all(isinstance(x, Tensor) for x in (*self.inputs.values(), *outputs.values())):
            again = partial(_built, self._initializers, self.constants, weights=dict(weights))
            note_import(outputs, Import(dict(self.inputs), again))
        return outputs


def _built(
    initializers: Initializers,
    constants: dict[str, Tensor],
    inputs: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    importer = Importer(initializers)
    importer.constants, importer.inputs = constants, folding.never_fold(inputs)
    return importer.outputs(folding.never_fold(weights))


def declared_inputs(source: Source) -> dict[str, Tensor]:
    """The inputs alone, which a model has even if its graph is refused."""
    importer = Importer(Initializers(source))
    importer.declare({}, {})
    return importer.inputs


def shapes_with(source: Source, dims: Mapping[str, int]) -> dict[str, list[Size]]:
    """The inputs' shapes, with these dims fixed."""
    declared = declared_shapes(source.model.graph)
    names = sorted({str(size) for shape in declared.values() for size in shape if isinstance(size, Dim)})
    # A label such as "None" fixes every axis that bears it.
    labelled = [
        pair
        for info in source.model.graph.input
        for pair in zip(labels_of(info), declared.get(info.name, ()))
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
    initializers = Initializers(source)
    candidates, importer = weights_of(initializers), Importer(initializers)
    importer.declare(constants or {}, shapes or {})
    outputs = importer.outputs({})
    reached = set(walk_with_sizes((x.node for x in outputs.values()), DEFINITIONS.size_of))
    weights = {name: x for name, x in candidates.items() if x.node in reached and not folding.is_pinned(x)}
    folding.never_fold(weights)
    build = partial(_built, initializers, importer.constants)
    return Model(importer.inputs, outputs, weights=weights, _build=build)
