"""What the earlier stages of a run did with each document, which is known by a hash of its content."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

_STEP = 2**18  # Hashes that are looked up at a time.


@dataclass(frozen=True)
class Tally:
    """Distinct hashes in order, and how often each came."""

    hashes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, hashes: np.ndarray, counts: np.ndarray) -> Self:
        order = np.argsort(hashes)
        hashes, counts = hashes[order], counts[order]
        del order
        firsts = np.flatnonzero(np.append(len(hashes) > 0, hashes[1:] != hashes[:-1]))
        return cls(hashes[firsts], np.add.reduceat(counts, firsts, dtype=np.uint32))

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        if len(tallies) == 1:
            return tallies[0]
        hashes, counts = zip(*((tally.hashes, tally.counts) for tally in tallies), strict=True)
        return cls.of(np.concatenate(hashes), np.concatenate(counts))

    def places(self, hashes: np.ndarray) -> np.ndarray:
        """Where it has each of these, or else its length."""
        found = np.full(len(hashes), len(self.hashes), np.uint32)
        for first in range(0, len(hashes) if len(self.hashes) else 0, _STEP):
            some = hashes[first : first + _STEP]
            places = self.hashes.searchsorted(some)
            is_there = self.hashes.take(places, mode="clip") == some
            found[first : first + _STEP][is_there] = places[is_there]
        return found

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return self.places(hashes) < len(self.hashes)

    def shared_out(self, hashes: np.ndarray) -> np.ndarray:
        """Each one's count. Copies among `hashes` divide theirs, and round up."""
        places, copies = self.places(hashes), np.zeros(len(self.hashes) + 1, np.uint32)
        np.add.at(copies, places, np.uint32(1))
        each = (np.append(self.counts, np.uint32(0)) + copies - 1) // np.maximum(copies, 1)
        return np.minimum(each, 2**16 - 1).astype(np.uint16)[places]


@dataclass(frozen=True)
class History:
    trained: Tally
    held_out: Tally

    @classmethod
    def total(cls, histories: Sequence["History"]) -> Self:
        return cls(
            Tally.total([history.trained for history in histories]),
            Tally.total([history.held_out for history in histories]),
        )
