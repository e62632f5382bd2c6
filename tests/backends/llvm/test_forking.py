"""A child that is forked while another thread is inside LLVM would wait for that thread for ever."""

import gc as collector
import traceback

from llvmlite.binding import ffi

import graphc as gc
from graphc.backends.llvm import device, entry
from graphc.runtime.compilation import compiled


def test_llvm_is_entered_only_under_the_lock_that_a_fork_waits_for():
    def compile_and_drop(size):
        assert gc.compile(gc.arange(size).sum())() == size * (size - 1) // 2
        compiled.cache_clear()
        device._compile.cache_clear()
        collector.collect()

    def entered():
        entries.append(None if entry.lock._is_owned() else "".join(traceback.format_stack(limit=8)))

    entries, callbacks = [], (entered, lambda: None)
    compile_and_drop(7001)
    ffi.register_lock_callback(*callbacks)
    try:
        for size in (7002, 7003):
            compile_and_drop(size)
    finally:
        ffi.unregister_lock_callback(*callbacks)
    assert set(entries) == {None}
