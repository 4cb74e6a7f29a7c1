"""Count a corpus in constant memory, and tell what share of its tokens and documents a map covers.

Tokens are counted exactly. Whether a map covers a whole document can be told only once the map is
chosen, and reading the corpus again would double the time. So some documents are kept: those of
the lowest hashes, up to a number of tokens. The hash is of a document's ids, and it also says which
are held out. Neither choice thus depends on order, units or workers, and copies of a document are
held out together.

The map itself is chosen from every document. The held-out figures are those of a second map, chosen
by the same rules without the held-out documents and judged on them alone. They tell how the map
will do on new text, at no cost to the map itself.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from tokpack.core.ragged import Ragged
from tokpack.vocab.counts import Counts, Pairs

HELD_OUT_ONE_IN = 10
SAMPLE_TOKENS = 2**22
SHARES = ("tokens", "documents", "held_out_tokens", "held_out_documents")
# For each size, a mask of the ids that these counts choose, and the slots that had no candidate.
Choose = Callable[[list[int], Counts], Iterator[tuple[np.ndarray, int]]]


class Tally:
    """The counts of some documents, and a sample of what a map must cover in them."""

    def __init__(self, width: int) -> None:
        self.counts = Counts.zeros(width)
        # In the order of their hashes, the documents that start within `SAMPLE_TOKENS`.
        self._sample = [Ragged.from_lists([])]
        self._hashes = [np.empty(0, np.uint64)]
        self._tokens = 0
        self._max_hash = np.uint64(2**64 - 1)  # No higher hash can still get in.

    def add(self, hashes: np.ndarray, pairs: Pairs) -> None:
        self.counts.add(pairs)
        self._add_to_sample(pairs.uncopied or pairs.outputs, hashes)

    def merge(self, other: Self) -> None:
        self.counts += other.counts
        self._add_to_sample(other.sample(), other._hashes[0])

    def sample(self) -> Ragged:
        """Drop the documents that no longer fit the sample, and return the rest."""
        documents, hashes = Ragged.concat(self._sample), np.concatenate(self._hashes)
        self._sample.clear()
        order = hashes.argsort()
        ends = np.cumsum(documents.lengths[order])
        order = order[: ends.searchsorted(SAMPLE_TOKENS) + 1]
        if len(order):
            documents, hashes = documents.take(order), hashes[order]
        self._sample, self._hashes, self._tokens = [documents], [hashes], len(documents.values)
        if self._tokens >= SAMPLE_TOKENS:
            self._max_hash = hashes[-1]
        return documents

    def _add_to_sample(self, documents: Ragged, hashes: np.ndarray) -> None:
        wanted = np.flatnonzero((hashes <= self._max_hash) & (documents.lengths > 0))
        if len(wanted):
            self._sample.append(documents.take(wanted))
            self._hashes.append(hashes[wanted])
            self._tokens += len(self._sample[-1].values)
        if self._tokens > 2 * SAMPLE_TOKENS:
            self.sample()


def tally_up(batches: Iterable[Pairs], width: int) -> tuple[Tally, Tally]:
    """The tallies of all documents and of the held-out ones."""
    whole, held = Tally(width), Tally(width)
    for pairs in batches:
        outputs = pairs.outputs.with_values(np.ascontiguousarray(pairs.outputs.values, "<i4"))
        pairs = pairs._replace(outputs=outputs)
        hashes = np.array([xxh3_64_intdigest(ids.data) for ids in outputs], np.uint64)
        chosen = np.flatnonzero((hashes % np.uint64(HELD_OUT_ONE_IN) == 0) & (outputs.lengths > 0))
        if pairs.uncopied:
            # One output differs after different inputs, and a tie would leave the sample to chance.
            seeded = zip(pairs.uncopied, hashes.tolist(), strict=True)
            hashes = np.array([xxh3_64_intdigest(ids.data, h) for ids, h in seeded], np.uint64)
        whole.add(hashes, pairs)
        if len(chosen):
            held.add(hashes[chosen], pairs.take(chosen))
    for tally in (whole, held):
        tally.sample()  # This trims the tally before it is sent to another process.
    return whole, held


def measure_coverage(
    choose: Choose, other_sizes: list[int], size: int, whole: Tally, held: Tally
) -> dict[str, Any]:
    sizes = sorted({size, *other_sizes})
    sample, held_sample = whole.sample(), held.sample()
    counts, held_counts = whole.counts, held.counts
    maps, held_maps = choose(sizes, counts), choose(sizes, counts - held_counts)
    by_size = {}
    for other, (kept, _) in zip(sizes, maps, strict=True):
        unseen: tuple[float | None, ...] = (None, None)
        if 0 < held_counts.documents < counts.documents:
            unseen = _shares(next(held_maps)[0], held_counts, held_sample)
        seen = _shares(kept, counts, sample)
        by_size[other] = dict(zip(SHARES, (*seen, *unseen), strict=True))
    return {
        **by_size[size],
        "counted": {
            "tokens": int(counts.outputs.sum()),
            "documents": counts.documents,
            "held_out_tokens": int(held_counts.outputs.sum()),
            "held_out_documents": held_counts.documents,
        },
        "sampled": {"documents": len(sample), "held_out_documents": len(held_sample)},
        "by_size": [{"size": other, **shares} for other, shares in by_size.items()],
    }


def _shares(kept: np.ndarray, counts: Counts, documents: Ragged) -> tuple[float, float]:
    # A tokenizer may have added tokens past the end of the model's head.
    kept = np.pad(kept, (0, len(counts.outputs) - len(kept)))
    is_there = np.append(kept, True).take(documents.values)  # `COPIED` indexes the last.
    is_covered = np.logical_and.reduceat(is_there, documents.offsets[:-1])
    covered = np.where(kept, counts.outputs, counts.copied).sum()
    return float(covered / counts.outputs.sum()), float(is_covered.mean())
