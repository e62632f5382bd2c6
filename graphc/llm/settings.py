"""Reading the values of a config.json, which may hold anything."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from graphc.errors import FormatError

Settings = Mapping[str, Any]


def positive(settings: Settings, name: str, kind: type = int, default: object = None) -> Any:
    number = default if settings.get(name) is None else settings[name]
    if type(number) not in (int, kind) or not 0 < number < math.inf:  # type: ignore[operator]
        raise FormatError(f"config.json must give {name} as a positive {kind.__name__}, not {number!r:.60}")
    return number


def listed(settings: Settings, name: str, kinds: tuple[type, ...], least: int = 0) -> list[Any]:
    items = settings.get(name)
    if not isinstance(items, list) or len(items) < least or any(type(item) not in kinds for item in items):
        wanted = f"{least or 'some'} of {kinds[0].__name__}"
        raise FormatError(f"config.json must give {name} as a list with {wanted}, not {items!r:.60}")
    return items


def section(settings: Settings, name: str) -> dict[str, Any]:
    if not isinstance(found := settings.get(name) or {}, dict):
        raise FormatError(f"config.json must give {name} as an object, not {found!r:.60}")
    return found
