"""Steps that move elements: views, joins, gathers, writes and sorts."""

import math
from itertools import pairwise

import numpy as np

from tests.property import bounded
from tests.property.bounded import Bounded, exact
from tests.property.builder import BOOL, DIMS, need, written


def any_axis(g, x):
    need(x.ndim)
    return g.randrange(x.ndim)


def times(sizes):
    fixed = all(isinstance(size, int) for size in sizes)
    return int(np.prod(sizes)) if fixed else " * ".join(map(str, sizes))


def reshape(g, x):
    factors = []
    for size in x.shape:
        divisors = [n for n in (2, 3, 4) if isinstance(size, int) and size > n and size % n == 0]
        factors += [first := g.choice(divisors), size // first] if divisors else [size]
    if g.chance(0.4):
        g.shuffle(factors)  # then no axis of the result lines up with one of the input
    cuts = [0, *(at for at in range(1, len(factors)) if g.chance(0.6)), len(factors)]
    shape = [times(factors[start:stop]) for start, stop in pairwise(cuts)]
    if g.chance(0.2):
        shape.insert(g.randint(0, len(shape)), 1)
    if g.chance(0.3) and all(run.value.size for run in x.runs):
        shape[g.randrange(len(shape))] = -1
    return g.move(f"{x}.reshape({written(shape)})", x)


def transpose(g, x):
    need(x.ndim > 1)
    return g.move(f"gc.transpose({x}, {g.sample(range(x.ndim), x.ndim)})", x)


def any_slice(g):
    def bound():
        dim = g.choice(DIMS)
        dynamic = [dim, f"{dim} // 2", f"-{dim}", f"{dim} - 2", f"{dim} % 3", f"{dim} + 1"]
        return g.choice(["", "", g.choice([1, 2, -1, -2, 0, 5, 40, -40]), g.choice(dynamic)])

    return f"{bound()}:{bound()}:{g.choice([1, 1, 1, 2, 3, -1, -2, -3])}"


def basic_index(g, x):
    items = []
    for axis in range(x.ndim):
        if g.chance(0.15) and x.shortest(axis):
            items.append(g.randrange(-x.shortest(axis), x.shortest(axis)))
        else:
            items.append(any_slice(g) if g.chance(0.5) else ":")
        items += ["None"] * g.chance(0.05)
    index = ", ".join(map(str, items)) or "..."
    # Most graphs should have something to compute.
    need(g.chance(0.1) or sum(np.size(part) > 0 for part in g.at_each_size(f"{x}[{index}]")) > 1)
    return index


def cut(g, x):
    return g.move(f"{x}[{basic_index(g, x)}]", x)


def flip(g, x):
    return g.move(f"gc.flip({x}, {any_axis(g, x)})", x)


def broadcast(g, x):
    shape = [g.any_size()] * g.chance(0.6) + [g.any_size() if size == 1 else size for size in x.shape]
    return g.move(f"gc.broadcast_to({x}, {written(shape)})", x)


def pad(g, x):
    need(x.ndim)
    widths = [written([g.choice([0, 0, 0, 1, 2, 3]), g.choice([0, 0, 0, 1, 2, "a"])]) for _ in x.shape]
    source = f"gc.pad({x}, {written(widths)}"
    if g.chance(0.25):
        need(all(run.value.size for run in x.runs))
        option, slack_source = repr(g.choice(["edge", "reflect", "symmetric", "wrap"])), None
    else:
        option, slack_source = f"constant_values={g.choice([0, 1])}", source + ")"
    # Before NumPy builds it: a long dim added to several axes outgrows the memory.
    shape = [f"{size} + sum({width})" for size, width in zip(x.shape, widths)]
    need(max(map(math.prod, g.at_each_size(written(shape)))) <= g.most_elements)
    return g.move(f"{source}, {option})", x, slack_source=slack_source)


def concat(g, x):
    axis, parts = any_axis(g, x), [x]
    for _ in range(g.randint(1, 3)):
        shape = x.shape
        shape[axis] = g.choice([shape[axis], g.any_size()])
        parts.append(g.operand(shape, x.dtype))
    return g.move(f"gc.concat({written(g.sample(parts, len(parts)))}, {axis})", *parts)


def stack(g, x):
    parts = [x, *(g.operand(x.shape, x.dtype) for _ in range(g.randint(1, 2)))]
    return g.move(f"gc.stack({written(parts)}, {g.randint(0, x.ndim)})", *parts)


def tile(g, x):
    if g.chance(0.3):
        return g.move(f"gc.repeat({x}, {g.randint(2, 3)}, {any_axis(g, x)})", x)
    return g.move(f"gc.tile({x}, {written([g.choice([1, 1, 2, 3]) for _ in range(g.randint(1, 3))])})", x)


def triangle(g, x):
    need(x.ndim > 1)
    return g.move(f"gc.{g.choice(['tril', 'triu'])}({x}, {g.randint(-1, 2)})", x)


def tensor_index(g, x):
    """An index with integer tensors in it: its source, and those tensors."""
    axes = {any_axis(g, x) for _ in range(g.choice([1, 1, 2]))}
    shape = [g.any_size() for _ in range(g.choice([0, 1, 1, 1, 2]))]
    tensors = {axis: g.indices(g.broadcasting_to(shape), x.shape[axis]) for axis in sorted(axes)}
    items = [tensors.get(axis) or g.choice([":", ":", ":", "::-1", "1:"]) for axis in range(x.ndim)]
    return ", ".join(map(str, items)), list(tensors.values())


def numpy_indices(g, index):
    return iter(g.at_each_size(f"gc.s_[{index}]"))


def gather(g, x):
    index, tensors = tensor_index(g, x)
    runs = [run.moved(lambda array, at=at: array[at]) for run, at in zip(x.runs, numpy_indices(g, index))]
    return g.add(f"{x}[{index}]", runs, [x, *tensors])


def take_along_axis(g, x):
    axis, shape = any_axis(g, x), x.shape
    shape[axis] = g.any_size()
    indices = g.indices(shape, x.shape[axis])

    def meaning(x, indices):
        return x.moved(lambda array: np.take_along_axis(array, indices.value, axis))

    return g.step(f"gc.take_along_axis({x}, {indices}, {axis})", meaning, x, indices)


def write(g, x):
    if g.chance(0.5):
        index, tensors = tensor_index(g, x)
    else:
        index, tensors = basic_index(g, x), []
    selected = g.at_each_size(f"{x}[{index}].shape")
    shape = [
        size if isinstance(size, int) else f"{x}[{index}].shape[{axis}]"
        for axis, size in enumerate(g.in_graphc(f"{x}[{index}]").shape)
    ]
    values, places = g.operand(g.broadcasting_to(shape), x.dtype), numpy_indices(g, index)
    adds = x.dtype != BOOL and g.chance(0.5)
    raises = not adds and x.dtype.kind in "iu" and x.is_exact and values.is_exact and g.chance(0.5)

    def meaning(base, new):
        at = next(places)

        def changed(base, new):
            base = base.copy()
            if adds:
                np.add.at(base, at, np.broadcast_to(new, np.shape(base[at])).copy())
            elif raises:
                np.maximum.at(base, at, np.broadcast_to(new, np.shape(base[at])).copy())
            else:
                base[at] = new
            return base

        if adds:
            return bounded.linear(changed, base, new, count=int(max(map(np.prod, selected))))
        return Bounded(changed(base.value, new.value), changed(base.slack, new.slack))

    runs = list(map(meaning, x.runs, values.runs))
    name = "add" if adds else "max" if raises else "set"
    return g.add(f"{x}.at[{index}].{name}({values})", runs, [x, values, *tensors])


def sort(g, x):
    need(x.is_exact)
    axis, name = any_axis(g, x), g.choice(["sort", "argsort"])

    def meaning(x):
        order = np.argsort(bounded.widened(x).value, axis, kind="stable")
        return exact(order if name == "argsort" else np.take_along_axis(x.value, order, axis))

    return g.step(f"gc.{name}({x}, {axis})", meaning, x)


STEPS = {
    reshape: 5, transpose: 5, cut: 5, flip: 1.5, broadcast: 1.5, pad: 2, concat: 2.5, stack: 1, tile: 1.5,
    triangle: 1, gather: 2.5, take_along_axis: 1, write: 4, sort: 1.5,
}  # fmt: skip
