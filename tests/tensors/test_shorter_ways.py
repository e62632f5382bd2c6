"""Ops that do less work at some sizes give what the plain way does."""

import operator
from functools import partial

import numpy as np
import pytest
import torch

import graphc as gc


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"),
    [(3, 2, 1, 1), (4, 2, 0, 1), (2, 3, 1, 1), (3, 1, 3, 2), (4, 2, 2, 3), (3, 4, 5, 2)],
)
def test_a_transposed_convolution_spreads_nan_only_under_its_taps(
    device, taps, stride, padding, dilation, rng
):
    x, weight = rng.standard_normal((2, 4, 7, 6), "float32"), rng.standard_normal((4, 3, taps, 2), "float32")
    x[0, 1, 3, 2] = np.nan
    options = {
        "stride": stride,
        "padding": padding,
        "output_padding": stride - 1,
        "dilation": dilation,
        "groups": 2,
    }
    found = gc.compile(gc.conv_transpose2d(gc.input("x", (2, 4, "h", "w")), weight, **options), device)(x)
    expected = torch.conv_transpose2d(torch.tensor(x).double(), torch.tensor(weight).double(), **options)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_padded_image_has_its_own_gradient(rng):
    x, weight = gc.tensor(rng.standard_normal((1, 2, 4, 4))), rng.standard_normal((3, 2, 3, 3))
    padded = gc.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)])
    total = gc.conv2d(padded, weight).sum()
    whole, inside = gc.retrieve(gc.grad(total, padded), gc.grad(total, x))
    np.testing.assert_allclose(whole[..., 1:5, :4], inside)
    assert whole[0, 0, 0, 0] == pytest.approx(weight[:, 0, 0, 0].sum())


def test_topk_has_the_order_of_a_stable_sort_at_every_length(device, rng):
    program = gc.compile(gc.topk(gc.input("x", ("n", 2)), 7, axis=0).indices, device)
    for length in (7, 8, 60, 449, 20_011):
        x = rng.choice(np.float32([-np.inf, 0, -0.0, *range(length // 9)]), (length, 2))
        x[length // 2, 1], x[:, 0] = np.nan, x[:, 0] if length > 100 else -np.inf
        expected = torch.sort(torch.tensor(x), dim=0, descending=True, stable=True).indices[:7]
        np.testing.assert_array_equal(program(x), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64", "float32"])
@pytest.mark.parametrize("count", [1, 30])
def test_a_large_share_of_a_row_is_picked_stably(dtype, count, rng):
    for length in (61, 233, 1500):
        x = gc.input("x", (4, length), dtype)
        program = gc.compile(gc.argsort(x)[:, :count], "cpu")
        rows = rng.integers(256, size=(4, length * np.dtype(dtype).itemsize), dtype="uint8").view(dtype)
        rows[1], rows[2], rows[3] = rows[1, 0], rng.choice(rows[2, :3], length), np.sort(rows[3])[::-1]
        np.testing.assert_array_equal(program(rows), np.argsort(rows, stable=True)[:, :count])


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("count", [2, 16, 128])
def test_the_first_places_are_found_when_many_keys_are_under_the_bound(dtype, count, checked, rng):
    """Keys a multiple of 256 apart fall in one group, so its many low keys do not lower the bound."""
    x = np.full((4, 30_011), 250, dtype)
    x[0, ::256], x[1, ::256] = rng.integers(0, 200, 118), np.arange(118, 0, -1)
    x[2, 5000:], x[3, -count:] = np.iinfo(dtype).min, 7
    found = gc.compile(gc.argsort(gc.input("x", x.shape, dtype))[:, :count], "cpu")(x)
    np.testing.assert_array_equal(found, np.argsort(x, stable=True)[:, :count])


@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding"),
    [((40,), 16, 17, 3), ((21, 30), (4, 7), (5, 7), (2, 0)), ((7, 9, 8), 3, 3, 1)],
)
def test_the_first_maximum_of_a_large_window_gets_its_gradient(device, shape, taps, stride, padding, rng):
    values = rng.integers(0, 4, (2, 3, *shape)).astype("float32")
    values[1, 2].flat[11] = np.nan
    x, twin = gc.input("x", ("n", 3, *shape[:-1], "w")), torch.tensor(values, requires_grad=True)
    y, expected = (
        getattr(lib, f"max_pool{len(shape)}d")(image, taps, stride, padding)
        for lib, image in ((gc, x), (torch, twin))
    )
    given = rng.standard_normal(expected.shape, "float32")
    expected.backward(torch.tensor(given))
    program = gc.compile(gc.grad((y * gc.input("g", y.shape)).sum(), x), device)
    assert "scatter" in program.explain()
    np.testing.assert_array_equal(program(x=values, g=given), twin.grad)


@pytest.mark.parametrize("width", [3, 8, 21, "w"])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_short_rows_are_interleaved(width, dtype, rng):
    program = gc.compile(gc.repeat(gc.input("x", (5, 2, width), dtype)[:, ::-1], 3, -1), "cpu")
    x = rng.integers(200, size=(5, 2, 19 if width == "w" else width)).astype(dtype)
    np.testing.assert_array_equal(program(x), np.repeat(x[:, ::-1], 3, -1))


@pytest.mark.parametrize(("stride", "width"), [(1, 53), (2, 53), (1, 150)])
def test_a_convolution_with_one_filter_and_many_terms(stride, width, rng):
    x, weight = (
        rng.standard_normal((2, 18, 9, width), "float32"),
        rng.standard_normal((2, 9, 5, 5), "float32"),
    )
    found = gc.compile(gc.conv2d(gc.input("x", x.shape), weight, None, stride, 2, groups=2), "cpu")(x)
    expected = torch.conv2d(
        torch.tensor(x).double(), torch.tensor(weight).double(), None, stride, 2, groups=2
    )
    np.testing.assert_allclose(found, expected, atol=3e-5)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64", "float32", "float64"]
)
def test_short_and_long_rows_sort_stably(dtype, rng):
    program = gc.compile(gc.argsort(gc.input("x", (3, "n"), dtype)), "cpu")
    for length in (0, 1, 11, 97, 400, 5000):
        values = rng.integers(256, size=(length, np.dtype(dtype).itemsize), dtype="uint8").view(dtype)[:, 0]
        x = rng.choice(values.view("uint8") > 99 if dtype == "bool" else values, (3, length))
        x[2] = x[2, :1]
        np.testing.assert_array_equal(program(x), np.argsort(x, stable=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_are_exact(device, dtype, rng):
    y = rng.standard_normal(4096).astype(dtype)
    multiples = y * np.round(rng.standard_normal(4096) * np.geomspace(1, 1e18, 4096)).astype(dtype)
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3, -3], dtype)
    x = np.concatenate([multiples, np.nextafter(multiples, 0), np.repeat(special, 8)])
    y = np.concatenate([y, y, np.tile(special, 8)])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(gc.jit(operator.mod, device=device)(x, y), x % y)


@pytest.mark.parametrize("step", [2, 3, 4, 5, 6])
def test_a_strided_row_is_read_no_further_than_its_end(step, monkeypatch):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    program = gc.compile(gc.input("x", ("n",))[::step] + 1, "cpu")
    for x in (np.arange(length, dtype="float32") for length in (1, 31 * step + 1, 200)):
        np.testing.assert_array_equal(program(x), x[::step] + 1)


def test_a_small_graph_runs_on_its_own_leaves_whatever_ran_before():
    a, b = gc.tensor([1.0, 2.0]), gc.tensor([10.0, 20.0])
    for _ in range(3):
        assert (a - b * 2).numpy().tolist() == [-19, -38]
        assert (b - a * 2).numpy().tolist() == [8, 16]
        assert (a - a * 2).realize().numpy().tolist() == [-1, -2]
        assert [x.tolist() for x in gc.retrieve(b + 1, a * 3, b + 1)] == [[11, 21], [3, 6], [11, 21]]
    assert [(a * factor).numpy()[0] for factor in (2, 3, 4, 2, 3)] == [2, 3, 4, 2, 3]
    a.set([5.0, 6.0])
    assert (a - b * 2).numpy().tolist() == [-15, -34]
    assert len({float((gc.random.uniform(()) * 2).numpy()) for _ in range(4)}) == 4


def test_an_order_may_be_cut_from_a_dynamic_start():
    program = gc.compile(gc.argsort(gc.input("x", ("n",)))[::-1], "cpu")
    assert program(np.float32([3, 1, 2])).tolist() == [0, 2, 1]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8"])
def test_columns_near_and_far_are_picked_from_every_row(dtype, monkeypatch, rng):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    x, columns = gc.input("x", ("rows", "n"), dtype), gc.input("columns", ("m",), "int64")
    program = gc.compile((gc.pad(gc.take(x, columns, 1), [(1, 2), (3, 0)]), gc.repeat(x, 3, 1)[:, 1:]), "cpu")
    for rows, n in [(1, 1), (9, 70), (19, 2100)]:
        x = rng.integers(1, 99, (rows, n)).astype(dtype)
        for columns in (np.arange(n)[::-2], np.arange(2 * n) // 2, np.arange(0, n, 3), rng.permutation(n)):
            picked, repeated = program(x=x, columns=columns)
            np.testing.assert_array_equal(picked, np.pad(x[:, columns], [(1, 2), (3, 0)]))
            np.testing.assert_array_equal(repeated, x.repeat(3, 1)[:, 1:])


@pytest.mark.parametrize("options", [(3, 2, 1, 1), (5, 1, 2, 1), ((2, 3), (2, 1), 0, 2)], ids=str)
def test_the_first_maximum_of_overlapping_windows_takes_the_gradient(device, options, rng):
    x, leaf = (
        gc.input("x", (2, 3, "h", "w")),
        torch.tensor(rng.integers(3, size=(2, 3, 9, 21)), dtype=torch.float32),
    )
    pooled = torch.max_pool2d(leaf.requires_grad_(), *options)
    weights = rng.integers(99, size=pooled.shape).astype("float32")
    y = gc.max_pool2d(x, *options)
    program = gc.compile(gc.grad((y * gc.input("g", y.shape)).sum(), x), device)
    (expected,) = torch.autograd.grad(pooled, leaf, torch.tensor(weights))
    np.testing.assert_array_equal(program(x=leaf.detach().numpy(), g=weights), expected)


def test_rows_side_by_side_each_have_their_own_running_sum(rng):
    program = gc.compile(gc.input("x", ("rows", "n"), "int64").cumsum(1), "cpu", threads=2)
    for x in (rng.integers(99, size=shape) for shape in [(0, 3), (1, 3), (2, 1), (7, 5), (333, 400)]):
        np.testing.assert_array_equal(program(x), x.cumsum(1))


def test_a_repeated_call_still_checks_its_indices():
    program = gc.compile(gc.take(gc.tensor([5, 6]), gc.input("at", (1,), "int64")), "cpu")
    assert [program(np.array([at])).item() for at in (0, 1, 0, 1)] == [5, 6, 5, 6]
    with pytest.raises(gc.IndexRangeError, match="index 2 is out of range"):
        program(np.array([2]))


@pytest.mark.parametrize("channels", [2, 5, 7])
def test_a_few_planes_are_interleaved(channels, rng):
    x = rng.standard_normal((2, channels, 37), "float32")
    program = gc.compile(gc.input("x", (2, channels, "n")).transpose(0, 2, 1) + 1, "cpu")
    np.testing.assert_array_equal(program(x), x.transpose(0, 2, 1) + 1)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_large_depthwise_filter_is_right_up_to_the_edges(channels_last, monkeypatch, rng):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    x, weight = (rng.integers(9, size=shape).astype("float32") for shape in [(2, 35, 11, 37), (35, 1, 7, 7)])
    given = np.moveaxis(x, 1, -1).copy() if channels_last else x
    image = gc.input("x", given.shape).moveaxis(-1, 1 if channels_last else -1)
    found = gc.compile(gc.conv2d(image, weight, padding=3, groups=35), "cpu")(given)
    np.testing.assert_array_equal(
        found, torch.conv2d(torch.tensor(x), torch.tensor(weight), padding=3, groups=35)
    )


@pytest.mark.parametrize(("groups", "stride", "dilation"), [(1, 2, 1), (2, 3, 2), (4, 1, 2), (4, 2, 1)])
def test_the_gradient_of_a_convolution_s_image(device, groups, stride, dilation, rng):
    x, weight = (
        rng.integers(9, size=shape).astype("float32") for shape in [(2, 4, 12, 31), (4, 4 // groups, 4, 3)]
    )
    options, leaf = (None, stride, (2, 1), dilation, groups), torch.tensor(x, requires_grad=True)
    (expected,) = torch.autograd.grad((torch.conv2d(leaf, torch.tensor(weight), *options) ** 2).sum(), leaf)
    image = gc.input("x", (2, 4, "h", "w"))
    program = gc.compile(gc.grad((gc.conv2d(image, weight, *options) ** 2).sum(), image), device)
    np.testing.assert_array_equal(program(x), expected)


def test_a_product_is_stored_down_its_columns(monkeypatch, rng):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    a, b = gc.input("a", ("m", "k")), gc.input("b", ("k", "n"))
    program = gc.compile((a @ b).T + 1, "cpu", threads=3)
    for m, k, n in [(1, 5, 300), (1, 300, 2100), (7, 0, 3), (301, 9, 67), (50, 2100, 130)]:
        a, b = (rng.integers(9, size=shape).astype("float32") for shape in [(m, k), (k, n)])
        np.testing.assert_array_equal(program(a, b), (a @ b).T + 1)


def test_a_filter_may_be_a_constant():
    program = gc.compile(gc.conv2d(gc.input("x", ("n", 1, 8, 8)), gc.full((2, 1, 3, 3), 0.5)), "cpu")
    np.testing.assert_array_equal(program(np.ones((2, 1, 8, 8), "float32")), np.full((2, 2, 6, 6), 4.5))


def test_a_running_sum_down_the_columns_is_one_kernel(device, rng):
    x = rng.integers(99, size=(5, 3, 70))
    program = gc.compile(gc.input("x", ("n", 3, "m"), "int64").cumsum(0) * 2, device)
    np.testing.assert_array_equal(program(x), x.cumsum(0) * 2)
    assert device != "cpu" or program.stats.kernels == 1


def test_columns_in_runs_that_straddle_panels_are_packed_whole(monkeypatch, rng):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)
    program = gc.compile(
        gc.einsum("mk,bkn->mbn", gc.input("a", (40, "k")), gc.input("b", ("b", "k", "n"))), "cpu"
    )
    for batch, k, n in [(1, 3, 1), (9, 300, 21), (3, 5, 149)]:
        a, b = (rng.integers(9, size=shape).astype("float32") for shape in [(40, k), (batch, k, n)])
        np.testing.assert_array_equal(program(a, b), np.einsum("mk,bkn->mbn", a, b))


@pytest.fixture
def checked(monkeypatch):
    monkeypatch.setattr("graphc.backends.checked.enabled", True)


def whole_numbers(rng, *shape):
    """Their sums are exact in any order."""
    return rng.integers(-4, 5, shape).astype("float32")


def assert_like_pytorch(text, x, *weights, device="cpu"):
    """The result and the gradient of `x`."""
    image, leaf = gc.input("x", x.shape), torch.tensor(x, requires_grad=True)
    y = eval(text, {"F": gc.nn.functional, "x": image, "w": weights})
    expected = eval(text, {"F": torch.nn.functional, "x": leaf, "w": list(map(torch.tensor, weights))})
    given = np.arange(expected.numel(), dtype="float32").reshape(expected.shape) % 7
    expected.backward(torch.tensor(given))
    found, gradient = gc.compile((y, gc.grad((y * given).sum(), image)), device)(x)
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("offset", [-3, 0, 70])
def test_wide_triangles_hide_what_lies_outside_them(offset, checked, rng):
    x = gc.input("x", (2, "m", "n"))
    program = gc.compile((gc.tril(x, offset), gc.triu(x, offset)), "cpu", threads=2)
    for x in (
        rng.choice(np.float32([1, 2, np.nan]), (2, *shape)) for shape in [(1, 1), (9, 3001), (130, 97)]
    ):
        np.testing.assert_array_equal(program(x), [np.tril(x, offset), np.triu(x, offset)])


@pytest.mark.parametrize("channels", [1, 8, 11])
def test_blocks_of_rows_take_the_gradient_of_resizing(channels, checked, rng):
    assert_like_pytorch("F.interpolate(x, scale_factor=1.5)", whole_numbers(rng, 1, channels, 7, 23))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("factors", [(0.5, 0.25), (0.125, 0.5)], ids=str)
def test_shrinking_by_a_power_of_two_takes_evenly_spaced_pixels(device, mode, factors, rng):
    x = whole_numbers(rng, 1, 2, 19, 39)
    assert_like_pytorch(f"F.interpolate(x, scale_factor={factors}, mode='{mode}')", x, device=device)


def test_a_fold_down_the_columns_may_be_stored_transposed(checked, rng):
    x = rng.permutation(256 * 45).reshape(256, 45).astype("float64")
    found = gc.compile(gc.topk(gc.input("x", x.shape, "float64"), 2, axis=0).values, "cpu")(x)
    np.testing.assert_array_equal(found, np.sort(x, 0)[:-3:-1])


@pytest.mark.parametrize("width", [5, 13, 35, 70, 300])
@pytest.mark.parametrize(
    "pool",
    ["max_pool2d(x, 3, 2, 1)", "avg_pool2d(x, 3, 3, 1)", "max_pool2d(x, 5, 2, 2)", "avg_pool2d(x, 5, 5, 2)"],
)
def test_strided_pools_are_right_up_to_the_edges(pool, width, checked, rng):
    assert_like_pytorch(f"F.{pool}", rng.standard_normal((2, 3, 8, width), "float32"))


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_long_uneven_bins_overlap_as_in_pytorch(device, kind, rng):
    x = rng.standard_normal((2, 3, 5, 230), "float32")
    assert_like_pytorch(f"F.adaptive_{kind}_pool2d(x, (2, 7))", x, device=device)


@pytest.mark.parametrize(
    ("text", "image", "weight"),
    [
        ("conv2d(x, *w, stride=2, groups=4)", (2, 8, 15, 17), (76, 2, 7, 7)),
        ("conv2d(x, *w, padding=1, groups=2)", (2, 24, 6, 7), (64, 12, 3, 3)),
        ("conv3d(x, *w, stride=2, padding=2, dilation=2, groups=2)", (2, 4, 7, 8, 22), (8, 2, 5, 5, 5)),
        ("conv3d(x, *w)", (2, 3, 4, 9, 5), (28, 3, 1, 1, 1)),
        ("conv2d(x, *w)", (1, 5, 4, 102), (20, 5, 2, 2)),
        ("conv2d(x, *w, padding=1, groups=3)", (2, 3, 5, 35), (3, 1, 3, 3)),
        ("conv3d(x, *w, padding=1, groups=2)", (1, 4, 3, 4, 22), (36, 2, 3, 3, 3)),
        ("conv2d(x, *w, padding=1).relu()", (2, 7, 9, 18), (16, 7, 3, 3)),
        ("conv2d(x, *w, stride=2, dilation=2, groups=2)", (1, 6, 9, 45), (128, 3, 3, 3)),
        ("conv2d(x, *w, dilation=2, groups=2)", (1, 10, 7, 9), (6, 5, 3, 3)),
        ("conv3d(x, *w, stride=2, groups=4)", (1, 64, 5, 7, 25), (16, 16, 3, 3, 3)),
        ("conv3d(x, *w, stride=2)", (2, 70, 8, 7, 10), (16, 70, 3, 3, 3)),
        ("conv_transpose2d(x, *w, stride=2)", (1, 6, 5, 43), (6, 8, 5, 5)),
        ("conv_transpose2d(x, *w, stride=2, padding=1)", (2, 6, 5, 43), (6, 3, 2, 2)),
        ("conv_transpose2d(x, *w, stride=3, padding=2, output_padding=1)", (1, 4, 9, 20), (4, 2, 3, 3)),
        ("conv_transpose3d(x, *w, stride=2, padding=1)", (2, 9, 4, 5, 6), (9, 32, 3, 3, 3)),
        ("conv_transpose1d(F.conv_transpose1d(x, *w, stride=2), *w, stride=3)", (2, 4, 33), (4, 4, 5)),
    ],
)
def test_convolutions_with_few_channels_or_short_rows(text, image, weight, checked, rng):
    assert_like_pytorch(f"F.{text}", whole_numbers(rng, *image), whole_numbers(rng, *weight))


@pytest.mark.parametrize(
    "options",
    ["dilation=3", "stride=2, padding=1, dilation=3, groups=2", "stride=3, output_padding=2, dilation=2"],
)
@pytest.mark.parametrize("filters", [3, 19])
def test_a_transposed_convolution_that_is_mostly_margin(device, options, filters, rng):
    x, weight = whole_numbers(rng, 2, 64, 4, 5), whole_numbers(rng, 64, filters, 4, 3)
    assert_like_pytorch(f"F.conv_transpose2d(x, *w, {options})", x, weight, device=device)


@pytest.mark.parametrize("shape", [(4, 14, 45), (3, 7, 130)])
def test_axes_are_reversed_into_short_runs(shape, checked, rng):
    x = rng.standard_normal(shape, "float32")
    np.testing.assert_array_equal(gc.compile(gc.input("x", shape).transpose(2, 1, 0), "cpu")(x), x.T)


def test_a_shallow_product_is_stored_down_its_columns(checked, rng):
    a, b = whole_numbers(rng, 70, 5), whole_numbers(rng, 5, 101)
    program = gc.compile((gc.input("a", a.shape) @ gc.input("b", b.shape)).T + 1, "cpu")
    np.testing.assert_array_equal(program(a, b), (a @ b).T + 1)


def test_the_gradient_of_a_maximum_down_short_columns(checked, rng):
    assert_like_pytorch("F.adaptive_max_pool2d(x, (4, 37))", rng.standard_normal((1, 3, 22, 37), "float32"))


@pytest.mark.parametrize("rows", [2, 5, 12])
def test_a_few_rows_meet_a_transposed_matrix_in_place(rows, checked, rng):
    a, b = gc.input("a", (3, rows, "k")), gc.input("b", (3, "n", "k"))
    program = gc.compile((a @ b.mT + 1, b @ a.mT), "cpu", threads=2)
    for n, k in [(1, 1), (7, 0), (25, 100), (50, 2100)]:
        a, b = whole_numbers(rng, 3, rows, k), whole_numbers(rng, 3, n, k)
        found, transposed = program(a, b)
        np.testing.assert_array_equal(found, a @ b.mT + 1)
        np.testing.assert_array_equal(transposed, b @ a.mT)


@pytest.mark.parametrize("small", [13, 40, 64])
def test_the_smaller_side_of_a_product_is_the_one_to_be_transposed(small, checked, rng):
    a, b = whole_numbers(rng, 2, small, 300), whole_numbers(rng, 2, 333, 300)
    x, y = gc.input("x", a.shape), gc.input("y", b.shape)
    np.testing.assert_array_equal(gc.compile(x @ y.mT + 1, "cpu")(a, b), a @ b.mT + 1)
    x, y = gc.input("x", a.mT.shape), gc.input("y", b.mT.shape)
    np.testing.assert_array_equal(gc.compile(y.mT @ x, "cpu")(x=a.mT.copy(), y=b.mT.copy()), b @ a.mT)


def test_a_large_product_of_few_terms_takes_few_rows_at_a_time(rng):
    a, b = whole_numbers(rng, 2100, 3), whole_numbers(rng, 3, 2100)
    program = gc.compile(gc.input("a", ("m", 3)) @ gc.input("b", (3, "n")), "cpu", threads=2)
    np.testing.assert_array_equal(program(a, b), a @ b)


def test_a_transposed_matrix_meets_a_few_columns_in_place(checked, rng):
    program = gc.compile(gc.input("a", (200, "m")).T @ gc.input("b", (200, 5)), "cpu", threads=2)
    for a, b in ((whole_numbers(rng, 200, m), whole_numbers(rng, 200, 5)) for m in (0, 1, 33, 700)):
        np.testing.assert_array_equal(program(a, b), a.T @ b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_value_from_several_loads_is_transposed_once(dtype, checked, rng):
    a, b = (gc.input(name, (2, "m", "n", "c"), dtype) for name in "ab")
    program = gc.compile(gc.concat([a, a * b], 2).moveaxis(-1, 1), "cpu", threads=2)
    for shape in [(1, 1, 1), (3, 0, 2), (5, 7, 19), (9, 31, 130)]:
        a, b = rng.standard_normal((2, 2, *shape)).astype(dtype)
        np.testing.assert_array_equal(program(a, b), np.moveaxis(np.concatenate([a, a * b], 2), -1, 1))


def test_exp_has_the_same_bits_in_long_vectors_as_in_short_ones(rng):
    special = [-np.inf, -3e38, -1e30, -105, -104, 88.7, 89, 3e38, np.inf, np.nan]
    x = np.float32([*special, *rng.uniform(-110, 95, 4086)])
    found = gc.compile(gc.exp(gc.input("x", x.shape)), "cpu")(x)
    short = gc.compile(gc.exp(gc.input("x", (4,))), "cpu")
    np.testing.assert_array_equal(found, np.concatenate([short(part) for part in x.reshape(-1, 4)]))
    np.testing.assert_allclose(found, torch.tensor(x).double().exp().float(), rtol=3e-7, atol=3e-45)


def test_a_few_rows_of_a_table_add_up_in_float64(device, rng):
    table, terms = (rng.standard_normal(shape, "float32") for shape in [(9000, 5), (2, 300, 5)])
    rows = rng.choice([0, 0, 0, -1, *range(0, 9000, 500)], (2, 300))
    expected = table.astype("float64")
    np.add.at(expected, rows, terms)
    added = gc.input("table", table.shape).at[gc.input("rows", rows.shape, "int64")].add(terms)
    np.testing.assert_array_equal(gc.compile(added, device)(table, rows), expected.astype("float32"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arctan_is_exact_on_both_sides_of_each_reduction(device, dtype):
    x = np.concatenate([np.linspace(-4, 4, 8001), np.geomspace(1e-30, 1e30, 99), [np.inf, -np.inf]]).astype(
        dtype
    )
    found = gc.compile(gc.arctan(gc.input("x", x.shape, dtype)), device)(x)
    np.testing.assert_array_max_ulp(found, np.arctan(x.astype("float64")).astype(dtype), 3)


@pytest.mark.parametrize("flipped", [(2,), (2, 3), (0, 3)])
def test_flipped_filters_are_transposed(flipped, checked, rng):
    program = gc.compile(gc.flip(gc.input("w", (70, "n", 3, 5)), flipped).transpose(1, 2, 3, 0) + 1, "cpu")
    for w in (whole_numbers(rng, 70, n, 3, 5) for n in (0, 1, 19)):
        np.testing.assert_array_equal(program(w), np.flip(w, flipped).transpose(1, 2, 3, 0) + 1)


def test_rows_in_groups_are_all_summed_whatever_the_threads(checked, rng):
    total = gc.input("x", ("m", 9000)).sum(1)
    for threads, rows in [(2, 7), (2, 9), (3, 13), (3, 50)]:
        x = whole_numbers(rng, rows, 9000)
        np.testing.assert_array_equal(gc.compile(total, "cpu", threads=threads)(x), x.sum(1))


def test_a_last_panel_may_have_any_width(checked, rng):
    program = gc.compile(gc.input("a", (15, 300)) @ gc.input("b", (300, "n")), "cpu")
    a = whole_numbers(rng, 15, 300)
    for b in (whole_numbers(rng, 300, 64 + n) for n in (1, 8, 9, 16, 17, 32, 33, 48, 49, 63)):
        np.testing.assert_array_equal(program(a, b), a @ b)


@pytest.mark.parametrize("most", [7, 15, 31, 43, 64])
def test_a_product_s_columns_may_be_dynamic_but_never_fill_a_panel(most, checked, rng):
    program = gc.compile(gc.input("a", (40, 70)) @ gc.input("b", (70, "n"))[:, :most], "cpu")
    a = whole_numbers(rng, 40, 70)
    for b in (whole_numbers(rng, 70, n) for n in (2, most - 1, 90)):
        np.testing.assert_array_equal(program(a, b), a @ b[:, :most])


@pytest.mark.parametrize(("groups", "filters"), [(1, 5), (2, 3), (4, 1), (4, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"stride": 3, "output_padding": 2},
        {"padding": 2, "dilation": 2, "output_padding": 1},
    ],
)
def test_a_transposed_convolution_has_gradients_of_two_orders_at_every_size(groups, filters, options, rng):
    def gradients(lib, grad, x, w):
        y = lib.nn.functional.conv_transpose2d(x, w, groups=groups, **options)
        first = grad((y * y).sum(), [x, w])
        return [*first, *grad(sum((part * part).sum() for part in first), [x, w])]

    shape = (4, filters, 3, 2)
    inputs = gc.input("x", ("n", 4, "h", "w"), "float64"), gc.input("weight", shape, "float64")
    program = gc.compile(gradients(gc, gc.grad, *inputs), "cpu")
    for image in [(1, 4, 2, 3), (2, 4, 5, 19)]:
        x, w = rng.standard_normal(image), rng.standard_normal(shape)
        leaves = (torch.tensor(array, requires_grad=True) for array in (x, w))
        expected = gradients(torch, partial(torch.autograd.grad, create_graph=True), *leaves)
        for own, theirs in zip(program(x, w), expected):
            np.testing.assert_allclose(own, theirs.detach(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("shape", [(1, 3, 150, 75), (1, 1, 19, 4500)])
@pytest.mark.parametrize("pool", ["max_pool2d(x, 3, 2, 1)", "avg_pool2d(x, (1, 5), (2, 1), (0, 2))"])
def test_padded_pools_go_down_strips_of_their_planes(pool, shape, checked, rng):
    assert_like_pytorch(f"F.{pool}", rng.standard_normal(shape, "float32"))


@pytest.mark.parametrize(("channels", "filters", "side"), [(16, 32, 9), (34, 70, 7), (5, 130, 19)])
def test_each_side_of_a_filter_s_gradient_is_packed_in_its_own_runs(channels, filters, side, checked, rng):
    x, weight = whole_numbers(rng, 7, channels, side, side + 1), whole_numbers(rng, filters, channels, 3, 3)
    g, leaf = whole_numbers(rng, 7, filters, side, side + 1), torch.tensor(weight, requires_grad=True)
    torch.conv2d(torch.tensor(x), leaf, padding=1).backward(torch.tensor(g))
    image, given, own = (
        gc.input("x", ("n", *x.shape[1:])),
        gc.input("g", ("n", *g.shape[1:])),
        gc.tensor(weight),
    )
    program = gc.compile(gc.grad((gc.conv2d(image, own, padding=1) * given).sum(), own), "cpu")
    np.testing.assert_array_equal(program(x, g), leaf.grad)


def test_a_transposed_convolution_s_groups_may_have_a_dynamic_size(rng):
    x, weight = whole_numbers(rng, 2, 6, 5, 7), whole_numbers(rng, 6, 4, 3, 3)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, weight)]
    torch.conv_transpose2d(*leaves, stride=2, groups=2).square().sum().backward()
    gradients = gc.grad(lambda *both: (gc.conv_transpose2d(*both, stride=2, groups=2) ** 2).sum(), (0, 1))
    for found, leaf in zip(gc.jit(gradients)(x, weight), leaves):
        np.testing.assert_array_equal(found, leaf.grad)


def test_a_convolution_s_channels_may_be_windows_themselves(rng):
    x, weight = (torch.tensor(whole_numbers(rng, *shape)) for shape in [(2, 10, 9), (24, 4, 3, 3)])

    def convolve(x):
        return torch.conv2d(x.unfold(1, 4, 2), weight)

    np.testing.assert_array_equal(torch.compile(convolve, backend="graphc")(x), convolve(x))


@pytest.mark.parametrize(
    "pool", ["max_pool2d(x, 13, 13, 6)", "avg_pool2d(x, 5, 2, 2)", "max_pool3d(x, 3, 2, 1)"]
)
def test_a_strided_pool_is_padded_between_its_folds(pool, device, rng):
    assert_like_pytorch(f"F.{pool}", rng.standard_normal((2, 5, 27, 28), "float32") - 3, device=device)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("step", [2, 3, 6])
def test_a_strided_write_leaves_what_lies_between(step, dtype, checked, rng):
    base, values = (
        gc.input("base", (3, gc.dim("n") * step - step + 2), dtype),
        gc.input("values", (3, "n"), dtype),
    )
    program = gc.compile(base.at[:, 1::step].set(values + 1), "cpu")
    for n in (1, 5, 32, 77):
        expected, new = (whole_numbers(rng, 3, size).astype(dtype) for size in (n * step - step + 2, n))
        found = program(expected, new)
        expected[:, 1::step] = new + 1
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", ["float16", gc.bfloat16])
def test_the_sign_of_every_16_bit_float_is_changed_alone(device, dtype):
    bits, x = np.arange(1 << 16, dtype="uint16"), gc.input("x", ("n",), dtype)
    with np.errstate(invalid="ignore"):
        wide = bits.view(dtype).astype("float32")
    for found, expected in zip(gc.compile((abs(x), -x), device)(bits.view(dtype)), (abs(wide), -wide)):
        numbers = ~np.isnan(wide)
        assert np.isnan(found[~numbers].astype("float32")).all()
        assert found[numbers].astype("float32").tobytes() == expected[numbers].tobytes()


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    "text",
    [
        "lib.pad(x, [(1, 0), (2, 1), (3, 70)], constant_values=1)",
        "lib.roll(x, (1, -3), (0, 2))",
        "lib.concat([x[..., 5:], x[:, ::-1], x[..., :1]], 2)",
        "lib.stack([x, x[::-1]], 1)",
        "lib.tril(x)",
        "lib.triu(lib.roll(x, 9, 2))",
    ],
)
def test_long_runs_are_copied_whole(text, dtype, checked, rng):
    program = gc.compile(eval(text, {"lib": gc, "x": gc.input("x", (3, "n", 2601), dtype)}), "cpu", threads=3)
    assert "memmove" in program.explain(source=0)
    for x in (whole_numbers(rng, 3, n, 2601).astype(dtype) for n in (0, 1, 29)):
        np.testing.assert_array_equal(program(x), eval(text, {"lib": np, "x": x}))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int16"])
def test_long_runs_may_hold_work_and_their_own_places(dtype, rng):
    def formula(lib, x):
        joined = lib.concat([x + x[:, :1], lib.zeros((x.shape[0], 7), x.dtype), x * x], axis=1)
        places = lib.arange(joined.shape[1])
        return joined, lib.where(places < 100, places, places * joined.astype("int64"))

    x = rng.integers(-9, 9, (5, 1500)).astype(gc.bfloat16 if dtype == "bfloat16" else dtype)
    for found, expected in zip(formula(gc, gc.input("x", ("n", 1500), dtype)), formula(np, x)):
        np.testing.assert_array_equal(gc.compile(found, "cpu")(x), expected)


@pytest.mark.parametrize("length", [1, 10, 130, 700, 2049])
def test_blocks_of_short_rows_give_each_row_its_own_bits(length, rng):
    x = gc.input("x", ("rows", "length"))
    program, rows = gc.compile((x.softmax(1), x.var(1)), "cpu"), rng.standard_normal((37, length), "float32")
    rows[3, 0], rows[20, -1] = np.nan, np.inf
    softmax, variance = program(rows)
    np.testing.assert_allclose(softmax, torch.tensor(rows).softmax(1), rtol=1e-5)
    alone = zip(*(program(row[None]) for row in rows))
    for together, parts in zip((softmax, variance), alone):
        np.testing.assert_array_equal(together, np.concat(parts))


@pytest.mark.parametrize("rank", [2, 3])
def test_adding_at_a_grid_leaves_other_places_as_they_are(device, rank, rng):
    table = np.full((*(2, 3, 5, 4)[: rank + 1], 2), -0.0, "float32")
    places = [
        gc.input(f"at{axis}", (f"n{axis}",) + (1,) * (rank - axis - 1), "int64") for axis in range(rank)
    ]
    values = gc.input("values", (2, *(at.shape[0] for at in places), 2))
    program = gc.compile(gc.tensor(table).at[(slice(None), *places)].add(values), device)
    assert "scatter_axis_by_axis" in program.explain()
    for counts in [(7, 6, 3), (0, 2, 2), (300, 1, 2), (1, 0, 1)]:
        given = np.ix_(*(rng.integers(-1, 1, count) for count in counts[:rank]))
        terms, expected = rng.integers(1, 9, (2, *counts[:rank], 2)).astype("float32"), table.copy()
        np.add.at(expected, (slice(None), *given), terms)
        fed = {f"at{axis}": at.reshape(at.shape[axis:]) for axis, at in enumerate(given)}
        assert program(fed, values=terms).tobytes() == expected.tobytes()
