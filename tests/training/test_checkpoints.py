import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc import nn

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"


class Run:
    """A training run that has every kind of state."""

    def __init__(self, seed, hidden=4, kind=gc.optim.AdamW, examples=14):
        gc.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, hidden, bias=False), nn.BatchNorm1d(hidden), nn.Dropout(0.3))
        optimizer = kind(model.parameters(), lr=0.01 * seed)
        x = np.sin(np.arange(examples * 3, dtype="float32")).reshape(-1, 3)
        self.parts = {
            "model": model,
            "optimizer": optimizer,
            "schedule": gc.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20),
            "batches": gc.Batches({"x": x, "labels": np.arange(examples) % 4}, 4),
        }
        self.loss = nn.cross_entropy(
            model(gc.input("x", ("batch", 3))), gc.input("labels", ("batch",), "int64")
        )

    def compile(self, device="cpu"):
        self.step = gc.compile(self.loss, device, updates=self.parts["optimizer"].updates(self.loss))
        return self

    def train(self, steps):
        losses = []
        for _ in range(steps):
            losses.append(float(self.step(next(iter(self.parts["batches"])))))
            self.parts["schedule"].step()
        return losses

    def bits(self):
        return {
            (part, name): np.array(value).tobytes()
            for part in self.parts
            for name, value in self.parts[part].state_dict().items()
        }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("saved_after", [0, 6])
def test_a_resumed_run_continues_bit_for_bit(path, device, saved_after):
    original = Run(1).compile(device)
    original.train(saved_after)
    gc.save_checkpoint(path, **original.parts, best=np.float64(0.1), note="é")
    expected = original.train(7), original.bits()

    not_yet_compiled, already_running = Run(2), Run(3).compile(device)
    already_running.train(2)
    assert gc.load_checkpoint(path, **not_yet_compiled.parts) == {"best": 0.1, "note": "é"}
    assert (not_yet_compiled.compile(device).train(7), not_yet_compiled.bits()) == expected
    gc.load_checkpoint(path, **already_running.parts)
    assert (already_running.train(7), already_running.bits()) == expected


def test_a_checkpoint_of_version_1_still_resumes():
    run = Run(2).compile()
    saved = gc.load_checkpoint(FIXTURE, **run.parts)
    assert run.train(5) == pytest.approx(saved["next_losses"], rel=1e-5)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"hidden": 5},
            r"(?s)another model.*'0.weight' has shape \(5, 3\), but the value has shape \(4, 3\)",
        ),
        ({"kind": gc.optim.SGD}, "(?s)another optimizer.*groups.0.momentum"),
        ({"kind": gc.optim.Adam}, "another optimizer.*decoupled_weight_decay"),
        ({"examples": 15}, "15 examples, but the state is for 14"),
    ],
)
def test_a_checkpoint_of_another_run_changes_nothing(other, message):
    run = Run(2, **other).compile("reference")
    run.train(1)
    before = run.bits()
    gc.manual_seed(5)
    with pytest.raises(gc.GraphcError, match=message):
        gc.load_checkpoint(FIXTURE, **run.parts)
    drawn = gc.random.uniform().item()
    gc.manual_seed(5)
    assert (run.bits(), gc.random.uniform().item()) == (before, drawn)


def test_files_that_cannot_be_resumed_say_why(path):
    model = nn.Linear(1, 1)
    with pytest.raises(gc.UsageError, match="has no 'net'; it holds model, optimizer"):
        gc.load_checkpoint(FIXTURE, net=model)
    for arrays, message in [
        (model.state_dict(), "is no checkpoint; read it with gc.load_weights"),
        ({"graphc.checkpoint/version": 2}, "a newer graphc wrote it"),
        ({"graphc.checkpoint/version": 1}, "header is damaged"),
    ]:
        gc.save_weights(arrays, path)
        with pytest.raises(gc.FormatError, match=message):
            gc.load_checkpoint(path, model=model)
    path.write_bytes(FIXTURE.read_bytes()[:-9])
    with pytest.raises(gc.FormatError, match="truncated"):
        gc.load_checkpoint(path, model=model)
    with pytest.raises(gc.UsageError, match="pass the model itself"):
        gc.save_checkpoint(path, model=model.state_dict())


@pytest.mark.linux
def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(path):
    gc.save_checkpoint(path, model=nn.Linear(2, 2), step=1)
    before = path.read_bytes()
    # The kernel kills the process at the moment its file outgrows the limit.
    script = """
import resource, signal, sys, safetensors.numpy, graphc as gc
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
gc.save_checkpoint(sys.argv[1], model=gc.nn.Linear(500, 500), step=2)
"""
    assert subprocess.run([sys.executable, "-B", "-c", script, path]).returncode == -signal.SIGXFSZ
    assert list(path.parent.glob(".unfinished-*/*"))
    assert path.read_bytes() == before
