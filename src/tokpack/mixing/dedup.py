"""Deduplication. Documents with equal ids stay in one split, and there once for each set of labels.

That split is the first one's, where a document of another split comes before all of train's.
In a stable sample no position may matter, so the smallest part comes first, and then the least hash.
"""

from collections import Counter

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.mixing.index import Index
from tokpack.mixing.order import smallest_first
from tokpack.mixing.selection import Selection

# Copies are sought among a sixteenth of the hashes at a time, which keeps the sort's memory small.
_BUCKETS = 16
_ONLY_AS_IDS = "duplicates_only_as_ids"


def skip_duplicates(selection: Selection, is_stable: bool) -> Selection:
    if not len(pairs := _copy_pairs(selection, is_stable)):
        return selection
    labels = selection.index.column("labels_hash")[pairs]
    may_stay = np.flatnonzero((np.ptp(labels, 1) > 0) & (np.ptp(selection.splits[pairs], 1) == 0))
    variants = pairs[may_stay, 1].astype(np.uint64) << np.uint64(32) | labels[may_stay, 0]
    pairs = np.delete(pairs, may_stay[np.unique(variants, return_index=True)[1]], 0)
    unlike = pairs[np.ptp(selection.index.column("content_hash")[pairs], 1) > 0]
    for number, split in enumerate(selection.split_names):
        if len(own := unlike[selection.splits[unlike[:, 0]] == number]):
            case = _equal_only_as_ids(selection.index, *own[own[:, 0].argmin()].tolist())
            counts = Counter({_ONLY_AS_IDS: len(own)})
            finding = Ledger(counts=counts, examples={_ONLY_AS_IDS: case})
            selection = selection.with_finding(split, finding)
    return selection.skipping(pairs[:, 0], "duplicate")


def _equal_only_as_ids(index: Index, skipped: int, kept: int) -> str:
    entry, _, _ = index.locate(skipped)
    cause = (
        "The template may leave out what differs, or the tokenizer lack its characters"
        if entry.part.encoding.HAS_LABELS
        else "The tokenizer may lack its characters"
    )
    return f"{index.place(skipped)} has the ids of {index.place(kept)}, but another text. {cause}"


def _copy_pairs(selection: Selection, is_stable: bool) -> np.ndarray:
    """Of the documents in use, each whose ids came before, paired with the first that has them."""
    ties = _stable_ranks(selection) if is_stable else []
    hashes, is_train = selection.index.column("ids_hash"), selection.is_in("train")
    buckets, pairs = hashes[:, 1].astype(np.uint8) % _BUCKETS, []
    buckets[selection.skips > 0] = _BUCKETS
    for bucket in range(_BUCKETS):
        numbers = np.flatnonzero(buckets == bucket).astype(np.uint32)
        # The sort is stable, so equal keys stay in the order of the parts.
        keys = [key[numbers] for key in (*ties, is_train)]
        numbers = numbers[np.lexsort((*keys, *hashes[numbers].T))]
        ordered, is_first = hashes[numbers], np.ones(len(numbers), bool)
        is_first[1:] = (ordered[1:] != ordered[:-1]).any(1)
        firsts = numbers[is_first][is_first.cumsum() - 1]
        pairs.append(np.stack([numbers, firsts], 1)[~is_first])
    return np.concatenate(pairs)


def _stable_ranks(selection: Selection) -> list[np.ndarray]:
    """Keys to sort documents by, of which the last counts most."""
    index, hashes = selection.index, selection.index.column("content_hash")
    parts = [index.in_part(number) for number in range(len(index.parts))]
    pools = [own.start + np.flatnonzero(selection.skips[own] == 0) for own in parts]
    order = smallest_first(list(zip(index.parts, pools, strict=True)), hashes)
    ranks = np.argsort(order).astype(np.min_scalar_type(len(parts)))
    return [hashes.astype(np.uint32), np.repeat(ranks, [own.stop - own.start for own in parts])]
