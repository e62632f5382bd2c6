"""The checked mode catches kernels that have been made to stray."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import graphc as gc
from graphc.backends import checked, open_device
from graphc.backends.llvm.executable import Executable
from graphc.ir.graph import transform
from graphc.schedule.kernels import LOAD, Store
from graphc.symbolic import Evaluator

DATA = np.arange(37, dtype="float32")


@pytest.fixture(autouse=True)
def checked_mode(monkeypatch):
    monkeypatch.setattr(checked, "enabled", True)


def plan_of(output, device):
    """A plan of its own, which no cache holds."""
    return replace(gc.compile(output, device)._runner.compilation.plan)


def run(executable, device, *arrays):
    held = executable.hold([open_device(device).memory.upload(array) for array in arrays])
    return executable.at(Evaluator({"n": len(arrays[0])}), 1).run(held, {}, True).outputs[0]


def doubled_with(device, read_shift=0, write_shift=0, write_to_input=False):
    plan = plan_of(gc.input("x", ("n",)) * 2, device)
    (launch,) = plan.launches
    (store,) = launch.kernel.stores

    def shifted(node, by, **changes):
        if node.op is not LOAD:
            return node
        return LOAD(*node.inputs, **node.attributes | {"offset": node["offset"] + by} | changes)

    (value,) = transform([store.value], lambda node: shifted(node, read_shift))
    place = shifted(store.place, write_shift, slot=store.place["slot"] ^ write_to_input)
    plan.launches[0] = replace(launch, kernel=replace(launch.kernel, stores=(Store(place, value),)))
    return run(open_device(device).build(plan), device, DATA)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("shift", [1, -1])
def test_a_stray_read_or_write_is_caught(device, shift):
    np.testing.assert_array_equal(doubled_with(device), DATA * 2)
    byte = "(148|151)" if shift > 0 else "-4"  # some processors report a masked store's last byte
    with pytest.raises(gc.DeviceError, match=rf"kernel 0 at n = 37 (touched|wrote) byte {byte} "):
        doubled_with(device, write_shift=shift)
    with pytest.raises(gc.DeviceError, match=f"touched byte {byte} |read outside"):
        doubled_with(device, read_shift=shift)


def test_a_write_to_an_input_is_caught():
    with pytest.raises(gc.DeviceError, match="may only read"):
        doubled_with("cpu", write_to_input=True)
    assert DATA[1] == 1


def test_a_kernel_that_outgrows_its_scratch_is_caught():
    x = gc.input("x", ("n", 64))
    plan = plan_of(x @ x.T, "cpu")
    kernels = [kernel._replace(scratch_bytes=64) for kernel in open_device("cpu").build(plan).kernels]
    with pytest.raises(gc.DeviceError, match="of its scratch, which has 64 bytes"):
        run(Executable(plan, kernels), "cpu", np.ones((64, 64), "float32"))


def test_a_bad_index_still_stops_the_updates():
    table, ids = gc.tensor(np.zeros(3, "float32")), gc.input("ids", (1,), "int64")
    step = gc.compile((), updates={table: table.at[ids].add(1)})
    step(ids=[1])
    with pytest.raises(gc.IndexRangeError, match="index 3"):
        step(ids=[3])
    assert table.tolist() == [0, 1, 0]


def test_the_environment_turns_it_on():
    script = "from graphc.backends import checked; assert checked.enabled"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"GRAPHC_CHECKED": "1"}, check=True)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (2, 0, 3)])
def test_no_load_is_lifted_out_of_an_empty_sum(shape):
    rows, empty = gc.input("rows", (4, 0)), gc.input("empty", shape)
    program = gc.compile([rows @ empty.reshape(0), (rows * empty.reshape(1, 0)).sum(1)])
    assert np.array(program(rows=np.ones((4, 0)), empty=np.ones(shape))).tolist() == [[0] * 4] * 2
