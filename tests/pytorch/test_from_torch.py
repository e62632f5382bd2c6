"""`gc.from_torch` is faithful, or it refuses."""

import dataclasses
import io
from collections import deque, namedtuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import graphc as gc


class Of(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.detach().numpy(), rtol=1e-4, atol=1e-5)


def by_length(x):
    return x * 2 if x.shape[1] > 4 else x + 100


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (by_length, 5, 4),
        (by_length, 30, 3),
        (lambda x: x if x.shape[1] == 1 else x.clamp(max=100), 2, 1),
        (lambda x: x if x.shape[1] % 2 == 0 else -x, 6, 7),
        (lambda x: x if x.shape[1] ** 0.5 > 2.5 else -x, 7, 6),
        (lambda x: x if x.shape[1] > x.shape[0] else -x, 3, 2),
    ],
)
def test_a_branch_on_a_size_is_a_requirement(function, good, bad):
    model = gc.from_torch(Of(function), {"x": torch.ones(2, 8)}, {"x": {0: "batch", 1: "seq"}})
    program = gc.compile(model.outputs)
    assert_close(program(x=np.ones((2, good)))["output"], function(torch.ones(2, good)))
    with pytest.raises(gc.ShapeError, match=r"traced at sizes for which .*seq.*test_from_torch.py"):
        program(x=np.ones((2, bad)))


def test_a_layer_that_acts_otherwise_at_size_1_is_not_run_there():
    model = gc.from_torch(Of(lambda x: x.squeeze()), {"x": torch.ones(2, 3)}, {"x": {0: "n"}})
    with pytest.raises(gc.ShapeError):
        gc.compile(model.outputs)(x=np.ones((1, 3)))


@pytest.mark.parametrize(
    ("function", "bad"), [(lambda x: x[1:].squeeze(0), 2), (lambda x: x.sum() + (1 if x.numel() else 5), 0)]
)
def test_what_pytorch_assumes_with_no_guard_is_a_requirement(function, bad):
    program = gc.compile(gc.from_torch(Of(function), {"x": torch.ones(8)}, {"x": {0: "n"}}).outputs)
    assert_close(program(x=np.ones(3))["output"], function(torch.ones(3)))
    with pytest.raises(gc.ShapeError, match="traced at sizes"):
        program(x=np.ones(bad))


def test_axes_with_one_name_have_one_size_in_a_call_on_tensors():
    module = Of(lambda x: x[0].sum() if x[0].shape[0] >= x[1].shape[0] else x[1].sum())
    model = gc.from_torch(module, {"x": [torch.ones(3), torch.ones(3)]}, {"x": {0: "n"}})
    assert model([1, 1], [2, 2])["output"].item() == 2
    with pytest.raises(gc.ShapeError, match=r"3 == 2 .*a name in dynamic"):
        model([1, 1], [2, 2, 2])


def test_sizes_that_only_pytorchs_own_choices_leave_out_work():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=12,
    )
    module, ids = transformers.BertModel(config).eval(), torch.randint(50, (2, 12))
    example = {"input_ids": ids[:, :5], "attention_mask": torch.ones(2, 5, dtype=torch.int64)}
    program = gc.compile(
        gc.from_torch(module, example, {name: {0: "n", 1: "seq"} for name in example}).outputs
    )
    for own in (ids[:1, :1], ids):
        found = program(input_ids=own, attention_mask=torch.ones_like(own))
        assert_close(found["last_hidden_state"], module(own)[0])
    with pytest.raises(gc.ShapeError):
        program(input_ids=np.ones((1, 13), int), attention_mask=np.ones((1, 13), int))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.seen = []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        return x * self.calls


def test_a_buffer_moves_in_each_call_and_the_module_stays_as_it_was(device):
    module, state = Counter(), torch.get_rng_state()
    buffer = module.calls
    model = gc.from_torch(module, {"x": torch.ones(())})
    assert (module.calls is buffer, buffer.item(), module.seen, module.training) == (True, 0, [], True)
    assert torch.equal(state, torch.get_rng_state())
    program = gc.compile(model.outputs, device)
    assert [program(x=1)["output"] for _ in range(3)] == [1, 2, 3]
    assert model.state_dict()["calls"].item() == 3


def test_an_assignment_to_a_buffer_is_a_write():
    class Delay(Counter):
        def forward(self, x):
            old, self.calls = self.calls, self.calls + x
            return old

    model = gc.from_torch(module := Delay(), {"x": torch.ones(())})
    program = gc.compile(model.outputs)
    assert [program(x=2)["output"] for _ in range(3)] == [0, 2, 4]
    assert (model.state_dict()["calls"].item(), module.calls) == (6, 0)


def test_state_that_the_graph_cannot_hold_is_refused():
    class Hidden(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    with pytest.raises(gc.onnx.UnsupportedError, match="'output' differ in a second call"):
        gc.from_torch(module := Hidden(), {"x": torch.ones(2)})
    assert module.calls == 0


def test_a_module_that_acts_otherwise_while_it_is_exported_is_refused():
    with pytest.raises(gc.onnx.UnsupportedError, match="'output' differ on the example"):
        gc.from_torch(Of(lambda x: x + torch.compiler.is_exporting()), {"x": torch.ones(2)})


def test_ties_and_random_draws_are_no_disagreement():
    model = gc.from_torch(Of(lambda x: (x.topk(3)[1], x + torch.randn_like(x))), {"x": torch.ones(50)})
    assert gc.compile(model.outputs)(x=np.arange(50))["output_0"].tolist() == [49, 48, 47]


def test_every_missing_op_is_named_with_its_line():
    module = Of(lambda x: torch.linalg.svdvals(torch.linalg.eigh(x)[1] + 1) * 2)
    with pytest.raises(gc.onnx.UnsupportedError) as caught:
        gc.from_torch(module, {"x": torch.eye(3)})
    lines = str(caught.value).splitlines()[1:]
    assert [line.split(":")[0].strip() for line in lines] == ["aten._linalg_eigh", "aten._linalg_svd"]
    assert all("test_from_torch.py" in line for line in lines)


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object
    factor: int


def test_nested_inputs_and_outputs_are_named_by_their_paths():
    def function(x):
        total = x["pair"].left + x["boxes"][0].content * x["boxes"][0].factor
        return {
            "box": Box([total, None], 1),
            "top": x["pair"].right.max(0),
            "n": total.shape[0],
            "last": deque([total]),
        }

    one = torch.ones(2)
    example = {"x": {"pair": Pair(one, one), "boxes": [Box(one, 3)]}}
    model = gc.from_torch(Of(function), example, {"x": {0: "n"}})
    assert list(model.inputs) == ["x.pair.left", "x.pair.right", "x.boxes_0.content"]
    found = gc.compile(model.outputs)(dict(zip(model.inputs, [[1, 2, 3], [4, 6, 5], [1, 1, 1]])))
    expected = {"box.content_0": [4, 5, 6], "top.values": 6, "top.indices": 1, "last_0": [4, 5, 6]}
    assert {name: value.tolist() for name, value in found.items()} == expected


@pytest.fixture(scope="module")
def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


@torch.no_grad()
def test_a_cache_comes_out_and_goes_back_in(gpt2):
    ids, tokens = torch.randint(50, (2, 9)), {"input_ids": {0: "n", 1: "seq"}}
    first = gc.compile(gc.from_torch(gpt2, {"input_ids": ids[:, :3], "use_cache": True}, tokens).outputs)
    cache = gpt2(ids[:, :3]).past_key_values
    step = gc.from_torch(
        gpt2,
        {"input_ids": ids[:, :2], "past_key_values": cache},
        tokens | {"past_key_values": {0: "n", 2: "past"}},
    )
    assert cache.get_seq_length() == 3
    program, found = gc.compile(step.outputs), first(input_ids=ids[:, :5])
    for at in range(5, 9):
        _, *past = found.values()
        assert len(past) == 4
        found = program(dict(zip(step.inputs, [ids[:, at : at + 1], *past], strict=True)))
    assert_close(found["logits"], gpt2(ids).logits[:, -1:])


def test_a_model_is_called_on_tensors_and_trains_as_in_pytorch(gpt2):
    ids = torch.randint(50, (3, 6))
    model = gc.from_torch(
        gpt2, {"input_ids": ids[:2, :4], "use_cache": False}, {"input_ids": {0: "n", 1: "seq"}}
    )
    assert list(model.state_dict()) == list(gpt2.state_dict())
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in gpt2.named_parameters()]
    loss = (model(gc.input("ids", ("b", "t"), gc.int64))["logits"] ** 2).mean()
    found = gc.compile(gc.grad(loss, model.parameters()))(ids=ids)
    for own, expected in zip(
        found, torch.autograd.grad(gpt2(ids).logits.square().mean(), [*gpt2.parameters()])
    ):
        assert_close(own, expected)
    step = gc.compile(loss, updates=gc.optim.Adam(model.parameters(), lr=0.01).updates(loss))
    before = step(ids=ids)
    assert min(step(ids=ids) for _ in range(20)) < before / 2
    with pytest.raises(gc.ShapeError, match="input 'input_ids' has shape"):
        model(ids[0])


def test_a_program_that_was_exported_in_training_mode_drops_out_and_moves_its_statistics():
    module, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()), torch.randn(50, 3) + 2
    model = gc.from_torch(torch.export.export(module, (x,)))
    assert 0.3 < (gc.compile(model.outputs)(input=x)["output"] == 0).mean() < 0.7
    assert_close(model.state_dict()["0.running_mean"].numpy(), x.mean(0) / 10)


class Stops(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 2]))

    def forward(self, x):
        y, written = x * self.weight, x * self.weight
        with torch.no_grad():
            returned = y * 2
        return [returned, returned * y, y.detach() * y, *self.others(y, written)]

    def others(self, y, written):
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            nested = y * 3
            written.mul_(5)
        with torch.inference_mode():
            inferred = y * 4
        return nested * y, written * y, inferred + y, y.data * y, (y * 6).detach_() * y, Doubled.apply(y)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: x * 2)


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_gradient_stops_where_pytorchs_does(is_exported):
    module, x = Stops(), torch.ones(2)
    if is_exported:
        module.others = lambda *ignored: ()  # a program holds no trace of these
    model = gc.from_torch(torch.export.export(module, (x,)) if is_exported else module, {"x": x})
    found = gc.compile([gc.grad(y.sum(), model.weights["weight"]) for y in model.outputs.values()])(x=x)
    for own, y in zip(found, module(x), strict=True):
        assert_close(
            own, torch.autograd.grad((y + 0 * module.weight).sum(), module.weight, retain_graph=True)[0]
        )


def test_other_tensors_can_stand_for_weights():
    module = nn.Linear(3, 2)
    model = gc.from_torch(module, {"input": torch.ones(3)})
    change = gc.Parameter(np.ones((2, 3), "float32"))
    changed = model.with_weights({"weight": model.weights["weight"] + change})
    assert_close(changed([1, 2, 3])["output"].numpy(), module(torch.tensor([1.0, 2, 3])) + 6)
    assert gc.grad(changed([1, 2, 3])["output"].sum(), change).tolist() == [[1, 2, 3]] * 2
    with pytest.raises(gc.UsageError, match="no weight 'wieght'"):
        model.with_weights({"wieght": change})


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_exported_program_keeps_its_dims_guards_and_state(is_saved):
    module = nn.Sequential(Of(by_length), Counter())
    module[1].forward = lambda x: x * module[1].calls.add_(1)
    program = torch.export.export(module, (torch.ones(2, 8),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    if is_saved:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    model = gc.from_torch(program)
    assert model.inputs["input"].shape == (2, gc.dim("input_1"))
    run = gc.compile(model.outputs)
    assert [run(input=np.ones((2, size)))["output"][0, 0] for size in (5, 9)] == [2, 4]
    assert program.state_dict["1.calls"] == 0
    with pytest.raises(gc.ShapeError):
        run(input=np.ones((2, 4)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(3, 4, 2, "relu", bias=False),
        lambda: nn.GRU(3, 4, batch_first=True, bidirectional=True),
        lambda: nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True),
    ],
)
def test_recurrent_layers_take_any_length(make):
    layer, x = make(), torch.randn(7, 5, 3)
    model = gc.from_torch(layer, {"input": torch.ones(4, 2, 3)}, {"input": {0: "a", 1: "b"}})
    assert_close(gc.compile(model.outputs)(input=x)["output_0"], layer(x)[0])


def test_sizes_from_data_and_branches_on_data():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))[x > 1].cumsum(0)

    program = gc.compile(gc.from_torch(Of(function), {"x": torch.arange(4.0)}, {"x": {0: "n"}}).outputs)
    for x in (torch.tensor([2.0, -9, 3]), torch.tensor([2.0, 0.5, 3, 4, 5]), torch.zeros(2)):
        assert_close(program(x=x)["output"], function(x))
