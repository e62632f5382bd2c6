"""A graph that is built twice: by graphc from a line of source, and by NumPy at each of several sizes."""

import math
import random
import re
from dataclasses import dataclass

import numpy as np

import graphc as gc
from graphc.tensors.quantized import dequantize
from tests.property import bounded
from tests.property.bounded import BFLOAT16, Bounded, is_float

FLOATS = [np.dtype("float32"), np.dtype("float64"), np.dtype("float16"), BFLOAT16]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
BOOL, FLOAT32, INT64 = np.dtype("bool"), np.dtype("float32"), np.dtype("int64")
DIMS = ("a", "b", "c")
MOST_ELEMENTS = 20_000
MOST_IN_A_LAYER = 150_000  # enough for several tiles each way


class Unfit(Exception):
    """The step that was drawn cannot be applied to these operands at every size."""


def need(condition):
    if not condition:
        raise Unfit


@dataclass(eq=False)
class Value:
    name: str
    source: str
    tensor: gc.Tensor
    runs: list[Bounded]  # NumPy's value at each of the graph's sizes
    operands: tuple

    def __str__(self):
        return self.name

    @property
    def dtype(self):
        return self.runs[0].dtype

    @property
    def ndim(self):
        return self.runs[0].value.ndim

    @property
    def shape(self):
        """Ints, and source text for the dynamic sizes."""
        return [
            size if isinstance(size, int) else str(size) if str(size) in DIMS else f"{self}.shape[{axis}]"
            for axis, size in enumerate(self.tensor.shape)
        ]

    @property
    def is_exact(self):
        return not any(run.slack.any() for run in self.runs)

    @property
    def is_moderate(self):
        return all((np.abs(run.wide) + run.slack < 1e4).all() for run in self.runs)

    def shortest(self, axis):
        return min(run.value.shape[axis] for run in self.runs)

    def longest(self, axis):
        return max(run.value.shape[axis] for run in self.runs)


def written(shape):
    return "(" + ", ".join(map(str, shape)) + "," * (len(shape) == 1) + ")"


def sizes_from_data(values):
    return set(re.findall(r"@\d+", str([value.tensor.shape for value in values])))


class Builder(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.data = np.random.default_rng(seed)
        self.values, self.most_elements = [], MOST_ELEMENTS
        self.named = self.depth = 0  # values so far, and the bodies that are open
        self.sizes = [
            {name: self.choice(choices) for name in DIMS}
            for choices in ([2, 3, 4, 5, 7, 8], [1, 1, 2, 13, 16, 17], [3, 5, 17, 33, 70])
        ]
        if self.chance(0.3):
            self.sizes.append({name: self.choice([0, 0, 1, 3]) for name in DIMS})
        if self.chance(0.25):  # past a block of a sum, or of a product's panel
            self.sizes.append(dict(zip(DIMS, self.sample([self.choice([131, 257, 1031]), 2, 7], 3))))
        self.has_special_values = self.chance(0.25)
        self.usual_dtype = self.choice([FLOAT32] * 14 + FLOATS * 2 + INTEGERS + [BOOL])

    def chance(self, probability):
        return self.random() < probability

    def any_dtype(self):
        return self.choice([FLOAT32] * 3 + FLOATS * 2 + INTEGERS + [BOOL])

    def any_size(self):
        return self.choice(DIMS) if self.chance(0.5) else self.choice([1, 2, 2, 3, 3, 4, 5, 8, 16, 17, 33])

    def in_numpy(self, source, run, field="value"):
        """`source` as NumPy reads it, at the sizes of one run."""
        names = {value.name: getattr(value.runs[run], field) for value in self.values}
        return eval(str(source), {"gc": np, **self.sizes[run], **names})

    def at_each_size(self, source):
        return [self.in_numpy(source, run) for run in range(len(self.sizes))]

    def in_graphc(self, source, data=None):
        names = {
            "gc": gc,
            "dequantize": dequantize,
            "inf": math.inf,
            "data": data,
            **{name: gc.dim(name) for name in DIMS},
        }
        try:
            return eval(source, names | {value.name: value.tensor for value in self.values})
        except Exception as error:
            error.add_note(f"{self.recipe()}\n{source}")
            raise

    def next_name(self):
        return f"v{self.named}"

    def add(self, source, runs, operands=()):
        need(all(run.value.size <= self.most_elements and run.value.ndim <= 5 for run in runs))
        tensor = self.in_graphc(source, runs[0].value)
        self.values.append(Value(self.next_name(), source, tensor, runs, tuple(operands)))
        self.named += 1
        return self.values[-1]

    def step(self, source, meaning, *operands):
        """A new value: `source` in graphc, and `meaning` of the operands in NumPy."""
        runs = [meaning(*(x.runs[run] for x in operands)) for run in range(len(self.sizes))]
        return self.add(source, runs, operands)

    def move(self, source, *operands, slack_source=None):
        """A step that only moves elements, and that NumPy spells the same way."""
        runs = [
            Bounded(
                np.asarray(self.in_numpy(source, run)),
                np.asarray(self.in_numpy(slack_source or source, run, "slack")),
            )
            for run in range(len(self.sizes))
        ]
        return self.add(source, runs, operands)

    def draw(self, shape, dtype, special):
        if dtype == BOOL:
            return np.asarray(self.data.random(shape) < 0.6)
        if is_float(dtype):
            values, rare = self.data.uniform(-2, 2, shape), [0.0, -0.0, np.inf, -np.inf, np.nan, 3e4, 1e-6]
            values = np.round(values * 2) / 2 if self.chance(0.2) else values  # for ties and zeros
        else:
            info = np.iinfo(dtype)
            values, rare = self.data.integers(max(info.min, -9), 10, shape), [info.min, info.max]
        values = np.asarray(values).astype(dtype)
        chosen = self.data.random(shape) < 0.03 * special
        return np.where(chosen, self.data.choice(np.array(rare, dtype), shape), values)

    def leaf(self, shape, dtype, *, finite=False, draw=None, weight=0.5):
        """A new input, or by the chance `weight` a weight, if its shape is fixed."""
        shapes = self.at_each_size(written(shape))
        need(max(map(math.prod, shapes)) <= self.most_elements)
        need("@" not in str(self.in_graphc(written(shape))))  # no call can pass a size from data
        special = self.has_special_values and not finite
        arrays = [
            draw(run, sizes) if draw else self.draw(sizes, dtype, special) for run, sizes in enumerate(shapes)
        ]
        if all(isinstance(size, int) for size in shape) and self.chance(weight):
            source = f"gc.tensor(data.reshape({written(shape)}), '{dtype}')"
            return self.add(source, [bounded.exact(arrays[0])] * len(arrays))
        source = f"gc.input('{self.next_name()}', {written(shape)}, '{dtype}')"
        return self.add(source, list(map(bounded.exact, arrays)))

    def indices(self, shape, size):
        """A leaf of valid indices into an axis of `size`, negative and repeated ones included."""
        limits, dtype = self.at_each_size(size), self.choice([INT64, INT64, np.dtype("int32")])

        def draw(run, sizes):
            need(limits[run] or not math.prod(sizes))
            return np.asarray(self.data.integers(-limits[run], max(limits[run], 1), sizes, dtype))

        return self.leaf(shape, dtype, draw=draw, weight=0)

    def operand(self, shape, dtype, *, finite=False):
        """A value of this type: one that the graph has already, or a new leaf."""
        wanted = self.at_each_size(written(shape))
        ones = [size == 1 for size in shape]
        found = [
            value
            for value in self.values
            if value.dtype == dtype
            and [run.value.shape for run in value.runs] == wanted
            and [size == 1 for size in value.shape] == ones
            and (value.is_moderate or not finite)
        ]
        return self.choice(found) if found and self.chance(0.6) else self.leaf(shape, dtype, finite=finite)

    def broadcasting_to(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance(0.5):
            return shape
        return [1 if self.chance(0.3) else size for size in shape[self.randint(0, len(shape)) // 2 :]]

    def recipe(self):
        lines = (f"{value} = {value.source}" for value in self.values)
        return "\n".join(["a, b, c = map(gc.dim, 'abc')", *lines])
