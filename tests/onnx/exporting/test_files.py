"""What the file shows its users: names, dims and weights. And what is refused."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import graphc as gc
from graphc import nn
from graphc.ir import dtypes
from graphc.ir.elementwise import Elementwise
from graphc.onnx.exporting import writing
from graphc.tensors.operands import apply
from tests.onnx.exporting.round_trip import Exported, session_of


def signature(values):
    return [
        (x.name, [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim]) for x in values
    ]


def names(values):
    return [x.name for x in values]


def test_inputs_keep_their_names_order_and_dims():
    ids, past = gc.input("z/ids", ("batch", "seq"), "int64"), gc.input("a past", ("batch", "past", 2))
    exported = Exported({"all": gc.concat([past[..., 0], ids], 1)})
    graph = exported.model.graph
    assert signature(graph.input) == [("z/ids", ["batch", "seq"]), ("a past", ["batch", "past", 2])]
    assert signature(graph.output) == [("all", ["batch", "past + seq"])]
    again = gc.onnx.load(exported.data)
    assert {name: x.shape for name, x in again.inputs.items()} == {"z/ids": ids.shape, "a past": past.shape}


def test_a_dim_is_solved_for_or_else_is_an_input():
    n, steps = gc.dim("n"), gc.dim("steps")
    exported = Exported(
        gc.input("x", (2 * n + 1,))[:n, None] * gc.arange(steps) + (n - 5) // 2 + (n - 5) % (steps + 1)
    )
    assert signature(exported.model.graph.input) == [("x", ["2 * n + 1"]), ("steps", [])]
    exported.agrees(*({"x": np.arange(size, dtype="float32"), "steps": 3} for size in (1, 7, 21)))


class Pair(NamedTuple):
    key: gc.Tensor
    value: gc.Tensor


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        (lambda x: -x, ["output"]),
        (lambda x: (x, x, gc.ones(2), gc.tensor([1, 2])), ["output_0", "output_1", "output_2", "output_3"]),
        (lambda x: [-x, [-x, {"a": -x}]], ["output_0", "output_1.0", "output_1.1.a"]),
        (lambda x: {"y": -x, "present": [Pair(x, -x)]}, ["y", "present.0.key", "present.0.value"]),
        (lambda x: {"x": -x, "Neg_0": x * 2, 1: x, "1": x}, ["x_1", "Neg_0", "1", "1_1"]),
    ],
)
def test_outputs_are_named_by_their_structure(structure, expected):
    exported = Exported(structure(gc.input("x", ("n",)))).agrees({"x": np.ones(3, "float32")})
    assert names(exported.model.graph.output) == expected


@pytest.mark.parametrize("as_dict", [False, True])
def test_weights_have_the_state_dicts_names_and_values(as_dict):
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    logits = model(gc.input("ids", ("n",), "int64")) * gc.tensor(np.arange(9, dtype="float32"))
    model[2].bias.set(np.arange(9))
    exported = Exported(logits, state_dict=model.state_dict() if as_dict else model)
    found = {x.name: onnx.numpy_helper.to_array(x) for x in exported.model.graph.initializer}
    assert "2.weight" not in found
    for name in ("0.weight", "1.weight", "1.bias", "2.bias"):
        np.testing.assert_array_equal(found[name], model.state_dict()[name].numpy())
    assert names(exported.model.graph.input) == ["ids"]


def test_an_imported_weight_that_a_call_may_replace_stays_so(parse):
    model = parse("(float[n] x, float[2] gain) => (float[n] y) { y = Mul(x, gain) }", gain=np.float32([2, 3]))
    session = session_of(Exported(gc.onnx.load(model).outputs).data)
    x = np.ones(2, "float32")
    assert session.run(None, {"x": x})[0].tolist() == [2, 3]
    assert session.run(None, {"x": x, "gain": x * 5})[0].tolist() == [5, 5]


def test_the_same_graph_gives_the_same_bytes():
    def build():
        x = gc.input("x", ("n", "m"))
        return gc.scan(lambda c, row: (c + row[row > 0].sum(), c), 0.0, x), x[x > 1]

    assert Exported(build()).data == Exported(build()).data


@pytest.fixture
def linear():
    return nn.Linear(40, 30, dtype="float32")(gc.input("x", ("n", 40))) @ gc.tensor(
        np.eye(30, dtype="float32")
    )


@pytest.mark.parametrize("asked", [False, True])
def test_weights_beyond_protobufs_limit_go_beside_the_file(asked, linear, tmp_path, monkeypatch):
    if not asked:
        monkeypatch.setattr(writing, "LARGEST_FILE", 5000)
    gc.onnx.export(linear, path := tmp_path / "model.onnx", external_data=asked)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 2000
    onnx.checker.check_model(path, full_check=True)
    feed = {"x": np.ones((2, 40), "float32")}
    expected = gc.compile(linear, "reference")(feed)
    assert gc.testing.nmse(expected, session_of(path).run(None, feed)[0]) < 1e-10
    assert (
        gc.testing.nmse(expected, gc.compile(gc.onnx.load(path).outputs, "reference")(feed)["output"]) < 1e-10
    )


def test_an_export_that_fails_while_it_writes_destroys_nothing(linear, tmp_path, monkeypatch):
    gc.onnx.export(linear, path := tmp_path / "model.onnx", external_data=True)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(*arguments):
        raise OSError("no space left")

    monkeypatch.setattr(type(path), "write_bytes", full_disk)
    with pytest.raises(OSError, match="no space left"):
        gc.onnx.export(linear * gc.tensor(np.ones((20, 1, 30), "float32")), path, external_data=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_saved_program_or_a_folder_is_not_overwritten(linear, tmp_path):
    gc.compile(linear, "reference").save(path := tmp_path / "program")
    with pytest.raises(gc.UsageError, match="holds a saved program"):
        gc.onnx.export(linear, path)
    with pytest.raises(gc.UsageError, match="not an ordinary file"):
        gc.onnx.export(linear, tmp_path)


def test_one_error_lists_every_cause_with_its_line(tmp_path):
    cube_root = Elementwise("cube_root", 1, dtypes.FLOATS, np.cbrt, None, saved=None, signature=None)
    (path := tmp_path / "model.onnx").write_text("old")
    line = sys._getframe().f_lineno
    x, twin = gc.input("x", ("n", 3)), gc.input("x", ("n", 3))
    trained = nn.BatchNorm1d(3)(x)
    looped = gc.scan(lambda carry, row: (apply(cube_root, carry + row), None), gc.zeros(3), twin)[0]
    with pytest.raises(gc.onnx.UnsupportedError) as error:
        gc.onnx.export([trained, looped], path)
    title, *causes = str(error.value).splitlines()
    assert title == "model.onnx cannot be exported:"
    for words, offset in (("two different inputs are called 'x'", 1), ("call eval()", 2), ("cube_root", 3)):
        assert any(words in cause and f"{__file__}:{line + offset})" in cause for cause in causes), causes
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y, path: gc.onnx.export([], path), "there are no outputs"),
        (lambda y, path: gc.onnx.export(nn.ReLU(), path), "output is a ReLU"),
        (lambda y, path: gc.onnx.export({"a": [y, 1]}, path), r"output\['a'\]\[1\] is a int"),
        (lambda y, path: gc.onnx.export(y, None), "the file's path, not a NoneType"),
        (lambda y, path: gc.onnx.export(y, path, state_dict={"w": np.ones(2)}), "state_dict is a module"),
    ],
)
def test_bad_arguments_are_named(call, message, linear, tmp_path):
    with pytest.raises(gc.UsageError, match=message):
        call(linear, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_deep_graph_needs_no_recursion():
    y = gc.input("x", ("n",))
    for _ in range(3000):
        y = gc.sin(y)
    assert Exported(y).ops == {"Sin": 3000}


def test_an_export_needs_neither_onnxruntime_nor_a_compiler(tmp_path):
    script = "import sys, graphc as gc; gc.onnx.export(gc.ones(2), sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.onnx"], text=True).split()
    assert not {"onnxruntime", "llvmlite", "torch"} & set(loaded)
