"""Compiling graphs into programs, running them, and comparing them."""
