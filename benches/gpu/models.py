"""The sizes, weights and inputs that both sides share. The weights are random, at the real models' shapes."""

from __future__ import annotations

import math
import zlib
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from typing import Any

import embed
import ml_dtypes
import numpy as np
import train_gpt
from numpy.typing import NDArray
from suite.work import Arrays, Chain, Shape

from gpu.rows import Row
from graphc.llm.config import Config

CHECKED_TOKENS = 64
CHECKED_STEPS = 5
_GROUP = 32  # 4-bit weights that share a scale
_POOL_GROUPS = 65_537  # a prime, so that no two rows of a matrix start at the same place in the pool


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def _drawn(name: str, shape: Shape, gain: float = 1) -> NDArray[np.float16]:
    """A matrix or filter that scales its input by `gain`; or a small bias; or a norm's weight, near 1."""
    values = _generator(name).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return (values * (gain / math.sqrt(math.prod(shape[1:])))).astype(np.float16)
    return (values * 0.02 + name.endswith("weight")).astype(np.float16)


def minilm_config(row: Row) -> embed.Config:
    return embed.Config(100, 64, 2, 2, 128, 64) if row.is_tiny else embed.Config()


def minilm_weights(row: Row) -> Arrays:
    leaves = embed.MiniLM(minilm_config(row)).state_dict()
    return {name: _drawn(name, leaf.shape) for name, leaf in leaves.items()}


def minilm_inputs(row: Row) -> Arrays:
    """Every second sentence ends in padding."""
    ids = _generator("ids").integers(minilm_config(row).vocab_size, size=(row.batch, row.size))
    mask = np.ones(ids.shape, bool)
    mask[1::2, row.size * 3 // 4 :] = False
    return {"ids": ids, "mask": mask}


def resnet_layers(row: Row) -> list[Arrays]:
    """ResNet-50's stem, blocks and head, with the batch norms folded into the filters as exporters do."""
    width, depths = (8, (2, 1)) if row.is_tiny else (64, (3, 4, 6, 3))
    layers: list[dict[str, Shape]] = [{"stem": (width, 3, 7, 7)}]
    channels = width
    for stage, depth in enumerate(depths):
        inner = width << stage
        for block in range(depth):
            shapes = {"reduce": (inner, channels, 1, 1), "mix": (inner, inner, 3, 3)}
            shapes["expand"] = (4 * inner, inner, 1, 1)
            if block == 0:
                shapes["shortcut"] = (4 * inner, channels, 1, 1)
            layers.append(shapes)
            channels = 4 * inner
    layers.append({"head": (1000, channels)})
    return [
        {name: _drawn(f"{number}.{name}", shape, gain=1.1) for name, shape in shapes.items()}
        | {f"{name}_bias": _drawn(f"{number}.{name}_bias", shape[:1]) for name, shape in shapes.items()}
        for number, shapes in enumerate(layers)
    ]


def resnet(xp: Any, layers: Any, x: Any) -> Any:
    """The logits, in the array library `xp`."""

    def convolved(layer: Any, name: str, x: Any, stride: int = 1) -> Any:
        padding = layer[name].shape[-1] // 2
        return xp.conv2d(x, layer[name], layer[f"{name}_bias"], stride=stride, padding=padding)

    x = xp.max_pool2d(xp.relu(convolved(layers[0], "stem", x, 2)), 3, stride=2, padding=1)
    for number, block in enumerate(layers[1:-1]):
        stride = 2 if number and "shortcut" in block else 1
        inner = xp.relu(convolved(block, "mix", xp.relu(convolved(block, "reduce", x)), stride))
        shortcut = convolved(block, "shortcut", x, stride) if "shortcut" in block else x
        x = xp.relu(convolved(block, "expand", inner) + shortcut)
    return xp.linear(x.mean((2, 3)), layers[-1]["head"], layers[-1]["head_bias"])


def resnet_inputs(row: Row) -> Arrays:
    images = _generator("images").standard_normal((row.batch, 3, row.size, row.size), np.float32)
    return {"images": images.astype(np.float16)}


def llama_config(row: Row) -> Config:
    """Llama-3.2-1B's."""
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads".split()  # noqa: SIM905
    sizes = (512, 128, 256, 2, 8) if row.is_tiny else (128256, 2048, 8192, 16, 32)
    rope = {"rope_type": "llama3", "factor": 32, "original_max_position_embeddings": 8192}
    return Config.from_dict(
        {
            **dict(zip(names, sizes)),
            "model_type": "llama",
            "num_key_value_heads": sizes[-1] // 4,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000,
            "rope_scaling": rope | {"low_freq_factor": 1, "high_freq_factor": 4},
            "tie_word_embeddings": True,
        }
    )


def llama_matrices(config: Config) -> Iterator[tuple[str, Shape]]:
    """Named as graphc's layers are. The norms' weights are all 1."""
    yield "embed_tokens", (config.vocabulary, config.width)
    for layer in (f"layers.{number}" for number in range(len(config.layers))):
        qkv_width = (config.heads + 2 * config.kv_heads) * config.head_dim
        yield f"{layer}.self_attn.qkv_proj", (qkv_width, config.width)
        yield f"{layer}.self_attn.o_proj", (config.width, config.heads * config.head_dim)
        yield f"{layer}.mlp.gate_up_proj", (2 * config.inner_width, config.width)
        yield f"{layer}.mlp.down_proj", (config.width, config.inner_width)


@cache
def _pool(width: int) -> Arrays:
    """Groups of weights for rows of `width`: as 4-bit codes with scales, and as the values that they mean."""
    generator = _generator("pool")
    codes = generator.integers(1, 16, (_POOL_GROUPS, _GROUP), np.uint8)
    sizes = generator.uniform(0.5, 1.5, (_POOL_GROUPS, 1)) / (codes.std() * math.sqrt(width))
    scales = sizes.astype(ml_dtypes.bfloat16)
    values = ((codes - np.float32(8)) * scales.astype(np.float32)).astype(ml_dtypes.bfloat16)
    return {"codes": codes[:, 0::2] | codes[:, 1::2] << 4, "scales": scales, "values": values}


def llama_matrix(name: str, shape: Shape, part: str = "values") -> NDArray[Any]:
    """Its "values", or its "codes" or "scales". Drawing a billion values is slow, so a pool is repeated."""
    pool = _pool(shape[1])[part]
    groups = np.arange(math.prod(shape) // _GROUP) + _generator(name).integers(_POOL_GROUPS)
    return pool.take(groups % _POOL_GROUPS, axis=0).reshape(shape[0], -1)


def llama_text(row: Row) -> NDArray[np.int64]:
    """A prompt of `row.size` tokens, and more that the check feeds to every side whatever it has chosen."""
    return _generator("text").integers(llama_config(row).vocabulary, size=row.size + CHECKED_TOKENS)


def llama_checked_calls(row: Row) -> list[dict[str, Any]]:
    """Single tokens after the prompt, or whole prompts."""
    text = llama_text(row)
    if row.decoded:
        positions = range(row.size, row.size + min(row.decoded, CHECKED_TOKENS))
        return [{"ids": text[at : at + 1], "past": at} for at in positions]
    return [{"ids": text[at : at + row.size], "past": 0} for at in range(CHECKED_TOKENS)]


def chain(row: Row) -> Chain:
    work = Chain(row.size, dtype="float16")
    return work.tiny() if row.is_tiny else work


def gpt2_options(row: Row) -> Namespace:
    """As train_gpt.py takes them. Both sides pad the vocabulary to a multiple of 64, which cuBLAS needs."""
    tiny = {"layers": 1, "width": 64, "heads": 2, "vocabulary": 60}
    sizes = train_gpt.ON_GPU | (tiny if row.is_tiny else {}) | {"batch": row.batch, "tokens": row.size}
    sizes["vocabulary"] += -sizes["vocabulary"] % 64
    return Namespace(**sizes, dtype="bfloat16", static=False, threads=None)
