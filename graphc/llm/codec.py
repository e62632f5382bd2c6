"""Between text and tokens, exactly as transformers goes with the same files."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graphc.errors import FormatError, UsageError, needed

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Message = Mapping[str, Any]  # a role and a content, and whatever else the template reads

_BROKEN = "\ufffd"  # what the bytes of part of a character decode to
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read


def _without_spaces(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def _checked(ids: Iterable[int]) -> list[int]:
    try:
        own = [operator.index(token) for token in ids]
    except TypeError as error:
        raise UsageError(f"tokens are a sequence of integers: {error}") from None
    if wrong := [token for token in own if token >> 32]:
        raise UsageError(f"there is no token {wrong[0]}")
    return own


def _message(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or "role" not in given:
        raise UsageError(f"a message is a dict with a 'role' and a 'content', not {given!r:.80}")
    message = {key: value for key, value in given.items() if value is not None}
    if thoughts := [message[key] for key in _REASONING if key in message]:
        return {"thinking": thoughts[0]} | message | {"reasoning_content": thoughts[0]}
    return message


class Codec:
    """A model's tokenizer, with the `template` of its chats, if it has one, and the tokens that `stop` it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        templates: Mapping[str, str],
        special: Mapping[str, str],
        stop: Iterable[int],
        cleans_spaces: bool = False,
    ) -> None:
        self.tokenizer, self.stop, self.cleans_spaces = tokenizer, set(stop), cleans_spaces
        self.templates, self.template = dict(templates), templates.get("default")
        self.special = dict(special)  # such as bos_token, for the template
        self._skipped = {at for at, token in tokenizer.get_added_tokens_decoder().items() if token.special}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"a prompt is a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:  # as for the bytes of an argument that Python could not decode
            place = text[max(error.start - 12, 0) : error.end]  # a number would count a template's text too
            raise UsageError(f"the prompt is not valid text at {place!r}; pass it as UTF-8") from None
        try:
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # tokenizers raises nothing narrower
            raise FormatError(f"the model's tokenizer cannot encode the prompt: {error}") from None

    def _template_for(self, wanted: str | None, has_tools: bool) -> str:
        if wanted is not None:
            return self.templates.get(wanted, wanted)
        if has_tools and "tool_use" in self.templates:
            return self.templates["tool_use"]
        if self.template is not None:
            return self.template
        if self.templates:
            raise UsageError(
                f"the model has no default chat template; pass chat_template, one of {list(self.templates)}"
            )
        raise UsageError("the model has no chat template, so it can only continue a text")

    def render_chat(
        self, messages: Sequence[Message], /, chat_template: str | None = None, **variables: Any
    ) -> str:
        """A chat, up to where the assistant's reply starts. `chat_template` is a name or a template."""
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise UsageError(f"a chat is a list of one or more messages, not {messages!r:.80}")
        source = self._template_for(chat_template, variables.get("tools") is not None)
        needed("jinja2", "a chat template")
        from graphc.llm.template import rendered

        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self.special}
        return rendered(source, defaults | variables | {"messages": list(map(_message, messages))})

    def encode_chat(self, messages: Sequence[Message], /, **template_variables: Any) -> list[int]:
        return self.encode(self.render_chat(messages, **template_variables), add_special_tokens=False)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        text: str = self.tokenizer.decode(_checked(ids), skip_special_tokens=skip_special_tokens)
        return _without_spaces(text) if self.cleans_spaces else text

    def shown(self, ids: Iterable[int]) -> list[int]:
        """Less the special tokens, and the ids that only pad a model's vocabulary."""
        known = self.tokenizer.id_to_token
        return [token for token in _checked(ids) if token not in self._skipped and known(token)]

    def stream(self, after: Iterable[int] = ()) -> TextStream:
        """For the text that tokens add to the prompt `after`, as they come."""
        return TextStream(self, after)


class TextStream:
    """Its pieces join to what `decode` gives, so text is held back while a later token could change it."""

    def __init__(self, codec: Codec, after: Iterable[int]) -> None:
        self._codec = codec
        self._before = codec.shown(after)  # a text's first token may lose its space, so none is decoded alone
        self._waiting: list[int] = []
        self._uncleaned = ""

    def _added(self) -> str:
        decode = self._codec.tokenizer.decode
        old, new = decode(self._before), decode(self._before + self._waiting)
        # A prompt of ids may end within a character.
        return str(new[len(old if new.startswith(old) else old.rstrip(_BROKEN)) :])

    def _released(self, text: str, is_last: bool) -> str:
        self._before, self._waiting = self._waiting or self._before, []
        if not self._codec.cleans_spaces:
            return text
        text = self._uncleaned + text
        if " " in text[-3:] and not is_last:  # it may be the start of one of _SPACED
            self._uncleaned = text
            return ""
        self._uncleaned = ""
        return _without_spaces(text)

    def step(self, token: int) -> str:
        if not (shown := self._codec.shown([token])):
            return ""
        self._waiting += shown
        # One stray byte spoils a whole run of SentencePiece's byte tokens, its valid characters included.
        if _BYTE_TOKEN.fullmatch(self._codec.tokenizer.id_to_token(shown[0]) or ""):
            return ""
        text = self._added()
        return "" if not text or text.endswith(_BROKEN) else self._released(text, is_last=False)

    def end(self) -> str:
        return self._released(self._added(), is_last=True)
