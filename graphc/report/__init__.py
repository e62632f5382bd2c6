"""Explaining and profiling a compiled program."""
