"""A host call as a step: in bodies, in reports and in files."""

import inspect
import json
import pickle

import numpy as np
import pytest

import graphc as gc
from graphc.program import saving
from graphc.program.saving.reading import definition_of

A = np.array([[2, 1], [1, 3]], "float32")


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def iterated(a, x, count=3):
    def step(x, _):
        return gc.cond(x[0] > 0, lambda: gc.linalg.solve(a, x), lambda: x), None

    return gc.scan(step, x, length=count)[0]


def test_in_a_branch_in_a_loop_with_its_gradient(device):
    a, x = gc.input("a", (2, 2)), gc.input("x", (2,))
    y = iterated(a, x)
    program, inverse = gc.compile([y, gc.grad(y.sum(), x)], device), np.linalg.matrix_power(A, -3)
    np.testing.assert_allclose(program(A, [1, 0]), [inverse[:, 0], inverse.sum(0)], rtol=1e-5, atol=1e-6)
    assert program(0 * A, [-1, 5])[0].tolist() == [-1, 5]  # the side that is not taken cannot fail


def test_a_singular_matrix_names_its_line_and_changes_no_state(device):
    a, total = gc.input("a", ("batch", 2, 2)), gc.tensor(A)
    line = next_line()
    inverses = gc.scan(lambda _, __: (None, gc.linalg.inv(a)), None, length=2)[1]
    program = gc.compile(inverses, device, updates={total: total + 1})
    with pytest.raises(np.linalg.LinAlgError) as caught:
        program([A, [[1, 2], [2, 4]]])
    assert str(caught.value) == f"inv: matrix [1] of the batch is singular (built at {line})"
    assert isinstance(caught.value, gc.GraphcError)
    assert total.tolist() == A.tolist()
    program([A])
    assert total.tolist() == (A + 1).tolist()


def test_a_matrix_that_is_not_positive_definite():
    with pytest.raises(gc.LinAlgError, match="cholesky: the matrix is not positive definite"):
        gc.linalg.cholesky(-A).numpy(device="reference")


def test_a_bad_index_is_the_cause_of_the_singular_matrix_that_it_gives():
    with pytest.raises(gc.IndexRangeError, match="index 7"):
        gc.linalg.inv(gc.tensor(A)[gc.tensor([0, 7])]).numpy(device="reference")


def test_a_leaf_is_updated_from_its_own_inverse(device):
    a = gc.Parameter(A)
    program = gc.compile(a + 0, device, updates={a: gc.linalg.inv(a)})
    np.testing.assert_allclose([program(), program(), program()], [A, np.linalg.inv(A), A], rtol=1e-6)


def test_after_a_size_from_data(device):
    x = gc.input("x", ("n",))
    assert gc.compile(gc.linalg.det(gc.diag(x[x > 0])), device)([2, -1, 3]) == 6


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_reports_show_it(device, tmp_path):
    a = gc.input("a", ("n", "n"))
    program = gc.compile(gc.linalg.inv(a * 2).sum(), device)
    program(A)
    assert program.stats.syncs == 2
    assert "* call inv on the host, which adds a sync  [test_host_calls.py:" in program.explain()
    assert (0, 1) in program.to_networkx().edges
    assert program.memory(n=100).arena >= 2 * 4 * 100**2
    program.explain(html=tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text("utf-8").count("call inv on the host") == 2
    row = program.profile(A).kernels[1]
    assert (row.family, row.ops, row.bytes) == ("host", "inv", 2 * A.nbytes)


def test_compare_names_a_rule_that_makes_a_matrix_singular():
    @gc.rule(op="abs")
    def broken(x):
        return x * 0

    y = iterated(abs(gc.input("a", (2, 2))), gc.ones(2))
    assert gc.compare(y, {"a": A}, "reference").ok
    assert gc.compare(y, {"a": A}, "reference", rules=[broken]).culprit == "broken"


def test_autocast_passes_it_by():
    a = gc.tensor(A)
    assert gc.autocast(gc.linalg.det(a @ a)).numpy(device="reference") == 25


@pytest.fixture
def saved(tmp_path):
    a = gc.debug.print("a is {:.1f}", gc.input("a", (2, 2)))
    gc.compile(gc.debug.check_nans(gc.linalg.solve(a, gc.ones(2))), "reference").save(tmp_path / "program")
    return tmp_path / "program"


def test_a_file_holds_names_and_no_paths(saved, capsys):
    assert __file__.encode() not in saved.read_bytes()
    program = pickle.loads(pickle.dumps(gc.load(saved, "reference")))
    np.testing.assert_allclose(program(A), [0.4, 0.2])
    assert capsys.readouterr().out == "a is [[2.0 1.0]\n [1.0 3.0]]\n"
    with pytest.raises(gc.NaNError, match=r"input 'a' has a NaN \(built at <test_host_calls.py>:"):
        program(A * np.nan)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"solve"', '"os.system"', "no host function 'os.system'"),
        ('"solve"', '"inv"', "takes 1 inputs"),
        ('"solve"', '"pinv"', "not like mn,->nm"),
        ('"solve"', '"check_nans"', "one int64"),
        ('".1f"', '"99999999999f"', "format spec"),
        ('".1f", ', "", "texts do not fit"),
    ],
)
def test_a_damaged_call_is_refused(saved, old, new, words):
    document = json.loads(json.dumps(saving.read(saved)[0]).replace(old, new))
    with pytest.raises(gc.FormatError, match=words):
        definition_of(document, {})


def test_onnx_export_refuses_each_by_name(tmp_path):
    a = gc.input("a", (2, 2))
    outputs = [iterated(a, gc.ones(2)), gc.debug.print("{}", gc.linalg.eigh(a).eigenvectors * 2)]
    with pytest.raises(gc.onnx.UnsupportedError) as caught:
        gc.onnx.export(outputs, tmp_path / "model.onnx")
    for name in ("solve", "eigh", "print"):
        assert f"{name}: it runs on the host" in str(caught.value)
