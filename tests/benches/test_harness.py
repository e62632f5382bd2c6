import argparse
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHES = Path(__file__).parents[2] / "benches"


def test_a_contender_with_another_result_fails_the_race():
    harness = runpy.run_path(str(BENCHES / "harness.py"))
    contenders = {
        "graphc": harness["Contender"](lambda: np.ones(3)),
        "peer": harness["Contender"](lambda: np.zeros(3)),
    }
    with pytest.raises(SystemExit, match="peer differs from graphc"):
        harness["race"]("ones", contenders, argparse.Namespace(warmups=1, runs=1), 1e-7)


@pytest.mark.parametrize(
    ("command", "last_words"),
    [
        ("chain.py --blocks 2 --tokens 8 --warmups 1 --runs 1", "kernels a block"),
        ("matmul.py --sizes 32 --warmups 1 --runs 1", "against the fastest peer"),
        ("elementwise.py --values 1000 --warmups 1 --runs 1", "kernels: 1"),
        ("compile_time.py --blocks 1 --tokens 8 --alone", "new sizes compiled nothing"),
    ],
)
def test_a_benchmark_runs_to_its_end(command, last_words):
    arguments, environment = [sys.executable, *command.split()], os.environ | {"COLUMNS": "120"}
    assert last_words in subprocess.check_output(arguments, cwd=BENCHES, env=environment, text=True)
