"""A small typed loop IR, and the lowering of fused work to it. Back ends add loop nests and a printer."""
