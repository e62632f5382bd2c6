"""Users' own rewrites."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.program.rules import rule_ops

DATA = np.float32([0, 1, 2])


@gc.rule(op="exp")
def cheap_exp(x):
    return 1 + x


def run(y, *rules, **options):
    return gc.compile(y, "reference", rules=rules, **options)()


def fired(y, *rules, **options):
    text = gc.compile(y, "reference", rules=rules, **options).explain()
    return text.partition("rules fired: ")[2].splitlines()[0]


def test_a_rule_replaces_its_op_in_outputs_and_updates(device):
    x, state = gc.input("x", ("n",)), gc.tensor(DATA)
    program = gc.compile(gc.exp(x) * 2, device, rules=[cheap_exp], updates={state: gc.exp(state)})
    assert_array_equal(program(x=DATA), [2, 4, 6])
    assert_array_equal(state.numpy(), [1, 2, 3])


def test_a_rule_is_listed_and_can_be_turned_off():
    y = gc.exp(gc.exp(gc.tensor(DATA)))
    assert fired(y, cheap_exp) == "cheap_exp x2"
    for options in ({"disable": ["cheap_exp"]}, {"disable": [cheap_exp]}, {"optimize": False}):
        assert fired(y, cheap_exp, **options) == "none"
        assert_allclose(run(y, cheap_exp, **options), np.exp(np.exp(DATA)), 1e-6)
    assert_allclose(run(y), np.exp(np.exp(DATA)), 1e-6)  # nothing of it stays in a cache


def test_none_or_the_op_itself_leaves_the_op_alone():
    y = gc.exp(gc.tensor(DATA))
    declines, repeats = gc.rule("exp", name="a")(lambda x: None), gc.rule("exp", name="b")(gc.exp)
    assert fired(y, declines, repeats) == "none"
    assert fired(y, declines, repeats, cheap_exp) == "cheap_exp"


def test_a_rule_does_not_fire_on_its_own_output_but_others_do():
    doubled = gc.rule("sin", name="doubled")(lambda x: gc.sin(x + 1) * 2)
    to_cos, to_sin = gc.rule("sin", name="to_cos")(gc.cos), gc.rule("cos", name="to_sin")(gc.sin)
    x = gc.tensor(DATA)
    assert_allclose(run(gc.sin(gc.sin(x)), doubled), 2 * np.sin(2 * np.sin(DATA + 1) + 1), 1e-5)
    assert_allclose(run(gc.sin(x), doubled, to_cos), 2 * np.cos(DATA + 1), 1e-6)
    assert fired(gc.sin(x), to_cos, to_sin) == "to_cos, to_sin"


def test_a_rule_may_bring_in_leaves_and_requirements():
    table = gc.tensor(DATA)
    shifted = gc.rule("exp", name="shifted")(lambda x: x + table[: x.shape[0]])
    program = gc.compile(gc.exp(gc.input("x", ("n",))), "reference", rules=[shifted])
    table.set([5, 6, 7])
    assert_array_equal(program(x=[1, 1]), [6, 7])
    with pytest.raises(gc.ShapeError, match="do not broadcast"):
        program(x=np.ones(4))


def test_a_program_keeps_the_inputs_that_a_rule_drops():
    first = gc.rule("add", name="first")(lambda a, b: a)
    program = gc.compile(gc.input("a", ("n",)) + gc.input("b", ("n",)), "reference", rules=[first])
    assert_array_equal(program(a=DATA, b=DATA), DATA)


def test_a_long_chain_needs_no_recursion():
    y = gc.tensor([0.0])
    for _ in range(1500):
        y = gc.exp(y)
    assert run(y, cheap_exp) == 1500


@pytest.mark.parametrize(
    "op", [name for name, (_, entry) in rule_ops().items() if hasattr(gc, name) and not entry.optional]
)
def test_a_rule_gets_arguments_that_rebuild_its_op(op):
    x, seen = gc.input("x", (3, 3)), []
    options = {"astype": {"dtype": "int32"}, "bitcast": {"dtype": "int32"}, "gelu": {"approximate": "tanh"}}
    options |= {"var": {"axis": 0, "correction": 1}, "argmax": {"axis": 1}, "argmin": {}, "sum": {"axis": 0}}
    inputs = [x > 0, x, x * 2] if op == "where" else [x, x * 2, x * 3][: len(rule_ops()[op][1].inputs)]
    y = getattr(gc, op)(*inputs, **options.get(op, {}))
    spy = gc.rule(op)(lambda *inputs, **options: seen.append(getattr(gc, op)(*inputs, **options).node))
    gc.compile(y, "reference", rules=[spy])
    assert seen == [y.node]


def test_rules_for_norms_and_attention_get_what_they_ask_for():
    x, w, mask, seen = gc.input("x", (2, 3, 4)), gc.input("w", (4,)), gc.input("m", (3, 3), "bool"), []

    def spy(op, function, y):
        gc.compile(y, "reference", rules=[gc.rule(op)(function)])
        return seen.pop()

    norm = gc.layer_norm(x, bias=w, eps=0.5)
    assert spy("layer_norm", lambda x, w, b, eps: seen.append((w, b.node, eps)), norm) == (None, w.node, 0.5)
    assert spy("layer_norm", lambda t: seen.append(t.node), norm) is x.node
    assert spy("rms_norm", lambda x, *rest: seen.append(rest[0].node), gc.rms_norm(x, w)) is w.node
    y = gc.attention(x, x, x, mask, causal=True)
    assert spy("attention", lambda q, k, v, causal, scale: seen.append((causal, scale)), y) == (True, 0.5)
    assert spy("attention", lambda *qkv, **rest: seen.append(gc.attention(*qkv, **rest).node), y) is y.node


def test_a_matmul_rule_sees_only_what_the_operator_could_have_made():
    swapped = gc.rule("matmul", name="swapped")(lambda a, b: (b.mT @ a.mT).mT)
    x = gc.input("x", (2, 3, 4, 4))
    assert "swapped" in fired(x @ x, swapped)
    assert "swapped" not in fired(gc.einsum("abij,cdij->abcd", x, x), swapped)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.sum(), gc.ShapeError, r"of shape \(n,\) with shape \(\)"),
        (lambda x: x[:1], gc.ShapeError, r"of shape \(n,\) with shape"),
        (lambda x: x.astype("float16"), gc.DTypeError, "of dtype float32 with dtype float16"),
        (lambda x: 1.0, gc.UsageError, "with a float, not a tensor or None"),
    ],
)
def test_a_replacement_is_checked(function, error, message):
    with pytest.raises(error, match=f"rule 'bad' replaces exp {message}.*test_rules.py:"):
        gc.compile(gc.exp(gc.input("x", ("n",))), rules=[gc.rule("exp", name="bad")(function)])


def test_an_error_inside_a_rule_names_the_rule():
    with pytest.raises(ZeroDivisionError) as caught:
        run(gc.exp(gc.tensor(DATA)), gc.rule("exp", name="bad")(lambda x: 1 / 0))
    assert "in the rule 'bad', on exp (built at" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gc.rule(gc.exp), "name the op"),
        (lambda: gc.rule("sofmax"), "try softmax"),
        (lambda: gc.rule("add")(lambda x: x), r"a rule for add takes \(x, y\)"),
        (lambda: gc.rule("sum")(lambda x, dim: x), "if it wants them, axis"),
        (lambda: run((), gc.exp), "is not a rule"),
        (lambda: run((), cheap_exp, gc.rule("sin", name="cheap_exp")(gc.cos)), "is called 'cheap_exp'"),
        (lambda: run((), gc.rule("sin", name="fold_views")(gc.cos)), "is called 'fold_views'"),
        (lambda: run((), cheap_exp, disable=["cheap_ex"]), "try cheap_exp"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(gc.UsageError, match=message):
        mistake()
