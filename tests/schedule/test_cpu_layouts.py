"""Where ops meet, the CPU lays values out so that its kernels need not gather them."""

from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.backends import checked
from graphc.backends.llvm import product
from graphc.schedule.kernels import FOLD, LOOKUP, Product, Serial, extent, loads_in, variables_under
from graphc.symbolic import linear_in, nominal

F = gc.nn.functional
SHAPE = (2, 32, 18, 20)


def weight(*shape):
    return gc.tensor(np.random.default_rng(sum(shape)).standard_normal(shape, "float32") / 8)


def conv(x, filters=32):
    return gc.relu(F.conv2d(x, weight(filters, x.shape[1], 3, 3), weight(filters), padding=1))


def doubled(x, mode="bilinear"):
    return F.interpolate(x, scale_factor=2, mode=mode)


def kernels_of(formula, shape, rng):
    """After checking its result."""
    y, x = formula(gc.input("x", shape)), rng.standard_normal(SHAPE, "float32")
    program = gc.compile(y, "cpu")
    assert gc.testing.nmse(gc.compile(y, "reference")(x), program(x)) < 1e-10
    return [launch.kernel for launch in program._runner.compilation.plan.launches]


def runs_along(roots, axis):
    steps = [linear_in(x["offset"], axis) if len(x.inputs) == 1 else None for x in loads_in(roots)]
    return set(steps) <= {0, 1} and nominal(axis.extent) >= 8


FOLDS = {
    "a norm of a transpose": lambda x: F.layer_norm(x.mT, (18,)),
    "a transposed norm": lambda x: F.layer_norm(x, (20,)).mT,
    "a sum over two layouts": lambda x: (conv(conv(x)) * x).sum((0, 2, 3)),
    "a softmax after resizing": lambda x: doubled(x).softmax(1),
    "a norm after repeating": lambda x: F.layer_norm(doubled(x, "nearest"), (40,)),
    "a norm after a pixel shuffle": lambda x: F.instance_norm(
        x.reshape(-1, 8, 2, 2, 18, 20).transpose(0, 1, 4, 2, 5, 3).reshape(-1, 8, 36, 40)
    ),
    "a norm after a transposed convolution": lambda x: F.group_norm(
        F.conv_transpose2d(x, weight(32, 24, 3, 3), weight(24), stride=2, padding=1), 2
    ),
    "a group norm between convolutions": lambda x: conv(gc.relu(F.group_norm(conv(x), 4))),
}


@pytest.mark.parametrize("shape", [SHAPE, ("n", *SHAPE[1:])])
@pytest.mark.parametrize("name", FOLDS)
def test_a_fold_has_an_axis_along_which_all_its_operands_run(name, shape, rng):
    folds = [x for x in kernels_of(FOLDS[name], shape, rng) if any(node.op is FOLD for node in x.nodes)]
    assert folds
    for kernel in folds:
        assert any(runs_along(kernel.roots, axes[-1]) for axes in (kernel.outer, kernel.inner))


def test_two_folds_share_one_transposed_copy(rng):
    def formula(x):
        turned = x.mT
        other = weight(*turned.shape)
        return (turned * other).sum(3).sum() + (turned + other).max((2, 3)).sum()

    copies = [x for x in kernels_of(formula, SHAPE, rng) if all(node.op is not FOLD for node in x.nodes)]
    assert len(copies) == 1


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_convolution_reads_joined_images_from_one_copy(mode, rng):
    def unet(x):
        skip = conv(x)
        return conv(gc.concat([doubled(conv(F.max_pool2d(skip, 2)), mode), skip], 1))

    last = kernels_of(unet, SHAPE, rng)[-1]
    assert len(loads_in([last.left])) == 1 and runs_along([last.left], last.inner[-1])


def test_a_bias_does_not_turn_an_epilogue(rng):
    kernels = kernels_of(lambda x: F.conv_transpose2d(x, weight(32, 24, 2, 2), weight(24), 2), SHAPE, rng)
    (kernel,) = (x for x in kernels if isinstance(x, Product))
    along = kernel.rows if product._goes_down(kernel) else kernel.columns
    assert linear_in(kernel.stores[0].place["offset"], along[-1]) == 2


def test_an_update_that_is_transposed_afterwards_reads_its_old_value(rng):
    old, x = rng.standard_normal((2, 150, 150), "float32")
    state, given = gc.tensor(old), gc.input("x", (150, 150))
    new = (given * given.sum(1, keepdims=True) + gc.tensor(x)).T + state
    gc.compile(given[0], "cpu", updates={state: new})(x)
    np.testing.assert_allclose(state.numpy(), (x * x.sum(1, keepdims=True) + x).T + old, atol=1e-4)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_reports_name_a_transposing_copy_and_its_line(in_a_loop, tmp_path):
    def step(x, _=None):
        return gc.softmax(x * x.T, 1), None

    x = gc.input("x", (256, 256))
    program = gc.compile(gc.scan(step, x, gc.arange(3))[0] if in_a_loop else step(x)[0], "cpu")
    line = f"{Path(__file__).name}:{step.__code__.co_firstlineno + 1}"
    assert f"[{line}]\n      copy\n" in program.explain()
    program.explain(html=tmp_path / "page.html")
    assert "copy" in (tmp_path / "page.html").read_text()
    assert len(program.to_networkx()) > 1
    assert in_a_loop or "copy" in str(program.profile(np.ones((256, 256), "float32")))


def test_a_small_part_of_a_dynamic_buffer_takes_little_memory():
    table, (a, b) = gc.input("table", ("n", 256)), (gc.input(name, (256, 256)) for name in "ab")
    assert gc.compile((table[:256].T * a * b).sum(1), "cpu").peak_memory(n=10**6) < 2**20
    rows, columns = (gc.input(name, (256,), "int64") for name in ("rows", "columns"))
    narrow = gc.input("narrow", ("n", 4))
    assert gc.compile(narrow.at[rows[:, None] % 9, columns].add(a), "cpu").peak_memory(n=10**6) < 2**26


@pytest.mark.parametrize(("axis", "kernels"), [(3, 3), (2, 1)])
def test_costly_work_joins_a_running_sum_only_down_the_columns(axis, kernels, rng):
    assert len(kernels_of(lambda x: gc.tanh(gc.tanh(x).cumsum(axis)), SHAPE, rng)) == kernels


@pytest.mark.parametrize("filters, groups", [(8, 1), (32, 32)])
def test_a_stride_and_a_dilation_with_a_common_factor_thin_the_image(filters, groups, rng):
    def formula(x):
        return F.conv2d(x, weight(filters, 32 // groups, 3, 3), None, (2, 4), (3, 2), 2, groups)

    kernels = kernels_of(formula, ("n", *SHAPE[1:]), rng)
    assert gc.input("x", ("n", 32, 12, 12)).size in [extent(x.axis_groups.get("outer", ())) for x in kernels]


@pytest.mark.parametrize("axis", [1, 3])
def test_a_scatter_along_an_axis_keeps_an_order_only_there(axis, rng):
    picks = rng.integers(18, size=SHAPE)
    kernels = kernels_of(lambda x: gc.grad((gc.take_along_axis(x, picks, axis) * x).sum(), x), SHAPE, rng)
    assert [extent(kernel.inner) for kernel in kernels if isinstance(kernel, Serial)] == [SHAPE[axis]]


@pytest.mark.parametrize("options", [(3, 1, 1), (3, 2, 1), (2, 1, 0), (4, 2, 2)])
@pytest.mark.parametrize("before", [abs, conv])
def test_neighbouring_maxima_keep_each_nan(before, options, rng):
    y, x = F.max_pool2d(before(gc.input("x", SHAPE)), *options), rng.standard_normal(SHAPE, "float32")
    x.flat[::1009] = np.nan
    np.testing.assert_allclose(gc.compile(y, "cpu")(x), gc.compile(y, "reference")(x), atol=1e-4)


NARROW = {
    "a softmax down columns": lambda x: x.softmax(0),
    "centring": lambda x: gc.tanh(x - x.mean(0)),
    "bytes": lambda x: (x * 20).astype("int8").astype("float32") / x[0] + x[:, ::-1].argmax(0),
    "halves": lambda x: gc.exp(x.astype("float16") * x[:, :1].astype("float16")).astype("float32"),
}


@pytest.mark.parametrize("width", [2, 3, 6])
@pytest.mark.parametrize("name", NARROW)
def test_a_few_long_columns_are_worked_on_as_planes(name, width, rng):
    y, x = NARROW[name](gc.input("x", (9001, width))), rng.standard_normal((9001, width), "float32")
    program = gc.compile(y, "cpu")
    assert gc.testing.nmse(gc.compile(y, "reference")(x), program(x)) < 1e-8
    for kernel in (launch.kernel for launch in program._runner.compilation.plan.launches):
        folds = [node for node in kernel.nodes if node.op is FOLD]
        assert not folds or runs_along(folds, kernel.inner[-1])


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("width, margins", [(3, (2, 1)), (70, (2, 0)), (70, (69, 40)), (700, (5, 3))])
def test_padding_a_row_with_its_own_values_gathers_nothing_along_it(mode, width, margins, rng):
    x, widths = rng.standard_normal((2, 9, width), "float32"), [(0, 0), (3, 11), margins]
    program = gc.compile(gc.pad(gc.input("x", ("n", "h", width)), widths, mode), "cpu")
    np.testing.assert_array_equal(program(x), np.pad(x, widths, mode))
    kernel = program._runner.compilation.plan.launches[-1].kernel
    assert all(linear_in(x["offset"], kernel.outer[-1]) is not None for x in loads_in(kernel.roots))
    assert kernel.outer[-1] not in variables_under(*(x for x in kernel.nodes if x.op is LOOKUP))


def test_a_padded_pick_of_one_column():
    x, at = gc.input("x", ("n", 1, 1)), gc.input("at", (), "int64")
    y = gc.pad(x[:, :, at], ((0, 0), (3, x.shape[0])), constant_values=1)
    values = np.arange(9, dtype="float32").reshape(9, 1, 1)
    expected = np.pad(values[:, 0], ((0, 0), (3, 9)), constant_values=1)
    np.testing.assert_array_equal(gc.compile(y, "cpu")(x=values, at=0), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int16", "int32"])
def test_a_last_vector_of_one_narrowed_value_stores_no_more(dtype, rng, monkeypatch):
    monkeypatch.setattr(checked, "enabled", True)
    x = rng.integers(1, 9, (1, 3, 8, 34)).astype("float32")
    sums = F.conv2d(gc.input("x", (1, 3, "h", 34)), gc.input("w", (1, 3, 2, 2)))
    y = (sums if dtype == "bfloat16" else sums.astype("int64") + 1).astype(dtype)
    values = {"x": x, "w": np.ones((1, 3, 2, 2), "float32")}
    np.testing.assert_array_equal(gc.compile(y, "cpu")(values), gc.compile(y, "reference")(values))


@pytest.mark.parametrize("shape", [(3, 100, 7), ("n", 100, 7), (3, 400, "w")])
def test_joining_blocks_of_short_rows_moves_each_at_once(shape, rng):
    def joined(lib, x):
        return lib.pad(lib.concat([x[:, 5:], x], 1), [(0, 0), (2, 1), (0, 0)])

    x = rng.standard_normal((3, shape[1], 7), "float32")
    program = gc.compile(joined(gc, gc.input("x", shape)), "cpu")
    np.testing.assert_array_equal(program(x), joined(np, x))
    assert "memmove" in program.explain(source=0)
