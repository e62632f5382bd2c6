"""Compiled code on disk, keyed by everything that went into it. Losing an entry only costs a compile."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_FORMAT = "v1"  # an entry is the SHA-256 of its name and payload, then the payload


def _folder() -> Path:
    return Path(os.environ.get("GRAPHC_CACHE_DIR") or platformdirs.user_cache_dir("graphc")) / _FORMAT


def key_for(*ingredients: str) -> str:
    return hashlib.sha256("\0".join(ingredients).encode()).hexdigest()


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    try:
        entry = (_folder() / key).read_bytes()
    except OSError:
        return None
    return entry[32:] if entry[:32] == _seal(key, entry[32:]) else None


def write(key: str, payload: bytes) -> None:
    """Readers see a whole entry or none. A full or read-only disk is no error."""
    folder = _folder()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as workspace:
            draft = Path(workspace, key)
            draft.write_bytes(_seal(key, payload) + payload)
            draft.replace(folder / key)
