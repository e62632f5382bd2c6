"""ONNX's standard back-end interface, which `onnx.backend.test.BackendTest` and other tools drive.

`device` is "CPU", or any name in `gc.devices()`. Models run as in `InferenceSession`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphc.errors import needed
from graphc.importing.refusals import UnsupportedError

needed("onnx", __name__)
# ruff: noqa: E402

import onnx
from onnx.backend.base import BackendRep, namedtupledict

from graphc.backends import devices
from graphc.errors import UsageError
from graphc.onnx.reading import Source
from graphc.onnx.running import ModelRunner

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _device_name(device: str) -> str:
    return "cpu" if device in ("CPU", "CPU:0") else device


def _conforming(model: onnx.ModelProto | str | bytes) -> Source:
    """This interface runs only what meets ONNX's node tests.

    Those of the inverse DFT expect the rounding error of NumPy's float32 FFT, 2e-7, where the value is 0.
    """
    source = Source(model)
    for node in source.model.graph.node:
        flags = {item.name for item in node.attribute if item.i}
        if node.op_type == "DFT" and "inverse" in flags and "onesided" not in flags:
            raise UnsupportedError(
                f"DFT {node.name!r}: the two-sided inverse does not round as ONNX's node tests expect, so "
                "this interface leaves it out; gc.onnx.load runs it"
            )
    return source


class _Prepared(BackendRep):
    def __init__(self, source: Source, device: str) -> None:
        self._runner = ModelRunner(source)
        self._runner.compile_for(_device_name(device))
        self._names = [info.name for info in self._runner.inputs]
        self._results = namedtupledict("Outputs", [info.name for info in source.model.graph.output])

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by place or by name. `inputs` is a list in the graph's order, a dict, or one array."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(listed) != len(self._names):
                raise UsageError(f"run: the model takes the inputs {self._names}")
            inputs = dict(zip(self._names, listed))
        return self._results(*self._runner.run(inputs))


def supports_device(device: str) -> bool:
    return _device_name(device) == "cpu" or (device.islower() and device in ("opencl", *devices()))


def prepare(model: onnx.ModelProto | str | bytes, device: str = "CPU", **options: Any) -> BackendRep:
    """Something to `run`. Raises `UnsupportedError` for a model that graphc cannot run."""
    return _Prepared(_conforming(model), device)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    try:
        ModelRunner(_conforming(model)).check()
    except UnsupportedError:
        return False
    return supports_device(device)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """One node's outputs, at `opset_version` or else the newest."""
    helper = onnx.helper
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    version = options.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
    return run_model(model, arrays, device)
