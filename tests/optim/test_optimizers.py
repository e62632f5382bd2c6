import numpy as np
import pytest
import torch

import graphc as gc

CASES = {
    "plain": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.01}),
    "nesterov": ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    "ascent": ("SGD", {"lr": 0.001, "maximize": True}),
    "adam": ("Adam", {}),
    "adam with decay": ("Adam", {"lr": 0.02, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    "amsgrad": ("Adam", {"lr": 0.02, "betas": (0.8, 0.5), "amsgrad": True}),
    "adamw": ("AdamW", {"lr": 0.02, "weight_decay": 0.3}),
}
ON_OPENCL = ["momentum", "adam", "adamw"]


def mlp(nn):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))


class Pair:
    """One model in both libraries, and batches that both see."""

    def __init__(self, rows=24):
        torch.manual_seed(0)
        self.ours, self.theirs, self.rng = mlp(gc.nn), mlp(torch.nn), np.random.default_rng(0)
        self.ours.load_state_dict(self.theirs.state_dict())
        labels = gc.input("labels", (rows,), "int64")
        self.loss = gc.nn.cross_entropy(self.ours(gc.input("x", (rows, 6))), labels)

    def optimizers(self, name, **settings):
        sides = (gc.optim, self.ours), (torch.optim, self.theirs)
        return [getattr(optim, name)(model.parameters(), **settings) for optim, model in sides]

    def batch(self):
        x = self.rng.standard_normal((24, 6), np.float32)
        return {"x": x, "labels": x[:, :4].argmax(1)}

    def their_loss(self, batch):
        self.theirs.zero_grad()
        x, labels = map(torch.from_numpy, batch.values())
        loss = torch.nn.functional.cross_entropy(self.theirs(x), labels)
        loss.backward()
        return loss.item()

    def follow(self, step, optimizer, steps, max_norm=None):
        for _ in range(steps):
            batch = self.batch()
            assert step(batch) == pytest.approx(self.their_loss(batch), abs=1e-4)
            if max_norm:
                torch.nn.utils.clip_grad_norm_(self.theirs.parameters(), max_norm)
            optimizer.step()
        self.assert_equal_weights()

    def assert_equal_weights(self):
        for ours, theirs in zip(self.ours.parameters(), self.theirs.parameters()):
            np.testing.assert_allclose(ours.numpy(), theirs.detach(), atol=2e-5)


@pytest.fixture
def pair():
    return Pair()


def values_of(*parts):
    return [np.array(value).tobytes() for part in parts for value in part.state_dict().values()]


@pytest.mark.parametrize(
    ("case", "device"), [*((case, "cpu") for case in CASES), *((case, "opencl") for case in ON_OPENCL)]
)
def test_fifty_steps_follow_pytorch(pair, case, device):
    name, settings = CASES[case]
    ours, theirs = pair.optimizers(name, **settings)
    pair.follow(gc.compile(pair.loss, device, updates=ours.updates(pair.loss)), theirs, 50)


@pytest.mark.parametrize("case", CASES)
def test_an_update_is_one_kernel_in_place(case):
    name, settings = CASES[case]
    parameters = [gc.Parameter(np.ones(shape, "float32")) for shape in [(300, 200), (5000,)]]
    optimizer = getattr(gc.optim, name)(parameters, **settings)
    step = gc.compile((), updates=optimizer.updates(grads=list(map(gc.tensor, parameters))))
    assert step.stats.kernels <= len(parameters) + 1  # one moves the count
    assert step.peak_memory() <= 16


def test_groups_have_their_own_settings_which_a_compiled_step_reads_anew(pair):
    def grouped(optim, model):
        first, *rest = model.parameters()
        return optim.AdamW([{"params": first, "lr": 0.05}, {"params": rest, "weight_decay": 0}], lr=0.01)

    ours, theirs = grouped(gc.optim, pair.ours), grouped(torch.optim, pair.theirs)
    step = gc.compile(pair.loss, updates=ours.updates(pair.loss))
    pair.follow(step, theirs, 3)
    with pytest.raises(gc.UsageError, match="groups differ in lr"):
        _ = ours.lr
    ours.lr = 0.002
    for group in theirs.param_groups:
        group["lr"] = 0.002
    for optimizer in (ours, theirs):
        optimizer.param_groups[1]["betas"] = (0.5, 0.7)
    pair.follow(step, theirs, 5)


def test_a_frozen_layer_stays_and_counts_its_steps_from_its_thaw(pair):
    ours, theirs = pair.optimizers("AdamW", lr=0.01)
    start = values_of(pair.ours[0])
    for thawed in (False, True):
        for model in (pair.ours, pair.theirs):
            model[0].requires_grad_(thawed)
        pair.follow(gc.compile(pair.loss, updates=ours.updates(pair.loss)), theirs, 6)
        assert (values_of(pair.ours[0]) != start) == thawed == ("state.0.exp_avg" in ours.state_dict())

    early, late = (gc.optim.AdamW(pair.ours.parameters()) for _ in range(2))
    early.load_state_dict(ours.state_dict())
    assert early.state_dict()["steps"].tolist() == [6, 6, 12, 12]
    late.updates(pair.loss)
    with pytest.raises(gc.UsageError, match="load the state before building"):
        late.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("max_norm", [0.05, 100])
def test_clipping_follows_pytorch(pair, max_norm):
    ours, theirs = pair.optimizers("SGD", lr=0.5)
    grads = gc.optim.clip_by_global_norm(gc.grad(pair.loss, pair.ours.parameters()), max_norm)
    pair.follow(gc.compile(pair.loss, updates=ours.updates(grads=grads)), theirs, 5, max_norm)


def test_accumulating_uneven_parts_equals_the_whole_batch():
    pair = Pair(rows="batch")
    ours, theirs = pair.optimizers("SGD", lr=0.5)
    total = gc.optim.GradientAccumulator(pair.ours.parameters())
    add = gc.compile((), updates=total.updates(pair.loss, weight=gc.dim("batch")))
    apply = gc.compile((), updates=ours.updates(grads=total.mean()) | total.reset())
    for _ in range(3):
        batch = pair.batch()
        for rows in (slice(0, 5), slice(5, 5), slice(5, None)):
            add({name: array[rows] for name, array in batch.items()})
        apply()
        pair.their_loss(batch)
        theirs.step()
    pair.assert_equal_weights()


def test_a_subclass_is_only_its_formula(pair):
    class Adagrad(gc.optim.Optimizer):
        def update(self, parameter, gradient, state, settings, step):
            state["sum"] += gradient * gradient
            return parameter - settings["lr"] * gradient / (gc.sqrt(state["sum"]) + 1e-10)

    ours = Adagrad(pair.ours.parameters(), {"lr": 0.05})
    theirs = torch.optim.Adagrad(pair.theirs.parameters(), lr=0.05)
    pair.follow(gc.compile(pair.loss, updates=ours.updates(pair.loss)), theirs, 10)


@pytest.mark.parametrize(("dtype", "state"), [("bfloat16", "float32"), ("float64", "float64")])
def test_state_has_at_least_32_bits(dtype, state):
    weight = gc.Parameter([1.0], dtype=dtype)
    optimizer = gc.optim.Adam([weight], lr=0.25, eps=0)
    gc.compile((), updates=optimizer.updates((weight * weight).sum()))()
    assert weight.item() == pytest.approx(0.75, abs=1e-14)
    assert optimizer.state_dict()["state.0.exp_avg"].dtype == state


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_changes_nothing(pair, device, label):
    optimizer = gc.optim.Adam(pair.ours.parameters())
    step, batch = gc.compile(pair.loss, device, updates=optimizer.updates(pair.loss)), pair.batch()
    step(batch)
    before = values_of(pair.ours, optimizer)
    batch["labels"][7] = label
    with pytest.raises(gc.IndexRangeError, match=f"cross_entropy: index {label} .* from 0 to 3"):
        step(batch)
    assert values_of(pair.ours, optimizer) == before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: gc.optim.SGD([w], lr=-0.1), "learning rate lr cannot be negative"),
        (lambda w: gc.optim.AdamW([{"params": [w], "lr": -1}]), "AdamW: the learning rate"),
        (lambda w: gc.optim.Adam([w], lr=float("nan")), "lr must be a finite number"),
        (lambda w: gc.optim.Adam([w], lr="1e-3"), "lr must be a finite number"),
        (lambda w: gc.optim.Adam([w], betas=(0.9, 1)), "betas must be from 0 to below 1"),
        (lambda w: gc.optim.Adam([w], betas=0.9), "betas must be two numbers"),
        (lambda w: gc.optim.SGD([w], nesterov=True), "nesterov needs a momentum"),
        (lambda w: gc.optim.SGD([{"params": [w], "decay": 1}]), "no setting 'decay'"),
        (lambda w: gc.optim.SGD([]), "empty"),
        (lambda w: gc.optim.SGD(w), "list of parameters"),
        (lambda w: gc.optim.SGD(gc.nn.Linear(1, 1)), "model.parameters"),
        (lambda w: gc.optim.SGD([w * 2]), "is not one"),
        (lambda w: gc.optim.SGD([w, w]), "listed twice"),
        (lambda w: gc.optim.SGD([w]).updates(w), "must be a scalar"),
        (lambda w: gc.optim.SGD([w]).updates(w.argmax()), "must be a float"),
        (lambda w: gc.optim.SGD([w]).updates(), "either a loss"),
        (lambda w: gc.optim.SGD([w]).updates([w]), "either a loss"),
        (lambda w: gc.optim.SGD([w]).updates(grads=[w, w]), "2 gradients for 1 parameters"),
        (lambda w: gc.optim.SGD([w]).updates(grads=[w[:1]]), "gradient 0 has shape"),
        (lambda w: gc.optim.SGD([gc.tensor(1.0)]).updates(w.sum()), "nothing to train"),
        (lambda w: gc.optim.clip_by_global_norm([w], -1), "max_norm must be above 0"),
    ],
)
def test_bad_input_is_named(mistake, message):
    with pytest.raises(gc.GraphcError, match=message):
        mistake(gc.Parameter([1.0, 2.0]))


@pytest.mark.parametrize(("name", "value"), [("lr", -1), ("momentum", 0.9), ("maximize", True)])
def test_a_change_that_cannot_take_effect_is_refused(name, value):
    weight = gc.Parameter(1.0)
    optimizer = gc.optim.SGD([weight])
    optimizer.updates(weight * weight)
    before = getattr(optimizer, name)
    with pytest.raises(gc.UsageError, match=name):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == before
