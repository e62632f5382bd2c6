"""A published model's folder: finding or fetching it, and reading its settings and its tokenizer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mistakes import Mistake

# What model_folder fetches by default: the files of a sentence encoder.
ENCODER_FILES = (
    "config.json",
    "sentence_bert_config.json",
    "1_Pooling/*",
    "tokenizer.json",
    "model*.safetensors*",
)


def model_folder(model: str, files: Sequence[str] = ENCODER_FILES) -> Path:
    """The folder `model`, or else the download of these files of the hub's model of that name."""
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or model.startswith((".", "/", "~")):
        raise Mistake(f"{model} is not a folder")
    try:
        return Path(snapshot_download(model, allow_patterns=list(files)))
    except (OSError, ValueError) as error:
        raise Mistake(f"{model} is not a folder, and cannot be fetched from the hub: {error}") from None


def read_settings(path: Path, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise Mistake(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise Mistake(f"{path} does not hold a JSON object")
    return settings


def read_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, which neither pads nor cuts."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise Mistake(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
