import pytest
import torch

import graphc as gc

SCHEDULES = {
    "step": lambda kinds, optimizer: kinds.StepLR(optimizer, 4, 0.5),
    "cosine": lambda kinds, optimizer: kinds.CosineAnnealingLR(optimizer, 12, 0.01),
    "warm-up": lambda kinds, optimizer: kinds.LinearLR(optimizer),
    "function": lambda kinds, optimizer: kinds.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "warm-up, then cosine": lambda kinds, optimizer: kinds.SequentialLR(
        optimizer,
        [kinds.LinearLR(optimizer, 0.1, total_iters=3), kinds.CosineAnnealingLR(optimizer, 12)],
        [3],
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_compiled_step_moves_at_the_rates_of_pytorch(name):
    weight, twin = gc.Parameter(0.0), torch.zeros((), requires_grad=True)
    ours, theirs = gc.optim.SGD([weight], lr=0.3), torch.optim.SGD([twin], lr=0.3)
    step, twin.grad = gc.compile((), updates=ours.updates(weight)), torch.ones(())
    schedules = (
        SCHEDULES[name](gc.optim.lr_scheduler, ours),
        SCHEDULES[name](torch.optim.lr_scheduler, theirs),
    )
    for _ in range(15):
        assert schedules[0].get_last_lr() == pytest.approx(schedules[1].get_last_lr())
        step()
        theirs.step()
        for schedule in schedules:
            schedule.step()
    assert weight.item() == pytest.approx(twin.item())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda kinds, optimizer: kinds.StepLR(optimizer, 0), "step_size must be at least 1"),
        (lambda kinds, optimizer: kinds.CosineAnnealingLR(optimizer, 0), "T_max must be at least 1"),
        (lambda kinds, optimizer: kinds.LinearLR(optimizer, 2), "factors must be from 0 to 1"),
        (lambda kinds, optimizer: kinds.LambdaLR(optimizer, lambda step: -1), "cannot be negative"),
        (lambda kinds, optimizer: kinds.SequentialLR(optimizer, [], [3]), "one between every two"),
        (lambda kinds, optimizer: kinds.StepLR(0.1, 3), "first argument is the optimizer"),
    ],
)
def test_bad_input_is_named(mistake, message):
    optimizer = gc.optim.SGD([gc.Parameter(0.0)], lr=0.3)
    with pytest.raises(gc.UsageError, match=message):
        mistake(gc.optim.lr_scheduler, optimizer)
    assert optimizer.lr == 0.3


def test_a_path_in_place_of_a_state_dict_is_named():
    optimizer = gc.optim.SGD([gc.Parameter([1.0])])
    for part in (optimizer, gc.optim.lr_scheduler.StepLR(optimizer, 1), gc.Batches({"x": [1, 2]}, 1)):
        with pytest.raises(gc.UsageError, match="takes a dict from names to arrays, not a str"):
            part.load_state_dict("run.safetensors")
