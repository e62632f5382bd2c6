"""Writing a state dict into a module's leaves: all of it, or none."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from graphc.errors import DTypeError, GraphcError, ShapeError, UsageError
from graphc.ir.dtypes import Array, unsigned
from graphc.tensors import Tensor
from graphc.tensors.data import array_for
from graphc.tensors.storage import Contents, Storage


class IncompatibleKeys(NamedTuple):
    """The names that only the module has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _value_for(leaf: Tensor, name: str, value: object) -> Array:
    array = array_for(value, leaf.dtype, f"'{name}'", copy=True)
    if array.shape != leaf.shape:
        raise ShapeError(f"'{name}' has shape {leaf.shape}, but the value has shape {array.shape}")
    return array


def _same_bits(first: Array, second: Array) -> bool:
    bits = unsigned(first.dtype)
    return bool((first.view(bits) == second.view(bits)).all())


def _as_one(problems: list[GraphcError], owner: str) -> GraphcError:
    kinds = {type(problem) for problem in problems}
    lines = "".join(f"\n  {problem}" for problem in problems)
    kind = kinds.pop() if len(kinds) == 1 else UsageError
    return kind(f"load_state_dict: the state dict does not fit {owner}, so nothing was changed:{lines}")


def _of_names(keys: IncompatibleKeys) -> list[GraphcError]:
    return [
        UsageError(f"{kind}: {', '.join(map(repr, names))}")
        for kind, names in zip(("missing", "unexpected"), keys)
        if names
    ]


def check_is_state(values: object) -> None:
    if not isinstance(values, Mapping):
        raise UsageError(
            f"load_state_dict: it takes a dict from names to arrays, not a {type(values).__name__}; "
            "read a file with gc.load_weights(path)"
        )


def check_names(wanted: Collection[str], given: Mapping[str, Any], owner: str) -> None:
    """Raise unless a state dict has just the `wanted` names."""
    check_is_state(given)
    keys = IncompatibleKeys(sorted({*wanted} - {*given}), sorted({*given} - {*wanted}))
    if problems := _of_names(keys):
        raise _as_one(problems, owner)


def load_state(
    leaves: Mapping[str, Tensor],
    values: Mapping[str, Any],
    strict: bool,
    optional: Collection[str] = (),
    owner: str = "the module",
) -> IncompatibleKeys:
    """Write `values` into the `leaves` of the same names. Those in `optional` are never missing."""
    check_is_state(values)
    given = {leaf.storage for name, leaf in leaves.items() if name in values}
    keys = IncompatibleKeys(
        [name for name, leaf in leaves.items() if leaf.storage not in given and name not in optional],
        [name for name in values if name not in leaves],
    )
    problems = _of_names(keys) if strict else []
    if problems and any(str(name).endswith((".codes4", ".codes8")) for names in keys for name in names):
        problems.append(
            UsageError("load floats before gc.nn.quantize, and codes after it, with the same bits")
        )
    writes: dict[Storage, tuple[str, Array]] = {}
    for name, leaf in leaves.items():
        if name not in values:
            continue
        try:
            array = _value_for(leaf, name, values[name])
        except (ShapeError, DTypeError) as problem:
            problems.append(problem)
            continue
        first_name, first = writes.setdefault(leaf.storage, (name, array))
        if first is not array and not _same_bits(first, array):
            problems.append(UsageError(f"'{first_name}' and '{name}' are tied, but their values differ"))
    if problems:
        raise _as_one(problems, owner)
    for storage, (_, array) in writes.items():
        storage.write(Contents(array))
    return keys
