"""Give each document its split, and tell of held-out documents that train has too."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tokpack.core.errors import named
from tokpack.core.ledger import Ledger
from tokpack.mixing.index import Index, check_count
from tokpack.mixing.order import is_among, repeats_in
from tokpack.mixing.parts import split_names
from tokpack.mixing.selection import Selection

_BYTES_A_DOCUMENT = 20  # The least that selecting and sampling hold.


def assign_splits(index: Index) -> Selection:
    """Give each document the split of its input, or validation if its hash says so."""
    check_count(len(index), _BYTES_A_DOCUMENT)
    numbers = {name: number for number, name in enumerate(split_names(index.parts))}
    splits = np.empty(len(index), np.min_scalar_type(len(numbers)))
    parted, filled = set[str](), set[str]()
    for number, entry in enumerate(index.entries):
        own, part = splits[index.in_entry(number)], index.parts[entry.unit.part]
        own[:] = numbers[name := part.split_name(entry.unit.split)]
        filled |= {name} if len(own) else set()
        if (fraction := part.options.validation_fraction) and name == "train" and len(own):
            is_held_out = entry.rows()["split_hash"] < np.uint64(fraction * 2**64)
            own[is_held_out] = numbers[name := part.split_name("validation")]
            (filled if is_held_out.any() else parted).add(name)
    why = f"{named('validation_fraction')} held out no document, so raise it"
    findings = tuple((name, Ledger(examples={"none held out": why})) for name in parted - filled)
    return Selection(index, list(numbers), splits, np.zeros(len(index), np.uint8), (), findings)


def leaks(
    index: Index, held_out: Mapping[str, np.ndarray], is_trained: np.ndarray
) -> dict[str, Ledger]:
    """For each split that has any, a count of its documents whose ids are also trained on."""
    if not (held_out and is_trained.any()):
        return {}
    hashes, ledgers = index.column("ids_hash")[:, 0], {}
    trained = hashes[is_trained]
    trained.sort()
    for split, documents in held_out.items():
        if len(found := documents[is_among(trained, hashes[documents])]):
            first, name = index.place(int(found.min())), "documents_also_in_train"
            case = f"{first} has the ids of a document of train. Set {named('dedup', True)}"
            ledgers[split] = Ledger(counts=Counter({name: len(found)}), examples={name: case})
    return ledgers


def repeats_across_parts(index: Index, is_trained: np.ndarray) -> Ledger:
    """A count of the trained documents that an earlier part gives too."""
    hashes, name = index.column("bare_ids_hash"), "documents_repeated_across_parts"
    parts = map(index.in_part, range(len(index.parts)))
    hashes = np.concatenate([np.unique(hashes[own][is_trained[own]]) for own in parts])
    if not (count := len(repeats_in(hashes))):
        return Ledger()
    case = f"several parts have the same document. To train on it once, set {named('dedup', True)}"
    return Ledger(counts=Counter({name: count}), examples={name: case})
