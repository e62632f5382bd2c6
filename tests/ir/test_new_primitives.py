"""One record is all that a new primitive needs. These are defined here, and graphc is not touched."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.ir import checks
from graphc.ir.dtypes import FLOATS
from graphc.ir.elementwise import Elementwise, in_float64
from graphc.ir.forms import Saved
from graphc.ir.gradients import widened
from graphc.ir.node import OPS
from graphc.ir.structured import Reduce
from graphc.ir.views import View
from graphc.program import saving
from graphc.tensors.operands import apply
from graphc.testing.cases import CASES, elementwise_case


class Roll(View):
    """Its input, moved `shift` places along its first axis, with the end coming round to the start."""

    saved = Saved(1, shift="size")

    def check(self, x, shift):
        checks.has_axes(x, 1)

    def infer(self, node):
        return node.inputs[0].shape, node.inputs[0].dtype

    def evaluate(self, node, values, sizes):
        return np.roll(values[0], sizes(node["shift"]), 0)

    def source_index(self, node, index):
        return ((index[0] - node["shift"]) % node.shape[0], *index[1:])

    def gradient(self, t, g, y, x, shift):
        return [t.apply(self, g, shift=-shift)]


@pytest.fixture(scope="module")
def new():
    with mock.patch.dict(OPS):
        tan = Elementwise(
            "new_tan",
            1,
            FLOATS,
            numpy=in_float64(np.tan),
            emit=lambda k, x: k.maths("sin", x) / k.maths("cos", x),
            gradient=widened(lambda t, g, y, x: [g * (1 + y * y)]),
            cost=32,
        )
        leaky = Elementwise(
            "new_leaky",
            1,
            FLOATS,
            numpy=lambda x, slope: np.where(x < 0, x * slope, x),
            emit=lambda k, x, slope: k.select(x < 0, x * slope, x),
            gradient=lambda t, g, y, x, slope: [t.where(x < 0, g * slope, g)],
            saved=Saved(1, slope="real"),
        )
        parity = Reduce("new_parity", OPS["bitwise_xor"], np.bitwise_xor, identity=lambda dtype: 0)
        yield SimpleNamespace(tan=tan, leaky=leaky, parity=parity, roll=Roll("new_roll"))


def model(new, x):
    return (apply(new.roll, apply(new.tan, x), shift=2) * apply(new.leaky, x, slope=0.25)).sum()


def test_they_run_and_are_differentiated_twice_before_and_after_a_save(new, device, rng, tmp_path):
    x, values = gc.input("x", ("n", 19)), rng.uniform(-1, 1, (5, 19))
    slope = gc.grad(loss := model(new, x), x)
    program = gc.compile([loss, slope, gc.grad((slope * slope).sum(), x)], device)
    program.save(tmp_path / "model.graphc")

    its_x = torch.tensor(values, requires_grad=True)
    its_loss = (its_x.tan().roll(2, 0) * torch.nn.functional.leaky_relu(its_x, 0.25)).sum()
    (its_slope,) = torch.autograd.grad(its_loss, its_x, create_graph=True)
    expected = its_loss, its_slope, *torch.autograd.grad((its_slope * its_slope).sum(), its_x)
    for runnable in (program, gc.load(tmp_path / "model.graphc", device)):
        for found, wanted in zip(runnable(x=values), expected, strict=True):
            assert_allclose(found, wanted.detach(), rtol=1e-4, atol=1e-5)


def test_a_new_reduction_runs_from_a_file(new, device, rng, tmp_path):
    x, values = gc.input("x", ("n", 37), "int32"), rng.integers(0, 2**30, (5, 37), "int32")
    gc.compile([apply(new.parity, x, axes=(axis,)) for axis in (0, 1)], "reference").save(tmp_path / "file")
    for axis, found in enumerate(gc.load(tmp_path / "file", device)(x=values)):
        assert_array_equal(found, np.bitwise_xor.reduce(values, axis))


def test_they_fuse_with_their_neighbours(new):
    x = gc.input("x", (8, 19))
    assert gc.compile(apply(new.roll, apply(new.tan, x + 1), shift=2) * 2, "cpu").stats.kernels == 1


def test_an_elementwise_record_brings_its_own_case(new, device, monkeypatch):
    monkeypatch.setitem(CASES, "new_tan", elementwise_case(new.tan, lambda x: apply(new.tan, x)))
    assert set(CASES["new_tan"].dtypes) == set(FLOATS)
    report = gc.testing.diff_cases(["new_tan"], devices=[device], dtypes=["float16", "float32"])
    assert report.ok and len(report.rows) == 2, str(report)


def test_a_users_rule_reaches_them(new):
    y = apply(new.tan, gc.input("x", ()))
    assert gc.compile(y, "reference", rules=[gc.rule("new_tan")(lambda x: x + 1)])(x=2) == 3


def test_the_reader_of_files_makes_their_check(new, tmp_path):
    gc.compile(apply(new.roll, gc.input("x", (3,)), shift=1), "reference").save(path := tmp_path / "file")
    document, arrays = saving.read(path)
    document["nodes"][0][2]["shape"] = []
    saving.write(document, arrays, path)
    with pytest.raises(gc.FormatError, match="too few axes"):
        gc.load(path)


def test_a_record_with_a_taken_name_or_a_misspelt_field_is_refused():
    with pytest.raises(ValueError, match="another op is called 'exp'"):
        Elementwise("exp", 1, FLOATS, np.exp, lambda k, x: x)
    with pytest.raises(TypeError, match="no field 'gradeint'"):
        Elementwise("twice", 1, FLOATS, np.exp, lambda k, x: x, gradeint=None)
