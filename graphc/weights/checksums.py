"""The checksum of what describes arrays: a file's header, or an index of shards.

It covers meaning, not spelling, so another tool may reorder the JSON or add metadata of its own.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphc.errors import FormatError

_KEY = "graphc.header"
_PREFIX = "graphc-crc32:"  # so that a checksum whose key is damaged is not taken for an absent one


def _checksum(metadata: Mapping[str, Any], contents: object) -> str:
    own = {
        key: value
        for key, value in metadata.items()
        if key != _KEY and (key.startswith("graphc.") or key in ("format", "total_size"))
    }
    text = json.dumps([own, contents], sort_keys=True, separators=(",", ":"))
    return f"{_PREFIX}{zlib.crc32(text.encode()):08x}"


def added(metadata: Mapping[str, Any], contents: object) -> dict[str, Any]:
    return {**metadata, _KEY: _checksum(metadata, contents)}


def mismatch(path: Path, what: str) -> FormatError:
    return FormatError(
        f"{path}: the file is damaged, or another program changed it: the checksum of its {what} differs. "
        f"After an edit on purpose, drop graphc.crc32 and {_KEY} from its metadata"
    )


def check(metadata: Mapping[str, Any], contents: object, whole: object, path: Path) -> None:
    """`whole` holds the metadata. Other programs' files and release 0.2's have no checksum, and pass."""
    has_one = _KEY in metadata or _PREFIX in str(whole)
    if has_one and metadata.get(_KEY) != _checksum(metadata, contents):
        raise mismatch(path, "header")
