"""Leaves, and how a tensor behaves among Python's and other libraries' objects."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import graphc as gc
from graphc.runtime.compilation import compiled
from tests.tensors.op_cases import DTYPES


def test_a_leaf_may_be_set_before_or_after_the_graph_is_built():
    x, w = gc.input("x", ("n",)), gc.tensor(2.0)
    y = x * w
    assert x.set([1, 2]) is x
    assert y.tolist() == [2, 4]
    x.set([1, 2, 3])
    w.set(10)
    assert y.tolist() == [10, 20, 30]


@pytest.mark.parametrize("make", [gc.tensor, gc.Parameter, lambda data: gc.zeros(2) + data])
def test_a_tensor_holds_a_copy_of_its_data(make):
    data = np.ones(2, "float32")
    x = make(data)
    data[0] = x.numpy()[1] = 7
    assert x.tolist() == [1, 1]


def test_realize_and_deepcopy_take_snapshots():
    x = gc.input("x", ("n",)).set([1, 2])
    snapshots = [x.realize(), (x + 0).realize(), copy.deepcopy(x), gc.tensor(x)]
    x.set([5])
    assert [snapshot.tolist() for snapshot in snapshots] == [[1, 2]] * 4
    assert snapshots[0].shape == snapshots[1].shape == (2,)


def test_only_a_parameter_is_trainable_until_it_is_frozen():
    p = gc.Parameter([1.0])
    assert (p.requires_grad, gc.tensor([1.0]).requires_grad) == (True, False)
    p.requires_grad = False
    assert not p.requires_grad


def test_tensors_hash_by_identity():
    x, y = gc.tensor([1.0]), gc.tensor([1.0])
    assert {x: "x", y: "y"}[y] == "y"
    assert len({x, y, x}) == 2


def test_repr_computes_nothing_and_print_waits_for_every_leaf():
    x = gc.input("x", ("n",), "int64")
    y = gc.arange(3)[x]
    assert repr(x) == "Tensor('x', shape=(n,), dtype=int64)"
    assert str(y) == repr(y) == "Tensor(shape=(n,), dtype=int64)"
    x.set([9])  # running now would raise
    assert repr(y) == "Tensor(shape=(n,), dtype=int64)"
    x.set([2, 0])
    assert str(y) == "[2 0]"
    assert str(gc.arange(gc.dim("past"))).startswith("Tensor(")


def test_a_tensor_converts_to_python_and_numpy_values():
    y = gc.tensor([[1.25]]) * 2
    assert (y.item(), float(y), int(y), f"{y:.2f}", y.tolist()) == (2.5, 2.5, 2, "2.50", [[2.5]])
    assert_array_equal(np.asarray(y), np.float32([[2.5]]), strict=True)
    assert np.asarray(y, "int8").dtype == "int8"


def test_a_fixed_first_axis_unpacks():
    first, second = x = gc.arange(4).reshape(2, 2)
    assert (len(x), first.tolist(), second.tolist()) == (2, [0, 1], [2, 3])


def test_an_array_on_the_left_builds_a_graph():
    x, array = gc.tensor([1.0, 2.0]), np.float32([[3, 1], [0, 2]])
    for build in (lambda x: array - x, lambda x: array @ x, lambda x: array < x, lambda x: array**x):
        assert isinstance(build(x), gc.Tensor)
        assert_array_equal(build(x).numpy(), build(x.numpy()), strict=True)


def test_tensors_in_nested_lists_stay_formulas():
    angle = gc.Parameter(0.0)
    turned = gc.matmul([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]], [1.0, 0.0])
    angle.set(1)
    assert_allclose(turned.numpy(), [np.cos(1), np.sin(1)], rtol=1e-6)
    assert_allclose(gc.grad(turned[1], angle).numpy(), np.cos(1), rtol=1e-6)


def test_an_augmented_assignment_rebinds_and_leaves_the_leaf_alone():
    y = x = gc.tensor([1.0])
    y += 1
    assert (x.item(), y.item()) == (1, 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_goes_both_ways(dtype):
    original = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype)).T
    x = gc.tensor(original)
    assert (x.dtype, x.astype("int64").tolist()) == (dtype, original.to(torch.int64).tolist())
    back = torch.from_dlpack(x.T)
    assert (back.dtype, back.tolist()) == (original.dtype, original.T.tolist())


def test_a_torch_tensor_whose_value_lies_in_a_flag_gives_that_value():
    leaf = torch.ones(2, requires_grad=True)
    (zeros,) = torch.autograd.grad(leaf.sgn().sum(), leaf)
    negated = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert (negated.is_neg(), zeros._is_zerotensor()) == (True, True)
    x = gc.input("x", (2,))
    for lazy, expected in ((negated, [-2, 4]), (zeros, [0, 0])):
        found = gc.tensor(lazy), gc.zeros(2) + lazy, gc.compile(x * 1)(x=lazy), x.set(lazy)
        assert [values.tolist() for values in found] == [expected] * 4


def test_numpy_reads_a_tensor_through_dlpack():
    assert np.from_dlpack(gc.arange(3) * 2).tolist() == [0, 2, 4]


METHODS = [
    "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "floor",
    "ceil", "round", "sign", "isnan", "isinf", "isfinite", "sum", "prod", "mean", "max", "min", "argmax",
    "argmin", "any", "all", "flatten", "ravel", "squeeze", "tril", "triu", "argsort", "relu", "detach",
    ("pow", 3), ("clip", 0.5, 1), ("clamp", 0.5), ("cumsum", 1), ("logsumexp", 1), ("softmax", 0),
    ("log_softmax", 1), ("reshape", 3, -1), ("permute", 1, 0), ("transpose", 1, 0), ("swapaxes", 0, 1),
    ("moveaxis", 0, 1), ("unsqueeze", 1), ("flip", (1,)), ("tile", (2, 1)), ("broadcast_to", (2, 2, 3)),
]  # fmt: skip


@pytest.mark.parametrize("call", METHODS, ids=str)
def test_a_method_does_what_pytorchs_does(call, rng):
    name, *arguments = [call] if isinstance(call, str) else call
    data = rng.uniform(0.1, 2, (2, 3)).astype("float32")
    found, expected = (getattr(make(data), name)(*arguments).numpy() for make in (gc.tensor, torch.tensor))
    assert_allclose(found, expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize(("size", "chunks"), [(6, 3), (7, 3), (5, 4), (2, 3)])
def test_chunk_cuts_as_pytorchs(size, chunks):
    found, expected = (library.arange(size).chunk(chunks) for library in (gc, torch))
    assert [part.tolist() for part in found] == [part.tolist() for part in expected]


def test_topk_names_its_results_and_keeps_equals_in_order():
    top = gc.tensor([1, 5, 3, 5]).topk(3)
    assert (top.values.tolist(), top.indices.tolist()) == ([5, 5, 3], [1, 3, 2])


def test_a_permutation_may_be_an_array():
    assert gc.zeros((2, 3, 4)).transpose(np.argsort([2, 0, 1])).shape == (3, 4, 2)


@pytest.mark.parametrize("decimals", [-2, -1, 0, 2])
def test_round_takes_decimals(decimals):
    for data in (np.float32([1234.567, -0.125, 250]), np.int32([1250, -149, 15])):
        assert_array_equal(gc.round(data, decimals).numpy(), np.round(data, decimals), strict=True)


def test_a_loop_over_other_data_and_other_floats_compiles_at_most_twice():
    before = compiled.cache_info().misses
    x = gc.input("x", ("n",))
    for step in range(10):
        y = gc.tanh(x.set(np.full(step, 0.5)).detach() * (step / 7)) + gc.tensor([step * 1.0])
        assert_allclose(y.numpy(), np.full(step, np.tanh(step / 14) + step), rtol=1e-6)
    assert compiled.cache_info().misses - before <= 2


def test_every_program_sees_a_leafs_latest_write(device):
    count = gc.tensor([1.0, 2.0])
    step = gc.compile((), device, updates={count: count * 2})
    read = gc.compile(count + 1, "reference")
    step()
    assert read().tolist() == [3, 5]
    count.set([10, 20])
    step()
    assert read().tolist() == [21, 41]
