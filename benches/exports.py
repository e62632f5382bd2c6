"""The benchmark models as ONNX files: downloaded, or exported from PyTorch once into the user's cache folder.

`python benches/exports.py resnet50` prints a file's path.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import platformdirs

MODELS = ("minilm", "resnet50", "vit", "mobilenet", "distilbert", "gpt2", "whisper")
EXPORTERS = ("dynamo", "torchscript")
_PRETRAINED = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased",
    "gpt2": "openai-community/gpt2",
    "whisper": "openai/whisper-tiny",
}
_GPT2_PAST = [f"past_{kind}_{layer}" for layer in range(12) for kind in ("key", "value")]


def inputs(name: str, batch: int = 1, seq: int = 16, past: int = 0) -> dict[str, np.ndarray]:
    """Seeded inputs for a model. Only text models have `seq`, and only gpt2 has `past`."""
    rng = np.random.default_rng(0)
    if name == "whisper":
        return {"input_features": rng.standard_normal((batch, 80, 3000), "float32")}
    if name in ("resnet50", "vit", "mobilenet"):
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), "float32")}
    ids = rng.integers(1000, 20000, (batch, seq))
    values = {"input_ids": ids, "attention_mask": np.ones((batch, seq + past * (name == "gpt2")), "int64")}
    if name == "minilm":
        values["token_type_ids"] = np.zeros_like(ids)
    if name == "gpt2":
        values |= {key: rng.standard_normal((batch, 12, past, 64), "float32") for key in _GPT2_PAST}
    return values


def _mobilenet() -> Any:
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():  # statistics from one batch, or the signal dies out on its way through
        model.train()(torch.randn(4, 3, 224, 224))
    return model


def module(name: str) -> Any:
    """The PyTorch model. It takes the tensors of `inputs`, in order, and gives a tuple."""
    import torch
    import transformers

    kinds = {
        "resnet50": transformers.AutoModelForImageClassification,
        "vit": transformers.AutoModelForImageClassification,
        "gpt2": transformers.AutoModelForCausalLM,
    }
    kind = kinds.get(name, transformers.AutoModel)
    model = _mobilenet() if name == "mobilenet" else kind.from_pretrained(_PRETRAINED[name])
    names = list(inputs(name))

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.encoder if name == "whisper" else model

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            if name != "gpt2":
                return (self.model(**dict(zip(names, tensors)))[0],)
            ids, mask, *past = tensors
            cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
            logits = self.model(ids, past_key_values=cache, attention_mask=mask).logits
            return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    return Positional().eval()


def _dynamic_axes(name: str, key: str) -> dict[int, str]:
    if key in _GPT2_PAST:
        return {0: "batch", 2: "past"}
    if key in ("pixel_values", "input_features"):
        return {0: "batch"}
    return {0: "batch", 1: "total" if (name, key) == ("gpt2", "attention_mask") else "seq"}


def _export(name: str, exporter: str, target: Path) -> None:
    import torch

    examples = {key: torch.from_numpy(value) for key, value in inputs(name, 2, 5, 3).items()}
    axes = {key: _dynamic_axes(name, key) for key in examples}
    outputs = {
        "gpt2": ["logits", *(key.replace("past", "present") for key in _GPT2_PAST)],
        **dict.fromkeys(("resnet50", "vit", "mobilenet"), ("logits",)),
    }.get(name, ["last_hidden_state"])
    options: dict[str, Any] = (
        {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
        if exporter == "dynamo"
        else {"dynamic_axes": axes, "dynamo": False}
    )
    with contextlib.redirect_stdout(sys.stderr):
        torch.onnx.export(
            module(name),
            tuple(examples.values()),
            target,
            input_names=list(examples),
            output_names=list(outputs),
            **options,
        )


def path(name: str, exporter: str = "dynamo") -> Path:
    """A model's ONNX file, with dynamic batch and sequence dims. minilm's is always Xenova's."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    target = platformdirs.user_cache_path("graphc") / "exports" / f"{name}-{exporter}.onnx"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as workspace:
            _export(name, exporter, Path(workspace, target.name))
            Path(workspace, target.name).replace(target)
    return target


def int8_path(name: str) -> Path:
    """Quantized by ONNX Runtime's tools, as they advise: a transformer dynamically, and a CNN statically."""
    from onnxruntime import quantization as tools

    source = path(name)
    target = platformdirs.user_cache_path("graphc") / "exports" / f"{name}-int8.onnx"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as workspace:
            made, batches = Path(workspace, target.name), iter([inputs(name, 4, 0)])
            if name == "minilm":
                tools.quantize_dynamic(source, made, extra_options={"MatMulConstBOnly": True})
            else:
                reader = SimpleNamespace(get_next=lambda: next(batches, None))
                tools.quantize_static(
                    source, made, reader, per_channel=True, activation_type=tools.QuantType.QUInt8
                )
            made.replace(target)
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--exporter", choices=EXPORTERS, default="dynamo")
    options = parser.parse_args()
    for model_name in options.models:
        print(path(model_name, options.exporter), flush=True)
