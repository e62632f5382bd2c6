"""Each template at sizes that reach all of its stages and ragged edges, against the reference device."""

import numpy as np
import pytest

import graphc as gc
from graphc.report.error import nmse, tolerance


def check(build, shapes, sizes, dtype="float32"):
    """One program for `shapes`, run at each of `sizes` on random values."""
    rng = np.random.default_rng(0)
    result = build(*(gc.input(f"x{at}", shape, dtype) for at, shape in enumerate(shapes)))
    program, reference = (gc.compile(result, device=device) for device in ("opencl", "reference"))
    for dims in sizes:
        values = {
            f"x{at}": rng.standard_normal([dims.get(size, size) for size in shape]).astype(dtype)
            for at, shape in enumerate(shapes)
        }
        got, wanted = program(values), reference(values)
        if wanted.dtype.kind in "iub":
            np.testing.assert_array_equal(got, wanted, err_msg=str(dims))
        else:
            assert nmse(wanted, got) <= tolerance(wanted.dtype), dims
        assert program(values).tobytes() == got.tobytes()


def at(names, *sizes):
    return [dict(zip(names, size)) for size in sizes]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_elementwise_rows_of_any_length_and_alignment(dtype):
    sizes = at("nm", (3, 1), (5, 7), (9, 64), (33, 1001))
    check(lambda x, b, t: (x * b + t.T)[:, 1:], [("n", "m"), ("m",), ("m", "n")], sizes, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_chosen_nan_leaves_its_neighbour_in_the_word_alone(dtype):
    x = gc.input("x", (8192,), dtype)  # long enough for wide stores
    values = np.resize([2, np.nan, -2, np.nan, np.nan, 0.5, np.inf, np.nan], 8192)
    results = gc.compile([gc.relu(x), gc.where(x >= 1, 1, x)], "opencl")({"x": values.astype(dtype)})
    for result, wanted in zip(results, [np.maximum(values, 0), np.minimum(values, 1)], strict=True):
        np.testing.assert_array_equal(result.astype(float), wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_softmax_of_held_and_streamed_rows(dtype):
    check(gc.softmax, [("n", "m")], at("nm", (300, 3), (9, 130), (40, 72), (3, 4096), (2, 9001)), dtype)


@pytest.mark.parametrize("width", [5, 768, 1001, 20000])
def test_layer_norm_of_a_fixed_width(width):
    check(gc.layer_norm, [("n", width), (width,), (width,)], at("n", (1,), (11,)))


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_split_among_work_groups(axis):
    sizes = at("nm", (1, 70001), (70001, 3), (300, 301), (0, 5), (5000, 30))
    check(lambda x: (x + 1).sum(axis), [("n", "m")], sizes)


def test_softmax_down_columns():
    check(lambda x: gc.softmax(x, axis=1), [("b", "n", "m")], at("bnm", (2, 70, 9), (3, 2, 1000)))


PRODUCTS = at("mkn", (1, 300, 70), (2, 9000, 3), (70, 33, 5), (250, 37, 255), (9, 1000, 11), (7, 0, 9))


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda a, b, bias: gc.relu(a @ b + bias), [("m", "k"), ("k", "n"), ("n",)]),
        (lambda a, b: (gc.abs(a.T) @ (b.T + 1)).T, [("k", "m"), ("n", "k")]),
    ],
    ids=["plain", "transposed"],
)
def test_thin_tiled_and_split_products(build, shapes):
    check(build, shapes, PRODUCTS)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_batched_products_with_fixed_weights(dtype):
    check(lambda a, b: a @ b, [(2, "m", 64), (2, 64, 128)], at("m", (1,), (20,), (250,)), dtype)


def test_convolution():
    sizes = at("nhw", (1, 3, 3), (2, 9, 14), (1, 31, 33))
    check(lambda x, w: gc.conv2d(x, w, stride=(1, 2), padding=1), [("n", 5, "h", "w"), (70, 5, 3, 3)], sizes)


@pytest.mark.parametrize(
    ("width", "causal", "dtype"),
    [(64, False, "float32"), (20, True, "float32"), (160, True, "float16"), (32, False, "float64")],
)
def test_attention_for_few_and_many_queries(width, causal, dtype):
    def build(q, k, v, mask):
        return gc.attention(q, k, v, mask > -1, causal=causal)

    shapes = [(2, "q", width), (2, "k", width), (2, "k", width), ("q", "k")]
    check(build, shapes, at("qk", (1, 70), (17, 3), (150, 201), (60, 0)), dtype)


@pytest.mark.parametrize(("keys", "dtype"), [(32, "float32"), (96, "float16"), (16, "float64")])
def test_attention_reads_no_value_beyond_a_last_tile_of_whole_panels(keys, dtype, rng):
    q, k, v = rng.standard_normal((3, 2, keys, 4)).astype(dtype)
    v[1] = np.nan  # even a weight of 0 would carry it into the head before
    result = gc.attention(gc.tensor(q[:, :3]), gc.tensor(k), gc.input("v", v.shape, dtype).set(v))
    assert nmse(result.numpy(device="reference")[0], result.numpy(device="opencl")[0]) <= tolerance(dtype)


@pytest.mark.parametrize("axis", [0, 1])
def test_scans_in_segments(axis):
    check(lambda x: gc.cumsum(x + 1, axis), [("n", "m")], at("nm", (3, 5), (2, 10001), (300, 65)))


def test_a_long_scan_adds_every_block_once(rng):
    program = gc.compile(gc.cumsum(gc.input("x", ("n", "m"), "int64"), 1), "opencl")
    for shape in (1, 4096), (3, 4097), (2, 8192), (1, 2**21 + 77):
        x = rng.integers(-99, 99, shape)
        np.testing.assert_array_equal(program(x=x), x.cumsum(1))


def test_a_sort_is_stable_at_any_length():
    sizes = at("nm", (3, 1), (3, 33), (2, 129), (2, 5000))
    check(lambda x: gc.argsort(gc.round(x * 9)), [("n", "m")], sizes)


@pytest.mark.parametrize("method", ["set", "add"])
def test_a_scatter_keeps_the_order_of_repeated_indices(method):
    def build(table, where, rows):
        return getattr(table.at[gc.clip(where * 9, -20, 19).astype("int64")], method)(rows)

    check(build, [(20, "m"), ("n",), ("n", "m")], at("nm", (3, 2), (500, 7), (64, 600)))
