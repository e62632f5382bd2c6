"""Text in and text out: `llm.Model`, the commands, and the examples that call them."""

import io
import itertools
import json
import shutil
import sys

import generate
import llama
import pytest
import transformers

import graphc as gc
from graphc import cli, llm
from graphc.llm.sources import open_source
from tests.llm.families import greedy, saved

TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.content == "no" %}{{ raise_exception("not that") }}{% endif %}
{{ message.role[0] }}:{{ message.content | tojson }}
{% endfor %}
{% if add_generation_prompt %}a:{% endif %}"""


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


def reply_of_transformers(tiny, messages, count):
    _, model, tokenizer = tiny
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    return greedy(model, prompt, count)


@pytest.fixture(scope="module")
def model(tiny):
    return llm.load(tiny[0], batch=2)


def continuation(tiny, prompt, count):
    tokens = greedy(tiny[1], tiny[2].encode(prompt), count)
    return tiny[2].decode(tokens[: [*tokens, 256].index(256)], skip_special_tokens=True)


def test_generate_stream_and_chat_give_the_texts_of_transformers(tiny, model):
    prompts = ["Once", "é🙂", "a much longer prompt"]
    expected = [continuation(tiny, prompt, 12) for prompt in prompts]
    assert model.generate(prompts, 12) == expected and model.generate([]) == []
    assert model.generate(prompts[0], max_tokens=12) == "".join(model.stream(prompts[0], 12)) == expected[0]
    assert (model.usage.prompt_tokens, model.usage.new_tokens, model.usage.endings) == (4, 12, ["max_tokens"])
    assert model.generate("a", 0) == "" and model.generate("a" * 90, None) == continuation(tiny, "a" * 90, 6)
    assert model.usage.endings == ["context"]
    messages = [{"role": "user", "content": "Hi"}]
    reply = tiny[2].decode(reply_of_transformers(tiny, messages, 9), skip_special_tokens=True)
    assert model.chat("Hi", 9) == model.chat(messages, 9) == "".join(model.stream(messages, 9)) == reply
    assert model.chat([messages, "Hi"], 9) == [reply] * 2
    assert model.chat("Hi", 12, variables={"chat_template": "{{ word }}", "word": "Once"}) == expected[0]


def test_a_text_ends_before_a_stop_string_that_spans_tokens(model):
    whole = model.generate("Once", 40)
    for stop in (whole[9:12], whole[:1], whole[5:7] + "never"):
        assert "".join(model.stream("Once", 40, stop=[stop, "absent"])) == whole.partition(stop)[0]
        assert model.usage.endings == ["stop" if stop in whole else "max_tokens"]


def test_draws_differ_unless_they_have_a_seed(model):
    first, second = model.generate(["a", "a"], 9, temperature=3)
    assert first != second
    assert model.generate(["b", "a"], 9, temperature=3, seed=-1)[1] == model.generate(
        "a", 9, temperature=3, seed=-1
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(["a", 5]), "a prompt is a str"),
        (lambda model: model.generate(["a", ""]), "the prompt is empty"),
        (
            lambda model: model.stream("a", max_new_tokens=3),
            "no option 'max_new_tokens'; there are max_tokens",
        ),
        (lambda model: model.generate("a", 1.5), "max_tokens must be a whole number"),
        (lambda model: model.generate("a", stop=""), "stop is a string that is not empty"),
        (lambda model: model.generate("a", top_k=0.5), "top_k must be a whole number"),
        (lambda model: model.chat([{"content": "a"}]), "a role and a content"),
        (lambda model: model.chat("a", variables=["tools"]), "variables is a dict"),
        (lambda model: model.generate("a", continues=True), "no option 'continues'"),
        (lambda model: model.decoder.generate([260]), "not one of the model's 260"),
        (lambda model: llm.load("absent", bits=3), "bits is one of"),
    ],
)
def test_a_wrong_call_gets_a_message_before_anything_runs(call, message, model):
    with pytest.raises(gc.UsageError, match=message):
        call(model)


def test_the_commands_print_the_text_and_then_its_speed(tiny, model, capsys):
    for command, expected in (("generate", model.generate("Hi", 7)), ("chat", model.chat("Hi", 7))):
        cli.main([command, str(tiny[0]), "Hi", "--max-tokens", "7"])
        printed = capsys.readouterr()
        assert printed.out == expected + "\n" and "tokens/s; cut off by --max-tokens" in printed.err


def first(count, decoder, prompt):
    return list(itertools.islice(decoder.generate(prompt), count))


def run(folder, *arguments):
    generate.main(["--model", str(folder), "--threads", "1", *arguments])


def test_the_decoder_gives_the_tokens_of_transformers_until_its_context_is_full(tiny):
    assert list(llama.Decoder(llama.load(tiny[0]), 20).generate([5, 6])) == greedy(tiny[1], [5, 6], 18)


@pytest.mark.parametrize(("bits", "head_bits"), [(8, None), (4, None), (4, 8)])
def test_a_quantized_model_decodes_as_it_reads_a_whole_text(tiny, bits, head_bits):
    model, prompt = llama.load(tiny[0], bits, head_bits), [9, 8, 7]
    names = {f"lm_head.weight.codes{head_bits or bits}", f"layers.1.mlp.down_proj.weight.codes{bits}"}
    assert names < model.state_dict().keys()
    tokens = first(20, llama.Decoder(model), prompt)
    assert model(gc.tensor(prompt + tokens[:-1])).numpy(device="reference")[2:].argmax(-1).tolist() == tokens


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


def test_a_version_of_tokenizers_with_another_interface_gets_a_message(tiny, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda package: "1.0.1")
    with pytest.raises(ImportError, match=r"cannot use tokenizers 1\.0\.1: pip install 'tokenizers==0\.\*'"):
        open_source(tiny[0]).codec()


def test_input_that_is_not_utf8_gets_a_message(tiny, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    with pytest.raises(SystemExit, match="not valid text"):
        run(tiny[0])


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
        (["no"], "chat template refuses these messages: not that"),
        (["a", "--context", "97"], "at most 96 tokens"),
        (["a", "--max-tokens", "0"], "--max-tokens must be at least 1"),
        (["a", "--temperature", "nan"], "--temperature must be 0 or more"),
        (["a", "--top-p", "0"], "--top-p must be above 0"),
        (["--raw"], "needs a prompt"),
        (["a", "--device", "tpu"], "tpu"),
        (["a", "--model", "./absent"], "no file or folder ./absent"),
    ],
)
def test_a_wrong_argument_gets_a_message(arguments, message, tiny):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(tiny[0], *arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"rope_scaling": {"type": "spiral"}}, "rope_type is 'spiral'"),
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
    [
        ("", "no chat template.*--raw"),
        ("{% if", "template has a mistake"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_used_gets_a_message(template, message, copy):
    folder = copy()
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(folder, "a")
