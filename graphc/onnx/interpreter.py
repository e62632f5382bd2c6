"""Walking ONNX nodes, functions and subgraphs, and building the tensors that they compute."""

from __future__ import annotations

import dataclasses
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.shape_inference import InferenceError

from graphc.errors import DTypeError, FormatError, GraphcError, LimitError, ShapeError
from graphc.importing.patterns import thinned
from graphc.importing.refusals import UnsupportedError
from graphc.ir.node import built_at
from graphc.onnx import (
    legacy,
    ops,  # noqa: F401  (fills the table)
    probing,
)
from graphc.onnx.folding import folded
from graphc.onnx.narrow import Narrow, is_text, narrowed
from graphc.onnx.ordering import in_order
from graphc.onnx.reading import Source, element_type_of, opsets_of
from graphc.onnx.registry import OPS, Body, Call, Lowering
from graphc.tensors import Tensor
from graphc.tensors.operands import cast, widen

_DEEPEST_NESTING, _MOST_NODES = 64, 1_000_000
# Ops whose definitions hold squares or totals that overflow 16 bits.
_SUMMED_IN_FLOAT32 = ("MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
# Ops that only move elements about, and so keep a type that graphc lacks.
_MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat"),
    *("Slice", "Split", "Where", "Compress", "Gather", "GatherElements", "GatherND", "ArrayFeatureExtractor"),
    *("ScatterElements", "ScatterND"),
}
_TAKE_STRINGS = {*_MOVES, "Cast", "CastLike", "Equal", "Shape", "Size"}
_TAKE_STRINGS |= {"CategoryMapper", "LabelEncoder", "OneHotEncoder"}
# What an op, or ONNX's own definition of it, raises for inputs or attributes that make no sense.
_OF_MALFORMED_NODES = (
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    InferenceError,
)
# Stands for the results of a refused node, so that the walk can go on and find the other refusals.
REFUSED: Any = object()


_Readers = Mapping[str, list[NodeProto]]


class _Interrupted(Exception):
    """A subgraph's results depend on a refusal, which is already recorded."""


class _Located(Exception):
    """Carries an error that already names its node past the nodes around it."""


@dataclasses.dataclass(frozen=True)
class _Frame:
    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]  # of the call, inside a function
    caller: tuple[str, str] | None = None  # the op and name of the user's node, inside a schema's body
    prefix: str = ""
    depth: int = 0


def _domain(node: NodeProto) -> str:
    return "" if node.domain == "ai.onnx" else node.domain


@cache
def _schema(name: str, version: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@cache
def _defaults(schema: onnx.defs.OpSchema) -> dict[str, AttributeProto]:
    return {name: item.default_value for name, item in schema.attributes.items()}


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list) and value:
        return onnx.helper.make_sequence_type_proto(_type_of(value[0]))
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return onnx.helper.make_tensor_type_proto(element_type_of(value), shape)


def _identity(node: NodeProto, frame: _Frame) -> tuple[str, str]:
    """The op and the name that messages give. A node without a name goes by its first output's."""
    op = f"{_domain(node)}.{node.op_type}".lstrip(".")
    return frame.caller or (op, f"{frame.prefix}{node.name or next(filter(None, node.output), '')}")


def _is_legacy(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and not schema.domain and schema.since_version < legacy.FIRST_MODERN_OPSET


def _attributes_of(lowering: Lowering | None, schema: Any) -> Set[str] | None:
    """Those that a node of this op may have. None for an op that graphc lacks."""
    if lowering is None:
        has_body = schema is not None and (schema.has_function or schema.has_context_dependent_function)
        return set(schema.attributes) if has_body else None
    old = {name for name in legacy.ATTRIBUTES if name in schema.attributes} if _is_legacy(schema) else set()
    return lowering.attributes - {"call"} | old


def _enough(results: list[Any], node: NodeProto) -> list[Any]:
    if any(node.output[len(results) :]):
        raise UnsupportedError(f"only {len(results)} of its outputs are supported")
    return results


class Interpreter:
    def __init__(self, source: Source) -> None:
        self._source, self._steps = source, 0
        self._functions = {(item.domain, item.name, item.overload): item for item in source.model.functions}
        self.refusals: list[tuple[str, str, UnsupportedError]] = []  # what, its name, and why

    def initializers(self, graph: GraphProto) -> dict[str, Any]:
        found: dict[str, Any] = {}
        protos: list[Any] = [*graph.initializer, *graph.sparse_initializer]
        for proto in protos:
            name = getattr(proto, "values", proto).name
            try:
                found[name] = self._source.tensor(proto)
            except UnsupportedError as error:
                found[name] = REFUSED
                self.refusals.append(("initializer", name, error))
        return found

    def run(self, values: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
        """These values of the main graph, from its inputs and initializers."""
        model = self._source.model
        frame = _Frame(ChainMap(dict(values)), opsets_of(model), {})
        try:
            return self._nodes(model.graph.node, names, frame)
        except _Located as located:
            raise located.args[0] from located.args[0].__cause__

    def _read(self, names: Iterable[str], frame: _Frame, reader: str) -> list[Any]:
        try:
            return [frame.values[name] if name else None for name in names]
        except KeyError as missing:
            complaint = f"{self._source.name}: {reader} reads {missing}, which nothing gives"
            raise _Located(FormatError(complaint)) from None

    def _nodes(self, nodes: Sequence[NodeProto], results: Iterable[str], frame: _Frame) -> list[Any]:
        self._steps += len(nodes) + 1
        if frame.depth > _DEEPEST_NESTING:
            raise FormatError(f"functions call themselves, or nest more than {_DEEPEST_NESTING} deep")
        if self._steps > _MOST_NODES:
            raise LimitError(f"with functions and loops written out, there are over {_MOST_NODES:,} nodes")
        readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                readers[name].append(node)
        try:
            nodes = in_order(nodes, frame.values)
        except FormatError as error:
            raise _Located(FormatError(f"{self._source.name}: {error}")) from None
        for node in nodes:
            frame.values.update(zip(node.output, self._node(node, frame, readers)))
        return self._read(results, frame, "the graph's output")

    def _node(self, node: NodeProto, frame: _Frame, readers: _Readers) -> list[Any]:
        op, name = _identity(node, frame)
        inputs = self._read(node.input, frame, f"node {name!r} ({op})")
        place = f"{self._source.name}: node {name!r} ({op})"
        try:
            with built_at((self._source.name, repr(name)[1:-1])):
                results = self._lowered(node, inputs, frame, readers)
                return [folded(thinned(x, folded)) if type(x) is Tensor else x for x in results]
        except UnsupportedError as error:
            self._refuse(node, frame, error)
        except _Interrupted:
            pass
        except GraphcError as error:
            raise _Located(type(error)(f"{place}: {error}")) from None
        except _OF_MALFORMED_NODES as error:
            malformed = FormatError(f"{place} is malformed: {error}")
            malformed.__cause__ = error
            raise _Located(malformed) from None
        return [REFUSED] * len(node.output)

    def _refuse(self, node: NodeProto, frame: _Frame, error: UnsupportedError) -> None:
        inner = f"in its definition, {node.op_type}: " if frame.caller else ""
        error.args = (f"{inner}{error}",)
        self.refusals.append((*_identity(node, frame), error))

    def _lowered(self, node: NodeProto, inputs: list[Any], frame: _Frame, readers: _Readers) -> list[Any]:
        domain, given = _domain(node), dict(self._given(node, frame))
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            given = {item.name: item for item in function.attribute_proto} | given
            prefix = f"{_identity(node, frame)[1]}/"
            results = self._call(function, inputs, given, dataclasses.replace(frame, prefix=prefix))
            return _enough(results, node)
        schema = _schema(node.op_type, frame.opsets.get(domain, 1), domain)
        lowering = OPS.get((domain, node.op_type))
        known = _attributes_of(lowering, schema)
        causes = [f"the attribute {name!r} is not supported" for name in given if name not in (known or ())]
        if known is None:
            causes = ["graphc does not have this op"]
        elif any(map(is_text, inputs)) and node.op_type not in _TAKE_STRINGS:
            causes.append("graphc has no string type for this op")
        for cause in causes:
            self._refuse(node, frame, UnsupportedError(cause))
        given = {
            name: item for name, item in given.items() if known is None or name in known or item.HasField("g")
        }
        run = partial(self._applied, node, schema, lowering, given, frame, readers)
        if not causes and not any(value is REFUSED for value in inputs):
            return run(inputs)
        graphs = [item.g for item in given.values() if item.type == AttributeProto.GRAPH]
        for graph in graphs:
            with suppress(_Interrupted):
                self._body(graph, frame)(*[REFUSED] * len(graph.input))
        if known is not None and not graphs:
            self._probe(node, frame, run, probing.trials(inputs, REFUSED, schema))
        raise _Interrupted

    def _probe(
        self, node: NodeProto, frame: _Frame, run: Callable[[list[Any]], object], trials: Iterable[list[Any]]
    ) -> None:
        """Records the node's own refusals, from the first trial that has any. One that passes shows none."""
        before = len(self.refusals)
        for inputs in trials:
            fits = False
            try:
                run(inputs)
                fits = True
            except UnsupportedError as error:
                self._refuse(node, frame, error)
            except (_Interrupted, _Located, GraphcError, *_OF_MALFORMED_NODES):
                pass
            self.refusals[before:] = [item for item in self.refusals[before:] if probing.is_own(item[2])]
            if fits or self.refusals[before:]:
                return

    def _applied(
        self,
        node: NodeProto,
        schema: onnx.defs.OpSchema | None,
        lowering: Lowering | None,
        given: dict[str, AttributeProto],
        frame: _Frame,
        readers: _Readers,
        inputs: list[Any],
    ) -> list[Any]:
        if lowering is None and node.op_type in _SUMMED_IN_FLOAT32:
            wide = [None if x is None else widen(x) for x in inputs]
            results = self._expanded(node, schema, wide, given, frame)
            return [None if x is None else cast(x, inputs[0].dtype) for x in results]
        if lowering is None:
            return _enough(self._expanded(node, schema, inputs, given, frame), node)
        known, version = _attributes_of(lowering, schema) or (), schema.since_version if schema else 1
        attributes = _defaults(schema) | given if schema else given
        values = {key: self._attribute(item, frame) for key, item in attributes.items() if key in known}
        if _is_legacy(schema):
            inputs, values = legacy.upgraded(node.op_type, version, inputs, values)
        if "call" in lowering.attributes:
            values["call"] = Call(
                version, node.output, readers, self._attempt, self._source.strings, frame.values.__getitem__
            )
        bound = lowering.signature.bind(*inputs, **values)
        found = lowering.function(*bound.args, **bound.kwargs)
        results = list(found) if isinstance(found, tuple) else [found]
        if node.op_type in _MOVES and (moved := [x for x in inputs if isinstance(x, Narrow)]):
            results = [narrowed(x, moved[0].element_type) for x in results]
        return _enough(results, node)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        before = len(self.refusals)
        try:
            yield
        except _Interrupted:
            own = self.refusals[before:]
            if not own:
                raise
            del self.refusals[before:]
            reasons = dict.fromkeys(f"{op} {name!r}: {error}" for op, name, error in own)
            cures = [error.cure for _, _, error in own if error.cure is not None]
            cure = frozenset().union(*cures) if len(cures) == len(own) else None
            raise UnsupportedError("; ".join(reasons), cure) from None
        except (_Located, GraphcError) as error:
            cause = error.args[0] if isinstance(error, _Located) else error
            if isinstance(cause, UnsupportedError) or not isinstance(cause, ShapeError | DTypeError):
                raise
            raise UnsupportedError(str(cause), ()) from None

    def _given(self, node: NodeProto, frame: _Frame) -> Iterator[tuple[str, AttributeProto]]:
        for item in node.attribute:
            found = frame.attributes.get(item.ref_attr_name) if item.ref_attr_name else item
            if found is not None and found.type:
                yield item.name, found

    def _attribute(self, item: AttributeProto, frame: _Frame) -> Any:
        value = onnx.helper.get_attribute_value(item)
        match item.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._source.tensor(value)
            case AttributeProto.GRAPH:
                return self._body(value, frame)
        return value

    def _body(self, graph: GraphProto, frame: _Frame) -> Body:
        weights = cache(partial(self.initializers, graph))  # read if it runs, and once for all its rounds

        def run(*inputs: Any) -> list[Any]:
            own = weights() | {item.name: value for item, value in zip(graph.input, inputs)}
            inner = dataclasses.replace(frame, values=frame.values.new_child(own), depth=frame.depth + 1)
            results = self._nodes(graph.node, [output.name for output in graph.output], inner)
            if any(value is REFUSED for value in results):
                raise _Interrupted
            return results

        return run

    def _call(
        self, function: FunctionProto, inputs: list[Any], given: Mapping[str, AttributeProto], frame: _Frame
    ) -> list[Any]:
        inner = dataclasses.replace(
            frame,
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs))),
            opsets={**frame.opsets, **opsets_of(function)},
            attributes=given,
            depth=frame.depth + 1,
        )
        defined = {name for node in function.node for name in node.output} | set(function.input)
        return self._nodes(
            function.node, [name if name in defined else "" for name in function.output], inner
        )

    def _expanded(
        self, node: NodeProto, schema: Any, inputs: list[Any], given: dict[str, AttributeProto], frame: _Frame
    ) -> list[Any]:
        """The node's results, by way of the body that ONNX defines its op with."""
        if schema.has_context_dependent_function:
            names = [name * (value is not None) for name, value in zip(node.input, inputs)]
            call = NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=node.output)
            for name, item in given.items():
                call.attribute.append(item)
                call.attribute[-1].name = name
            body = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                call.SerializeToString(),
                [_type_of(value).SerializeToString() for value in inputs],
            )
        else:
            body = schema.get_function_with_opset_version(max(schema.function_opset_versions))
        if not body:
            raise UnsupportedError("ONNX defines no body for it with these types and attributes")
        inner = dataclasses.replace(frame, caller=_identity(node, frame))
        return self._call(FunctionProto.FromString(body), inputs, _defaults(schema) | given, inner)
