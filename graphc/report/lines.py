"""The user's lines, as reports show them."""

from __future__ import annotations

import linecache
import os

from graphc.ir.node import Origin


def full_place(origin: Origin) -> str:
    return f"{origin[0]}:{origin[1]}"


def short_place(origin: Origin) -> str:
    return f"{os.path.basename(origin[0])}:{origin[1]}"


def code_at(origin: Origin) -> str:
    """The line's text. A loaded program may name any file, so only scripts and notebook cells are read."""
    path, line = origin
    if isinstance(line, int) and (path.endswith(".py") or path in linecache.cache):
        return linecache.getline(path, line).strip()
    return ""
