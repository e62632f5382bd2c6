"""Compiled code on disk, keyed by everything that went into it. Losing an entry only costs a compile.

An entry is run as code, so it and its folder must be this user's alone.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import stat
import sys
import warnings
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from graphc.errors import UsageError
from graphc.system.files import NotPrivateError, PrivateFolder, is_private_file

_FORMAT = "v1"  # an entry is the SHA-256 of its key and payload, then the payload
_SUFFIX = ".graphc-code"
_KEY = re.compile("[0-9a-f]{64}")
# Its length is the number of blocks in use. Writers append to it, which needs neither a lock nor a scan.
_TALLY = "graphc-tally"
_BLOCK = 4096


class Entry(NamedTuple):
    last_used: float
    name: str
    blocks: int


class Usage(NamedTuple):
    entries: int
    bytes: int


def _user_folder() -> Path:
    """Where all programs keep their caches. In a container, a user may have no home folder."""
    try:
        # Older releases of platformdirs do not raise, but leave the "~" in.
        return platformdirs.user_cache_path().expanduser()
    except RuntimeError:
        raise FileNotFoundError(
            "there is no kernel cache, since this user has no home folder; set GRAPHC_CACHE_DIR to have one"
        ) from None


def can_write_user_folder() -> bool:
    with suppress(OSError):
        _user_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return os.access(_user_folder(), os.W_OK)
    return False


def folder() -> Path:
    return Path(os.environ.get("GRAPHC_CACHE_DIR") or _user_folder() / "graphc") / _FORMAT


def limit() -> int:
    """The most bytes that are kept."""
    text = os.environ.get("GRAPHC_CACHE_MB") or "1000"
    if not text.isdecimal():
        raise UsageError(f"GRAPHC_CACHE_MB is a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


def key_for(*ingredients: str) -> str:
    version = sys.modules["graphc"].__version__  # graphc chooses the native compiler's options
    return hashlib.sha256("\0".join([version, *ingredients]).encode()).hexdigest()


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _opened_folder() -> closing[PrivateFolder]:
    complaint = (
        f"the kernel cache {folder()} is not used, since another user owns it or can write to it; "
        "remove it, or set GRAPHC_CACHE_DIR"
    )
    return closing(PrivateFolder(folder(), complaint))


def _payload(inside: PrivateFolder, name: str, key: str) -> bytes | None:
    with suppress(OSError), inside.open(name, "rb") as stream:
        if is_private_file(stream):
            seal, payload = stream.read(32), stream.read()
            return payload if seal == _seal(key, payload) else None
    return None


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing, damaged or not private."""
    payload = None
    with suppress(OSError), _opened_folder() as inside:
        payload = _payload(inside, key + _SUFFIX, key)
        inside.touch(key + _SUFFIX)
    return payload


def _blocks(nbytes: int) -> int:
    return nbytes // _BLOCK + 1


def _entries(inside: PrivateFolder) -> list[Entry]:
    """The cache's own files, with killed writers' drafts. Release 0.1's have no suffix, only their seal."""
    found = []
    for name in inside.names():
        if name.endswith(_SUFFIX) or (_KEY.fullmatch(name) and _payload(inside, name, name) is not None):
            with suppress(FileNotFoundError):  # another process has removed it
                status = inside.status(name)
                if stat.S_ISREG(status.st_mode):
                    found.append(Entry(status.st_mtime, name, _blocks(status.st_size)))
    return found


def _trim(inside: PrivateFolder, most: int) -> int:
    """Remove what was used longest ago, until at most that many blocks are left. Returns how many are."""
    entries = sorted(_entries(inside), reverse=True)
    left = sum(entry.blocks for entry in entries)
    while left > most:
        inside.remove(entries[-1].name)
        left -= entries.pop().blocks
    return left


def _make_room(inside: PrivateFolder, blocks: int, most: int) -> None:
    with inside.open(_TALLY, "ab") as tally:
        counted = tally.tell()
        if not counted or counted + blocks > most:
            # A quarter is freed at once, so that scans are rare.
            tally.truncate(_trim(inside, min(most * 3 // 4, most - blocks)))
        tally.write(bytes(blocks))


def write(key: str, payload: bytes) -> None:
    """Readers see a whole entry or none. A full or read-only disk is no error."""
    entry, most = _seal(key, payload) + payload, limit() // _BLOCK
    if _blocks(len(entry)) > most:
        return
    draft = f"draft-{secrets.token_hex(8)}{_SUFFIX}"
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with _opened_folder() as inside:
            _make_room(inside, _blocks(len(entry)), most)
            try:
                with inside.open(draft, "xb") as stream:
                    stream.write(entry)
                inside.rename(draft, key + _SUFFIX)
            finally:
                inside.remove(draft)
    except NotPrivateError as error:
        warnings.warn(str(error), stacklevel=1)
    except OSError:
        pass


def usage() -> Usage:
    with suppress(FileNotFoundError), _opened_folder() as inside:
        entries = _entries(inside)
        return Usage(len(entries), sum(entry.blocks for entry in entries) * _BLOCK)
    return Usage(0, 0)


def clear() -> None:
    """Remove the cache's own files, and nothing else that its folder may hold."""
    with suppress(FileNotFoundError), _opened_folder() as inside:
        _trim(inside, 0)
        inside.remove(_TALLY)
