"""The codec of a GGUF file, which holds a vocabulary and the name of the rules around it."""

from __future__ import annotations

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, normalizers, processors
from tokenizers.models import BPE

from graphc.errors import FormatError
from graphc.llm import pipelines
from graphc.llm.codec import Codec
from graphc.weights.gguf_file import GgufModel


class _Rules(NamedTuple):
    words: str | None
    keeps_known_words: bool = False  # a word of the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # where the file does not say


_BYTE_LEVEL = {
    **dict.fromkeys(("gpt-2", "smollm"), _Rules(None)),  # transformers gives SmolLM the class of GPT-2
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Rules(pipelines.LLAMA3_WORDS, True, True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Rules(pipelines.QWEN_WORDS)),
    "smaug-bpe": _Rules(pipelines.LLAMA3_WORDS, True),  # SmolLM3
    "dbrx": _Rules(pipelines.LLAMA3_WORDS),  # Phi-4
    "gpt-4o": _Rules(pipelines.GPT4O_WORDS),  # Phi-4-mini
    "tekken": _Rules(pipelines.TEKKEN_WORDS, True, True),  # Mistral
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# A file has one eos_token_id, where generation_config.json had several.
_ENDS = (
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>",
    "<end_of_turn>", "<eos>",
)  # fmt: skip
_UNSTRIPPED_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")  # its other added tokens take the spaces after them
_LONGEST_MERGED = 256  # characters. SentencePiece's own limit is 16 by default
_TEMPLATE = "tokenizer.chat_template"


def _for_each_token(model: GgufModel, name: str, count: int, default: object) -> list[Any]:
    values: list[Any] = model.get(f"tokenizer.ggml.{name}", list[type(default)], [default] * count)  # type: ignore[misc]
    if len(values) != count:
        raise FormatError(
            f"{model.path}: it has {count:,} tokens, but {len(values):,} in tokenizer.ggml.{name}"
        )
    return values


def _id_of(model: GgufModel, role: str, count: int) -> int | None:
    """Some converters write -1 for none, as a signed or an unsigned number."""
    token: int = model.get(f"tokenizer.ggml.{role}_token_id", int, -1)
    if token not in (-1, 2**32 - 1) and not 0 <= token < count:
        raise FormatError(f"{model.path}: its {role}_token_id is {token}, but it has {count:,} tokens")
    return token if 0 <= token < count else None


def _byte_level(model: GgufModel, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = model.get("tokenizer.ggml.pre", str)
    if name not in _BYTE_LEVEL:
        raise FormatError(
            f"{model.path}: its tokenizer.ggml.pre is {name!r:.60}; graphc has {', '.join(_BYTE_LEVEL)}"
        )
    rules, merges = _BYTE_LEVEL[name], []
    for merge in model.require("tokenizer.ggml.merges", list[str]):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise FormatError(f"{model.path}: its merge {merge!r:.60} is not of two tokens that make a third")
        merges.append((left, right))
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=rules.keeps_known_words))
    pipelines.set_byte_level(
        tokenizer, rules.words, model.get("tokenizer.ggml.add_space_prefix", bool, False)
    )
    return tokenizer, rules.adds_bos


def _merges_by_score(pieces: list[str], scores: list[float], types: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score."""
    normal = {piece: at for at, piece in enumerate(pieces) if types[at] == TokenType.NORMAL}
    merges = []
    for piece in sorted(normal, key=lambda piece: -scores[normal[piece]]):
        cuts = range(1, len(piece) if len(piece) <= _LONGEST_MERGED else 0)
        pairs = [
            (piece[:cut], piece[cut:]) for cut in cuts if piece[:cut] in normal and piece[cut:] in normal
        ]
        merges += sorted(pairs, key=lambda pair: normal[pair[0]])
    return merges


def _sentencepiece(
    model: GgufModel, vocabulary: dict[str, int], tokens: list[str], types: list[int], is_phi3: bool
) -> Tokenizer:
    merges = _merges_by_score(tokens, _for_each_token(model, "scores", len(tokens), 0.0), types)
    unknown = {"unk_token": tokens[types.index(TokenType.UNKNOWN)]} if TokenType.UNKNOWN in types else {}
    tokenizer = Tokenizer(BPE(vocabulary, merges, fuse_unk=True, byte_fallback=True, **unknown))
    adds_space = model.get("tokenizer.ggml.add_space_prefix", bool, True)
    pipelines.set_sentencepiece(tokenizer, "first" if adds_space else "never")
    if is_phi3 and adds_space:  # a space goes before every stretch, even one that starts with a space
        tokenizer.normalizer = normalizers.Prepend(pipelines.SPACE)
    return tokenizer


def _added_tokens(tokens: list[str], types: list[int], is_phi3: bool) -> list[AddedToken]:
    return [
        AddedToken(
            text,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and text not in _UNSTRIPPED_IN_PHI3,
        )
        for text, kind in zip(tokens, types)
        if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]


def _framing(tokens: list[str], bos: int | None, eos: int | None) -> processors.TemplateProcessing:
    """Each is added to every text, unless it is None."""
    ends = {name: at for name, at in (("bos", bos), ("eos", eos)) if at is not None}
    return processors.TemplateProcessing(
        single=[name for name in ("bos", "$A", "eos") if name in ends or name == "$A"],
        special_tokens=[{"id": name, "ids": [at], "tokens": [tokens[at]]} for name, at in ends.items()],
    )


def codec_of(model: GgufModel) -> Codec:
    kind = model.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        raise FormatError(f"{model.path}: it holds no tokenizer")
    if kind not in ("gpt2", "llama"):
        raise FormatError(
            f"{model.path}: its tokenizer.ggml.model is {kind!r:.60}; graphc has gpt2 and llama"
        )
    tokens = model.require("tokenizer.ggml.tokens", list[str])
    types = _for_each_token(model, "token_type", len(tokens), int(TokenType.NORMAL))
    ids = {role: _id_of(model, role, len(tokens)) for role in (*_ROLES.values(), "eot", "eom")}
    for role in _ROLES.values():
        if (at := ids[role]) is not None and types[at] in (TokenType.NORMAL, TokenType.USER_DEFINED):
            types[at] = TokenType.CONTROL
    vocabulary = {text: at for at, text in enumerate(tokens) if types[at] != TokenType.UNUSED}
    is_phi3 = kind == "llama" and model.get("general.architecture", str) == "phi3"
    if kind == "gpt2":
        tokenizer, adds_bos = _byte_level(model, vocabulary)
    else:
        tokenizer, adds_bos = _sentencepiece(model, vocabulary, tokens, types, is_phi3), True
    tokenizer.add_tokens(_added_tokens(tokens, types, is_phi3))
    tokenizer.post_processor = _framing(
        tokens,
        ids["bos"] if model.get("tokenizer.ggml.add_bos_token", bool, adds_bos) else None,
        ids["eos"] if model.get("tokenizer.ggml.add_eos_token", bool) else None,
    )
    templates = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": model.get(key, str)
        for key in model.keys()  # noqa: SIM118
        if f"{key}.".startswith(f"{_TEMPLATE}.")
    }
    special = {f"{name}_token": tokens[at] for name, role in _ROLES.items() if (at := ids[role]) is not None}
    stop = [at for role in ("eos", "eot", "eom") if (at := ids[role]) is not None]
    stop += [at for at in map(vocabulary.get, _ENDS) if at is not None and types[at] != TokenType.NORMAL]
    return Codec(tokenizer, templates, special, stop)
