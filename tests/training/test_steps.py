import numpy as np
import pytest
import torch

import graphc as gc
from examples.gpt import GPT, Config
from graphc.ir.graph import walk


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_an_evaluation_compiled_once_sees_new_weights_and_statistics(device, rng):
    def network(nn):
        return nn.Sequential(nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16))

    ours, theirs = network(gc.nn), network(torch.nn)
    theirs.load_state_dict({name: torch.tensor(leaf.numpy()) for name, leaf in ours.state_dict().items()})
    x = gc.input("x", (8, 6))
    loss = gc.nn.mse_loss(ours.train()(x), gc.ones((8, 16)))
    step = gc.compile((), device, updates=gc.optim.SGD(ours.parameters(), lr=0.5).updates(loss))
    evaluate = gc.compile(ours.eval()(x), device)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for batch in torch.from_numpy(rng.normal(2, 3, (4, 8, 6))).float():
        np.testing.assert_allclose(evaluate(x=batch), theirs.eval()(batch).detach(), atol=1e-4)
        step(x=batch)
        optimizer.zero_grad()
        (theirs.train()(batch) - 1).square().mean().backward()
        optimizer.step()


def test_dropout_draws_fresh_bits_each_run_and_the_same_on_every_device():
    x = gc.Parameter(np.ones(1000, "float32"))
    dropped = gc.nn.Dropout(0.5)(x)
    runs = []
    for device in ("reference", "cpu", "opencl"):
        program = gc.compile((dropped, gc.grad(dropped.sum(), x)), device)
        gc.manual_seed(3)
        runs.append([program(), program()])
    (first, gradient), (second, _) = runs[0]
    assert 400 < (first != second).sum() < 600
    np.testing.assert_array_equal(gradient, first)
    np.testing.assert_array_equal(runs[1:], [runs[0]] * 2)


def test_autocast_multiplies_in_bfloat16_and_keeps_gradients_in_float32(rng):
    model = GPT(Config(vocabulary=11, context=8, layers=1, width=16, heads=2))
    exact = model.loss(*map(gc.tensor, rng.integers(0, 11, (2, 3, 8))))
    mixed = gc.autocast(exact)
    results = [[loss, *gc.grad(loss, model.parameters())] for loss in (exact, mixed)]
    nodes = walk([result.node for result in results[1]])
    assert {node.dtype for node in nodes if node.op.name in ("matmul", "attention")} == {gc.bfloat16}
    for expected, found in zip(gc.retrieve(*results[0], device="reference"), gc.retrieve(*results[1])):
        assert found.dtype == np.float32
        assert gc.testing.nmse(expected, found) < 1e-3


def test_a_step_that_autocast_replaced_is_refused_and_a_leaf_at_that_step_has_its_gradient():
    x, w, probe = (gc.tensor(np.full((2, 2), value, "float32")) for value in (1, 3, 0))
    doubled = x * 2
    hidden, turned = doubled @ w, w.T
    loss, narrowed = gc.autocast([((hidden + probe) @ turned).sum() + (hidden @ w).sum(), hidden])
    for step in (hidden, turned, narrowed):
        with pytest.raises(gc.UsageError, match="autocast has replaced"):
            gc.grad(loss * 2, step)
    found = gc.retrieve(*gc.grad(loss, [probe, doubled]), device="reference")
    np.testing.assert_array_equal(found, [np.full((2, 2), 6), np.full((2, 2), 72)])


def test_autocast_rounds_the_operands_of_convolutions_and_written_out_products():
    x = gc.tensor(np.full((2, 2, 2, 2), 1 + 2**-10, "float32"))
    outputs = gc.autocast({"product": x @ x, "convolution": gc.conv2d(x, x), "sum": x.sum()})
    found = gc.compile(outputs)()
    assert (found["product"].max(), found["convolution"].max(), found["sum"]) == (2, 8, 16 + 2**-6)
    with pytest.raises(gc.DTypeError, match="bfloat16 or float16"):
        gc.autocast(x, "int8")
    with pytest.raises(gc.UsageError, match=r"loss = gc.autocast\(loss\)"):
        gc.autocast("cuda")
