import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_RANKS = [Path(sys.executable).with_name("mpiexec"), "-n", "2"]
TINY = ["--layers", "1", "--width", "32", "--context", "16", "--batch", "5", "--lr", "0.01", "--sample", "30"]
LINE = "the café is open, so come in.\n"


def run(folder, script, *arguments, launcher=()):
    command = [*launcher, sys.executable, EXAMPLES / script, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", timeout=300)


def test_the_cnn_reads_97_percent_of_unseen_digits(tmp_path):
    result = run(tmp_path, "train_digits.py")
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", result.stdout)[1]) >= 97
    assert (tmp_path / "digits_loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_gpt_learns_a_text_on_two_ranks_and_one_process_resumes_it(tmp_path):
    (tmp_path / "text.txt").write_text(LINE * 40, encoding="utf-8-sig", newline="\r\n")
    arguments = ["text.txt", *TINY, "--checkpoint", "run.safetensors", "--prompt", "the ca"]
    first = run(tmp_path, "train_gpt.py", *arguments, "--steps", "150", launcher=TWO_RANKS)
    assert first.returncode == 0, first.stderr
    assert f"of {len(set(LINE))} kinds" in first.stdout
    assert first.stdout.count("ranks: 2") == 1
    second = run(tmp_path, "train_gpt.py", *arguments, "--steps", "200")
    assert "resuming after step 150" in second.stdout, second.stderr
    assert float(re.search(r"step 200: .* held out ([\d.]+)", second.stdout)[1]) < 0.2
    assert "the café is" in second.stdout
    assert (tmp_path / "gpt_loss.png").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "the text has 0 characters"), ((LINE * 40).encode("utf-16"), "is not UTF-8 text")],
    ids=["empty", "UTF-16"],
)
def test_a_text_that_cannot_be_learnt_gets_one_line(tmp_path, content, message):
    (tmp_path / "text.txt").write_bytes(content)
    result = run(tmp_path, "train_gpt.py", "text.txt")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
