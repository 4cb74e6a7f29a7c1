"""What the earlier stages of a run did with each document, which is known by a hash of its content."""

from collections.abc import Callable, Sequence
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
        """It sorts `hashes` in place."""
        counts = counts[np.argsort(hashes)]
        hashes.sort()
        firsts = np.flatnonzero(np.append(len(hashes) > 0, hashes[1:] != hashes[:-1]))
        counts = np.add.reduceat(counts, firsts, dtype=np.uint32)
        return cls(hashes[firsts], counts)

    def plus(self, other: "Tally") -> "Tally":
        if not len(self.hashes):
            return other
        places = self.places(other.hashes)
        is_new, counts = places == len(self.hashes), self.counts.copy()
        counts[places[~is_new]] += other.counts[~is_new]
        del places
        places = self.hashes.searchsorted(other.hashes[is_new])
        counts = np.insert(counts, places, other.counts[is_new])
        return Tally(np.insert(self.hashes, places, other.hashes[is_new]), counts)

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
class Drawn:
    """How often one stage put each of its documents into rows. Their hashes stay in the token cache."""

    read_hashes: Callable[[], np.ndarray]
    trained: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True)
class History:
    trained: Tally
    held_out: Tally

    @classmethod
    def total(cls, stages: Sequence[Drawn]) -> Self:
        """One stage is added at a time, so that many need little more memory than one."""
        trained = held_out = Tally(np.empty(0, np.uint64), np.empty(0, np.uint32))
        for stage in stages:
            trained = trained.plus(_tally(stage, stage.trained))
            held_out = held_out.plus(_tally(stage, stage.held_out))
        return cls(trained, held_out)


def _tally(stage: Drawn, counts: np.ndarray) -> Tally:
    return Tally.of(stage.read_hashes()[counts > 0], counts[counts > 0])
