"""The benchmark suite. `rows` says what is measured, `race` measures it, and `results` reports it."""
