"""What is compiled once is not compiled again."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gc
from graphc.runtime.compilation import compiled

SCRIPT = """
import sys
import graphc as gc

program = gc.compile((gc.input("x", ("n",)) * 3).sum(), sys.argv[1])
print(program.stats.compilations, program(x=[1, 2]))
"""


@pytest.fixture
def in_new_process(tmp_path):
    def run(device="cpu", cache=tmp_path):
        environment = os.environ | {"GRAPHC_CACHE_DIR": str(cache)}
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", SCRIPT, device]
        compilations, result = subprocess.check_output(command, env=environment, text=True).split()
        assert result == "9.0"
        return int(compilations)

    return run


def test_a_second_process_compiles_nothing(in_new_process, compiled_device):
    assert [in_new_process(compiled_device) for _ in range(2)] == [1, 0]


def test_corrupt_entries_are_compiled_again_and_replaced(in_new_process, tmp_path):
    in_new_process()
    for number, entry in enumerate(path for path in tmp_path.rglob("*") if path.is_file()):
        data = entry.read_bytes()
        entry.write_bytes(
            data[: len(data) // 2] if number % 2 else data[:-99] + bytes(byte ^ 1 for byte in data[-99:])
        )
    assert [in_new_process() for _ in range(2)] == [1, 0]


def test_a_cache_that_cannot_be_written_is_no_error(in_new_process, tmp_path):
    (tmp_path / "file").touch()
    assert in_new_process(cache=tmp_path / "file") == 1


def test_other_weights_and_new_sizes_compile_nothing(compiled_device, tmp_path, monkeypatch, rng):
    def run(rows):
        weight, x = rng.normal(size=(8, 8)).astype("float32"), rng.normal(size=(rows, 8))
        program = gc.compile(gc.input("x", ("rows", 8)) @ gc.tensor(weight), compiled_device)
        assert_allclose(program(x=x), x @ weight, atol=1e-5)
        return program.stats.compilations

    run(5)
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    assert [run(rows) for rows in (0, 1, 2, 1000)] == [0] * 4
    assert not list(tmp_path.iterdir())


def test_a_loop_with_changing_floats_compiles_at_most_twice(device, rng):
    before = compiled.cache_info().misses
    for step in range(12):
        data, rate = rng.normal(size=7).astype("float32"), 0.9**step / 7
        found = (gc.tanh(gc.tensor(data) * rate) + step / 3).numpy(device=device)
        assert_allclose(found, np.tanh(data * rate) + step / 3, atol=1e-6)
    assert compiled.cache_info().misses - before <= 2
