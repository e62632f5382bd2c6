"""The page that `explain` writes, in a headless browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import networkx as nx
import pytest

import graphc as gc
from graphc.ir.node import built_at

HOSTILE = "</script><img src=x onerror=document.title='hit'><!-- $data & \u2028é"
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
FLAGS += " --disable-component-update --disable-sync --window-size=1400,900 --dump-dom"


def explained(folder, program):
    """What visit.js finds as it clicks its way through the program's page."""
    page = folder / "page.html"
    assert program.explain(html=page) == program.explain()
    with page.open("a", encoding="utf-8") as file:
        file.write(f"<script>{Path(__file__).with_name('visit.js').read_text('utf-8')}</script>")
    browser = next(filter(shutil.which, ["chromium", "chromium-browser", "google-chrome"]), None)
    assert browser, "this test needs Chromium, which `make test` installs"
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    command = [browser, *FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output></body>", dom, re.DOTALL)[1]))


def data_of(program, folder):
    program.explain(html=folder / "page.html")
    return json.loads(re.search('json">(.*?)</script>', (folder / "page.html").read_text("utf-8"))[1])


@pytest.fixture(scope="module")
def model():
    @gc.rule(op="tanh", name="<b>rule</b>")
    def by_sigmoid(x):
        return 2 * gc.sigmoid(2 * x) - 1

    x = gc.input(HOSTILE, ("batch", "<i>seq</i>", 16))
    for _ in range(12):
        x = gc.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()(x)
    return gc.compile({HOSTILE: gc.tanh(x.sum(1))}, rules=[by_sigmoid])


@pytest.fixture(scope="module")
def seen(model, tmp_path_factory):
    return explained(tmp_path_factory.mktemp("page"), model)


def test_twelve_layers_fold_into_a_screen_or_two_and_unfold(model, seen):
    folded, unfolded = seen["folded"], seen["unfolded"]
    before, after = (int(re.search(r"\d+", text)[0]) for text in seen["folds"])
    assert before == 12 and after >= 11  # a layer's first or last kernel may be fused with its neighbour
    assert folded["height"] < 1500 and folded["kernels"] <= 16 and folded["ops"] <= 50
    assert unfolded["kernels"] == model.stats.kernels and unfolded["ops"] > 250
    assert seen["refolded"] == folded


def test_every_row_has_its_dot_and_its_edges(seen):
    for state in (seen["folded"], seen["unfolded"]):
        assert state["dots"] == state["ops"] + state["kernels"] + 2 and state["strayDots"] == 0
        assert state["edges"] > state["dots"]


def test_the_graph_is_shown_before_and_after(seen):
    assert {"tanh", "layer_norm", "attention"} <= set(seen["before"]) and "sigmoid" not in seen["before"]
    assert {"sigmoid", "attention"} <= set(seen["after"]) and "tanh" not in seen["after"]


def test_a_click_shows_shapes_and_source(model, seen):
    assert "float32[batch, 16]" in seen["op"] and "test_page.py:" in seen["op"]
    assert "gc.tanh(x.sum(1))" in seen["op"]
    launch = int(re.match(r"Kernel (\d+): attention", seen["kernel"])[1])
    assert seen["source"] == model.explain(source=launch) and seen["litEdges"] >= 2
    assert str(model.peak_memory()) in seen["overview"]


def test_names_stay_text(seen):
    assert seen["before"][0] == HOSTILE and seen["before"][-1] == f"output[{HOSTILE!r}]"
    assert "<b>rule</b>" in seen["overview"] and "<i>seq</i>" in seen["kernel"]
    assert seen["markup"] == 0 and seen["title"] != "hit"


def test_the_page_asks_for_nothing_else(model, seen, tmp_path):
    model.explain(html=str(tmp_path / "page.html"))
    assert seen["requests"] == 0 and "default-src 'none'" in (tmp_path / "page.html").read_text("utf-8")


def test_every_kind_of_program_has_a_page(device, tmp_path):
    x, state = gc.input("x", ("n",)), gc.tensor([1.0])
    outputs = [x, gc.ones(3), state, gc.sort(x), gc.random.uniform(()), x[gc.arange(2)]]
    for program in (gc.compile((), device), gc.compile(outputs, device, updates={state: gc.zeros(1)})):
        data = data_of(program, tmp_path)
        assert len(data["sourceOfLaunch"]) == program.stats.kernels
    for column in (data["written"], data["compiled"]):
        assert sum(row["kind"] == "output" for row in column["rows"]) == len(outputs)
        assert all(source < at for at, row in enumerate(column["rows"]) for source in row["reads"])


def test_a_mask_that_all_layers_read_does_not_keep_the_first_from_folding(tmp_path):
    x, mask = gc.input("x", ("n", 8)), gc.softmax(gc.input("mask", ("n", 8)))
    for _ in range(6):
        x = gc.nn.Linear(8, 8)(gc.nn.Linear(8, 8)(gc.nn.Linear(8, 8)(x)) * mask)
    data = data_of(gc.compile(x, "reference"), tmp_path)
    for side in ("written", "compiled"):
        assert [found["times"] for found in data[side]["repeats"]] == [6]


def test_a_file_that_is_no_script_is_not_quoted(tmp_path):
    (tmp_path / "secret.txt").write_text("hush-hush")
    with built_at((str(tmp_path / "secret.txt"), 1)):  # as a loaded program's may be
        y = gc.exp(gc.input("x", (2,)))
    gc.compile(y, "reference").explain(html=tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "secret.txt:1" in text and "hush-hush" not in text


def test_html_is_a_path():
    with pytest.raises(gc.UsageError, match="path of the page"):
        gc.compile((), "reference").explain(html=True)


@pytest.fixture(scope="module")
def looping():
    def step(state, x):
        state = gc.tanh(state @ weight + x)
        return gc.cond(state.sum() > 0, lambda: gc.sin(state), lambda: gc.cos(state)), None

    weight, xs = gc.Parameter(gc.random.normal((4, 4)).numpy()), gc.input("xs", ("time", 4))
    return gc.compile(gc.sqrt(gc.scan(step, gc.exp(gc.input("start", (4,))), xs)[0]))


def test_both_columns_show_each_body_under_its_step(looping, tmp_path):
    data = data_of(looping, tmp_path)
    for rows in (data["written"]["rows"], data["compiled"]["rows"]):
        steps = [(row["name"], row["depth"]) for row in rows if row["kind"] == "step"]
        assert steps == [("for each of time rows", 0), ("if a condition holds", 1), ("else", 1)]
        at = {op["name"]: number for number, row in enumerate(rows) for op in [row, *row["ops"]]}
        assert [rows[at[name]]["depth"] for name in ("exp", "tanh", "sin", "cos", "sqrt")] == [0, 1, 2, 2, 0]
        assert "gc.tanh(state" in rows[at["tanh"]]["code"]
        edges = nx.DiGraph([(source, number) for number, row in enumerate(rows) for source in row["reads"]])
        assert all(source < reader for source, reader in edges.edges)
        assert {at[name] for name in ("start", "exp", "xs", "tanh")} <= nx.ancestors(edges, at["cos"])
        assert {at["sin"], at["cos"]} <= nx.ancestors(edges, at["sqrt"])
        assert not nx.has_path(edges, at["sin"], at["cos"])


def test_the_graph_of_launches_has_edges_between_steps(looping):
    graph = looping.to_networkx()
    at = {op: number for number, ops in graph.nodes(data="ops") for op in ops.split(", ")}
    assert nx.is_directed_acyclic_graph(graph) and nx.ancestors(graph, at["sqrt"]) == set(graph) - {
        at["sqrt"]
    }
    assert nx.has_path(graph, at["exp"], at["tanh"]) and not nx.has_path(graph, at["sin"], at["cos"])
    assert graph.nodes[at["cos"]]["within"] == ["for each of time rows", "else"]


def test_a_size_from_data_is_a_step_that_reads_its_count(tmp_path):
    x = gc.input("x", ("n",))
    data = data_of(gc.compile(gc.exp(x[x > 0])), tmp_path)
    for rows in (data["written"]["rows"], data["compiled"]["rows"]):
        (step,) = (row for row in rows if row["kind"] == "step")
        count = rows[step["reads"][0]]
        assert step["name"].startswith("read the size")
        assert "reduction" in (count["kind"], rows[count["reads"][0]]["kind"])
