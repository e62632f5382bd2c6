"""The same chain of blocks, with the same weights, in PyTorch and in ONNX Runtime."""

from __future__ import annotations

import argparse
import tempfile
import timeit
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Contender, console
from numpy.typing import NDArray
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import gelu, scaled_dot_product_attention
from vit import EPS, HEADS, HIDDEN, WIDTH

import graphc as gc

_CUDA_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "plain": SDPBackend.MATH,
}
_OPSETS = (20, 23)  # the exporter writes attention out in the first, and as one op in the second


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, EPS), nn.LayerNorm(WIDTH, EPS)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: torch.Tensor) -> Any:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.projection(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(gelu(self.up(self.norm2(x)), approximate="tanh"))


def _from_numpy(array: NDArray[Any]) -> torch.Tensor:
    """By way of float32, since PyTorch cannot read NumPy's bfloat16."""
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def as_array(result: torch.Tensor) -> NDArray[Any]:
    return result.float().cpu().numpy()


def twin(model: gc.nn.Module, x: NDArray[Any], options: argparse.Namespace) -> tuple[nn.Module, torch.Tensor]:
    """The model and its input in PyTorch: on the GPU if graphc runs on one, with TF32 off."""
    torch.set_num_threads(options.threads)
    torch.set_float32_matmul_precision("highest")
    place = "cuda" if options.device.startswith("opencl") and torch.cuda.is_available() else "cpu"
    with torch.device("meta"):
        module = nn.Sequential(*(Block() for _ in range(options.blocks)))
    weights = {name: _from_numpy(leaf.numpy()) for name, leaf in model.state_dict().items()}
    module.load_state_dict(weights, assign=True)
    return module.to(place).eval().requires_grad_(False), _from_numpy(x).to(place)


def _pytorch(
    forward: Callable[[torch.Tensor], torch.Tensor],
    x: torch.Tensor,
    attention: SDPBackend | None,
    read_back: bool,
) -> Contender:
    def run() -> torch.Tensor:
        with torch.inference_mode(), nullcontext() if attention is None else sdpa_kernel(attention):
            result = forward(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        return result.cpu() if read_back else result

    return Contender(run, as_array)


def _attention_back_ends(x: torch.Tensor) -> dict[str, SDPBackend | None]:
    """Those that take this dtype and length, by the ends of their contenders' names."""
    if not x.is_cuda:
        return {"": None}
    heads = x.unflatten(2, (HEADS, -1)).transpose(1, 2)
    usable: dict[str, SDPBackend | None] = {}
    for name, backend in _CUDA_ATTENTION.items():
        try:
            with warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
                scaled_dot_product_attention(heads, heads, heads)
            usable[f", {name} attention"] = backend
        except RuntimeError as error:
            console.print(f"PyTorch's {name} attention does not run here: {error}", markup=False)
    return usable


def _compiled(module: nn.Module, x: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    settings = {"max_autotune": True, "triton.cudagraphs": True} if x.is_cuda else {}
    return torch.compile(module, options={"freezing": True, **settings})


def _onnx_runtime(module: nn.Module, x: torch.Tensor, opset: int, threads: int) -> Contender:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    settings.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chain.onnx")
        torch.onnx.export(module, (x,), path, input_names=["x"], opset_version=opset, verbose=False)
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    inputs = {"x": x.numpy()}
    return Contender(lambda: session.run(None, inputs)[0])


def contenders(model: gc.nn.Module, data: NDArray[Any], options: argparse.Namespace) -> dict[str, Contender]:
    """Each peer sees one fixed length, which is its fastest setting."""
    module, x = twin(model, data, options)
    console.print(
        f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if x.is_cuda else 'the CPU'}"
    )
    found, back_ends = {}, _attention_back_ends(x)
    for suffix, attention in back_ends.items():
        found[f"PyTorch{suffix}"] = _pytorch(module, x, attention, options.read_back)
    if options.compiled:  # attention stays a library call, so the best one in eager mode is the best here
        suffix = min(
            back_ends,
            key=lambda suffix: min(timeit.repeat(found[f"PyTorch{suffix}"].run, repeat=3, number=1)),
        )
        found[f"torch.compile{suffix}"] = _pytorch(
            _compiled(module, x), x, back_ends[suffix], options.read_back
        )
    if not x.is_cuda and options.dtype != "bfloat16":  # for which ONNX Runtime has no CPU kernels
        for opset in _OPSETS:
            found[f"ONNX Runtime, opset {opset}"] = _onnx_runtime(module, x, opset, options.threads)
    return found
