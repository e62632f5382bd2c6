import re
from pathlib import Path

from graphc.testing.cases import CASES


def test_the_code_of_the_manual_runs(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/trust.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(CASES, "mish", None)  # so that the page's case is taken out again
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert {path.name for path in tmp_path.iterdir()} == {"graph.html", "trace.json"}
