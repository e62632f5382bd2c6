import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "benches" / "blocks.py"


@pytest.mark.parametrize("mode", [[], ["--train"]])
def test_blocks_agree_with_their_peers(mode):
    blocks = ["segmentation-head", "graph-attention"]
    command = [sys.executable, BENCH, "--runs", "1", "--blocks", *blocks, *mode]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert all(name in ended.stdout for name in blocks)
