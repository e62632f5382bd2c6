"""A graph as an ONNX file. See docs/export.md."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx
from onnx import helper

from graphc.errors import UsageError
from graphc.importing.refusals import UnsupportedError
from graphc.ir.control import HOST_CALL, RESULT_OF, Control, deep_walk
from graphc.ir.dtypes import int64, is_complex
from graphc.ir.graph import NO_FAULT, Graph, collector_paused
from graphc.ir.node import Node, place_of
from graphc.ir.origins import Origins
from graphc.ir.sources import ARGUMENT
from graphc.onnx.exporting import inputs, names
from graphc.onnx.exporting.builder import Builder, Value, described
from graphc.onnx.exporting.lowering import lowered
from graphc.onnx.exporting.sizes import Sizes
from graphc.onnx.exporting.translation import Compact, Job, Translation
from graphc.onnx.exporting.writing import write
from graphc.passes.trace import Trace
from graphc.program.definition import define
from graphc.symbolic import dim, variables
from graphc.tensors.storage import HOST, Storage, between_updates

OPSET, _FORMAT_VERSION = 21, 10


class _Export:
    def __init__(
        self, trace: Trace, outputs: Sequence[str], state: Mapping[Node, str], standard: bool
    ) -> None:
        self._trace, self._refusals = trace, list[str]()
        leaves = sorted(trace.leaves, key=lambda leaf: leaf["storage"].serial)
        self._inputs = [leaf for leaf in leaves if leaf["storage"].name]
        dims = {*map(dim, trace.dims), *variables(*(size for leaf in self._inputs for size in leaf.shape))}
        self._dims = inputs.solving_order([leaf.shape for leaf in self._inputs], dims)

        # Inputs have the first claim to a name, and then outputs.
        taken: set[str] = set()
        self._names = {leaf: self._input_name(leaf, taken) for leaf in self._inputs}
        self._given = {x: names.claimed(str(x), taken) for x, place in self._dims if place is None}
        self._outputs = [names.claimed(name, taken) for name in outputs]
        self._weights = [x for x in leaves if x not in self._names and not x["storage"].random]
        for at, leaf in enumerate(self._weights):
            name = leaf["storage"].default_for or state.get(leaf) or f"weight_{at}"
            self._names[leaf] = names.claimed(name, taken)
        self._builder = Builder(taken)
        self._job = Job(self._builder, partial(lowered, standard=standard), self._refusals)

    def _input_name(self, leaf: Node, taken: set[str]) -> str:
        name = leaf["storage"].name
        if name in taken:
            place = place_of(self._trace.leaf_origins[self._trace.leaves.index(leaf)])
            self._refusals.append(f"two different inputs are called '{name}'{place}")
        return names.claimed(name, taken)

    def _leaf(self, leaf: Node) -> Compact:
        if leaf["storage"].random:
            return Compact(inputs.random_key(self._builder), ())
        return Compact(Value(self._builder, self._names[leaf], leaf.dtype), leaf.shape)

    def _sizes(self) -> Sizes:
        sizes, fed = Sizes(self._builder), [self._leaf(leaf) for leaf in self._inputs]
        for variable, place in self._dims:
            if place is None:
                given = Value(self._builder, self._given[variable], int64)
                self._builder.forbid(given < 0, f"dim '{variable}' cannot be negative")
                sizes.define(variable, given.op("Unsqueeze", [0]))
            else:
                inputs.read_dim(sizes, variable, fed[place[0]], place[1])
        sources = {place: variable for variable, place in self._dims}
        for at, x in enumerate(fed):
            if any(variables(size) and sources.get((at, axis)) != size for axis, size in enumerate(x.shape)):
                inputs.check_shape(sizes, x)
        return sizes

    def _refuse_updates(self, graph: Graph) -> None:
        for number, new in zip(graph.updated, graph.updates):
            self._refusals.append(
                f"each run would write to '{self._names[self._trace.leaves[number]]}', but a file holds no "
                f"state; call eval() on a module before it builds the outputs{new.place}"
            )

    def _refuse_complex_edges(self, path: Path) -> None:
        """Between them, complex values are split into their parts."""
        nodes = deep_walk(self._trace.graph.roots)
        edges = [*self._trace.graph.outputs, *(x for x in nodes if x.op in (ARGUMENT, RESULT_OF))]
        edges += (source for x in nodes if isinstance(x.op, Control) for source in x.inputs)
        if found := [x for x in edges if is_complex(x.dtype)]:
            complaint = (
                "a leaf, an output or a value that enters or leaves a body is {}; pass its real and imag{}"
            )
            self._refusals.extend(complaint.format(x.dtype, x.place) for x in found)
            self._raise_refusals(path)

    def _raise_refusals(self, path: Path) -> None:
        if self._refusals:
            causes = "".join(f"\n  {cause}" for cause in dict.fromkeys(self._refusals))
            raise UnsupportedError(f"{path.name} cannot be exported:{causes}")

    def model(self, path: Path) -> tuple[onnx.ModelProto, dict[str, Storage]]:
        """Without its weights, and where to find those that it reads."""
        trace, builder = self._trace, self._builder
        self._refuse_updates(trace.graph)
        self._refusals.extend(
            f"{node['function']}: it runs on the host, and ONNX has no such op{node.place}"
            for node in deep_walk(trace.graph.roots)
            if node.op is HOST_CALL
        )
        self._refuse_complex_edges(path)
        t = Translation(self._job, self._sizes(), trace.graph, [self._leaf(x).value for x in trace.leaves])
        self._raise_refusals(path)
        for requirement in trace.requirements:
            t.require(requirement)
        for check, fault in zip(trace.checks, t.graph.checks, strict=True):
            builder.forbid(
                t.full(fault) > NO_FAULT, f"{check.caller}: an index is outside a size of {check.size}"
            )

        replaceable = [leaf for leaf in self._weights if leaf["storage"].default_for]
        declared = [
            *(described(*self._leaf(leaf)) for leaf in self._inputs),
            *(described(Value(builder, name, int64), ()) for name in self._given.values()),
            *(described(*self._leaf(leaf)) for leaf in replaceable),
        ]
        results = [
            builder.result(t.full(x), x.shape, name) for x, name in zip(t.graph.outputs, self._outputs)
        ]
        graph, read = builder.graph("graphc", declared, results)
        opsets = [
            helper.make_opsetid("", OPSET),
            *(helper.make_opsetid(x, 1) for x in sorted(builder.domains)),
        ]
        model = helper.make_model(
            graph,
            opset_imports=opsets,
            ir_version=_FORMAT_VERSION,
            producer_name="graphc",
        )
        kept = (x for x in self._weights if self._names[x] in read or x["storage"].default_for)
        return model, {self._names[leaf]: leaf["storage"] for leaf in kept}


@collector_paused()
def export(outputs: object, target: object, state_dict: object, standard: bool, external_data: bool) -> None:
    if not isinstance(target, str | os.PathLike):
        raise UsageError(f"export: the second argument is the file's path, not a {type(target).__name__}")
    path = Path(target)
    definition, state = define(outputs, None), names.weight_names({} if state_dict is None else state_dict)
    if not definition.outputs:
        raise UsageError("export: there are no outputs")
    trace = definition.traced()
    job = _Export(trace, list(names.output_names(outputs)), state, standard)
    model, storages = Origins(trace.origins).following(job.model, path)
    with between_updates(storages.values()):
        weights = {name: x.contents.on(HOST) for name, x in storages.items() if x.contents}
        write(model, weights, path, external_data)
