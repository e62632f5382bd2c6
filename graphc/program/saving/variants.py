"""A program's variants in its file: further documents, whose leaves are mostly those of the first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from graphc.ir.dtypes import Array
from graphc.program.definition import Definition
from graphc.program.saving import fields
from graphc.program.saving.reading import definition_of
from graphc.program.saving.writing import document_of
from graphc.tensors.storage import Storage


def parts_of(document: object) -> tuple[str, ...]:
    has_sizes = isinstance(document, dict) and "sizes" in document
    return ("formulas", "places", "nodes", "outputs", "updates", *["sizes"] * has_sizes)


def documents_of(variants: Iterable[Definition], storages: dict[str, Storage]) -> list[Any]:
    """Each with the names of its leaves among `storages`, which gains those that it lacks."""
    names, found = {storage: name for name, storage in storages.items()}, []
    for at, variant in enumerate(variants):
        document, own = document_of(variant)
        leaves = {number: names.setdefault(storage, f"{at}.{number}") for number, storage in own.items()}
        found.append([document, list(map(list, leaves.items()))])
    storages.update({name: storage for storage, name in names.items()})
    return found


def definitions_of(
    document: Mapping[str, Any], variants: object, arrays: Mapping[str, Array | Storage]
) -> list[Definition]:
    """The program's own, and then its variants'."""
    made: dict[str, Storage] = {}
    found = [definition_of(document, arrays, made)]
    shared = {**arrays, **made}
    for own, pairs in (fields.items(variant, 2) for variant in fields.items(variants)):
        leaves = {
            fields.text(a): fields.text(b) for a, b in (fields.items(x, 2) for x in fields.items(pairs))
        }
        made = {}
        found.append(
            definition_of(
                fields.record(own, parts_of(own)),
                {at: shared[name] for at, name in leaves.items() if name in shared},
                made,
            )
        )
        shared |= {leaves[at]: storage for at, storage in made.items() if at in leaves}
        fields.expect(found[-1].names == found[0].names, "a variant has other outputs than the program")
    return found
