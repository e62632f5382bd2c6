"""An ONNX model as a module: its weights, calling it on tensors, and training it."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphc as gc

LINE = "(float[n, 2] x) => (float[n, 1] y) { p = MatMul(x, w) y = Add(p, b) }"


def floats(*values):
    return np.array(values, "float32")


@pytest.fixture
def line(parse):
    return gc.onnx.load(parse(LINE, w=floats([1], [2]), b=floats(3)))


class Net(nn.Module):
    """Its weights keep their names in an export, since none is transposed."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4)
        self.layer_norm, self.head = nn.LayerNorm(4), nn.Linear(4, 1)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        for value in self.state_dict().values():
            value += torch.rand(value.shape).to(value.dtype) * (value.ndim > 0)

    def forward(self, x):
        pooled = nn.functional.gelu(self.norm(self.conv(x))).mean(2)
        return self.head(self.layer_norm(pooled)) * self.temperature + 3.0


@pytest.mark.parametrize("dynamo", [False, True])
def test_gradients_and_steps_are_pytorchs(dynamo, tmp_path):
    torch.manual_seed(0)
    net, x, path = Net().eval(), torch.randn(3, 2, 6), tmp_path / "net.onnx"
    options = {"optimize": False} if dynamo else {"do_constant_folding": False, "opset_version": 14}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (x,), path, output_names=["y"], dynamo=dynamo, verbose=False, **options)
    model = gc.onnx.load(path)
    assert dict(model.named_parameters()).keys() == dict(net.named_parameters()).keys()
    assert {name for name, _ in model.named_buffers()} == {"norm.running_mean", "norm.running_var"}
    loss = (model(gc.input("x", x.shape))["y"] ** 2).mean()
    gradients = gc.compile(dict(zip(dict(model.named_parameters()), gc.grad(loss, model.parameters()))))(x)
    step = gc.compile(loss, updates=gc.optim.SGD(model.parameters(), lr=0.05).updates(loss))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
    for at in range(3):
        optimizer.zero_grad()
        (expected := (net(x) ** 2).mean()).backward()
        for name, parameter in net.named_parameters() if at == 0 else ():
            np.testing.assert_allclose(gradients[name], parameter.grad, rtol=1e-3, atol=1e-5, err_msg=name)
        optimizer.step()
        np.testing.assert_allclose(step(x), expected.item(), rtol=1e-4)
    for name, value in model.state_dict().items():
        np.testing.assert_allclose(value.numpy(), net.state_dict()[name], atol=1e-5, err_msg=name)
    (found,) = gc.compile(model.outputs)(x).values()
    np.testing.assert_allclose(found, net(x).detach(), atol=1e-5)


def test_programs_see_writes_to_small_weights_and_to_what_is_made_of_them(parse, device):
    text = """(float[n, 2] x) => (float[n, 1] y)
        { t = Transpose(w) p = MatMul(x, t) q = Add(p, b) e = Exp(gain) y = Mul(q, e) }"""
    model = gc.onnx.load(parse(text, w=floats([1, 2]), b=floats(3), gain=np.float32(0)))
    program = gc.compile([model.outputs["y"], model(model.inputs["x"])["y"]], device)
    assert np.ravel(program([[1.0, 1.0]])).tolist() == [6, 6]
    model.load_state_dict({"w": [[2.0, 2.0]], "b": [0.0], "gain": np.log(2)})
    np.testing.assert_allclose(np.ravel(program([[1.0, 1.0]])), [8, 8], rtol=1e-6)


def test_settings_are_no_weights_and_statistics_and_masks_are_buffers(parse):
    text = """(float[1, 2, 2] x) => (float[1, 2, 4] y) {
        a = BatchNormalization(x, scale, shift, mean, variance) b = Resize(a, "", scales)
        k = DequantizeLinear<axis=0>(codes, steps) c = Mul(b, k) d = Add(c, mask) e = Clip(d, low)
        y = Pow(e, exponent) }"""
    vectors = {name: floats(1, 2) for name in ("scale", "shift", "mean", "variance", "steps", "unused")}
    others = {"scales": floats(1, 1, 2), "codes": np.ones((2, 1), "int8"), "mask": floats(0, 0, 0, -np.inf)}
    model = gc.onnx.load(parse(text, **vectors, **others, low=np.float32(0), exponent=np.float32(2)))
    assert [name for name, _ in model.named_parameters()] == ["scale", "shift"]
    assert [name for name, _ in model.named_buffers()] == ["mean", "variance", "mask"]
    x = np.ones((1, 2, 2), "float32")
    np.testing.assert_array_equal(model(x)["y"].numpy(), gc.compile(model.outputs)(x)["y"])


def test_a_statistic_that_was_merged_with_a_weight_does_not_follow_it(parse):
    text = "(float[1, 2] x) => (float[1, 2] y) { y = BatchNormalization<epsilon=0.0>(x, one, nil, nil, one) }"
    model = gc.onnx.load(parse(text, one=floats(1, 1), nil=floats(0, 0)))
    model.load_state_dict({"one": [4.0, 4.0], "nil": [1.0, 1.0]}, strict=False)
    assert model([[1.0, 2.0]])["y"].tolist() == [[5, 9]]


def test_the_numbers_of_a_gelu_and_a_norm_stay_constants_that_rules_recognise(parse):
    text = """(float[n, 8] x) => (float[n, 8] y) {
        s = Mul(x, x) m = ReduceMean(s, last) v = Add(m, tiny) r = Sqrt(v) u = Div(x, r) h = Mul(u, w)
        a = Div(h, root) e = Erf(a) f = Add(e, one) g = Mul(h, f) y = Mul(g, half) }"""
    numbers = {"tiny": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}
    weights = {name: np.float32(value) for name, value in numbers.items()}
    model = gc.onnx.load(parse(text, **weights, w=np.ones(8, "float32"), last=np.array([-1])))
    assert list(model.weights) == ["w"]
    explained = gc.compile(model.outputs).explain()
    assert "recognise_gelu" in explained and "recognise_rms_norm" in explained


def test_nothing_is_folded_from_the_tensors_of_a_call(line):
    leaf, formula = gc.tensor([[1.0, 1.0]]), gc.arange(2.0).reshape(1, 2)
    y = line(leaf)["y"]
    leaf.set([[2.0, 0.0]])
    assert y.item() == 5
    for x in (leaf, formula):
        assert gc.grad(line(x=x)["y"].sum(), x).tolist() == [[1, 2]]


def test_a_model_is_applied_to_its_own_result(parse):
    text = """(int64[2] x) => (int64[2] y) { a = Add(x, shape) b = Reshape(a, shape) y = Squeeze(b) }"""
    model = gc.onnx.load(parse(text, shape=np.array([1, 2])))
    assert model(model([0, 0])["y"])["y"].tolist() == [2, 4]


def test_a_model_is_a_layer_among_others_and_in_a_loop(line):
    class Stack(gc.nn.Module):
        def __init__(self):
            self.first, self.line = gc.nn.Linear(3, 2), line

    assert list(Stack().state_dict()) == ["first.weight", "first.bias", "line.w", "line.b"]
    total, _ = gc.scan(lambda total, x: (total + line(x)["y"].sum(), ()), gc.zeros(()), gc.ones((3, 1, 2)))
    assert (total.item(), gc.grad(total, line.weights["b"]).tolist()) == (18, [3])


def test_a_formula_takes_a_weights_place(line):
    change = gc.Parameter(floats([0], [0]))
    y = line.with_weights({"w": line.weights["w"] + change})([[1.0, 3.0]])["y"]
    change.set(floats([1], [1]))
    assert (y.item(), gc.grad(y.sum(), change).tolist()) == (14, [[1], [3]])


def test_a_copy_has_weights_of_its_own(line):
    other = copy.deepcopy(line)
    other.load_state_dict({"w": [[0.0], [0.0]], "b": [1.0]})
    assert [gc.compile(model.outputs)([[1.0, 1.0]])["y"].item() for model in (line, other)] == [6, 1]


def test_a_model_needs_neither_its_file_nor_its_proto_again(parse, tmp_path):
    proto, path = parse(LINE, w=floats([1], [2]), b=floats(3)), tmp_path / "line.onnx"
    before = proto.SerializeToString()
    from_proto = gc.onnx.load(proto)
    assert proto.SerializeToString() == before
    onnx.save(proto, path, save_as_external_data=True, size_threshold=0)
    from_file = gc.onnx.load(path)
    proto.Clear()
    for file in tmp_path.iterdir():
        file.unlink()
    assert [model([[1.0, 1.0]])["y"].item() for model in (from_proto, from_file)] == [6, 6]


def test_a_bad_call_says_what_the_model_takes(line):
    with pytest.raises(gc.ShapeError, match=r"input 'x' has shape \(n, 2\)"):
        line(gc.ones((1, 3)))
    with pytest.raises(gc.UsageError, match=r"takes \['x'\]"):
        line(y=gc.ones((1, 2)))
