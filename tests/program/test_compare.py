import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphc as gc
from graphc.ir.elementwise import EXP
from graphc.passes import pipeline
from graphc.passes.engine import Rule
from graphc.runtime.compilation import compiled
from graphc.tensors.operands import wrap


@pytest.fixture
def wrong_exp(monkeypatch):
    """The optimizer takes exp(x) for 1 + x. The rule borrows a name, by which it can be turned off."""
    name = pipeline.RULES[0].name
    wrong = Rule(name, (EXP,), lambda node: (1 + wrap(node.inputs[0])).node)
    monkeypatch.setattr(pipeline, "RULES", [*pipeline.RULES, wrong])
    compiled.cache_clear()
    yield name
    compiled.cache_clear()


def test_a_sound_program_agrees_and_costs_less(device, rng):
    x = gc.input("x", ("rows", 16))
    y = gc.softmax(gc.gelu(x @ gc.tensor(rng.normal(size=(16, 8)).astype("float32")) + 1))
    report = gc.compare(y, {"x": rng.normal(size=(50, 16))}, device=device)
    assert report.ok and report.nmse < 1e-12 and report.culprit is None
    assert report.speedup == report.unoptimized.seconds / report.optimized.seconds
    for cost, optimize in ((report.optimized, True), (report.unoptimized, False)):
        program = gc.compile(y, device, optimize)
        assert (cost.kernels, cost.peak_memory) == (program.stats.kernels, program.peak_memory(rows=50))
    assert report.optimized.kernels < report.unoptimized.kernels


def test_a_wrong_rewrite_is_measured_for_each_output(wrong_exp):
    x, data = gc.input("x", ("n",)), np.float32([0, 1, 2])
    outputs = {"sound": x * 2, "wrong": gc.exp(x)}
    report = gc.compare(outputs, {"x": data})
    sound, wrong = report.outputs
    assert not report.ok and sound.ok and not wrong.ok
    assert report.nmse == pytest.approx(
        np.mean((np.exp(data) - 1 - data) ** 2) / np.mean(np.exp(data) ** 2), 1e-5
    )
    assert wrong.largest_error == pytest.approx(np.exp(2) - 3, 1e-5)
    text = str(report).splitlines()
    assert "DIFFER" in text[0]
    assert text[2].split() == ["output['sound']", "0", "1e-07", "0"]
    assert text[3].split() == ["output['wrong']", "0.31", "1e-07", "4.4", "differs"]
    assert [line.split()[0] for line in text[-2:]] == ["optimized", "unoptimized"]
    assert gc.compare(outputs, {"x": data}, disable=[wrong_exp]).ok


def test_a_wrong_update_is_found(wrong_exp):
    state = gc.tensor([1.0, 2.0])
    report = gc.compare((), updates={state: gc.exp(state)})
    assert not report.ok and [output.name for output in report.outputs] == ["update[0]"]


def test_nan_and_infinity_must_stand_in_the_same_places(wrong_exp):
    x = gc.input("x", (3,))
    same = gc.compare(x / 0, {"x": [-1, 0, 1]})
    assert same.ok and same.outputs[0].largest_error == 0
    moved = gc.compare(gc.log(gc.exp(x)), {"x": [-2, 0, 1]})
    assert moved.nmse == moved.outputs[0].largest_error == np.inf


def test_a_result_is_judged_by_the_narrowest_float_behind_it():
    x = gc.input("x", (4,))
    report = gc.compare([x + 1, x.astype("float16").astype("float32"), x.argmax()], {"x": [1, 2, 3, 4]})
    assert [output.tolerance for output in report.outputs] == [1e-7, 1e-4, 0]


def test_both_sides_get_the_same_draws_and_the_sequence_stays(device):
    noise = gc.random.uniform((100,)) * 2
    gc.manual_seed(3)
    expected = noise.numpy(device=device)
    gc.manual_seed(3)
    assert gc.compare(noise, device=device).ok
    assert_array_equal(noise.numpy(device=device), expected)


def test_no_state_changes_and_every_run_starts_from_it(device):
    position, table, norm = gc.tensor([1]), gc.tensor(np.ones((2, 3), "float32")), gc.nn.BatchNorm1d(3)
    updates = {position: position + 1, table: table.at[position].set(5.0)}  # a second step is out of range
    report = gc.compare(norm(table * 2), device=device, updates=updates)
    assert report.ok and len(report.outputs) == 6
    assert position.item() == 1 and norm.num_batches_tracked.item() == 0
    assert_array_equal(table.numpy(), np.ones((2, 3)))
    assert_array_equal(norm.running_mean.numpy(), np.zeros(3))


def test_dims_come_with_the_values_and_may_be_zero():
    assert gc.compare(gc.arange(gc.dim("n")) * 0.5, {"n": 0}, threads=1).ok


def test_bad_calls_say_what_is_wrong():
    y = gc.input("x", (2,)) + 1
    with pytest.raises(gc.UsageError, match="no value for the input 'x'"):
        gc.compare(y)
    with pytest.raises(gc.UsageError, match="dict of inputs"):
        gc.compare(y, np.ones(2))
