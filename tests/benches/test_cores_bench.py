import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parents[2] / "benches" / "cores.py"


def test_every_side_gets_a_gain():
    command = [sys.executable, BENCH, "--runs", "1", "--threads", "3", "--rows", "block-1024"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert all(side in ended.stdout for side in ("graphc", "ONNX Runtime", "a bare loop"))
