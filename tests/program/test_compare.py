import inspect
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import graphc as gc
from graphc.ir.elementwise import COS, EXP, SIN
from graphc.ir.graph import transform
from graphc.passes import pipeline
from graphc.passes.engine import Rule
from graphc.runtime.compilation import compiled
from graphc.schedule import plan
from graphc.schedule.target import FUSIONS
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


@pytest.fixture
def wrong_fusion(monkeypatch):
    """Makes the scheduler take sin for cos in its kernels when all of the named fusions are on."""

    def plant(*names):
        def schedule(graph, target, fusions, *rest):
            if set(names) <= fusions:
                graph = graph.with_roots(
                    transform(graph.roots, lambda x: COS(*x.inputs) if x.op is SIN else x)
                )
            return sound(graph, target, fusions, *rest)

        sound = plan._schedule
        monkeypatch.setattr(plan, "_schedule", schedule)
        compiled.cache_clear()

    yield plant
    compiled.cache_clear()


@gc.rule(op="exp")
def cheap_exp(x):
    return 1 + x


@gc.rule(op="tanh")
def by_sigmoid(x):
    return 2 * gc.sigmoid(2 * x) - 1


def here():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno}"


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
    assert [line.split()[0] for line in text[5:7]] == ["optimized", "unoptimized"]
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
    with pytest.raises(gc.UsageError, match="no input or dim 'z'"):
        gc.compare(y, {"x": [1, 2], "z": 1})
    with pytest.raises(gc.UsageError, match="tolerance is an NMSE"):
        gc.compare(y, tolerance=-1)
    with pytest.raises(gc.UsageError, match="has its own updates"):
        gc.compare(gc.compile(y), updates={gc.tensor(1): 2})


def test_a_users_rule_is_blamed_at_the_line_where_it_does_harm(device):
    x = gc.input("x", ("n",))
    harmless = gc.exp(x * 1e-6)
    harmed, line = gc.exp(gc.tanh(harmless)), here()
    y = gc.exp(harmed * 1e-6) + harmed
    options = {"values": {"x": [1, 2]}, "device": device, "rules": [by_sigmoid, cheap_exp]}
    report = gc.compare(y, **options)
    assert (report.ok, report.culprit, report.line, report.accomplices) == (False, "cheap_exp", line, ())
    assert str(report).splitlines()[-3:] == [
        f"culprit: cheap_exp, at {line}",
        "    harmed, line = gc.exp(gc.tanh(harmless)), here()",
        "the results agree with disable=['cheap_exp']",
    ]
    assert gc.compare(y, **options, disable=[report.culprit]).ok


def test_a_built_in_rule_is_blamed_at_this_programs_line(wrong_exp):
    def check(y, line):
        report = gc.compare(y, {"x": [1e-4, 2e-4]}, "reference")
        assert (report.culprit, report.line) == (wrong_exp, line)

    # Its error is within the tolerance until the subtraction. The two graphs share a compilation.
    first, line = gc.exp(gc.input("x", ("n",), "float32") * 50), here()
    check((first - 1) * 3, line)
    second, line = gc.exp(gc.input("x", ("n",), "float32") * 50), here()
    check((second - 1) * 3, line)


@pytest.mark.parametrize("names", [["fuse_reductions"], ["fold_views", "fuse_prologue", "update_in_place"]])
def test_a_fusion_is_blamed_also_where_it_needs_company(wrong_fusion, names):
    wrong_fusion(*names)
    x = gc.input("x", ("rows", 4))
    before = x[: gc.dim("n")] * 2
    harmed, line = gc.sin(before), here()
    y, values = (harmed + gc.arange(4)).sum(-1), {"x": np.ones((3, 4)), "n": 2}
    report = gc.compare(y, values)
    assert (report.culprit, report.accomplices, report.line) == (names[-1], tuple(names[:-1]), line)
    assert gc.compare(y, values, disable=[report.culprit]).ok


def test_two_rules_that_break_only_together():
    no_sigmoid = gc.rule("sigmoid", name="no_sigmoid")(lambda x: x)
    y, options = gc.tanh(gc.tensor([1.0])), {"device": "reference", "rules": [by_sigmoid, no_sigmoid]}
    report = gc.compare(y, **options)
    assert (report.culprit, report.accomplices) == ("no_sigmoid", ("by_sigmoid",))
    assert "no_sigmoid together with by_sigmoid" in str(report)
    assert gc.compare(y, **options, disable=[report.culprit]).ok


def test_of_two_separate_faults_the_first_is_named_and_both_are_cured():
    x = gc.tensor([1.0])
    options = {"device": "reference", "rules": [gc.rule("sin", name="no_sin")(lambda x: x), cheap_exp]}
    report = gc.compare([gc.exp(x), gc.sin(x)], **options)
    assert (report.culprit, report.disable) == ("no_sin", ("no_sin", "cheap_exp"))
    assert gc.compare([gc.exp(x), gc.sin(x)], **options, disable=report.disable).ok


def test_a_fault_that_another_rule_undoes_is_not_blamed():
    there, back = gc.rule("sin", name="there")(gc.cos), gc.rule("cos", name="back")(gc.sin)
    x = gc.tensor([1.0])
    report = gc.compare(gc.sin(x) + gc.exp(x), device="reference", rules=[there, back, cheap_exp])
    assert report.disable == ("cheap_exp",)


def test_a_rule_that_sends_an_index_out_of_range_is_blamed():
    x = gc.tensor([1.0, 2.0])
    far = gc.rule("argmax", name="far")(lambda x: x.argmax() + 5)
    report = gc.compare(x[x.argmax()], rules=[far])
    assert (report.culprit, report.nmse) == ("far", np.inf)


def test_a_rule_that_reorders_streams_and_state_gets_the_same_draws():
    swapped = gc.rule("add", name="swapped")(lambda a, b: b + a)
    first, second = gc.nn.BatchNorm1d(2), gc.nn.BatchNorm1d(2)
    y = first(gc.random.normal((4, 2))) * 3 + second(gc.random.uniform((4, 2)))
    assert gc.compare(y, device="reference", rules=[swapped]).ok


def test_a_program_is_compared_with_its_own_options():
    state = gc.tensor([1.0])
    options = {"device": "reference", "updates": {state: gc.exp(state)}}
    program = gc.compile((), **options, rules=[cheap_exp])
    report = gc.compare(program)
    assert (report.device, report.culprit, state.item()) == ("reference", "cheap_exp", 1)
    assert gc.compare(program, device="cpu").device == "cpu"
    assert gc.compare(program, disable=["cheap_exp"]).ok and gc.compare(program, tolerance=0.1).ok
    assert gc.compare(gc.compile((), **options, rules=[cheap_exp], disable=["cheap_exp"])).ok
    assert gc.compare(gc.compile((), **options), rules=[cheap_exp]).culprit == "cheap_exp"


def test_a_loaded_program_is_blamed_at_the_line_that_built_it(wrong_exp, tmp_path):
    y, line = gc.exp(gc.input("x", ("n",))), inspect.currentframe().f_lineno
    gc.compile(y * 2).save(tmp_path / "model.graphc")
    report = gc.compare(gc.load(tmp_path / "model.graphc"), {"x": [1, 2]})
    assert (
        report.culprit == wrong_exp and "test_compare.py" in report.line and report.line.endswith(f":{line}")
    )


def test_a_fault_in_writing_an_update_is_blamed_at_that_update(monkeypatch):
    def schedule(graph, target, fusions, *rest):
        if "update_in_place" in fusions and graph.updates:
            graph = replace(graph, updates=(graph.updates[0], COS(graph.updates[1])))
        return sound(graph, target, fusions, *rest)

    sound, first, second = plan._schedule, gc.tensor(np.ones(1021)), gc.tensor(np.ones(1021))
    monkeypatch.setattr(plan, "_schedule", schedule)
    updates = {first: first + 1}
    updates[second], line = second * 3, here()
    report = gc.compare((), updates=updates)
    assert (report.culprit, report.line) == ("update_in_place", line)


def with_a_late_fault(kind, wrong, lines):
    """Only the fourth row reaches `wrong` with a value that it harms."""

    def body(x):
        x = gc.tanh(x) * 2
        x, lines[:] = wrong(x), [here()]
        return gc.tanh(x) * 3

    xs = gc.input("xs", ("n", 2))
    if kind == "while":
        return gc.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] + body(xs[c[0]])), (0, xs[0]))[1]
    if kind == "stack":
        return gc.scan(lambda c, x: (c, body(x)), 0, xs, reverse=True)[1] + 1
    if kind == "nested":
        return gc.scan(lambda c, x: (gc.cond(x[0] > 0, lambda: c + body(x), lambda: c), None), xs[0], xs)[0]
    return gc.scan(lambda c, x: (c + body(x), None), xs[0], xs)[0] * 2


LATE = {"xs": [[0, 0], [0, 0], [0, 0], [1, 1], [0, 0]]}
KINDS = ["scan", "stack", "while", "nested"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_is_blamed_on_its_line_inside_a_body(wrong_exp, kind):
    report = gc.compare(with_a_late_fault(kind, gc.exp, lines := []), LATE)
    assert (report.culprit, report.line) == (wrong_exp, *lines)


@pytest.mark.parametrize("kind", KINDS)
def test_a_fusion_is_blamed_on_its_line_inside_a_body(wrong_fusion, kind):
    wrong_fusion(name := min(FUSIONS))
    report = gc.compare(with_a_late_fault(kind, gc.sin, lines := []), LATE)
    assert (report.culprit, report.line) == (name, *lines)


def test_a_users_rule_is_blamed_on_its_line_inside_a_body():
    report = gc.compare(with_a_late_fault("nested", gc.exp, lines := []), LATE, rules=[by_sigmoid, cheap_exp])
    assert (report.culprit, report.line) == ("cheap_exp", *lines)


def test_a_narrow_float_inside_a_body_sets_the_tolerance(device):
    report = gc.compare(
        with_a_late_fault("nested", lambda x: x.astype("float16").astype(x.dtype), []), LATE, device
    )
    assert report.ok and report.outputs[0].tolerance == 1e-4


def test_a_result_of_another_length_differs_and_is_blamed(wrong_exp):
    x = gc.input("x", ("n",))
    y, line = gc.exp(x), here()
    report = gc.compare(x[y > 2.5], {"x": [0, 1, 2]})
    assert (report.nmse, report.culprit, report.line) == (np.inf, wrong_exp, line)


def test_a_fault_is_found_among_sizes_from_data_inside_a_body(wrong_exp):
    report = gc.compare(with_a_late_fault("scan", lambda x: gc.exp(x[x > 0]).sum() / 9, []), LATE)
    assert report.culprit == wrong_exp and "gc.exp(x[x > 0])" in report.code


def test_a_size_with_no_bound_leaves_a_formula_for_the_memory(device):
    report = gc.compare(gc.arange(gc.input("count", (), "int64")) * 2, {"count": 5}, device)
    assert report.ok and "from data" in str(report)


def test_an_op_that_only_decides_a_size_is_blamed(wrong_fusion):
    wrong_fusion(min(FUSIONS))
    angle, line = gc.sin(gc.input("x", ())), here()
    report = gc.compare(gc.arange((angle * 9).astype("int64")) * 2, {"x": 0.2})
    assert (report.culprit, report.line) == (min(FUSIONS), line)


def until_above_one(lines):
    def step(x):
        x, lines[:] = gc.exp(x) - 0.9, [here()]
        return x

    return gc.scan(lambda _, x: (0, gc.while_loop(lambda x: x < 1, step, x)), 0, gc.input("xs", (2,)))[1]


def test_a_users_rule_that_makes_a_loop_endless_is_named():
    stuck = gc.rule(op="exp", name="stuck")(lambda x: x * 0)
    report = gc.compare(until_above_one(lines := []), {"xs": [2, 0]}, rules=[stuck])
    assert (report.culprit, report.line) == ("stuck", *lines)
    assert "a while_loop had not ended after 1,060 rounds" in str(report)


def test_a_long_loop_is_not_taken_for_an_endless_one():
    report = gc.compare(gc.while_loop(lambda x: x < 3000, lambda x: x + 1, gc.input("x", ())), {"x": 0})
    assert report.ok and report.failure is None
