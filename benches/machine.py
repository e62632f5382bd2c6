"""This machine's limits, each the best of many tries: float32 multiply-adds and memory bandwidth."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from numpy.typing import NDArray

from graphc.backends.llvm import jit
from graphc.backends.llvm.host import this_host

_BUFFER_BYTES = 2**29  # far beyond any cache
_LINE = 64  # bytes
_STREAMS = (1, 2, 4, 8)  # places that one thread reads at once
_PREFETCHES = (0, 1024)  # bytes ahead; 0 leaves it to the hardware
_FLOPS = 2**32  # for each thread in one try: some tens of milliseconds

Loop = Callable[[int, int, int], None]  # (source address, target address, count)


def _loop(vector: str, sums: int, body: str, step: int) -> Loop:
    """Native code that runs `body` for %i from 0 to the count. It turns each %sumN into %nextN."""
    each = range(sums)
    starts = (
        f"%from{n} = getelementptr {vector}, ptr %source, i64 {n}\n%first{n} = load {vector}, ptr %from{n}"
        for n in each
    )
    lines = (
        "define void @loop(ptr %source, ptr %target, i64 %count) {\nentry:",
        *starts,
        "br label %body\nbody:\n%i = phi i64 [0, %entry], [%j, %body]",
        *(f"%sum{n} = phi {vector} [%first{n}, %entry], [%next{n}, %body]" for n in each),
        body,
        f"%j = add i64 %i, {step}\n%more = icmp ult i64 %j, %count",
        "br i1 %more, label %body, label %end\nend:",
        *(f"store volatile {vector} %next{n}, ptr %target" for n in each),
        "ret void\n}\n!0 = !{i32 1}",
    )
    library = jit.load_text("\n".join(lines), ["loop"])
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    loop = signature(library.address("loop"))  # ctypes releases the GIL around it
    loop.library = library  # which keeps the code loaded
    return loop


def _best_seconds(work: Callable[[int], None], threads: int, tries: int) -> float:
    """From the first thread's start to the last one's end, with each running `work(its number)`."""
    together = threading.Barrier(threads)

    def span(number: int) -> tuple[float, float]:
        together.wait()
        begin = time.perf_counter()
        work(number)
        return begin, time.perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        spans = [np.array(list(pool.map(span, range(threads)))) for _ in range(tries)]
    return min(float(found.max() - found.min()) for found in spans)


def _buffer(size: int) -> NDArray[np.uint8]:
    """On huge pages where there are any, and written, since untouched pages all share one page of zeros."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    array.view(np.float32).fill(1e-3)
    return array


def multiply_adds() -> Callable[[int], None]:
    """A loop that does a given number of operations, at two for each multiply-add, and touches no memory."""
    host = this_host()
    lanes, sums = host.vector_bytes // 4, host.tile_rows * host.tile_vectors  # enough to hide the latency
    vector = f"<{lanes} x float>"
    multiply_add = f"call {vector} @llvm.fmuladd.v{lanes}f32({vector} %first0, {vector} %first0, {vector}"
    loop = _loop(vector, sums, "\n".join(f"%next{n} = {multiply_add} %sum{n})" for n in range(sums)), step=1)
    memory = _buffer(mmap.PAGESIZE)
    return lambda flops: loop(memory.ctypes.data, memory[-_LINE:].ctypes.data, flops // (2 * lanes * sums))


def multiply_add_peak(threads: int, tries: int = 20) -> float:
    """Float32 operations a second."""
    loop = multiply_adds()
    return _FLOPS * threads / _best_seconds(lambda _: loop(_FLOPS), threads, tries)


def _stream(streams: int, prefetch: int, store: str | None) -> Loop:
    """Reads `streams` neighbouring runs of `count` bytes side by side; copies them if `store` is not None."""
    vector, lines = f"<{_LINE // 4} x i32>", []
    for n in range(streams):
        lines += (
            f"%start{n} = mul i64 %count, {n}\n%at{n} = add i64 %start{n}, %i",
            f"%here{n} = getelementptr i8, ptr %source, i64 %at{n}\n%line{n} = load {vector}, ptr %here{n}",
        )
        if prefetch:
            lines += (
                f"%soon{n} = getelementptr i8, ptr %here{n}, i64 {prefetch}",
                f"call void @llvm.prefetch.p0(ptr %soon{n}, i32 0, i32 3, i32 1)",
            )
        if store is None:
            lines.append(f"%next{n} = add {vector} %sum{n}, %line{n}")
        else:
            lines.append(f"%there{n} = getelementptr i8, ptr %target, i64 %at{n}")
            lines.append(f"store {vector} %line{n}, ptr %there{n}{store}")
    return _loop(vector, streams if store is None else 0, "\n".join(lines), step=_LINE)


def _bandwidth(threads: int, stores: tuple[str | None, ...], size: int, tries: int) -> float:
    """Bytes read a second, by the fastest of the ways to read them."""
    source, target = _buffer(size), _buffer(size if stores != (None,) else mmap.PAGESIZE)
    rates = []
    for streams, prefetch, store in product(_STREAMS, _PREFETCHES, stores):
        loop = _stream(streams, prefetch, store)
        # Streams that lie a power of two apart would compete for the same cache sets.
        count = size // (threads * streams) // _LINE * _LINE - 9 * _LINE

        def work(number: int, loop: Loop = loop, count: int = count, share: int = count * streams) -> None:
            offset = number * share
            loop(source.ctypes.data + offset, target.ctypes.data + offset * (len(target) == size), count)

        rates.append(count * streams * threads / _best_seconds(work, threads, tries))
    return max(rates)


def read_bandwidth(threads: int, size: int = _BUFFER_BYTES, tries: int = 5) -> float:
    """Bytes a second that `threads` threads can read from a buffer of `size` bytes."""
    return _bandwidth(threads, (None,), size, tries)


def copy_bandwidth(threads: int, size: int = _BUFFER_BYTES // 2, tries: int = 3) -> float:
    """Bytes a second, counting those read and those written, with stores through the cache or past it."""
    return 2 * _bandwidth(threads, ("", ", !nontemporal !0"), size, tries)


if __name__ == "__main__":
    import harness

    def show(options):
        table = harness.table("limits", "threads", "multiply-add GFLOP/s", "read GB/s", "copy GB/s")
        for threads in sorted({1, options.threads}):
            rates = (limit(threads) for limit in (multiply_add_peak, read_bandwidth, copy_bandwidth))
            table.add_row(str(threads), *(f"{rate / 1e9:.1f}" for rate in rates))
        harness.console.print(table)

    harness.start(show, harness.parser(__doc__), peers_here=False)
