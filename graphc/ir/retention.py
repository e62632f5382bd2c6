"""Freeing the data behind sizes that are gone.

A size from data holds its scalar, and so that scalar's leaves. But a dim is part of a reference cycle, and
the memos of formulas hold it too.
"""

from __future__ import annotations

import gc
import math

from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import LEAF
from graphc.symbolic.polynomial import memo_clearer
from graphc.weak import WeakKeys, when_freed

_BYTES_BETWEEN_COLLECTIONS = 2**27


class Retention:
    def __init__(self) -> None:
        self._counted: WeakKeys[Node, None] = WeakKeys()
        self._watched: WeakKeys[Node, None] = WeakKeys()
        self._bytes = 0

    def count(self, scalar: Node) -> None:
        """Python's collector goes by the number of objects, and would let large arrays pile up."""
        for node in walk([scalar]):
            if node.op is LEAF and node not in self._counted and (value := node["storage"].contents):
                self._counted[node] = None
                self._bytes += math.prod(value.shape) * node.dtype.itemsize
        if self._bytes >= _BYTES_BETWEEN_COLLECTIONS:
            self._bytes = 0
            memo_clearer()()
            gc.collect()

    def watch(self, first_user: Node) -> None:
        """The memos let go of a size when the first node that had it goes."""
        if first_user not in self._watched:
            self._watched[first_user] = None
            when_freed(first_user, memo_clearer())
