"""Loops, branches and sizes from data, in files and in copies."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open

import graphc as gc
from graphc.cli import main
from graphc.program import saving
from tests.saving import samples


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graphc"


@pytest.fixture(params=["file", "pickle", "deepcopy"])
def copied(request, path):
    def from_file(program):
        program.save(path)
        return gc.load(path, program.device)

    ways = {"file": from_file, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}
    return ways[request.param]


@pytest.mark.parametrize("sample", samples.SAMPLES)
def test_a_file_has_the_oldest_version_that_holds_it(sample, path):
    samples.compiled(sample).save(path)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["graphc.program"] == (
            "1" if sample in samples.OF_FIXTURE["program_v1"] else "2"
        )


def test_a_copy_gives_the_same_bits_and_has_state_of_its_own(copied):
    program = samples.compiled(*samples.OF_FIXTURE["program_v2"])
    found, expected = map(samples.second_run, (copied(program), program))
    for name, value in expected.items():
        assert_array_equal(found[name], value, strict=True, err_msg=name)


def test_a_copied_model_is_the_one_that_its_copied_loop_and_size_read():
    weight, x = gc.Parameter(np.float32(2)), gc.input("x", ("n",))
    program = gc.compile(gc.scan(lambda y, row: (y * weight + row, None), 0.0, x[x > weight])[0], "reference")
    other_weight, other = copy.deepcopy((weight, program))
    other_weight.set(3)
    assert (program(x=[3, 4, 1, 5]), other(x=[3, 4, 1, 5])) == ((3 * 2 + 4) * 2 + 5, 4 * 3 + 5)


@pytest.mark.parametrize(
    "side",
    [lambda x: x[4], lambda x: x.reshape(2, -1).sum(), lambda x: x[8 // (x.shape[0] - 3)]],
    ids=["index", "reshape", "division"],
)
def test_a_branch_that_is_not_taken_still_cannot_fail(side, copied):
    x, taken = gc.input("x", ("n",)), gc.input("taken", (), "bool")
    program = copied(gc.compile(gc.cond(taken, lambda: side(x), lambda: -1), "cpu"))
    assert program(x=np.ones(3), taken=False) == -1
    assert program(x=np.ones(6), taken=True) > 0
    with pytest.raises((gc.ShapeError, gc.IndexRangeError)):
        program(x=np.ones(3), taken=True)


def test_a_check_in_a_body_keeps_its_line(copied):
    table, ids = gc.tensor([1.0, 2.0]), gc.input("ids", ("n",), "int64")
    program = copied(gc.compile(gc.scan(lambda y, at: (y + table[at], None), 0.0, ids)[0], "reference"))
    assert program(ids=[0, 1, 1]) == 5
    with pytest.raises(gc.IndexRangeError, match=r"index 2 is out of range.*<test_control\.py>:\d+"):
        program(ids=[0, 2, 1])


def test_an_input_that_only_gives_a_size_is_kept(copied):
    program = copied(gc.compile(gc.ones((gc.input("count", (), "int64"),)), "reference"))
    assert program(count=3).tolist() == [1, 1, 1]


def test_building_again_gives_the_same_bytes(path):
    def saved():
        x = gc.input("x", ("n",))
        gc.compile(x[x > 0] + x[x < 0], "reference").save(path)
        return path.read_bytes()

    assert saved() == saved()


def test_sizes_stay_apart_from_those_of_the_process_that_loads(path):
    """Each process numbers its sizes from 0."""
    start = "import sys, graphc as gc; x = gc.input('x', ('n',))\n"
    saving = "gc.compile(x[x > 0] + x[x > 1], 'reference').save(sys.argv[1])"
    loading = """
own = x[x < 0]
loaded = gc.load(sys.argv[1], 'reference')
print(loaded(x=[2, -1, 3]), gc.compile(own, 'reference')(x=[2, -1, 3]))
loaded(x=[2, 1, 3])
"""
    subprocess.run([sys.executable, "-c", start + saving, path], check=True)
    done = subprocess.run([sys.executable, "-c", start + loading, path], capture_output=True, text=True)
    assert done.stdout == "[4. 6.] [-1.]\n"
    assert (
        "ShapeError: add: shapes do not broadcast" in done.stderr and "@" not in done.stderr.split("\n")[-2]
    )


def nested(depth):
    def inside(y, left):
        return gc.cond(y > 0, lambda: inside(y + 1, left - 1), lambda: y) if left else y

    return gc.compile(inside(gc.input("x", ()), depth), "reference")


def test_bodies_nest_to_a_limit(path):
    nested(32).save(path)
    assert gc.load(path, "reference")(x=1) == 33
    with pytest.raises(gc.UsageError, match="nest more than 32 deep"):
        nested(33).save(path)


@pytest.fixture
def running_sums(path):
    x = gc.input("x", ("n",))
    sums = gc.scan(lambda y, row: (y + row, y + row), 0.0, x[x > 0])[1]
    gc.compile(gc.cond(sums.sum() > 1, lambda: sums, lambda: -sums), "reference").save(path)
    return [str(path), "--device", "cpu", "--input", "x=[1,-2,3]"]


def test_the_command_line_runs_it(running_sums, tmp_path):
    main(["run", *running_sums, "--output", str(tmp_path / "y.npy")])
    assert_allclose(np.load(tmp_path / "y.npy"), [1, 4])


def test_the_command_line_explains_it(running_sums, capsys):
    main(["explain", *running_sums])
    assert "for each of" in capsys.readouterr().out


def test_version_1_has_no_hints(path):
    x = gc.input("x", ("n",))
    gc.compile(gc.grad(gc.sort(x)[0], x), "reference").save(path)
    document, values = saving.read(path)
    assert gc.load(path, "reference")(x=[3, 1, 2]).tolist() == [0, 1, 0]
    (scatter,) = (attributes for op, _, attributes, _ in document["nodes"] if op == "scatter")
    assert scatter.keys() == {"axis", "add"}
    scatter["distinct"] = True
    saving.write(document, values, path)
    with pytest.raises(gc.FormatError, match="distinct"):
        gc.load(path)
