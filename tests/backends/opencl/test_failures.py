"""Missing, broken and small devices: each says what is wrong, and what did work goes on working."""

import dataclasses
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

import graphc as gc
from graphc import backends
from graphc.backends.opencl import tiers
from graphc.backends.opencl.plain import PlainLauncher
from graphc.backends.opencl.portable import PORTABLE
from graphc.backends.opencl.template import Lowering, Stage, Tier


def doubling():
    return gc.compile(gc.input("x", ("n",)) * 2, device="opencl")


def one_stage(kernel, setting, write):
    return Lowering.of_call(Stage(kernel, setting, lambda template: write(template.k)).over(1))


def unbuildable(kernel, setting):
    return one_stage(kernel, setting, lambda k: k.library("no_such_function", k.item))


def greedy(kernel, setting):
    return one_stage(kernel, setting, lambda k: k.local(gc.float32, 1 << 20))


@pytest.fixture(autouse=True)
def own_folder_for_failed_builds(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("GRAPHC_OPENCL_TIER", raising=False)


def test_both_names_give_one_device():
    device = backends.open_device("opencl")
    assert backends.open_device(device.name) is device
    assert {"opencl", device.name} <= set(gc.devices())
    (listed,) = (entry for entry in backends.describe_devices() if entry.name == device.name)
    assert (listed.tier, listed.problem) == (device.routines.tiers[0].name, None)


@pytest.mark.parametrize("name", ["opencl:99", "opencl:-1", "opencl:", "opencl:gpu"])
def test_an_unknown_device_lists_the_others(name):
    with pytest.raises(gc.DeviceError, match=r"no device .* has cpu, reference, opencl, opencl:\d"):
        gc.compile(gc.ones(2), device=name)


def test_the_cpu_never_loads_opencl(python):
    assert python("import sys; (gc.ones(2) + 1).numpy(); print('pyopencl' in sys.modules)") == "False\n"


def test_without_a_driver_the_error_says_what_to_install(python, tmp_path):
    script = """
        print(gc.devices())
        try:
            gc.ones(2).numpy(device="opencl")
        except gc.DeviceError as error:
            print(error)
    """
    listed, error = python(script, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="").splitlines()
    assert listed == "['cpu', 'reference']"
    assert "pocl-opencl-icd" in error


def test_a_device_that_builds_nothing_is_shown_with_the_reason_and_never_chosen(python, tmp_path):
    script = """
        from graphc.backends.opencl import compiler
        compiler.PREAMBLE = "#error unknown target"
        print(gc.devices())
        print(gc.backends.describe_devices()[-1].problem)
        try:
            gc.ones(2).numpy(device="opencl")
        except gc.DeviceError as error:
            print(error)
    """
    listed, problem, error, *_ = python(script, TMPDIR=str(tmp_path), GRAPHC_OPENCL_LAUNCHER="").splitlines()
    assert listed == "['cpu', 'reference']"
    assert "unknown target" in problem
    assert "opencl:0 does not work" in error


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(python):
    script = """
        import os
        program = gc.compile(gc.input("x", (1,)) * 2, device="opencl")
        kept = program.realize(x=[1])
        if os.fork() == 0:
            for use in (lambda: program(x=[1]), kept.numpy, lambda: (kept + 1).numpy(device="opencl")):
                try:
                    use()
                except gc.DeviceError as error:
                    print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(program(x=[2]))
    """
    assert python(script).split() == ["True", "True", "True", "[4.]"]


def test_float64_is_refused_where_the_device_lacks_it(altered):
    altered(has_float64=False)
    with pytest.raises(gc.DeviceError, match="has no float64"):
        gc.compile((gc.input("x", (2,)).astype("float64") / 3).astype("float32"), device="opencl")
    assert doubling()(x=[1]) == 2


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"memory_bytes": 1 << 20}, r"at n = 1000 needs 4,004,000 bytes, but .* has 1,048,576"),
        ({"buffer_bytes": 1 << 20}, r"at n = 1000 needs a buffer of 4,000,000 bytes, .* 1,048,576"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_numbers(altered, limits, message):
    altered(**limits)
    x = gc.input("x", ("n",))
    program = gc.compile(x[:, None] * x, device="opencl")
    with pytest.raises(gc.LimitError, match=message):
        program(x=np.ones(1000))
    assert program(x=[1, 2]).tolist() == [[1, 2], [2, 4]]


def test_an_input_that_cannot_fit_is_refused(altered):
    altered(buffer_bytes=1000)
    with pytest.raises(gc.LimitError, match="at n = 300 needs a buffer of 1,200 bytes"):
        doubling()(x=np.ones(300))


def test_the_arena_may_be_larger_than_any_buffer(altered):
    altered(buffer_bytes=4000)
    x = gc.input("x", (1000,))
    program = gc.compile((x + 1) * (x + 2) * (x + 3), device="opencl", optimize=False)
    assert program.peak_memory() >= 3 * 4000
    assert set(program(x=np.ones(1000))) == {24}


def test_a_device_with_small_work_groups_is_refused(altered):
    with pytest.raises(gc.DeviceError, match="work-groups of 64"):
        altered(group_size=64)


def test_a_kernel_that_is_allowed_smaller_work_groups_than_it_needs_is_refused(monkeypatch):
    most, real = cl.kernel_work_group_info.WORK_GROUP_SIZE, cl.Kernel.get_work_group_info
    device = gc.backends.open_device("opencl")
    launcher = PlainLauncher(device.context, dataclasses.replace(device.hardware, capability=None))
    source = "kernel __attribute__((reqd_work_group_size(256, 1, 1))) void wide() {}"
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda k, x, y: 128 if x == most else real(k, x, y))
    with pytest.raises(gc.DeviceError, match=r"work-groups of 256, but .* only 128"):
        launcher.load(source)


def test_a_failed_build_keeps_its_source_and_log(altered, monkeypatch):
    monkeypatch.setattr(tiers, "TIERS", [dataclasses.replace(PORTABLE, lower=unbuildable)])
    altered()
    with pytest.raises(gc.DeviceError, match="could not build") as caught:
        doubling()
    folder = Path(re.search(r"are in (.*)", str(caught.value))[1])
    assert all("no_such_function" in (folder / name).read_text() for name in ("source.cl", "build.log"))


@pytest.mark.parametrize("lower", [unbuildable, greedy])
def test_a_refused_tier_warns_once_and_gives_way(altered, monkeypatch, lower):
    monkeypatch.setattr(tiers, "TIERS", [Tier("tuned", lambda _: True, lower), PORTABLE])
    altered(capability=None)  # so that the reported local memory is the limit
    with pytest.warns(RuntimeWarning, match="tuned"):
        assert doubling()(x=[1]) == 2
    with warnings.catch_warnings(action="error"):
        assert gc.compile(gc.input("x", (1,)) + 2, device="opencl")(x=[1]) == 3


def test_a_tier_can_be_forced(altered, monkeypatch):
    monkeypatch.setattr(tiers, "TIERS", [Tier("tuned", lambda _: True, unbuildable), PORTABLE])
    monkeypatch.setenv("GRAPHC_OPENCL_TIER", "portable")
    assert altered().routines.tiers == [PORTABLE]
    monkeypatch.setenv("GRAPHC_OPENCL_TIER", "turbo")
    with pytest.raises(gc.DeviceError, match=r"'turbo', but the tiers of .* are tuned, portable"):
        altered()
