"""Files that ONNX Runtime's optimizers and quantizers write, of small random models, load and match."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
LEVELS = onnxruntime.GraphOptimizationLevel
TEXT = {0: "batch", 1: "seq"}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
# A last bit may round an activation to the next of its 256 levels.
QUANTIZED = 1e-4


class Calling(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def sentences(batch, seq):
    mask = np.arange(seq) <= RNG.integers(seq // 2, seq, (batch, 1))
    ids = RNG.integers(0, 99, (batch, seq))
    return {"input_ids": ids, "attention_mask": mask.astype("int64"), "token_type_ids": ids % 2}


def normal(name, *shapes):
    return [{name: RNG.standard_normal(shape, "float32")} for shape in shapes]


def bert():
    """As transformers 4 wrote it, since that is what the optimizer's patterns are of."""

    def forward(words, places, kinds, q, k, v, out, up, down, norms, ids, mask, types):
        x = norms[0](words(ids) + kinds(types) + places(torch.arange(20)[None][:, : ids.shape[1]]))
        q, k, v = (own(x).view(x.shape[0], x.shape[1], 2, 16).permute(0, 2, 1, 3) for own in (q, k, v))
        scores = q @ k.transpose(-1, -2) / 4 + (1.0 - mask[:, None, None, :].float()) * -10000.0
        x = norms[1](
            out((scores.softmax(-1) @ v).permute(0, 2, 1, 3).reshape(x.shape[0], x.shape[1], 32)) + x
        )
        return norms[2](down(functional.gelu(up(x))) + x)

    norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
    for parameter in norms.parameters():
        nn.init.normal_(parameter)
    layers = [*(nn.Linear(32, 32) for _ in range(4)), nn.Linear(32, 64), nn.Linear(64, 32)]
    module = Calling(forward, *(nn.Embedding(n, 32) for n in (99, 20, 2)), *layers, norms)
    return module, [sentences(2, 6), sentences(1, 1), sentences(3, 11)], TEXT


def gpt2():
    def forward(model, ids, keys, values):
        cache = transformers.DynamicCache([(keys, values)])
        result = model(ids, past_key_values=cache).last_hidden_state
        return result, cache.layers[0].keys, cache.layers[0].values

    def feed(batch, seq, past):
        keys, values = RNG.standard_normal((2, batch, 2, past, 16), "float32")
        return {"input_ids": RNG.integers(0, 99, (batch, seq)), "past_keys": keys, "past_values": values}

    model = transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=99, attn_implementation="eager", **SIZES)
    )
    return Calling(forward, model), [feed(2, 3, 4), feed(1, 1, 9)], TEXT


def from_text(model):
    feeds = [
        {"input_ids": x["input_ids"], "attention_mask": x["attention_mask"]}
        for x in (sentences(2, 6), sentences(3, 9))
    ]
    return Calling(lambda own, ids, mask: own(ids, attention_mask=mask)[0], model), feeds, TEXT


def llama():
    config = transformers.LlamaConfig(
        vocab_size=99, num_key_value_heads=1, use_cache=False, attn_implementation="eager", **SIZES
    )
    return from_text(transformers.LlamaModel(config))


def t5():
    config = transformers.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    return from_text(transformers.T5EncoderModel(config))


def vit():
    model = transformers.ViTModel(
        transformers.ViTConfig(image_size=8, patch_size=4, attn_implementation="eager", **SIZES)
    )
    return Calling(lambda own, x: own(x)[0], model), normal("x", (2, 3, 8, 8), (1, 3, 8, 8)), {0: "batch"}


def whisper():
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=6, **sizes)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return Calling(lambda own, x: own(x)[0], model), normal("x", (2, 8, 12), (1, 8, 12)), {0: "batch"}


def cnn():
    def forward(first, depthwise, pointwise, wide, gate, last, dense, x):
        x = functional.max_pool2d(first(x).relu(), 2)
        x = (pointwise(functional.relu6(depthwise(x))) + x).relu()
        x = functional.leaky_relu(wide(functional.interpolate(x, scale_factor=2.0)))
        x = x * gate(x.mean((2, 3), keepdim=True)).sigmoid()
        x = last(torch.cat([functional.avg_pool2d(x, 2), functional.max_pool2d(x, 2)], 1))
        return dense(functional.adaptive_avg_pool2d(x * x.sigmoid(), 1).flatten(1)).tanh().softmax(1), x

    sizes = [(3, 32, 3, 1), (32, 32, 3, 32), (32, 32, 1, 1), (32, 16, 3, 1), (16, 16, 1, 1), (32, 20, 1, 1)]
    layers = [nn.Conv2d(a, b, side, padding=side // 2, groups=groups) for a, b, side, groups in sizes]
    feeds = normal("x", (2, 3, 12, 8), (1, 3, 9, 14))
    return Calling(forward, *layers, nn.Linear(20, 5)), feeds, {0: "batch", 2: "h", 3: "w"}


def lstm():
    return Calling(lambda own, x: own(x)[0], nn.LSTM(6, 8)), normal("x", (4, 1, 6), (7, 1, 6)), {0: "seq"}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model's path, and inputs of several sizes."""
    folder, made = tmp_path_factory.mktemp("exported"), {}

    def export(make):
        path = folder / f"{make.__name__}.onnx"
        if make not in made:
            torch.manual_seed(0)
            module, made[make], axes = make()
            example = made[make][0]
            dynamic = {name: {0: "batch", 2: "past"} if "past" in name else axes for name in example}
            arguments = tuple(map(torch.tensor, example.values()))
            options = {"input_names": list(example), "dynamic_axes": dynamic, "opset_version": 17}
            torch.onnx.export(module.eval(), arguments, path, dynamo=False, **options)
        return path, made[make]

    return export


def own_ops(model):
    return {node.op_type for node in model.graph.node if node.domain or not onnx.defs.has(node.op_type)}


def at_level(path, level, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(target)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    onnxruntime.InferenceSession(path, options)
    return onnx.load(target)


@pytest.mark.parametrize(
    ("make", "kind", "ops"),
    [
        (bert, "bert", "Attention EmbedLayerNormalization SkipLayerNormalization BiasGelu"),
        (gpt2, "gpt2", "FastGelu"),
        (llama, "gpt2", "SkipSimplifiedLayerNormalization"),
        (t5, "t5", "SkipSimplifiedLayerNormalization"),
        (vit, "vit", "SkipLayerNormalization"),
        (whisper, "bart", "SkipLayerNormalization"),
    ],
)
def test_the_transformer_optimizer(make, kind, ops, exported, agrees):
    path, feeds = exported(make)
    model = optimize_model(str(path), kind, 2, 32).model
    assert own_ops(model) >= set(ops.split())
    assert " attention -> " in agrees(model, *feeds).explain()


def test_its_conversion_to_float16(exported, agrees):
    path, feeds = exported(bert)
    optimized = optimize_model(str(path), "bert", 2, 32)
    optimized.convert_float_to_float16()
    assert onnx.TensorProto.FLOAT16 in {x.data_type for x in optimized.model.graph.initializer}
    agrees(optimized.model, *feeds, nmse=1e-5)


@pytest.mark.parametrize(
    ("make", "level", "ops"),
    [
        (bert, LEVELS.ORT_ENABLE_BASIC, ""),
        (llama, LEVELS.ORT_ENABLE_EXTENDED, "FusedMatMul QuickGelu"),
        (cnn, LEVELS.ORT_ENABLE_EXTENDED, "FusedConv FusedGemm QuickGelu"),
        (cnn, LEVELS.ORT_ENABLE_ALL, "FusedGemm"),  # and the NCHWc ops, on most processors
    ],
)
def test_a_sessions_optimized_file(make, level, ops, exported, agrees, tmp_path):
    path, feeds = exported(make)
    model = at_level(path, level, tmp_path / "optimized.onnx")
    assert own_ops(model) >= set(ops.split())
    agrees(model, *feeds)


@pytest.mark.parametrize(
    ("make", "ops"),
    [(bert, "QAttention DynamicQuantizeMatMul"), (t5, "MatMulIntegerToFloat"), (lstm, "DynamicQuantizeLSTM")],
)
def test_dynamic_quantization(make, ops, exported, agrees, tmp_path):
    (path, feeds), target = exported(make), tmp_path / "quantized.onnx"
    source = optimize_model(str(path), "bert", 2, 32).model if make is bert else path
    # With all 8 bits, ONNX Runtime saturates on some CPUs.
    options = {"per_channel": True, "reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
    quantization.quantize_dynamic(source, target, **options)
    model = at_level(target, LEVELS.ORT_ENABLE_ALL, tmp_path / "optimized.onnx")
    assert own_ops(model) >= set(ops.split())
    agrees(model, *feeds, nmse=QUANTIZED)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("form", "activations", "level", "ops"),
    [
        (
            "QOperator",
            "QUInt8",
            LEVELS.ORT_DISABLE_ALL,
            "QLinearAdd QLinearConcat QLinearSigmoid QLinearSoftmax QGemm",
        ),
        ("QDQ", "QInt8", LEVELS.ORT_DISABLE_ALL, ""),
        ("QDQ", "QUInt8", LEVELS.ORT_ENABLE_ALL, "QLinearConv QLinearLeakyRelu QLinearAveragePool"),
    ],
)
def test_static_quantization(form, activations, level, ops, exported, agrees, tmp_path):
    (path, feeds), target = exported(cnn), tmp_path / "quantized.onnx"
    options = {
        "per_channel": True,
        "reduce_range": True,
        "activation_type": quantization.QuantType[activations],
    }
    quantization.quantize_static(path, target, Samples(feeds[:1]), quantization.QuantFormat[form], **options)
    model = at_level(target, level, tmp_path / "optimized.onnx")
    assert own_ops(model) >= set(ops.split())
    agrees(model, *feeds, nmse=QUANTIZED)


@pytest.mark.parametrize(
    ("quantizer", "ops"),
    [
        (
            lambda x: MatMulNBitsQuantizer(x, block_size=16, op_types_to_quantize=("MatMul", "Gather")),
            "MatMulNBits GatherBlockQuantized",
        ),
        (lambda x: MatMulNBitsQuantizer(x, bits=8, block_size=32, is_symmetric=True), "MatMulNBits"),
        (lambda x: MatMulBnb4Quantizer(x, MatMulBnb4Quantizer.NF4, 16), "MatMulBnb4"),
    ],
)
def test_block_quantization(quantizer, ops, exported, agrees):
    path, feeds = exported(bert)
    own = quantizer(onnx.load(path))
    own.process()
    assert own_ops(own.model.model) >= set(ops.split())
    agrees(own.model.model, *feeds)
