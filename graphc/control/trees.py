"""Tuples, lists and dicts, nested, as flat lists of what they hold. None holds nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tree:
    kind: type | None  # None for a leaf
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()

    @staticmethod
    def of(value: object) -> Tree:
        if isinstance(value, Mapping):
            return Tree(dict, tuple(value), tuple(map(Tree.of, value.values())))
        if isinstance(value, tuple | list):
            return Tree(type(value), tuple(range(len(value))), tuple(map(Tree.of, value)))
        return Tree(type(None) if value is None else None)

    def leaves(self, value: Any, name: str) -> list[tuple[str, Any]]:
        """Each with its path. Raises `ValueError` if `value` is built otherwise. A list may be a tuple."""
        other = Tree.of(value) if self.kind in (None, type(None)) else None
        if other == self:
            return [(name, value)] if self.kind is None else []
        kinds = Mapping if self.kind is dict else tuple | list
        if other or not isinstance(value, kinds) or set(Tree.of(value).keys) != set(self.keys):
            raise ValueError(f"{name} is {Tree.of(value)}, where it was {self}")
        parts = (child.leaves(value[key], f"{name}[{key!r}]") for key, child in zip(self.keys, self.children))
        return [leaf for part in parts for leaf in part]

    def holding(self, leaves: Sequence[Any]) -> Any:
        return self._built(iter(leaves))

    def _built(self, leaves: Iterator[Any]) -> Any:
        if self.kind in (None, type(None)):
            return None if self.kind else next(leaves)
        items = [child._built(leaves) for child in self.children]
        return (
            dict(zip(self.keys, items))
            if self.kind is dict
            else getattr(self.kind, "_make", self.kind)(items)
        )

    def __str__(self) -> str:
        if self.kind in (None, type(None)):
            return "None" if self.kind else "a tensor"
        return (
            f"a dict of {list(self.keys)}"
            if self.kind is dict
            else f"a {self.kind.__name__} of {len(self.keys)}"
        )
