import runpy
from pathlib import Path


def test_the_quickstart_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quickstart.py"))
    text = capsys.readouterr().out
    assert "(1000, 10)" in text and "optimized and unoptimized agree" in text
