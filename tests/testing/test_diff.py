"""The op-diff harness and its table."""

import importlib
import pkgutil
from dataclasses import replace

import numpy as np
import pytest

import graphc as gc
from graphc.backends import open_device
from graphc.backends.interface import Description
from graphc.ir import elementwise as ew
from graphc.ir.control import PLACEHOLDER
from graphc.ir.dtypes import is_float
from graphc.ir.graph import walk
from graphc.ir.node import Op
from graphc.ir.sources import EFFECT, PARAMETER, SHAPED_BY
from graphc.ir.structured import CUSTOM_GRADIENT
from graphc.program.rehearsal import Draws
from graphc.runtime.compilation import Switches
from graphc.runtime.runner import Runner
from graphc.tensors.cumulative import WITHOUT_DIVIDING
from graphc.testing import harness
from graphc.testing.cases import CASES
from graphc.testing.trial import Trial

INFERENCE = ["to_token_major", "to_head_major", "qkv_split", "rotary", "rms_norm", "layer_norm", "add_norm"]
INFERENCE += ["gated_silu", "embedding", "kv_append", "matmul", "attention", "row_argmax"]


def trial(name):
    return Trial(CASES[name], CASES[name].dtypes[0], 0, Draws(0))


def ops_of(name):
    """Those that are written, and those that they become."""
    definition = trial(name).definition
    plan = Runner(definition.traced(), PlanningOnly(), Switches(), None).compilation.plan
    fused = [node for launch in plan.launches for node in launch.computes]
    return {node.op for node in walk([*definition.roots, *plan.graph.roots, *fused])}


class PlanningOnly(type(open_device("reference"))):
    target = open_device("cpu").target


def test_every_primitive_and_composite_has_a_case():
    packages = ("graphc.ir", "graphc.tensors")
    paths = {package: importlib.import_module(package).__path__ for package in packages}
    names = [
        found.name for package in packages for found in pkgutil.iter_modules(paths[package], package + ".")
    ]
    ops = {op for name in names for op in vars(importlib.import_module(name)).values() if isinstance(op, Op)}
    without_kernels = {CUSTOM_GRADIENT, EFFECT, PARAMETER, PLACEHOLDER, SHAPED_BY, WITHOUT_DIVIDING}
    assert len(ops) > 80
    assert ops - without_kernels - {op for name in CASES for op in ops_of(name)} == set()


@pytest.mark.parametrize("name", CASES)
def test_no_case_passes_with_a_constant_for_a_result(name):
    for dtype in CASES[name].dtypes:
        own = Trial(CASES[name], dtype, 0, Draws(0))
        for key, right in own.expected.items():
            for constant in (0, 1, np.nan)[: 2 + is_float(right.dtype)]:
                error, allowed = own.worst(own.expected | {key: np.full_like(right, constant)})
                assert error > allowed, (dtype, key, constant)


def test_the_table_passes_on_the_cpu():
    report = gc.testing.diff_cases(devices=["cpu"])
    assert report.ok, str(report)
    assert {row.case for row in report.rows} == set(CASES) >= set(INFERENCE)


def test_the_inference_ops_pass_on_opencl():
    """A driver's build is slow, and tests/tensors has every primitive on this device."""
    report = gc.testing.diff_cases(INFERENCE, devices=["opencl"], dtypes=["float32"])
    assert report.ok and len(report.rows) == len(INFERENCE), str(report)


@pytest.mark.parametrize("name", ["to_token_major", "to_head_major"])
def test_head_layouts_are_exact_with_three_different_sizes(name):
    assert trial(name).tolerance == 0 and len(set(trial(name).expected[0].shape)) == 3


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_planted_wrong_kernel_is_caught(device, monkeypatch):
    """Its shape is no other test's, so no cache holds this kernel, right or wrong, for another."""
    monkeypatch.setattr(ew.CEIL, "emit", ew.FLOOR.emit)
    for name in ("floor", "ceil"):
        monkeypatch.setitem(CASES, name, replace(CASES[name], inputs=((3, 1031),)))
    report = gc.testing.diff_cases(["floor", "ceil"], devices=[device], dtypes=["float32"])
    assert not report.ok and not report
    assert [(row.case, row.ok) for row in report.rows] == [("floor", True), ("ceil", False)]
    assert "FAIL" in str(report).splitlines()[2] and f"{device}: 1 passed, 1 failed" in str(report)


def test_a_kernel_that_fails_to_build_fails_alone(monkeypatch):
    monkeypatch.setattr(ew.CEIL, "emit", lambda *_: 1 / 0)
    monkeypatch.setitem(CASES, "ceil", replace(CASES["ceil"], inputs=((3, 1033),)))
    report = gc.testing.diff_cases(["floor", "ceil"], devices=["cpu"], dtypes=["float32"])
    assert [(row.ran, row.ok) for row in report.rows] == [(True, True), (True, False)]
    assert "ceil in float32: ZeroDivisionError" in str(report)


def test_a_device_that_does_not_run_is_no_pass(monkeypatch):
    listed = [Description("cpu", ""), Description("opencl:99", "", problem="missing")]
    monkeypatch.setattr(harness, "describe_devices", lambda: listed)
    report = gc.testing.diff(gc.exp, [(3,)])
    assert [(row.ran, row.ok) for row in report.rows] == [(True, True), (False, False)]
    assert report.ok and str(report).splitlines()[1].endswith("not run")
    assert "opencl:99: 0 passed, 0 failed, 1 not run\n  not run: there is no device" in str(report)
    assert not gc.testing.diff(gc.exp, [(3,)], devices=["cpu", "opencl:99"]).ok
    del listed[0]
    assert not gc.testing.diff(gc.exp, [(3,)]).ok


def test_by_default_every_compiled_device_runs():
    report = gc.testing.diff(lambda t: t.transpose(1, 0, 2), [(8, 5, 64)], seed=0)
    assert report.ok and {"cpu", "opencl:0"} <= {row.device for row in report.rows if row.nmse == 0}


def test_inputs_are_seeded_and_fill_the_range():
    def drawn(seed, dtype="float32"):
        seen = []
        gc.testing.diff(
            lambda x: seen.append(x.numpy()) or x, [(999,)], seed, devices="reference", dtypes=dtype
        )
        return seen[0]

    assert np.array_equal(drawn(1), drawn(1)) and not np.array_equal(drawn(1), drawn(2))
    assert -2 <= drawn(1).min() < -1.9 and 1.9 < drawn(1).max() <= 2
    assert set(drawn(1, "int8")) == {-2, -1, 0, 1, 2}


@pytest.mark.parametrize(
    ("function", "dtype", "allowed"),
    [
        (gc.exp, "float32", 1e-10),
        (gc.exp, "float16", 1e-6),
        (lambda x: x.astype("bfloat16").astype("float32"), "float32", 1e-4),
        (lambda x: x[::-1], "float32", 0),
        (lambda x: x * x, "int32", 0),
    ],
)
def test_tolerances_follow_the_op_and_the_dtype(function, dtype, allowed):
    assert gc.testing.diff(function, [(4,)], devices="reference", dtypes=dtype).rows[0].tolerance == allowed


def test_a_sum_that_cancels_is_judged_by_its_terms(rng):
    terms = rng.normal(size=500).astype("float32")
    terms = rng.permutation(np.concatenate([terms, -terms, np.float32([1e-4])]))
    assert gc.testing.nmse(terms.sum(dtype="float64"), gc.tensor(terms).sum().numpy()) > 1e-10
    assert gc.testing.diff(gc.sum, [terms], devices="cpu").ok


def test_a_user_adds_a_case(monkeypatch):
    monkeypatch.setitem(CASES, "mish", None)

    @gc.testing.case([("n", 33)], dims={"n": 4}, dtypes=["float32", "float16"])
    def mish(x):
        return x * gc.tanh(gc.log1p(gc.exp(x)))

    calls = []
    report = gc.testing.diff_cases(["mish"], devices=["cpu"], progress=lambda *counts: calls.append(counts))
    assert report.ok and [row.dtype for row in report.rows] == ["float32", "float16"] and calls == [(2, 2)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gc.testing.diff(gc.exp, (8, 5)), "a shape or an array for each"),
        (lambda: gc.testing.diff(gc.exp, [("n",)]), "'n' needs a size"),
        (lambda: gc.testing.diff(gc.exp, [(2,)], weights=2), "cannot be weights"),
        (lambda: gc.testing.diff(lambda x: [], [(2,)]), "nothing to compare"),
        (lambda: gc.testing.diff_cases(["rotery"]), "try rotary"),
        (lambda: gc.testing.diff_cases(["exp"], dtypes=["int8"]), "none of these cases"),
        (lambda: gc.testing.case(gc.exp), "give the inputs' shapes"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(gc.UsageError, match=message):
        mistake()
