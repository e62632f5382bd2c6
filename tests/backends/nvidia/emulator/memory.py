"""State spaces. Every access is checked, and memory starts as bytes that are NaN in every float type."""

import mmap
from collections import defaultdict

import numpy as np

POISON = 0xFF
_PAGE_BITS = 12


class Fault(Exception):
    """What a GPU would answer with a trap, a hang or an undefined result."""


class Space:
    """`limits` has, for each granule of 2**`granule_bits` bytes, the end of the allocation there, or 0."""

    def __init__(self, name, data, base, limits, granule_bits):
        self.name, self.data, self.base = name, data, base
        self.limits, self._granule_bits = limits, granule_bits

    def offsets(self, addresses, nbytes, alignment):
        """Into `data`, of accesses that each have `nbytes`."""
        offsets = addresses - self.base
        limits = self.limits.take(offsets >> self._granule_bits, mode="clip")
        for wrong, problem in (
            ((offsets + (nbytes - 1)).view(np.uint64) >= limits, "is outside every allocation"),
            (offsets & (alignment - 1), f"is not aligned to {alignment} bytes"),
        ):
            if np.count_nonzero(wrong):
                at = np.flatnonzero(wrong)[0]
                size = np.broadcast_to(nbytes, wrong.shape).flat[at]
                raise Fault(f"{self.name} address {addresses.flat[at]:#x} ({size} bytes) {problem}")
        return offsets

    def indices(self, addresses, dtype, count):
        """Of `count` elements at each address, which is aligned to them all: shape (count, addresses)."""
        nbytes = dtype.itemsize * count
        return self.offsets(addresses, nbytes, nbytes) // dtype.itemsize + np.arange(count)[:, None]

    def load(self, addresses, dtype, count=1):
        return self.data.view(dtype)[self.indices(addresses, dtype, count)]

    def store(self, addresses, values):
        self.data.view(values.dtype)[self.indices(addresses, values.dtype, len(values))] = values

    def view(self, address, nbytes, alignment=1):
        """The bytes themselves, not a copy."""
        if not nbytes:
            return self.data[:0]
        (offset,) = self.offsets(np.array([address]), nbytes, alignment)
        return self.data[offset : offset + nbytes]


class GlobalMemory(Space):
    """Its addresses are this process's own, so the host can reach them as it does mapped memory."""

    def __init__(self, capacity=4 << 30):
        self._pages = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._pages.madvise(mmap.MADV_DONTFORK)  # or so many of these would make later forks fail
        data = np.frombuffer(self._pages, np.uint8)
        limits = np.zeros(capacity >> _PAGE_BITS, np.uint64)
        super().__init__("global", data, data.ctypes.data, limits, _PAGE_BITS)
        self._next_page, self._freed, self.allocations = 1, defaultdict(list), {}

    def allocate(self, nbytes):
        pages = -(-nbytes >> _PAGE_BITS) + 1  # the last one is a guard
        if self._freed[pages]:
            first = self._freed[pages].pop(0)
        elif self._next_page + pages < len(self.limits):
            first, self._next_page = self._next_page, self._next_page + pages
        else:
            raise MemoryError(f"no room for {nbytes:,} bytes")
        offset = first << _PAGE_BITS
        self.limits[first : first + pages - 1] = offset + nbytes
        self.data[offset : offset + nbytes] = POISON
        self.allocations[self.base + offset] = nbytes
        return self.base + offset

    def free(self, address):
        if address not in self.allocations:
            raise Fault(f"global address {address:#x} starts no allocation")
        first, pages = (
            (address - self.base) >> _PAGE_BITS,
            -(-self.allocations.pop(address) >> _PAGE_BITS) + 1,
        )
        self.limits[first : first + pages] = 0
        self._freed[pages].append(first)

    def write(self, address, array):
        self.view(address, array.nbytes)[:] = np.ravel(array).view(np.uint8)

    def read(self, address, shape, dtype):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return self.view(address, nbytes).view(dtype).reshape(shape).copy()

    def upload(self, array):
        address = self.allocate(array.nbytes)
        self.write(address, array)
        return address


class Layout:
    """Arrays with gaps between them, each aligned as it asks and no better."""

    GRANULE_BITS = 3

    def __init__(self, start):
        self.end, self._spans = start, []

    def add(self, nbytes, alignment):
        alignment = max(alignment, 1 << self.GRANULE_BITS)
        start = -(-self.end // alignment) * alignment | alignment
        self._spans.append((start, start + nbytes))
        self.end = start + nbytes + 16
        return start

    def limits(self):
        limits = np.zeros((self.end >> self.GRANULE_BITS) + 1, np.uint64)
        for start, end in self._spans:
            limits[start >> self.GRANULE_BITS : -(-end >> self.GRANULE_BITS)] = end
        return limits


def poisoned(name, base, limits):
    """A space for the `limits` of a `Layout`."""
    data = np.full(len(limits) << Layout.GRANULE_BITS, POISON, np.uint8)
    return Space(name, data, base, limits, Layout.GRANULE_BITS)
