"""A model of one node in any opset, and how graphc's results for it differ from ONNX Runtime's."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import graphc as gc


def opsets_of(op):
    """Each opset in which the op changed, from 7, which is ONNX Runtime's oldest."""
    schemas = (item for item in onnx.defs.get_all_schemas_with_history() if item.name == op)
    return sorted({max(item.since_version, 7) for item in schemas if not item.domain and not item.deprecated})


@dataclass
class Case:
    """Each argument becomes an input or an attribute, whichever the op has by that name in this opset."""

    op: str
    opset: int
    inputs: list[np.ndarray]  # values of the first input; the axes on which they differ can be dynamic
    arguments: dict = field(default_factory=dict)
    outputs: int = 1
    tolerance: float = 1e-4

    def model(self, shape):
        schema, x = onnx.defs.get_schema(self.op, self.opset), self.inputs[0]
        given = {name: value for name, value in self.arguments.items() if value is not None}
        names = ["x", *(item.name if item.name in given else "" for item in schema.inputs[1:])]
        while not names[-1]:
            names.pop()
        results = [f"y{at}" for at in range(self.outputs)]
        node = helper.make_node(self.op, names, results)
        for name in given.keys() & schema.attributes.keys():
            value = np.asarray(given[name]).tolist()
            node.attribute.append(helper.make_attribute(name, value, attr_type=schema.attributes[name].type))
        graph = helper.make_graph(
            [node],
            "case",
            [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
            [onnx.ValueInfoProto(name=name) for name in results],
            [onnx.numpy_helper.from_array(np.asarray(given[name]), name) for name in names[1:] if name],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def __str__(self):
        shown = {
            name: np.shape(value) if np.size(value) > 10 or np.ndim(value) > 1 else np.asarray(value).tolist()
            for name, value in self.arguments.items()
            if value is not None
        }
        return f"{self.op}-{self.opset} of {self.inputs[0].dtype} with {shown}"


def session_for(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    is_proto = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(source.SerializeToString() if is_proto else source, options)


def _answers(case, shape):
    """ONNX Runtime's results for each input that it takes."""
    for x in case.inputs:
        try:
            yield x, session_for(case.model(shape)).run(None, {"x": x})
        except Exception:  # its errors share no base class
            continue


def _difference(expected, found, tolerance):
    for want, got in zip(expected, found, strict=True):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        relative = tolerance * (want.dtype.kind == "f")
        if (wrong := ~np.isclose(got, want, relative, tolerance, equal_nan=True)).any():
            return f"{got[wrong][:4]}, not {want[wrong][:4]}, at {np.argwhere(wrong)[:4].tolist()}"
    return None


def compared(case, device):
    """For each run at fixed sizes and at dynamic ones: what differs, or None."""
    by_axis = zip(*(x.shape for x in case.inputs))
    dynamic = tuple(sizes[0] if len(set(sizes)) == 1 else f"n{at}" for at, sizes in enumerate(by_axis))
    programs = {}
    for x, expected in _answers(case, dynamic):
        for shape in dict.fromkeys([x.shape, dynamic]):
            try:
                if shape not in programs:
                    programs[shape] = gc.compile(gc.onnx.load(case.model(shape)).outputs, device)
                difference = _difference(expected, programs[shape](x=x).values(), case.tolerance)
            except gc.GraphcError as error:
                if shape == dynamic != x.shape and "give load their dims=" in str(error):
                    continue
                difference = f"{type(error).__name__}: {error}"
            yield difference and f"{case}, at {x.shape} as {shape}: {difference}"
