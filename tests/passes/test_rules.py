"""Each rule fires where it should and keeps special values. Its near misses are left alone."""

import numpy as np
import pytest

import graphc as gc
from graphc.ir.elementwise import COS, SIN
from graphc.passes.engine import rewrite, rule
from graphc.passes.pipeline import RULES

SPECIAL = np.array(
    [[0.0, -0.0, 1.5, -2.25], [np.inf, -np.inf, np.nan, 1e-42], [3e38, 1 / 7, -1.0, 65520.0]], "float32"
)


def softmax_steps(x, axis, sum_axis):
    weights = gc.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(sum_axis, keepdims=True)


def mean_square(x, axis):
    return (x * x).mean(axis, keepdims=True)


# For each rule: a graph that it rewrites, and a similar one that it must not.
CASES = {
    "fold_constants": (lambda x: x + gc.exp(gc.zeros(())), lambda x: x + 1),
    "drop_identity": (lambda x: x * 1 - 0.0, lambda x: x + 0.0),
    "drop_double_negation": (lambda x: -(-x), lambda x: -abs(-x)),  # noqa: B002
    "drop_exact_cast": (
        lambda x: x.astype("float64").astype("float32"),
        lambda x: x.astype("float16").astype("float32"),
    ),
    "decide_where": (lambda x: gc.where(True, x, 1), lambda x: gc.where(x > 0, x, 1)),
    "multiply_by_exact_reciprocal": (lambda x: x / -8, lambda x: x / 3),
    "multiply_out_small_power": (lambda x: x**2, lambda x: x**0.5),
    "drop_single_term_reduction": (lambda x: x[:, :1].max(1), lambda x: x[:, :1].sum(1)),
    "sum_thin_product": (lambda x: x @ x[0], lambda x: x @ x.T),
    "select_before_sorting": (
        lambda x: gc.topk(gc.tile(x, (1, 30)), 5)[0],
        lambda x: gc.argsort(gc.tile(x, (1, 30)))[:, 1:6].astype("float32"),
    ),
    "fold_windows_axis_by_axis": (
        lambda x: gc.max_pool2d(abs(x[None]), 5, 1, 2),
        lambda x: gc.max_pool2d(abs(x[None]), 2),
    ),
    "scatter_axis_by_axis": (
        lambda x: x.at[gc.arange(6)[:, None] // 2, gc.arange(4) % 3].add(gc.tile(x, (2, 1))),
        lambda x: x.at[(gc.arange(6)[:, None] + gc.arange(4)) % 3, gc.arange(4)].add(gc.tile(x, (2, 1))),
    ),
    "divide_scales": (
        lambda x: ((x.astype("int8").astype("int32").astype("float32") * 0.3 + x[0]) / 0.7).round(),
        lambda x: ((x.astype("int32").astype("float32") * 0.3 + x[0]) / 0.7).round(),
    ),
    "fold_view_of_constant": (lambda x: x + gc.ones((4, 3)).T, lambda x: x.T + 1),
    "drop_unchanged_view": (lambda x: x.T.T, lambda x: x[:, :3].T),
    "merge_reshapes": (lambda x: x.reshape(12).reshape(2, 6), lambda x: x.reshape(4, 3).T.reshape(2, 6)),
    "merge_transposes": (lambda x: x[None].swapaxes(0, 1).swapaxes(1, 2), lambda x: (x.T + 1).T),
    "use_required_size": (lambda x: x[: gc.dim("n")] + gc.zeros(("n", 4)), lambda x: x[: gc.dim("n")]),
    "recognise_softmax": (lambda x: softmax_steps(x, 1, 1), lambda x: softmax_steps(x, 1, 0)),
    "recognise_attention": (
        lambda x: gc.softmax(x[:1] @ x[:1].T) @ x[:1],
        lambda x: gc.softmax(x @ x.T, 0) @ x,
    ),
    "recognise_rms_norm": (
        lambda x: x * gc.rsqrt(mean_square(x, -1) + 1),
        lambda x: x * gc.rsqrt(mean_square(x, 0) + 1),
    ),
    "recognise_layer_norm": (
        lambda x: gc.rms_norm(x - x.mean(-1, keepdims=True)),
        lambda x: gc.rms_norm(x - x.mean(0, keepdims=True)),
    ),
    "recognise_gelu": (
        lambda x: x * 0.5 * (1 + gc.erf(x * 0.5**0.5)),
        lambda x: x * 0.5 * (1 + gc.erf(x * 0.7071)),
    ),
    "recognise_silu": (lambda x: gc.sigmoid(x) * x, lambda x: gc.sigmoid(x * 1.702) * x),
}


def test_every_rule_has_a_case():
    assert set(CASES) == {item.name for item in RULES}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("fires", [True, False])
def test_a_rule_fires_only_where_it_keeps_the_values(name, fires):
    y = CASES[name][not fires](gc.input("x", (3, 4)).set(SPECIAL))
    optimized, plain = gc.compile(y, "reference"), gc.compile(y, "reference", optimize=False)
    assert (name in optimized.explain()) == fires
    dims = dict.fromkeys(plain.dims, 2)
    found, expected = optimized(dims), plain(dims)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found)[found == 0], np.signbit(expected)[expected == 0])


def test_equal_work_is_done_once_and_unused_work_not_at_all():
    x = gc.input("x", ("n",))
    gc.log(x)
    assert gc.compile(gc.exp(x) + gc.exp(x), optimize=False).stats.kernels == 2


def test_rules_that_undo_each_other_stop():
    @rule(SIN, COS)
    def swap(node):
        return (COS if node.op is SIN else SIN)(*node.inputs)

    log = []
    (result,) = rewrite([gc.sin(gc.input("x", (2,))).node], [swap], log)
    assert result.op in (SIN, COS)
    assert 0 < len(log) < 100
