"""Files that have an owner and permission bits, and can be renamed while they are open."""

from __future__ import annotations

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class Folder:
    """An open folder. Files are reached through it, and no link in it is followed."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)

    def is_private(self) -> bool:
        return _is_private(os.fstat(self._descriptor))

    def close(self) -> None:
        os.close(self._descriptor)

    def open(self, name: str, mode: str) -> BinaryIO:
        def opener(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._descriptor)

        return open(name, mode, opener=opener)  # type: ignore[return-value]

    def names(self) -> list[str]:
        return os.listdir(self._descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self._descriptor, follow_symlinks=False)

    def touch(self, name: str) -> None:
        os.utime(name, dir_fd=self._descriptor, follow_symlinks=False)

    def rename(self, old: str, new: str) -> None:
        os.replace(old, new, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)


def is_private_file(stream: BinaryIO) -> bool:
    """Whether it is an ordinary file that only this user can write to."""
    status = os.fstat(stream.fileno())
    return _is_private(status) and stat.S_ISREG(status.st_mode)


def flush(path: Path) -> None:
    """Wait until a file's bytes, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's fsync leaves them in the drive's own cache
            with suppress(OSError):  # not every file system has it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def replace(draft: Path, target: Path, like: os.stat_result | None) -> None:
    """Rename, with the permissions of `like`, and its group and owner as far as this user may."""
    if like:
        with suppress(OSError):  # it takes a member of the group, and root to give a file away
            os.chown(draft, -1, like.st_gid)
            os.chown(draft, like.st_uid, -1)
        draft.chmod(stat.S_IMODE(like.st_mode))
    draft.replace(target)


def changed_at(status: os.stat_result) -> float:
    """When a file was last written or put in its place."""
    return status.st_ctime
