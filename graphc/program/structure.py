"""Results come back in the structure that the outputs were given in: tuples, lists and dicts, nested."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from graphc.errors import UsageError
from graphc.tensors.core import Tensor

Assembler = Callable[[Iterator[Any]], Any]


def flatten(outputs: object, name: str = "output") -> tuple[list[tuple[str, Tensor]], Assembler]:
    """The tensors in `outputs`, each with a name for messages; and how to put results in their places."""
    if isinstance(outputs, Tensor):
        return [(name, outputs)], next
    if not isinstance(outputs, Mapping | tuple | list):
        hint = ", such as its .outputs" * isinstance(getattr(outputs, "outputs", None), Mapping)
        raise UsageError(
            f"{name} is a {type(outputs).__name__}; expected a tensor, or a tuple, list or dict of them{hint}"
        )
    keys = list(outputs) if isinstance(outputs, Mapping) else range(len(outputs))
    parts = [flatten(outputs[key], f"{name}[{key!r}]") for key in keys]
    assemblers, is_mapping = [assemble for _, assemble in parts], isinstance(outputs, Mapping)
    make: Any = getattr(type(outputs), "_make", type(outputs))  # a named tuple stays one
    is_flat = not is_mapping and all(part is next for part in assemblers)

    def assemble(results: Iterator[Any]) -> Any:
        if is_flat:
            return make(islice(results, len(keys)))
        items = []
        for assemble_part in assemblers:  # quicker than a comprehension, which is a call of its own
            items.append(assemble_part(results))
        return dict(zip(keys, items)) if is_mapping else make(items)

    return [named for tensors, _ in parts for named in tensors], assemble
