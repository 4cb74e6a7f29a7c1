"""Decide what becomes of each document in the token cache: its split, or why it is skipped."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError
from tokpack.mixing.cache.entries import INDEX
from tokpack.mixing.cache.fill import TokenCache
from tokpack.packing.packing import Packing

# A document's fate is 0 if it is used, or else one more than the index of its reason.
REASONS = ("duplicate", "contaminated")
_DUPLICATE, _CONTAMINATED = 1, 2
# Copies are sought among a sixteenth of the hashes at a time, which keeps the sort's memory small.
_BUCKETS = 16


@dataclass(frozen=True)
class Chosen:
    """Each array has a value for every document."""

    names: list[str]  # Of the splits.
    splits: np.ndarray
    fates: np.ndarray
    tokens: np.ndarray  # Those that would reach a row.
    matched: Counter[int]  # Skipped documents, by the evaluation string that they matched.
    # The duplicates whose text is not that of the document that stays, each with that one.
    unlike: np.ndarray


def choose(cache: TokenCache, packing: Packing, dedup: bool, fraction: float | None) -> Chosen:
    names = list(dict.fromkeys([*cache.runs, *(["validation"] if fraction else [])]))
    count = sum(len(entry.documents) for entry in cache.entries)
    check_count(count, 26 if dedup else 20)
    splits, fates = np.empty(count, np.min_scalar_type(len(names))), np.zeros(count, np.uint8)
    tokens = np.empty(count, np.uint32)
    for entry in cache.entries:
        index, own = cache.index(entry), slice(entry.documents.start, entry.documents.stop)
        tokens[own] = packing.kept_tokens(index["length"], index["first_label"])
        splits[own] = names.index(entry.run.split)
        if fraction and entry.run.split == "train":
            splits[own][index["side"] < np.uint64(fraction * 2**64)] = names.index("validation")
    train = names.index("train") if "train" in names else len(names)
    unlike = _mark_copies(cache, splits, train, fates) if dedup else np.empty((0, 2), np.uint32)
    matched: Counter[int] = Counter()
    for entry in cache.entries if cache.evaluation else []:
        if entry.run.split == "train":
            found = cache.matches(entry)
            numbers = found["document"] + entry.documents.start
            counts = (splits[numbers] == train) & (fates[numbers] == 0)
            fates[numbers[counts]] = _CONTAMINATED
            matched.update(found["string"][counts].tolist())
    return Chosen(names, splits, fates, tokens, matched, unlike)


def check_count(documents: float, bytes_each: int) -> None:
    """Refuse at once a plan that is sure to fail."""
    remedy = "Build several folders, each from a share of the files or with fewer repeats."
    if documents > limits.MIXED_DOCUMENTS:
        raise TokpackError(
            f"{round(documents):,} documents are more than the {limits.MIXED_DOCUMENTS:,} that can "
            f"be mixed at once. {remedy}"
        )
    if (needed := documents * bytes_each) > (allowed := limits.memory()):
        raise TokpackError(
            f"To plan {round(documents):,} documents, repeats included, takes about "
            f"{needed / 1e9:,.1f} GB of memory, and this process may have {allowed / 1e9:,.1f} GB. "
            f"{remedy}"
        )


def _mark_copies(
    cache: TokenCache, splits: np.ndarray, train: int, fates: np.ndarray
) -> np.ndarray:
    """Documents with equal ids stay in one split, and there the first with each set of labels.

    That split is the first one's, where one of another split comes before all of train's.
    """

    def column(name: str, numbers: np.ndarray | None = None) -> np.ndarray:
        found = np.empty(len(splits), INDEX[name])
        for entry in cache.entries:
            found[entry.documents.start : entry.documents.stop] = cache.index(entry)[name]
        return found if numbers is None else found[numbers]

    hashes, groups = column("ids_hash"), [np.empty((0, 2), np.uint32)]
    buckets = hashes[:, 1].astype(np.uint8) % _BUCKETS
    for bucket in range(_BUCKETS):
        numbers = np.flatnonzero(buckets == bucket).astype(np.uint32)
        # The sort is stable, so equal keys stay in the order of the parts.
        numbers = numbers[np.lexsort((splits[numbers] == train, *hashes[numbers].T))]
        ordered, is_first = hashes[numbers], np.ones(len(numbers), bool)
        is_first[1:] = (ordered[1:] != ordered[:-1]).any(1)
        firsts = numbers[is_first][is_first.cumsum() - 1]
        groups.append(np.stack([numbers, firsts], 1)[~is_first])
    del hashes, buckets
    pairs = np.concatenate(groups)
    if not len(pairs):
        return pairs
    labels = column("labels_hash", pairs)
    may_stay = np.flatnonzero((labels[:, 0] != labels[:, 1]) & (np.ptp(splits[pairs], 1) == 0))
    keys = pairs[may_stay, 1].astype(np.uint64) << np.uint64(32) | labels[may_stay, 0]
    pairs = np.delete(pairs, may_stay[np.unique(keys, return_index=True)[1]], 0)
    fates[pairs[:, 0]] = _DUPLICATE
    return pairs[np.ptp(column("side", pairs), 1) > 0]
