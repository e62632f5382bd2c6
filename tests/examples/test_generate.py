import io
import itertools
import json
import runpy
import shutil
import sys
from pathlib import Path

import chat
import embed
import generate
import llama
import numpy as np
import pytest
import torch
import transformers

import graphc as gc

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "bos_token_id": 257,
    "eos_token_id": 256,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.content == "no" %}{{ raise_exception("not that") }}{% endif %}
{{ message.role[0] }}:{{ message.content | tojson }}
{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""


def saved(folder, kind="llama", shard="1GB", **settings):
    """A random model of transformers', which is written into `folder`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in name else 0.0, 0.3)
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def greedy(model, prompt, count):
    """Without a cache, and without stopping."""
    ids = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def first(count, decoder, prompt):
    return list(itertools.islice(decoder.generate(prompt), count))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with one token for each byte, and transformers' model and tokenizer for it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("tiny")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    by_byte.add_special_tokens(["<end>", "<start>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=by_byte, eos_token="<end>", bos_token="<start>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return folder, saved(folder, tie_word_embeddings=False), tokenizer


@pytest.fixture
def copy(tiny, tmp_path):
    """The folder, with some of its JSON files' settings changed."""

    def changed(name="config.json", **settings):
        shutil.copytree(tiny[0], tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | settings))
        return tmp_path

    return changed


def run(folder, *arguments):
    generate.main(["--model", str(folder), "--threads", "1", *arguments])


def test_greedy_tokens_equal_those_of_transformers_from_one_compile(tiny, device, rng):
    folder, model, _ = tiny
    decoder = llama.Decoder(llama.load(folder), device=device)
    compilations, long = decoder.program.stats.compilations, rng.integers(260, size=70).tolist()
    # Afresh, then in prompts that extend, cut short, repeat and leave what the cache holds.
    for prompt in ([5], long[:19], long, long[:33], long[:33], [*long[:7], 1, 2]):
        assert first(6, decoder, prompt) == greedy(model, prompt, 6)
    assert list(decoder.generate(long)) == greedy(model, long, 96 - 70)
    assert (decoder.program.stats.compilations, decoder.program.stats.syncs) == (compilations, 1)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_step_neither_copies_the_cache_nor_launches_much(tiny, device):
    model = llama.load(tiny[0])
    program = llama.Decoder(model, device=device).program
    lines = [line for line in program.explain().splitlines() if "96, 8)" in line and "->" in line]
    assert len(lines) == 2 and all("in place" in line for line in lines)
    assert program.peak_memory(tokens=1, past=95) < 4 * 96 * 8 * 4
    assert program.stats.kernels <= 10 * 2 + 7


@pytest.mark.parametrize(
    "settings",
    [
        {
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3},
        },
        {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "num_key_value_heads": 4, "shard": "20KB"},
        {
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        },
        {"kind": "qwen2", "rms_norm_eps": 0.1},
        {"kind": "mistral", "sliding_window": 48},
    ],
)
def test_the_familys_variants_give_the_logits_of_transformers(settings, tmp_path, rng):
    model, ours, ids = saved(tmp_path, **settings), llama.load(tmp_path), rng.integers(260, size=48)
    expected = model(torch.tensor(ids[None])).logits[0].detach().numpy()
    assert gc.testing.nmse(expected, ours(gc.tensor(ids)).numpy(device="reference")) < 1e-9
    assert ours.config.context() == settings.get("sliding_window", 96)


def test_older_configs_give_the_same_rotation():
    newer = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}
    older = {"rope_theta": 500, "rope_scaling": {"type": "llama3", **LLAMA3}}
    np.testing.assert_array_equal(llama.rotary_frequencies(older, 8), llama.rotary_frequencies(newer, 8))


@pytest.mark.parametrize(("bits", "head_bits"), [(8, None), (4, None), (4, 8)])
def test_a_quantized_model_decodes_as_it_reads_a_whole_text(tiny, bits, head_bits):
    model, prompt = llama.load(tiny[0], bits, head_bits), [9, 8, 7]
    names = {f"lm_head.weight.codes{head_bits or bits}", f"layers.1.mlp.down_proj.weight.codes{bits}"}
    assert names < model.state_dict().keys()
    tokens = first(20, llama.Decoder(model), prompt)
    assert model(gc.tensor(prompt + tokens[:-1])).numpy(device="reference")[2:].argmax(-1).tolist() == tokens


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [(0.5, 1, [1, 25, 1, 9]), (1, 0.75, [0, 5, 0, 3]), (1, 1e-9, [0, 1, 0, 0]), (1e-60, 1, [0, 1, 0, 0])],
)
def test_draws_follow_the_temperature_and_top_p(temperature, top_p, shares):
    gc.manual_seed(0)
    program = gc.compile(llama.chosen(gc.tensor(np.log([1, 5, 1, 3]), "float32"), temperature, top_p))
    found, expected = (
        np.bincount([program() for _ in range(2000)], minlength=4) / 2000,
        shares / np.sum(shares),
    )
    np.testing.assert_allclose(found, expected, atol=0.04)
    assert not found[expected == 0].any()


def test_the_published_template_and_stop_token_are_read_as_transformers_reads_them():
    folder = embed.model_folder(llama.DEFAULT_MODEL, ["*config.json", "tokenizer.json"])
    codec, tokenizer = chat.Codec(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": "user", "content": "Grüezi {{ 1 }} 🙂\n\n 2024"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert codec.encode_chat(messages) == expected
    assert codec.stop - {None} == {tokenizer.eos_token_id}


def test_a_character_of_several_tokens_comes_whole(tiny):
    codec = chat.Codec(tiny[0])
    assert list(codec.pieces(codec.encode("é<end>🙂!"), after=[70])) == ["é", "🙂", "!"]


def reply_of_transformers(tiny, messages, count):
    _, model, tokenizer = tiny
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return greedy(model, prompt, count)


def test_a_conversation_gives_the_replies_of_transformers(tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("<é>\n\n  two\r\n"))
    run(tiny[0], "--system", "Hm.", "--max-tokens", "5")
    messages, replies = [{"role": "system", "content": "Hm."}], ""
    for line in ("<é>", "two"):
        messages.append({"role": "user", "content": line})
        reply = tiny[2].decode(reply_of_transformers(tiny, messages, 5), skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        replies += reply + "\n"
    printed = capsys.readouterr()
    assert printed.out == replies
    assert printed.err.count("cut off by --max-tokens") == 2


def test_a_long_conversation_forgets_its_start(tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'word ' * 8}\n" * 3))
    run(tiny[0], "--max-tokens", "2")
    assert "the first 4 messages no longer fit" in capsys.readouterr().err


def test_any_of_the_stop_tokens_ends_a_reply(tiny, copy, capsys):
    tokens = reply_of_transformers(tiny, [{"role": "user", "content": "Hi"}], 4)
    run(copy("generation_config.json", eos_token_id=[256, tokens[3]]), "Hi")
    printed = capsys.readouterr()
    assert printed.out == tiny[2].decode(tokens[: tokens.index(tokens[3])]) + "\n"
    assert "cut off" not in printed.err


def test_a_seed_repeats_a_continuation(tiny, capsys):
    texts = []
    for seed in ("1", "1", "2"):
        run(tiny[0], "--raw", "Once", "--temperature", "2", "--seed", seed, "--max-tokens", "20")
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "prompt is empty"),
        (["a\udce9"], "not valid text"),
        (["a" * 200], "prompt has 208 tokens, and the context only 96"),
        (["no"], "chat template failed: not that"),
        (["a", "--context", "97"], "at most 96 tokens"),
        (["a", "--max-tokens", "0"], "--max-tokens must be at least 1"),
        (["a", "--temperature", "nan"], "--temperature must be 0 or more"),
        (["a", "--top-p", "0"], "--top-p must be above 0"),
        (["--raw"], "needs a prompt"),
        (["a", "--device", "tpu"], "tpu"),
        (["a", "--model", "./absent"], "absent is not a folder"),
    ],
)
def test_a_wrong_argument_gets_a_message(arguments, message, tiny):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(tiny[0], *arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_type is 'yarn'"),
        ({"quantization_config": {"bits": 4}}, "quantized by another tool"),
        ({"hidden_size": "wide"}, "hidden_size as a positive int"),
        ({"num_key_value_heads": 3}, "4 heads of 8 on 3"),
        ({"vocab_size": 10**12}, "config.json describes"),
        ({"num_hidden_layers": 10**9}, "config.json describes"),
        ({"num_hidden_layers": 1}, "unexpected: 'layers.1"),
    ],
)
def test_another_kind_of_model_gets_a_message(settings, message, copy):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        run(copy(**settings), "a")


@pytest.mark.parametrize(
    ("template", "message"),
    [("", "no chat template.*--raw"), ("{% if", "template failed"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_template_that_cannot_be_used_gets_a_message(template, message, copy):
    folder = copy()
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(folder, "a")


def bench(monkeypatch, capsys, script, *arguments):
    benches = Path(__file__).parents[2] / "benches"
    monkeypatch.syspath_prepend(benches)
    monkeypatch.setattr("harness._HANDICAPS", ())  # or it would restart the process
    monkeypatch.setattr("machine.read_bandwidth", lambda threads: 1e9)  # which takes seconds
    monkeypatch.setattr(sys, "argv", [script, "--threads", "1", *map(str, arguments)])
    runpy.run_path(str(benches / script), run_name="__main__")
    return capsys.readouterr().out


def test_the_perplexity_benchmark_agrees_with_transformers(tiny, tmp_path, monkeypatch, capsys):
    folder, model, tokenizer = tiny
    (tmp_path / "text.txt").write_text(text := "A café,\nand 21 bytes", "utf-8-sig", newline="\r\n")
    ids = torch.tensor([tokenizer.encode(text)])
    losses = [model(part, labels=part).loss.item() for part in (ids[:, :11], ids[:, 10:])]
    table = bench(
        monkeypatch, capsys, "perplexity.py", tmp_path / "text.txt", "--model", folder, "--window", 10
    )
    (row,) = (line.split("│") for line in table.splitlines() if "│ float32" in line)
    assert float(row[3]) == pytest.approx(np.exp(np.mean(losses)), 1e-4)


def test_the_decoding_benchmark_checks_its_tokens_and_runs_to_its_end(tiny, monkeypatch, capsys):
    arguments = ["--no-peer", "--tokens=90", "--depth=5", "--runs=1", "--formats=float32"]
    assert "graphc float32" in bench(monkeypatch, capsys, "decode.py", "--model", tiny[0], *arguments)
    monkeypatch.setattr(llama, "chosen", lambda logits, *_: logits.argmin())
    with pytest.raises(SystemExit, match="behind the likeliest"):
        bench(monkeypatch, capsys, "decode.py", "--model", tiny[0], *arguments)
