"""Calibrated quantization, saving its result, and the benchmark that scores it."""

import json
import runpy
import sys
from itertools import islice
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import graphc as gc
from graphc import llm
from graphc.errors import FormatError, UsageError
from graphc.llm.calibration import windows_of
from tests.llm.families import FAMILIES, greedy, logits, saved
from tests.llm.test_sources import METADATA, ROPE, tensors_of
from tests.nn.test_quantize import stored_matrix
from tests.weights.gguf_files import written

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/language_model_v1.safetensors"
WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "the", "café", "had", "no", "name\n"]
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def prose(seed, words):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def with_tokenizer(folder, kind="llama", **settings):
    """A token for each byte, and a first token."""
    by_byte = Tokenizer(models.BPE({letter: number for number, letter in enumerate(ALPHABET)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    by_byte.add_special_tokens(["<end>", "<start>"])
    by_byte.post_processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 257)])
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token="<end>", bos_token="<start>", chat_template=template
    ).save_pretrained(folder)
    return saved(folder, kind, **settings)


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "book.txt").write_text(prose(0, 400), "utf-8")
    return path


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, with_tokenizer(folder, num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def calibrated(tiny, book):
    return llm.load(tiny[0], "cpu", 4, calibration=book)


def state_of(model):
    return {name: leaf.numpy().tobytes() for name, leaf in model.network.state_dict().items()}


def error(theirs, model):
    ids = model.codec.encode(prose(1, 40))[:90]
    return gc.testing.nmse(logits(theirs, ids), model.network(np.array(ids)).numpy(device="reference"))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gemma3_text", {"bits": 4}), ("qwen3_moe", {"bits": 4, "head_bits": 8}), ("qwen2", {"bits": 8})],
)
def test_calibration_is_nearer_on_another_text_and_its_file_gives_the_same_model(
    kind, options, book, tmp_path
):
    """They have norms after their blocks and in their weights an offset; experts and a head apart; biases."""
    settings = FAMILIES[kind] | {"num_hidden_layers": 1, "mlp_only_layers": []}
    theirs, shares = with_tokenizer(tmp_path, kind, **settings), []
    options = options | {"activation_bits": None}
    model = llm.load(tmp_path, "cpu", calibration=book, progress=shares.append, **options)
    assert error(theirs, model) < 0.7 * error(theirs, llm.load(tmp_path, "reference", **options))
    assert (shares, shares[-1]) == (sorted(set(shares)), 1)
    assert np.diff([0, *shares]).max() < 0.5 and shares[-2] == pytest.approx(0.99)
    model.save(tmp_path / "small.safetensors")
    again = llm.load(tmp_path / "small.safetensors", "cpu", activation_bits=None)
    assert state_of(again) == state_of(model)
    assert again.chat("a café", 9) == model.chat("a café", 9)


def test_a_gguf_file_of_mixed_types_calibrates_and_saves(book, tmp_path):
    theirs = saved(tmp_path, rope_parameters=dict(ROPE), num_hidden_layers=1)
    tensors = tensors_of(theirs, "llama")
    for name in ("blk.0.attn_q.weight", "token_embd.weight"):
        tensors[name] = gguf.quantize(tensors[name], gguf.GGMLQuantizationType.Q8_0), "Q8_0"
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": [*ALPHABET, "at", *"一二三"], "merges": ["a t"]}
    metadata = {f"llama.{key}": x for key, x in (METADATA | {"block_count": 1}).items()}
    metadata |= {f"tokenizer.ggml.{key}": x for key, x in vocabulary.items()}
    path = written(tmp_path / "m.gguf", tensors, metadata, "llama")
    plain, model = llm.load(path, "reference", 4), llm.load(path, "cpu", 4, calibration=book)
    assert error(theirs, model) < 0.7 * error(theirs, plain)
    plain.save(tmp_path / "small")
    again = llm.load(tmp_path / "small", "reference")
    assert (state_of(again), again.codec.encode("a cat")) == (state_of(plain), plain.codec.encode("a cat"))


def test_a_byte_order_mark_and_crlf_change_nothing(tiny, book, calibrated, tmp_path):
    (tmp_path / "windows.txt").write_text(book.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert state_of(llm.load(tiny[0], "cpu", 4, calibration=tmp_path / "windows.txt")) == state_of(calibrated)


def test_windows_come_from_all_over_a_long_text(calibrated, tmp_path):
    (tmp_path / "long.txt").write_text("".join(letter * 5000 for letter in "abc"))
    windows = windows_of(tmp_path / "long.txt", calibrated.codec, calibrated.network.config, 300)
    assert windows.tolist() == [calibrated.codec.encode(letter * 95) for letter in "abc"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, {}, "there is no file"),
        (None, {"calibration": "."}, "there is no file"),
        (None, {"calibration": "some text " * 100}, "path of a text file"),
        (None, {"calibration": ["a", "b"]}, "path of a text file"),
        (b"", {}, "it has 0 tokens, and calibration needs at least 95"),
        (b"short", {}, "it has 5 tokens"),
        (b"\x89PNG" * 99, {}, "not UTF-8"),
        (b"t\0e\0x\0t\0" * 99, {}, "NUL bytes"),
        (b"text" * 99, {"bits": None}, "needs bits"),
        (b"text" * 99, {"calibration_tokens": 0}, "at least 96, not 0"),
    ],
)
def test_a_bad_calibration_is_refused(content, options, message, tiny, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(gc.GraphcError, match=message):
        llm.load(tiny[0], "cpu", **{"bits": 4, "calibration": tmp_path / "text"} | options)


def test_a_file_of_version_1_still_opens(device):
    """Its reply is that of transformers, with the weights that the documented format stands for."""
    stored = gc.load_weights(FIXTURE)
    config = transformers.AutoConfig.for_model(**json.loads(stored["graphc.llm"].tobytes())["config"])
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    for full_name, weight in theirs.named_parameters():
        name = full_name.removeprefix("model.")
        values = stored[name] if name in stored else stored_matrix(stored, name, weight.shape[1])
        weight.data = torch.tensor(values)
    model = llm.load(FIXTURE, device, dtype="float32", activation_bits=None)
    prompt = model.codec.encode_chat([{"role": "user", "content": "a café"}])
    assert (prompt[0], len(prompt), model.codec.decode(prompt), model.codec.stop) == (257, 8, "a café", {256})
    assert list(islice(model.decoder.generate(prompt), 9)) == greedy(theirs, prompt, 9)


def test_a_save_replaces_only_a_saved_model(tiny, calibrated, tmp_path):
    calibrated.save(path := tmp_path / "small.safetensors")
    before = path.read_bytes()
    llm.load(path, "cpu").save(path)
    assert path.read_bytes() == before
    for attempt, message in [
        (lambda: calibrated.save(tiny[0] / "model.safetensors"), "holds weights"),
        (lambda: calibrated.save(tiny[0]), "not an ordinary file"),
        (lambda: calibrated.save(f"{tmp_path}/new/"), "path of a file"),
        (lambda: gc.save_weights({"x": np.ones(1)}, path), "holds a saved language model"),
        (lambda: llm.load(tiny[0], "reference").save(path), "bits=4 or bits=8"),
        (lambda: llm.load(path, bits=8), "already quantized"),
    ]:
        with pytest.raises(UsageError, match=message):
            attempt()


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    weights, path = gc.load_weights(FIXTURE), tmp_path / "m.safetensors"
    description = json.loads(weights["graphc.llm"].tobytes())

    def described(**changes):
        return {"graphc.llm": np.frombuffer(json.dumps(description | changes).encode(), np.uint8)}

    for changes, message in [
        (described(version=2), "a newer graphc"),
        (described(stop=None), "no stop"),
        ({"graphc.llm": np.zeros(3, np.uint8)}, "description is damaged"),
        ({"embed_tokens.weight.scales": np.ones((260, 2), np.float32)}, r"should be float32 \(260, 1\)"),
    ]:
        gc.save_weights(weights | changes, path)
        with pytest.raises(FormatError, match=message):
            llm.load(path)
    whole = FIXTURE.read_bytes()
    for content in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"truncated|damaged|checksum"):
            llm.load(path)


@pytest.fixture
def perplexities(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.syspath_prepend(ROOT / "benches")
        monkeypatch.setattr("harness._HANDICAPS", ())  # or it would restart the process
        monkeypatch.setattr(sys, "argv", ["perplexity.py", *map(str, arguments)])
        runpy.run_path(str(ROOT / "benches/perplexity.py"), run_name="__main__")
        rows = (line.split("│") for line in capsys.readouterr().out.splitlines() if "│" in line)
        return {row[1].strip(): row[2:] for row in rows}

    return run


def losses(theirs, ids):
    return torch.nn.functional.cross_entropy(
        torch.tensor(logits(theirs, ids[:-1])), torch.tensor(ids[1:]), reduction="none"
    ).numpy()


def test_the_benchmark_agrees_with_transformers(tiny, book, calibrated, perplexities, tmp_path):
    (tmp_path / "text.txt").write_text(text := "A café,\nand 20 more", "utf-8-sig", newline="\r\n")
    calibrated.save(tmp_path / "kept")
    rows = perplexities(
        tmp_path / "text.txt",
        "--model",
        tiny[0],
        "--window",
        10,
        "--calibration",
        book,
        "--saved",
        tmp_path / "kept",
    )
    ids = calibrated.codec.encode(text)
    expected = np.exp(np.mean([losses(tiny[1], part) for part in (ids[:11], ids[10:])]))
    assert float(rows["float32"][1]) == pytest.approx(expected, 1e-4)
    assert rows["kept"] == rows["int4, calibrated"] != rows["int4"]


def test_the_benchmark_scores_the_chunks_of_llama_cpp(tiny, book, calibrated, perplexities, tmp_path):
    (peer := tmp_path / "llama-perplexity").write_text(
        "#!/bin/sh\necho 'Final estimate: PPL = 2.5 +/- 1' >&2"
    )
    peer.chmod(0o755)
    rows = perplexities(book, "--model", tiny[0], "--window", 10, "--tokens", 29, "--llama-cpp", tmp_path)
    ids = calibrated.codec.encode(book.read_text("utf-8"))
    halves = [losses(tiny[1], chunk)[5:] for chunk in (ids[:10], [257, *ids[11:20]])]
    assert float(rows["graphc"][0]) == pytest.approx(np.exp(np.mean(halves)), 1e-4)
    assert float(rows["llama.cpp"][0]) == 2.5


def test_the_codes_do_not_depend_on_the_dtype_of_activations(tiny, book):
    wide, narrow = (
        llm.load(tiny[0], "reference", 4, calibration=book, dtype=x) for x in ("float32", "bfloat16")
    )
    assert narrow.network(np.arange(3)).dtype == "bfloat16"
    assert narrow.network.lm_head.weight is narrow.network.embed_tokens.weight
    assert all(state_of(narrow)[name] == x for name, x in state_of(wide).items() if "norm" not in name)
