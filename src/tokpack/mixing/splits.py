"""Give each document its split, and tell of held-out documents that train has too."""

from collections import Counter

import numpy as np

from tokpack.core.errors import named
from tokpack.core.ledger import Ledger
from tokpack.mixing.index import Index, check_count
from tokpack.mixing.parts import split_names
from tokpack.mixing.selection import Selection

_BYTES_A_DOCUMENT = 20  # The least that selecting and sampling hold.


def assign_splits(index: Index) -> Selection:
    """That of its input, or validation by a hash."""
    check_count(len(index), _BYTES_A_DOCUMENT)
    names = split_names(index.parts)
    splits = np.empty(len(index), np.min_scalar_type(len(names)))
    for number, entry in enumerate(index.entries):
        own, part = splits[index.in_entry(number)], index.parts[entry.unit.part]
        own[:] = names.index(part.split_name(entry.unit.split))
        if (fraction := part.options.validation_fraction) and entry.unit.split == "train":
            is_held_out = entry.rows()["split_hash"] < np.uint64(fraction * 2**64)
            own[is_held_out] = names.index(part.split_name("validation"))
    selection = Selection(index, names, splits, np.zeros(len(index), np.uint8))
    by_hash = {p.split_name("validation") for p in index.parts if p.options.validation_fraction}
    for name in names:
        if name in by_hash and not selection.is_in(name).any():
            why = f"{named('validation_fraction')} held out no document, so raise it"
            selection = selection.with_finding(name, Ledger(examples={"none held out": why}))
    return selection


def leaks(index: Index, held_out: np.ndarray, is_trained: np.ndarray) -> Ledger:
    """It counts those of the documents `held_out` whose ids are also trained on."""
    if not (len(held_out) and is_trained.any()):
        return Ledger()
    hashes = index.column("ids_hash")[:, 0]
    trained = hashes[is_trained]
    trained.sort()
    found = trained.take(trained.searchsorted(hashes[held_out]), mode="clip") == hashes[held_out]
    if not found.any():
        return Ledger()
    first = index.place(int(held_out[found].min()))
    case = f"{first} has the ids of a document of train. Set {named('dedup', True)}"
    name = "documents_also_in_train"
    return Ledger(counts=Counter({name: int(found.sum())}), examples={name: case})
