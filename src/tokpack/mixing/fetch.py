"""A unit's documents, fetched from the token cache by their numbers."""

import dataclasses
import functools
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges
from tokpack.mixing.cache.entries import INDEX, Read, as_documents, joined, token_type
from tokpack.mixing.cache.fill import Entry, TokenCache
from tokpack.packing.documents import Documents

_BATCH_TOKENS = 2**19
_CHUNK_TOKENS = 2**23


def fetch(
    cache: TokenCache, picks: np.ndarray, ledger: Ledger, origins: bool
) -> Iterator[Documents]:
    """Batches of these documents, in this order. They are read an entry at a time."""
    if not len(picks):
        return
    ordered, back = np.unique(picks, return_inverse=True)
    owners = cache.ends.searchsorted(ordered, "right")
    edges = [*np.flatnonzero(np.diff(owners, prepend=-1)).tolist(), len(owners)]
    groups = [(cache.entries[owners[a]], ordered[a:b]) for a, b in pairwise(edges)]
    reads = [cache.read(entry, numbers - entry.documents.start) for entry, numbers in groups]
    extra_columns = None
    if origins or reads[0].kept is not None:
        extra_columns = pa.concat_tables(
            _extra_columns(cache, entry, read, origins)
            for (entry, _), read in zip(groups, reads, strict=True)
        )
    stored = list(chain.from_iterable(read.stored for read in reads))
    # As bytes, or NumPy would match the fields of every two arrays.
    rows = np.concatenate([read.rows.view(np.uint8) for read in reads]).view(INDEX)
    kind, has_labels = token_type(cache.corpora[0]), cache.corpora[0].encoding.HAS_LABELS
    lengths, added = rows["length"][back].astype(np.int64), rows["added"][back]
    ledger.special_tokens += int(added.sum())
    ledger.text_tokens += int((lengths - added).sum())
    ledger.count_lengths(lengths - added)
    for start, stop in pairwise(batch_edges(lengths, _BATCH_TOKENS)):
        which = back[start:stop]
        tokens = joined(map(stored.__getitem__, which.tolist()), lengths[start:stop], kind)
        yield dataclasses.replace(
            as_documents(tokens, has_labels),
            extra_columns=None if extra_columns is None else extra_columns.take(which),
            place=functools.partial(_place, cache, owners[which], rows[which]),
        )


def fetch_in_order(
    cache: TokenCache, picks: range, ledger: Ledger, origins: bool
) -> Iterator[Documents]:
    """The same for consecutive documents, which may be too many to hold."""
    for entry in cache.entries[cache.ends.searchsorted(picks.start, "right") :]:
        if (first := entry.documents.start) >= picks.stop:
            return
        numbers = np.arange(max(picks.start, first), min(picks.stop, entry.documents.stop))
        lengths = cache.index(entry)["length"][numbers - first]
        for start, stop in pairwise(batch_edges(lengths, _CHUNK_TOKENS)):
            yield from fetch(cache, numbers[start:stop], ledger, origins)


def _extra_columns(cache: TokenCache, entry: Entry, read: Read, origins: bool) -> pa.Table:
    extra_columns = (
        {}
        if read.kept is None
        else dict(zip(read.kept.column_names, read.kept.columns, strict=True))
    )
    if origins:
        names = [source.name for source in cache.sources(entry.run)]
        records = cache.record_numbers(entry, read.rows)
        extra_columns |= cache.corpora[entry.run.part].origins(names, read.rows["extent"], records)
    return pa.table(extra_columns)


def _place(cache: TokenCache, owners: np.ndarray, rows: np.ndarray, index: int) -> str:
    entry = cache.entries[owners[index]]
    return cache.place(entry, rows[index : index + 1])
