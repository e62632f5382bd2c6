"""What only Windows does. `make test-windows` runs these."""

import ctypes
import os
import signal
import threading

import numpy as np
import pytest

import graphc as gc
from graphc.backends import disk_cache, host_memory
from graphc.interrupts import uninterrupted
from graphc.system import files, native, pages
from graphc.weights import map_weights

ACCESS_LIST = 4
KEY = disk_cache.key_for("anything")


def let_everyone_write(path):
    descriptor, library = ctypes.c_void_p(), ctypes.windll.advapi32
    assert library.ConvertStringSecurityDescriptorToSecurityDescriptorW(
        "D:(A;;FA;;;WD)", 1, ctypes.byref(descriptor), None
    )
    assert library.SetFileSecurityW(str(path), ACCESS_LIST, descriptor)


def is_private(path):
    with path.open("rb") as stream:
        return files.is_private_file(stream)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    disk_cache.write(KEY, b"code")
    assert disk_cache.read(KEY) == b"code"
    (path,) = tmp_path.rglob("*.graphc-code")
    return path


def test_an_entry_that_others_can_write_is_not_loaded_but_replaced(entry):
    let_everyone_write(entry)
    assert disk_cache.read(KEY) is None
    disk_cache.write(KEY, b"new")
    assert disk_cache.read(KEY) == b"new"


def test_a_cache_that_others_can_write_is_neither_read_nor_changed(entry):
    let_everyone_write(entry.parent)
    before = entry.read_bytes()
    assert disk_cache.read(KEY) is None
    with pytest.warns(UserWarning, match="another user owns it or can write to it"):
        disk_cache.write(KEY, b"new")
    assert entry.read_bytes() == before


def test_an_entry_that_is_being_read_outlasts_a_write_and_a_clearing(entry):
    with entry.open("rb"):
        disk_cache.write(KEY, b"new")
        disk_cache.clear()
    assert disk_cache.read(KEY) == b"code" and os.listdir(entry.parent) == [entry.name]


def test_a_save_keeps_the_access_list_of_the_file_that_it_replaces(tmp_path):
    gc.save_weights({"a": np.ones(2)}, path := tmp_path / "weights")
    assert is_private(path)
    let_everyone_write(path)
    gc.save_weights({"a": np.ones(3)}, path)
    assert not is_private(path)


def test_a_save_waits_a_moment_for_a_reader(tmp_path):
    gc.save_weights({"a": np.ones(2)}, path := tmp_path / "weights")
    threading.Timer(0.2, path.open("rb").close).start()
    gc.save_weights({"a": np.ones(3)}, path)
    assert gc.load_weights(path)["a"].size == 3


def test_a_save_over_a_mapped_file_says_why_it_fails_and_leaves_the_file(tmp_path):
    gc.save_weights({"a": np.ones(2)}, path := tmp_path / "weights")
    mapped = map_weights(path)["a"]
    with pytest.raises(PermissionError, match=r"open or mapped.*weights"):
        gc.save_weights({"a": np.zeros(3)}, path)
    assert pages.forgetting(mapped[:]).tolist() == mapped.tolist() == [1, 1]
    assert os.listdir(tmp_path) == ["weights"]


def test_mapped_weights_are_read_and_summed_from_their_own_places(tmp_path):
    gc.save_weights({"a": np.arange(9999.0)}, path := tmp_path / "weights")
    np.testing.assert_array_equal(map_weights(path)["a"], np.arange(9999.0))


def test_an_edit_in_place_counts_as_a_change(tmp_path):
    (path := tmp_path / "source.py").touch()
    os.utime(path, (later := path.stat().st_ctime + 60, later))
    assert files.changed_at(path.stat()) == pytest.approx(later, abs=1)


def test_a_run_larger_than_the_machine_is_refused():
    assert 0 < host_memory.available()[0] < 1 << 44
    with pytest.raises(gc.LimitError, match=r"on this machine|commit limit"):
        gc.compile(gc.arange(gc.dim("n")) * 2)(n=2**44)


def test_maths_functions_are_the_c_runtimes():
    text = "declare double @sin(double)\ndeclare void @SwitchToThread()"
    sine = ctypes.cast(ctypes.CDLL("ucrtbase").sin, ctypes.c_void_p).value
    assert native.pinned_functions(text) == {"sin": sine}


def test_ctrl_break_waits_as_ctrl_c_does():
    order = []
    previous = signal.signal(signal.SIGBREAK, lambda *_: order.append("handled"))
    try:
        uninterrupted(lambda: (signal.raise_signal(signal.SIGBREAK), order.append("finished")))()
    finally:
        signal.signal(signal.SIGBREAK, previous)
    assert order == ["finished", "handled"]
