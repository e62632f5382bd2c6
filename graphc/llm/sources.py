"""Where a model comes from: a folder, a GGUF file, either on the Hugging Face hub, or a saved file."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from graphc.errors import FormatError, UsageError, needed
from graphc.llm import gguf_source, hub, saving
from graphc.llm.checkpoint import Stored
from graphc.llm.codec import Codec
from graphc.llm.files import read_object
from graphc.weights import folder as folders
from graphc.weights import foreign, gguf_file, map_weights
from graphc.weights.kinds import Kind, kind_of


@dataclass(frozen=True)
class Source:
    settings: dict[str, Any]  # as in config.json
    weights: dict[str, Stored]  # under transformers' names
    codec: Callable[[], Codec]  # a model without a tokenizer fails only here
    is_quantized: bool = False  # the weights are the codes and scales that `Model.save` wrote


def _folder_codec(folder: Path) -> Codec:
    needed("tokenizers", "a model's tokenizer")
    from graphc.llm.folder_tokenizer import codec_of

    return codec_of(folder)


def _gguf_codec(model: gguf_file.GgufModel) -> Codec:
    needed("tokenizers", "a model's tokenizer")
    from graphc.llm.gguf_tokenizer import codec_of

    return codec_of(model)


def _open_file(path: Path) -> Source:
    if kind_of(path) is Kind.LANGUAGE_MODEL:
        return Source(*saving.read(path), is_quantized=True)
    if not gguf_file.is_meant(path):
        if (path.parent / "config.json").is_file():
            raise UsageError(f"{path} is one file of a model; pass its folder, {path.parent}")
        problem = foreign.why_not(path, "a GGUF file")
        raise FormatError(
            f"{path}: {problem}. A model is a GGUF file, a file of Model.save, or a folder with a config.json"
        )
    model = gguf_file.GgufModel(path)
    return Source(gguf_source.settings_of(model), gguf_source.weights_of(model), partial(_gguf_codec, model))


def _open_folder(folder: Path) -> Source:
    if not (folder / "config.json").is_file():
        if path := gguf_file.model_in(folder):
            return _open_file(path)
        raise FormatError(f"{folder}: it holds neither a config.json nor a GGUF file, so it is not a model")
    if gguf_file.is_named((path := folders.weights_in(folder)).name):
        return _open_file(path)
    settings = read_object(folder / "config.json")
    weights = {name: Stored(array) for name, array in map_weights(path).items()}
    return Source(settings, weights, partial(_folder_codec, folder.absolute()))


def located(source: str | os.PathLike[str]) -> Path:
    """The file or folder, which for a hub name is fetched."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise UsageError(f"a model is a hub name, a folder or a GGUF file, not {source!r:.60}")
    if os.path.exists(path := Path(os.path.expanduser(source))):
        return path
    if not isinstance(source, str) or not hub.is_name(source):
        raise UsageError(
            f"there is no file or folder {source}. A model on the hub is owner/repo or owner/repo/file.gguf"
        )
    try:
        return hub.fetch(source)
    except hub.FetchError as error:
        if Path(path.parts[0]).is_dir():
            raise UsageError(f"there is no file or folder {source}") from error
        raise UsageError(
            f"{source} is no file or folder, and cannot be fetched from the hub: {error}"
        ) from None


def open_source(source: str | os.PathLike[str]) -> Source:
    """Its weights are read-only memory maps, so this reads little."""
    path = located(source)
    return _open_folder(path) if path.is_dir() else _open_file(path)
