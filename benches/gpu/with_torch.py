"""PyTorch's side: compiled for the size that is timed, and replayed as one CUDA graph with its copies.

The models are plain functions, with the projections joined as graphc's are. Without CUDA nothing is captured.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import train_gpt
import train_torch
from harness import Contender
from numpy.typing import NDArray
from suite.peers.with_torch import XP, as_array
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu import models
from gpu.rows import Row

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]

Compiler = Callable[[Any], Any]


def _placed(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(PLACE)
    layout = torch.channels_last if array.ndim == 4 else torch.preserve_format
    return torch.from_numpy(array).to(PLACE, memory_format=layout)


def _placed_layers(layers: Any) -> list[dict[str, torch.Tensor]]:
    return [{name: _placed(weight) for name, weight in layer.items()} for layer in layers]


def captured(work: Callable[[], Any]) -> Callable[[], Any]:
    """A function that replays `work`, waits, and gives its result. `work` is run a few times first."""
    if PLACE == "cpu":
        work()
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    wait = torch.cuda.current_stream().synchronize

    def replay(_alive: object = work) -> Any:  # the graph does not keep the tensors that it reads
        graph.replay()
        wait()
        return result

    return replay


def _through_host(function: Callable[..., torch.Tensor], *examples: NDArray[Any]) -> Callable[..., Any]:
    """`function` from NumPy arrays to one, by way of pinned buffers."""
    pinned = PLACE == "cuda"
    staged = [torch.tensor(example).pin_memory() if pinned else torch.tensor(example) for example in examples]
    inputs = [buffer.to(PLACE, copy=True) for buffer in staged]
    staged_results: list[torch.Tensor] = []

    def work() -> torch.Tensor:
        for on_device, buffer in zip(inputs, staged):
            on_device.copy_(buffer, non_blocking=True)
        result = function(*inputs)
        if not staged_results:  # in a run before the capture
            staged_results.append(torch.empty(result.shape, dtype=result.dtype, pin_memory=pinned))
        return staged_results[0].copy_(result, non_blocking=True)

    replay = captured(work)
    result = staged_results[0].numpy()

    def call(*arrays: NDArray[Any]) -> Any:
        for buffer, array in zip(staged, arrays):
            buffer.copy_(torch.from_numpy(array))  # which shares a large copy among threads
        replay()
        return result.copy()

    return call


def _plain_contender(function: Callable[..., torch.Tensor], inputs: Sequence[NDArray[Any]]) -> Contender:
    return Contender(partial(_through_host(function, *inputs), *inputs))


def minilm(row: Row, compiler: Compiler) -> Contender:
    config = models.minilm_config(row)
    (weights,) = _placed_layers([models.minilm_weights(row)])
    layers = [f"encoder.layer.{number}" for number in range(config.num_hidden_layers)]
    for layer in layers:
        for kind in ("weight", "bias"):
            parts = [weights[f"{layer}.attention.self.{part}.{kind}"] for part in ("query", "key", "value")]
            weights[f"{layer}.qkv.{kind}"] = torch.cat(parts)

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: torch.Tensor) -> Any:
        weight, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return XP.layer_norm(x, weight, bias, config.layer_norm_eps)

    def forward(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = functional.embedding(ids, weights["embeddings.word_embeddings.weight"])
        x = x + weights["embeddings.token_type_embeddings.weight"][0]
        x = norm("embeddings", x + weights["embeddings.position_embeddings.weight"][: row.size])
        for layer in layers:
            qkv = linear(f"{layer}.qkv", x).unflatten(2, (3, config.num_attention_heads, -1))
            mixed = XP.attention(*qkv.permute(2, 0, 3, 1, 4).unbind(), mask[:, None, None, :])
            change = linear(f"{layer}.attention.output.dense", mixed.transpose(1, 2).flatten(2))
            x = norm(f"{layer}.attention.output", x + change)
            wide = functional.gelu(linear(f"{layer}.intermediate.dense", x))
            x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", wide))
        return functional.normalize((x.float() * mask[..., None]).sum(1))

    return _plain_contender(compiler(forward), list(models.minilm_inputs(row).values()))


def resnet(row: Row, compiler: Compiler) -> Contender:
    xp = SimpleNamespace(**vars(XP), conv2d=functional.conv2d, max_pool2d=functional.max_pool2d)
    layers = _placed_layers(models.resnet_layers(row))

    def forward(images: torch.Tensor) -> Any:
        return models.resnet(xp, layers, images.contiguous(memory_format=torch.channels_last))

    return _plain_contender(compiler(forward), list(models.resnet_inputs(row).values()))


class _Llama:
    """Its static cache is no longer than the row needs."""

    def __init__(self, row: Row) -> None:
        self.config = config = models.llama_config(row)
        matrices = models.llama_matrices(config)
        self.weights = {name: _placed(models.llama_matrix(name, shape)) for name, shape in matrices}
        self.ones = torch.ones(config.width, dtype=torch.bfloat16, device=PLACE)
        self.positions = torch.arange(row.size + row.decoded, device=PLACE)
        angles = self.positions[:, None] * _placed(np.array(config.layers[0].rotary.frequencies, np.float32))
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        shape = (config.kv_heads, len(self.positions), config.head_dim)
        self.keys, self.values = ([self.ones.new_zeros(shape) for _ in config.layers] for _ in "kv")

    def _norm(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, (self.config.width,), self.ones, self.config.eps)

    def _rotated(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return (x * self.cos[positions] + swapped * self.sin[positions]).to(x.dtype)

    def _attention(self, layer: int, qkv: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        config, keys, values = self.config, self.keys[layer], self.values[layer]
        heads = qkv.unflatten(1, (-1, config.head_dim)).transpose(0, 1)
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads])
        q, k = self._rotated(q, positions), self._rotated(k, positions)
        keys.index_copy_(1, positions, k)
        values.index_copy_(1, positions, v)
        if qkv.shape[0] > 1:  # a whole prompt
            mixed = XP.attention(q[None], k[None], v[None], is_causal=True, enable_gqa=True)
            return mixed[0].transpose(0, 1).flatten(1)
        # The heads that share their keys are the rows of one product, so the cache is read once.
        scores = torch.bmm(q.reshape(config.kv_heads, -1, config.head_dim), keys.transpose(1, 2)).float()
        scores = torch.where(self.positions <= positions, scores * config.head_dim**-0.5, -torch.inf)
        return torch.bmm(scores.softmax(-1).to(values.dtype), values).reshape(1, -1)

    def next_token(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        weights = self.weights
        x = functional.embedding(ids, weights["embed_tokens"])
        for layer in range(len(self.config.layers)):
            qkv = functional.linear(self._norm(x), weights[f"layers.{layer}.self_attn.qkv_proj"])
            mixed = self._attention(layer, qkv, positions)
            x = x + functional.linear(mixed, weights[f"layers.{layer}.self_attn.o_proj"])
            wide = functional.linear(self._norm(x), weights[f"layers.{layer}.mlp.gate_up_proj"])
            gate, up = wide.chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, weights[f"layers.{layer}.mlp.down_proj"])
        return functional.linear(self._norm(x[-1:]), weights["embed_tokens"]).argmax(-1)


def llama(row: Row, compiler: Compiler) -> Contender:
    model, checked = _Llama(row), models.llama_checked_calls(row)
    prompt = models.llama_text(row)[: row.size]
    if not row.decoded:
        read = _through_host(compiler(lambda ids: model.next_token(ids, model.positions)), prompt)
        return Contender(partial(read, prompt), lambda _: np.concatenate([read(x["ids"]) for x in checked]))
    model.next_token(_placed(prompt), model.positions[: row.size])
    # The token and its position travel as one array, which saves a copy.
    forward = compiler(lambda both: model.next_token(both[:1], both[1:]))
    step = _through_host(forward, np.array([prompt[-1], row.size - 1]))

    def decode() -> None:
        token = prompt[-1]
        for position in range(row.size - 1, row.size - 1 + row.decoded):
            token = step(np.array([token, position]))[0]

    return Contender(
        decode, lambda _: np.concatenate([step(np.append(x["ids"], x["past"])) for x in checked])
    )


def chain(row: Row, compiler: Compiler) -> Contender:
    work = models.chain(row)
    layers, x = _placed_layers(work.layers()), _placed(work.calls()[0]["x"])
    forward = compiler(lambda x: work.forward(XP, layers, x))
    return Contender(captured(lambda: forward(x)), as_array)


def gpt2(row: Row, compiler: Compiler) -> Contender:
    """The graph holds the backward pass and fused AdamW too."""
    options = models.gpt2_options(row)
    original = train_gpt.new_model(options)
    weights = {name: torch.from_numpy(leaf.numpy()) for name, leaf in original.state_dict().items()}
    with torch.device(PLACE):
        model = train_torch.GPT(original.config)
    forward = compiler(model)
    optimizer = torch.optim.AdamW(
        model.parameters(), fused=True, capturable=PLACE == "cuda", **train_gpt.ADAMW
    )

    def step(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(PLACE, torch.bfloat16, cache_enabled=False):
            loss = forward(ids, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    call = _through_host(step, *next(train_gpt.batches(options)))
    model.load_state_dict(weights)  # in place, to undo the steps before the capture
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()
    steps = train_gpt.contender(lambda ids, targets: float(call(ids, targets)), options)
    for _ in range(models.CHECKED_STEPS):
        steps.run()
    return Contender(steps.run, lambda _: steps.read(None)[: models.CHECKED_STEPS])


_MODELS = {model.__name__: model for model in (minilm, resnet, llama, chain, gpt2)}


def build(row: Row, compiled: bool, autotune: bool) -> Contender:
    if PLACE == "cpu" and not row.is_tiny:
        raise RuntimeError("PyTorch finds no CUDA device; without one, only --tiny runs")
    torch.backends.cudnn.benchmark = True
    settings = {"max_autotune": autotune, "coordinate_descent_tuning": autotune}
    compiler = partial(torch.compile, dynamic=False, options=settings) if compiled else lambda plain: plain
    with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
        return _MODELS[row.model](row, compiler)
