"""How each library runs a piece of work. A module here is imported only in that library's own process.

Its `forms(work, options)` loads the weights, and names the ways to run the work that might be the fastest.
Each is a function that compiles one, and gives a `Contender` whose result is an array or a list of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from harness import Contender

Forms = dict[str, Callable[[], Contender]]


class Unsupported(Exception):
    """The library has no way to do this work."""


class Library(NamedTuple):
    title: str
    module: str  # in this package
    package: str  # that must be installed


LIBRARIES = {
    "graphc": Library("graphc", "with_graphc", "graphc"),
    "onnxruntime": Library("ONNX Runtime", "with_onnxruntime", "onnxruntime"),
    "openvino": Library("OpenVINO", "with_openvino", "openvino"),
    "torch": Library("PyTorch", "with_torch", "torch"),
    "torch.compile": Library("torch.compile", "with_torch_compile", "torch"),
    "numpy": Library("NumPy", "with_numpy", "numpy"),
    "jax": Library("JAX", "with_jax", "jax"),
    "tinygrad": Library("tinygrad", "with_tinygrad", "tinygrad"),
    "loop": Library("a bare loop", "bare_loop", "llvmlite"),
}
PEERS = tuple(name for name in LIBRARIES if name not in ("graphc", "loop"))
GPU_PEERS = ("torch", "torch.compile")
