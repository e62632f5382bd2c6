"""The tensors inside any nested value: dicts, sequences, dataclasses, and objects such as a cache."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from graphc.pytorch.examples import SYMBOLIC

_OPAQUE = (type, ModuleType, FunctionType, torch.nn.Module, torch.fx.Graph, partial, *SYMBOLIC)
_DEEPEST = 16


def _attributes(value: object) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    held = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    return held | getattr(value, "__dict__", {})


def _fields(value: object) -> list[str]:
    """Of a named tuple, PyTorch's own included."""
    return list(getattr(value, "_fields", None) or getattr(type(value), "__match_args__", ()))


def mapped(value: Any, name: str, change: Callable[[str, Any], Any], depth: int = _DEEPEST) -> Any:
    """A copy of `value`, with `change(path, tensor)` for each tensor. What does not change is shared."""
    return _mapped(value, name, change, depth, ())


def _mapped(
    value: Any, name: str, change: Callable[[str, Any], Any], depth: int, above: tuple[int, ...]
) -> Any:
    if isinstance(value, torch.Tensor):
        return change(name or "output", value)
    if isinstance(value, _OPAQUE) or id(value) in above or len(above) == depth:
        return value
    is_sequence = isinstance(value, list | tuple | deque)
    if isinstance(value, Mapping):
        parts = dict(value)
    else:
        parts = dict(zip(_fields(value) or range(len(value)), value)) if is_sequence else _attributes(value)
    changed = {}
    for key, part in parts.items():
        is_numbered = is_sequence and isinstance(key, int)
        path = f"{name or 'output'}_{key}" if is_numbered else f"{name}.{key}" if name else str(key)
        changed[key] = _mapped(part, path, change, depth, (*above, id(value)))
    if all(changed[key] is part for key, part in parts.items()):
        return value
    if isinstance(value, deque):
        return deque(changed.values(), value.maxlen)
    if is_sequence:
        return getattr(value, "_make", type(value))(list(changed.values()))
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return changed
    new = copy.copy(value)
    for key, part in changed.items():
        if isinstance(value, Mapping):
            new[key] = part
        else:
            object.__setattr__(new, key, part)  # a dataclass may be frozen
    return new


def tensors_in(value: Any) -> dict[str, Any]:
    """By their paths, such as "past_key_values.layers_0.keys"."""
    found: dict[str, Any] = {}

    def note(path: str, tensor: Any) -> Any:
        while path in found:
            path += "_"
        found[path] = tensor
        return tensor

    mapped(value, "", note)
    return found
