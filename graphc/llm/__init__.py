"""Language models: loading one, and generating text with it. See docs/generation.md."""

from graphc.llm.loading import load
from graphc.llm.model import Model, Usage

__all__ = ["Model", "Usage", "load"]
