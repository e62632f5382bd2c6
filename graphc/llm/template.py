"""A chat template, with all that transformers gives one. It is a stranger's code, so it runs in a sandbox."""

from __future__ import annotations

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from graphc.errors import FormatError, UsageError


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and adds no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: object) -> NoReturn:
    raise UsageError(f"the model's chat template refuses these messages: {reason}")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """jinja2's own filter sorts keys, and escapes the text for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(8)
def _compiled(source: str) -> Template:
    if not source.strip():
        raise FormatError("the model's chat template is empty")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals.update(
        raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format)
    )
    try:
        return sandbox.from_string(source)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f" in line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise FormatError(f"the model's chat template has a mistake{line}: {error}") from None


def rendered(source: str, variables: dict[str, Any]) -> str:
    template = _compiled(source)
    try:
        return template.render(variables)
    except UsageError:
        raise
    except Exception as error:  # its expressions can raise anything
        raise UsageError(f"the model's chat template failed on these messages: {error}") from None
