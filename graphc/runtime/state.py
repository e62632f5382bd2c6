"""A program's leaves from run to run: what has been written since, and committing its own updates."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from operator import attrgetter, is_, is_not
from typing import Any

from graphc.passes.trace import Trace
from graphc.runtime.compilation import Compilation
from graphc.tensors.storage import Contents, Memory, Storage

_contents_of, _has_dependants = map(attrgetter, ("contents", "has_dependants"))


class Held:
    """The leaves' values as of one write. Once a run has needed them, also as the executable takes them."""

    __slots__ = (
        "arguments",
        "as_of",
        "buffers",
        "contents",
        "input_shapes",
        "updated_buffers",
        "updated_contents",
    )

    def __init__(self, as_of: object, contents: list[Contents | None]) -> None:
        self.as_of, self.contents = as_of, contents
        self.arguments: Any = None
        self.input_shapes: tuple[Any, ...] | None = None
        self.buffers: list[Any] = []
        self.updated_buffers: list[Any] = []
        self.updated_contents: list[Contents | None] = []


class State:
    def __init__(self, trace: Trace, memory: Memory) -> None:
        self._trace, self._memory = trace, memory
        self._storages: list[Storage] = [leaf["storage"] for leaf in trace.leaves]
        self.streams = [number for number, storage in enumerate(self._storages) if storage.random]
        self.updated = [self._storages[number] for number in trace.graph.updated]
        steady = (
            number for number, storage in enumerate(self._storages) if not storage.name and not storage.random
        )
        self.frozen = frozenset(steady).difference(trace.graph.updated)
        self.held = Held(None, [None] * len(trace.leaves))

    def current(self) -> Held:
        """The last run's, if the writes since then were all to other programs' leaves."""
        held, now = self.held, Storage.last_write
        contents = list(map(_contents_of, self._storages))
        if contents != held.contents:
            return Held(now, contents)
        held.as_of = now
        return held

    def hold(self, held: Held, compilation: Compilation, threads: int | None) -> None:
        """Only what has changed since the last run is done again."""
        last, contents = self.held, held.contents
        is_first = last.arguments is None
        changed = list(compress(range(len(contents)), map(is_not, contents, last.contents)))
        buffers = [None] * len(contents) if is_first else last.buffers.copy()
        for number in range(len(contents)) if is_first else changed:
            if value := contents[number]:
                value.has_dependants |= number in self.frozen  # weights may be prepared from it
                is_unread = value.is_deferred and number not in compilation.arguments_read
                buffers[number] = None if is_unread else value.on(self._memory)
        if is_first or not self.frozen.isdisjoint(changed):
            buffers[len(contents) :] = compilation.prepared(contents, threads)
        held.buffers = buffers
        held.updated_contents = [contents[number] for number in self._trace.graph.updated]
        held.updated_buffers = [buffers[number] for number in self._trace.graph.updated]
        is_unmoved = not is_first and all(map(is_, buffers, last.buffers))
        held.arguments = last.arguments if is_unmoved else compilation.executable.hold(buffers)
        self.held = held

    def commit(self, updates: Sequence[Any], held: Held) -> None:
        """A leaf that was written in place keeps its `Contents`, unless something has been made from them."""
        old_buffers, old_contents = held.updated_buffers, held.updated_contents
        is_current = held.as_of is Storage.last_write
        if is_current and all(map(is_, updates, old_buffers)) and not any(map(_has_dependants, old_contents)):
            return
        for storage, buffer, old in zip(self.updated, updates, old_contents):
            if not (old and old is storage.contents and old.is_only(buffer)):
                storage.write(Contents(buffer, self._memory))
