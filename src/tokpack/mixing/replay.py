"""The input's own units, with their documents and ledgers taken from the token cache."""

import dataclasses
from collections import Counter

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import offsets_of
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.entries import EVENT
from tokpack.mixing.cache.fill import Entry, TokenCache

_RECORD_BITS = 40


def replayed(cache: TokenCache, split: str, units: list[Unit]) -> list[Unit]:
    """Entries and units are cut at other places, so each record is given to its unit by number."""
    entries = [entry for entry in cache.entries if entry.run.split == split]
    if not entries:
        return units
    starts = np.array(
        [(u.extents[0].source << _RECORD_BITS) + u.extents[0].first + u.skip for u in units]
    )

    def units_of(entry: Entry, rows: np.ndarray) -> np.ndarray:
        sources = np.array([extent.source for extent in entry.run.extents])[rows["extent"]]
        places = (sources << _RECORD_BITS) + cache.record_numbers(entry, rows)
        return np.maximum(starts.searchsorted(places, "right") - 1, 0)

    counts, ledgers = np.zeros(len(units), np.int64), [Ledger() for _ in units]
    for entry in entries:
        np.add.at(counts, units_of(entry, cache.index(entry)), 1)
        file, unplaced = cache.file(entry), cache.reading_ledger(entry)
        events = file.array("events", EVENT)
        cases = Counter(zip(units_of(entry, events).tolist(), events["kind"].tolist(), strict=True))
        for (unit, kind), count in cases.items():
            is_skip, name = file.about["kinds"][kind]
            (ledgers[unit].skipped if is_skip else ledgers[unit].counts)[name] += count
            ledgers[unit].documents += count * is_skip
            unplaced.counts[name] -= 0 if is_skip else count
            if name in unplaced.examples:
                ledgers[unit].examples[name] = ledgers[unit].examples.get(
                    name, unplaced.examples[name]
                )
        # What belongs to no one record goes to the unit in which the entry starts.
        (first,) = units_of(entry, np.zeros(1, EVENT))
        placed = {name for _, name in file.about["kinds"]}
        examples = {name: case for name, case in unplaced.examples.items() if name not in placed}
        ledgers[first].add(
            Ledger(counts=+unplaced.counts, examples=examples, unread=unplaced.unread)
        )
    edges = (entries[0].documents.start + offsets_of(counts)).tolist()
    for ledger, count in zip(ledgers, counts.tolist(), strict=True):
        ledger.documents += count
    return [
        dataclasses.replace(
            unit, picks=range(edges[number], edges[number + 1]), ledger=ledgers[number]
        )
        for number, unit in enumerate(units)
    ]
