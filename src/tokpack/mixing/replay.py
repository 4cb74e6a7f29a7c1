"""The arrangement of a plain build that uses the token cache: the same units, rows and ledgers."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges, offsets_of
from tokpack.documents.arrangement import Arrangement, Runs
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.entries import EVENT, record_keys
from tokpack.mixing.cache.fill import fill
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.fetch import fetch, needed_columns
from tokpack.mixing.index import Index
from tokpack.mixing.parts import MixPart
from tokpack.mixing.splits import leaks
from tokpack.packing.documents import Documents
from tokpack.sources.reading import InputUnit
from tokpack.sources.units import plan_units

_CHUNK_TOKENS = 2**23  # Held at a time: as many as a unit of the default size has.


@dataclass(frozen=True)
class ReplayedUnit(Unit):
    documents: range  # Their numbers in the index.
    ledger: Ledger = field(compare=False)  # What was skipped and counted as they were read.


def replay(part: MixPart, origins: bool, cache: TokenCache, engine: Engine) -> Arrangement:
    plan = plan_units(part.input, part.columns, with_firsts=True)
    index = Index([part], fill([part], cache, engine))
    units = {split: _replayed(index, split, plan[split]) for split in plan}
    for split, found in leaks(index, *_by_split(index)).items():
        # It is kept out of the figures, which are the same without the cache.
        units[split][0].ledger.examples |= zip(found.counts, found.losses(), strict=True)
    return Arrangement(units, functools.partial(_read, index, origins))


def _read(index: Index, origins: bool, unit: ReplayedUnit, ledger: Ledger) -> Runs:
    ledger.add(unit.ledger)
    return [_batches(index, origins, unit, ledger)]


def _batches(
    index: Index, origins: bool, unit: ReplayedUnit, ledger: Ledger
) -> Iterator[Documents]:
    """Fetch a chunk at a time, since a file that cannot be cut is one unit, however large."""
    documents, needed = unit.documents, needed_columns(unit.split, origins)
    lowest, highest = index.entry_of(np.array([documents.start, documents.stop - 1])).tolist()
    for number in range(lowest, highest + 1) if documents else ():
        own = index.in_entry(number)
        start, stop = max(documents.start, own.start), min(documents.stop, own.stop)
        rows = index.entries[number].checked_rows()[start - own.start : stop - own.start]
        for first, last in pairwise(batch_edges(rows["length"], _CHUNK_TOKENS)):
            located = {name: rows[name][first:last] for name in needed}
            located["number"] = np.arange(start + first, start + last)
            yield from fetch(index, index.parts[0].encoding.HAS_LABELS, located, ledger)


def _replayed(index: Index, split: str, units: list[InputUnit]) -> list[ReplayedUnit]:
    """Entries and units are cut at other records, so each record is given to its unit by number."""
    entries = {n: entry for n, entry in enumerate(index.entries) if entry.unit.split == split}
    firsts = [(unit.extents[0].source, unit.extents[0].first + unit.skip) for unit in units]
    starts = record_keys(*np.array(firsts, np.int64).reshape(-1, 2).T)

    def units_of(number: int, rows: np.ndarray) -> np.ndarray:
        sources = np.array([extent.source for extent in entries[number].unit.extents])
        places = record_keys(sources[rows["source"]], index.record_numbers(number, rows))
        return np.maximum(starts.searchsorted(places, "right") - 1, 0)

    counts, ledgers = np.zeros(len(units), np.int64), [Ledger() for _ in units]
    for number, entry in entries.items():
        np.add.at(counts, units_of(number, entry.rows()), 1)
        file, of_entry = entry.open(), entry.ledger()
        events = file.array("events", EVENT)
        cases = Counter(
            zip(units_of(number, events).tolist(), events["kind"].tolist(), strict=True)
        )
        for (unit, kind), count in cases.items():
            is_skip, name = file.metadata["kinds"][kind]
            (ledgers[unit].skipped if is_skip else ledgers[unit].counts)[name] += count
            ledgers[unit].documents += count * is_skip
            of_entry.counts[name] -= 0 if is_skip else count
            if name in of_entry.examples:
                ledgers[unit].examples.setdefault(name, of_entry.examples[name])
        # What belongs to no one record goes to the unit in which the entry starts.
        (first,) = units_of(number, np.zeros(1, EVENT))
        of_records = {name for _, name in file.metadata["kinds"]}
        examples = {
            name: case for name, case in of_entry.examples.items() if name not in of_records
        }
        ledgers[first].add(
            Ledger(counts=+of_entry.counts, examples=examples, unread=of_entry.unread)
        )
    edges = pairwise((index.starts[min(entries, default=0)] + offsets_of(counts)).tolist())
    return [
        ReplayedUnit(
            split, unit.index, unit.weight, range(a, b), Ledger.total([Ledger(b - a), own])
        )
        for unit, (a, b), own in zip(units, edges, ledgers, strict=True)
    ]


def _by_split(index: Index) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The documents of each split but train, and a mask of those of train."""
    splits = np.array([entry.unit.split for entry in index.entries], str)
    masks = {str(name): np.repeat(splits == name, np.diff(index.starts)) for name in set(splits)}
    is_trained = masks.pop("train", np.zeros(len(index), bool))
    return {name: np.flatnonzero(mask) for name, mask in masks.items()}, is_trained
