"""TMA descriptors. The layout is made up, as the real one is private. Fields have PTX's names and codes."""

import numpy as np

from ..memory import Fault
from .table import TYPES

_FIELDS = {
    "global_address": "u8",
    "global_stride": "(4,)u8",
    "global_dim": "(5,)u4",
    "box_dim": "(5,)u4",
    "element_stride": "(5,)u4",
    **dict.fromkeys(["rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode"], "u4"),
}
LAYOUT = np.dtype({"names": list(_FIELDS), "formats": list(_FIELDS.values()), "itemsize": 128})
ELEMENTS = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16"]


def at(space, address):
    return space.view(address, LAYOUT.itemsize, 64).view(LAYOUT)


def swizzled(offsets, span):
    """Within each `span` of bytes, 16-byte chunks are exchanged by the number of the 128-byte line."""
    return offsets ^ (offsets >> 7 & span // 16 - 1) << 4


def check(fields):
    """The limits that the driver sets when it encodes one."""
    rank = int(fields["rank"]) + 1
    if rank > 5 or fields["elemtype"] >= len(ELEMENTS) or fields["swizzle_mode"] > 3:
        raise Fault("that is no tensor map")
    box, extents, steps = (fields[name][:rank] for name in ("box_dim", "global_dim", "element_stride"))
    strides, row_bytes = (
        fields["global_stride"][: rank - 1],
        box[0] * TYPES[ELEMENTS[fields["elemtype"]]].itemsize,
    )
    span = 16 << fields["swizzle_mode"]
    for is_wrong, problem in (
        (fields["global_address"] % 16, "its address is not aligned to 16 bytes"),
        ((strides % 16).any() or (strides >> 40).any(), f"its strides are {strides}"),
        (not extents.all(), f"its extents are {extents}"),
        (not box.all() or box.max() > 256 or row_bytes % 16, f"its box is {box}"),
        (not steps.all() or steps.max() > 8, f"its element strides are {steps}"),
        (span > 16 and row_bytes > span, f"a row of its box has {row_bytes} bytes, but its swizzle {span}"),
    ):
        if is_wrong:
            raise Fault(f"a tensor map is invalid: {problem}")
    if fields["interleave_layout"] or fields["fill_mode"] or steps[0] != 1 or 16 < span != row_bytes:
        raise NotImplementedError("the emulator lacks interleaving, NaN fill, and rows with gaps or padding")


class Box:
    """The bytes that one copy moves, as (rows, bytes): their `offsets` in global memory, where `inside`."""

    def __init__(self, memory, map_address, corner):
        (fields,) = at(memory, map_address)
        check(fields)
        if len(corner) != fields["rank"] + 1:
            raise Fault(f"the tensor map has {fields['rank'] + 1} axes")
        self._memory, self._span = memory, 16 << int(fields["swizzle_mode"])
        self.element = TYPES[ELEMENTS[fields["elemtype"]]]
        box, extents, steps = (fields[name].tolist() for name in ("box_dim", "global_dim", "element_stride"))
        size = self.element.itemsize
        if corner[0] * size % 16:
            raise Fault(f"the box starts at element {corner[0]} of a row, which is not aligned to 16 bytes")
        rows, has_row = np.array([int(fields["global_address"])]), np.array([True])
        for axis in range(1, len(corner)):
            places = corner[axis] + np.arange(0, box[axis], steps[axis])[:, None]
            rows = (places * int(fields["global_stride"][axis - 1]) + rows).ravel()
            has_row = ((places >= 0) & (places < extents[axis]) & has_row).ravel()
        columns = corner[0] * size + np.arange(box[0] * size)
        has_column = (columns >= 0) & (columns < extents[0] * size)
        if has_column.any():
            memory.offsets(rows[has_row] + columns[has_column][0], int(has_column.sum()), 1)
        self.inside = has_row[:, None] & has_column
        self.offsets = (rows[:, None] - memory.base + columns) * self.inside

    def fetch(self):
        return self._memory.data[self.offsets] * self.inside

    def shared_offsets(self, group, address):
        (first,) = group.shared.offsets(np.array([address]), self.inside.size, 128)
        return swizzled(first + np.arange(self.inside.size), self._span).reshape(self.inside.shape)
