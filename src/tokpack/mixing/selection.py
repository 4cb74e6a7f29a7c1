"""What becomes of each document: its split, and perhaps a reason to skip it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.mixing.index import Index


@dataclass(frozen=True)
class Selection:
    index: Index
    split_names: list[str]
    splits: np.ndarray  # For each document, its index in `split_names`.
    skips: np.ndarray  # For each document 0, or its index in `skip_reasons` from 1.
    skip_reasons: tuple[str, ...] = ()
    findings: tuple[tuple[str, Ledger], ...] = ()  # What else a split's ledger is to show.

    def is_in(self, split: str, which: slice = slice(None)) -> np.ndarray:
        names = self.split_names
        return self.splits[which] == (names.index(split) if split in names else len(names))

    def is_used_in(self, split: str) -> np.ndarray:
        return self.is_in(split) & (self.skips == 0)

    def skipping(self, which: np.ndarray, reason: str) -> Self:
        """Skip the documents of a mask or a list of numbers. One that is skipped already keeps its reason."""
        skips, reasons = self.skips.copy(), tuple(dict.fromkeys((*self.skip_reasons, reason)))
        skips[which] = np.where(skips[which], skips[which], reasons.index(reason) + 1)
        return replace(self, skips=skips, skip_reasons=reasons)

    def with_finding(self, split: str, ledger: Ledger) -> Self:
        return replace(self, findings=(*self.findings, (split, ledger)))

    def pool(self, split: str, part: int) -> tuple[np.ndarray, Ledger]:
        """A part's usable documents in a split, and the ledger of all that it has there."""
        name_of, entries = self.index.parts[part].split_name, self.index.entries_of(part)
        ledger = Ledger.total(e.ledger() for e in entries if name_of(e.unit.split) == split)
        own = self.index.in_part(part)
        is_here = self.is_in(split, own)
        skips = self.skips[own][is_here]
        counts = {name: int((skips == n).sum()) for n, name in enumerate(self.skip_reasons, 1)}
        ledger.add(Ledger(len(skips), skipped=Counter(counts)))
        return np.arange(own.start, own.stop, dtype=np.uint32)[is_here][skips == 0], ledger
