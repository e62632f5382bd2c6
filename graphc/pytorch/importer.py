"""`from_torch`: capture a module, build its graph, and check that against the module."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

import sympy
import torch

from graphc.errors import ShapeError, UsageError
from graphc.importing.model import Model
from graphc.importing.refusals import UnsupportedError
from graphc.pytorch.agreement import Agreement, stirred
from graphc.pytorch.arrays import copied
from graphc.pytorch.capture import Flat, exported
from graphc.pytorch.examples import dtype_of, example_of, formula_of
from graphc.pytorch.exported_graph import ExportedGraph
from graphc.pytorch.guards import Guard, tested
from graphc.symbolic import dim
from graphc.tensors import Parameter, Tensor, creation
from graphc.tensors.operands import as_axis

Axes = dict[str, dict[int, str]]  # for each input, the names of its dynamic axes


def _is_within(name: str, argument: str) -> bool:
    return (
        name == argument or name.startswith(f"{argument}.") or name.removeprefix(f"{argument}_")[:1].isdigit()
    )


def _dynamic_axes(examples: Mapping[str, Any], dynamic: Mapping[str, Mapping[int, str]]) -> Axes:
    """The axes of a nested argument are those of each of its tensors."""
    if not isinstance(dynamic, Mapping) or not all(isinstance(axes, Mapping) for axes in dynamic.values()):
        raise UsageError('from_torch: dynamic names each axis, as in {"ids": {0: "batch", 1: "seq"}}')
    found: Axes = {name: {} for name in examples}
    for argument, axes in sorted(dynamic.items(), key=lambda pair: len(pair[0])):
        names = [argument] if argument in examples else [x for x in examples if _is_within(x, argument)]
        if not names:
            raise UsageError(f"from_torch: dynamic names {argument!r}, but the inputs are {list(examples)}")
        for name in names:
            found[name] |= {as_axis(at, examples[name].ndim, "from_torch"): str(x) for at, x in axes.items()}
    return found


def _of_program(program: Any, inputs: Mapping[str, Any] | None, dynamic: Any) -> tuple[Flat, Axes]:
    """An exported program is traced once more, as the module that checks its own guards."""
    module = program.module()
    if inputs is None:
        if program.example_inputs is None:
            raise UsageError("from_torch: this ExportedProgram holds no example, so give one in inputs")
        in_order, by_name = program.example_inputs
        inputs = dict(zip(inspect.signature(module.forward).parameters, in_order)) | by_name
    flat = Flat(module, inputs, in_order=program.call_spec.in_spec.child(0).num_children)
    declared = (
        x for x in program.graph.find_nodes(op="placeholder") if x.name in program.graph_signature.user_inputs
    )
    shapes = (example_of(x).shape for x in declared if isinstance(example_of(x), torch.Tensor))
    sizes = {name: list(map(formula_of, shape)) for name, shape in zip(flat.examples(), shapes)}
    given = _dynamic_axes(flat.examples(), dynamic)
    labels = {sizes[name][at]: label for name, own in given.items() for at, label in own.items()}
    return flat, {
        name: {at: labels.setdefault(x, f"{name}_{at}") for at, x in enumerate(own) if x.free_symbols}
        | given[name]
        for name, own in sizes.items()
    }


def _weights_of(module: Any) -> dict[str, Tensor]:
    """A tied weight is one leaf under all its names."""
    named = dict(module.named_parameters(remove_duplicate=False))
    named |= module.named_buffers(remove_duplicate=False)
    leaves: dict[int, Tensor] = {}
    for x in named.values():
        if id(x) not in leaves:
            with contextlib.suppress(UnsupportedError):  # the op that reads it is refused
                is_parameter = isinstance(x, torch.nn.Parameter)
                leaves[id(x)] = (
                    Parameter(copied(x), x.requires_grad) if is_parameter else creation.tensor(copied(x))
                )
    order = [*module.state_dict(), *named]
    return {name: leaves[id(named[name])] for name in order if name in named and id(named[name]) in leaves}


def _inputs_of(graph: ExportedGraph, examples: Mapping[str, Any], axes: Axes) -> dict[str, Tensor]:
    inputs = {}
    for name, x in examples.items():
        for at in axes[name]:
            if not formula_of(example_of(graph.inputs[name]).shape[at]).free_symbols:
                raise ShapeError(f"from_torch: the module takes only one size for axis {at} of {name!r}")
        shape = [dim(axes[name][at]) if at in axes[name] else size for at, size in enumerate(x.shape)]
        inputs[name] = creation.input(name, shape, dtype_of(example_of(graph.inputs[name])))
    return inputs


def _test_guards(graph: ExportedGraph, agreement: Agreement, examples: Mapping[str, Any], axes: Axes) -> None:
    formulas = {name: list(map(formula_of, example_of(node).shape)) for name, node in graph.inputs.items()}
    # Axes with one name have one size, whatever PyTorch calls them.
    first: dict[str, Any] = {}
    same = {
        formula: first.setdefault(label, formula)
        for name, own in axes.items()
        for at, label in own.items()
        if (formula := formulas[name][at]).is_Symbol
    }
    example = {
        same[x]: size
        for name, own in formulas.items()
        for x, size in zip(own, examples[name].shape)
        if x in same
    }

    @cache
    def agrees_at(*sizes: tuple[Any, int]) -> bool | None:
        resized = dict(examples)
        try:
            for name, at in ((name, at) for name, own in axes.items() for at in own):
                x, size = resized[name], int(formulas[name][at].xreplace(same).subs(sizes))
                resized[name] = x.index_select(at, torch.arange(size, device=x.device) % x.shape[at])
            return agreement.difference(stirred(resized), calls=1) is None
        except Exception:  # the module's own, of any type, or a requirement's
            return None

    guards = [guard._replace(fact=guard.fact.xreplace(same)) for guard in graph.guards]
    graph.guards = tested(guards, example, lambda sizes: agrees_at(*sizes.items()))
    # The model may be called on tensors whose dims have other names.
    graph.guards += [
        Guard(sympy.Eq(x, one), "from_torch", "a name in dynamic") for x, one in same.items() if x != one
    ]


def imported(
    source: Any, inputs: Mapping[str, Any] | None, dynamic: Mapping[str, Mapping[int, str]]
) -> Model:
    if isinstance(source, torch.export.ExportedProgram) and isinstance(inputs, Mapping | None):
        flat, axes = _of_program(source, inputs, dynamic)
    elif isinstance(source, torch.nn.Module) and isinstance(inputs, Mapping):
        flat = Flat(source, inputs)
        axes = _dynamic_axes(flat.examples(), dynamic)
    else:
        raise UsageError(
            "from_torch: it takes a torch.nn.Module and a dict from names to example inputs, "
            "or an ExportedProgram"
        )
    examples, name = flat.examples(), type(source).__name__
    graph = ExportedGraph(exported(flat, axes), name, list(examples))
    tensors, weights = _inputs_of(graph, examples, axes), _weights_of(flat.module)
    guards, graph.guards = graph.guards, []
    agreement = Agreement(flat, Model(tensors, graph.build(tensors, weights), weights=weights), graph.written)
    # Ties and constants in an example leave PyTorch's own result open to rounding.
    if (difference := agreement.difference(examples)) and agreement.difference(stirred(examples)):
        raise UnsupportedError(
            f"from_torch: the traced graph does not do what {name} does: {difference} on the example. "
            "Does it keep state outside its buffers, or act otherwise while it is exported?"
        )
    graph.guards = guards
    _test_guards(graph, agreement, examples, axes)
    transient = frozenset(weights.keys() - flat.module.state_dict().keys())
    outputs = graph.build(tensors, weights)
    return Model(tensors, outputs, weights=weights, _build=graph.build, _transient=transient)
