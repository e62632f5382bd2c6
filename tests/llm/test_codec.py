"""Tokens, chats and decoded text against transformers, on the same files."""

import json
from datetime import date
from functools import cache

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from graphc.errors import FormatError, UsageError
from graphc.llm import folder_tokenizer, gguf_tokenizer
from graphc.weights.gguf_file import GgufModel
from tests.llm.texts import CHAT, CORPUS, TEMPLATE, TEXTS
from tests.weights.gguf_files import written

SPECIAL = ["<unk>", "<s>", "</s>"]
NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
MARKED = ["a</s> b</s>c <s>", " <think> x <tool> <|endoftext|><mask> <pad> <image>", "<think>y"]
# As the published tokenizer.json files have them.
CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
SHORT, SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = {
    "llama-bpe": SHORT + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES,
    "tekken": "|".join([CASED % ("*", "+"), CASED % ("+", "*"), r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"])
    + SPACES,
    "gpt-4o": "|".join(
        [CASED % ("*", f"+{SHORT}?"), CASED % ("+", f"*{SHORT}?"), r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"]
    )
    + SPACES,
}


@cache
def trained(kind):
    """Its merges cross words, so that any other way to cut them shows."""
    tokenizer, options = Tokenizer(models.BPE()), {"special_tokens": SPECIAL, "show_progress": False}
    if kind == "pieces":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
        options["special_tokens"] = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        tokenizer.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder, options["initial_alphabet"] = decoders.ByteLevel(), as_bytes.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=520, max_token_length=7, **options))
    if kind in WORDS:
        split = pre_tokenizers.Split(Regex(WORDS[kind]), "isolated")
        tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = (
            pre_tokenizers.Sequence([split, as_bytes]),
            kind != "gpt-4o",
        )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    stored = json.loads(tokenizer.to_str())
    del stored["added_tokens"][len(SPECIAL) :]
    think = {"id": len(stored["model"]["vocab"]), "content": "<think>", "special": False}
    stored["added_tokens"].append(stored["added_tokens"][0] | think)
    return json.dumps(stored)


def folder_with(folder, kind="llama-bpe", family="llama", files=None, **settings):
    own = {
        "config.json": {"model_type": family},
        "tokenizer.json": trained(kind),
        "tokenizer_config.json": {"chat_template": TEMPLATE} | settings,
    }
    for name, contents in (own | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(
            (contents if isinstance(contents, str) else json.dumps(contents)).encode()
        )
    return folder


def both(folder):
    return folder_tokenizer.codec_of(folder), transformers.AutoTokenizer.from_pretrained(folder)


def streamed(codec, ids, after=()):
    stream = codec.stream(after)
    return [*map(stream.step, ids), stream.end()]


def assert_same(codec, theirs, texts=(*TEXTS, *MARKED, *CORPUS[:5])):
    for text in texts:
        assert codec.encode(text) == (ids := theirs.encode(text)), text
        assert (
            codec.decode(ids) == "".join(streamed(codec, ids)) == theirs.decode(ids, skip_special_tokens=True)
        )
    assert (
        codec.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    )
    assert theirs.eos_token_id in codec.stop | {None}


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "phi3", "smollm3"]
)
def test_each_family_has_the_tokenizer_class_that_transformers_picks(tmp_path, family):
    for kind, names in [("pieces", ["Llama", "Gemma"]), ("llama-bpe", ["Qwen2", "GPT2", "Llama"])]:
        for name in [
            *(f"{name}Tokenizer" for name in names),
            "LlamaTokenizerFast",
            "PreTrainedTokenizerFast",
            None,
        ]:
            assert_same(*both(folder_with(tmp_path, kind, family, tokenizer_class=name, **NAMED)))


def added(content, **flags):
    return {
        "content": content,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": False,
    } | flags


LISTED = {
    "2": added("</s>", rstrip=True),
    "521": added("<tool>", lstrip=True),
    "520": added("<think>", special=True),
}
SETTINGS = [
    {},
    {"legacy": True, **NAMED},
    {"add_prefix_space": False, "add_bos_token": False, "add_eos_token": True, **NAMED},
    {"add_prefix_space": True, "split_special_tokens": True, **NAMED},
    {"added_tokens_decoder": LISTED, "files": {"special_tokens_map.json": {"bos_token": "<tool>"}}, **NAMED},
    {"additional_special_tokens": ["<tool>", "<think>"], "pad_token": "<pad>", "bos_token": None},
    {
        "extra_special_tokens": {"image_token": "<image>"},
        "chat_template": "{{ image_token }}{{ eos_token }}a",
    },
    {"eos_token": added("<tool>", __type="AddedToken", lstrip=True)},
    {
        "files": {
            "special_tokens_map.json": {"eos_token": added("<tool>")},
            "added_tokens.json": {"<image>": 521},
        }
    },
    {"clean_up_tokenization_spaces": True},
    {"clean_up_tokenization_spaces": True, folder_tokenizer._FORCED_CLEAN_UP: True},
]
CLASSES = {
    "Llama": "pieces",
    "Gemma": "pieces",
    "Qwen2": "llama-bpe",
    "GPT2": "llama-bpe",
    "PreTrained": "pieces",
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_settings_beside_tokenizer_json_count_as_in_transformers(tmp_path, settings):
    for name, kind in CLASSES.items():
        assert_same(*both(folder_with(tmp_path, kind, tokenizer_class=f"{name}TokenizerFast", **settings)))


@pytest.mark.parametrize("name", ["Llama", "Gemma", "Qwen2"])
def test_a_stream_joins_to_the_whole_text_for_any_tokens(tmp_path, rng, name):
    codec, theirs = both(folder_with(tmp_path, CLASSES[name], tokenizer_class=f"{name}Tokenizer", **NAMED))
    likely = [*codec.encode("😀 é\n a b</s>日"), 9999]
    for _ in range(300):
        ids = [int(rng.choice(likely) if rng.random() < 0.8 else rng.integers(520)) for _ in range(8)]
        for prompt in ([], codec.encode(""), codec.encode("Hello"), codec.encode("a 😀"), codec.encode(" ")):
            before, whole = (theirs.decode(own, skip_special_tokens=True) for own in (prompt, prompt + ids))
            assert "".join(streamed(codec, ids, prompt)) == whole[len(before) :]
    ids = codec.encode("the 😀 the", add_special_tokens=False)
    assert streamed(codec, ids)[0] and "\ufffd" not in "".join(streamed(codec, ids))
    half = codec.encode("a😀")
    assert "".join(streamed(codec, half[-1:], half[:-1])) == "😀"
    assert "".join(streamed(codec, half[:-1])) == theirs.decode(half[:-1], skip_special_tokens=True)


def test_a_stream_cleans_spaces_across_tokens(tmp_path, rng):
    codec, theirs = both(folder_with(tmp_path, **SETTINGS[-1]))
    letters = [codec.encode(letter)[-1] for letter in "   ''nts.ve"]
    for ids in rng.choice(letters, (1000, 10)).tolist():
        assert "".join(streamed(codec, ids)) == theirs.decode(ids)


TOOLS = [{"name": "é<", "a": 1}]
TEMPLATES = [
    "{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }} {{ documents is none }}",
    "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}{{ m | tojson }}{% endfor %}",
    "{% set x = 1 %} a {%- generation -%} {% set x = 2 %}{{ x }} {% endgeneration %}\n{{ x }}",
    "{% set n = namespace(a=0) %}{% set n.a = enable_thinking %}{{ n.a }}\r\n{{ add_generation_prompt }}\n",
    [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}],
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_has_what_transformers_gives_it(tmp_path, template):
    codec, theirs = both(folder_with(tmp_path, chat_template=template))
    chat = [{"role": "assistant", "content": None, "thinking": "hm"}, *CHAT]
    for variables in ({"enable_thinking": False}, {"tools": TOOLS, "add_generation_prompt": False}):
        wanted = theirs.apply_chat_template(
            chat, tokenize=False, **{"add_generation_prompt": True} | variables
        )
        assert codec.render_chat(chat, **variables) == wanted


def test_template_files_come_first_and_may_have_a_bom_and_crlf(tmp_path):
    files = {
        "chat_template.jinja": "a\n" + TEMPLATE,
        "additional_chat_templates/day.jinja": "{{ strftime_now('%Y') }}",
    }
    _, theirs = both(folder_with(tmp_path, files=files, **NAMED))
    for path in tmp_path.rglob("*.j*"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert_same(codec := folder_tokenizer.codec_of(tmp_path), theirs)
    assert codec.template == "a\n" + TEMPLATE
    assert codec.render_chat(CHAT, chat_template="day") == str(date.today().year)


def test_the_stop_tokens_are_those_of_all_files(tmp_path):
    files = {"config.json": {"eos_token_id": 7}, "generation_config.json": {"eos_token_id": [8, 9]}}
    assert folder_tokenizer.codec_of(folder_with(tmp_path, files=files, **NAMED)).stop == {2, 7, 8, 9}


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"chat_template": None}, UsageError, "no chat template"),
        ({"chat_template": [{"name": "rag", "template": ""}]}, UsageError, r"no default.*\['rag'\]"),
        ({"chat_template": "{{ raise_exception('No system role') }}"}, UsageError, "refuses.*No system role"),
        ({"chat_template": "{{ messages.append(1) }}"}, UsageError, "failed.*unsafe"),
        ({"chat_template": "{{ ''.__class__.__mro__ }}"}, UsageError, "failed.*unsafe"),
        ({"chat_template": "\n{% if %}"}, FormatError, "mistake in line 2"),
        ({"files": {"chat_template.jinja": ""}}, FormatError, "template is empty"),
        ({"chat_template": [3]}, FormatError, "chat_template must be a string"),
        ({"eos_token": 2}, FormatError, "a token is a string"),
        ({"added_tokens_decoder": {"x": "y"}}, FormatError, "added tokens are damaged"),
        ({"files": {"tokenizer.json": "{}"}}, FormatError, "tokenizer.json: it is not a tokenizer"),
        ({"files": {"tokenizer.json": "version https://git-lfs"}}, FormatError, "Git LFS pointer"),
        (
            {"files": {"tokenizer_config.json": "{,"}},
            FormatError,
            "tokenizer_config.json: it is not valid JSON",
        ),
        ({"files": {"generation_config.json": {"eos_token_id": "2"}}}, FormatError, "eos_token_id must be"),
    ],
)
def test_a_bad_file_or_template_is_named(tmp_path, settings, error, message):
    with pytest.raises(error, match=message):
        folder_tokenizer.codec_of(folder_with(tmp_path, **settings)).encode_chat(CHAT)


def test_a_bad_argument_is_named(tmp_path):
    codec = folder_tokenizer.codec_of(folder_with(tmp_path))
    for call, argument, message in [
        (codec.encode, b"a", "a prompt is a str"),
        (codec.encode, "a\udcff", "not valid text at .a.udcff"),
        (codec.encode_chat, [], "one or more messages"),
        (codec.encode_chat, ["hello"], "a message is a dict"),
        (codec.decode, [1.0], "sequence of integers"),
        (codec.stream().step, -1, "no token -1"),
    ]:
        with pytest.raises(UsageError, match=message):
            call(argument)


def converted(path, kind, **changes):
    """The metadata that llama.cpp's converter writes. `make test-gguf` runs the converter itself."""
    model = json.loads(trained(kind))["model"]
    tokens = [*model["vocab"], "<think>", "[PAD521]"]
    types = [2, 3, 3, *(6 if token.startswith("<0x") else 1 for token in tokens[3:-2]), 4, 5]
    fields = {
        "tokens": tokens,
        "token_type": types,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
    }
    if kind == "pieces":
        fields |= {"model": "llama", "scores": [-float(at) for at in range(len(tokens))]}
    else:
        fields |= {"model": "gpt2", "pre": kind, "merges": list(map(" ".join, model["merges"]))}
    architecture = changes.pop("architecture", "llama")
    metadata = {f"tokenizer.ggml.{name}": x for name, x in (fields | changes).items() if x is not None}
    metadata |= {"tokenizer.chat_template": TEMPLATE, "tokenizer.chat_template.tool_use": "with tools"}
    return gguf_tokenizer.codec_of(GgufModel(written(path, {}, metadata, architecture)))


@pytest.mark.parametrize(
    ("kind", "name", "changes"),
    [
        *((kind, "PreTrained", {}) for kind in WORDS),
        ("llama-bpe", "Qwen2", {"pre": "qwen2"}),
        ("llama-bpe", "GPT2", {"pre": "smollm"}),
        ("pieces", "Llama", {}),
        ("pieces", "Gemma", {"add_space_prefix": False}),
    ],
)
def test_a_gguf_file_gives_the_tokens_of_its_folder(tmp_path, kind, name, changes):
    _, theirs = both(folder_with(tmp_path, kind, tokenizer_class=f"{name}TokenizerFast", **NAMED))
    codec = converted(tmp_path / "m.gguf", kind, **changes)
    assert_same(codec, theirs, [*TEXTS, *CORPUS[:5], MARKED[0], MARKED[2]])
    assert (codec.decode([521]), codec.render_chat(CHAT, tools=TOOLS)) == ("", "with tools")


def test_a_gguf_file_says_what_frames_and_stops_a_text(tmp_path):
    codec = converted(tmp_path / "m.gguf", "pieces", add_bos_token=False, add_eos_token=True, eot_token_id=9)
    assert (codec.encode(""), codec.stop) == ([2], {2, 9})
    phi3 = converted(tmp_path / "phi3.gguf", "pieces", architecture="phi3")
    assert phi3.encode("</s>\n the") == [1, 2, *codec.encode("the")[:-1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "holds no tokenizer"),
        ({"model": "bert"}, "model is 'bert'"),
        ({"pre": "falcon"}, "pre is 'falcon'; graphc has gpt-2"),
        ({"tokens": None}, "lacks tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "but 1 in tokenizer.ggml.token_type"),
        ({"merges": ["no such"]}, "merge 'no such'"),
        ({"eos_token_id": 9999}, "eos_token_id is 9999"),
    ],
)
def test_a_bad_gguf_tokenizer_is_named(tmp_path, changes, message):
    with pytest.raises(FormatError, match=message):
        converted(tmp_path / "m.gguf", "llama-bpe", **changes)
