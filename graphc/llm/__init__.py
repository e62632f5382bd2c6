"""Language models. See docs/generation.md."""
