"""Each document's group of `validation_by`, as a hash of the column's name and its value there."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.documents.groups import group_key
from tokpack.documents.keys import hashes_of
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.entries import Entry, record_keys
from tokpack.mixing.cache.fill import scan
from tokpack.mixing.index import Index
from tokpack.mixing.parts import MixPart


def group_columns(parts: Sequence[MixPart], earlier: Sequence[str]) -> list[str]:
    return sorted({*earlier, *(part.split_by for part in parts if part.split_by)})


def all_groups(index: Index, earlier: Sequence[str], engine: Engine) -> Iterator[np.ndarray]:
    """For each of the `group_columns`, every document's group, or 0 if it has none.

    The columns of `earlier` stages are looked for in every part, since their groups must keep their sides.
    """
    for column in group_columns(index.parts, earlier):
        groups = np.zeros(len(index), np.uint64)
        for number, entry in enumerate(index.entries):
            if entry.part.split_by == column:
                groups[index.in_entry(number)] = entry.rows()["split_hash"]
        for number, own in scan_groups(index.entries, column, engine) if column in earlier else ():
            groups[index.in_entry(number)] = own.view(np.uint64)
        np.bitwise_xor(groups, hashes_of([group_key(column)]), out=groups, where=groups > 0)
        yield groups


def scan_groups(
    entries: Sequence[Entry], column: str, engine: Engine
) -> Iterator[tuple[int, np.ndarray]]:
    """Read the column for the entries that were made without it, and give each with its number."""
    own = {number: entry for number, entry in enumerate(entries) if entry.part.split_by != column}
    read = functools.partial(_read, column)
    found = scan(list(own.values()), ["groups", column], lambda: read, engine, "Reading groups")
    return zip(own, found, strict=True)


def _read(column: str, entry: Entry) -> np.ndarray:
    part = dataclasses.replace(entry.part, optional_column=column)
    records_at, groups = [np.empty(0, np.int64)], [np.empty(0, np.uint64)]
    for records, places in entry.unit.batches(part, Ledger()):
        values = part.group_values(records, column)
        records_at.append(record_keys(places["source"], places["record"]))
        has_value = np.array([value is not None for value in values], bool)
        groups.append(hashes_of(map(group_key, values)) * has_value)
    rows = entry.checked_rows()
    wanted = record_keys(rows["source"], rows["record"])
    return np.concatenate(groups)[np.concatenate(records_at).searchsorted(wanted)]
