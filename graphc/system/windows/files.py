"""Files on Windows, where one that is open cannot be renamed, replaced or removed."""

from __future__ import annotations

import ctypes
import errno
import msvcrt
import os
import stat
import tempfile
import time
from contextlib import suppress
from ctypes import c_int32, c_ssize_t, c_uint32, c_void_p, c_wchar_p
from pathlib import Path
from typing import BinaryIO

from graphc.system.windows import access
from graphc.system.windows.api import declared, kernel32

_GENERIC_READ, _SHARE_READ_AND_WRITE, _OPEN_EXISTING, _INVALID_HANDLE = 1 << 31, 3, 3, -1
_FOLDERS_TOO, _LINK_ITSELF = 0x02000000, 0x00200000
_PAUSES = 0.01, 0.03, 0.1, 0.3, 1.0  # seconds; a virus scanner opens every new file for a moment

_open = declared(
    kernel32.CreateFileW, c_ssize_t, c_wchar_p, c_uint32, c_uint32, c_void_p, c_uint32, c_uint32, c_void_p
)
_close = declared(kernel32.CloseHandle, c_int32, c_ssize_t)


def _refuse_link(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.lstat().st_reparse_tag in (stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT):
            raise OSError(errno.ELOOP, "it is a link", str(path))


class Folder:
    """An open folder, which keeps its name until it is closed. No link in it is followed."""

    def __init__(self, path: Path) -> None:
        _refuse_link(path)
        how = _GENERIC_READ, _SHARE_READ_AND_WRITE, None, _OPEN_EXISTING, _FOLDERS_TOO | _LINK_ITSELF, None
        self._path, self._handle = path.absolute(), _open(str(path), *how)
        if self._handle == _INVALID_HANDLE:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), str(path), code)

    def is_private(self) -> bool:
        return access.is_private(self._handle)

    def close(self) -> None:
        _close(self._handle)

    def open(self, name: str, mode: str) -> BinaryIO:
        _refuse_link(self._path / name)
        return open(self._path / name, mode)  # type: ignore[return-value]

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(self._path / name)

    def touch(self, name: str) -> None:
        _refuse_link(self._path / name)
        os.utime(self._path / name)

    def rename(self, old: str, new: str) -> None:
        os.replace(self._path / old, self._path / new)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError, PermissionError):  # or another process has it open
            os.unlink(self._path / name)


def is_private_file(stream: BinaryIO) -> bool:
    is_ordinary = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    return is_ordinary and access.is_private(msvcrt.get_osfhandle(stream.fileno()))


def flush(path: Path) -> None:
    """A folder cannot be flushed."""
    if not path.is_dir():
        with path.open("r+b") as stream:
            os.fsync(stream.fileno())


def replace(draft: Path, target: Path, like: os.stat_result | None) -> None:
    # A file keeps its access list when it moves, and the draft's is that of a private folder.
    if target.exists():
        access.copy_list(target, draft)
    else:
        with tempfile.NamedTemporaryFile(prefix=".unfinished-", dir=target.parent) as newborn:
            access.copy_list(Path(newborn.name), draft)
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(pause)
    reason = "it is read-only, or it is open or mapped, as a loaded model's file is; save under another name"
    raise PermissionError(errno.EACCES, f"Windows cannot replace it: {reason}", str(target))


def changed_at(status: os.stat_result) -> float:
    """Here `st_ctime` is when the file was made."""
    return max(status.st_ctime, status.st_mtime)
