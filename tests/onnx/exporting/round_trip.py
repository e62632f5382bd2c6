"""Exporting a graph, and running the file in ONNX Runtime and in graphc."""

import ctypes
import tempfile
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

import graphc as gc
from graphc.program.structure import flatten

LEVELS = onnxruntime.GraphOptimizationLevel


def session_of(source, optimized=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = LEVELS.ORT_ENABLE_ALL if optimized else LEVELS.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(source, options)


def _as_ort_value(array):
    if array.dtype == ml_dtypes.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, onnx.TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _as_array(value):
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if 0 not in value.shape() else b""
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def run(session, feed):
    """`session.run`, which also takes and gives bfloat16."""
    arrays = {x.name: np.asarray(feed[x.name], order="C") for x in session.get_inputs()}
    values = {name: _as_ort_value(array) for name, array in arrays.items()}
    return [_as_array(value).copy() for value in session.run_with_ort_values(None, values)]


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


class Exported:
    """A file that the full checker has accepted."""

    def __init__(self, outputs, **options):
        self.tensors = [tensor for _, tensor in flatten(outputs)[0]]
        with tempfile.TemporaryDirectory() as folder:
            gc.onnx.export(outputs, path := Path(folder, "model.onnx"), **options)
            self.data = path.read_bytes()
        self.model = onnx.load_from_string(self.data)
        onnx.checker.check_model(self.model, full_check=True)
        self.ops = Counter(node.op_type for node in nodes_of(self.model.graph))

    def runner(self, name):
        """A function from a feed to the list of results."""
        if name != "graphc":
            session = session_of(self.data, optimized=name == "optimized")
            return lambda feed: run(session, feed)
        program = gc.compile(list(gc.onnx.load(self.data).outputs.values()), "reference")
        return lambda feed: program({name: feed[name] for name in program.inputs})

    def agrees(self, *feeds, nmse=1e-10):
        """With the reference device: in ONNX Runtime, optimized and not, and loaded again."""
        reference = gc.compile(self.tensors, "reference")
        for name in RUNNERS:
            results = self.runner(name)
            for feed in feeds:
                own = {key: feed[key] for key in feed if key in (*reference.inputs, *reference.dims)}
                for at, (expected, found) in enumerate(zip(reference(own), results(feed), strict=True)):
                    where = f"{name}, output {at}, at { {key: np.shape(x) for key, x in feed.items()} }"
                    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), where
                    if expected.dtype.kind in "biu":
                        np.testing.assert_array_equal(found, expected, where)
                    assert gc.testing.nmse(expected, found) <= nmse, where
        return self


RUNNERS = ("plain", "optimized", "graphc")
