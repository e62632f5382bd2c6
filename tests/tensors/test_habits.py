"""A habit from PyTorch is answered with graphc's way."""

import json
import pickle

import pytest
import torch

import graphc as gc
from graphc.tensors.habits import ADVICE

model = gc.nn.Linear(3, 2)
NAMES = {"gc": gc, "x": gc.input("x", ("batch", 3)), "w": model.weight, "model": model}
NAMES["optimizer"] = gc.optim.SGD(model.parameters())


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("x.sum(dim=1)", "sum: it has no argument 'dim'; use axis="),
        ("gc.softmax(x, dim=-1)", "use axis="),
        ("gc.concat([x, x], dim=0)", "use axis="),
        ("x.unsqueeze(dim=0)", "use axis="),
        ("x.mean(1, keepdim=True)", "use keepdims="),
        ("x.std(unbiased=False)", "use correction="),
        ("gc.attention(x, x, x, is_causal=True)", "use causal="),
        ("gc.tensor([1.0], requires_grad=True)", "gc.Parameter"),
        ("gc.zeros(3, device='cuda')", "gc.compile(y, device="),
        ("x.view(-1)", "x.reshape"),
        ("x.float()", 'x.astype("float32")'),
        ("x.size(0)", "x.shape[axis]"),
        ("w.size(0)", "x.shape[axis]"),
        ("w.size()", "x.shape"),
        ("x.sum().backward()", "gc.grad(loss, tensors)"),
        ("w.grad", "'Parameter' object has no attribute 'grad'"),
        ("optimizer.step()", "updates=optimizer.updates(loss)"),
        ("optimizer.zero_grad()", "leave it out"),
        ("model.to('cuda')", "gc.compile(y, device="),
        ("gc.cat([x, x])", "gc.concat"),
        ("gc.nn.CrossEntropyLoss()", "gc.nn.cross_entropy"),
    ],
)
def test_the_message_shows_graphcs_way(source, advice):
    with pytest.raises(gc.UsageError) as raised:
        eval(source, dict(NAMES))
    assert advice in str(raised.value)


def test_each_habit_is_pytorchs_and_not_graphcs():
    owners = {
        "Tensor": (torch.ones(1), NAMES["x"]),
        "Module": (torch.nn.Identity(), model),
        "Optimizer": (torch.optim.Optimizer, NAMES["optimizer"]),
        "graphc": (torch, gc),
        "graphc.nn": (torch.nn, gc.nn),
    }
    for owner, (theirs, ours) in owners.items():
        assert [name for name in ADVICE[owner] if hasattr(ours, name) or not hasattr(theirs, name)] == []


def test_a_module_may_use_a_habits_name():
    module = gc.nn.Module()
    module.add_module("to", gc.nn.Linear(1, 1, bias=False))
    module.register_buffer("half", 0.5)
    assert (list(module.state_dict()), module.half.item()) == (["half", "to.weight"], 0.5)


def test_other_mistakes_keep_their_own_errors():
    with pytest.raises(TypeError, match="unexpected keyword argument 'axes'"):
        NAMES["x"].sum(axes=1)
    with pytest.raises(AttributeError, match="'graphc' has no attribute 'nothing'"):
        _ = gc.nothing


def test_a_fixed_size_is_still_an_int():
    size = model.weight.size
    assert (size, json.dumps(size), type(pickle.loads(pickle.dumps(size)))) == (6, "6", int)
