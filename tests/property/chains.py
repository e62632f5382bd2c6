"""Short chains of exact elementwise ops at each dtype's edges, which a driver's compiler may fold wrongly.

The steps round alike everywhere, so a device must give the reference device's very numbers.
"""

import math
import random

import ml_dtypes
import numpy as np

import graphc as gc
from tests.property.bounded import is_float
from tests.property.builder import BOOL, FLOAT32, FLOATS, INTEGERS

CHAINS = 24  # in one program, since building one costs more than its chains do
DTYPES = [FLOAT32, FLOAT32, *FLOATS * 2, *INTEGERS, BOOL]
TESTS = ["<", "<=", ">", ">=", "==", "!="]
# `x` is the chain so far, `y` an input or an earlier link, `c` a constant, and `t` either of those two.
STEPS = [
    "-{x}", "abs({x})", "{x} + {t}", "{x} - {t}", "{t} - {x}", "{x} * {t}", "{x} // {t}", "{x} % {t}",
    "gc.minimum({x}, {t})", "gc.maximum({x}, {t})", "gc.maximum({t}, {x})", "gc.minimum({t}, {x})",
    "gc.where({x} {test} {t}, {x}, {t})", "gc.where({x} {test} {t}, {t}, {x})",
    "gc.where({x} {test} {t}, {c}, {y})", "gc.where({y} {test} {c}, {x}, -{x})",
    "gc.where({y} {test} {t}, {x}, {c})",
]  # fmt: skip
ANY_DTYPES = ["{x}.astype('{dtype}')"] * 4 + ["{x} {test} {t}"] * 3
OF_FLOATS = [
    "gc.floor({x})", "gc.ceil({x})", "gc.round({x})", "abs({x})", "gc.relu({x})", "{x} / 2", "{x} * -4",
]  # fmt: skip
BITWISE = ["~{x}", "{x} & {t}", "{x} | {t}", "{x} ^ {t}"]
OF_INTEGERS = ["{x} << {t}", "{x} >> {t}", "{x} >> {shift}", "{x} << {shift}", *BITWISE]


def edges(dtype):
    if dtype == BOOL:
        return [False, True]
    if is_float(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)
        sizes = [0.0, 0.5, 1.0, 2.5, 3.0, 128.0, 256.0, 32768.0, min(2.0**31, largest), largest, math.inf]
        return [math.nan, *sizes, *(-size for size in sizes)]
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [
        low,
        low + 1,
        -129,
        -128,
        -3,
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        8,
        127,
        128,
        255,
        256,
        high // 2 + 1,
        high,
    ]
    return sorted({number for number in numbers if low <= number <= high})


class Chain:
    """Its inputs are its own: a value that other chains read too would not be folded."""

    def __init__(self, draw, number):
        self.draw, self.lines, self.constant = draw, [], None
        dtype = draw.choice(DTYPES)
        values = np.array(edges(dtype), dtype)
        grid = np.meshgrid(*[np.resize(values, 23)] * 2)
        self.data = {f"{name}{number}": x.ravel() for name, x in zip("xy", grid)}
        self.links = {name: gc.input(name, ("n",), dtype) for name in reversed(self.data)}
        self.lines.append(f"{', '.join(self.data)} are {dtype}")
        for link in range(draw.randint(2, 4)):
            source = self._step()
            names = {"gc": gc, "inf": math.inf, "nan": math.nan, **self.links}
            self.result = self.links[f"v{link}"] = eval(source, names)
            self.lines.append(f"v{link} = {source}")

    def _step(self):
        draw, (name, x) = self.draw, list(self.links.items())[-1]
        own = BITWISE if x.dtype == BOOL else STEPS + (OF_FLOATS if is_float(x.dtype) else OF_INTEGERS)
        if self.constant not in edges(x.dtype) or draw.random() < 0.6:  # a bound met twice invites a fold
            self.constant = draw.choice(edges(x.dtype))
        c = f"({x.dtype.type(self.constant).item()})"
        y = draw.choice([other for other, value in self.links.items() if value.dtype == x.dtype])
        return draw.choice(own + ANY_DTYPES).format(
            x=name, y=y, c=c, t=draw.choice([c, c, y]), test=draw.choice(TESTS), dtype=draw.choice(DTYPES),
            shift=draw.choice([1, 4, 7, 8 * x.dtype.itemsize - 1]),
        )  # fmt: skip


def check_chains(seed, device):
    draw = random.Random(seed)
    chains = [Chain(draw, number) for number in range(CHAINS)]
    data = {name: values for chain in chains for name, values in chain.data.items()}

    def results(device, optimize):
        program = gc.compile([chain.result for chain in chains], device, optimize)
        return program({name: data[name] for name in program.inputs})

    for chain, found, expected in zip(chains, results(device, True), results("reference", False)):
        is_same = (found == expected) & (np.signbit(found) == np.signbit(expected))
        for at in np.flatnonzero(~is_same & ((found == found) | (expected == expected))):
            inputs = {name: values[at] for name, values in chain.data.items()}
            problem = f"at {inputs}: expected {expected[at]}, found {found[at]}"
            raise AssertionError("\n".join([problem, *chain.lines]))
