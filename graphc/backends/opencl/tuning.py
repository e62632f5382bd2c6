"""What `graphc tune` found to be fastest on one kind of GPU, kept in the disk cache."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from graphc.backends import disk_cache
from graphc.backends.opencl.template import Tuning
from graphc.schedule.kernels import Kernel


@lru_cache(maxsize=512)
def _digest(kernel: Kernel) -> str:
    numbers = {node: at for at, node in enumerate(kernel.nodes)}
    nodes = [(x.op.name, x.dtype.name, x.attributes, [numbers[y] for y in x.inputs]) for x in kernel.nodes]
    extents = [[axis.extent for axis in axes] for axes in kernel.axis_groups.values()]
    return hashlib.sha256(repr((nodes, extents)).encode()).hexdigest()


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


class Tunings:
    """A process reads them once, so its results do not change while another one tunes."""

    def __init__(self, *identity: str) -> None:
        self._key = disk_cache.key_for("tunings", *identity)
        self.table = self._read()

    def _read(self) -> dict[str, tuple[Tuning, ...]]:
        return {name: _frozen(own) for name, own in json.loads(disk_cache.read(self._key) or "{}").items()}

    def of(self, kernel: Kernel) -> tuple[Tuning, ...]:
        return self.table.get(_digest(kernel), ()) if self.table else ()

    def keep(self, winners: Mapping[Kernel, Tuning]) -> None:
        table = self._read()
        for kernel, winner in winners.items():
            name = _digest(kernel)
            table[name] = tuple((dict(table.get(name, ())) | dict([_frozen(winner)])).items())
        disk_cache.write(self._key, json.dumps(table).encode())
        self.table = table
