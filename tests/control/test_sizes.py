import gc as collector
import itertools
import re
import sys
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.backends import checked
from graphc.ir import retention
from graphc.schedule.kernels import Serial, extent
from graphc.symbolic import Evaluator, largest, smallest
from graphc.symbolic.extremes import upper_bound

VECTORS = [
    np.array(x, "float32") for x in ([3, -1, 2, 2, 0, -5, 3], [], [4], [-1, -2], np.arange(300) % 7 - 3)
]


def vector():
    return gc.input("x", ("n",))


def integer(name="k"):
    return gc.input(name, (), "int64")


def assert_all_equal(found, wanted):
    for own, other in zip(found, wanted, strict=True):
        assert own.shape == np.shape(other)
        assert_array_equal(own, other)


def next_line():
    return f"test_sizes.py:{sys._getframe(1).f_lineno + 1}"


@pytest.mark.parametrize(
    ("device", "optimize"), [("reference", True), ("cpu", False), ("cpu", True), ("opencl", True)]
)
def test_masks_select_as_numpys_do(device, optimize, rng, monkeypatch):
    monkeypatch.setattr(checked, "enabled", True)

    def selections(x):
        rows, plane = x[:, 0, 0] > 0, x[0] > 0
        return (
            x[x > 0],
            x[rows],
            x[:, plane],
            x[rows, 1:, 2],
            x[..., x[0, 0] > 0],
            x[0, :, x[0, 0] > 0],
            x[x[0, 0, 0] > 0],
        )

    program = gc.compile(selections(gc.input("x", ("a", "b", 3))), device, optimize)
    for x in (rng.standard_normal((4, 5, 3), "float32"), np.ones((1, 1, 3)), -np.ones((2, 3, 3))):
        assert_all_equal(program(x=x), selections(x))


def test_a_mask_takes_a_value_for_each_place(device):
    x = vector()
    program = gc.compile([x.at[x > 0].set(x[x > 0].cumsum()), x.at[x > 0].add(x.at[x > 0].get())], device)
    for values in VECTORS:
        wanted = values.copy()
        wanted[values > 0] = values[values > 0].cumsum()
        assert_all_equal(program(x=values), [wanted, values + values.clip(0)])


def test_nonzero_gives_indices_for_each_axis(device, rng):
    program = gc.compile(gc.nonzero(gc.input("x", ("a", 2, "b"))), device)
    for shape in ((3, 2, 4), (0, 2, 3), (2, 2, 0), (40, 2, 90)):
        x = rng.choice([0, -0.0, 1, np.nan], shape)
        assert_all_equal(program(x=x), np.nonzero(x))


def test_unique_agrees_with_numpy(device, rng):
    program = gc.compile(gc.unique(vector(), True, True, True), device)
    for x in (*VECTORS, np.array([np.nan, 0, -0.0, np.inf, np.nan, -np.inf], "float32")):
        assert_all_equal(program(x=x), np.unique(x, True, True, True))
    table = rng.integers(0, 2, (3, 20))
    for axis in (None, 1):
        found = gc.retrieve(*gc.unique(table, True, True, True, axis), device=device)
        assert_all_equal(found, np.unique(table, True, True, True, axis))
    assert_array_equal(gc.unique(table > 0).numpy(device=device), [False, True])


@pytest.mark.parametrize(
    ("device", "step"), [*itertools.product(("reference", "cpu"), (1, -1, 2, -3)), ("opencl", -3)]
)
def test_computed_bounds_are_clamped_as_numpys_are(device, step, monkeypatch):
    monkeypatch.setattr(checked, "enabled", True)

    def slices(x, a, b):
        return x[a:b:step], x[a::step], x[:b:step], x[a:-2:step], x[1:b:step]

    program = gc.compile(slices(vector(), integer("a"), integer("b")), device)
    for size, a, b in itertools.product((0, 5), *[(-(2**63), -5, -1, 0, 2, 5, 2**63 - 1)] * 2):
        x = np.arange(size, dtype="float32")
        assert_all_equal(program(x=x, a=a, b=b), slices(x, a, b))


def test_arange_takes_computed_bounds(device):
    a, b, c = map(integer, "abc")
    program = gc.compile([gc.arange(b), gc.arange(a, b, c), gc.arange(a, b, 0.25)], device)
    for a, b, c in ((0, 5, 1), (-3, 8, 4), (7, -2, -3), (2, 2, 1)):
        assert_all_equal(program(a=a, b=b, c=c), [np.arange(b), np.arange(a, b, c), np.arange(a, b, 0.25)])
    with pytest.raises(gc.ShapeError, match="the step is 0"):
        program(a=0, b=3, c=0)


def test_repeat_takes_a_count_for_each_element(device):
    x, counts = gc.input("x", (2, "n")), gc.input("counts", ("n",), "int32")
    program = gc.compile([gc.repeat(x, counts, 1), gc.repeat(x, counts.sum(), 0)], device)
    for counts in ([0, 2, 0, 0, 3, 1, 0], [0, 0], [4], []):
        x, counts = np.arange(2 * len(counts)).reshape(2, -1), np.array(counts, "int32")
        assert_all_equal(
            program(x=x, counts=counts), [np.repeat(x, counts, 1), np.repeat(x, counts.sum(), 0)]
        )
    known = gc.repeat(gc.arange(3), [2, 0, 1])
    assert known.shape == (3,) and known.numpy(device=device).tolist() == [0, 0, 2]


def test_shapes_take_computed_sizes(device):
    def shaped(lib, x, k, shape):
        return [
            x.reshape(k, -1),
            x.reshape(shape),
            lib.zeros((k, 2)),
            lib.full(shape, k),
            lib.broadcast_to(x, (k, 12)),
            lib.pad(x, (k, 1)),
            x[::k],
            *lib.split(x, [-k]),
            lib.tril(x.reshape(3, 4), -k),
        ]

    x, k, values = gc.input("x", (12,)), integer(), np.arange(12, dtype="float32")
    program = gc.compile([gc.topk(x, k).values, *shaped(gc, x, k, gc.input("shape", (2,), "int32"))], device)
    for k, shape in ((1, [3, 4]), (4, [12, 1])):
        assert_all_equal(
            program(x=values, k=k, shape=shape), [values[::-1][:k], *shaped(np, values, k, shape)]
        )


def test_later_ops_treat_the_size_as_any_dim(device, rng):
    def model(lib, x, w):
        keep = x[:, 0] > 0
        rows = x[keep] @ w + x[:, :1][keep]
        scores = lib.softmax(rows @ rows.T, -1) @ rows
        return (scores[scores > 0] ** 2).mean() + lib.concat([rows, x])[1:].sum() / rows.shape[0]

    x, w = gc.input("x", ("n", 4)), gc.input("w", (4, 4))
    loss = model(gc, x, w)
    first = gc.grad(loss, [x, w])
    program = gc.compile([loss, *first, gc.grad((first[0] ** 2).sum(), w)], device)
    for size in (6, 31):
        x, w = (
            torch.tensor(rng.standard_normal(s, "float32") / 2, requires_grad=True)
            for s in ((size, 4), (4, 4))
        )
        first = torch.autograd.grad(loss := model(torch, x, w), [x, w], create_graph=True)
        wanted = [loss, *first, *torch.autograd.grad((first[0] ** 2).sum(), w)]
        for own, other in zip(program(x=x.detach().numpy(), w=w.detach().numpy()), wanted):
            assert_allclose(own, other.detach(), rtol=1e-4, atol=1e-5)


def test_gradients_reach_what_was_repeated_cut_and_found_first(device):
    x, k = vector(), integer()
    losses = [gc.repeat(x, abs(x).astype("int32")).sum(), x[k : k + 2].sum(), gc.unique(x).sum()]
    found = gc.compile([gc.grad(loss, x) for loss in losses], device)(x=VECTORS[0], k=2)
    assert_all_equal(found, [abs(VECTORS[0]), [0, 0, 1, 1, 0, 0, 0], [1, 1, 1, 0, 1, 1, 0]])


def test_only_a_size_adds_a_sync_and_explain_shows_it(device):
    x, k = vector(), integer()
    line = next_line()
    kept, other = x[x > 0], (2 * x)[x > 0]
    assert kept.shape == other.shape
    for result, sizes in (
        (x.at[x > 0].set(0) + gc.tril(x[:, None] * x, k).sum(), 0),
        (x[k:], 1),
        (kept[kept > 2] + k, 2),
        (kept + other + k, 1),
    ):
        program = gc.compile(result, device)
        program(x=VECTORS[0], k=1)
        assert program.stats.syncs == 1 + sizes
        assert program.explain().count("adds a sync") == sizes
    assert re.search(f"read the size .*{line}", program.explain())


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_profile_counts_bytes_at_the_size_that_was_read(device):
    x = vector()
    program = gc.compile(gc.exp(x[x > 0])[:, None] * gc.arange(1000), device)
    few, many = (program.profile(x=np.arange(100) - first) for first in (98, 0))
    assert max(x.bytes for x in few.kernels) < 20_000 < 396_000 <= max(x.bytes for x in many.kernels)


def test_memory_is_bounded_where_the_size_is(device):
    x = vector()
    rest = x.shape[0] - x[x > 0].shape[0]
    program = gc.compile(gc.ones((rest, 1000)), device)
    assert (
        program.memory(n=50).total >= program.peak_memory(n=50) >= program(x=-np.ones(50)).nbytes == 200_000
    )
    unbounded = gc.compile(gc.ones(integer()), device)
    assert isinstance(unbounded.peak_memory(), gc.Dim)
    with pytest.raises(gc.UsageError, match="no bound"):
        unbounded.memory()


def test_upper_bounds_hold_for_formulas_that_fall_and_rise():
    n, k, j = map(gc.dim, "nkj")
    for size in (
        n - k,
        k * (n - k) + j,
        n // (k + 1) - (j - n) // (k + 2),
        largest(n - 2 * k, j) * smallest(3 - j, k - 2),
        n % (k + 1) - (k - j) // 3,
    ):
        bound = upper_bound(size, {k: n, j: k})
        for values in itertools.combinations_with_replacement(range(9), 3):
            assert Evaluator(dict(zip("jkn", values)))(size) <= Evaluator({"n": values[2]})(bound)
    assert upper_bound(n - k, {k: n}) == n


def test_a_bad_size_is_an_error_on_the_users_line(device):
    state, k = gc.tensor(0.0), integer() + 1
    line = next_line()
    ones = gc.ones(k)
    program = gc.compile(ones, device, updates={state: state + 1})
    with pytest.raises(gc.ShapeError, match=f"-2 as a size.*{line}"):
        program(k=-3)
    for huge in (2**40, 2**61, 2**62):
        with pytest.raises(gc.LimitError, match=line):
            program(k=huge)
    assert program(k=1).tolist() == [1, 1] and state.item() == 1

    counts = gc.input("counts", (4,), "int64")
    repeated = gc.compile(gc.repeat(counts, counts), device)
    with pytest.raises(gc.ShapeError, match=r"repeat.* -1 "):
        repeated(counts=[3, -1, 0, 0])
    with pytest.raises(gc.LimitError):
        repeated(counts=[2**62] * 4)


def test_errors_after_and_under_a_size_name_their_lines(device):
    x, k = vector(), integer()
    under = next_line()
    count = x[k].astype("int32")
    zeros = gc.zeros(count)
    after = next_line()
    program = gc.compile(zeros + gc.ones(3), device)
    with pytest.raises(gc.ShapeError, match=f"broadcast.*{after}"):
        program(x=[2], k=0)
    with pytest.raises(gc.IndexRangeError, match=under):
        program(x=[3], k=1)
    with pytest.raises(gc.IndexRangeError, match=under):
        program(x=[2], k=1)


def test_the_same_expression_is_compiled_once(device):
    def program():
        x = vector()
        return gc.compile(x[x > 0.125].reshape(2, -1) + gc.unique(x).sum(), device)

    first, second = program(), program()
    assert first._runner.compilation is second._runner.compilation


def test_a_dim_outlives_its_tensor():
    size = gc.unique([1, 1, 2]).shape[0]
    collector.collect()
    assert gc.ones(size).numpy().tolist() == [1, 1]


def test_dropped_tensors_free_their_data(device):
    x = gc.tensor(VECTORS[0])
    data = weakref.ref(x.storage.contents)
    assert gc.grad(x[x > 0][1:].sum(), x).numpy(device=device).sum() == 3
    del x
    collector.collect()
    collector.collect()  # the first has let go of the memos
    assert data() is None


def test_data_does_not_pile_up_between_collections(monkeypatch):
    monkeypatch.setattr(retention, "_BYTES_BETWEEN_COLLECTIONS", 4000)
    seen = []
    for _ in range(6):
        x = gc.tensor(np.ones(1000, "float32"))
        seen.append(weakref.ref(x.storage.contents))
        gc.nonzero(x)
    assert sum(data() is not None for data in seen) == 1


def test_a_size_is_a_scans_length(device):
    x = vector()
    product, partial = gc.scan(lambda c, row: (c * row, c), 1.0, x[x > 0])
    doubled, _ = gc.scan(lambda c, _: (2 * c, None), 1.0, length=(x < 0).sum())
    program = gc.compile([product, partial, doubled, gc.grad(product, x)], device)
    assert_all_equal(program(x=VECTORS[0]), [36, [1, 3, 6, 12], 4, [12, 0, 18, 18, 0, 0, 12]])
    assert_all_equal(program(x=[-1]), [1, [], 2, [0]])


def test_each_round_has_its_own_size(device, rng):
    def step(total, row):
        found = (row[row > total / 9] ** 2).sum()
        return total + found, found

    x = gc.input("x", ("t", 6))
    total, each = gc.scan(step, 0.0, x)
    program = gc.compile([total, each, gc.grad(total, x)], device)
    values = torch.tensor(rng.standard_normal((5, 6), "float32"), requires_grad=True)
    total, each = 0.0, []
    for row in values:
        total, found = step(total, row)
        each.append(found)
    for own, other in zip(
        program(x=values.detach().numpy()), [total, torch.stack(each), *torch.autograd.grad(total, values)]
    ):
        assert_allclose(own, other.detach(), rtol=1e-5)
    assert isinstance(program.peak_memory(t=5), int)


def test_a_body_uses_a_size_from_outside(device):
    x = vector()
    kept = x[x > 0]
    carried, _ = gc.scan(lambda c, _: (c * x[x > 0], None), kept, length=2)
    counted, _ = gc.scan(lambda c, _: (c + x[x > 0].sum() + gc.ones(kept.shape).sum(), None), 0.0, length=2)
    program = gc.compile([carried, counted, gc.grad(carried.sum() + counted, x)], device)
    values = VECTORS[0]
    assert_all_equal(program(x=values), [values[values > 0] ** 3, 28, (3 * values**2 + 2) * (values > 0)])


def test_a_while_loop_sizes_each_round(device):
    x = vector()
    cut = gc.while_loop(lambda c: x[x > c].sum() > 6, lambda c: c + gc.unique(x[x > c]).shape[0] / 4, -6.0)
    wanted, values = -6.0, VECTORS[0].clip(0)
    while values[values > wanted].sum() > 6:
        wanted += len(np.unique(values[values > wanted])) / 4
    assert gc.compile(cut, device)(x=values) == wanted


def test_a_size_in_a_branch_that_is_not_taken_cannot_fail(device):
    x, k = vector(), integer()
    result = gc.cond(k >= 0, lambda: gc.repeat(x, k).sum(), lambda: (x[x > 0] ** 2).sum())
    program = gc.compile([result, gc.grad(result, x)], device)
    assert_all_equal(program(x=[1, -3], k=2), [-4, [2, 2]])
    assert_all_equal(program(x=[2, -3], k=-1), [4, [4, 0]])


def test_a_branch_gives_a_result_of_a_computed_size(device):
    x, k = vector(), integer()
    result = gc.cond(k > 0, lambda: x[x > 0] * 2, lambda: -x[x > 0])
    program = gc.compile([result, gc.grad(result.sum(), x)], device)
    assert_all_equal(program(x=[1, -3, 2], k=1), [[2, 4], [2, 0, 2]])
    assert_all_equal(program(x=[1, -3, 2], k=0), [[-1, -2], [-1, 0, -1]])


def test_a_rounds_size_is_the_length_of_an_inner_scan():
    def step(total, row):
        return gc.scan(lambda a, value: (a / 2 + value, None), total, row[row > 0])[0], None

    x = gc.tensor([[-1.0, 0], [4, -2], [2, 1]])
    total, _ = gc.scan(step, 0.0, x)
    assert_all_equal(gc.retrieve(total, gc.grad(total, x)), [3, [[0, 0], [0.25, 0], [0.5, 1]]])


def test_a_size_counts_the_same_random_draw_that_it_selects_from():
    def step(carry, _):
        draw = gc.random.uniform((64,))
        kept = draw[draw > 0.5]
        return carry, (kept.min(), kept.shape[0] - (draw > 0.5).sum())

    least, missing = gc.retrieve(*gc.scan(step, 0.0, length=4)[1])
    assert len(set(least)) == 4 and least.min() > 0.5 and not missing.any()


def test_a_stack_cannot_have_the_size_of_a_round():
    with pytest.raises(gc.ShapeError, match="depends on the round's data"):
        gc.scan(lambda c, row: (c, row[row > 0]), 0.0, gc.input("x", (3, 4)))


def scatters_in_order(program):
    kernels = (launch.kernel for launch in program._runner.compilation.plan.launches)
    return [extent(x.inner) != 1 for x in kernels if isinstance(x, Serial) and x.term is None]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: gc.grad(gc.exp(x[x > 0]).sum(), x),
        lambda x: gc.grad(x.at[x > 0].set(gc.exp(x[x > 0])).sum(), x),
        lambda x: gc.grad(gc.exp(gc.unique(x)).sum() + gc.exp(gc.sort(x)[::2]).sum(), x),
        lambda x: gc.unique(x, return_inverse=True, return_counts=True),
        lambda x: gc.repeat(x, x.astype("int64")),
    ],
)
def test_distinct_indices_are_scattered_in_any_order_also_after_loading(build, tmp_path):
    program = gc.compile(build(vector()), "reference")
    program.save(tmp_path / "program.graphc")
    for own in program, gc.load(tmp_path / "program.graphc", "reference"):
        assert set(scatters_in_order(own)) == {False}


def test_a_mask_that_is_broadcast_beside_other_indices_may_name_a_place_twice(device):
    x, columns = gc.input("x", (3, 2)), gc.tensor([[1], [1]])
    program = gc.compile(gc.grad(x[x[:, 0] > 0, columns].sum(), x), device)
    assert True in scatters_in_order(program)
    assert program(x=[[1, 1], [-1, 1], [1, 1]]).tolist() == [[0, 2], [0, 0], [0, 2]]


def test_a_long_mask_is_packed_in_order(device, rng):
    x, values = vector(), rng.standard_normal(300_001).astype("float32")
    kept, slope = gc.compile([x[x > 0], gc.grad((x[x > 0] ** 2).sum(), x)], device)(x=values)
    assert_all_equal([kept, slope], [values[values > 0], 2 * values * (values > 0)])


def test_a_size_is_named_for_the_op_of_its_own_program():
    count = integer()
    earlier = gc.ones(count)
    program = gc.compile(gc.scan(lambda c, _: (c, c), 0.0, length=count), "reference")
    with pytest.raises(gc.ShapeError, match=r"^scan: the data gives -1"):
        program(k=-1)
    assert gc.compile(earlier, "reference")(k=2).tolist() == [1, 1]


def test_a_reshape_by_zero_names_its_line():
    line = next_line()
    program = gc.compile(vector().reshape(integer(), -1), "reference")
    with pytest.raises(gc.ShapeError, match=f"^reshape: .*divides by 0.*{line}"):
        program(x=[1, 2], k=0)


def test_the_length_of_a_selection_is_known_once_it_is_realized():
    x = gc.tensor([1, -2, 3])
    with pytest.raises(gc.ShapeError, match=r"realize\(\)"):
        len(x[x > 0])
    assert len(x[x > 0].realize()) == 2
