"""Between text and tokens, as a model's own files say: its chat template and its stop tokens."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mistakes import Mistake, read_text
from model_files import read_settings, read_tokenizer

Message = Mapping[str, str]  # a role and a content


def _template_source(folder: Path, settings: Mapping[str, Any]) -> Any:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    source = settings.get("chat_template")
    if isinstance(source, list):
        return next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    return source


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


def _rendered(source: str, **variables: Any) -> str:
    """A template is a stranger's code, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # jinja2's own filter would escape the text for HTML.
    sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
    try:
        template = sandbox.from_string(source)
        return template.render(variables, raise_exception=_refuse, strftime_now=time.strftime)
    except Exception as error:  # its expressions can raise anything
        raise Mistake(f"the model's chat template failed: {error}") from None


class Codec:
    """A model's tokenizer, with the `template` of its chats, if it has one, and the tokens that `stop` it."""

    def __init__(self, folder: Path) -> None:
        self.tokenizer = read_tokenizer(folder)
        settings = read_settings(folder / "special_tokens_map.json")
        settings |= read_settings(folder / "tokenizer_config.json")
        self.template = _template_source(folder, settings)
        self.special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        self.stop = {self.tokenizer.token_to_id(self.special.get("eos_token") or "")}
        for name in ("config.json", "generation_config.json"):
            ids = read_settings(folder / name).get("eos_token_id")
            self.stop.update(ids if isinstance(ids, list) else [ids])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except TypeError:  # how tokenizers takes the bytes that Python could not decode
            raise Mistake("the prompt is not valid text; pass it as UTF-8") from None

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """A conversation, up to where the assistant's next reply starts."""
        options = {"add_generation_prompt": True, "tools": None, "documents": None}
        text = _rendered(self.template, messages=messages, **options, **self.special)
        return self.encode(text, add_special_tokens=False)

    def pieces(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add, as they come. A character of several tokens comes whole."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(list(after), skip_special_tokens=True)
        waiting: list[int] = []
        for token in tokens:
            waiting.append(token)
            if piece := stream.step(self.tokenizer, token):
                waiting.clear()
                yield piece
        if rest := self.tokenizer.decode(waiting):
            yield rest
