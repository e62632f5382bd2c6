"""A fixed set of programs that reaches every kernel template: the table of ops, and small models."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

import graphc as gc
from graphc import nn
from graphc.llm.checkpoint import Checkpoint, Precision, Stored
from graphc.llm.config import Config
from graphc.llm.decoder import Decoder
from graphc.llm.transformer import Transformer
from graphc.tensors.blocks import FORMATS
from graphc.testing.cases import CASES
from graphc.testing.trial import Case

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import embed
import gpt

Sample = Callable[..., object]  # takes `device=`, and compiles for it


def _case(case: Case, dtype: np.dtype, device: str) -> None:
    def leaf(at: int, spec: object) -> gc.Tensor:
        shape, own = (spec.shape, spec.dtype) if isinstance(spec, np.ndarray) else (spec, dtype)
        is_weight = at >= len(case.inputs) - case.weights
        return gc.tensor(np.ones(shape, own)) if is_weight else gc.input(f"x{at}", shape, own)

    made = case.function(*(leaf(at, spec) for at, spec in enumerate(case.inputs)))
    if isinstance(made, Mapping):
        gc.compile((), device, updates=made)
    else:
        gc.compile(made, device)


def _product(rows: int | str, dtype: str, device: str) -> None:
    gc.compile(gc.input("a", (rows, 2048), dtype) @ gc.input("b", (2048, 2048), dtype), device)


def _attention(width: int, dtype: str, device: str) -> None:
    q, k, v = (gc.input(name, ("batch", 8, "tokens", width), dtype) for name in "qkv")
    gc.compile([gc.attention(q, k, v), gc.attention(q, k, v, causal=True)], device)


def _transformer_block(dtype: str, device: str) -> None:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, 0, "gelu", batch_first=True, norm_first=True)
    gc.compile(layer.eval().astype(dtype)(gc.input("x", (1, "tokens", 256), dtype)), device)


def _convolutions(dtype: str, device: str) -> None:
    """ResNet's stem and bottleneck, and MobileNet's depthwise filter."""

    def layer(*sizes: int, groups: int = 1) -> nn.Module:
        convolution = nn.Conv2d(*sizes, padding=sizes[2] // 2, groups=groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(sizes[1]), nn.ReLU())

    layers = [layer(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), layer(64, 64, 3), layer(64, 256, 1)]
    layers += [layer(256, 256, 3, 2, groups=256), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 100)]
    model = nn.Sequential(*layers).eval().astype(dtype)
    gc.compile(model(gc.input("x", ("batch", 3, 64, 64), dtype)), device)


def _minilm(device: str) -> None:
    embed.MiniLM(embed.Config(vocab_size=500, num_hidden_layers=1)).compile(device=device)


def _decoder(kind: int | str | None, device: str) -> None:
    """`kind` is the weights' bits, or their block format."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Config.from_dict({"model_type": "llama", "tie_word_embeddings": True, **sizes, **counts})
    matrices = {
        "embed_tokens": (1000, 256),
        "layers.0.mlp.gate_up_proj": (1024, 256),
        "layers.0.mlp.down_proj": (256, 512),
    }
    matrices |= {"layers.0.self_attn.qkv_proj": (512, 256), "layers.0.self_attn.o_proj": (256, 256)}
    own = FORMATS.get(str(kind))
    weights = {
        f"{name}.weight": Stored(np.ones((rows, length // own.size * own.nbytes), "uint8"), own.name)
        if own
        else Stored(np.ones((rows, length), gc.bfloat16))
        for name, (rows, length) in matrices.items()
    }
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"{name}.weight"] = Stored(np.ones(256, "float32"))
    precision = Precision(gc.bfloat16, kind if isinstance(kind, int) else None)
    Decoder(Transformer(Checkpoint(config, weights, precision)), device=device)


def _training_step(device: str) -> None:
    model = gpt.GPT(gpt.Config(vocabulary=512, context=256, layers=1, width=128, heads=2))
    loss = gc.autocast(
        model.loss(*(gc.input(name, ("batch", "seq"), "int64") for name in ("ids", "targets")))
    )
    gc.compile(loss, device, updates=gc.optim.AdamW(model.parameters()).updates(loss))


_FLOATS = ("float16", "bfloat16", "float32")
SAMPLES: dict[str, Sample] = {
    **{
        f"op-{name}-{dtype}": partial(_case, case, dtype)
        for name, case in CASES.items()
        for dtype in case.dtypes
    },
    **{
        f"product-{rows}-{dtype}": partial(_product, rows, dtype)
        for rows in (1, 2048, "m")
        for dtype in _FLOATS
    },
    **{
        f"attention-{width}-{dtype}": partial(_attention, width, dtype)
        for width in (64, 128)
        for dtype in _FLOATS
    },
    **{f"block-{dtype}": partial(_transformer_block, dtype) for dtype in ("float16", "float32")},
    **{f"convolutions-{dtype}": partial(_convolutions, dtype) for dtype in ("float16", "float32")},
    **{f"decoder-{bits or 16}-bit": partial(_decoder, bits) for bits in (None, 8, 4)},
    "decoder-Q6_K": partial(_decoder, "Q6_K"),
    "minilm": _minilm,
    "training-step": _training_step,
}
