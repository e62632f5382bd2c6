"""Graph to smaller graph: one rewrite engine and its named rules."""
