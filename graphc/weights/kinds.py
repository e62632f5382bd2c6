"""Weights, checkpoints, programs and language models are safetensors files. Their headers tell them apart."""

from __future__ import annotations

import json
from collections.abc import Container
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import IO, Any

PROGRAM_KEY = "graphc.program"
CHECKPOINT_PART = "graphc.checkpoint"
LANGUAGE_MODEL_PART = "graphc.llm"
METADATA = "__metadata__"
_LONGEST_HEADER = 100_000_000  # the format's limit


class Kind(Enum):
    WEIGHTS = "weights"
    CHECKPOINT = "a checkpoint"
    PROGRAM = "a saved program"
    LANGUAGE_MODEL = "a saved language model"


def read_header(stream: IO[bytes]) -> dict[str, Any]:
    length = int.from_bytes(stream.read(8), "little")
    header = json.loads(stream.read(length)) if length <= _LONGEST_HEADER else None
    if not isinstance(header, dict):
        raise ValueError("it has no header")
    return header


def kind_with(names: Container[str], metadata: Container[str] = ()) -> Kind:
    if PROGRAM_KEY in metadata:
        return Kind.PROGRAM
    if LANGUAGE_MODEL_PART in names:
        return Kind.LANGUAGE_MODEL
    return Kind.CHECKPOINT if f"{CHECKPOINT_PART}/version" in names else Kind.WEIGHTS


def kind_of(path: Path) -> Kind | None:
    """None for anything but a file with a header that can be read."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        if path.is_file():
            with path.open("rb") as stream:
                header = read_header(stream)
            return kind_with(header, header.get(METADATA) or ())
    return None
