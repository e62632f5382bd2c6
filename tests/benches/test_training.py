import runpy
import sys
from pathlib import Path

import pytest

BENCHES = Path(__file__).parents[2] / "benches"
TINY = "--layers 1 --width 32 --heads 1 --vocabulary 16 --batch 2 --tokens 8 --static"


@pytest.mark.parametrize(
    ("command", "last_words"),
    [
        (f"train_gpt.py {TINY} --peers torch --no-memory --runs 1", "planned memory"),
        ("adam.py --values 1000 --tensors 2 --runs 1", "temporaries"),
    ],
)
def test_a_training_benchmark_agrees_with_pytorch_and_runs_to_its_end(
    command, last_words, monkeypatch, capsys
):
    """In this process, since a new one spends longer importing PyTorch than the benchmark takes."""
    monkeypatch.syspath_prepend(BENCHES)
    monkeypatch.setattr("harness._HANDICAPS", ())  # or it would restart the process
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(BENCHES / sys.argv[0]), run_name="__main__")
    assert last_words in capsys.readouterr().out
