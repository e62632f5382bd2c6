"""Every case of the op table, on every device, optimized and not, against NumPy or PyTorch."""

import functools
import math
import warnings
import zlib

import numpy as np
import pytest
import torch

import graphc as gc
from graphc.report.error import nmse, tolerance
from tests.property import bounded
from tests.slow import WITH_SLOW_CASES
from tests.tensors.op_cases import GROUPS, OPERANDS, VIEWS

FLOAT_EDGES = [
    0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -1.7, 1 / 7, 1e-3, 127.9, 128, -129, 255.5, 256, 32768, -32769, 65504,
    65520, 2**23 + 1, 2**31, -(2**31), 3e9, 2**32, 2.0**63, -(2.0**63), 2.0**64, 1e30, -1e30, 1e300, 6e-8,
    1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-30, math.inf, -math.inf, math.nan,
]  # fmt: skip
INTEGER_EDGES = [0, 1, -1, 2, -2, 7, -7, 257, 2049, 2**24 + 1]
INTEGER_EDGES += [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 53, 62, 63) for step in (-1, 0, 1)]


def operand_values(name, dtype, n, m):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    shape, dtype = [{"n": n, "m": m}.get(size, size) for size in OPERANDS[name]], np.dtype(dtype)
    if name in ("rows", "columns", "picks"):
        size = n if name == "rows" else m
        return rng.integers(-size, size, shape)
    if name == "mask" or dtype.kind == "b":
        return rng.random(shape) < 0.6
    if name == "small":
        return rng.integers(-2, 4, shape).astype(dtype)
    if name == "edges":
        wrapped = np.array([edge % 2**64 for edge in INTEGER_EDGES], "uint64")
        return (np.array(FLOAT_EDGES) if bounded.is_float(dtype) else wrapped).astype(dtype)
    if bounded.is_float(dtype):
        return rng.uniform(0.5 if name == "positive" else -2, 2, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def evaluate(source, names, operand):
    code = compile(source, "<op case>", "eval")
    return eval(
        code, {"np": np, **names, **{name: operand(name) for name in code.co_names if name in OPERANDS}}
    )


def run(cases, sizes, device, optimize):
    """For each case, its results at each size."""
    inputs = {}

    def operand(dtype, name):
        if (name, dtype) not in inputs:
            actual = operand_values(name, dtype, 1, 1).dtype
            inputs[name, dtype] = gc.input(f"{name} {dtype}", OPERANDS[name], actual)
        return inputs[name, dtype]

    names = {"gc": gc, "n": gc.dim("n"), "m": gc.dim("m")}
    outputs = [evaluate(case.source, names, functools.partial(operand, case.dtype)) for case in cases]
    program = gc.compile(outputs, device, optimize)
    results = []
    for n, m in sizes:
        values = {name: operand_values(*name.split(), n, m) for name in program.inputs}
        results.append(program(values | {name: {"n": n, "m": m}[name] for name in program.dims}))
    return dict(zip(cases, zip(*results)))


@functools.cache
def run_group(name, device, optimize):
    """The group's results, or else the error that stopped its program."""
    try:
        return run(GROUPS[name].cases, GROUPS[name].sizes, device, optimize), None
    except Exception as error:
        return None, error


class TorchOnArrays:
    def __getattr__(self, name):
        name = "scaled_dot_product_attention" if name == "attention" else name
        function = getattr(torch.nn.functional, name, None) or getattr(torch, name)

        def on_arrays(*arguments, **options):
            tensors = [torch.from_numpy(x.copy()) if isinstance(x, np.ndarray) else x for x in arguments]
            return function(*tensors, **options).numpy()

        return on_arrays


def put(x, index, values):
    x[index] = values
    return x


def fold_at(function, x, index, values):
    function.at(x, index, np.broadcast_to(values, x[index].shape).copy())
    return x


HELPERS = {
    "gc": np,
    "F": TorchOnArrays(),
    "put": put,
    "add_at": functools.partial(fold_at, np.add),
    "fold_at": fold_at,
    "cast": lambda x, dtype: bounded.cast(bounded.exact(x), np.dtype(dtype)).value,
    "bits": lambda x, source, target: x.astype(source).view(target),
}


@functools.cache
def expected_value(case, n, m):
    """Floats are worked out in float64, and rounded at the end."""
    converts = case.reference.startswith(("cast", "bits"))

    def operand(name):
        values = operand_values(name, case.dtype, n, m)
        return values.astype("float64") if bounded.is_float(values.dtype) else values

    with warnings.catch_warnings(action="ignore"):
        value = np.asarray(evaluate(case.reference, HELPERS | {"n": n, "m": m}, operand))
        if converts or not bounded.is_float(value.dtype):
            return value
        return value.astype(case.dtype if bounded.is_float(np.dtype(case.dtype)) else "float32")


def is_exact(case):
    # NMSE sees only the largest of the edges, and ops on them round nothing.
    return case in VIEWS or "edges" in case.source or "bitcast" in case.source


WAYS = [("reference", "optimized"), ("reference", "plain"), ("cpu", "optimized"), ("cpu", "plain")]
# Unfused, the table is thousands of kernels of one op each, which PoCL takes minutes to build.
WAYS += [("opencl", "optimized"), *[("opencl", "plain")] * WITH_SLOW_CASES]
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in cast")


@pytest.mark.parametrize(("device", "way"), WAYS)
@pytest.mark.parametrize(
    ("group", "case"),
    [pytest.param(name, case, id=str(case)) for name, group in GROUPS.items() for case in group.cases],
)
def test_an_op_equals_numpy(group, case, device, way):
    sizes, optimize = GROUPS[group].sizes, way == "optimized"
    results, error = run_group(group, device, optimize)
    if error and case == GROUPS[group].cases[0]:
        raise error
    # Where the shared program fails, running alone tells which other cases are to blame.
    results = results or run([case], sizes, device, optimize)
    for (n, m), found in zip(sizes, results[case], strict=True):
        expected = expected_value(case, n, m)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"at {n=}, {m=}"
        if is_exact(case):
            assert bounded.mismatch(bounded.exact(expected), found) is None, f"at {n=}, {m=}"
        else:
            assert nmse(expected, found) <= tolerance(expected.dtype), f"at {n=}, {m=}"
