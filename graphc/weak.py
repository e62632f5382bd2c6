"""Weak containers and finalizers that run no Python code when an object is freed.

Python handles Ctrl-C in whatever Python code runs next, and discards what a weak reference's callback or a
`__del__` raises. The callbacks of `weakref`'s own containers and of `finalize` are Python code, so they lose
interrupts. These are made of built-in functions alone.
"""

from __future__ import annotations

from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count, starmap
from types import MethodType
from typing import Any, Generic, TypeVar
from weakref import ref

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

_watched: dict[int, ref[Any]] = {}
_numbers = count()


def when_freed(item: object, builtin: Callable[..., object], *arguments: object) -> None:
    """Call `builtin(*arguments)` once `item` has been freed."""
    number = next(_numbers)
    # After a collection these are a cycle, which must not keep the arguments until the next.
    calls = zip(starmap(builtin, iter([arguments].pop, None)), map(_watched.pop, [number]))
    # The callback is passed the dead reference, which `next` takes as a default that it does not need.
    _watched[number] = ref(item, partial(next, calls))


def watched(item: Any, builtin: Callable[[Any], object], argument: object) -> None:
    """A quicker `when_freed`, for an item with a `__dict__`. Nothing is called if it dies in a cycle."""
    item.watcher = ref(item, partial(next, map(builtin, (argument,))))


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: object


class WeakValues(Generic[Key, Value]):
    """A dict whose entries go when their values are freed. Under a lock, set a key that `get` did not find.

    An entry is stored under its key's hash, since hashing the key again to remove it could run Python code.
    Where another key has that hash, it is stored under the key itself.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._collided: dict[Key, ref[Value]] = {}
        self._remove = self._entries.pop

    def get(self, key: Key) -> Value | None:
        entry = self._entries.get(hash(key))
        if entry is not None and entry.key == key and (value := entry()) is not None:
            return value  # type: ignore[no-any-return]
        reference = self._collided.get(key)
        return None if reference is None else reference()

    def __setitem__(self, key: Key, value: Value) -> None:
        place = hash(key)
        if place in self._entries:
            # Not `pop`: by then, another thread may have put a new value under the key.
            removal = map(_remove_dead_weakref, [self._collided], [key])
            self._collided[key] = ref(value, partial(next, removal))
        else:
            entry = _Entry(value, MethodType(self._remove, place))  # a fraction of a `partial`'s size
            entry.key, self._entries[place] = key, entry


class WeakKeys(Generic[Key, Value]):
    """A dict whose entries go when their keys are freed."""

    def __init__(self) -> None:
        self._values: dict[ref[Key], Value] = {}

    def __contains__(self, key: Key) -> bool:
        return ref(key) in self._values

    def __getitem__(self, key: Key) -> Value:
        return self._values[ref(key)]

    def get(self, key: Key) -> Value | None:
        return self._values.get(ref(key))

    def __setitem__(self, key: Key, value: Value) -> None:
        self._values[ref(key, self._values.pop)] = value
