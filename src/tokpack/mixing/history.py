"""What the earlier stages of a run did with each document, which is known by a hash of its content.

A conversation's samples have one content, so it counts as often as the most drawn of them. Where a run
reads both text and tokens, documents are known by their ids too.
"""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np

from tokpack.mixing.index import Index
from tokpack.sources.source import Source

_STEP = 2**18  # Hashes that are looked up at a time.


@dataclass(frozen=True)
class Tally:
    """Distinct hashes in order, and how often each came."""

    hashes: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, hashes: np.ndarray, counts: np.ndarray) -> Self:
        """Add up the counts of equal hashes. This sorts `hashes` in place."""
        counts = counts[np.argsort(hashes)]
        hashes.sort()
        firsts = np.flatnonzero(np.append(len(hashes) > 0, hashes[1:] != hashes[:-1]))
        counts = np.add.reduceat(counts, firsts, dtype=np.uint32)
        return cls(hashes[firsts], counts)

    def plus(self, other: "Tally") -> "Tally":
        if not len(self.hashes):
            return other
        slots = self.slots(other.hashes)
        is_new, counts = slots == len(self.hashes), self.counts.copy()
        counts[slots[~is_new]] += other.counts[~is_new]
        del slots
        slots = self.hashes.searchsorted(other.hashes[is_new])
        counts = np.insert(counts, slots, other.counts[is_new])
        return Tally(np.insert(self.hashes, slots, other.hashes[is_new]), counts)

    def slots(self, hashes: np.ndarray) -> np.ndarray:
        """The index of each of these hashes, or the number of hashes for one that is missing."""
        found = np.full(len(hashes), len(self.hashes), np.uint32)
        for first in range(0, len(hashes) if len(self.hashes) else 0, _STEP):
            some = hashes[first : first + _STEP]
            slots = self.hashes.searchsorted(some)
            is_there = self.hashes.take(slots, mode="clip") == some
            found[first : first + _STEP][is_there] = slots[is_there]
        return found

    def has(self, hashes: np.ndarray) -> np.ndarray:
        return self.slots(hashes) < len(self.hashes)

    def shared_out(self, hashes: np.ndarray, is_copy: np.ndarray | bool) -> np.ndarray:
        """The count of each of these hashes. The marked copies of a hash divide theirs, and round up."""
        slots, copies = self.slots(hashes), np.zeros(len(self.hashes) + 1, np.uint32)
        np.add.at(copies, slots, np.asarray(is_copy, np.uint32))
        each = (np.append(self.counts, np.uint32(0)) + copies - 1) // np.maximum(copies, 1)
        return np.minimum(each, 2**16 - 1).astype(np.uint16)[slots]


@dataclass(frozen=True)
class Drawn:
    """How often one stage put each of its documents into rows. Their hashes stay in the token cache."""

    index: Index
    trained: np.ndarray
    held_out: np.ndarray
    _: KW_ONLY
    label: str = ""  # The stage's name in messages.
    evaluation_files: Sequence[Source] = ()


@dataclass(frozen=True)
class History:
    stages: Sequence[Drawn]
    of_ids: bool
    trained: Tally
    held_out: Tally

    @classmethod
    def total(cls, stages: Sequence[Drawn], of_ids: bool = False) -> Self:
        """Add up the stages one at a time, so that many need little more memory than one."""
        trained = held_out = Tally(np.empty(0, np.uint64), np.empty(0, np.uint32))
        for stage in stages:
            trained = trained.plus(_tally(stage.index, stage.trained, of_ids))
            held_out = held_out.plus(_tally(stage.index, stage.held_out, of_ids))
        return cls(stages, of_ids, trained, held_out)

    def views(self, index: Index) -> list["History"]:
        """This history, and the same by ids if the stages read both text and tokens."""
        forms = index.forms.union(*(stage.index.forms for stage in self.stages))
        return [self, self._by_ids] if len(forms) > 1 else [self]

    def seen(self, index: Index, is_used: np.ndarray) -> np.ndarray:
        """How often each used document of a later stage was trained on."""
        seen = np.zeros(len(index), np.uint16)
        for view in self.views(index):
            hashes = index.hashes(view.of_ids)[is_used]
            counts = view.trained.shared_out(hashes, view.of_ids or index.first_samples(is_used))
            seen[is_used] = np.maximum(seen[is_used], counts)
        return seen

    @functools.cached_property
    def _by_ids(self) -> Self:
        return self.total(self.stages, of_ids=True)


def _tally(index: Index, counts: np.ndarray, of_ids: bool) -> Tally:
    is_drawn = counts > 0
    hashes, counts = index.hashes(of_ids)[is_drawn], counts[is_drawn]
    if not (of_ids or (is_first := index.first_samples(is_drawn)).all()):
        hashes, counts = hashes[is_first], np.maximum.reduceat(counts, np.flatnonzero(is_first))
    return Tally.of(hashes, counts)
