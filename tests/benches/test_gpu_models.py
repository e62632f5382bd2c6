"""The GPU benchmarks' two sides, at tiny sizes on the CPU."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

BENCHES = Path(__file__).parents[2] / "benches"


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(BENCHES)
    for module in ("gpu.with_graphc", "gpu.with_torch"):
        importlib.import_module(module)
    return sys.modules["gpu"]


def error_against_pytorch(gpu, name):
    row = gpu.rows.ROWS[name].tiny()
    peer = gpu.with_torch.build(gpu.rows.ROWS[row.baseline or name].tiny(), compiled=False, autotune=False)
    ours = gpu.with_graphc.build(name, "cpu", tiny=True)
    return row.check.error(peer.read(peer.run()), ours.outputs()) / row.check.limit


@pytest.mark.parametrize(
    "name", ["minilm-32x128", "resnet-32", "llama-decode-4bit", "llama-prompt", "chain", "gpt2-step"]
)
def test_a_row_agrees_with_pytorch(gpu, name):
    assert error_against_pytorch(gpu, name) <= 1


def test_a_decoder_without_rotary_positions_fails_the_check(gpu, monkeypatch):
    monkeypatch.setattr("graphc.llm.rotary.Rotation.__call__", lambda self, x: x)
    assert error_against_pytorch(gpu, "llama-prompt") > 1


def test_a_row_is_timed_in_its_own_process_and_compiled_again_from_the_cache(tmp_path):
    options = f"minilm-1x16 --tiny --device cpu --sides graphc --rounds 1 --profile --output {tmp_path}"
    printed = subprocess.check_output(
        [sys.executable, BENCHES / "gpu_models.py", *options.split()], text=True
    )
    summary = printed.partition("Summary")[2]
    assert all(part in summary for part in ("first compile", "cached compile", "not checked", "a new size"))
