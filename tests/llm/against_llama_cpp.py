"""Small random models of every family through llama.cpp's own tools: `make test-gguf`.

Their logits, tokens and chats must be those of transformers on the folder that they came from.
"""

import argparse
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch
import transformers

import graphc as gc
from graphc.llm.checkpoint import Checkpoint, Precision
from graphc.llm.config import Config
from graphc.llm.gguf_tokenizer import codec_of
from graphc.llm.sources import open_source
from graphc.llm.transformer import Transformer
from graphc.weights.gguf_file import GgufModel
from tests.llm.texts import CHAT, CORPUS, TEMPLATE, TEXTS

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.05,
    "pad_token_id": None,
}
FIRST = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **FIRST}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2.0, **FIRST}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": np.linspace(1, 2, 24).tolist(),
    "long_factor": np.linspace(1, 9, 24).tolist(),
}
LINEAR = {"rope_type": "linear", "factor": 8.0}
# The family, its tokenizer, its settings, and the quantizer's presets.
CASES = {
    "llama3": ("llama", "llama-bpe", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}, ["Q4_K_M"]),
    "llama2": ("llama", "Llama", {"rope_scaling": LINEAR, "attention_bias": True}, ["Q4_0", "Q4_1", "BF16"]),
    "mistral": ("mistral", "Llama", {"head_dim": 128, "sliding_window": None}, ["Q5_0", "Q5_1", "F16"]),
    "qwen2": ("qwen2", "qwen2", {"rope_scaling": YARN}, ["Q8_0"]),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 128, "tie_word_embeddings": True}, ["Q6_K"]),
    "qwen3_moe": (
        "qwen3_moe",
        "qwen2",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True},
        ["Q4_K_M"],
    ),
    "gemma3": (
        "gemma3_text",
        "Gemma",
        {
            "num_hidden_layers": 7,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 5,
            "rope_scaling": LINEAR,
        },
        ["Q5_K_M"],
    ),
    "phi3": (
        "phi3",
        "Llama",
        {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75, "sliding_window": 7, **FIRST},
        ["IQ4_NL"],
    ),
    "smollm3": ("smollm3", "llama-bpe", {"num_hidden_layers": 5}, ["Q4_K_S"]),
}


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]


def published(source, name):
    return source / "models" / f"ggml-vocab-{name}.gguf"


def check_published_vocabularies(source):
    """llama.cpp keeps some real vocabularies, with the tokens that transformers gives for its texts."""
    for name in ("gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2"):
        path = published(source, name)
        codec = codec_of(GgufModel(path))
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
            if name == "llama-spm" and text.startswith(" "):
                text = f" {text}"  # LlamaTokenizer no longer puts a space before a space, as it did for these
            assert codec.encode(text, False) == list(map(int, line.split())), (name, text)
        print(f"{name}: the tokens of {len(texts)} texts")


def save_sentencepiece(folder, kind):
    is_gemma, model = kind == "Gemma", io.BytesIO()
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "control_symbols": ["<mask>"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=512,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not is_gemma,
        minloglevel=2,
        **names if is_gemma else {},
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return getattr(transformers, f"{kind}Tokenizer").from_pretrained(folder, add_bos_token=True)


def save_tokenizer(source, folder, kind, family):
    """The converter takes a byte-level tokenizer only if it is a published one."""
    if kind in ("Llama", "Gemma"):
        tokenizer = save_sentencepiece(folder, kind)
    else:
        codec = codec_of(GgufModel(published(source, kind)))
        tokenizer = transformers.TokenizersBackend(tokenizer_object=codec.tokenizer, **codec.special)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    if family == "phi3":  # as the published one
        stored = json.loads((folder / "tokenizer.json").read_text())
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        stored |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
        for token in stored["added_tokens"]:
            token["rstrip"] = token["content"] == "</s>"
        (folder / "tokenizer.json").write_text(json.dumps(stored))
    return tokenizer


def save_model(folder, family, settings, tokenizer):
    ids = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | settings | ids)))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += torch.randn_like(weight) * 0.2
    model.save_pretrained(folder)
    return model


def logits_of(path, ids):
    source = open_source(path)
    model = Transformer(Checkpoint(Config.from_dict(source.settings), source.weights, Precision()))
    return model(ids).numpy(device="cpu")


def check_text(folder, path):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for codec in (open_source(folder).codec(), open_source(path).codec()):
        for text in [*TEXTS, f"a{theirs.eos_token} b{theirs.eos_token}c"]:
            assert codec.encode(text) == (ids := theirs.encode(text)), text
            assert codec.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text
        assert (
            codec.encode_chat(CHAT)
            == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        )
        assert theirs.eos_token_id in codec.stop


def decoded_copy(path, copy):
    """The same model in float32, by the gguf package alone."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(copy, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if key.startswith(f"{writer.arch}."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    loaded = gc.load_weights(path)
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        np.testing.assert_array_equal(loaded[tensor.name].astype("float32"), values)
        writer.add_tensor(tensor.name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def check_case(name, source, programs, folder):
    family, kind, settings, presets = CASES[name]
    model = save_model(folder, family, settings, save_tokenizer(source, folder, kind, family))
    ids = np.random.default_rng(0).integers(0, 500, 24)
    wanted, whole = model(torch.tensor(ids)[None]).logits[0].numpy(), folder / "F32.gguf"
    run(sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", whole)
    check_text(folder, whole)
    errors = {"folder": error(logits_of(folder, ids), wanted), "F32": error(logits_of(whole, ids), wanted)}
    assert max(errors.values()) < 1e-5, errors
    for preset in presets:
        run(programs / "llama-quantize", whole, path := folder / f"{preset}.gguf", preset, 1)
        (parts := folder / preset).mkdir()
        run(programs / "llama-gguf-split", "--split-max-tensors", 7, path, parts / "part")
        ours = logits_of(parts, ids)
        errors[preset] = error(ours, wanted)
        assert error(ours, logits_of(decoded_copy(path, folder / "decoded.gguf"), ids)) < 1e-5, preset
        assert errors[preset] < 0.5, errors
    print(
        f"{name}: errors of the logits", *(f"{key} {value:.1e}" for key, value in errors.items()), flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("programs", type=Path, help="the folder of llama-quantize and llama-gguf-split")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    check_published_vocabularies(options.source)
    for name in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            check_case(name, options.source, options.programs, Path(folder))


if __name__ == "__main__":
    main()
