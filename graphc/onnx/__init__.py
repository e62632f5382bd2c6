"""Importing ONNX models. The onnx package is imported when a model is first loaded."""

from __future__ import annotations

from typing import Any


def from_torch(module: Any, inputs: Any) -> Any:
    raise NotImplementedError
