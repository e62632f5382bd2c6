"""A run whose inputs and outputs all travel in the mailboxes leaves nothing for the next one to set up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import le
from typing import Any, NamedTuple

import numpy as np

from graphc.backends.opencl.launcher import Block, Replay
from graphc.backends.opencl.transfers import Mailbox
from graphc.ir.dtypes import Array, DType

_FREE_BYTES = 4096  # so many more cost a copy nothing


class Post(NamedTuple):
    """The part of a mailbox that a run uses, and the offset and room of each array in it."""

    host: Array
    device: Block
    places: list[tuple[int, int]]

    @staticmethod
    def of(mailbox: Mailbox, skipped: int) -> Post:
        """Without the first arrays."""
        return Post(mailbox.host[: mailbox.used], mailbox.whole, mailbox.places[skipped:])

    def views(self, types: Sequence[tuple[tuple[int, ...], DType, int]]) -> list[Array] | None:
        """Of arrays with these shapes, dtypes and sizes in bytes, if each has room and does not waste it."""
        found = []
        for (shape, dtype, nbytes), (offset, room) in zip(types, self.places):
            if nbytes > room or room > 2 * nbytes + _FREE_BYTES:
                return None
            found.append(np.ndarray(shape, dtype, self.host, offset))
        return found


class Route(NamedTuple):
    """What a run has bound. It serves other sizes of its variant too."""

    key: tuple[object, ...]  # all that must stay as it was
    replays: list[Replay]
    capacities: list[int]  # of the arena's slots
    inbox: Post
    outbox: Post
    faults: Array

    def at(
        self,
        arena: Sequence[int],
        fed: Mapping[int, Any],
        results: Sequence[tuple[tuple[int, ...], DType, int]],
    ) -> SizedRoute | None:
        inputs = self.inbox.views([(x.shape, x.dtype, x.nbytes) for x in fed.values()])
        outputs = self.outbox.views(results)
        if inputs is None or outputs is None or not all(map(le, arena, self.capacities)):
            return None
        return SizedRoute(self, inputs, outputs)


class SizedRoute(NamedTuple):
    route: Route
    inputs: list[Array]
    outputs: list[Array]
