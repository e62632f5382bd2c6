"""Owners, permissions and durability of files."""

from __future__ import annotations

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    from graphc.system.windows import files as _own
else:
    from graphc.system.posix import files as _own

is_private_file, flush, replace, changed_at = _own.is_private_file, _own.flush, _own.replace, _own.changed_at


class NotPrivateError(PermissionError):
    pass


class PrivateFolder(_own.Folder):
    """An open folder that only this user can write to. Nobody can swap it for another after the check."""

    def __init__(self, path: Path, complaint: str) -> None:
        super().__init__(path)
        if not self.is_private():
            self.close()
            raise NotPrivateError(complaint)


def descriptor_of(path: Path) -> int | None:
    """The open file that a path such as /dev/stdout stands for."""
    while os.path.realpath(path.parent) != os.path.realpath("/dev/fd"):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name) if path.name.isdecimal() else None
