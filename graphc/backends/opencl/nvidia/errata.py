"""PTX instructions that NVIDIA's assembler gets wrong, and the sequences that stand in for them."""

from __future__ import annotations

import re

REPLACEMENTS = {
    # It holds a magnitude to be at least 0, though that of the lowest integer is negative.
    rb"\babs(\.s32|\.s64)\s+(%\w+),\s*(%\w+);": rb"{ .reg \1 t; neg\1 t, \3; max\1 \2, t, \3; }",
    # Where it compares or widens them, it takes the negative and the magnitude of -32768 for 32768.
    rb"\b(neg|abs)\.s16\s+(%\w+),\s*(%\w+);": (
        rb"{ .reg .s32 t; cvt.s32.s16 t, \3; \1.s32 t, t; cvt.u16.u32 \2, t; }"
    ),
    # It takes `max(x, 3) == 3` from an instruction for pairs of shorts, whose other half may hold anything.
    rb"\bmin(\.[su]16)\s+(%\w+),(\s*%\w+,\s*-?\d+);": rb"{ .reg .pred p; setp.lt\1 p,\3; selp\1 \2,\3, p; }",
    rb"\bmax(\.[su]16)\s+(%\w+),(\s*%\w+,\s*-?\d+);": rb"{ .reg .pred p; setp.gt\1 p,\3; selp\1 \2,\3, p; }",
}


def without_misassembled(ptx: bytes) -> bytes:
    for instruction, sequence in REPLACEMENTS.items():
        ptx = re.sub(instruction, sequence, ptx)
    return ptx
