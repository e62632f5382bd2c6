"""PyTorch in inference mode, with fused attention. It runs on CUDA if graphc is on a GPU, with TF32 off."""

from __future__ import annotations

import copy
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import exports
import numpy as np
import torch
from harness import Contender
from numpy.typing import NDArray
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from suite.peers import Forms, Unsupported
from suite.work import Chain, Embedding, Model, Work

XP = SimpleNamespace(
    sqrt=torch.sqrt,
    tanh=torch.tanh,
    relu=torch.relu,
    softmax=torch.softmax,
    permute_dims=torch.permute,
    linear=functional.linear,
    gelu=functional.gelu,
    attention=functional.scaled_dot_product_attention,
    ascontiguousarray=lambda x: x.contiguous(),
    layer_norm=lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
)
_CUDA_ATTENTION = {
    "flash attention": SDPBackend.FLASH_ATTENTION,
    "cuDNN attention": SDPBackend.CUDNN_ATTENTION,
    "efficient attention": SDPBackend.EFFICIENT_ATTENTION,
    "plain attention": SDPBackend.MATH,
}


def as_array(result: torch.Tensor) -> NDArray[Any]:
    return result.float().cpu().numpy()


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    """A copy, aligned as PyTorch likes it. By way of float32 for bfloat16, which it cannot read."""
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


class _Formula(torch.nn.Module):
    """torch.compile packs only those weights that are a module's parameters."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self.formula = work.forward
        self.layers = torch.nn.ModuleList(
            torch.nn.ParameterDict({name: _tensor(weight) for name, weight in layer.items()})
            for layer in work.layers()
        )

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.formula(XP, self.layers, *inputs)


class _Embedding(torch.nn.Module):
    def __init__(self, work: Embedding) -> None:
        import embed
        import transformers

        super().__init__()
        config = transformers.BertConfig(**vars(embed.Config()))
        self.bert = transformers.BertModel(config, add_pooling_layer=False)
        self.bert.load_state_dict({name: _tensor(weight) for name, weight in work.weights(self.bert).items()})

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return functional.normalize((states * mask[..., None]).sum(1))


def _module(work: Work) -> torch.nn.Module:
    if isinstance(work, Embedding):
        return _Embedding(work)
    return exports.module(work.name) if isinstance(work, Model) else _Formula(work)


class Twin:
    """The work as a PyTorch module with its inputs."""

    def __init__(self, work: Work, options: Namespace) -> None:
        self.work, self.on_gpu = work, options.device != "cpu"
        if self.on_gpu and not torch.cuda.is_available():
            raise Unsupported("it finds no CUDA device")
        torch.set_num_threads(options.threads)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        self.place = "cuda" if self.on_gpu else "cpu"
        self.has_images = isinstance(work, Model) and "pixel_values" in work.shapes()
        self.module = _module(work).to(self.place).eval().requires_grad_(False)
        if self.has_images:
            self.module.to(memory_format=torch.channels_last)
        place = "cpu" if work.from_host else self.place
        self.calls = [[_tensor(x).to(place) for x in inputs.values()] for inputs in work.calls()]

    def attentions(self) -> dict[str, SDPBackend | None]:
        """The back ends that take this dtype and length."""
        if not (self.on_gpu and isinstance(self.work, Chain)):
            return {"": None}
        heads = self.calls[0][0].unflatten(2, (self.work.heads, -1)).transpose(1, 2)
        usable: dict[str, SDPBackend | None] = {}
        for name, backend in _CUDA_ATTENTION.items():
            with suppress(RuntimeError), warnings.catch_warnings(action="ignore"), sdpa_kernel(backend):
                XP.attention(heads, heads, heads)
                usable[name] = backend
        return usable

    def contender(self, forward: Callable[..., Any], attention: SDPBackend | None) -> Contender:
        if not (self.on_gpu or self.work.from_host):  # nothing around the call, which may be a short one
            return Contender(partial(forward, *self.calls[0]), as_array)
        to_host = self.work.from_host or self.work.read_back
        layout = torch.channels_last if self.has_images else torch.preserve_format

        def call(inputs: list[torch.Tensor]) -> torch.Tensor:
            result = forward(*(x.to(self.place, memory_format=layout) for x in inputs))
            result = result[0] if isinstance(result, tuple) else result
            if self.on_gpu:
                torch.cuda.synchronize()
            return result.cpu() if to_host else result

        def run() -> list[torch.Tensor]:
            with nullcontext() if attention is None else sdpa_kernel(attention):
                return [call(inputs) for inputs in self.calls]

        return Contender(run, lambda results: [as_array(result) for result in results], self.facts)

    def facts(self) -> dict[str, str]:
        return {"device": torch.cuda.get_device_name()} if self.on_gpu else {}


def _with_plain_attention(module: torch.nn.Module) -> torch.nn.Module:
    """For a model of transformers'. On short inputs this can beat the fused attention."""
    changed = copy.deepcopy(module)
    next(changed.children()).set_attn_implementation("eager")
    return changed


def forms(work: Work, options: Namespace) -> Forms:
    twin = Twin(work, options)
    # The formula alone is quicker to call than the module around it.
    forward = twin.module
    if isinstance(forward, _Formula):
        forward = partial(work.forward, XP, [dict(layer) for layer in forward.layers])
    found = {name: partial(twin.contender, forward, backend) for name, backend in twin.attentions().items()}
    if isinstance(work, Model) and work.name in ("minilm", "vit"):
        found["plain attention"] = lambda: twin.contender(_with_plain_attention(twin.module), None)
    return found


# For the whole process, since entering it takes longer than the shortest calls do.
around_everything = torch.inference_mode
