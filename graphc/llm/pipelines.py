"""The steps around a BPE vocabulary, which say how text is cut into words and how tokens join again."""

from __future__ import annotations

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

SPACE = "▁"  # SentencePiece's
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(letters: list[str], most_digits: int, after_signs: str = "") -> str:
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*letters, rf"\p{{N}}{{1,{most_digits}}}", signs, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


_PLAIN = [_CONTRACTION, _LEAD + r"\p{L}+"]
_CASED = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
QWEN_WORDS = _words(_PLAIN, 1)
LLAMA3_WORDS = _words(_PLAIN, 3)
TEKKEN_WORDS = _words(_CASED, 1, "/")
GPT4O_WORDS = _words([f"{word}{_CONTRACTION}?" for word in _CASED], 3, "/")


def set_byte_level(tokenizer: Tokenizer, words: str | None, adds_space: bool = False) -> None:
    """Without a pattern for `words`, it is GPT-2's."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=words is None)
    splits = [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if words == QWEN_WORDS:
        tokenizer.normalizer = normalizers.NFC()


def set_sentencepiece(tokenizer: Tokenizer, prefix: str) -> None:
    """Which stretches between added tokens get a space as their `prefix`: "first", "always" or "never"."""
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prefix, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", 1)])
