"""Users' own rewrites."""

from __future__ import annotations

from typing import Any


def rule(op: str) -> Any:
    raise NotImplementedError
