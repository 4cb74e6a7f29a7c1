"""Documents from the token cache. The plan says where each lies, so it costs one read and no look-up."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, pairwise

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges
from tokpack.documents.arrangement import Runs
from tokpack.documents.text_bytes import with_text_bytes
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.entries import BATCH_TOKENS, HEAD, TokenLayout, read_stored
from tokpack.mixing.index import Index
from tokpack.mixing.sampling import SampledUnit
from tokpack.mixing.seen import Seen
from tokpack.packing.documents import Documents, key_type, origin_columns, with_labels

# For some documents in their order, their `number` in the index and their `needed_columns`.
# After a stopped stage, each also has the `offset` and the `stop` of the stretch that is wanted.
Located = dict[str, np.ndarray]
_GROUP = "group "


@dataclass(frozen=True)
class LocatedUnit(Unit):
    documents: Located = field(compare=False)
    ledger: Ledger = field(compare=False)


def needed_columns(split: str, origins: bool) -> list[str]:
    names = ["start", "size", "check", "length", "added"]
    return names + ["text_bytes"] * (split != "train") + ["source", "record"] * origins


def locate(
    index: Index,
    sampled: dict[str, list[SampledUnit]],
    seen: Seen | None,
    groups: Iterable[np.ndarray],
    origins: bool,
) -> dict[str, list[LocatedUnit]]:
    """Add where each document lies. One column of the index is held at a time, at its narrowest."""

    def begun(unit: SampledUnit) -> LocatedUnit:
        has_stretches = seen and unit.split == "train" and len(seen.owners)
        located = (
            seen.expanded(unit.documents) if seen and has_stretches else {"number": unit.documents}
        )
        fields = unit.split, unit.index, unit.weight, located, unit.ledger
        return LocatedUnit(*fields, has_repeats=unit.has_repeats)

    units = {split: list(map(begun, own)) for split, own in sampled.items()}
    needs = {split: needed_columns(split, origins) for split in units}
    for name in dict.fromkeys(name for names in needs.values() for name in names):
        values = index.column(name)
        values = values.astype(np.min_scalar_type(values.max(initial=0)), copy=False)
        for unit in (unit for split in units if name in needs[split] for unit in units[split]):
            unit.documents[name] = values[unit.documents["number"]]
    for number, values in enumerate(groups):
        for unit in chain(*units.values()):
            unit.documents[f"{_GROUP}{number}"] = values[unit.documents["number"]]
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
    keys, stored = _keys(stored, back, located), [data[HEAD.itemsize :] for data in stored]
    lengths, added = located["length"].astype(np.int64), located["added"]
    if "offset" in located:
        lengths, added = _stretches(index, owners[back], located)
    ledger.special_tokens += int(added.sum())
    ledger.text_tokens += int((lengths - added).sum())
    ledger.count_lengths(np.maximum(lengths - added, 1))  # A stretch may be only an EOS.
    widths = np.array([layout.kind.itemsize for layout in layouts])[kinds]
    for start, stop in pairwise(batch_edges(lengths, BATCH_TOKENS)):
        own, which = slice(start, stop), back[start:stop]
        batch = [stored[number] for number in which.tolist()]
        for at in np.flatnonzero(lengths[own] < keys["length"][own]).tolist():
            width, first = int(widths[which[at]]), int(keys["start"][start + at])
            batch[at] = batch[at][first * width : (first + int(lengths[start + at])) * width]
        found = _decoded(layouts, kinds[which], batch, lengths[own], has_labels)
        if "text_bytes" in located:
            tokenizer = index.parts[0].encoding.loaded_tokenizer
            found = with_text_bytes(found, located["text_bytes"][start:stop], tokenizer)
        if origins is not None:
            starts = [keys["start"][own].astype(np.int64)]
            found = found.with_columns(origins.take(which).set_column(2, "doc_start", starts))
        place = functools.partial(_place, index, numbers[own])
        yield dataclasses.replace(found, keys=keys[own], place=place)


def _keys(stored: list[memoryview], which: np.ndarray, located: Located) -> np.ndarray:
    heads = np.frombuffer(b"".join([data[: HEAD.itemsize] for data in stored]), HEAD)[which]
    groups = [values for name, values in located.items() if name.startswith(_GROUP)]
    keys = np.zeros(len(which), key_type(len(groups)))
    for name in HEAD.names or ():
        keys[name] = heads[name]
    keys["length"], keys["start"] = located["length"], located.get("offset", 0)
    for number, values in enumerate(groups):
        keys["groups"][:, number] = values
    return keys


def _stretches(
    index: Index, entries: np.ndarray, located: Located
) -> tuple[np.ndarray, np.ndarray]:
    """The length of each stretch, and how many of its document's added BOS and EOS lie in it."""
    starts, stops = located["offset"], np.minimum(located["stop"], located["length"])
    adds_eos = np.array([getattr(part.encoding, "doc_eos", True) for part in index.parts])
    after = np.minimum(located["added"], adds_eos[index.part_of_entry[entries]])
    added = (located["added"] - after) * (starts == 0) + after * (stops == located["length"])
    return stops.astype(np.int64) - starts, added


def _decoded(
    layouts: list[TokenLayout],
    kinds: np.ndarray,
    stored: list[memoryview],
    lengths: np.ndarray,
    has_labels: bool,
) -> Documents:
    """Decode a batch, in one go for the layout of text and in one for that of chats."""
    own = {kind: kinds == kind for kind in np.unique(kinds).tolist()}
    batches = [
        layouts[kind].decode(list(compress(stored, mask.tolist())), lengths[mask])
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
