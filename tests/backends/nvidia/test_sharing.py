"""DLPack and tuning, over the emulated driver. on_a_gpu.py shares with real libraries."""

import gc as collector

import numpy as np
import pytest

import graphc as gc
from graphc.backends.interface import Timing
from graphc.backends.opencl.executable import SizedCalls
from graphc.backends.opencl.tuning import Tunings
from graphc.cli import main
from graphc.tensors import dlpack

from .emulator.device import emulated


@pytest.fixture
def device(monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    with emulated(forced=False) as device:
        yield device


class Foreign:
    """A GPU array of some other library, which notes the streams that it is asked to order."""

    def __init__(self, values, view=lambda array: array):
        self._tensor, self._view, self.streams = gc.tensor(values).realize(device="opencl"), view, []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, stream=None, dl_device=None, **options):
        if dl_device == dlpack.HOST:
            return dlpack.export(self._view(self._tensor.numpy()), **options)
        self.streams.append(stream)
        memory, buffer = self._tensor.storage.contents.original
        there = dlpack.described(Lent(lambda: memory.export(buffer)), stream=1)
        return dlpack.export(self._view(there), (dlpack.CUDA, 0), max_version=(1, 0))


class Lent:
    def __init__(self, capsule):
        self._capsule = capsule

    def __dlpack__(self, **options):
        return self._capsule()


def doubling(dtype="float32"):
    return gc.compile(gc.input("x", ("n",), dtype) * 2, "opencl")


@pytest.mark.parametrize("dtype", [gc.float32, gc.bfloat16])
def test_a_gpu_array_goes_in_and_out_with_no_copy(device, dtype):
    program, x = doubling(dtype), Foreign(np.arange(40_000).astype(dtype))
    program.realize(x=x)
    device.emulated_driver.calls.clear()
    result = program.realize(x=x)
    assert x.streams == [device.launcher.stream] * 2
    assert [name for name in device.emulated_driver.calls if "Memcpy" in name] == [
        "cuMemcpyHtoDAsync_v2"
    ]  # the sizes
    assert result.__dlpack_device__() == (dlpack.CUDA, 0)
    lent = dlpack.described(result, stream=1)
    assert (lent.ctypes.data, lent.dtype) == (result.storage.contents.original[1].data.key, dtype)
    np.testing.assert_array_equal(dlpack.read(result), np.arange(40_000).astype(dtype) * 2)


def test_a_result_of_host_arrays_is_handed_out_on_the_host_unless_the_gpu_is_asked_for(device):
    result = doubling().realize(x=[1, 2])
    assert np.from_dlpack(result).tolist() == [2, 4]
    assert list(dlpack._header(capsule := result.__dlpack__(dl_device=(dlpack.CUDA, 0))).device) == [2, 0], (
        capsule
    )


def test_lent_memory_is_reused_only_after_the_borrowers_kernels(device):
    program, calls = doubling(), device.emulated_driver.calls
    lent = dlpack.described(program.realize(x=Foreign(np.ones(4, "float32"))), stream=1)
    collector.collect()
    program(x=[1])
    calls.clear()
    program(x=[1])
    assert "cuMemFreeAsync" not in calls
    del lent
    program(x=[1])
    assert [name for name in calls if name in ("cuCtxSynchronize", "cuMemFreeAsync")] == [
        "cuCtxSynchronize",
        "cuMemFreeAsync",
    ]


def test_an_array_that_kernels_cannot_read_as_it_lies_is_copied(device):
    program, values = doubling(), np.arange(8, dtype="float32")
    assert program(x=Foreign(values, lambda array: array[1:])).tolist() == (2 * values[1:]).tolist()
    with pytest.warns(RuntimeWarning, match="input 'x' is not contiguous"):
        assert program(x=Foreign(values, lambda array: array[::2])).tolist() == [0, 4, 8, 12]
    with pytest.warns(RuntimeWarning, match="input 'x' is float16, not float32"):
        assert program(x=Foreign(values.astype("float16"))).tolist() == (2 * values).tolist()
    assert gc.compile(gc.input("x", (8,)) + 1, "cpu")(x=Foreign(values)).tolist() == (values + 1).tolist()


def test_an_input_that_a_run_updates_is_not_the_callers_array(device):
    x, foreign = gc.input("x", (4,)), Foreign(np.ones(4, "float32"))
    gc.compile((), "opencl", updates={x: x + 1})(x=foreign)
    assert (x.numpy().tolist(), dlpack.read(foreign).tolist()) == ([2] * 4, [1] * 4)


def test_tuning_keeps_the_fastest_choice_for_later_compiles(device, monkeypatch, tmp_path, rng, capsys):
    def shape_of(sized):
        return sized._variant.calls[0][0].stage.write.args[4]

    def made_up_times(self, replays, timings, pause):
        real(self, replays, None, pause)
        if timings is not None:
            timings.append(Timing(0, 1 if shape_of(self).columns == 192 else 2))

    real, weight = SizedCalls._enqueue, rng.standard_normal((64, 64)).astype("float16")
    monkeypatch.setattr(SizedCalls, "_enqueue", made_up_times)
    monkeypatch.setattr("graphc.backends.opencl.tuner._RUNS", 1)
    monkeypatch.setattr("graphc.backends.opencl.tuner._CANDIDATES", 20)
    x = rng.standard_normal((100, 64)).astype("float16")

    def chosen():
        program = gc.compile(gc.input("x", ("m", 64), "float16") @ gc.tensor(weight).T, "opencl")
        assert gc.testing.nmse(x.astype("float32") @ weight.T, program(x=x)) < 1e-6
        return program, shape_of(program._runner._last_sized)

    program, before = chosen()
    program.save(path := tmp_path / "model.graphc")
    main(["tune", str(path), "--device", "opencl", "--dim", "m=100"])
    assert "128 x 192" in capsys.readouterr().out
    assert (before.columns, chosen()[1].columns) == (32, 192)
    assert Tunings(device.hardware.name, "4", "cuda", "wgmma").table == device.tunings.table != {}


def test_the_cpu_has_nothing_to_tune():
    assert gc.compile(gc.input("x", (2, 2)) @ gc.ones((2, 2)), "cpu").tune(x=np.ones((2, 2))) == []
