import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.training import distributed

TWO_RANKS = [Path(sys.executable).with_name("mpiexec"), "-n", "2"]


def run(launcher, *arguments):
    command = [*launcher, sys.executable, Path(__file__).with_name("job.py"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_two_ranks_equal_one_process_on_the_whole_batch(tmp_path):
    for launcher in ([], TWO_RANKS):
        result = run(launcher, tmp_path)
        assert result.returncode == 0, result.stderr
    paths = [tmp_path / name for name in ("0 of 1", "0 of 2", "1 of 2")]
    alone, first, second = map(gc.load_weights, paths)
    for name in alone.keys() - {"graphc.checkpoint/contents"}:
        np.testing.assert_array_equal(first[name], second[name])
        if name.startswith(("model", "optimizer")):
            np.testing.assert_allclose(first[name], alone[name], atol=1e-6)

    alone, first, _ = map(gc.load_checkpoint, paths)
    assert first["losses"] == pytest.approx(alone["losses"], rel=1e-6)
    assert first["refusal"].startswith("rank 1: cross_entropy: index 3")
    assert first["threads"] == max(alone["threads"] // 2, 1)
    # A unit that only one rank keeps moves half as far.
    assert (set(alone["noise"]), set(first["noise"])) == ({0, -2}, {0, -1, -2})


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("raise", "RuntimeError: the disk is on fire"),
        ("exit", "no data here"),
        ("model", "the model of rank 1 differs from that of rank 0 in '2.bias'"),
    ],
)
def test_a_failure_in_one_rank_ends_the_job_with_its_error(tmp_path, trouble, message):
    result = run(TWO_RANKS, tmp_path, trouble)
    assert result.returncode != 0
    assert message in result.stderr


def test_an_optimizer_of_other_parameters_is_refused():
    model = gc.nn.Linear(2, 2)
    optimizer = gc.optim.SGD(model.parameters(), 0.1)
    loss = model.astype("float64")(gc.input("x", (3, 2))).sum()
    with pytest.raises(gc.UsageError, match="DataParallel: the loss uses none of these parameters"):
        distributed.DataParallel(loss, optimizer, weight=3)


def test_the_ranks_on_a_machine_take_its_gpus_in_turn(monkeypatch):
    monkeypatch.setattr(distributed, "gpus", lambda: ["opencl:0", "opencl:1"])
    world = distributed.World()
    for world._local_rank, expected in enumerate(["opencl:0", "opencl:1", "opencl:0"]):
        assert [world.device(name) for name in ("opencl", "opencl:2", None)] == [expected, "opencl:2", "cpu"]
