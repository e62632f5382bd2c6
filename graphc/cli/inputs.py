"""Reading `--input`: files and JSON, matched to a model's inputs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from graphc.cli import arrays
from graphc.cli.options import path
from graphc.errors import DTypeError, ShapeError, UsageError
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
        if text[:1] + text[-1:] in ("[]", "{}"):
            raise UsageError(f"--input: {text:.60} is not JSON: {error}") from None
    return arrays.read(path(text))


def _read(declared: Mapping[str, Node], argument: str, contents: Callable[[str], Any]) -> dict[str, Any]:
    """What one `--input` gives. A name may itself hold a "=", and so may a path."""
    name = max((name for name in declared if argument.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in argument and not os.path.exists(path(argument)):
        raise mistake(declared, f"there is no input {argument.partition('=')[0]!r}")
    found = contents(argument if name is None else argument[len(name) + 1 :])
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


def _first_non_number(value: Any) -> str | None:
    """Where JSON's nested lists hold something else, and what."""
    pending = [("", value)]
    while pending:
        place, item = pending.pop()
        if isinstance(item, list):
            pending += reversed([(f"{place}[{at}]", part) for at, part in enumerate(item)])
        elif item is None or isinstance(item, str | dict):
            return f"{place} is {json.dumps(item):.60}, not a number"
    return None


def _converted(value: Any, leaf: Node, name: str, argument: str) -> Array:
    try:
        return array_for(value, leaf.dtype, f"input '{name}'")
    except (DTypeError, ShapeError) as error:
        odd = _first_non_number(value)
        raise type(error)(f"--input {argument:.200}: {name + odd if odd else error}") from None


class Arguments:
    """A command's `--input`s. Each file is read once, since a pipe is empty the second time."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts, self._contents = texts, cache(_file_or_json)

    def values(self, declared: Mapping[str, Node]) -> dict[str, Array]:
        """A later value wins."""
        given = {
            name: (value, text)
            for text in self._texts
            for name, value in _read(declared, text, self._contents).items()
        }
        return {name: _converted(value, declared[name], name, text) for name, (value, text) in given.items()}
