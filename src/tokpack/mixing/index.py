"""The documents of all the entries, numbered in the order of the parts and of their input."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError
from tokpack.core.ragged import offsets_of
from tokpack.mixing.cache.entries import INDEX, Entry, Rows, record_keys
from tokpack.mixing.parts import MixPart


@dataclass(frozen=True, eq=False)
class Index:
    """The index holds nothing for each document. A column is read from the entries when it is asked for."""

    parts: list[MixPart]
    entries: list[Entry]

    def __len__(self) -> int:
        return int(self.starts[-1])

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The number of each entry's first document, and then the count of all."""
        return offsets_of([entry.summary.documents for entry in self.entries])

    def column(self, name: str) -> np.ndarray:
        """One field of `INDEX`, for every document."""
        values = np.empty(len(self), INDEX[name])
        for number, entry in enumerate(self.entries):
            values[self.in_entry(number)] = entry.rows()[name]
        return values

    def first_samples(self, chosen: np.ndarray) -> np.ndarray:
        """For each document in this mask, whether it is its record's first there. A chat may give several."""
        is_first = chosen.copy()
        for number, entry in enumerate(self.entries):
            if entry.part.encoding.HAS_LABELS:
                own = is_first[self.in_entry(number)]
                numbers = np.flatnonzero(own)
                rows = entry.rows()
                records = record_keys(rows["source"], rows["record"])[numbers]
                own[numbers[1:]] = records[1:] != records[:-1]
        return is_first[chosen]

    def mask_of(self, parts: Iterable[bool]) -> np.ndarray:
        """A value for each part, as one for each document."""
        return np.repeat(np.array(list(parts))[self.part_of_entry], np.diff(self.starts))

    def in_entry(self, entry: int) -> slice:
        return slice(*self.starts[entry : entry + 2].tolist())

    @functools.cached_property
    def part_of_entry(self) -> np.ndarray:
        return np.array([entry.unit.part for entry in self.entries], int)

    def entries_of(self, part: int) -> list[Entry]:
        return self.entries[slice(*self.part_of_entry.searchsorted([part, part + 1]).tolist())]

    def in_part(self, part: int) -> slice:
        return slice(*self.starts[self.part_of_entry.searchsorted([part, part + 1])].tolist())

    def entry_of(self, documents: np.ndarray) -> np.ndarray:
        return self.starts.searchsorted(documents, "right") - 1

    def record_numbers(self, entry: int | np.ndarray, rows: Rows) -> np.ndarray:
        """The number in its source of the record of each of these rows or events."""
        firsts = self._first_records[entry] * (rows["source"] == 0)
        return rows["record"].astype(np.int64) + firsts

    def locate(self, document: int) -> tuple[Entry, int, int]:
        """A document's entry, the index of its source there, and its record's number in that source."""
        number = int(self.entry_of(np.array(document)))
        row = self.entries[number].rows()[document - self.starts[number]]
        return self.entries[number], int(row["source"]), int(self.record_numbers(number, row))

    def place(self, document: int) -> str:
        """Where a document's record lies, for a message."""
        entry, source, record = self.locate(document)
        part = f" of the part {entry.part.name!r}" if entry.part.name else ""
        return f"{entry.sources[source].label}, record {record} (from 0){part}"

    @functools.cached_property
    def _first_records(self) -> np.ndarray:
        """The number of each entry's first record. Where none were counted, it follows the entry before."""
        firsts, reached = [], 0
        for entry in self.entries:
            extents = entry.unit.extents
            is_counted = entry.unit.records is not None or not extents[0].start
            firsts.append(extents[0].first if is_counted else reached)
            reached = firsts[-1] * (len(extents) == 1) + entry.summary.last_records
        return np.array(firsts, np.int64)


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
