"""The keys and values of texts so far, which stay on the device. Each text has a *slot*."""

from __future__ import annotations

import math

import numpy as np

from graphc.backends import host_memory
from graphc.ir.structured import ASSIGN, SCATTER
from graphc.symbolic import Size, dim
from graphc.tensors import Tensor, creation, shapes
from graphc.tensors.operands import apply, require
from graphc.tensors.storage import Contents


def _part(leaf: Tensor, axis: int, first: Size, count: Size) -> Tensor:
    """Unlike a slice's, its size is just `count`."""
    fitted = require(leaf, first + count, "<=", leaf.shape[axis], "the cache is too small")
    return shapes.narrow(fitted, axis, first, count)


class Cache:
    """A call runs `texts` neighbouring slots from the dim `first`, and reads no more than `keys` positions.

    Its leaves are inputs that no call passes, so that they can grow and the program stay the same.
    """

    def __init__(self) -> None:
        self.past = creation.input("past", ("texts",), "int64")  # each one's tokens so far; -1 if it is idle
        self.lengths = creation.input("lengths", ("texts",), "int64")  # with all that it has yet to run
        self.updates: dict[Tensor, Tensor] = {}
        self.slots = self.length = 0

    def _leaf(self, shape: tuple[int | str, ...], like: Tensor) -> Tensor:
        return creation.input(f"cache{len(self.updates)}", shape, like.dtype)

    def extended(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """All so far as `[texts, heads, keys, dim]`, given new ones as `[texts, tokens, heads, dim]`."""
        texts, tokens, heads, width = k.shape
        leaf = self._leaf((2 * int(heads), "slots", "length", int(width)), k)
        slots, positions = (
            creation.iota(texts)[:, None] + dim("first"),
            self.past[:, None] + creation.iota(tokens),
        )
        new = shapes.concat([k, v], 2).transpose(2, 0, 1, 3)
        places = slots.broadcast_to(positions.shape), positions
        self.updates[leaf] = apply(SCATTER, leaf, new, *places, axis=1, add=False, distinct=True)
        own = _part(_part(self.updates[leaf], 1, dim("first"), texts), 2, 0, dim("keys"))
        return list(shapes.split(own.swapaxes(0, 1), 2, 1))

    def keeping(self, rows: Tensor) -> Tensor:
        """Each call leaves its `[texts, size]` in its slots. Another program reads them as this tensor."""
        leaf = self._leaf(("slots", int(rows.shape[1])), rows)
        fitted = require(leaf, dim("first") + rows.shape[0], "<=", leaf.shape[0], "the cache is too small")
        self.updates[leaf] = apply(ASSIGN, fitted, rows, starts=(dim("first"), 0), steps=(1, 1))
        return _part(leaf, 0, dim("first"), rows.shape[0])

    def allocate(self, slots: int, length: int) -> None:
        """What it held is lost."""
        sizes = {"slots": slots, "length": length}
        shapes_of = {
            leaf: [sizes.get(str(size)) or int(size) for size in leaf.shape] for leaf in self.updates
        }
        nbytes = sum(math.prod(shape) * leaf.dtype.itemsize for leaf, shape in shapes_of.items())
        host_memory.require(nbytes, f"a cache for {slots} texts of {length:,} tokens")
        self.slots = self.length = 0  # until all are there
        for leaf, shape in shapes_of.items():
            leaf.storage.write(Contents(np.zeros(shape, leaf.dtype)))
        self.slots, self.length = slots, length
