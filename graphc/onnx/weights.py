"""Which of a model's initializers are weights. ONNX does not say, so their readers and their names decide."""

from __future__ import annotations

import math
import re
from collections import defaultdict

import numpy as np
from onnx import ModelProto, NodeProto

from graphc.ir import dtypes
from graphc.ir.dtypes import Array
from graphc.onnx import folding
from graphc.onnx.initializers import Initializers, as_leaf
from graphc.onnx.ordering import all_nodes
from graphc.tensors import Tensor
from graphc.tensors.operands import as_parameter

_LAYER = re.compile(r"Conv|Gemm|MatMul|Normalization|PRelu|RNN|GRU|LSTM|Attention")
_QUANTIZED = re.compile(r"uantize|^Q[A-Z]|Integer|NBits|Bnb4")
_ARITHMETIC = re.compile(r"Add|Sub|Mul|Div|Neg|Abs|Exp|Sigmoid|Softplus|Tanh|Clip|Expand|Concat|Gather")
_PASSING_ON = ("Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
_SETTINGS_FROM = {"Clip": 1, "Pad": 1, "Dropout": 1, "OneHot": 1, "RotaryEmbedding": 1}  # by input
_STATISTICS = {3: "running_mean", 4: "running_var"}  # by input of BatchNormalization
_ATTRIBUTE_PATH = re.compile(r"(?!.*(const|scalar|eps|_\d+$))[a-z_]\w*(\.\w+)*", re.IGNORECASE)
_IN_ACTIVATIONS = (0.5, 1, 2, 3, 0.044715, math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi))
_MASKING = 1e30


class _Roles:
    def __init__(self, model: ModelProto) -> None:
        nodes = list(all_nodes(model.graph.node))
        self._makers = {name: node.op_type for node in nodes for name in node.output}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in nodes:
            for at, name in enumerate(node.input):
                self._readers[name].append((node, at))
        self._is_pytorchs = model.producer_name == "pytorch"
        self._has_activations = any(node.op_type in ("Erf", "Tanh", "Exp") for node in nodes)
        # PyTorch's newer exporter lists the module's parameters and buffers.
        signature = "".join(
            str(x.value) for x in model.graph.metadata_props if "graph_signature" in str(x.key)
        )
        self.listed = {
            name: kind for kind, name in re.findall(r"(PARAMETER|BUFFER) target='(.*?)'", signature)
        }

    def uses(self, name: str) -> list[tuple[NodeProto, int]]:
        """The nodes that compute with it, and as which of their inputs."""
        names, found = [name], []
        for alias in names:
            for node, at in self._readers.get(alias, ()):
                if node.op_type not in _PASSING_ON or at:
                    found.append((node, at))
                else:
                    names += [output for output in node.output if output not in names]
        return found

    def is_setting(self, node: NodeProto, at: int) -> bool:
        if _QUANTIZED.search(str(node.op_type)):
            return (node.op_type, at) != ("QuantizeLinear", 0)
        if "DynamicQuantizeLinear" in map(self._makers.get, node.input):  # a product of two scales
            return True
        return at >= _SETTINGS_FROM.get(node.op_type, math.inf)

    def _is_of_a_layer(self, node: NodeProto, rank: int) -> bool:
        is_bias = node.op_type == "Add" and rank > 0 and "MatMul" in map(self._makers.get, node.input)
        return is_bias or bool(_LAYER.search(str(node.op_type)))

    def _is_of_a_formula(self, node: NodeProto, value: float) -> bool:
        """Rules recognise norms and activations by their numbers."""
        after = (reader.op_type for name in node.output for reader, _ in self.uses(name))
        if node.op_type == "Add" and not {"Sqrt", "Pow", "Reciprocal"}.isdisjoint(after):
            return True
        return self._has_activations and any(math.isclose(value, x, rel_tol=2**-7) for x in _IN_ACTIVATIONS)

    def is_learned_number(self, name: str, value: Array) -> bool:
        """For an initializer of one element, which is more often a constant of the model's code."""
        nodes = [node for node, _ in self.uses(name)]
        if name in self.listed or any(self._is_of_a_layer(node, value.ndim) for node in nodes):
            return True
        if self.listed or not _ATTRIBUTE_PATH.fullmatch(name):
            return False
        if self._is_pytorchs:
            return True
        number = float(value.flat[0])
        return all(
            _ARITHMETIC.fullmatch(str(x.op_type)) and not self._is_of_a_formula(x, number) for x in nodes
        )


def _is_statistic(node: NodeProto, at: int) -> bool:
    return node.op_type == "BatchNormalization" and at in _STATISTICS


def _is_mask(values: Array) -> bool:
    """An optimizer would make NaN of it."""
    largest = min(_MASKING, float(dtypes.limits(dtypes.as_dtype(values.dtype))[1]))
    with np.errstate(invalid="ignore"):
        return not float(values.min()) > -largest or not float(values.max()) < largest


def weights_of(initializers: Initializers) -> dict[str, Tensor]:
    """Parameters and buffers. An import may yet find that one decides a shape, and `pin` it."""
    roles, weights = _Roles(initializers.source.model), {}
    for name, x in list(initializers.tensors.items()):
        if not dtypes.is_float(x.dtype) or not x.size:
            continue
        uses, values = roles.uses(name), folding.stored(x)
        if uses and all(roles.is_setting(*use) for use in uses):
            continue
        if x.size == 1 and not roles.is_learned_number(name, values):
            continue
        statistics = [use for use in uses if _is_statistic(*use)]
        is_buffer = roles.listed.get(name) == "BUFFER" or _is_mask(values)
        is_buffer |= bool(statistics) and len(statistics) == len(uses)
        weights[name] = as_leaf(x) if is_buffer else as_parameter(as_leaf(x))
        # Exporters merge equal initializers, such as a fresh norm's variance and its scale.
        for node, at in () if is_buffer else statistics:
            node.input[at] = f"{node.name or node.output[0]}.{_STATISTICS[at]}"
            weights[node.input[at]] = x.realize(device="reference")
    initializers.tensors |= weights
    folding.hold_back(weights.values())
    return weights
