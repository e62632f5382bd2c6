from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc


def test_threads_share_a_program_each_at_its_own_size(device, rng):
    weight = rng.normal(size=(32, 32)).astype("float32")
    x = gc.input("x", ("rows", 32))
    program = gc.compile(gc.tanh(x @ weight) @ weight, device)
    batches = [rng.normal(size=(rows, 32)).astype("float32") for rows in rng.integers(300, size=64)]
    with ThreadPoolExecutor(8) as pool:
        for batch, found in zip(batches, pool.map(lambda batch: program(x=batch), batches)):
            assert_allclose(found, np.tanh(batch @ weight) @ weight, atol=1e-4)


def test_calls_that_update_one_leaf_take_turns(device):
    count = gc.tensor(np.zeros(1000, "int64"))
    programs = [gc.compile(count[-1], device, updates={count: count + 1}) for _ in range(2)]
    with ThreadPoolExecutor(8) as pool:
        tickets = sorted(pool.map(lambda turn: int(programs[turn % 2]()), range(200)))
    assert tickets == list(range(200))
    assert_array_equal(count.numpy(), np.full(1000, 200))


def test_any_thread_count_gives_the_same_bits(rng):
    x = gc.input("x", (3, "seq", 64))
    hidden = gc.layer_norm(gc.attention(x, x, x) @ rng.normal(size=(64, 200)).astype("float32"))
    outputs, data = [hidden, hidden.sum(), hidden.sum(1)], rng.normal(size=(3, 301, 64))
    expected = gc.compile(outputs, "cpu", threads=1)(x=data)
    for threads in (2, 3, 7):
        for found, alone in zip(gc.compile(outputs, "cpu", threads=threads)(x=data), expected):
            assert found.tobytes() == alone.tobytes()
