"""Which line built which node.

Nodes are interned, so one node may stand for several lines of several programs, and cannot hold a line
itself. A tensor carries its own `History`; a program reads that into a table, `Origins`; and work that
rebuilds a graph follows a table, which then learns of each node that is made.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from contextvars import copy_context
from itertools import count
from typing import Any, TypeAlias, TypeVar

from graphc.ir.graph import walk
from graphc.ir.node import BUILT_AT, FOLLOWED, UNKNOWN, Node, Origin, place_of

Result = TypeVar("Result")
# (serial, node, origin, *histories of the operands), or (serial, None, origins, *histories) for many nodes.
# A plain tuple, since every op makes one. None where nothing is known, or a table is being followed.
History: TypeAlias = tuple[Any, ...] | None

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_serials = count()


class Origins(dict[Node, Origin]):
    """The origin of each node of one graph."""

    def of(self, node: Node) -> Origin:
        """A node that a pass made on nobody's behalf has that of an input."""
        if node not in self:
            for step in walk([node], stop=self):
                if step not in self:
                    self[step] = next((self[x] for x in step.inputs if self[x] != UNKNOWN), UNKNOWN)
        return self[node]

    def place(self, node: Node) -> str:
        return place_of(self.of(node))

    def only(self, nodes: Iterable[Node]) -> Origins:
        """A table that keeps no other node alive."""
        return Origins({node: self.get(node) or self.of(node) for node in nodes})

    def following(
        self, work: Callable[..., Result], *arguments: Any, otherwise: Origin | None = None
    ) -> Result:
        """Call `work`, and note the nodes that it makes. Of two origins for one node, the first stays.

        Those that are made on no node's behalf get the origin `otherwise`.
        """

        def run() -> Result:
            FOLLOWED.set(self)
            BUILT_AT.set(otherwise)
            return work(*arguments)

        return copy_context().run(run)  # which no interrupt can keep from ending

    def as_history(self, earlier: Iterable[History] = ()) -> History:
        return next(_serials), None, self, *earlier


def callers_origin() -> Origin:
    """The innermost line outside graphc, unless an importer has named a node of its file."""
    if origin := BUILT_AT.get():
        return origin
    frame = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_PACKAGE) and (caller := frame.f_back):
        frame = caller
    return frame.f_code.co_filename, frame.f_lineno


def history_of(node: Node, operands: Iterable[History]) -> History:
    """For a node that the user's code is building now."""
    return (next(_serials), node, callers_origin(), *operands) if FOLLOWED.get() is None else None


def serial_of(history: History) -> int | None:
    """What tells it from other histories, and keeps no node alive."""
    return history[0] if history else None


def _steps_in(histories: Iterable[History]) -> list[tuple[Any, ...]]:
    """The latest first."""
    steps: dict[int, tuple[Any, ...]] = {}
    pending = list(histories)
    while pending:
        if (step := pending.pop()) is not None and step[0] not in steps:
            steps[step[0]] = step
            pending += step[3:]
    return [steps[serial] for serial in sorted(steps, reverse=True)]


def building_order(histories: Iterable[History]) -> list[Node]:
    """The nodes that these have built, each where it first came."""
    steps = reversed(_steps_in(histories))
    return list(dict.fromkeys(x for step in steps for x in (step[2] if step[1] is None else step[1:2])))


def origins_in(histories: Iterable[History]) -> Origins:
    """Where these have built one node on several lines, it has the one that ran first."""
    origins = Origins()
    for step in _steps_in(histories):
        if step[1] is None:
            origins.update(step[2])
        else:
            origins[step[1]] = step[2]
    return origins
