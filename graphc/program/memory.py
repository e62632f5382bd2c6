"""All the memory that a program holds on its device during a run, by kind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from graphc.errors import UsageError
from graphc.runtime.binding import Binder
from graphc.runtime.runner import Runner
from graphc.symbolic import dim, variables


@dataclass(frozen=True, repr=False)
class MemoryUse:
    """Bytes on the program's device."""

    weights: int  # parameters and other leaves that are only read, and their packed copies
    state: int  # the other leaves that a run updates: an optimizer's moments, a cache
    inputs: int
    outputs: int  # and the new values of leaves that cannot be updated in place
    arena: int  # intermediates
    workspaces: int  # the kernels' scratch

    @property
    def total(self) -> int:
        return sum(asdict(self).values())

    def __repr__(self) -> str:
        parts = {**asdict(self), "total": self.total}
        return f"MemoryUse({', '.join(f'{kind}={nbytes:_}' for kind, nbytes in parts.items())})"


def memory_use(runner: Runner, dims: Mapping[str, int], threads: int | None) -> MemoryUse:
    trace, compilation = runner.trace, runner.compilation
    sizes, updated = Binder(trace).bind([], [], dims), set(trace.graph.updated)
    weights, state, inputs = compilation.prepared_bytes, 0, 0
    for number, leaf in enumerate(trace.leaves):
        storage, nbytes = leaf["storage"], sizes(leaf.nbytes)
        if storage.random or (number in updated and not storage.trainable):
            state += nbytes
        elif storage.name:
            inputs += nbytes
        elif number in compilation.arguments_read or not (storage.contents and storage.contents.is_deferred):
            weights += nbytes
    table = compilation.plan.table
    if unbounded := sorted(map(str, variables(compilation.plan.peak_memory) - set(map(dim, dims)))):
        raise UsageError(f"memory: the size {unbounded[0]} comes from data, and has no bound")
    return MemoryUse(
        weights,
        state,
        inputs,
        outputs=sum(sizes(result.nbytes) for result in table.results),
        arena=sum(map(sizes, table.slots)),
        workspaces=compilation.executable.at(sizes, threads).workspace_bytes,
    )
