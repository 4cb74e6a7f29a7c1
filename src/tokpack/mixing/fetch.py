"""Documents from the token cache, by their numbers in the index."""

import dataclasses
import functools
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges
from tokpack.documents.arrangement import Runs
from tokpack.mixing.cache.entries import INDEX, Read, TokenLayout
from tokpack.mixing.index import Index
from tokpack.mixing.sampling import SampledUnit
from tokpack.packing.documents import Documents, with_labels

_BATCH_TOKENS = 2**19


def fetch_unit(
    index: Index, origins: bool, has_labels: bool, unit: SampledUnit, ledger: Ledger
) -> Runs:
    ledger.add(unit.ledger)
    return [fetch(index, origins, has_labels, unit.split, unit.documents, ledger)]


def fetch(
    index: Index, origins: bool, has_labels: bool, split: str, numbers: np.ndarray, ledger: Ledger
) -> Iterator[Documents]:
    """Batches of these documents, in this order. They are read an entry at a time."""
    if not len(numbers):
        return
    ordered, back = np.unique(numbers, return_inverse=True)
    owners, firsts, counts = np.unique(index.entry_of(ordered), True, return_counts=True)
    reads = {
        owner: index.entries[owner].read(some - index.starts[owner])
        for owner, some in zip(owners.tolist(), np.split(ordered, firsts[1:]), strict=True)
    }
    extra = [_with_origins(index, n, read) if origins else read.kept for n, read in reads.items()]
    columns = None if extra[0] is None else pa.concat_tables(extra)
    stored = list(chain.from_iterable(read.stored for read in reads.values()))
    # As bytes, or NumPy would match the fields of every two arrays.
    rows = np.concatenate([read.rows.view(np.uint8) for read in reads.values()]).view(INDEX)
    layouts = [TokenLayout.of(part.encoding) for part in index.parts]
    kinds = np.repeat([layouts.index(layouts[index.entries[n].unit.part]) for n in reads], counts)
    lengths, added = rows["length"][back].astype(np.int64), rows["added"][back]
    ledger.special_tokens += int(added.sum())
    ledger.text_tokens += int((lengths - added).sum())
    ledger.count_lengths(lengths - added)
    if split != "train":
        ledger.count_text_bytes(rows["text_bytes"][back])
    for start, stop in pairwise(batch_edges(lengths, _BATCH_TOKENS)):
        which = back[start:stop]
        yield dataclasses.replace(
            _decoded(layouts, kinds[which], stored, which, lengths[start:stop], has_labels),
            extra_columns=columns and columns.take(which),
            place=functools.partial(_place, index, numbers[start:stop]),
        )


def _decoded(
    layouts: list[TokenLayout],
    kinds: np.ndarray,
    stored: list[bytes],
    which: np.ndarray,
    lengths: np.ndarray,
    has_labels: bool,
) -> Documents:
    """Text and chats are stored in different layouts. Each is decoded in one go."""
    own = {kind: kinds == kind for kind in np.unique(kinds).tolist()}
    batches = [
        layouts[kind].decode(map(stored.__getitem__, which[mask].tolist()), lengths[mask])
        for kind, mask in own.items()
    ]
    if len(set(layouts)) == 1 and layouts[0].has_labels == has_labels:
        return batches[0]
    found = Documents.taker(list(map(with_labels, batches)))(
        np.argsort(np.argsort(kinds, kind="stable"))
    )
    return dataclasses.replace(found, is_text=~np.array([own.has_labels for own in layouts])[kinds])


def _with_origins(index: Index, number: int, read: Read) -> pa.Table:
    entry, records = index.entries[number], index.record_numbers(number, read.rows)
    names = [source.name for source in entry.sources]
    return entry.part.with_origins(read.kept, names, read.rows["source"], records)


def _place(index: Index, numbers: np.ndarray, position: int) -> str:
    return index.place(int(numbers[position]))
