"""Everything that a training run needs to go on, in one safetensors file.

A part's values are named "part/name". The file's own, under "graphc.checkpoint/", are its version, the random
state, and the parts' names and the plain values as JSON.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from graphc.errors import FormatError, GraphcError, UsageError
from graphc.ir.dtypes import Array, uint8, uint64
from graphc.tensors import Tensor
from graphc.tensors.operands import leaf_of
from graphc.tensors.random import keys
from graphc.weights import file, folder, load_weights
from graphc.weights.atomic import replacing
from graphc.weights.kinds import CHECKPOINT_PART, Kind

_VERSION = 1


@runtime_checkable
class Stateful(Protocol):
    """Its state is a flat dict from names to tensors, arrays and numbers."""

    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> object: ...


def _plain(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic):
        raise UsageError(
            f"save_checkpoint: a {type(value).__name__} has no state_dict and is no plain value; "
            "pass the model itself, an optimizer, a schedule, or numbers, strings and lists of those"
        )
    return value.tolist()


def save_checkpoint(path: str | os.PathLike[str], **parts: object) -> None:
    """Write the random state and `parts`: models, optimizers, schedules, batches, and values that JSON holds.

    The file is replaced in one step, so a save that fails or is killed leaves the earlier checkpoint whole.
    In a folder it is checkpoint.safetensors, beside any weights.
    """
    if bad := [name for name in parts if not name.isidentifier()]:
        raise UsageError(f"save_checkpoint: a part's name must be an identifier, not {bad[0]!r}")
    states = {name: part.state_dict() for name, part in parts.items() if isinstance(part, Stateful)}
    values = {name: value for name, value in parts.items() if name not in states}
    contents = json.dumps({"parts": list(states), "values": values}, default=_plain)
    states[CHECKPOINT_PART] = {
        "version": _VERSION,
        "random": np.array(keys.state, uint64),
        "contents": np.frombuffer(contents.encode(), uint8),
    }
    arrays = {
        f"{part}/{name}": np.float64(value) if isinstance(value, float) else value
        for part, state in states.items()
        for name, value in state.items()
    }
    entries, target = file.entries_of(arrays), Path(path)
    if folder.is_meant(path):
        folder.write_checkpoint(entries, target)
    elif target.suffix == ".json":
        raise UsageError(f"save_checkpoint: {target} names JSON, but a checkpoint is a safetensors file")
    else:
        with replacing(target, [Kind.CHECKPOINT]) as draft:
            file.write(entries, draft, target)


def _part(arrays: Mapping[str, Array], part: str) -> dict[str, Array]:
    return {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{part}/")}


def _header(own: Mapping[str, Array], path: object) -> tuple[list[str], dict[str, Any], tuple[int, int]]:
    """The parts' names, the plain values and the random state."""
    if not own:
        raise FormatError(f"{path}: it holds weights, but is no checkpoint; read it with gc.load_weights")
    try:
        version = int(own["version"])
        if version <= _VERSION:
            contents, (seed, drawn) = json.loads(own["contents"].tobytes()), map(int, own["random"])
            return list(contents["parts"]), dict(contents["values"]), (seed, drawn)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{path}: the checkpoint's header is damaged ({error!r})") from None
    raise FormatError(
        f"{path}: a newer graphc wrote it, in checkpoint version {version}; "
        f"this one reads up to version {_VERSION}, so upgrade it"
    )


def _snapshot(part: Stateful) -> dict[str, Any]:
    """Loading swaps a leaf's contents for others, so keeping the old ones takes no copy."""
    return {
        name: leaf_of(value.storage.contents)
        if isinstance(value, Tensor) and value.storage.contents
        else np.array(value)
        for name, value in part.state_dict().items()
    }


def load_checkpoint(path: str | os.PathLike[str], **parts: Stateful) -> dict[str, Any]:
    """Restore the random state and `parts` in place, and return the plain values that were saved.

    Compiled programs go on from there. If anything does not fit, nothing is changed.
    """
    arrays = load_weights(folder.checkpoint_in(Path(path)) if Path(path).is_dir() else path)
    saved, values, random_state = _header(_part(arrays, CHECKPOINT_PART), path)
    for name, part in parts.items():
        if not isinstance(part, Stateful):
            raise UsageError(
                f"load_checkpoint: {name} is a {type(part).__name__}, which cannot be restored in place; "
                "plain values are in the dict that it returns"
            )
        if name not in saved:
            raise UsageError(
                f"{path}: the checkpoint has no {name!r}; it holds {', '.join(saved) or 'no parts'}"
            )
    with ExitStack() as undo:
        for name, part in parts.items():
            before = _snapshot(part)
            try:
                part.load_state_dict(_part(arrays, name))
            except GraphcError as error:
                raise type(error)(f"{path}: the checkpoint is of another {name}. {error}") from None
            undo.callback(part.load_state_dict, before)
        undo.pop_all()
    keys.state = random_state
    return values
