"""Documents from the token cache. The plan says where each lies, so it costs one read and no look-up."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges
from tokpack.documents.arrangement import Runs
from tokpack.documents.text_bytes import with_text_bytes
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.entries import BATCH_TOKENS, TokenLayout, read_stored
from tokpack.mixing.index import Index
from tokpack.mixing.sampling import SampledUnit
from tokpack.packing.documents import Documents, origin_columns, with_labels

# For some documents in their order, their `number` in the index and their `needed_columns`.
Located = dict[str, np.ndarray]


@dataclass(frozen=True)
class LocatedUnit(Unit):
    documents: Located = field(compare=False)
    ledger: Ledger = field(compare=False)


def needed_columns(split: str, origins: bool) -> list[str]:
    names = ["start", "size", "check", "length", "added"]
    return names + ["text_bytes"] * (split != "train") + ["source", "record"] * origins


def locate(
    index: Index, sampled: dict[str, list[SampledUnit]], origins: bool
) -> dict[str, list[LocatedUnit]]:
    """Add where each document lies. One column of the index is held at a time, at its narrowest."""

    def begun(unit: SampledUnit) -> LocatedUnit:
        fields = unit.split, unit.index, unit.weight, {"number": unit.documents}, unit.ledger
        return LocatedUnit(*fields, has_repeats=unit.has_repeats)

    units = {split: list(map(begun, own)) for split, own in sampled.items()}
    needs = {split: needed_columns(split, origins) for split in units}
    for name in dict.fromkeys(name for names in needs.values() for name in names):
        values = index.column(name)
        values = values.astype(np.min_scalar_type(values.max(initial=0)), copy=False)
        for unit in (unit for split in units if name in needs[split] for unit in units[split]):
            unit.documents[name] = values[unit.documents["number"]]
    return units


def fetch_unit(index: Index, has_labels: bool, unit: LocatedUnit, ledger: Ledger) -> Runs:
    ledger.add(unit.ledger)
    return [fetch(index, has_labels, unit.documents, ledger)]


def fetch(index: Index, has_labels: bool, located: Located, ledger: Ledger) -> Iterator[Documents]:
    """Batches of these documents. Each is read once, in the order of the cache."""
    if not len(numbers := located["number"]):
        return
    ordered, firsts, back = np.unique(numbers, return_index=True, return_inverse=True)
    owners, rows = index.entry_of(ordered), {name: some[firsts] for name, some in located.items()}
    stored = read_stored(index.entries, owners, rows)
    origins = _origins(index, owners, rows) if "record" in rows else None
    layouts = [TokenLayout.of(part.encoding) for part in index.parts]
    kinds = np.array(list(map(layouts.index, layouts)))[index.part_of_entry[owners]]
    lengths, added = located["length"].astype(np.int64), located["added"]
    ledger.special_tokens += int(added.sum())
    ledger.text_tokens += int((lengths - added).sum())
    ledger.count_lengths(lengths - added)
    for start, stop in pairwise(batch_edges(lengths, BATCH_TOKENS)):
        which = back[start:stop]
        found = _decoded(layouts, kinds[which], stored, which, lengths[start:stop], has_labels)
        if "text_bytes" in located:
            tokenizer = index.parts[0].encoding.loaded_tokenizer
            found = with_text_bytes(found, located["text_bytes"][start:stop], tokenizer)
        found = found if origins is None else found.with_columns(origins.take(which))
        yield dataclasses.replace(
            found, place=functools.partial(_place, index, numbers[start:stop])
        )


def _decoded(
    layouts: list[TokenLayout],
    kinds: np.ndarray,
    stored: list[memoryview],
    which: np.ndarray,
    lengths: np.ndarray,
    has_labels: bool,
) -> Documents:
    """Decode a batch, in one go for the layout of text and in one for that of chats."""
    own = {kind: kinds == kind for kind in np.unique(kinds).tolist()}
    batches = [
        layouts[kind].decode([stored[n] for n in which[mask].tolist()], lengths[mask])
        for kind, mask in own.items()
    ]
    if len(set(layouts)) == 1 and layouts[0].has_labels == has_labels:
        return batches[0]
    found = Documents.taker(list(map(with_labels, batches)))(
        np.argsort(np.argsort(kinds, kind="stable"))
    )
    return dataclasses.replace(found, is_text=~np.array([own.has_labels for own in layouts])[kinds])


def _origins(index: Index, owners: np.ndarray, rows: Located) -> pa.Table:
    pairs, which = np.unique(owners << 32 | rows["source"], return_inverse=True)
    names = [index.entries[pair >> 32].source(pair % 2**32).name for pair in pairs.tolist()]
    columns = origin_columns(pa.array(names).take(which), index.record_numbers(owners, rows))
    if not all(parts := [part.name for part in index.parts]):
        return columns
    return columns.append_column("doc_part", pa.array(parts).take(index.part_of_entry[owners]))


def _place(index: Index, numbers: np.ndarray, position: int) -> str:
    return index.place(int(numbers[position]))
