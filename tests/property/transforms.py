"""A seeded random graph under `vmap` and under `jvp`."""

import math
import re

import numpy as np

import graphc as gc
from graphc.tensors.quantized import dequantize
from tests.property.bounded import is_float, mismatch
from tests.property.builder import DIMS
from tests.property.gradients import has_kink
from tests.property.graphs import RandomGraph


def function_of(graph, leaves):
    """From other tensors for these leaves to the graph's outputs."""

    def function(*tensors):
        names = {"gc": gc, "dequantize": dequantize, "inf": math.inf, **{x: gc.dim(x) for x in DIMS}}
        names |= {x.name: x.tensor for x in graph.values if x.source.startswith(("gc.input", "gc.tensor"))}
        names |= {x.name: tensor for x, tensor in zip(leaves, tensors)}
        for value in (x for x in graph.values if x.name not in names):
            names[value.name] = eval(value.source, names)
        return [names[x.name] for x in graph.outputs]

    return function


def inputs_of(graph):
    return [x for x in graph.values if x.source.startswith("gc.input")]


def run(graph, device, outputs, **changed):
    program = gc.compile(outputs, device)
    values = graph.sizes[0] | {x.name: x.runs[0].value for x in inputs_of(graph)} | changed
    return program({name: values[name] for name in (*program.inputs, *program.dims) if name in values})


def check_vmap(seed, device):
    """An example among others equals NumPy."""
    graph = RandomGraph(seed, device.startswith("opencl"))
    leaves = [x for x in inputs_of(graph) if graph.chance(0.7)]
    batches = [gc.input(x.name, ("examples", *x.tensor.shape), x.dtype) for x in leaves]
    try:
        outputs = gc.vmap(function_of(graph, leaves), axis_size=gc.dim("examples"))(*batches)
    except gc.ShapeError as error:  # only the graphs with loops and branches have sizes from data
        assert seed % 4 == 3 and "may differ between the examples" in str(error), graph.recipe()
        return
    data = {x.name: np.stack([np.flip(x.runs[0].value), x.runs[0].value]) for x in leaves}
    for value, found in zip(graph.outputs, run(graph, device, outputs, examples=2, **data)):
        assert mismatch(value.runs[0], np.asarray(found[1])) is None, f"{value} of\n{graph.recipe()}"


def check_jvp(seed, device):
    """Tangents equal finite differences."""
    graph, rng = RandomGraph(seed, device.startswith("opencl"), "float64"), np.random.default_rng(0)
    leaves = [x for x in inputs_of(graph) if x.dtype == np.float64]
    function, primals = function_of(graph, leaves), [x.tensor for x in leaves]
    seeds = [gc.input(f"d{x}", x.tensor.shape, x.dtype) for x in leaves]
    directions = {f"d{x}": rng.standard_normal(x.runs[0].value.shape) for x in leaves}
    values, tangents = run(graph, device, list(gc.jvp(function, primals, seeds)), **directions)
    for value, found in zip(graph.outputs, values):
        assert mismatch(value.runs[0], found) is None, f"{value} of\n{graph.recipe()}"
    is_smooth = all(x.dtype == np.float64 and x.is_moderate for x in graph.values if is_float(x.dtype))
    is_smooth &= not re.search(r"stop_gradient|'b?float(16|32)'", graph.recipe())  # in a loop's body too
    if not is_smooth or any(map(has_kink, graph.values)):
        return
    moved = [
        run(
            graph,
            "reference",
            function(*primals),
            **{x.name: x.runs[0].value + step * directions[f"d{x}"] for x in leaves},
        )
        for step in (-1e-6, 1e-6)
    ]
    for tangent, middle, before, after in zip(tangents, values, *moved):
        if is_float(middle.dtype) and before.shape == middle.shape == after.shape:
            left, right = (middle - before) * 1e6, (after - middle) * 1e6
            # Otherwise there is a jump, as of `floor`, on one side or on both.
            agree = np.isclose(left, right, 1e-3, 1e-4) & (abs(right) < 1e5)
            assert np.allclose(tangent[agree], right[agree], 1e-2, 1e-3), graph.recipe()
