"""The ONNX ops, by family. Importing this fills the registry."""

from graphc.onnx.ops import activations, elementwise, indexing, norms, products, reductions, shapes, windows

__all__ = ["activations", "elementwise", "indexing", "norms", "products", "reductions", "shapes", "windows"]
