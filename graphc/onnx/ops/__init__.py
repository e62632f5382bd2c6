"""The ONNX ops, by family. Importing this fills the registry."""

from graphc.onnx.ops import (  # noqa: F401
    activations,
    attention,
    control,
    elementwise,
    indexing,
    norms,
    onnxruntime,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    windows,
)
