"""Arrays as data and as formulas, and other libraries' code on them."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import einops
import einops.array_api
import numpy as np
import pytest

import graphc as gc
import graphc.array_api as xp


def test_a_tensors_namespace_builds_formulas_for_every_size():
    x = gc.input("x", ("rows", 3))
    assert x.__array_namespace__() is xp is gc.array_api
    y = xp.asarray(x)
    y -= xp.mean(y, axis=0)
    y[:, 0] = xp.arange(x.shape[0], dtype=xp.float32)
    program = gc.compile([y, gc.grad(xp.sum(xp.square(y)), x)])
    for rows in (1, 4):
        value = np.arange(3.0 * rows, dtype="float32").reshape(rows, 3)
        centred = value - value.mean(0)
        found, gradient = program(value)
        assert np.array_equal(found, np.c_[np.arange(rows), centred[:, 1:]])
        assert np.array_equal(gradient, 2 * centred * [0, 1, 1])
    with pytest.raises(ValueError, match="revisions"):
        x.__array_namespace__(api_version="1999.01")


def test_data_runs_on_its_device_and_compiles_once_for_every_size(device, monkeypatch):
    def work(size):
        x = xp.arange(size, dtype=xp.float32, device=device)
        y = xp.sum(x * 0.5 + size)
        assert y.device == x.device and y.device in xp.__array_namespace_info__().devices()
        return float(y)

    assert work(4) == 19
    monkeypatch.setattr(gc.Program, "__init__", None)
    assert work(9) == 99


def test_an_assignment_changes_only_its_own_array():
    source = np.arange(4.0)
    x = xp.asarray(source)
    others = [
        x[:],
        xp.reshape(x, (4,)),
        +x,
        xp.asarray(x, copy=True),
        copy.copy(x),
        pickle.loads(pickle.dumps(x)),
    ]
    formula, same = gc.sin(x) * 0 + x, xp.asarray(x, copy=False)
    x[1] = source[2] = 9
    x[x > 8] += 1
    np.asarray(x)[0] = 7
    assert same.tolist() == [0, 10, 2, 3]
    assert all(y.tolist() == [0, 1, 2, 3] for y in (*others, formula))


@pytest.mark.parametrize("make", [xp.asarray, lambda x: xp.asarray(gc.tensor(x))])
def test_a_mask_takes_a_value_for_each_place_or_one_for_all(make):
    for mask, values in [
        ([True, False, True], [7, 8]),
        ([True, False, True], [7]),
        (False, np.zeros((0, 3), int)),
    ]:
        x, expected = make(np.arange(3)), np.arange(3)
        x[make(np.array(mask))] = make(np.array(values))
        expected[np.array(mask)] = values
        assert x.tolist() == expected.tolist()


@pytest.mark.parametrize("table", [[], [0.0, np.nan, 2.0], [1j, 2]])
def test_isin_beyond_integers(table):
    x = np.array([-0.0, np.nan, 2.0, 3.0])
    assert (
        xp.isin(xp.asarray(x), xp.asarray(table), invert=True).tolist()
        == np.isin(x, table, invert=True).tolist()
    )


def test_a_size_from_data_is_an_int_unless_an_input_decides_it():
    leaf = gc.tensor([1.0, 0.0, 2.0])
    picked = xp.asarray(leaf)[xp.asarray(leaf) > 0]
    assert picked.shape == (2,) and gc.grad(picked.sum(), leaf).tolist() == [1, 0, 1]
    leaf.set([1.0, 1.0, 1.0])
    with pytest.raises(gc.ShapeError, match="its data now gives another"):
        picked.numpy()
    assert isinstance(xp.unique_values(gc.input("x", (3,))).shape[0], gc.Dim)


def test_transforms_take_code_that_is_written_for_the_standard():
    def loss(x):
        space = x.__array_namespace__()
        return space.sum(x * x * space.asarray([1.0, 2.0]))

    x = xp.asarray([3.0, 4.0])
    assert gc.jit(gc.grad(loss))(x).tolist() == gc.grad(loss)(x).tolist() == [6, 16]
    with pytest.raises(gc.UsageError, match="leaves no formula"):
        gc.grad(loss(x), x)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: x[3], gc.IndexRangeError),
        (lambda x: x[xp.asarray([3])], gc.IndexRangeError),
        (lambda x: x[xp.asarray([True])], gc.IndexRangeError),
        (lambda x: x.__setitem__(0, 0.5), gc.DTypeError),
        (lambda x: x.__setitem__(slice(2), x), gc.ShapeError),
        (lambda x: x.__itruediv__(2), gc.DTypeError),
        (lambda x: x.__iadd__(x[:, None]), gc.ShapeError),
        (lambda x: x + x[:2], gc.ShapeError),
        (lambda x: x + 300, gc.DTypeError),
        (lambda x: x + x.to_device("reference"), gc.UsageError),
        (lambda x: bool(x), gc.ShapeError),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, error):
    x = xp.asarray([1, 2, 3], dtype=xp.int8)
    with pytest.raises(error):
        call(x)
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize("einops", [einops, einops.array_api])
def test_einops_on_dynamic_tensors(einops):
    def layer(x):
        heads = einops.rearrange(x, "b n (h d) -> (b h) n d", h=2)
        pooled = einops.reduce(heads, "g n d -> g d", "max")
        packed, shapes = einops.pack([pooled, einops.repeat(pooled, "g d -> g r d", r=2)], "g *")
        return einops.unpack(packed * 2, shapes, "g *")[1]

    program = gc.compile(layer(gc.input("x", ("batch", "n", 6), "float64")))
    for shape in [(1, 2, 6), (3, 5, 6)]:
        value = np.random.default_rng(0).standard_normal(shape)
        assert np.array_equal(program(value), layer(value))


@pytest.mark.parametrize("imports", ["einops, graphc as gc", "graphc as gc, einops"])
def test_einops_takes_tensors_whichever_is_imported_first(imports):
    code = f"import {imports}; x = gc.tensor([[1, 2]]); print(einops.einsum(x, x, 'a b, a b -> b').tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1, 4]\n"


def test_scipy_and_scikit_learn():
    """In a process of their own, since SciPy reads its switch when it is imported."""
    script = Path(__file__).with_name("libraries.py")
    done = subprocess.run(
        [sys.executable, script], env=os.environ | {"SCIPY_ARRAY_API": "1"}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    assert done.stdout.count(b"agrees") >= 8
