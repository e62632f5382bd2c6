import collections
import copy

import numpy as np
import pytest

import graphc as gc
from graphc import nn


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.scale = gc.Parameter(2.0)
        self.register_buffer("steps", np.array(7))
        self.register_buffer("offset", np.ones(5, np.float32), persistent=False)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids))) * self.scale + self.offset


def snapshot(model):
    return {name: leaf.numpy() for name, leaf in model.state_dict().items()}


def assert_holds(model, values):
    np.testing.assert_equal(snapshot(model), values)


def test_names_and_order_are_pytorchs():
    model = Tied()
    weights = ["embed.weight", "body.0.weight", "body.0.bias"]
    assert list(model.state_dict()) == ["scale", "steps", *weights, "head.weight"]
    assert [name for name, _ in model.named_parameters()] == ["scale", *weights]
    assert [name for name, _ in model.named_buffers()] == ["steps", "offset"]
    assert [name for name, _ in model.named_modules()] == ["", "embed", "body", "body.0", "body.1", "head"]
    assert model.children() == [model.embed, model.body, model.head]
    assert model.parameters()[1] is model.state_dict()["head.weight"] is model.embed.weight


def test_a_compiled_program_sees_loaded_weights(device):
    model, other = Tied().eval(), Tied().eval()
    ids = gc.tensor([1, 4])
    program = gc.compile(model(ids), device=device)
    program()
    model.load_state_dict(other.state_dict())
    assert gc.testing.nmse(other(ids).numpy(device="reference"), program()) < 1e-10


def test_loading_copies_and_converts():
    layer, weight = nn.Linear(2, 2), np.eye(2, dtype=np.float32)
    layer.load_state_dict({"weight": weight, "bias": np.ones(2, gc.bfloat16)})
    weight[:] = 5
    assert_holds(layer, {"weight": np.eye(2), "bias": np.ones(2)})


@pytest.mark.parametrize("left_out", ["embed.weight", "head.weight"])
def test_a_tied_weight_loads_from_either_name(left_out):
    model, values = Tied(), snapshot(Tied())
    assert model.load_state_dict({name: values[name] for name in values.keys() - {left_out}}) == ([], [])
    assert_holds(model, values)


def test_one_error_lists_every_problem_and_nothing_changes():
    model, values = Tied(), snapshot(Tied())
    before = snapshot(model)
    values["stray"] = values.pop("scale")
    values |= {"body.0.bias": np.ones(4), "steps": 0.5, "head.weight": values["head.weight"] + 1}
    with pytest.raises(gc.GraphcError) as caught:
        model.load_state_dict(values)
    for problem in (
        "missing: 'scale'",
        "unexpected: 'stray'",
        "'body.0.bias' has shape (3,), but the value has shape (4,)",
        "'steps' is int64, but the value is float64",
        "'embed.weight' and 'head.weight' are tied",
    ):
        assert problem in str(caught.value)
    assert_holds(model, before)


def test_without_strict_only_names_are_forgiven():
    layer = nn.Linear(2, 2)
    result = layer.load_state_dict({"bias": [1, 2], "stray": 0}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["weight"], ["stray"])
    assert layer.bias.tolist() == [1, 2]
    with pytest.raises(gc.ShapeError, match="'bias'"):
        layer.load_state_dict({"bias": [1]}, strict=False)


def test_batch_norm_loads_without_its_count():
    model = nn.Sequential(nn.BatchNorm2d(2))
    values = snapshot(model)
    del values["0.num_batches_tracked"]
    assert model.load_state_dict(values) == ([], [])


def test_astype_and_eval_shape_only_later_graphs():
    model, ids = Tied(), gc.tensor([1, 2, 3, 4] * 10)
    model.scale.requires_grad = False
    training, single = model(ids), model.eval()(ids)
    half = model.astype("float16")(ids)
    assert model.head.weight is model.embed.weight
    assert (model.steps.dtype, model.offset.dtype) == (gc.int64, gc.float16)
    assert [leaf.requires_grad for leaf in model.parameters()] == [False, True, True, True]
    training, single, half = gc.retrieve(training, single, half, device="reference")
    assert (single.dtype, half.dtype) == (gc.float32, gc.float16)
    assert gc.testing.nmse(single, half) < 1e-4 < gc.testing.nmse(single, training)


def test_a_deep_copy_keeps_ties_and_shares_nothing():
    model = Tied()
    twin, before = copy.deepcopy(model), snapshot(model)
    assert_holds(twin, before)
    assert twin.head.weight is twin.embed.weight
    twin.load_state_dict(Tied().state_dict())
    assert_holds(model, before)


def test_layers_in_plain_containers_are_found_and_parents_are_not_followed():
    model = nn.Module()
    model.blocks = [nn.RMSNorm(2), {"gain": gc.Parameter([1.0])}]
    model.blocks[0].owner = model
    dtypes = {name: leaf.dtype for name, leaf in model.astype("float16").state_dict().items()}
    assert dtypes == {"blocks.1.gain": gc.float16, "blocks.0.weight": gc.float16}
    assert "(owner): ..." in repr(model)
    seen = []
    model.apply(seen.append)
    assert seen == [model.blocks[0], model]


def test_astype_keeps_the_kind_of_a_container():
    model, pair = nn.Module(), collections.namedtuple("Pair", "gain shift")
    model.pair = pair(gc.Parameter([1.0]), gc.Parameter([0.0]))
    model.table = collections.defaultdict(list, gain=model.pair.gain)
    model.astype("float16")
    assert model.pair.shift.dtype == gc.float16
    assert model.table["gain"] is model.pair.gain
    assert model.table["other"] == []


def test_append_replaces_no_layer_whatever_their_names():
    first, second, third, added = (nn.ReLU() for _ in range(4))
    assert list(nn.Sequential(first, second, third)[1:].append(added)) == [second, third, added]
    assert list(nn.Sequential({"1": first}).append(added)) == [first, added]


def test_containers_behave_as_lists():
    relu, tanh = nn.ReLU(), nn.Tanh()
    for layers in (nn.ModuleList([relu, relu]), nn.Sequential(relu, relu)):
        layers.append(tanh)
        assert (len(layers), layers[-1], list(layers[1:])) == (3, tanh, [relu, tanh])
        layers[0] = tanh
        assert list(layers) == [tanh, relu, tanh]
    assert list(nn.Sequential({"norm": nn.RMSNorm(2)}).state_dict()) == ["norm.weight"]


def test_apply_visits_children_first_and_requires_grad_freezes():
    model, seen = nn.Sequential(nn.Linear(1, 1)), []
    model.apply(seen.append).requires_grad_(False)
    assert seen == [model[0], model]
    assert [leaf.requires_grad for leaf in model.parameters()] == [False, False]


def test_repr_shows_the_tree():
    assert repr(Tied()).splitlines() == [
        "Tied(",
        "  (embed): Embedding(num_embeddings=5, embedding_dim=3)",
        "  (body): Sequential(",
        "    (0): Linear(in_features=3, out_features=3)",
        "    (1): Dropout()",
        "  )",
        "  (head): Linear(in_features=3, out_features=5, bias=False)",
        ")",
    ]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Module()(1), "defines no forward"),
        (lambda: nn.Sequential(nn.ReLU), "is not one"),
        (lambda: nn.Module().register_buffer("a.b", 1), "without dots"),
        (lambda: nn.Linear(1, 1).astype("int8"), "must be floats"),
        (lambda: nn.Linear(1, 1).load_state_dict("model.safetensors"), "gc.load_weights"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(gc.GraphcError, match=message):
        mistake()
