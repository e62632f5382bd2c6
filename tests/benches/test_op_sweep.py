import re
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parents[2] / "benches" / "op_sweep.py"


def test_a_draw_of_each_kind_agrees_with_pytorch():
    """Its exit status says whether graphc was fast enough, which no test asks."""
    ended = subprocess.run([sys.executable, BENCH, "--draws", "13"], capture_output=True, text=True)
    assert len(re.findall(r"seed \d+: ", ended.stdout)) == 13, ended.stderr
    assert "WRONG" not in ended.stdout


def test_further_ops_agree_with_pytorch():
    command = [sys.executable, BENCH.with_name("further_ops.py"), "cummax(1)", "reflect"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert "6 cases" in ended.stdout, ended.stderr
