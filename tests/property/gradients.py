"""Gradients as a step. NumPy interprets the unoptimized gradient graph to give the expected value.

Its slack is measured: the graph is interpreted again with every rounding made many times worse. In float64
the gradient must also agree with a finite difference of the loss, which judges the gradient rules themselves.
"""

import functools
import itertools
import re

import ml_dtypes
import numpy as np

from graphc.ir import elementwise as ew
from graphc.ir import structured
from graphc.ir.control import BRANCH, LOOP, RESULT_OF, SIZE, loop_parts, walk_with_sizes
from graphc.ir.graph import postorder
from graphc.ir.sources import ARGUMENT
from graphc.passes.pipeline import to_primitives
from graphc.program.definition import define
from graphc.runtime.compilation import OPTIMIZATIONS
from graphc.symbolic import Evaluator
from tests.property import bounded
from tests.property.bounded import Bounded, is_float
from tests.property.builder import Value, need, sizes_from_data

SUMS = {structured.SUM, structured.MATMUL, structured.CUMSUM, structured.SCATTER}
EXTREMES = {structured.MAX, structured.MIN}
EXACT = {
    ew.NEGATIVE, ew.ABS, ew.FLOOR, ew.CEIL, ew.ROUND, ew.MAXIMUM, ew.MINIMUM, ew.WHERE, ew.BITCAST, ew.COPY,
    ew.STOP_GRADIENT,
}  # fmt: skip
# At a tie, a gradient need not be what a finite difference finds.
KINKS = re.compile(r"(?<!soft)max|min|sort|unique|abs|relu|clip|where")


def ancestors(value):
    return postorder([value], lambda value: [x for x in value.operands if isinstance(x, Value)])


def has_kink(value):
    """A small step can flip a test of floats for equality, but not one of integers."""
    compares_floats = re.search("[=!]=", value.source) and any(
        isinstance(x, Value) and is_float(x.dtype) for x in value.operands
    )
    return bool(compares_floats or KINKS.search(value.source))


def same(array):
    return array


def has_near_ties(node, terms, extremes):
    """Where a function saturates, its last bit decides which of very many terms share the gradient."""
    if not is_float(node.dtype) or node.dtype.itemsize == 2:
        return False
    gaps = np.abs(terms / np.expand_dims(extremes, node["axes"]) - 1)
    return ((gaps > 0) & (gaps < 8 * np.finfo(node.dtype).eps)).any()


@functools.lru_cache(maxsize=64)
def primitives(graph):
    """Its nodes in order, and its outputs."""
    graph = to_primitives(graph, OPTIMIZATIONS, lambda node: False, True, [])
    return walk_with_sizes(graph.outputs, {x["dim"]: x for x in graph.sizes}.get), graph.outputs


class Interpreter:
    def __init__(self, g, tensor):
        trace = define(tensor, None).traced()
        leaves = {value.tensor.node: value for value in g.values if not value.operands}
        self.g, self.graph, self.leaves = g, trace.graph, [leaves[node] for node in trace.leaves]
        # Tensor cores take the weights of a 16-bit attention in 16 bits, which can move it across a kink.
        attentions = [x for x in g.values if x.source.startswith("gc.attention") and x.dtype.itemsize == 2]
        self.weights_dtype = attentions[0].dtype if attentions and g.has_tensor_cores else None

    def __call__(self, run, disturb=same, moved=None):
        arguments = [(moved or {}).get(leaf, leaf.runs[run].value) for leaf in self.leaves]
        return np.array(self._outputs(self.graph, arguments, Evaluator(self.g.sizes[run]), disturb)[0])

    def _outputs(self, graph, arguments, sizes, disturb):
        (order, outputs), values = primitives(graph), {}
        for node in order:
            inputs = [values[source] for source in node.inputs]
            if node.op is ARGUMENT:
                values[node] = arguments[node["number"]]
            elif node.op is SIZE:
                sizes = Evaluator({**sizes.values, str(node["dim"]): int(inputs[0])})
            elif node.op is BRANCH:
                taken = node["regions"][0 if inputs[0] else 1]
                values[node] = {"final": self._outputs(taken.graph, inputs[1:], sizes, disturb)}
            elif node.op is LOOP:
                values[node] = self._loop(node, inputs, sizes, disturb)
            elif node.op is RESULT_OF:
                values[node] = inputs[0][node["kind"]][node["number"]]
            else:
                values[node] = self._primitive(node, inputs, sizes, disturb)
        return [values[node] for node in outputs]

    def _primitive(self, node, inputs, sizes, disturb):
        need(sizes(node.size) <= 10 * self.g.most_elements)
        weighs = node.op is structured.MATMUL and node.inputs[0].op is ew.DIVIDE
        if weighs and self.weights_dtype is not None and disturb is not same and node.dtype == "float32":
            inputs = [disturb(inputs[0].astype(self.weights_dtype)).astype(node.dtype), inputs[1]]
        result = node.op.evaluate(node, list(map(disturb, inputs)) if node.op in SUMS else inputs, sizes)
        need(node.op not in EXTREMES or disturb is not same or not has_near_ties(node, inputs[0], result))
        rounds = isinstance(node.op, ew.Elementwise) and node.op not in EXACT
        return disturb(result) if rounds or node.op in (*SUMS, structured.PROD) else result

    def _loop(self, node, inputs, sizes, disturb):
        (constants, carries, sequences), body = loop_parts(node, inputs), node["regions"][0].graph
        count, length = len(carries), None if node["length"] is None else sizes(node["length"])
        stacks = [np.zeros((length, *sizes.shape(x.shape)), x.dtype) for x in body.outputs[count:]]
        for row in itertools.count() if length is None else range(length)[:: -1 if node["reverse"] else 1]:
            if length is None and not carries[0]:
                break
            rows = [np.asarray(x[row]) for x in sequences]
            results = self._outputs(body, [*constants, *carries, *rows], sizes, disturb)
            carries = results[:count]
            for stack, value in zip(stacks, results[count:]):
                stack[row] = value
        return {"final": carries, "stack": stacks}


def noise(seed, sign):
    """Opposite signs with one seed push every near tie both ways."""
    rng = np.random.default_rng(seed)

    def disturb(array):
        if not is_float(array.dtype):
            return array
        info = ml_dtypes.finfo(array.dtype)
        size = (2 if array.dtype.itemsize == 2 else 32) * float(info.eps)
        # Devices may flush subnormal numbers, and 16-bit ones are coarse.
        floor = max(float(info.smallest_subnormal), float(np.finfo(bounded.working(array.dtype)).tiny))
        wide, draw = array.astype(np.float64), rng.uniform(-1, 1, array.shape)
        change = sign * (np.sign(draw) / 2 + draw) * (np.abs(wide) * size + floor * (wide != 0))
        return np.asarray(np.where(np.isfinite(wide), wide + change, wide)).astype(array.dtype)

    return disturb


def expected(interpret, run):
    value = interpret(run)
    wide = value.astype(np.float64)
    samples = [interpret(run, noise(seed, sign)).astype(np.float64) for seed in range(3) for sign in (1, -1)]
    spread = np.max([bounded.distance(sample, wide) for sample in samples], 0)
    finite = spread[np.isfinite(spread)]
    slack = 3 * spread + (np.quantile(finite, 0.75) if finite.size else 0) + 5e-324
    # Which products meet 0 and infinity depends on how a composite is worked out.
    return bounded.rounded(wide, np.where(np.isfinite(wide), slack, np.inf), value.dtype)


def check_slope(g, loss, leaf, found: Bounded):
    """Along one random direction, unless the loss has a kink or a pole there."""
    at, direction = leaf.runs[0].value, g.data.normal(size=leaf.runs[0].value.shape)
    losses = [loss(0, moved={leaf: np.asarray(at + step * direction)}) for step in (-1e-6, 0, 1e-6, 2e-6)]
    left, right, further = np.diff(losses) * 1e6
    terms = np.abs(found.value * direction).sum() + (found.slack * np.abs(direction)).sum() * 1e4
    tolerance = 1e-4 * terms + 1e-7 * abs(losses[1]) + 1e-6
    # A chaotic loss has a huge tolerance, so the differences must agree by their own measure too.
    if max(abs(left - right), abs(right - further)) < min(tolerance, 0.01 * abs(right) + 1e-3):
        slope = (found.value * direction).sum()
        assert abs(slope - right) <= 4 * tolerance, f"the slope is {right}, not {slope}:\n{g.recipe()}"
        g.slopes_checked += abs(slope) > 100 * tolerance


def descend(weight, slope):
    return bounded.pointwise(lambda weight, slope: weight - slope / 8, weight, slope, ulps=2)


def gradient(g, x):
    need(is_float(x.dtype))
    under = ancestors(x)
    need(len(under) > 1 and all(value.is_moderate for value in under))
    need(all(value.source.count("while_loop") == value.source.count("max_steps") for value in under))
    floats = [value for value in under[:-1] if is_float(value.dtype)]
    leaves = [value for value in floats if not value.operands]
    need(leaves)
    weights = g.leaf([] if sizes_from_data([x]) else x.shape, x.dtype, finite=True)
    loss = f"({x} * {weights}).sum()"
    is_smooth = not any(map(has_kink, under)) and all(value.dtype == np.float64 for value in [*floats, x])
    for leaf in g.sample(leaves, min(len(leaves), g.randint(1, 3))):
        source = f"gc.grad({loss}, {leaf})"
        interpret = Interpreter(g, g.in_graphc(source))
        result = g.add(source, [expected(interpret, run) for run in range(len(g.sizes))], [x, weights, leaf])
        if is_smooth:
            check_slope(g, Interpreter(g, g.in_graphc(loss)), leaf, result.runs[0])
        if g.chance(0.4):
            result = g.updates[leaf] = g.step(f"{leaf} - {result} / 8", descend, leaf, result)
    return result
