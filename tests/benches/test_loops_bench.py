import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parents[2] / "benches" / "loops.py"
TINY = "--cases lstm cg --width 16 --steps 3 --batches 2 --runs 1 --threads 1"


def test_the_loops_benchmark_agrees_with_its_peers_and_runs_to_its_end():
    """In a new process, since it moves the kernel cache. The scan's peer, JAX, is not in the test extra."""
    ended = subprocess.run([sys.executable, BENCH, *TINY.split()], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert all(peer in ended.stdout for peer in ("PyTorch", "ONNX Runtime", "NumPy"))
