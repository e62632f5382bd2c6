"""Running tensors without an explicit `compile`: `numpy`, `realize` and `retrieve`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

from graphc.backends import open_device
from graphc.backends.interface import Device
from graphc.backends.syncs import SYNCS
from graphc.errors import UsageError
from graphc.ir.dtypes import Array
from graphc.ir.node import Node
from graphc.ir.origins import serial_of
from graphc.ir.sources import LEAF
from graphc.passes.trace import trace
from graphc.program.changing import lift_changing_numbers
from graphc.program.codecs import decoded
from graphc.program.shortcuts import Outline
from graphc.program.structure import flatten
from graphc.runtime.compilation import UNOPTIMIZED, Switches
from graphc.runtime.runner import Runner
from graphc.tensors.core import Tensor, TensorRunner, run_tensors_with
from graphc.tensors.operands import leaf_of, origins_of
from graphc.tensors.storage import Contents
from graphc.weak import WeakKeys


class _Compiled(NamedTuple):
    key: tuple[object, ...]
    runner: Runner
    starts: dict[str, int]  # the dims that stand for changing indices


# Each lasts as long as its first output, so that running one tensor again skips the walk over its graph.
# A `Program` would hold that output, and so last for ever.
_kept: WeakKeys[Node, _Compiled] = WeakKeys()


def _compiled(tensors: Sequence[Tensor], device: Device, optimize: bool) -> _Compiled:
    roots = [tensor.node for tensor in tensors]
    # Equal tensors from other lines share the compilation, but not the trace, which has the lines.
    key = (
        device,
        optimize,
        *map(ref, roots),
        *[serial_of(tensor.history) for tensor in tensors],
    )
    found = _kept.get(roots[0])
    if found is None or found.key != key:
        origins = origins_of(tensors)
        lifted, starts = origins.following(lift_changing_numbers, roots, optimize)
        switches = Switches() if optimize else UNOPTIMIZED
        found = _Compiled(key, Runner(trace(lifted, {}, origins), device, switches, None), starts)
        found.runner.compilation.claim()  # so that no later program counts this compile as its own
        if roots[0].op is not LEAF:  # a runner holds its leaves, so that entry would never go
            _kept[roots[0]] = found
    return found


def _dims_of(runner: Runner, dims: Mapping[str, int] | None) -> dict[str, int]:
    """One dict of dims may serve several tensors, not all of which use every dim."""
    if not isinstance(dims, Mapping | None):
        raise UsageError(f"dims is a dict from names to sizes, not {dims!r}")
    return {str(name): size for name, size in (dims or {}).items() if str(name) in runner.trace.dims}


def _run(
    tensors: Sequence[Tensor], device: Device, optimize: bool, dims: Mapping[str, int] | None, fetch: bool
) -> list[Any]:
    outline = Outline([tensor.node for tensor in tensors], device, optimize)
    if dims is None and (results := outline.run()) is not None:
        SYNCS.count += 1
        return results
    _, runner, starts = _compiled(tensors, device, optimize)
    results = runner.run(_dims_of(runner, dims) | starts, fetch)
    outline.remember(runner)
    return results


def _has_value(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.storage.contents is not None


def retrieve(
    *outputs: Any, device: str | None = None, optimize: bool = True, dims: Mapping[str, int] | None = None
) -> tuple[Array, ...]:
    """The values of several tensors, from one run and one sync."""
    named, assemble = flatten(outputs)
    if all(_has_value(tensor) for _, tensor in named) and not (device and named):
        results = [tensor.storage.snapshot() for _, tensor in named]
    else:
        results = _run([tensor for _, tensor in named], open_device(device), optimize, dims, fetch=True)
        results = list(decoded((tensor.node for _, tensor in named), results, {}))
    return assemble(iter(results))  # type: ignore[no-any-return]


def realize(tensor: Tensor, device: str | None, optimize: bool, dims: Mapping[str, int] | None) -> Tensor:
    if tensor.is_leaf and not device and (value := tensor.storage.snapshot()) is not None:
        return leaf_of(Contents(value))
    (buffer,) = _run([tensor], opened := open_device(device), optimize, dims, fetch=False)
    return leaf_of(Contents(buffer, opened.memory))


run_tensors_with(TensorRunner(retrieve, realize))
