"""Running a program's own kernels without changing any state, and judging what they give."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from graphc.backends.interface import Device
from graphc.errors import LimitError
from graphc.ir import dtypes
from graphc.ir.control import Control, deep_walk
from graphc.ir.dtypes import Array
from graphc.ir.graph import walk
from graphc.ir.node import Node
from graphc.ir.sources import LEAF
from graphc.passes.trace import Trace
from graphc.report.error import tolerance
from graphc.runtime.compilation import Switches
from graphc.runtime.runner import Runner
from graphc.runtime.stepping import ROUND_WATCHER
from graphc.tensors.storage import Contents, Storage

# An output's number, or the storage of a leaf that a run overwrites.
Result: TypeAlias = int | Storage


class Draws:
    """A key for each random stream, whatever graph it stands in. The process's sequence stays as it is."""

    def __init__(self, seed: Any) -> None:
        self._generator = np.random.default_rng(seed)
        self._keys: dict[Storage, Storage] = {}

    def key(self, stream: Storage) -> Storage:
        if stream not in self._keys:
            key = np.array(self._generator.integers(2**64, dtype=np.uint64))
            # With a name it is an input, which like a stream is never folded into the weights.
            self._keys[stream] = Storage(Contents(key), name=f"<random key {len(self._keys)}>")
        return self._keys[stream]


def results_of(trace: Trace) -> dict[Result, Node]:
    graph = trace.graph
    updated = (trace.leaves[number]["storage"] for number in graph.updated)
    return {**dict(enumerate(graph.outputs)), **dict(zip(updated, graph.updates))}


def tolerances(trace: Trace, *, whole_model: bool) -> dict[Result, float]:
    """A float result is as rough as the narrowest float that it is made from. Others are exact."""
    roughest: dict[Node, float] = {}
    for node in walk(trace.graph.roots):
        inside = deep_walk([node], stop=node.inputs) if isinstance(node.op, Control) else [node]
        own = (tolerance(dtype, whole_model=whole_model) for dtype in {x.dtype for x in inside})
        roughest[node] = max([*own, *map(roughest.__getitem__, node.inputs)])
    return {
        result: roughest[node] if dtypes.is_inexact(node.dtype) else 0.0
        for result, node in results_of(trace).items()
    }


class Rehearsal:
    """Each run starts from the same state and draws, and writes to stand-ins for the leaves it updates."""

    def __init__(
        self, trace: Trace, device: Device, switches: Switches, draws: Draws, threads: int | None = None
    ) -> None:
        self._stand_ins: dict[Storage, tuple[Storage, Array | None]] = {}
        leaves, updated = list(trace.leaves), set(trace.graph.updated)
        for number, leaf in enumerate(leaves):
            real: Storage = leaf["storage"]
            if number in updated:
                self._stand_ins[real] = Storage(name=real.name), real.snapshot()
            if number in updated or real.random:
                storage = draws.key(real) if real.random else self._stand_ins[real][0]
                leaves[number] = LEAF(storage=storage, shape=leaf.shape, dtype=leaf.dtype)
        self.runner = Runner(replace(trace, leaves=tuple(leaves)), device, switches, threads)
        self.seconds: list[float] = []
        self.rounds = 0  # of the longest while loop in `watched_results`
        self.failure: str | None = None  # why a run gave no results

    def own(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs and dims that this graph has."""
        runner = self.runner
        return {
            name: value
            for name, value in values.items()
            if name in runner.inputs or str(name) in runner.trace.dims
        }

    def run(self, values: Mapping[str, Any]) -> list[Array]:
        memory = self.runner.device.memory
        for stand_in, value in self._stand_ins.values():
            if value is not None:
                stand_in.write(Contents(memory.upload(value.copy()), memory))
        begin = time.perf_counter()
        try:
            return self.runner.run(values, fetch=True)
        finally:
            self.seconds.append(time.perf_counter() - begin)

    def results(self, values: Mapping[str, Any]) -> dict[Result, Array]:
        found: dict[Result, Array] = dict(enumerate(self.run(values)))
        for real, (stand_in, _) in self._stand_ins.items():
            if stand_in.contents:
                found[real] = stand_in.contents.to_numpy()
        return found

    def watched_results(
        self, values: Mapping[str, Any], most_rounds: float = math.inf
    ) -> dict[Result, Array]:
        """`results`, or a `LimitError` if a while loop goes on after so many rounds."""

        def watch(rounds: int) -> None:
            self.rounds = max(self.rounds, rounds + 1)
            if rounds >= most_rounds:
                raise LimitError(f"a while_loop had not ended after {rounds:,} rounds")

        context = copy_context()
        context.run(ROUND_WATCHER.set, watch)
        return context.run(self.results, values)
