"""A program as one file."""

from __future__ import annotations

import os
from typing import Any


def save(program: Any, path: str | os.PathLike[str]) -> None:
    raise NotImplementedError


def load(path: str | os.PathLike[str], device: str | None = None) -> Any:
    raise NotImplementedError
