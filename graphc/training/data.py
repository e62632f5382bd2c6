"""Batches of arrays, in a shuffled order that a checkpoint can resume."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from graphc.errors import ShapeError, UsageError
from graphc.ir.dtypes import Array, uint64
from graphc.nn.state import check_names
from graphc.symbolic import ceil_div
from graphc.tensors.data import read_array
from graphc.tensors.operands import as_int
from graphc.tensors.random import keys


def equally_long(arrays: Mapping[str, Any], caller: str) -> tuple[dict[str, Array], int]:
    """The values as arrays, without copies, and the number of rows that each has."""
    if not isinstance(arrays, Mapping) or not arrays:
        raise UsageError(
            f"{caller}: it takes a dict from input names to arrays, such as {{'x': x, 'labels': y}}"
        )
    found = {name: read_array(value, f"{caller}: '{name}'") for name, value in arrays.items()}
    lengths = {array.shape[:1] for array in found.values()}
    if len(lengths) > 1 or () in lengths:
        shapes = ", ".join(f"'{name}' is {array.shape}" for name, array in found.items())
        raise ShapeError(f"{caller}: every array needs one row for each example, but {shapes}")
    return found, lengths.pop()[0]


class Batches:
    """Dicts of `batch_size` rows from each of `arrays`, to pass to a program with a dynamic batch dim.

    A loop over it runs to the end of the current `epoch`, and each epoch has an order of its own. A loop that
    was left early, or a run that is resumed, goes on with the next batch. Without a `seed`, the order follows
    `gc.manual_seed`.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        self._arrays, self._examples = equally_long(arrays, "Batches")
        self._size = as_int(batch_size, "Batches", "batch_size")
        if self._size < 1:
            raise UsageError(f"Batches: batch_size must be at least 1, not {batch_size}")
        self._end = self._examples - (self._examples % self._size if drop_last else 0)
        if not self._end:
            raise ShapeError(f"Batches: {self._examples} examples make no batch of {batch_size}")
        self._shuffle, self._seed = shuffle, 0
        if shuffle:
            self._seed = keys.draw() if seed is None else as_int(seed, "Batches", "the seed") % 2**64
        self.epoch = self._position = 0
        self._shuffled: tuple[tuple[int, int], Array] | None = None

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return ceil_div(self._end, self._size)

    def _rows(self, start: int, stop: int) -> Array:
        if not self._shuffle:
            return np.arange(start, stop)
        key = self._seed, self.epoch
        if self._shuffled is None or self._shuffled[0] != key:
            # NumPy keeps a bit generator's raw output the same in every release, but not its permutations.
            self._shuffled = key, np.argsort(np.random.PCG64(key).random_raw(self._examples))
        return self._shuffled[1][start:stop]

    def __iter__(self) -> Iterator[dict[str, Array]]:
        epoch = self.epoch
        while self.epoch == epoch:
            stop = min(self._position + self._size, self._end)
            rows = self._rows(self._position, stop)
            # Moved first, so that a checkpoint written in the loop's body has this batch behind it.
            self.epoch, self._position = (epoch + 1, 0) if stop == self._end else (epoch, stop)
            yield {name: array[rows] for name, array in self._arrays.items()}

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self.epoch, "position": self._position}
        return {"seed": np.array(self._seed, uint64), "examples": self._examples, **place}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        check_names(self.state_dict(), state_dict, "Batches")
        state = {name: int(value) for name, value in state_dict.items()}
        if state["examples"] != self._examples:
            raise ShapeError(
                f"Batches: it has {self._examples} examples, but the state is for {state['examples']}"
            )
        self._seed, self.epoch, self._position = state["seed"], state["epoch"], state["position"]
        if self._position >= self._end:  # another batch size can drop more
            self.epoch, self._position = self.epoch + 1, 0
