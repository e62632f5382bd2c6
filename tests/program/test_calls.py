"""What goes into a program, and what comes out."""

import json
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import graphc as gc

GRID = np.arange(6, dtype="float32").reshape(2, 3)


def doubling(device=None, dtype="float32"):
    return gc.compile(gc.input("x", ("rows", 3), dtype) * 2, device)


def test_results_come_in_the_structure_of_the_outputs(device):
    x, Pair = gc.input("x", ()), namedtuple("Pair", "first second")
    program = gc.compile({"same": x, "list": [x + 1, (x + 2, x + 1)], "pair": Pair(x * 5, {})}, device)
    result = program(x=1)
    assert result == {"same": 1, "list": [2, (3, 2)], "pair": (5, {})}
    assert isinstance(result["same"], np.ndarray) and result["pair"].first == 5
    assert gc.compile((), device)() == ()


def test_a_dict_passes_names_that_are_not_identifiers():
    program = gc.compile(gc.input("input.1", ()) - gc.input("values", ()) * gc.input("self", ()))
    assert program({"input.1": 7}, values=2, self=3) == 1


def test_an_argument_holds_for_its_call_alone(device):
    x = gc.input("x", ("rows", 3)).set(GRID)
    program = gc.compile(x * 2, device)
    assert_array_equal(program(x=np.ones((5, 3))), np.full((5, 3), 2))
    assert_array_equal(program(), GRID * 2)
    x.set(GRID[:1])
    assert_array_equal(program(), GRID[:1] * 2)


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(np.asfortranarray(GRID), id="column-major"),
        pytest.param(GRID[::-1, ::-1].copy()[::-1, ::-1], id="backwards"),
        pytest.param(np.repeat(GRID, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(
            np.frombuffer(b"\0" + GRID.tobytes(), "float32", offset=1).reshape(2, 3), id="unaligned"
        ),
        pytest.param(GRID.astype(">f4"), id="big-endian"),
        pytest.param(GRID.astype("float64"), id="float64"),
        pytest.param(GRID.astype("int64"), id="integers"),
        pytest.param(GRID.tolist(), id="lists"),
        pytest.param(torch.tensor(GRID.T.copy()).T, id="dlpack"),
        pytest.param(gc.tensor(GRID), id="tensor"),
    ],
)
def test_values_are_converted_where_no_kind_is_lost(device, value):
    result = doubling(device)(x=value)
    assert result.dtype == "float32"
    assert_array_equal(result, GRID * 2)


def test_integers_are_converted_only_where_they_fit():
    program = doubling(dtype="int8")
    assert program(x=np.int64([[1, 2, -3]])).tolist() == [[2, 4, -6]]
    with pytest.raises(gc.DTypeError, match="input 'x' is int8, which cannot hold the value 128"):
        program(x=[[1, 2, 128]])
    with pytest.raises(gc.DTypeError, match="input 'x' is int8, but the value is float32"):
        program(x=GRID)


def test_realize_gives_leaves_that_feed_any_device(device):
    program = doubling(device)
    once = program.realize(x=GRID)
    twice = program.realize(x=once)
    assert isinstance(once, gc.Tensor) and once.shape == (2, 3)
    assert_array_equal(doubling("cpu")(x=twice), GRID * 8)
    assert_array_equal(once.numpy(), GRID * 2)


def test_a_dim_that_no_input_gives_comes_from_the_call(device):
    program = gc.compile(gc.arange(gc.dim("count")) + gc.dim("start"), device)
    assert program(count=3, start=17).tolist() == [17, 18, 19]


def test_the_environment_names_the_default_device(monkeypatch):
    assert doubling().device == "cpu"
    monkeypatch.setenv("GRAPHC_DEVICE", "reference")
    assert doubling().device == "reference"


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"ids": [1, 2]}, gc.UsageError, "no value for the input 'mask'"),
        ({"ids": [1], "mask": [1], "idz": [1]}, gc.UsageError, r"no input or dim 'idz'.*\['ids', 'mask'\]"),
        ({"ids": [1, 2], "mask": [1]}, gc.ShapeError, "dim 'seq' is 2 in input 'ids' but 1 in input 'mask'"),
        ({"ids": [1], "mask": [1], "seq": 4}, gc.ShapeError, "dim 'seq' is 4 in the call but 1 in input"),
        ({"ids": [1], "mask": [1], "seq": -1}, gc.ShapeError, "cannot be negative"),
        ({"ids": [[1]], "mask": [1]}, gc.ShapeError, r"input 'ids' has shape .* \(1, 1\)"),
        ({"ids": [1, [2]], "mask": [1]}, gc.ShapeError, "input 'ids'.*not a regular array"),
        ({"ids": "one", "mask": [1]}, gc.DTypeError, "input 'ids': expected numbers"),
        ([[1], [1]], gc.UsageError, "no value for the input 'mask'"),
    ],
)
def test_a_bad_call_fails_before_anything_runs(device, values, error, message):
    runs = gc.tensor(0)
    product = gc.input("ids", ("seq",)) * gc.input("mask", ("seq",))
    program = gc.compile(product, device, updates={runs: runs + 1})
    with pytest.raises(error, match=message):
        program(values)
    assert runs.item() == 0
    assert program(ids=[2], mask=[3]) == [6] and runs.item() == 1


def test_a_missing_dim_is_named():
    with pytest.raises(gc.UsageError, match="gives the dim 'count'"):
        gc.compile(gc.arange(gc.dim("count")))()


def test_two_inputs_with_one_name_are_refused_at_compile():
    with pytest.raises(gc.UsageError, match="two different inputs are called 'x'"):
        gc.compile(gc.input("x", (2,)) + gc.input("x", (2,)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"outputs": [GRID]}, gc.UsageError, r"output\[0\] is a ndarray"),
        ({"device": "abacus"}, gc.DeviceError, "no device 'abacus'.*cpu"),
        ({"threads": 0}, gc.UsageError, "threads must be at least 1"),
        ({"disable": ["fuse_elementwize"]}, gc.UsageError, "try fuse_elementwise"),
        ({"updates": [1]}, gc.UsageError, "updates is a dict"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        gc.compile(**{"outputs": gc.zeros(2), **options})


def test_a_run_of_like_calls_still_sees_every_change():
    weight, x, bias = gc.tensor(np.ones(3, "float32")), gc.input("x", ("n", 3)), gc.input("bias", ()).set(1)
    program, data = gc.compile(x * weight + bias), np.arange(6, dtype="float32").reshape(2, 3)

    def settle():
        results = [program(x=data + turn) for turn in range(4)]
        assert program._runner.repeated({"x": data}) is not None
        assert [result[0, 0] - results[0][0, 0] for result in results] == [
            weight.numpy()[0] * n for n in range(4)
        ]

    for other in (data[:1], data[::-1], np.asfortranarray(data), data.astype("int32"), data.tolist()):
        settle()
        np.testing.assert_array_equal(program(x=other), np.asarray(other) + 1)
    settle()
    np.testing.assert_array_equal(program({"x": data}, bias=np.array(5, "float32")), data + 5)
    settle()
    np.testing.assert_array_equal(program(x=data, bias=np.array(5, "float32")), data + 5)
    settle()
    with pytest.raises(gc.UsageError, match="no input or dim 'y'"):
        program(x=data, y=data)
    settle()
    weight.set([2, 2, 2])
    np.testing.assert_array_equal(program(x=data), data * 2 + 1)


def test_a_write_to_another_programs_leaf_leaves_the_short_way_open():
    weight, other, data = gc.tensor([2.0]), gc.tensor([0.0]), np.ones(1, "float32")
    program = gc.compile(gc.input("x", (1,)) * weight, "cpu")
    for _ in range(2):
        program(x=data)
    other.set([5])
    assert program._runner.repeated({"x": data}) == [2]
    weight.set([3])
    assert program._runner.repeated({"x": data}) is None and program(x=data) == 3


def test_inputs_are_listed_in_the_order_in_which_they_were_made(tmp_path):
    b, c, a = (gc.input(name, ()) for name in "bca")
    program = gc.compile([a - c, b])
    program.save(tmp_path / "program.graphc")
    assert program.inputs == gc.load(tmp_path / "program.graphc").inputs == ["b", "c", "a"]


def test_a_program_tells_its_inputs_and_outputs_also_once_loaded(tmp_path):
    x, ids = gc.input("x", ("n", 3)), gc.input("ids", (2,), "int32")
    program = gc.compile({"rows": x[ids], "more": [x.sum(1), x > 0]})
    program.save(tmp_path / "program.graphc")
    for own in (program, gc.load(tmp_path / "program.graphc")):
        assert own.inputs == ["x", "ids"] == pickle.loads(pickle.dumps(own.inputs))
        assert json.dumps(own.inputs) == '["x", "ids"]'
        assert [(port.name, port.shape, port.dtype) for port in own.inputs + own.outputs] == [
            ("x", (gc.dim("n"), 3), gc.float32),
            ("ids", (2,), gc.int32),
            ("rows", (2, 3), gc.float32),
            ("output['more'][0]", (gc.dim("n"),), gc.float32),
            ("output['more'][1]", (gc.dim("n"), 3), gc.bool),
        ]
    assert (gc.compile(x).outputs, gc.compile((x, x)).outputs) == (["output"], ["output[0]", "output[1]"])


def test_inputs_come_in_order(device, tmp_path):
    a, b = gc.input("z", ("n",)), gc.input("b", ())
    program, x = gc.compile(b - a + gc.dim("k"), device), np.array([1, 2], "float32")
    program.save(tmp_path / "program.graphc")
    for own in (program, gc.load(tmp_path / "program.graphc", device)):
        assert own(x, 5.0, k=0).tolist() == own(x, b=4.0, k=1).tolist() == [4, 3]
        assert own.realize(x, 0.0, k=0).tolist() == [-1, -2]
    assert "subtract" in str(gc.compile(b - a).profile(x, 5.0))
    with pytest.raises(gc.UsageError, match=r"takes the inputs \['z', 'b'\], but got 3 in order"):
        program(x, 5.0, 0)
    with pytest.raises(gc.UsageError, match="'z' is given both in order and by name"):
        program(x, z=x)


def test_repeated_calls_in_order_take_their_own_values():
    program = gc.compile(gc.input("a", (1,)) - gc.input("b", (1,)))
    values = np.arange(5, dtype="float32")[:, None]
    assert [program(x, values[1]).item() for x in values] == [-1, 0, 1, 2, 3]
