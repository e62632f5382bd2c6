"""State stays whole under Ctrl-C, other threads and fork, and what ran before changes no result."""

import os
import pickle
import signal
import threading

import numpy as np
import pytest

import graphc as gc
from graphc.runtime.compilation import compiled


def during_the_next_run(program, action, monkeypatch):
    """Do `action` after the kernels have run, and before their updates are recorded."""
    sized = type(program._runner.compilation.executable.at(program._runner.sizes({}), None))
    run = sized.run

    def disturbed(*arguments):
        outcome = run(*arguments)
        monkeypatch.setattr(sized, "run", run)
        action()
        return outcome

    monkeypatch.setattr(sized, "run", disturbed)


def test_ctrl_c_lets_a_step_finish_its_updates(device, monkeypatch):
    in_place, swapped = gc.tensor(np.zeros((2, 2), "float32")), gc.tensor(np.zeros((2, 2), "float32"))
    step = gc.compile((), device, updates={in_place: in_place + 1, swapped: swapped.T + 1})
    reader = gc.compile(gc.input("x", (2, 2)).set(np.eye(2)) @ in_place)
    step()
    reader()
    during_the_next_run(step, lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert reader().tolist() == in_place.tolist() == swapped.tolist() == [[2, 2], [2, 2]]


def test_a_write_from_another_thread_waits_for_the_step(monkeypatch):
    count = gc.tensor(0.0)
    step, writer = gc.compile((), updates={count: count + 1}), threading.Thread(target=count.set, args=(100,))
    during_the_next_run(step, lambda: (writer.start(), writer.join(0.05)), monkeypatch)
    step()
    writer.join()
    assert count.item() == 100


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_another_threads_step_can_step(monkeypatch):
    count, inside, forked = gc.tensor(0.0), threading.Event(), threading.Event()
    step = gc.compile(count, updates={count: count + 1})
    during_the_next_run(step, lambda: (inside.set(), forked.wait()), monkeypatch)
    stepper = threading.Thread(target=step)
    stepper.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(0 if step() in (0, 1) else 1)
    forked.set()
    stepper.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_power_has_the_same_bits_whatever_ran_before(rng):
    x = gc.tensor(rng.random(1000, "float32"))
    first, _, again = ((x**exponent + 0.125).numpy() for exponent in (3.0, 2.5, 3.0))
    np.testing.assert_array_equal(first, again)


def test_a_changing_eps_is_a_changing_number(rng):
    data = rng.standard_normal((3, 7), "float32")
    before = compiled.cache_info().misses
    for eps in (0.5, 0.25, 0.1, 0.01, 2.0):
        expected = data / np.sqrt((data**2).mean(-1, keepdims=True) + eps)
        assert gc.testing.nmse(expected, gc.rms_norm(data, eps=eps).numpy()) < 1e-10
    assert compiled.cache_info().misses - before <= 2


def test_profiling_draws_no_random_numbers_from_later_runs():
    program = gc.compile(gc.random.uniform((4,)))
    gc.manual_seed(3)
    expected = program()
    gc.manual_seed(3)
    program.profile()
    np.testing.assert_array_equal(program(), expected)


def test_a_weight_keeps_few_of_the_values_made_from_it():
    weight, x = gc.tensor(np.ones((4, 4), "float32")), gc.input("x", (2, 4)).set(np.ones((2, 4)))
    programs = [gc.compile(x @ (weight + number)) for number in range(1, 9)]
    assert [program()[0, 0] for program in programs * 2] == [4 * (1 + number) for number in range(1, 9)] * 2
    assert len(weight.storage.contents.derived) <= 4


def test_a_model_survives_pickling():
    model, data = gc.nn.Linear(3, 2), gc.tensor(np.ones((1, 3), "float32"))
    twin = pickle.loads(pickle.dumps(model))
    assert twin.weight.requires_grad
    np.testing.assert_array_equal(twin(data).numpy(), model(data).numpy())


def test_an_optimizer_of_other_parameters_is_refused():
    model = gc.nn.Linear(2, 2)
    optimizer = gc.optim.SGD(model.parameters(), 0.1)
    model.astype("float16")
    with pytest.raises(gc.UsageError, match="uses none of these parameters"):
        optimizer.updates(model(gc.input("x", (1, 2), "float16")).sum())


@pytest.mark.parametrize(("size", "error"), [(-4, gc.ShapeError), (2**70, gc.LimitError)])
def test_a_dim_out_of_range_is_refused(size, error):
    program = gc.compile(gc.zeros(()) + gc.dim("k"))
    for call in (program, program.peak_memory):
        with pytest.raises(error, match="dim 'k'"):
            call({gc.dim("k"): size})


@pytest.mark.parametrize(
    "grow",
    [lambda y, x: [y, y[-1:] * 2], lambda y, x: [y[-7:], x], lambda y, x: [y[y.shape[0] // 2 :], x[:1]]],
)
def test_sizes_made_from_themselves_many_times_stay_cheap(grow):
    y = x = gc.input("x", ("n", 2))
    expected = data = np.arange(10, dtype="float32").reshape(5, 2)
    for _ in range(20):
        y, expected = gc.concat(grow(y, x)), np.concatenate(grow(expected, data))
    np.testing.assert_array_equal(gc.compile(y)(x=data), expected)


def test_a_crowded_scatter_adds_up_accurately(device):
    places = gc.input("places", ("n",), "int64").set(np.zeros(2**18, "int64"))
    total = gc.zeros(2).at[places].add(0.1).numpy(device=device)
    assert gc.testing.nmse(np.array([2**18 * 0.1, 0]), total) < 1e-10
