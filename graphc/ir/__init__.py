"""The graph: immutable, interned nodes over a small set of primitives."""
