"""What takes built kernels and buffers to a device: OpenCL's own queue, or NVIDIA's driver library.

Both run what they are given in order. Kernels are the same OpenCL C for both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter, ne
from typing import Any, NamedTuple, Protocol

from graphc.ir.dtypes import Array

_key_of = attrgetter("key")


class Block:
    """Device memory, which is freed when this is dropped. A `key` names it without keeping it alive."""

    __slots__ = ("__weakref__", "key", "owner")

    def __init__(self, key: int, owner: Any = None) -> None:
        self.key, self.owner = key, owner


class Step(NamedTuple):
    """One call of a built kernel."""

    function: Any
    group_size: int
    places: tuple[int, ...]  # where its buffers stand among the run's
    record: int  # where its integers start in the table of sizes. The first is its count of work-groups
    is_exact: bool  # that count is fixed, and its grid must be no larger
    may_overlap: bool = True  # with the step before it


class Replay:
    """Steps that run again and again. They keep their arguments, so a run sets only those that are new."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self._readers: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, step in enumerate(steps):
            for position, place in enumerate(step.places):
                self._readers[place].append((number, position))
        self._keys: list[int] = []

    def bind(self, blocks: Sequence[Block]) -> None:
        if (keys := list(map(_key_of, blocks))) == self._keys:
            return
        before, self._keys = self._keys, []  # unknown for now, so that Ctrl-C may come at any line
        for place in compress(range(len(keys)), map(ne, keys, before)) if before else self._readers:
            for step, position in self._readers.get(place, ()):
                self._set_argument(step, position, blocks[place])
        self._keys = keys

    def _set_argument(self, step: int, position: int, block: Block) -> None:
        raise NotImplementedError

    def enqueue(self, table: Sequence[int]) -> None:
        raise NotImplementedError

    def timed(self, table: Sequence[int]) -> list[float]:
        """Run and wait. It gives each step's seconds."""
        raise NotImplementedError


class Launcher(Protocol):
    """Its methods are for one thread at a time, between `enter` and `leave`; but any may load a program."""

    name: str
    replays: bool  # grids may be larger than asked for, and a step may start before the last one has ended

    def enter(self) -> None: ...

    def leave(self) -> None: ...

    def finished(self, binary: bytes) -> bytes:
        """What to load and to keep, from the binary of an OpenCL program."""

    def load(self, binary: bytes | str) -> Callable[[str], Any]:
        """A function from the name of one of the program's kernels to what a `Step` holds."""

    def replay(self, steps: Sequence[Step]) -> Replay: ...

    def allocate(self, nbytes: int) -> Block: ...

    def part(self, block: Block, offset: int, nbytes: int) -> Block:
        """`offset` is a multiple of the hardware's `buffer_alignment`."""

    def pinned(self, nbytes: int) -> Array:
        """Bytes of host memory that the device copies to and from directly."""

    def write(self, block: Block, data: Array) -> None:
        """Enqueue a copy of contiguous bytes, which must stay as they are until `finish`."""

    def read(self, data: Array, block: Block) -> None:
        """Enqueue a copy into contiguous bytes."""

    def copy(self, target: Block, source: Block, nbytes: int, offsets: tuple[int, int] = (0, 0)) -> None: ...

    def marker(self) -> Callable[[], None]:
        """A function that waits for all that has been enqueued so far."""

    def finish(self) -> None: ...

    def usage(self) -> tuple[int, int]:
        """The bytes in use, and those that are kept for reuse."""

    def free_idle(self) -> None: ...
