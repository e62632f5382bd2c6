"""Equal formulas are one node, but each program is reported at its own lines."""

import copy
import gc as collector
import inspect
import re
import weakref

import numpy as np
import pytest

import graphc as gc
from graphc.backends import checked
from graphc.ir import elementwise as ew
from graphc.program import saving


def here():
    return inspect.currentframe().f_back.f_lineno


def lines_in(text):
    return {int(line) for line in re.findall(r"test_origins\.py>?:(\d+)", str(text))}


def twice(function, *arguments):
    """`function` of the same tensors, on two lines; and those lines."""
    first = function(*arguments), here()
    second = function(*arguments), here()
    return first, second


def explained(outputs, **options):
    return lines_in(gc.compile(outputs, "reference", **options).explain())


def test_explain_names_the_line_of_its_own_program_whichever_was_built_or_compiled_last():
    built = twice(gc.exp, gc.input("x", (3,)))
    assert built[0][0].node is built[1][0].node
    programs = [(gc.compile(y, "cpu"), line) for y, line in built]
    assert programs[0][0]._runner.compilation is programs[1][0]._runner.compilation
    for program, line in programs:
        assert lines_in(program.explain()) == lines_in(program.to_networkx().nodes[0]["line"]) == {line}


def test_a_step_deep_in_a_graph_keeps_its_line():
    for y, line in twice(gc.exp, gc.input("x", (3,))):
        assert explained(gc.sin(y), optimize=False) == {line, here()}


def test_a_program_that_builds_a_node_twice_has_the_earlier_line():
    (first, line), (second, _) = twice(gc.exp, gc.input("x", (3,)))
    assert explained(second + first, optimize=False) == {line, here()}


def test_the_page_has_the_lines_of_ops_and_of_rules(tmp_path):
    x, line_of_x = gc.input("x", (3,)), here()
    for y, line in twice(gc.Tensor.__truediv__, x, 2):
        text = gc.compile(y, "reference").explain(html=tmp_path / "page.html")
        assert "multiply_by_exact_reciprocal" in text
        assert lines_in((tmp_path / "page.html").read_text("utf-8")) == {line, line_of_x}


@pytest.mark.parametrize("run", [lambda y: gc.compile(y)(), gc.Tensor.numpy], ids=["program", "numpy"])
@pytest.mark.parametrize(
    ("function", "error"), [(gc.take, gc.IndexRangeError), (gc.Tensor.__add__, gc.ShapeError)]
)
def test_a_failed_run_names_its_own_line(function, error, run):
    x, ids = gc.input("x", ("n",)).set([1, 2]), gc.input("ids", ("m",), "int64").set([0, 1, 7])
    for y, line in twice(function, x, ids) * 2:
        with pytest.raises(error) as caught:
            run(y)
        assert lines_in(caught.value) == {line}


def test_an_overflow_names_its_own_line():
    for y, line in twice(gc.broadcast_to, gc.input("x", ()), ("n", "n")):
        with pytest.raises(gc.LimitError) as caught:
            gc.compile(y, "reference")(x=1, n=2**40)
        assert lines_in(caught.value) == {line}


def test_the_checked_mode_names_its_own_line(monkeypatch):
    def stray(*arguments):
        raise checked.Stray("strayed")

    monkeypatch.setattr(checked, "enabled", True)
    monkeypatch.setattr(checked, "_launch", stray)
    for y, line in twice(gc.exp, gc.input("x", (1039,))):
        with pytest.raises(gc.DeviceError, match="strayed") as caught:
            gc.compile(y, "cpu")(x=np.ones(1039))
        assert lines_in(caught.value) == {line}


def test_compare_names_its_own_line_for_a_users_rule():
    wrong = gc.rule("exp")(lambda x: x + 1)
    for y, line in twice(gc.exp, gc.input("x", (3,))):
        assert lines_in(gc.compare(y * 2, {"x": np.ones(3)}, "reference", rules=[wrong]).line) == {line}


def test_compare_names_its_own_line_for_a_rule_of_graphc(monkeypatch):
    """Halving becomes a product, which is planted wrong. No other test has this shape in a cache."""
    monkeypatch.setattr(ew.MULTIPLY, "numpy", np.add)
    for y, line in twice(gc.Tensor.__truediv__, gc.input("x", (1049,)), 2):
        report = gc.compare(gc.sin(y), {"x": np.ones(1049)}, "reference")
        assert (report.culprit, lines_in(report.line)) == ("multiply_by_exact_reciprocal", {line})


def test_a_gradient_has_the_line_of_the_step_that_it_is_of():
    x = gc.input("x", (3,))
    gradients = [(gc.grad(y.sum(), x), line, here()) for y, line in twice(gc.sin, x)]
    for gradient, line, line_of_sum in gradients:
        assert explained(gradient, optimize=False) - {line_of_sum} == {line}


def test_autocast_keeps_the_lines():
    x = gc.input("x", (3, 3))
    for y, line in [(gc.autocast(y), line) for y, line in twice(gc.matmul, x, x)]:
        assert explained(y, optimize=False) == {line}


def test_a_file_and_a_copy_keep_their_lines_and_change_no_other_programs(tmp_path):
    x, line_of_x = gc.input("x", (3,)), here()
    for y, line in twice(gc.Tensor.__add__, x, 5):
        (program := gc.compile(y, "reference")).save(path := tmp_path / "file")
        assert {place[1] for place in saving.read(path)[0]["places"]} == {line, line_of_x}
        for same in (gc.load(path, "reference"), copy.deepcopy(program), program):
            assert lines_in(same.explain()) == {line}


def test_lines_keep_no_graph_alive():
    x = gc.tensor([1.0, 2.0])
    y = gc.grad(gc.sin(x * 3).sum(), x)
    y.numpy()
    watched = [weakref.ref(tensor.node) for tensor in (x, y)]
    del x, y
    collector.collect()
    assert [node() for node in watched] == [None, None]
