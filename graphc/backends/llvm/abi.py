"""The memory that Python shares with the walker. Both sides take its layout from here; all words are int64.

A launch table is a `Header`, a `Row` for each launch, and then the launches' arguments. It depends only on
the sizes. What changes from run to run is in a second array, the `bases`.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

from graphc.codegen.loop_ir import Value

Word = TypeVar("Word")
Index = TypeVar("Index", int, Value)
Record = TypeVar("Record", bound=NamedTuple)

KERNEL = "kernel"  # the symbol of every kernel

# The bases start with these. Then come the checks' results, the results' addresses and the arguments'.
(
    ARENA,  # its address; it starts with every thread's scratch
    CHECKS,  # the address of the checks' results, which the walker fills in
    NEXT_LAUNCH,  # where the walker starts, and where it has got to when it returns
    END_LAUNCH,  # the launch that it stops before
    LOOP,  # the address of a `Loop`, or 0 to run the launches once
    FIRST_CHECK,
) = range(6)


class Header(NamedTuple, Generic[Word]):
    pool: Word  # the address of the thread pool's shared state
    first_write: Word  # the first launch that writes state, or else the number of launches
    checks: Word  # how many there are
    threads: Word
    scratch_bytes: Word  # for each thread


class Row(NamedTuple, Generic[Word]):
    kernel: Word  # its address
    tasks: Word  # how many times it is called
    arguments: Word  # how many words after the row's start they begin


class Loop(NamedTuple, Generic[Word]):
    """Its `Move`s follow it."""

    rounds: Word  # that are left
    condition: Word  # the base that points to a bool which must stay true, or 0
    moves: Word


class Move(NamedTuple, Generic[Word]):
    """After each round, `bases[target] = (bases[source] + step) ^ toggle`."""

    target: Word
    source: Word
    step: Word  # to the next row
    toggle: Word  # between a carry's two buffers


def row_offset(launch: Index) -> Index:
    """In words from the table's start."""
    return launch * len(Row._fields) + len(Header._fields)


def load_record(record: type[Record], pointer: Value) -> Record:
    return record._make(pointer.builder.load(pointer, at) for at in range(len(record._fields)))


def store_record(pointer: Value, record: tuple[Value, ...]) -> None:
    for at, word in enumerate(record):
        pointer.builder.store(pointer, at, word)
