"""Tuples, lists, dicts, dataclasses and modules, nested, as lists of their leaves. None holds nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from numpy import ndarray

from graphc.errors import UsageError

_EMPTY, _SEQUENCES = type(None), (tuple, list)


class Container:
    """An object that is a tree of some of its tensors, as a module is of its parameters."""

    def _parts(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def _settings(self) -> Hashable:
        """All else that decides what it does."""
        raise NotImplementedError

    def _holding(self, parts: Sequence[Any]) -> Self:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class _Template:
    settings: Hashable
    container: Container = dataclasses.field(compare=False)


class Tree(NamedTuple):
    kind: type | None  # None for a leaf
    keys: tuple[Any, ...] = ()
    children: tuple[Tree, ...] = ()
    template: _Template | None = None

    @staticmethod
    def of(value: object) -> Tree:
        return _tree_of(value, [])

    def leaves(self, value: Any, name: str) -> list[tuple[str, Any]]:
        """Each with its path. Raises `UsageError` if `value` is built otherwise. A list may be a tuple."""
        kind, parts = _opened(value)
        if not self._is_like(kind, parts):
            raise UsageError(f"{name} is {Tree.of(value)}, where it was {self}")
        if self.kind is None:
            return [(name, value)]
        is_indexed = issubclass(self.kind, dict | tuple | list)
        paths = (f"{name}[{key!r}]" if is_indexed else f"{name}.{key}" for key in self.keys)
        found = (child.leaves(parts[key], path) for key, child, path in zip(self.keys, self.children, paths))
        return [leaf for part in found for leaf in part]

    def _is_like(self, kind: type | None, parts: Mapping[Any, Any]) -> bool:
        are_sequences = all(own and issubclass(own, tuple | list) for own in (kind, self.kind))
        return (are_sequences or kind is self.kind) and parts.keys() == set(self.keys)

    def spread(self, prefix: Any, name: str) -> list[Any]:
        """One item for each leaf, from the top of such a tree. There, None is an item too."""
        kind, parts = _opened(prefix)
        if kind in (None, _EMPTY):
            return [prefix] * self.size
        if not self._is_like(kind, parts):
            raise UsageError(f"{name} is {Tree.of(prefix)}, but it stands for {self}")
        found = (child.spread(parts[key], f"{name}[{key!r}]") for key, child in zip(self.keys, self.children))
        return [item for part in found for item in part]

    @property
    def size(self) -> int:
        return 1 if self.kind is None else sum(child.size for child in self.children)

    def holding(self, leaves: Sequence[Any]) -> Any:
        return self._built(iter(leaves))

    def _built(self, leaves: Iterator[Any]) -> Any:
        if self.kind is None or self.kind is _EMPTY:
            return None if self.kind else next(leaves)
        items = [child._built(leaves) for child in self.children]
        if self.template:
            return self.template.container._holding(items)
        if self.kind is dict:
            return dict(zip(self.keys, items))
        if issubclass(self.kind, tuple | list):
            return getattr(self.kind, "_make", self.kind)(items)
        # Without its constructor, which may check its fields or work some out.
        record: object = object.__new__(self.kind)
        for key, item in zip(self.keys, items):
            object.__setattr__(record, key, item)
        return record

    def __str__(self) -> str:
        if self.kind is None or self.kind is _EMPTY:
            return "None" if self.kind else "a tensor"
        is_sequence = issubclass(self.kind, tuple | list)
        return f"a {self.kind.__name__} of {len(self.keys) if is_sequence else list(self.keys)}"


def _opened(value: Any) -> tuple[type | None, Mapping[Any, Any]]:
    if type(value) is dict:  # the quickest tests come first, since `jit` opens its arguments in each call
        return dict, value
    if isinstance(value, _SEQUENCES):
        return type(value), dict(enumerate(value))
    if isinstance(value, Container):
        return type(value), value._parts()
    if isinstance(value, Mapping):
        return dict, value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return _EMPTY if value is None else None, {}


_LEAF = Tree(None)


def flattened(value: Any) -> tuple[Tree, list[Any]]:
    leaves: list[Any] = []
    return _tree_of(value, leaves), leaves


def _tree_of(value: Any, leaves: list[Any]) -> Tree:
    kind, parts = (None, {}) if type(value) is ndarray else _opened(value)
    if kind is None:
        leaves.append(value)
        return _LEAF
    template = _Template(value._settings(), value) if isinstance(value, Container) else None
    return Tree(kind, tuple(parts), tuple([_tree_of(part, leaves) for part in parts.values()]), template)


def leaves_like(tree: Tree, value: Any, op: str, name: str) -> list[Any]:
    return [leaf for _, leaf in tree.leaves(value, f"{op}: {name}")]


def tree_map(f: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`f` of each leaf, with those at its place in `others`, in the structure of `tree`."""
    structure, leaves = flattened(tree)
    rest = (leaves_like(structure, other, "tree_map", f"others[{at}]") for at, other in enumerate(others))
    return structure.holding(list(map(f, leaves, *rest)))
