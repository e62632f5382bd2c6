"""The back end. AOTAutograd writes Dynamo's graph in ATen, forward and backward; each becomes programs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

from graphc.backends import devices, open_device
from graphc.errors import UsageError
from graphc.importing.refusals import UnsupportedError
from graphc.ir.node import Origin
from graphc.pytorch.arrays import shares_memory
from graphc.pytorch.decompositions import decompositions
from graphc.pytorch.examples import example_of
from graphc.pytorch.interpreter import origin_of, report, shown
from graphc.pytorch.partition import Partition
from graphc.pytorch.segments import Surroundings

_warned: set[tuple[str, Origin]] = set()  # so that a compile for new sizes does not warn again


class FallbackWarning(UserWarning):
    """An op runs in PyTorch."""


@dataclass(frozen=True)
class Options:
    strict: bool = False
    device: str | None = None
    pack_weights: bool = True
    math: str = "default"

    @staticmethod
    def of(given: Mapping[str, Any] | None) -> Options:
        names = [field.name for field in fields(Options)]
        if unknown := [name for name in given or () if name not in names]:
            raise UsageError(f"graphc's back end has no option {unknown[0]!r}; its options are {names}")
        return Options(**given or {})


def _device_of(graph: torch.fx.Graph) -> str:
    """OpenCL and CUDA may number a machine's GPUs differently."""
    examples = tree_leaves([example_of(node) for node in graph.nodes])
    gpu = next((x.device for x in examples if isinstance(x, torch.Tensor) and x.is_cuda), None)
    if gpu is None:
        return "cpu"
    sharing = (name for name in devices() if ":" in name and shares_memory(open_device(name).memory, gpu))
    return next(sharing, "opencl")


def _warn(refusals: Sequence[tuple[torch.fx.Node, UnsupportedError]]) -> None:
    first = {shown(node): (origin_of(node), error) for node, error in reversed(refusals)}
    for op, (origin, error) in reversed(first.items()):
        if (op, origin) not in _warned:
            _warned.add((op, origin))
            warnings.warn(f"{op} runs in PyTorch: {error} ({origin[0]}:{origin[1]})", FallbackWarning, 2)


def _compiled_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Options,
    matrices: Mapping[Any, bool],
    kind: str,
) -> Callable[..., Any]:
    """`matrices` has the parameters with several axes, each with whether it requires a gradient."""
    placeholders = module.graph.find_nodes(op="placeholder")
    weights: set[torch.fx.Node] = set()
    changing: set[torch.fx.Node] = set()  # these would be packed for one use
    if kind != "backward":
        traced = torch._guards.TracingContext.get().fw_metadata
        weights = {
            placeholders[at] for at in traced.static_input_indices if isinstance(examples[at], torch.Tensor)
        }
        changing = {node for node, use in zip(placeholders, traced.input_info) if use.mutates_data}
        changing |= {node for node in weights if kind == "forward" and matrices.get(node.meta["desc"])}
    # A buffer may be a cache.
    packed = {node for node in weights - changing if options.pack_weights and node.meta["desc"] in matrices}
    around = Surroundings(
        module, {}, weights, packed, options.device or _device_of(module.graph), options.math
    )
    partition = Partition(around, is_training=kind != "inference")
    if options.strict and partition.refusals:
        raise report("graphc cannot run all of this graph, and strict is set", partition.refusals)
    _warn(partition.refusals)
    return make_boxed_func(partition.module().forward)  # type: ignore[no-any-return]


def compiled(module: torch.fx.GraphModule, examples: Sequence[Any], options: Options) -> Any:
    parameters = ((at, x) for at, x in enumerate(examples) if isinstance(x, torch.nn.Parameter))
    matrices = {PlainAOTInput(at): x.requires_grad for at, x in parameters if x.ndim > 1}
    compiler = partial(_compiled_graph, options=options, matrices=matrices)
    return aot_autograd(
        inference_compiler=partial(compiler, kind="inference"),
        fw_compiler=partial(compiler, kind="forward"),
        bw_compiler=partial(compiler, kind="backward"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
    )(module, examples)
