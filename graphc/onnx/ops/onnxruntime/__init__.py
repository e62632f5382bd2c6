"""ONNX Runtime's own ops, which its optimizers and quantizers write. They do as its CPU kernels do."""

from graphc.onnx.ops.onnxruntime import attention, blocked, embeddings, fusions, quantized  # noqa: F401
