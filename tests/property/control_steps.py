"""Loops, branches and sizes from data, with random steps as their bodies.

NumPy runs a loop by drawing the same body again for each round, on that round's values.
"""

from typing import NamedTuple

import numpy as np

import graphc as gc
from tests.property import bounded
from tests.property.bounded import Bounded, exact, is_float
from tests.property.builder import BOOL, DIMS, INT64, Value, need, sizes_from_data, written
from tests.property.moving_steps import any_axis
from tests.property.pointwise_steps import compare, continuous, converted, floating

MOST_ROUNDS, DEEPEST = 8, 2


class Body(NamedTuple):
    arguments: list[Value]
    inner: list[Value]
    leaves: list[Value]  # that its steps asked for; they stand outside it
    results: list[Value]

    def source(self, parameters, result):
        lines = [f"{value} := {value.source}" for value in self.inner]
        return f"lambda {parameters}: {written([*lines, result])}[-1]"

    @property
    def operands(self):
        read = [x for value in self.inner for x in value.operands if isinstance(x, Value)]
        return [*self.arguments, *self.inner, *read, *self.results]


def argument(g, like, shape, runs):
    """A float counts as inexact from the first round on, so that every round takes the same steps."""
    runs = [Bounded(x.value, np.asarray(x.slack + 5e-324 * is_float(x.dtype))) for x in runs]
    tensor = gc.input(name := g.next_name(), shape, like.dtype)
    g.values.append(Value(name, "", tensor, runs, (like,)))
    g.named += 1
    return g.values[-1]


def drawn_body(g, arguments, finish):
    """`finish` gives the results, from the last step's value."""
    need(g.depth < DEEPEST)
    first, updates = len(g.values), dict(g.updates)
    g.depth += 1
    try:
        own, x = arguments()
        for _ in range(g.randint(0, 3)):
            x = g.take_step(x if g.chance(0.7) else g.choice(own or g.values)) or x
        results = finish(own, x)
    finally:
        g.depth -= 1
    made = g.values[first + len(own) :]
    g.values[first:], g.updates = [], updates
    need(sizes_from_data(results) <= sizes_from_data(g.values))
    return Body(own, [x for x in made if x.operands], [x for x in made if not x.operands], results)


def keep_leaves(g, body):
    for leaf in body.leaves:  # whose shapes may be written in terms of the body's values
        if leaf.source.startswith("gc.input"):
            leaf.source = f"gc.input('{leaf}', {leaf.tensor.shape}, '{leaf.dtype}')"
    g.values += body.leaves


def summed(g, x):
    x = converted(g, floating(g, x), bounded.working(x.dtype) if is_float(x.dtype) else np.dtype("float32"))
    return g.step(f"{x}.sum()", lambda x: bounded.total(x, tuple(range(x.value.ndim)), False), x)


def like(g, wanted, last):
    """A value of `wanted`'s type: any that there is, or one that `last` goes into."""
    found = [x for x in g.values if (x.tensor.shape, x.dtype) == (wanted.tensor.shape, wanted.dtype)]
    if not is_float(wanted.dtype) or g.chance(0.9 if last in found else 0.3):
        return found[-1] if g.chance(0.7) else g.choice(found)
    total, sign = converted(g, summed(g, last), wanted.dtype), g.choice("+*")
    total = g.step(f"gc.sin({total})", lambda x: bounded.pointwise(np.sin, x, ulps=8, slope=1), total)
    function = np.add if sign == "+" else np.multiply
    return g.step(f"{wanted} {sign} {total}", continuous(function, wanted.dtype), wanted, total)


def row_of(sequence, row):
    """Zeros for a run whose rounds are over."""
    return sequence.moved(lambda x: x[row] if 0 <= row < len(x) else np.zeros(x.shape[1:], x.dtype))


def looped(g, starts, sequences, lengths, reverse=False, stacks=0):
    """The body, and at each size the last carries and the stacked results."""
    need(max(lengths) <= MOST_ROUNDS and not sizes_from_data(starts))
    need(not any("@" in str(x.tensor.shape[1:]) for x in sequences))
    carries, bodies = [x.runs for x in starts], []
    state = g.getstate(), g.data.bit_generator.state, g.named

    def arguments():
        rows = [length - 1 - len(bodies) if reverse else len(bodies) for length in lengths]
        own = [argument(g, x, x.tensor.shape, runs) for x, runs in zip(starts, carries)]
        own += [argument(g, x, x.tensor.shape[1:], list(map(row_of, x.runs, rows))) for x in sequences]
        return own, g.choice(own)

    def finish(own, last):
        stacked = [last if g.chance(0.6) else g.choice(g.values) for _ in range(stacks)]
        return [*(like(g, carry, last) for carry in own[: len(starts)]), *stacked]

    for done in range(max(*lengths, 1)):
        random_state, g.data.bit_generator.state, g.named = state
        g.setstate(random_state)
        bodies.append(body := drawn_body(g, arguments, finish))
        need(body.source("", written(body.results)) == bodies[0].source("", written(bodies[0].results)))
        for leaf, first in zip(body.leaves, bodies[0].leaves, strict=True):
            need(leaf.source == first.source)
            need(all(x.value.tobytes() == y.value.tobytes() for x, y in zip(leaf.runs, first.runs)))
        carries = [
            [new if done < length else old for old, new, length in zip(runs, result.runs, lengths)]
            for runs, result in zip(carries, body.results)
        ]

    def stack(at, run):
        rows, length = [body.results[at].runs[run] for body in bodies], lengths[run]
        whole = Bounded(*map(np.stack, zip(*rows)))
        return whole.moved(lambda x: x[:length][:: -1 if reverse else 1])

    keep_leaves(g, bodies[0])
    stacked = [[stack(len(starts) + at, run) for run in range(len(lengths))] for at in range(stacks)]
    return bodies[0], carries, stacked


def some_results(g, found, operands):
    """Those that are left out must be dropped from the loop."""
    return [g.add(source, runs, operands) for source, runs in g.sample(found, g.randint(1, len(found)))][-1]


def any_length(g):
    dim = g.choice(DIMS)
    return g.choice([0, 1, 2, 3, 5, f"{dim} % 4", f"{dim} % 5", f"{dim} % 3 + 1", dim])


def scan(g, x):
    if x.ndim and g.chance(0.5):
        x = x if x.longest(0) <= MOST_ROUNDS else g.move(f"{x}[:{g.randint(2, 5)}]", x)
        length, sequences, starts = x.shape[0], [x], [g.operand(x.shape[1:], x.dtype)]
    else:
        length, sequences, starts = any_length(g), [], [x]
    if g.chance(0.4):
        sequences.append(g.operand([length, *g.broadcasting_to(starts[0].shape)], x.dtype))
    if g.chance(0.4):
        starts.append(g.choice([*g.values, starts[0]]))
    reverse, count = g.chance(0.3), len(starts)
    body, finals, stacks = looped(g, starts, sequences, g.at_each_size(length), reverse, g.randint(0, 2))
    results = f"({written(body.results[:count])}, {written(body.results[count:])})"
    step = f"lambda carry, x: ({body.source(', '.join(map(str, body.arguments)), results)})(*carry, *x)"
    source = f"gc.scan({step}, {written(starts)}, {written(sequences)}, {length}, {reverse})"
    found = [
        (f"{source}[{side}][{at}]", runs)
        for side, part in enumerate([finals, stacks])
        for at, runs in enumerate(part)
    ]
    return some_results(g, found, body.operands)


def while_loop(g, x):
    starts, most = [x, *g.choices(g.values, k=g.chance(0.4))], g.choice([None, 2, 4, 6, f"{DIMS[0]} % 4"])
    limit = g.leaf([], INT64, draw=lambda run, shape: np.array(g.randint(-1, 4)))
    bounds = g.at_each_size(most or MOST_ROUNDS)
    lengths = [min(max(int(run.value), 0), bound) for run, bound in zip(limit.runs, bounds)]
    body, finals, _ = looped(g, starts, [], lengths)
    step = body.source(", ".join(["i", *map(str, body.arguments)]), written(["i + 1", *body.results]))
    source = f"gc.while_loop(lambda s: s[0] < {limit}, lambda s: ({step})(*s), {written([0, *starts])}"
    source += f", max_steps={most})" if most else ")"
    found = [(f"{source}[{at}]", runs) for at, runs in enumerate(finals, 1)]
    return some_results(g, found, [limit, *body.operands])


def cond(g, x):
    condition = g.operand([], BOOL)
    sides = []
    for _ in range(2):
        sides.append(drawn_body(g, lambda: ([], x), lambda _, last: [like(g, x, last), summed(g, last)]))
        keep_leaves(g, sides[-1])
    functions = ", ".join(side.source(x, written(side.results)) for side in sides)
    found = [
        (
            f"gc.cond({condition}, {functions}, {x})[{at}]",
            [yes if taken.value else no for taken, yes, no in zip(condition.runs, true.runs, false.runs)],
        )
        for at, (true, false) in enumerate(zip(sides[0].results, sides[1].results))
    ]
    need(sides[0].results[1].dtype == sides[1].results[1].dtype)
    return some_results(g, found, [condition, *sides[0].operands, *sides[1].operands])


def results_in(g):
    return [value for value in g.values if "lambda" in value.source or sizes_from_data([value])]


def select(g, x):
    any_axis(g, x)
    mask = g.operand(x.shape[: g.randint(1, x.ndim)], BOOL)
    if x.is_exact and g.chance(0.5):
        mask = compare(g, x)
    return g.step(f"{x}[{mask}]", lambda x, mask: x.moved(lambda array: array[mask.value]), x, mask)


def nonzero(g, x):
    need(x.is_exact)
    axis = any_axis(g, x)
    return g.step(f"gc.nonzero({x})[{axis}]", lambda x: exact(np.nonzero(x.wide)[axis]), x)


def unique(g, x):
    need(x.is_exact and not any(np.isnan(run.wide).any() for run in x.runs))
    return g.step(f"gc.unique({x})", lambda x: exact(np.unique(bounded.widened(x).value).astype(x.dtype)), x)


STEPS = {scan: 16, while_loop: 7, cond: 9, select: 9, nonzero: 3, unique: 3}
