"""The codec of a model's folder.

transformers does not always take tokenizer.json as it stands. Its classes for Llama, Gemma, Qwen2 and GPT-2
keep only the vocabulary, the merges and the post-processor, and tokenizer_config.json adds tokens to any.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers
from tokenizers.models import BPE

from graphc.errors import FormatError
from graphc.llm import pipelines
from graphc.llm.codec import Codec
from graphc.llm.files import not_json, read_object, read_text

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Gemma": {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    "Qwen2": {"eos": _END, "unk": _END, "pad": _END},
    "GPT2": {"bos": _END, "eos": _END, "unk": _END},
}
# By model_type: the class whatever the files say, and the class where they name none.
_FORCED_CLASSES = {"qwen2": "Qwen2", "mistral": "", "phi3": ""}
_USUAL_CLASSES = {"qwen3": "Qwen2", "qwen3_moe": "Qwen2", "gemma3_text": "Gemma"}
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


def _class_of(config: dict[str, Any], settings: dict[str, Any], text: str) -> str:
    family = str(config.get("model_type"))
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "")
    kind = named.removesuffix("Fast").removesuffix("Tokenizer") or _USUAL_CLASSES.get(family, "")
    kind = _FORCED_CLASSES.get(family, kind)
    return "" if kind not in _DEFAULT_TOKENS or (kind == "Llama" and '"ByteLevel"' in text) else kind


def _rebuilt(stored: Tokenizer, kind: str, settings: dict[str, Any], unknown: str | None) -> Tokenizer:
    model, adds_space = stored.model, settings.get("add_prefix_space")
    model.dropout = model.continuing_subword_prefix = model.end_of_word_suffix = None
    model.unk_token, model.ignore_merges = unknown if kind == "Gemma" else None, False
    model.fuse_unk = model.byte_fallback = kind in ("Llama", "Gemma")
    tokenizer = Tokenizer(model)
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    if kind == "Llama":
        prefix = "always" if settings.get("legacy") else "first"
        pipelines.set_sentencepiece(tokenizer, prefix if adds_space or adds_space is None else "never")
    elif kind == "Gemma":
        pipelines.set_sentencepiece(tokenizer, "never")
        tokenizer.normalizer = normalizers.Replace(" ", pipelines.SPACE)
    else:
        pipelines.set_byte_level(
            tokenizer, pipelines.QWEN_WORDS if kind == "Qwen2" else None, bool(adds_space)
        )
    return tokenizer


def _token(given: object, **flags: bool) -> AddedToken:
    fields = {"content": given, "special": True} if isinstance(given, str) else given
    if not isinstance(fields, dict) or not isinstance(fields.get("content"), str):
        raise ValueError(f"a token is a string or an object with a 'content', not {given!r:.60}")
    return AddedToken(
        fields["content"], **{flag: bool(fields[flag]) for flag in _FLAGS if flag in fields} | flags
    )


def _special_tokens(settings: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those that have a name, such as eos_token, and the others."""
    extra = settings.get("extra_special_tokens") or []
    others = {
        name: x for name, x in settings.items() if name.endswith("_token") and isinstance(x, str | dict)
    }
    named = {role: settings.get(role) for role in _ROLES} | others
    if isinstance(extra, dict):
        named, extra = named | extra, []
    extra = extra or settings.get("additional_special_tokens") or []
    if not isinstance(extra, list):
        raise ValueError(f"the further special tokens must be a list, not {extra!r:.60}")
    return (
        {name: _token(token, special=True) for name, token in named.items() if token is not None},
        [_token(token, special=True) for token in extra],
    )


def _listed_tokens(
    folder: Path, settings: dict[str, Any], stored: Tokenizer, special: set[str]
) -> list[AddedToken]:
    """The added tokens, in the order of their ids."""
    if (listed := settings.get("added_tokens_decoder")) is None:
        older = read_object(folder / "added_tokens.json").items()
        tokens = {int(at): AddedToken(text, special=text in special) for text, at in older}
        tokens |= stored.get_added_tokens_decoder()
    elif isinstance(listed, dict):
        tokens = {int(at): _token(token) for at, token in listed.items()}
    else:
        raise ValueError(f"added_tokens_decoder must be an object, not {listed!r:.60}")
    return [tokens[at] for at in sorted(tokens)]


def _add_tokens(
    tokenizer: Tokenizer, listed: list[AddedToken], special: list[AddedToken], named: set[str]
) -> None:
    present = tokenizer.get_added_tokens_decoder().values()
    unchanged, texts = set(map(repr, present)), {token.content for token in [*present, *listed]}
    new = [token for token in listed if repr(token) not in unchanged]
    for token in new:
        if token.content in named:
            token.special = True
    tokenizer.add_tokens(new + [token for token in special if token.content not in texts])


def _templates(folder: Path, given: object) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        paths = {"default": path} | paths
    if paths or given is None:
        return {name: read_text(path) for name, path in paths.items()}
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {entry.get("name"): entry.get("template") for entry in given}
    templates: dict[str, Any] = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise FormatError(
            f"{folder}: chat_template must be a string or a list of named ones, not {given!r:.60}"
        )
    return templates


def _stop_ids(path: Path) -> list[int]:
    given = read_object(path).get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if any(type(token) is not int for token in ids):
        raise FormatError(f"{path}: eos_token_id must be an integer or a list of them, not {given!r:.60}")
    return ids


def _stored(folder: Path, config: dict[str, Any], settings: dict[str, Any]) -> tuple[Tokenizer, str]:
    """What tokenizer.json holds, and the class that transformers would use, or "" for none."""
    if not (path := folder / "tokenizer.json").is_file():
        raise FormatError(f"{folder}: it has no tokenizer.json, which a tokenizer's save_pretrained writes")
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises nothing narrower
        raise not_json(path, error, "a tokenizer") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, _class_of(config, settings, text) if isinstance(tokenizer.model, BPE) else ""


def codec_of(folder: Path) -> Codec:
    settings = read_object(folder / "tokenizer_config.json")
    stored, kind = _stored(folder, read_object(folder / "config.json"), settings)
    if "added_tokens_decoder" not in settings:
        settings |= read_object(folder / "special_tokens_map.json")
    settings = {f"{role}_token": text for role, text in _DEFAULT_TOKENS.get(kind, {}).items()} | settings
    try:
        named, extra = _special_tokens(settings)
        special = [*named.values(), *extra]
        listed = _listed_tokens(folder, settings, stored, {token.content for token in special})
    except (ValueError, TypeError) as error:
        raise FormatError(f"{folder}: the tokenizer's special or added tokens are damaged: {error}") from None
    texts = {name: token.content for name, token in named.items()}
    tokenizer = _rebuilt(stored, kind, settings, texts.get("unk_token")) if kind else stored
    _add_tokens(tokenizer, listed, special, set(texts.values()))
    if kind == "Qwen2":  # it adds them once more, without their flags
        tokenizer.add_tokens([_token(token.content) for token in special])
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    stop = {tokenizer.token_to_id(texts.get("eos_token", ""))}
    stop.update(*(_stop_ids(folder / name) for name in ("config.json", "generation_config.json")))
    may_clean = settings.get(_FORCED_CLEAN_UP) or not isinstance(tokenizer.model, BPE)
    return Codec(
        tokenizer,
        _templates(folder, settings.get("chat_template")),
        texts,
        (token for token in stop if token is not None),
        bool(may_clean and settings.get("clean_up_tokenization_spaces")),
    )
