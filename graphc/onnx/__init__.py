"""Importing and exporting ONNX models. The onnx package is imported when a model is first loaded."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from graphc.errors import UsageError, needed
from graphc.importing.model import Model
from graphc.importing.refusals import UnsupportedError
from graphc.onnx.interface import ModelMetadata, NodeArg
from graphc.onnx.providers import get_all_providers, get_available_providers, get_device
from graphc.onnx.session import InferenceSession
from graphc.onnx.session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from graphc.tensors.random import manual_seed as set_seed

if TYPE_CHECKING:
    from onnx import ModelProto

    from graphc.nn.module import Module
    from graphc.tensors import Tensor

__all__ = ["Model", "UnsupportedError", "export", "load"]
# ONNX Runtime's names, so that `import graphc.onnx as ort` works.
__all__ += [
    "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "InferenceSession", "ModelMetadata",
    "NodeArg", "RunOptions", "SessionOptions", "disable_telemetry_events", "enable_telemetry_events",
    "get_all_providers", "get_available_providers", "get_device", "preload_dlls",
    "set_default_logger_severity", "set_default_logger_verbosity", "set_seed",
]  # fmt: skip
__version__ = "1.32.0"  # of the ONNX Runtime that it agrees with, for code that asks


def load(
    source: str | os.PathLike[str] | bytes | ModelProto,
    *,
    dims: Mapping[str, int] | None = None,
    constants: Mapping[str, object] | None = None,
) -> Model:
    """An ONNX model, from its path, its bytes or a `ModelProto`. Compile its `outputs`.

    Named dims become dynamic dims, unless `dims` fixes them. `constants` fixes the values of inputs, such as
    one that chooses a branch. `UnsupportedError` lists everything in the model that graphc cannot run.
    """
    needed("onnx", "gc.onnx.load")
    from graphc.onnx.importer import imported, shapes_with
    from graphc.onnx.reading import Source

    for name, value in (("dims", dims), ("constants", constants)):
        if not isinstance(value, Mapping | None):
            raise UsageError(f"load: {name} is a dict from names to values, not a {type(value).__name__}")
    opened = Source(source)
    return imported(
        opened, constants, shapes_with(opened, {str(name): size for name, size in (dims or {}).items()})
    )


def export(
    outputs: object,
    path: str | os.PathLike[str],
    *,
    state_dict: Module | Mapping[str, Tensor] | None = None,
    standard: bool = False,
    external_data: bool = False,
) -> None:
    """Write a tensor, or a tuple, list or dict of them, as an ONNX model with its dynamic dims and loops.

    `state_dict`, or a module's, names the weights. They go to `<path>.data` with `external_data`, or if they
    pass 2 GB. `standard` keeps to ONNX's own ops for quantized weights too. `UnsupportedError` lists
    everything that cannot be exported, and then nothing is written.
    """
    needed("onnx", "gc.onnx.export")
    from graphc.onnx import exporting

    exporting.export(outputs, path, state_dict, standard, external_data)


def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("graphc.onnx.backend")
    raise AttributeError(f"module 'graphc.onnx' has no attribute {name!r}")
