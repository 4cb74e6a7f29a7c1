"""How often earlier stages trained on each document, and the stretches of those that they saw in part.

    counts    0 0 0 1 1 0 0 2 2     of one document's tokens
    pass 0    x x x     x x         a pass takes the tokens that were seen at most that often
    pass 1    x x x x x x x
    pass 2    x x x x x x x x x     from here on, the whole document

What a pass takes of such a document is drawn as one item, so that it is read once. Items are numbered
on from the documents.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import ranges


class Runs(NamedTuple):
    """Consecutive tokens that were seen equally often, in order. They cover their documents."""

    documents: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    counts: np.ndarray

    def only(self, mask: np.ndarray) -> "Runs":
        return Runs(*(column[mask] for column in self))


@dataclass(frozen=True)
class Seen:
    counts: np.ndarray  # For each document of the index, that of its most seen token.
    runs: Runs  # Those of the partly seen texts.
    ledger: Ledger  # What cannot be drawn although it is unseen.
    owners: np.ndarray  # Each item's document.
    passes: np.ndarray  # The pass that each item is for.
    edges: np.ndarray  # Each item's first stretch, and then the number of stretches.
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray, runs: Runs, ledger: Ledger) -> Self:
        found = [np.empty((4, 0), np.uint32)]
        for number in range(runs.counts.min(initial=2**16), counts[runs.documents].max(initial=0)):
            own = runs.only((runs.counts <= number) & (counts[runs.documents] > number))
            is_apart = (np.diff(own.documents) > 0) | (own.starts[1:] > own.stops[:-1])
            opens, ends = (
                np.insert(is_apart, at, True)[: len(own.starts)] for at in (0, len(is_apart))
            )
            columns = own.documents[opens], np.full(opens.sum(), number), own.starts[opens]
            found.append(np.stack([*columns, own.stops[ends]]).astype(np.uint32))
        documents, passes, starts, stops = np.concatenate(found, 1)
        is_new = (documents[1:] != documents[:-1]) | (passes[1:] != passes[:-1])
        firsts = np.flatnonzero(np.append(len(documents) > 0, is_new))
        edges = np.append(firsts, len(documents))
        return cls(counts, runs, ledger, documents[firsts], passes[firsts], edges, starts, stops)

    def documents_of(self, drawn: np.ndarray) -> np.ndarray:
        """The same numbers, with each item's document for its own."""
        if not len(self.owners):
            return drawn
        is_item, documents = drawn >= len(self.counts), drawn.copy()
        documents[is_item] = self.owners[drawn[is_item] - len(self.counts)]
        return documents

    def in_pass(self, documents: np.ndarray, part: slice, number: int) -> np.ndarray:
        """What a pass takes of a part's documents, in their order."""
        whole = documents[self.counts[documents] <= number]
        is_own = (self.passes == number) & (self.owners >= part.start) & (self.owners < part.stop)
        items = (np.flatnonzero(is_own) + len(self.counts)).astype(np.uint32)
        return np.insert(whole, whole.searchsorted(self.owners[is_own]), items)

    def tokens_by_count(self, documents: np.ndarray, part: slice, tokens: np.ndarray) -> list[int]:
        """The tokens of a part's documents that were never seen, those seen once, and so on."""
        totals = np.bincount(self.counts[documents], tokens[documents], 1).astype(np.int64)
        runs = self.runs.only(
            (self.runs.documents >= part.start) & (self.runs.documents < part.stop)
        )
        np.subtract.at(totals, self.counts[runs.documents], runs.stops - runs.starts)
        np.add.at(totals, runs.counts, runs.stops - runs.starts)
        return totals.tolist()

    def tokens_seen_in(self, drawn: np.ndarray, tokens: np.ndarray) -> int:
        documents, unseen = self.documents_of(drawn), self.runs.only(self.runs.counts == 0)
        is_seen = self.counts[documents] > 0
        ordered = np.sort(documents[is_seen])
        draws = ordered.searchsorted(unseen.documents, "right") - ordered.searchsorted(
            unseen.documents
        )
        return int(
            tokens[drawn[is_seen]].sum(dtype=np.int64) - draws @ (unseen.stops - unseen.starts)
        )

    def stretches_in(self, drawn: np.ndarray) -> np.ndarray:
        """The number of stretches in each of the items among these."""
        return np.diff(self.edges)[drawn[drawn >= len(self.counts)] - len(self.counts)]

    def expanded(self, drawn: np.ndarray) -> dict[str, np.ndarray]:
        """The `number`, `offset` and `stop` of each stretch. A whole document has no stop of its own."""
        is_item, sizes = drawn >= len(self.counts), np.ones(len(drawn), np.int64)
        sizes[is_item] = own = self.stretches_in(drawn)
        firsts = self.edges[drawn[is_item] - len(self.counts)]
        stretches = ranges(firsts, own)
        starts, stops = (np.full(sizes.sum(), value, np.uint32) for value in (0, 2**32 - 1))
        is_stretch = np.repeat(is_item, sizes)
        starts[is_stretch], stops[is_stretch] = self.starts[stretches], self.stops[stretches]
        return {
            "number": np.repeat(self.documents_of(drawn), sizes),
            "offset": starts,
            "stop": stops,
        }
