"""Every primitive in every dtype, and the values at which ONNX's ops differ from graphc's."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import graphc as gc
from graphc.ir import dtypes, sources
from graphc.ir.elementwise import STOP_GRADIENT, Elementwise
from graphc.ir.forms import OF_X, OF_X_AND_Y
from graphc.ir.node import OPS
from graphc.ir.structured import Composite
from graphc.onnx.exporting import OPSET
from graphc.onnx.exporting.kernels import KERNELS
from graphc.onnx.exporting.translation import EXPORTS
from graphc.report.error import tolerance
from graphc.symbolic import Evaluator
from graphc.testing.cases import CASES
from tests.onnx.exporting.round_trip import RUNNERS, Exported

# The translation reads the first three itself, and the passes before it drop the others.
WITHOUT_A_NODE = {
    sources.LEAF, sources.ARGUMENT, sources.PARAMETER,
    sources.REQUIRE, sources.SHAPED_BY, sources.EFFECT, sources.AFTER, STOP_GRADIENT,
    OPS["complex"], OPS["real"], OPS["imag"],
}  # fmt: skip
# A file has no complex inputs.
COMPLEX_CASES = {name for name, case in CASES.items() if set(case.dtypes) <= set(dtypes.COMPLEX)}
# Within a few units in the last place. All others are exact.
APPROXIMATE = {"pow", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt"}


def test_every_primitive_has_an_export():
    primitives = {op for op in OPS.values() if not isinstance(op, Composite)}
    assert primitives - EXPORTS.keys() == WITHOUT_A_NODE


def test_onnxruntime_has_the_kernels_that_the_table_says():
    names = {"float32": "float", "float64": "double"}
    kernels = {
        (kernel.op_name, element)
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
        and kernel.version_range[0] <= OPSET <= kernel.version_range[1]
        for element in kernel.type_constraints.get("T", kernel.type_constraints.get("T1", ()))
    }
    assert {(op, f"tensor({names.get(x.name, x.name)})") for op in KERNELS for x in KERNELS[op]} <= kernels


def seeded(rng, shape, dtype):
    if dtypes.is_float(dtype):
        return dtypes.convert(np.asarray(rng.uniform(-2, 2, shape)), dtype)
    return np.asarray(rng.integers(-2 * (dtype.kind == "i"), 3, shape)).astype(dtype)


@pytest.mark.parametrize(
    "name", sorted(CASES.keys() - {"random", "attention_dropout", "solve", "check_nans", *COMPLEX_CASES})
)
def test_a_case_of_graphc_diff_gives_the_same_at_several_sizes(name, rng):
    case = CASES[name]
    sizes = [case.dims, {key: size + 2 for key, size in case.dims.items()}]
    for dtype in case.dtypes:
        leaves, feeds = [], [dict(dims) for dims in sizes]
        for at, spec in enumerate(case.inputs):
            is_shape = isinstance(spec, tuple)
            values = [seeded(rng, Evaluator(dims).shape(spec), dtype) if is_shape else spec for dims in sizes]
            is_weight = at >= len(case.inputs) - case.weights
            shape = spec if is_shape else spec.shape
            leaves.append(gc.tensor(values[0]) if is_weight else gc.input(f"x{at}", shape, values[0].dtype))
            for feed, value in zip(feeds, values):
                feed[f"x{at}"] = value
        made = case.function(*leaves)
        exported = Exported(list(made.values()) if isinstance(made, dict) else made)
        cancels = name == "long_sum"
        exported.agrees(*feeds, nmse=max(tolerance(x.dtype, whole_model=cancels) for x in exported.tensors))


def edge_values(dtype):
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtypes.is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        sizes = [
            0,
            1e-6,
            0.3,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            7,
            127.5,
            256,
            3e4,
            np.inf,
            info.max,
            info.smallest_normal,
        ]
        wide = [2.0**31, 2.0**32, 2.0**63, 2.0**64, 1 + 2.0**-11 + 2.0**-30, info.smallest_subnormal]
        return dtypes.convert(
            np.array([np.nan, *(sign * float(x) for x in sizes + wide for sign in (1, -1))]), dtype
        )
    low, high, width = *dtypes.limits(dtype), 8 * dtype.itemsize
    numbers = [
        low,
        low + 1,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        width - 1,
        width,
        width + 1,
        high // 3,
        high - 1,
        high,
    ]
    return np.array([number for number in numbers if number >= low], dtype)


def assert_same(outputs, feed, approximate=(), either_zero=()):
    """`outputs` by name. NaN and the sign of each zero count."""
    exported, reference = Exported(outputs), gc.compile(outputs, "reference")(feed)
    for runner in RUNNERS:
        for (name, expected), found in zip(reference.items(), exported.runner(runner)(feed), strict=True):
            where = f"{name} in {runner}"
            assert found.dtype == expected.dtype, where
            if not dtypes.is_float(found.dtype):
                np.testing.assert_array_equal(found, expected, where)
                continue
            info = ml_dtypes.finfo(found.dtype)
            ulps = 8 * float(info.eps) * (name in approximate)
            floor = {"sigmoid": ulps}.get(name, float(info.smallest_normal) * (name in approximate))
            expected, found = expected.astype(float), found.astype(float)
            np.testing.assert_allclose(found, expected, ulps, floor, err_msg=where)
            zeros = (expected == 0) & (name not in either_zero)
            np.testing.assert_array_equal(np.signbit(found[zeros]), np.signbit(expected[zeros]), where)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_elementwise_ops_keep_their_meaning_at_the_edges(dtype):
    values = edge_values(dtype)
    x, y = gc.input("x", ("n", 1), dtype), gc.input("y", ("m",), dtype)
    outputs = {
        name: getattr(gc, name)(*(x, y)[: op.arity])
        for name, op in OPS.items()
        if isinstance(op, Elementwise) and op.signature in (OF_X, OF_X_AND_Y) and dtype in op.takes
        if hasattr(gc, name)
    }
    outputs |= {"where": gc.where(x < y, x, y), "where_not": gc.where(~(x < y), x, 1), "relu": gc.relu(x)}
    outputs |= {"sign": gc.sign(x), "clip": gc.clip(x, False, True), "isnan": gc.isnan(x)}
    outputs |= {f"as {to}": x.astype(to) for to in dtypes.ALL}
    if dtypes.is_integer(dtype):
        outputs |= {"cube": x**3, "third": x // 3, "rest": x % 3, "doubled": x << 1, "halved": x >> 1}
    if dtype != dtypes.bool_:
        alike = (to for to in dtypes.NUMBERS if to.itemsize == dtype.itemsize)
        outputs |= {f"bits as {to}": gc.bitcast(x, to) for to in alike}
    feed = {"x": values[:, None], "y": values}
    assert_same(outputs, feed, APPROXIMATE, either_zero={"relu", "clip", "maximum", "minimum"})


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_reductions_and_sorting_keep_nan_order_and_every_digit(dtype):
    values = edge_values(dtype)
    x = gc.input("x", ("n", 3), dtype)
    outputs = {name: getattr(gc, name)(x, -1) for name in ("max", "min", "argmax", "argmin", "any", "all")}
    outputs |= {"down": x.max(0), "order": gc.argsort(x), "back": gc.argsort(x, 0, descending=True)}
    outputs |= {"top": gc.topk(x, 2).indices, "unique": gc.unique(x), "picked": x.at[[0, 0]].set(x[1:3])}
    if not dtypes.is_float(dtype):
        outputs |= {name: getattr(gc, name)(x, -1, dtype=dtype) for name in ("sum", "prod", "cumsum")}
        outputs |= {"total": x.sum(), "added": x.at[[0, 0]].add(x[1:3])}
    if dtypes.is_integer(dtype):
        outputs |= {"product": x.T @ x}
    rows = np.array(list(itertools.product(values[:: 1 + len(values) // 16], repeat=3)), dtype)
    assert_same(outputs, {"x": rows}, either_zero={"max", "min", "down"})


def test_empty_axes_give_what_they_give_in_graphc(rng):
    x, w = gc.input("x", ("n", "m")), gc.input("w", ("m", "k"))
    outputs = [
        x.sum(0),
        x.prod(1),
        x.mean(0),
        x.var(1),
        x @ w,
        gc.softmax(x),
        gc.layer_norm(x),
        gc.rms_norm(x),
    ]
    outputs += [gc.sort(x), x.cumsum(0), x[::-1, 1::2], x.at[1:, ::2].set(1), (x > 0).any(0), (x > 0).all(1)]
    outputs += [
        gc.attention(x, w.T, w.T),
        x.astype("int32").prod(0),
        x.astype("int32").sum(1),
        x.T.reshape(-1),
    ]
    shapes = itertools.product((0, 1, 3), repeat=3)
    feeds = [{"x": rng.random((n, m), "float32"), "w": rng.random((m, k), "float32")} for n, m, k in shapes]
    Exported(outputs).agrees(*feeds, nmse=1e-9)


def test_forms_that_trip_onnxruntimes_optimizer(rng):
    x, w = gc.input("x", (3, "n", 5)), gc.input("w", (5, 8))
    chosen, table = gc.tensor(True), gc.input("table", (1, 1))

    def doubled():
        return gc.cond(
            chosen,
            lambda: gc.scan(lambda c, _: (c * 2, c), w, length=x.shape[1]),
            lambda: (w, w[None] * x[0, :, :1, None]),
        )

    outputs = [
        gc.sin(x).astype("float16").swapaxes(0, 1).astype("float32") @ w,  # it crashes on a cast between
        [x @ w, gc.softmax((x @ w) * x.shape[1])],  # an output that a fusion would swallow
        gc.cond(chosen, doubled, lambda: (-w, w[None] * x[0, :, :1, None])),  # branches that it inlines
        table.at[gc.arange(x.shape[1]) * 0, 1:].add(1),  # an `Expand` from 1 to 0
        gc.ones(2, "uint64") * x.shape[1],  # a requirement beyond int64
    ]
    feed = {
        name: rng.random(shape, "float32")
        for name, shape in {"x": (3, 2, 5), "w": (5, 8), "table": (1, 1)}.items()
    }
    Exported(outputs).agrees(feed, nmse=1e-6)
