"""Random tensors: their streams, seeds and distributions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.tensors import random

COUNT = 50_000
# The Kolmogorov-Smirnov distance that a true sample of that size passes once in a thousand.
LARGEST_GAP = 1.95 / COUNT**0.5


@pytest.fixture(autouse=True)
def seeded():
    gc.manual_seed(0)


def test_a_stream_has_one_value_within_a_run_and_a_fresh_one_each_run():
    noise, other = gc.random.normal(8), gc.random.normal(8)
    first, doubled, beside = gc.retrieve(noise, noise + noise, other)
    assert_array_equal(doubled, first * 2)
    assert len({*first, *beside, *noise.numpy()}) == 24


@pytest.mark.parametrize("freeze", [gc.Tensor.realize, gc.Parameter])
def test_a_leaf_freezes_a_draw(freeze):
    frozen = freeze(gc.random.uniform(8))
    assert_array_equal((frozen + 0).numpy(), (frozen + 0).numpy())


def test_a_seed_restarts_an_existing_program():
    program = gc.compile(gc.random.uniform(("n",)))

    def two_runs(seed):
        gc.manual_seed(seed)
        return [program(n=4).tolist(), program(n=4).tolist()]

    assert two_runs(1) == two_runs(1) != two_runs(2)


def test_every_device_draws_the_same_values_from_the_right_distributions(device):
    probabilities = np.array([0.5, 0, 0.3, 0.2], "float32")
    logits = gc.log(probabilities).broadcast_to((COUNT, 4))
    outputs = [gc.random.uniform(COUNT), gc.random.normal(COUNT), gc.random.categorical(logits)]
    expected = gc.retrieve(*outputs)
    gc.manual_seed(0)
    uniform, normal, choices = gc.compile(outputs, device)()
    assert_array_equal(uniform, expected[0])
    assert_allclose(normal, expected[1], atol=1e-5)

    for quantiles in (uniform, torch.special.ndtr(torch.tensor(normal)).numpy()):
        assert np.abs(np.sort(quantiles) - np.linspace(0, 1, COUNT)).max() < LARGEST_GAP
    assert np.abs(np.corrcoef([uniform[1:], uniform[:-1], normal[1:]]) - np.eye(3)).max() < 4 / COUNT**0.5
    assert_allclose(np.bincount(choices) / COUNT, probabilities, rtol=0.03)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_stays_below_one_in_every_dtype(dtype):
    values = gc.random.uniform(COUNT, dtype=dtype).numpy()
    assert values.dtype == dtype
    assert 0 <= values.min() < 0.01 and 0.99 < values.max() < 1


def test_the_bounds_and_moments_can_be_set():
    uniform, normal = gc.retrieve(gc.random.uniform(COUNT, -3, 5), gc.random.normal(COUNT, 2, 0.5))
    assert_allclose([uniform.min(), uniform.max(), normal.mean(), normal.std()], [-3, 5, 2, 0.5], atol=0.01)


def test_threads_never_repeat_a_draw_while_other_calls_fail():
    draw = gc.compile(gc.random.uniform(dtype="float64"))
    failing = gc.compile(gc.random.uniform(3)[gc.input("at", (), "int64")])

    def turn(number):
        if number % 10 == 0:
            with pytest.raises(gc.IndexRangeError):
                failing(at=3)
        return float(draw())

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(turn, range(4000)))) == 4000


@pytest.mark.parametrize("meanwhile", [random.keys.draw, lambda: gc.manual_seed(7)])
def test_a_failed_run_undoes_neither_a_later_draw_nor_a_later_seed(meanwhile):
    run = random.RunKeys()
    run.draw(2)
    meanwhile()
    state = random.keys.state
    run.give_back()
    assert random.keys.state == state


def test_a_ranks_own_sequence_leaves_other_threads_draws_alone():
    draw = gc.compile(gc.random.uniform(dtype="float64"))
    expected = [draw(), draw()]
    gc.manual_seed(0)
    with ThreadPoolExecutor(1) as pool, random.branch(1):
        own, others = draw(), pool.submit(draw).result()
    assert [others, draw()] == expected and own not in expected
