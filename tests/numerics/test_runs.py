"""The numerical contract's rules about whole runs: aliasing, bad indices, sizes and repeatability."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.tensors.indexing import embedding
from tests.slow import WITH_SLOW_CASES

both_ways = pytest.mark.parametrize("optimize", [True, False], ids=["optimized", "plain"])


@both_ways
def test_results_alias_neither_each_other_nor_the_callers_arrays(device, optimize):
    x, data = gc.input("x", ("n",)), np.array([1, 2], "float32")
    program = gc.compile([x + 1, x + 1, x], device, optimize)
    x.set(data)
    data += 10
    first, second = program(), program(x=data)
    first[1][:] = first[2][:] = second[2][:] = 0
    assert_array_equal([first[0], second[0], data, x.numpy()], [[2, 3], [12, 13], [11, 12], [1, 2]])


@both_ways
def test_updates_all_read_the_old_values(device, optimize, rng):
    data = rng.standard_normal((4, 1024, 1024), "float32")
    a, b, c, d = map(gc.tensor, data)
    step = gc.compile([a, c[0] + 1], device, optimize, updates={a: a.T, b: b + gc.flip(b), c: d, d: c})
    old_a, row = step()
    assert_array_equal(old_a, data[0])
    assert_array_equal(row, data[2, 0] + 1)
    for leaf, expected in zip((a, b, c, d), (data[0].T, data[1] + np.flip(data[1]), data[3], data[2])):
        assert_array_equal(leaf.numpy(), expected)


@both_ways
def test_an_index_out_of_range_raises_and_leaves_state_as_it_was(device, optimize):
    table, steps = gc.tensor([[1.0, 2.0], [3.0, 4.0]]), gc.tensor(0)
    row, target, token = (gc.input(name, (1,), "int64").set([0]) for name in ("row", "target", "token"))
    updates = {table: table.at[target].add(1), steps: steps + 1}
    step = gc.compile(table[row] + embedding(token, table), device, optimize, updates=updates)
    bad = [{name: [index]} for name in ("row", "target") for index in (2, -3, 2**32, 2**62, -(2**63))]
    for values in [*bad, {"token": [-1]}, {"token": [2]}]:
        with pytest.raises(gc.IndexRangeError, match="out of range"):
            step(values)
        assert (table.numpy().tolist(), steps.numpy().item()) == ([[1, 2], [3, 4]], 0)
    assert step(row=[-1], target=[-2]).tolist() == [[4, 6]]
    assert (table.numpy().tolist(), steps.numpy().item()) == ([[2, 3], [3, 4]], 1)


def test_one_compile_serves_sizes_zero_one_and_two(device, rng):
    x, y = gc.input("x", ("n", 4)), gc.input("y", ("m", 4))
    program = gc.compile([x.T @ y, gc.softmax(x, 0).sum(0), gc.attention(gc.ones((1, 4)), x * 0, y)], device)
    compilations = program.stats.compilations
    for n in (0, 1, 2):
        a, b = rng.uniform(1, 2, (2, n, 4)).astype("float32")
        product, total, attended = program(x=a, y=b)
        assert_allclose(product, a.T @ b, rtol=1e-6)
        assert_allclose(total, [min(n, 1)] * 4, rtol=1e-6)
        assert_allclose(attended[0], b.sum(0) / max(n, 1), rtol=1e-6)
    assert program.stats.compilations == compilations


def test_sizes_that_cannot_work_fail_before_launch(device):
    x, y = gc.input("x", ("n",)), gc.input("y", ("m",))
    program = gc.compile((x + y).max(), device)
    with pytest.raises(gc.ShapeError, match=r"add: .*m = 1, n = 3"):
        program(x=[1, 2, 3], y=[1])
    with pytest.raises(gc.ShapeError, match=r"max: .* is empty"):
        program(x=[], y=[])
    assert program(x=[1], y=[2]) == 3


def test_six_thousand_tensors_stack(device):
    parts = [gc.input(f"x{at}", (2,)).set([at, -at]) for at in range(6000)]
    assert_array_equal(gc.compile(gc.stack(parts), device)(), np.arange(6000)[:, None] * [1, -1])


@pytest.mark.parametrize("device", ["cpu", *["reference", "opencl"] * WITH_SLOW_CASES])
def test_a_chain_of_a_hundred_thousand_ops_runs(device):
    y = x = gc.input("x", ("n",), "int32")
    expected = data = np.array([1, 3, -5, 7, 11], "int32")
    for _ in range(50_000):
        y, expected = y * x + x, expected * data + data
    assert_array_equal(gc.compile(y, device)(x=data), expected)


def test_offsets_have_64_bits(device):
    x = gc.input("x", ("n",))
    size = x.shape[0]
    far_end = x.broadcast_to((size, size)).T.reshape(-1)[-size - 1 :: size]
    data = np.arange(70_001, dtype="float32")
    # The reference device stores every view, so it gets a size that fits in memory.
    data = data[:1001] if device == "reference" else data
    assert_array_equal(gc.compile(far_end, device)(x=data), data[-2:])


def encoder_block(rng):
    x, keep = gc.input("x", ("batch", "seq", 32)), gc.input("keep", ("batch", "seq"), "bool")
    batch, seq, _ = x.shape

    def linear(h, width):
        return h @ gc.tensor(rng.standard_normal((h.shape[-1], width), "float32") / 6)

    q, k, v = (linear(gc.layer_norm(x), 32).reshape(batch, seq, 2, 16).swapaxes(1, 2) for _ in range(3))
    h = x + linear(gc.attention(q, k, v, keep[:, None, None]).swapaxes(1, 2).reshape(batch, seq, 32), 32)
    h = h + linear(gc.gelu(linear(gc.layer_norm(h), 80)), 32)
    return h, gc.where(keep[..., None], h, 0).sum(1)


def test_the_same_inputs_and_seed_give_the_same_bits_at_any_thread_count(device, rng):
    hidden, pooled = encoder_block(rng)
    outputs = [hidden, pooled, (hidden * gc.random.normal(hidden.shape)).sum()]
    values = {"x": rng.standard_normal((9, 130, 32), "float32"), "keep": rng.random((9, 130)) < 0.8}
    runs = []
    for threads in (1, 1, 2, 3):
        gc.manual_seed(5)
        runs.append([result.tobytes() for result in gc.compile(outputs, device, threads=threads)(values)])
    assert all(run == runs[0] for run in runs)


@pytest.mark.parametrize("length", [1, 7, 37])
def test_a_row_on_the_cpu_does_not_depend_on_its_batch_or_padding(length, rng):
    program = gc.compile(encoder_block(rng), "cpu")
    x, keep = rng.standard_normal((34, 150, 32), "float32"), np.ones((34, 150), bool)
    keep[20, length:] = False
    hidden, pooled = program(x=x, keep=keep)
    hidden_alone, pooled_alone = program(x=x[20:21, :length], keep=keep[20:21, :length])
    assert_array_equal(hidden[20, :length], hidden_alone[0])
    assert_array_equal(pooled[20], pooled_alone[0])


def test_recognised_float16_attention_does_not_overflow(device):
    q, v = gc.input("q", (2, 64), "float16"), gc.input("v", (2, 2), "float16")
    program = gc.compile(gc.softmax(q @ q.T * 0.125) @ v, device)
    assert program(q=np.full((2, 64), 40), v=[[1, 2], [3, 4]]).tolist() == [[2, 3], [2, 3]]
