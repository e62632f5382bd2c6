"""ONNX's standard back-end interface, which `onnx.backend.test.BackendTest` and other tools drive.

`device` is "CPU", or any name in `gc.devices()`. A model is compiled once for every size. One that
`gc.onnx.load` refuses only for want of a shape, such as a Reshape to a shape that is an input, is compiled
for the shapes and the shape-valued inputs of each call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from graphc.importing.model import Model
from graphc.importing.refusals import LARGEST_FIXED, UnsupportedError, needed

needed("onnx", __name__)
# ruff: noqa: E402

import onnx
from onnx.backend.base import BackendRep, namedtupledict

from graphc.backends import devices
from graphc.errors import ShapeError, UsageError
from graphc.onnx.importer import fed_inputs, imported, optional_inputs
from graphc.onnx.reading import Source
from graphc.program.program import Program

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SPECIAL_PROGRAMS_KEPT = 32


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
        self._source, self._device = source, _device_name(device)
        self._names = [info.name for info in fed_inputs(source.model.graph)]
        self._optional = optional_inputs(source.model)
        self._results = namedtupledict("Outputs", [info.name for info in source.model.graph.output])
        self._fixed: frozenset[str] = frozenset()
        self._special = lru_cache(_SPECIAL_PROGRAMS_KEPT)(self._compiled_for)
        self._general: Program | None = None
        try:
            self._general = self._compiled(imported(source))
        except UnsupportedError as error:
            if error.cure is None:
                raise

    def _compiled(self, model: Model) -> Program:
        return Program([model.outputs[info.name] for info in self._source.model.graph.output], self._device)

    def _compiled_for(
        self, names: tuple[str, ...], *facts: tuple[tuple[int, ...], Any, bytes | None]
    ) -> Program:
        named = dict(zip(names, facts))
        constants = {
            name: np.frombuffer(data, dtype).reshape(shape)
            for name, (shape, dtype, data) in named.items()
            if data is not None
        }
        return self._compiled(imported(self._source, constants, {name: x[0] for name, x in named.items()}))

    def _special_program(self, arrays: Mapping[str, Any]) -> Program:
        while True:
            facts = (
                (x.shape, x.dtype, x.tobytes() if name in self._fixed else None) for name, x in arrays.items()
            )
            try:
                return self._special(tuple(arrays), *facts)
            except UnsupportedError as error:
                if not error.cure or any(arrays[name].size > LARGEST_FIXED for name in error.cure):
                    raise
                self._fixed |= error.cure

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by place or by name. `inputs` is a list in the graph's order, a dict, or one array."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip(self._names, listed)) if len(listed) == len(self._names) else {}
        names = self._names + [name for name in self._optional if name in inputs]
        if inputs.keys() != set(names):
            raise UsageError(f"run: the model takes the inputs {self._names}")
        arrays = {name: np.asarray(inputs[name]) for name in names}
        if self._general is not None and names == self._names:
            with suppress(ShapeError):  # such as a dynamic dim that is 1, and broadcasts
                return self._results(*self._general(arrays))
        program = self._special_program(arrays)
        return self._results(*program({name: arrays[name] for name in program.inputs}))


def supports_device(device: str) -> bool:
    return _device_name(device) == "cpu" or (device.islower() and device in ("opencl", *devices()))


def prepare(model: onnx.ModelProto | str | bytes, device: str = "CPU", **options: Any) -> BackendRep:
    """Something to `run`. Raises `UnsupportedError` for a model that graphc cannot run."""
    return _Prepared(_conforming(model), device)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    try:
        imported(_conforming(model))
    except UnsupportedError as error:
        return error.cure is not None and supports_device(device)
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
