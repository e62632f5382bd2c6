"""Tools for checking results."""

from graphc.testing.error import nmse, tolerance

__all__ = ["nmse", "tolerance"]
