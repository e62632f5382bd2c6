"""The manual's code runs as it stands, and its lists are whole."""

import inspect
import re
import subprocess
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import graphc as gc
from graphc.runtime.compilation import OPTIMIZATIONS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}
CODE = {name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for name, text in TEXTS.items()}
NAMESPACES = ["", "nn.", "optim.", "optim.lr_scheduler.", "random.", "testing.", "onnx.", "distributed."]
NAMESPACES += ["debug.", "linalg.", "fft."]


def find(name):
    return reduce(getattr, filter(None, name.split(".")), gc)


def written(name):
    """A function as the API page gives it."""
    signature = inspect.signature(find(name))
    plain = [
        part.replace(annotation=part.empty, default=str(part.default))
        if isinstance(part.default, np.dtype)
        else part.replace(annotation=part.empty)
        for part in signature.parameters.values()
    ]
    return name + str(inspect.Signature(plain)).replace("'", '"')


@pytest.mark.parametrize("page", [name for name, code in CODE.items() if code])
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    # MPI, once started, stays for the life of a process, and so does a module in another's place.
    if "gc.distributed" in CODE[page] or "sys.modules" in CODE[page]:
        subprocess.run(
            [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}\n{CODE[page]}"], check=True
        )
    else:
        exec(CODE[page], {"__name__": page})


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", TEXTS[page]):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in TEXTS["README.md"]] == ["README.md"]


def test_the_api_page_has_every_name_and_each_function_as_it_is():
    names = [space + name for space in NAMESPACES for name in find(space).__all__]
    wanted = [written(name) if inspect.isfunction(find(name)) else name for name in names]
    assert [text for text in wanted if f"`{text}`" not in TEXTS["api.md"]] == []


def test_every_name_that_can_be_disabled_is_documented():
    assert [name for name in OPTIMIZATIONS if f"`{name}`" not in TEXTS["architecture.md"]] == []


@pytest.mark.parametrize(("page", "owner"), [("training.md", "nn."), ("models.md", "nn.Module.")])
def test_a_tables_signatures_are_the_codes(page, owner):
    cells = " ".join(re.findall(r"^\| (.*?) \|", TEXTS[page], re.MULTILINE))
    calls = re.findall(r"`((\w+)\(.*?\))`", cells)
    assert calls
    for call, name in calls:
        assert owner + call == re.sub(r"self(, )?", "", written(owner + name))
