"""LLVM IR to machine code in this process, by way of the disk cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import count
from typing import Any
from weakref import proxy

import llvmlite
import llvmlite.binding as llvm

from graphc.backends import disk_cache
from graphc.backends.llvm.entry import enters_llvm
from graphc.backends.llvm.host import Host, this_host
from graphc.backends.llvm.printer import Printer
from graphc.codegen.loop_ir import Function
from graphc.system.native import LINKING, pinned_functions
from graphc.weak import WeakValues, when_freed

_library_numbers = count()
_LIBRARIES_FOR_EACH_ENGINE = 64
# Any thread may drop a library at any time, but only a function that `enters_llvm` may unload it.
_dropped: list[Any] = []


class Library:
    """Loaded code. After the last reference to this has gone, the next load unloads it."""

    def __init__(self, text: str, key: str, exports: Sequence[str], imports: Mapping[str, Library]) -> None:
        while _dropped:
            _dropped.pop()
        self.text, self._exports, self._imports = text, exports, imports
        code = disk_cache.read(key)
        self._unreported = code is None
        if code is None:
            code = target_machine(this_host()).emit_object(parse(text, this_host()))
            disk_cache.write(key, code)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, library in imports.items():
            builder.import_symbol(name, library.address(name))
        for name, address in pinned_functions(text).items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        number = next(_library_numbers)
        linked = builder.link(_engine(number // _LIBRARIES_FOR_EACH_ENGINE), f"library{number}")
        # The collector may free this long after it has called back, so this does not own the code.
        self._addresses, self._linked = {name: int(linked[name]) for name in exports}, proxy(linked)
        when_freed(self, _dropped.append, linked)

    def __reduce__(self) -> tuple[object, ...]:
        return load_text, (self.text, self._exports, self._imports)

    def address(self, name: str) -> int:
        return self._addresses[name]

    def claim(self) -> bool:
        """True, for the first to ask, if this or something that it calls had to be compiled."""
        unreported, self._unreported = self._unreported, False
        return any([unreported, *(library.claim() for library in self._imports.values())])

    def keep_forever(self) -> None:
        """For code that threads may still be running while the interpreter shuts down."""
        self._linked.detach()


_loaded: WeakValues[str, Library] = WeakValues()


@cache
def target_machine(host: Host) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(host.triple)
    return target.create_target_machine(
        host.cpu, host.features, opt=2, reloc=LINKING.relocations, codemodel=LINKING.code_model, jit=True
    )


@lru_cache(maxsize=1)
def _engine(generation: int) -> Any:
    """An engine keeps some kilobytes for each library that it has ever linked, so it serves only a few.

    Its libraries keep it alive.
    """
    target_machine(this_host())
    return llvm.create_lljit_compiler(use_jit_link=LINKING.jit_link)


def parse(text: str, host: Host) -> Any:
    # A context of its own, since a shared one would keep every type and constant for ever.
    layout = f'target datalayout = "{target_machine(host).target_data}"\ntarget triple = "{host.triple}"\n'
    module = llvm.parse_assembly(layout + text, llvm.create_context())
    module.verify()
    return module


@enters_llvm
def load_text(text: str, exports: Sequence[str], imports: Mapping[str, Library] | None = None) -> Library:
    key = disk_cache.key_for(llvmlite.__version__, str(llvm.llvm_version_info), repr(this_host()), text)
    # The same text may call microkernels of the same names with other bodies.
    identity = disk_cache.key_for(key, *(str(id(library)) for library in (imports or {}).values()))
    library = _loaded.get(identity)
    if library is None:
        library = _loaded[identity] = Library(text, key, exports, imports or {})
    return library


@cache
def _load_microkernel(microkernel: Function) -> Library:
    return load(microkernel)


def load(function: Function) -> Library:
    printer = Printer(function)
    return load_text(
        printer.text,
        [function.name],
        {name: _load_microkernel(callee) for name, callee in printer.callees.items()},
    )
