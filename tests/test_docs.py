"""The code on the pages that a newcomer starts with runs as it stands."""

import re
from pathlib import Path

import pytest

from graphc.runtime.compilation import OPTIMIZATIONS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_a_pages_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_every_name_that_can_be_disabled_is_documented():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert [name for name in OPTIMIZATIONS if f"`{name}`" not in text] == []
