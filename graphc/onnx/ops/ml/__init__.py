"""The `ai.onnx.ml` domain, which skl2onnx writes."""

from graphc.onnx.ops.ml import features, linear, trees  # noqa: F401
