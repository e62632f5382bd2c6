"""Real files and PyTorch's exports match ONNX Runtime, and come out as lean as graphs written by hand."""

import io
import re

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import graphc as gc

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT_AXES = {0: "batch", 1: "seq"}


def sentences(rng, batch, seq):
    ids = rng.integers(1000, 2000, (batch, seq))
    mask = (np.arange(seq) <= rng.integers(seq // 2, seq, (batch, 1))).astype("int64")
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_minilm(agrees, rng):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    program = agrees(path, *(sentences(rng, *size) for size in [(1, 1), (1, 16), (3, 41)]), nmse=1e-8)
    for found in ("recognise_attention x6", "recognise_layer_norm x13", "recognise_gelu x6"):
        assert found in program.explain()
    assert program.stats.kernels <= 6 * 9 + 6


def test_quantized_minilm(agrees, rng):
    # A last bit can round an activation to the next of its 256 levels.
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    agrees(path, sentences(rng, 2, 9), nmse=1e-2)


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=2000, **sizes))


def assert_is_lean(program):
    explained = program.explain()
    assert re.search(r"\d  attention ", explained)
    assert "seq, seq" not in explained  # no mask or score for each pair of tokens


def test_from_torch_takes_a_transformer_with_one_example(bert, rng):
    example = sentences(rng, 1, 6)
    del example["token_type_ids"]
    model = gc.from_torch(
        bert.train(), example | {"return_dict": True}, dynamic=dict.fromkeys(example, TEXT_AXES)
    )
    assert bert.training
    assert model.inputs["input_ids"].shape == (gc.dim("batch"), gc.dim("seq"))
    program = gc.compile(model.outputs)
    assert_is_lean(program)
    for size in [(1, 1), (3, 11)]:
        feed = {name: value for name, value in sentences(rng, *size).items() if name in example}
        expected = bert.eval()(**{name: torch.tensor(value) for name, value in feed.items()})
        found = program(feed)
        assert list(found) == ["last_hidden_state", "pooler_output"]
        assert max(gc.testing.nmse(expected[name].detach().numpy(), found[name]) for name in found) < 1e-10


def test_the_older_exporters_transformer(bert, agrees, rng):
    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, ids, mask, kinds):
            return self.bert(input_ids=ids, attention_mask=mask, token_type_ids=kinds)[0]

    example, file = sentences(rng, 2, 6), io.BytesIO()
    # The two inputs' dims get different labels, though they are the same sizes.
    axes = {name: {0: f"{name}_batch", 1: f"{name}_seq"} for name in example} | {"input_ids": TEXT_AXES}
    arguments = tuple(map(torch.tensor, example.values()))
    torch.onnx.export(
        Positional().eval(), arguments, file, dynamo=False, input_names=list(example), dynamic_axes=axes
    )
    assert_is_lean(agrees(file.getvalue(), sentences(rng, 1, 3), sentences(rng, 3, 11)))


def test_from_torch_takes_inputs_in_order_and_images_of_any_size(rng):
    nn = torch.nn
    layers = [
        nn.Conv2d(3, 4, 3, 2),
        nn.BatchNorm2d(4),
        nn.SiLU(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    ]
    module = nn.Sequential(*layers, nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.MaxPool2d(2)).eval()
    model = gc.from_torch(module, {"image": torch.ones(1, 3, 12, 14)}, {"image": {2: "h", -1: "w"}})
    program = gc.compile(model.outputs)
    for size in [(9, 20), (16, 7)]:
        image = rng.standard_normal((1, 3, *size), "float32")
        assert (
            gc.testing.nmse(module(torch.tensor(image)).detach().numpy(), program(image=image)["output"])
            < 1e-10
        )


def test_from_torch_says_what_it_cannot_do():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    example = {"x": torch.ones(2, 3)}
    with pytest.raises(gc.onnx.UnsupportedError, match="PyTorch cannot export"):
        gc.from_torch(Branching(), example)
    with pytest.raises(gc.UsageError, match="dynamic names 'y'"):
        gc.from_torch(Branching(), example, {"y": {0: "n"}})
    with pytest.raises(gc.GraphcError, match="from_torch"):
        gc.from_torch(torch.nn.Linear(3, 2), example, {"x": {1: "n"}})


def test_from_torch_explains_options_of_the_wrong_form():
    x = torch.ones(2)
    for dynamic in (["x"], {"x": [0]}):
        with pytest.raises(gc.GraphcError, match="dynamic names each axis"):
            gc.from_torch(torch.nn.ReLU(), {"x": x}, dynamic)
