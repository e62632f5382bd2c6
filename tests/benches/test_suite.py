import argparse
import importlib
import json
import os
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import graphc as gc

BENCHES = Path(__file__).parents[2] / "benches"
STORED = Path(__file__).parent / "results_v1.json"


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.syspath_prepend(BENCHES)
    monkeypatch.setattr("harness._HANDICAPS", ())  # or it would restart the process
    names = ("peers", "process", "race", "results", "rows", "work", "worker")
    found = SimpleNamespace(**{name: importlib.import_module(f"suite.{name}") for name in names})
    found.row = {row.name: row for row in found.rows.CPU_ROWS}
    return found


@pytest.fixture
def options(tmp_path):
    return argparse.Namespace(
        device="cpu", threads=1, warmups=1, limit=60, seconds=0, rounds=None, output=tmp_path
    )


def run_here(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["run.py", *map(str, arguments)])
    runpy.run_path(str(BENCHES / "run.py"), run_name="__main__")


def run_apart(command, folder):
    arguments = [sys.executable, *command.split(), "--threads", "1", "--output", folder]
    return subprocess.check_output(arguments, cwd=BENCHES, env=os.environ | {"COLUMNS": "160"}, text=True)


def test_the_suite_times_and_checks_libraries_in_their_own_processes(tmp_path):
    run_apart("run.py softmax start --quick --peers numpy --no-chart", tmp_path)
    softmax, start = json.loads((tmp_path / "results.json").read_text())["runs"][0]["rows"]
    ours, theirs = softmax["entries"]
    assert ours["nmse"] < 1e-10
    assert softmax["targets"][0]["value"] == theirs["seconds"][0] / ours["seconds"][0]
    assert softmax["targets"][0]["verdict"] == ""  # tiny sizes meet no target
    assert [entry["facts"]["compilations"] for entry in start["entries"]] == [1, 0]


def test_the_chain_runs_to_its_end(tmp_path):
    printed = run_apart("chain.py --blocks 2 --tokens 8 --warmups 1 --runs 1 --read-back", tmp_path)
    assert "a sync each block" in printed
    assert "kernels a block" in printed


def test_each_formula_is_its_onnx_model(suite):
    xp = importlib.import_module("suite.peers.with_graphc").XP
    for work in {
        row.work.tiny() for row in suite.rows.CPU_ROWS if not isinstance(row.work, suite.work.Model)
    }:
        (inputs,) = work.calls()
        layers = [{name: gc.tensor(weight) for name, weight in layer.items()} for layer in work.layers()]
        expected = work.forward(xp, layers, *map(gc.tensor, inputs.values())).numpy(device="reference")
        for attention in work.attentions:
            (found,) = onnxruntime.InferenceSession(work.onnx(attention)).run(None, inputs)
            assert gc.testing.nmse(expected, found) < 1e-10, (work, attention)


def test_a_digest_shows_one_wrong_value_or_another_shape(suite):
    right = np.random.default_rng(0).random((300, 1000), np.float32)
    wrong = right.copy()
    wrong[-1, -1] += 0.1
    for other in (wrong, right.reshape(1000, 300)):
        assert gc.testing.nmse(suite.worker.digest(right), suite.worker.digest(other)) > 1e-10


@pytest.mark.parametrize(
    ("values", "wrong"),
    [
        ({"graphc": 1, "torch": 2}, ["graphc"]),
        ({"graphc": 1, "torch": 2, "jax": 1}, ["torch"]),
        ({"graphc": np.nan, "torch": np.nan, "jax": 1}, ["graphc", "torch"]),
        ({"graphc": 0}, ["graphc"]),
    ],
)
def test_the_odd_output_out_is_wrong_and_in_a_tie_it_is_graphcs(suite, values, wrong):
    outputs = [(suite.race.Entry(name), np.float32([value])) for name, value in values.items()]
    suite.race.check(outputs, 1e-7)
    assert [entry.library for entry, _ in outputs if entry.status == "wrong"] == wrong


@pytest.mark.parametrize(
    ("module", "package", "limit", "status"),
    [
        ("with_numpy", "not_installed", 60, "missing"),
        ("not_written", "numpy", 60, "failed"),
        ("with_numpy", "numpy", 0.001, "out of time"),
    ],
)
def test_a_peer_without_a_result_says_why(suite, options, monkeypatch, module, package, limit, status):
    monkeypatch.setitem(suite.peers.LIBRARIES, module, suite.peers.Library("", module, package))
    options.limit = limit
    with (
        closing(suite.process.Process(module, options)) as process,
        pytest.raises(suite.process.NoResult) as caught,
    ):
        process.ask("forms", suite.work.FeedForward())
    assert caught.value.status == status


def test_a_process_is_stopped_between_requests(suite, options):
    with closing(suite.process.Process("numpy", options)) as process:
        for _ in range(2):
            assert process.ask("forms", suite.work.FeedForward()) == [""]
            assert os.WIFSTOPPED(os.waitpid(process._child.pid, os.WUNTRACED)[1])


def test_slow_peers_leave_early_but_stay_in_the_results(suite, options, monkeypatch):
    seconds = {"graphc": 0.1, "onnxruntime": 0.4, "openvino": 0.3, "torch": 0.7, "jax": 1.0}

    def ask(library, request, *_):
        prepared = suite.worker.Prepared(np.ones(1), 0, 0)
        return {"forms": [""], "prepare": prepared, "turn": seconds[library]}.get(request, {})

    options.peers = list(seconds)
    track = suite.race.Track(options)
    monkeypatch.setattr(track, "_ask", ask)
    small, large = (track.measure(suite.row[name]) for name in ("minilm-1x128", "minilm-32x128"))
    assert [len(entry.seconds) for entry in small] == [3, 3, 3, 2, 2]
    assert [entry.status for entry in large] == ["ok", "ok", "ok", "slow", "left out"]
    record = suite.results.row_record(suite.row["minilm-32x128"], large, {})
    found = [(target["against"], round(target["value"])) for target in record["targets"]]
    assert found == [("OpenVINO", 3), ("ONNX Runtime", 4)]


def test_targets_are_met_or_missed(suite):
    def verdicts(name, limits, **seconds):
        entries = [suite.race.Entry(library, seconds=[time]) for library, time in seconds.items()]
        return [
            target["verdict"]
            for target in suite.results.row_record(suite.row[name], entries, limits)["targets"]
        ]

    peak = {"multiply-add": suite.row["chain-1024"].work.flops}
    assert verdicts("chain-1024", peak, graphc=1.2, torch=2, openvino=1.3) == ["missed", "met"]
    assert verdicts("chain-1024", peak, graphc=1.3, torch=2) == ["met", "missed"]
    assert verdicts("chain-1024", peak, graphc=1.3) == ["no result", "missed"]


def test_stored_results_merge_into_one_file_and_chart(suite, tmp_path, monkeypatch, capsys):
    later = json.loads(STORED.read_text())
    rows = later["runs"][0]["rows"]
    names = [row["name"] for row in rows]
    del rows[1:]
    rows[0]["targets"][0] |= {"value": 0.123, "verdict": "missed"}
    (tmp_path / "later.json").write_text(json.dumps(later))
    run_here(monkeypatch, "--merge", STORED, tmp_path / "later.json", "--output", tmp_path)
    merged = [row for run in suite.results.load(tmp_path / "results.json") for row in run["rows"]]
    assert [row["name"] for row in merged] == [*names[1:], names[0]]
    assert "0.12" in capsys.readouterr().out
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "cannot read"),
        ("[]", "does not hold"),
        ('{"format": "graphc benchmarks", "version": 2}', "version 2"),
    ],
)
def test_another_file_is_refused(suite, tmp_path, text, complaint):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match=complaint):
        suite.results.load(tmp_path / "other.json")


def test_an_unknown_row_is_refused(suite, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"no row is named chian; there are .*chain-1024"):
        run_here(monkeypatch, "chian", "--output", tmp_path)
