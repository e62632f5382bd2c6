"""A whole compilation comes back from the disk cache, and only for exactly the same inputs."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphc as gc
from graphc.backends import disk_cache
from graphc.ir.node import Op
from graphc.program.definition import define
from graphc.runtime import compilation, compilation_cache

SCRIPT = """
import hashlib
import numpy as np
import graphc as gc
from graphc.runtime import compilation

passes, simplify = [], compilation.simplify
compilation.simplify = lambda *arguments: passes.append(1) or simplify(*arguments)

gc.manual_seed(0)
table, norm = gc.nn.Embedding(10, 16), gc.nn.BatchNorm1d(16)
layers = gc.nn.Sequential(*(gc.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True) for _ in range(8)))
y = layers.eval()(table(gc.input("ids", (1, "seq"), "int64")))
passes.clear()
program = gc.compile(norm(y[0]), disable=["merge_reshapes", "drop_identity", "decide_where"])
results = [program(ids=np.arange(length)[None] % 10) for length in (3, 41)] + [norm.running_mean.numpy()]
print(bool(passes), program.stats.compilations)
print(hashlib.sha256(b"".join(map(bytes, results))).hexdigest(), program.stats.kernels, program.peak_memory())
print(program.explain())
try:
    program(ids=[[1, 10]])
except gc.IndexRangeError as error:
    print(error)
"""


def in_new_process(script, **environment):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def test_a_second_process_runs_no_pass_and_gives_the_same_bits_and_reports(tmp_path):
    first, second = (
        in_new_process(SCRIPT, GRAPHC_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed).splitlines()
        for seed in "12"
    )
    assert (first[0], second[0]) == ("True 1", "False 0")
    assert first[1:] == second[1:]
    assert "index 10 is out of range" in second[-1] and "<string>:13" in second[-1]


@pytest.fixture
def afresh(tmp_path, monkeypatch):
    """Compiles with nothing in the process's memory, and says whether the passes ran."""
    passes, simplify = [], compilation.simplify
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compilation, "_WORTH_CACHING", 0)
    monkeypatch.setattr(compilation, "simplify", lambda *given: passes.append(1) or simplify(*given))
    monkeypatch.setattr(
        compilation_cache, "_source_digest", lambda: "one that edits during the tests do not change"
    )

    def compiled(outputs, **options):
        compilation.compiled.cache_clear()
        passes.clear()
        return gc.compile(outputs, "cpu", **options), bool(passes)

    return compiled


def model(xp, x, weight, bias, scale=2.0, axis=0, function="tanh"):
    return getattr(xp, function)(x @ weight + bias).sum(axis) * scale


CHANGES = {
    "constant": {"scale": 3.0},
    "sign of a constant": {"scale": -2.0},
    "attribute": {"axis": 1},
    "op": {"function": "sin"},
    "dtype": {"dtype": "float64"},
    "shape": {"width": 5},
    "dim": {"rows": "other"},
    "fixed size": {"rows": 4},
    "a weight that becomes an input": {"is_input": True},
    "disabled name": {"disable": ["fuse_epilogue"]},
    "no optimization": {"optimize": False},
}


@pytest.fixture
def checked(afresh, rng):
    """Checks a model with new weights against NumPy, and says whether the passes ran."""

    def check(dtype="float32", width=4, rows="n", is_input=False, disable=(), optimize=True, **changes):
        x, weight, bias = (rng.normal(size=shape).astype(dtype) for shape in ((4, 4), (4, width), (width,)))
        leaf = gc.input("weight", weight.shape, dtype).set(weight) if is_input else gc.tensor(weight)
        y = model(gc, gc.input("x", (rows, 4), dtype), leaf, gc.tensor(bias), **changes)
        program, ran_passes = afresh(y, disable=disable, optimize=optimize)
        assert_allclose(program(x=x), model(np, x, weight, bias, **changes), atol=1e-4)
        leaf.set(-weight)
        assert_allclose(program(x=x), model(np, x, -weight, bias, **changes), atol=1e-4)
        return ran_passes

    return check


def is_worked_out_and_then_found(check):
    """Nodes that other tests left alive lend their lines to the first question, and perhaps the second."""
    return check() and not all(check() for _ in range(3))


@pytest.mark.parametrize("change", CHANGES)
def test_other_weights_share_an_entry_and_no_other_change_does(checked, change):
    assert is_worked_out_and_then_found(checked)
    assert checked(**CHANGES[change])


def test_an_entry_that_is_damaged_or_does_not_load_is_replaced(checked, tmp_path):
    def damage(spoil):
        for entry in tmp_path.rglob("*.graphc-code"):
            if b"_Parts" in entry.read_bytes():
                spoil(entry)

    assert is_worked_out_and_then_found(checked)
    damage(lambda entry: entry.write_bytes(entry.read_bytes().replace(b"TANH", b"SINH")))
    assert is_worked_out_and_then_found(checked)
    damage(lambda entry: disk_cache.write(entry.stem, b"sealed, but no pickle"))
    assert is_worked_out_and_then_found(checked)
    if sys.platform != "win32":  # tests/system/on_windows.py has its access lists
        damage(lambda entry: entry.chmod(0o666))
        assert is_worked_out_and_then_found(checked)


def test_a_users_rule_changes_the_key(afresh):
    def answer(factor):
        @gc.rule("tanh")
        def scaled(x):
            return gc.sin(x) * factor

        return afresh(gc.tanh(gc.input("x", ())), rules=[scaled])[0](x=1)

    assert_allclose([answer(factor) for factor in (2, 2, 3)], np.sin(1) * np.array([2, 2, 3]), rtol=1e-6)


def test_a_model_that_has_moved_is_reported_at_its_new_line(afresh):
    for line in (1, 1, 5):
        source = "\n" * (line - 1) + "y = gc.tanh(gc.input('x', (37,)))"
        exec(compile(source, "model.py", "exec"), scope := {"gc": gc})
        program, _ = afresh(scope["y"])
        assert f"[model.py:{line}]" in program.explain()


def test_a_key_does_not_depend_on_which_equal_values_are_one_object(afresh):
    shape = tuple(range(3))
    questions = [shape, shape], [shape, tuple(range(3))], [shape, tuple(range(4))]
    assert [compilation_cache.cached(asked, lambda at=at: at) for at, asked in enumerate(questions)] == [
        0,
        0,
        2,
    ]


def test_a_deep_graph_comes_back_as_the_same_nodes():
    y = x = gc.input("x", ("n",))
    for _ in range(2000):
        y = gc.tanh(y) + x
    graph = define(y, None).traced().graph
    assert pickle.loads(compilation_cache._pickled(graph)) == graph


@pytest.mark.parametrize("make", [lambda: model, lambda: lambda: 1, lambda: Op("tanh"), object, Path])
def test_what_may_mean_something_else_in_another_process_is_never_stored(afresh, tmp_path, make):
    stranger = make()  # only now, since another test counts the ops that exist
    assert [compilation_cache.cached(stranger, lambda answer=answer: answer) for answer in (1, 2)] == [1, 2]
    assert compilation_cache.cached("some inputs", lambda: stranger) is stranger
    assert not list(tmp_path.iterdir())


def test_an_answer_that_pickle_cannot_name_is_still_given(afresh):
    class Local:
        __module__ = "graphc"

    assert compilation_cache.cached("some inputs", lambda: Local) is Local


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A link to the first of two releases."""
    for release in "12":
        (tmp_path / release).mkdir()
        for name in ("rules.py", "more_rules.py"):
            (tmp_path / release / name).write_text(f"FACTOR = {release}")
        time.sleep(0.02)  # files' clocks are coarse
    (link := tmp_path / "current").symlink_to("1")
    monkeypatch.setattr(compilation_cache, "_PACKAGE", link)
    monkeypatch.setenv("GRAPHC_CACHE_DIR", str(tmp_path))
    return link


def answers(*fresh):
    return [compilation_cache.cached("some inputs", lambda answer=answer: answer) for answer in fresh]


def import_again(monkeypatch, seconds_ago=0):
    monkeypatch.setattr(compilation_cache, "_BEFORE_IMPORT", time.time() - seconds_ago)
    monkeypatch.setattr(compilation_cache, "_AT_IMPORT", compilation_cache._change_times())


@pytest.mark.parametrize(
    "change",
    [
        lambda package: (package / "rules.py").write_text("FACTOR = 3"),
        lambda package: (package / "more_rules.py").unlink(),
        lambda package: (package.unlink(), package.symlink_to("2")),
    ],
    ids=["edited", "deleted", "linked to another release"],
)
@pytest.mark.linux
def test_entries_belong_to_the_source_that_a_process_is_running(package, change, monkeypatch):
    import_again(monkeypatch)
    assert answers(1, 2) == [1, 1]
    change(package)
    assert answers(3, 4) == [3, 4]
    import_again(monkeypatch)
    assert answers(5, 6) == [5, 5]


@pytest.mark.linux
def test_source_that_changed_during_the_import_or_is_missing_has_no_entries(package, monkeypatch):
    import_again(monkeypatch, seconds_ago=60)
    assert answers(1, 2) == [1, 2]
    for file in package.iterdir():
        file.rename(file.with_suffix(".pyc"))
    import_again(monkeypatch)
    assert answers(3, 4) == [3, 4]
