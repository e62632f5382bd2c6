"""The names of a file's inputs, outputs and weights, which share one namespace."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphc.errors import UsageError
from graphc.ir.node import Node
from graphc.nn.module import Module
from graphc.tensors import Tensor


def output_names(outputs: object, path: str = "") -> Iterator[str]:
    """In the order of `flatten`: keys, fields and positions, joined by dots."""
    if isinstance(outputs, Mapping):
        parts = list(outputs.items())
    elif isinstance(outputs, tuple | list):
        positions = (at if path else f"output_{at}" for at in range(len(outputs)))
        parts = list(zip(getattr(outputs, "_fields", positions), outputs))
    else:
        yield path or "output"
        return
    for key, part in parts:
        yield from output_names(part, f"{path}.{key}" if path else str(key))


def weight_names(state_dict: object) -> dict[Node, str]:
    """A tied weight has the first of its names."""
    state = state_dict.state_dict() if isinstance(state_dict, Module) else state_dict
    if not isinstance(state, Mapping) or not all(isinstance(x, Tensor) for x in state.values()):
        raise UsageError("export: state_dict is a module, or a dict from names to its tensors")
    return {x.node: str(name) for name, x in reversed(list(state.items()))}


def claimed(name: str, taken: set[str]) -> str:
    """The name, with a number if another value has it."""
    unique, number = name, 0
    while unique in taken:
        number += 1
        unique = f"{name}_{number}"
    taken.add(unique)
    return unique
