"""A model's initializers as tensors, beside a proto that no longer holds them. Many imports share both."""

from __future__ import annotations

import copy
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from graphc.ir import dtypes
from graphc.onnx.reading import Source
from graphc.tensors import Tensor

_FIRST_WITH_DEFAULTS = 4  # older formats had to list every weight among the inputs
_LARGEST_LEFT_IN_NODE = 4096  # bytes
_OWN_TYPES = frozenset(map(helper.np_dtype_to_tensor_dtype, dtypes.ALL))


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


def as_leaf(x: Tensor) -> Tensor:
    return x if x.is_leaf else x.realize(device="reference")


def as_default(x: Tensor, name: str) -> Tensor:
    """A leaf, which a call may replace by this name."""
    if type(x) is not Tensor:  # refused, or of a type that no call can give
        return x
    leaf = as_leaf(x)
    leaf.storage.default_for = name
    return leaf


def _large_constant(node: NodeProto) -> TensorProto | None:
    """Some exporters write their weights as `Constant` nodes."""
    if (node.op_type, node.domain, len(node.attribute), len(node.output)) != ("Constant", "", 1, 1):
        return None
    value = node.attribute[0].t
    return value if value.data_type in _OWN_TYPES and value.ByteSize() > _LARGEST_LEFT_IN_NODE else None


def _with(message: Any, **changes: Any) -> Any:
    """A new message, since clearing a field frees nothing."""
    fields = {field.name: value for field, value in message.ListFields() if not isinstance(value, bytes)}
    return type(message)(**fields | changes)


class Initializers:
    def __init__(self, source: Source) -> None:
        graph = source.model.graph
        # Protobuf gives bytes for a name that is not UTF-8, and takes no such name back.
        self.numbers = own = {
            x.name: at
            for at, x in enumerate(graph.initializer)
            if x.data_type in _OWN_TYPES and isinstance(x.name, str)
        }
        self.tensors = {name: source.initializer(number) for name, number in own.items()}
        # These are smaller as they lie, so each import reads them anew.
        self.packed = GraphProto(
            initializer=[
                source.whole_initializer(at) for at, x in enumerate(graph.initializer) if x.name not in own
            ],
            sparse_initializer=graph.sparse_initializer,
        )
        self.constants: dict[str, Tensor] = {}
        nodes = []
        for node in graph.node:
            if (value := _large_constant(node)) is None:
                nodes.append(node)
            else:
                self.constants[node.output[0]] = source.tensor(value)
        named = [*graph.initializer, *(item.values for item in graph.sparse_initializer)]
        stubs = [TensorProto(name=x.name) if isinstance(x.name, str) else x for x in named]
        self.source = copy.copy(source)
        self.source.file = source.file.without_data()
        self.source.model = _with(
            source.model, graph=_with(graph, node=nodes, initializer=stubs, sparse_initializer=[])
        )
        for name in own.keys() & optional_inputs(source.model):
            self.tensors[name] = as_default(self.tensors[name], name)
