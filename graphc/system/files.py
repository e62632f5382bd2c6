"""Owners, permissions and durability of files."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


class NotPrivateError(PermissionError):
    pass


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class PrivateFolder:
    """An open folder that only this user can write to. No link in it is followed.

    It is checked once it is open, and files are reached through it, so nobody can swap one after the check.
    """

    def __init__(self, path: Path, complaint: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        if not _is_private(os.fstat(self._descriptor)):
            self.close()
            raise NotPrivateError(complaint)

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
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def copy_access(like: os.stat_result, path: Path) -> None:
    """Give a file another's permissions, and its group and owner as far as this user may."""
    if os.name == "posix":
        with suppress(OSError):  # it takes a member of the group, and root to give a file away
            os.chown(path, -1, like.st_gid)
            os.chown(path, like.st_uid, -1)
    path.chmod(stat.S_IMODE(like.st_mode))


def descriptor_of(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout stands for."""
    while os.path.realpath(path.parent) != os.path.realpath("/dev/fd"):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name) if path.name.isdecimal() else None
