"""Reading the text files of a model's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from graphc.errors import FormatError
from graphc.weights import foreign


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: it is not UTF-8 text ({error}); save it as UTF-8") from None


def not_json(path: Path, error: Exception, expected: str = "valid JSON") -> FormatError:
    return FormatError(f"{path}: {foreign.why_not(path, expected, f': {error}')}")


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise not_json(path, error) from None
    if not isinstance(found, dict):
        raise FormatError(f"{path}: it does not hold a JSON object")
    return found
