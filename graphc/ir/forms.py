"""The parts of an op's record that are plain data: how a file holds it, and how a user's rule sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

# How an attribute is written. A "node" is a small graph of its own, over `PARAMETER`s.
Kind: TypeAlias = Literal[
    "flag", "count", "counts", "bits", "real", "text", "dtype", "size", "sizes", "node", "storage",
    "requirement", "optional size", "regions", "texts", "places",
]  # fmt: skip


class Saved:
    """How many inputs an op has in a saved program, and the kind of each attribute.

    With the op's name and meaning, this is the file format: once released, it is only ever added to.
    `hints` are flags that a node may lack. They change only its speed, and version 1 leaves them out.
    """

    def __init__(self, inputs: int | range, hints: tuple[str, ...] = (), /, **attributes: Kind) -> None:
        self.inputs = range(inputs, inputs + 1) if isinstance(inputs, int) else inputs
        self.attributes, self.hints = attributes, hints


def at_least(count: int) -> range:
    return range(count, 2**31)


class Signature(NamedTuple):
    """An op's arguments as a user would have written them, which is how a `gc.rule` gets them."""

    inputs: tuple[str, ...]
    optional: tuple[str, ...] = ()  # further tensors, each of which may be None
    options: tuple[str, ...] = ()
    # A node's arguments by name, or None if the public function could not have made the node.
    # By default they are its inputs and attributes.
    arguments: Callable[[Any], dict[str, Any] | None] | None = None
    name: str | None = None  # the public function's, if that is not the op's


OF_X, OF_X_AND_Y = Signature(("x",)), Signature(("x", "y"))
ALONG_AXES = Signature(("x",), options=("axis",))
