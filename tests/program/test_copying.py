"""Pickling and deep-copying a program."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc


def out_of_band(value):
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer) for buffer in buffers])


@pytest.fixture(params=[copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), out_of_band])
def copied(request):
    return request.param


def test_a_copy_has_the_same_device_and_state_of_its_own(copied, device):
    x, scale, total = gc.input("x", ("n",)), gc.input("scale", ()).set(2), gc.tensor(np.zeros(2, "float32"))
    program = gc.compile({"before": total, "y": [scale * x]}, device, updates={total: total + x.sum()})
    program(x=[1, 2])
    twin = copied(program)
    assert (twin.device, twin.inputs, twin.dims) == (program.device, ["x", "scale"], ["n"])
    assert twin(x=[1, 2, 3])["y"][0].tolist() == [2, 4, 6]
    assert twin(x=[0])["before"].tolist() == [9, 9]
    assert total.tolist() == [3, 3]


def test_a_copy_keeps_its_options_checks_and_streams(copied):
    ids = gc.input("ids", (2,), "int64")
    outputs = gc.tanh(gc.tensor([1.0, 2.0])[ids]) + 1, gc.random.uniform(4)
    program = gc.compile(outputs, optimize=False)
    twin = copied(program)
    assert twin.stats.kernels == program.stats.kernels > gc.compile(outputs).stats.kernels
    assert len({*twin(ids=[0, 1])[1], *twin(ids=[0, 1])[1]}) == 8
    with pytest.raises(gc.IndexRangeError, match="index 2"):
        twin(ids=[0, 2])


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_that_is_copied_with_its_model_trains_the_copy(copied, order):
    model = gc.nn.Linear(2, 1, bias=False)
    loss = model(gc.input("x", (2,))).sum()
    step = gc.compile(loss, updates=gc.optim.SGD(model.parameters(), lr=1).updates(loss))
    before = model.weight.numpy()
    twin, twin_step = copied((model, step)[::order])[::order]
    twin_step(x=[1, 2])
    assert_allclose(twin.weight.numpy(), before - [1, 2], rtol=1e-6)
    assert_array_equal(model.weight.numpy(), before)


def test_another_process_runs_a_pickled_program():
    program = gc.compile(gc.input("x", ("n",)) * gc.tensor(3.0))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(x=[1, 2]).tolist())"
    assert (
        subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(program)) == b"[3.0, 6.0]\n"
    )


def test_a_shallow_copy_of_a_leaf_has_a_value_of_its_own():
    leaf = gc.Parameter([1.0])
    twin = copy.copy(leaf)
    leaf.set([2])
    assert twin.tolist() == [1] and twin.requires_grad


def test_a_parameter_that_the_last_release_pickled_still_loads():
    leaf = pickle.loads((Path(__file__).parents[1] / "fixtures/parameter_a342fec.pickle").read_bytes())
    assert isinstance(leaf, gc.Parameter) and leaf.requires_grad and (leaf * 2).tolist() == [3, 5]
