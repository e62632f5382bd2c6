"""Fetching a model from the Hugging Face hub, and no more of its repository than graphc reads."""

from __future__ import annotations

import glob
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from graphc.errors import FormatError, UsageError, needed
from graphc.llm.config import Config
from graphc.llm.files import read_object
from graphc.weights import gguf_file

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.ASCII | re.IGNORECASE)
_QUIET_SECONDS = 2
_FILES = (
    "model*.safetensors*",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


class FetchError(Exception):
    pass


def is_name(source: str) -> bool:
    match = _NAME.fullmatch(source)
    return bool(match and not gguf_file.is_named(match[1]) and ".." not in source)


def _ask(function: str, repository: str, **options: Any) -> Any:
    import huggingface_hub

    try:
        return getattr(huggingface_hub, function)(repository, **options)
    except Exception as error:  # those of its HTTP client have no base in common with its own
        raise FetchError(error) from error


def _download(repository: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Files that the hub's cache has are found before it shows."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS, "leave": False})  # type: ignore[no-untyped-call]
            bars.callback(self.close)  # the hub leaves some on the screen

        def refresh(self, *arguments: Any, **options: Any) -> None:
            if self.format_dict["elapsed"] >= _QUIET_SECONDS:
                super().refresh(*arguments, **options)

    with ExitStack() as bars:
        return Path(_ask("snapshot_download", repository, allow_patterns=list(patterns), tqdm_class=LateBar))


def _choice(repository: str, problem: str, files: Sequence[str]) -> UsageError:
    names = "".join(f"\n  {repository}/{name}" for name in gguf_file.models_among(files))
    return UsageError(f"{repository} {problem}" + (f"; name one of:{names}" if names else ""))


def _fetch_gguf(repository: str, name: str) -> Path:
    path = _download(repository, [glob.escape(part) for part in gguf_file.part_names(name)]) / name
    if not path.is_file():
        raise _choice(repository, f"has no file {name}", _ask("list_repo_files", repository))
    return path


def fetch(name: str) -> Path:
    """The folder or the GGUF file, in the hub's cache."""
    needed("huggingface_hub", f"{name} is no file or folder, and fetching it")
    owner, model, *inner = name.split("/", 2)
    repository = f"{owner}/{model}"
    if inner:
        return _fetch_gguf(repository, inner[0])
    try:
        files = _ask("list_repo_files", repository)
    except FetchError:  # offline, the cache may still have it
        return _download(repository, _FILES)
    if "config.json" in files and any(re.fullmatch(r"model[^/]*\.safetensors", file) for file in files):
        # A refusal comes before the long download.
        Config.from_dict(read_object(Path(_ask("hf_hub_download", repository, filename="config.json"))))
        return _download(repository, _FILES)
    if not (models := gguf_file.models_among(files)):
        raise FormatError(f"{repository} holds neither config.json and model.safetensors, nor a GGUF file")
    if len(models) > 1:
        raise _choice(repository, "holds several GGUF models", files)
    return _fetch_gguf(repository, models[0])
