"""Reading `--input`: files and JSON, matched to a model's inputs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from graphc.cli import arrays
from graphc.cli.options import path
from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.ir.node import Node
from graphc.tensors.data import array_for


def mistake(declared: Mapping[str, Node], problem: str) -> UsageError:
    inputs = "".join(f"\n  {name} {leaf.dtype}{leaf.shape}" for name, leaf in declared.items())
    return UsageError(f"{problem}. The model's inputs:{inputs or ' none'}")


def _file_or_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.startswith("[") and text.endswith("]"):
            raise UsageError(f"--input: {text:.60} is not JSON: {error}") from None
    return arrays.read(path(text))


def _read(declared: Mapping[str, Node], argument: str) -> dict[str, Any]:
    """What one `--input` gives. A name may itself hold a "=", and so may a path."""
    name = max((name for name in declared if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not os.path.exists(path(argument)):
        raise mistake(declared, f"there is no input {argument.partition('=')[0]!r}")
    found = _file_or_json(argument if name is None else argument[len(name) + 1 :])
    if name is None:
        if isinstance(found, dict) and not len(found) == len(declared) == 1:
            if unknown := [key for key in found if key not in declared]:
                raise mistake(declared, f"{argument} holds {unknown[0]!r}, which is no input")
            return found
        if len(declared) != 1:
            raise mistake(declared, f"say which input this is, as in --input NAME={argument}")
        (name,) = declared
    if isinstance(found, dict) and name not in found and len(found) != 1:
        raise UsageError(f"{argument}: the file has no array {name!r}; it has {list(found)}")
    return {name: found.get(name, next(iter(found.values()))) if isinstance(found, dict) else found}


def read_inputs(declared: Mapping[str, Node], arguments: Iterable[str]) -> dict[str, Array]:
    """A later value wins."""
    values = {name: value for text in arguments for name, value in _read(declared, text).items()}
    return {name: array_for(value, declared[name].dtype, f"input '{name}'") for name, value in values.items()}
