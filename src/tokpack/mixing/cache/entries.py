"""An entry of the token cache: the documents of one run of input, with a row of figures for each.

A document is one range of the body: its `HEAD`, its tokens, and any kept columns. It is checked by its own
hash, so reading it takes nothing else from the entry.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from tokpack.core.errors import TokpackError, warn
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged, batch_edges, offsets_of
from tokpack.documents.encoding import Encoding
from tokpack.documents.keys import hashes_of, slices_of
from tokpack.documents.part import Part
from tokpack.mixing.cache.store import CacheFile, TokenCache, write_tail
from tokpack.packing.documents import Documents
from tokpack.sources.inputs import Sources
from tokpack.sources.reading import InputUnit
from tokpack.sources.records import Records
from tokpack.sources.source import Source

LAYOUT = 5  # Raise it when what an entry holds changes.
BATCH_TOKENS = 2**19  # Decoded at a time. Many more would fall out of a core's cache.
# A record's source and number. Both count from the entry's start, so that no other file matters.
PLACE = [("source", "<u4"), ("record", "<i8")]
INDEX = np.dtype(
    [
        *PLACE,
        ("start", "<i8"),
        ("size", "<u4"),  # Like `start`, in bytes.
        ("length", "<u4"),
        ("added", "u1"),
        ("first_label", "<u4"),
        ("supervised", "<u4"),
        ("ids_hash", "<u8", 2),
        ("labels_hash", "<u4"),
        ("content_hash", "<u8"),  # A hash of what its record says, whatever the tokenizer.
        ("split_hash", "<u8"),  # The same, or of what `validation_by` names.
        ("manifest_content", "<u8"),  # That hash as manifests have it, which differs for a chat.
        ("bare_ids_hash", "<u8"),  # A hash of its ids without BOS and EOS.
        ("has_bos", "u1"),
        ("text_bytes", "<u4"),
        ("check", "<u4"),
    ]
)
# What a manifest needs of a document. It lies with the tokens, so that no plan has to hold it.
HEAD = np.dtype([("content", "<u8"), ("ids", "<u8"), ("has_bos", "u1")])
# Rows of `INDEX`, or some of its columns by name.
Rows = np.ndarray | dict[str, np.ndarray]
# Each thing that was skipped or counted. `kind` is its index in the entry's list of kinds.
EVENT = np.dtype([*PLACE, ("kind", "<u4")])


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntryUnit(InputUnit):
    """The input of one entry."""

    part: int
    name: str  # The entry's file name, which is a hash of all that makes the entry.

    def batches(self, part: Part, ledger: Ledger) -> Iterator[tuple[Records, np.ndarray]]:
        """The entry's input in batches, each with the `PLACE` of every record."""
        extents = tuple(extent._replace(first=0) for extent in self.extents)
        sources = np.array([extent.source for extent in extents])
        for records in part.records(dataclasses.replace(self, extents=extents), ledger, False):
            places = np.empty(len(records), PLACE)
            places["source"], places["record"] = (
                sources.searchsorted(records.sources),
                records.numbers,
            )
            yield records, places
        Sources({self.origin: part.sources(self)}).check_unchanged()


class TokenLayout(NamedTuple):
    """Tokens lie at their narrowest width. With labels each is twice its id, plus one if supervised."""

    kind: np.dtype
    has_labels: bool
    kept: pa.Schema | None

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        limit = encoding.loaded_tokenizer.size << encoding.HAS_LABELS
        return cls(np.min_scalar_type(limit - 1), encoding.HAS_LABELS, encoding.kept)

    def decode(self, stored: list[memoryview], lengths: np.ndarray) -> Documents:
        kept = None
        if self.kept:
            cuts = list(zip(stored, (lengths * self.kind.itemsize).tolist(), strict=True))
            stream = b"".join([self.kept.serialize(), *(data[end:] for data, end in cuts)])
            options = pa.ipc.IpcReadOptions(use_threads=False)  # Each message is one row.
            kept = pa.ipc.open_stream(stream, options=options).read_all().combine_chunks()
            stored = [data[:end] for data, end in cuts]
        tokens = np.frombuffer(b"".join(stored), self.kind).astype(np.int32)
        if not self.has_labels:
            return Documents(Ragged.from_lengths(tokens, lengths))
        ids = Ragged.from_lengths(tokens >> 1, lengths)
        return Documents(ids, ids.with_values((tokens & 1).astype(bool)), kept)


class Summary(NamedTuple):
    checksum: int
    documents: int
    tokens: int
    last_records: int  # The records that it read of its last source.


@dataclasses.dataclass(frozen=True)
class Entry:
    """An entry that is in the cache. If its file is gone or damaged, it is made again."""

    cache: TokenCache
    part: Part
    unit: EntryUnit
    summary: Summary
    # They are about the entry's whole split, so they are not stored with it.
    filter_warnings: Ledger = dataclasses.field(default_factory=Ledger)

    @property
    def sources(self) -> list[Source]:
        return self.part.sources(self.unit)

    def source(self, number: int) -> Source:
        return self.part.input.splits[self.unit.origin][self.unit.extents[number].source]

    def open(self) -> CacheFile:
        """Open the file without hashing it again, since planning has just checked it."""
        return self.cache.open(self.unit.name, self.summary.checksum) or self.rebuilt()

    def rows(self) -> np.ndarray:
        return self.open().array("index", INDEX)

    def checked_rows(self) -> np.ndarray:
        file = self.cache.open(self.unit.name)
        if not file or file.checksum != self.summary.checksum:
            file = self.rebuilt()
        return file.array("index", INDEX)

    def batches(self, rows: np.ndarray) -> Iterator[tuple[slice, Documents]]:
        """The documents of these rows of the entry, in batches, each with its slice of the rows."""
        layout, lengths = TokenLayout.of(self.part.encoding), rows["length"].astype(np.int64)
        for some in starmap(slice, pairwise(batch_edges(lengths, BATCH_TOKENS))):
            stored = read_stored([self], np.zeros(len(rows[some]), int), rows[some])
            yield some, layout.decode([data[HEAD.itemsize :] for data in stored], lengths[some])

    def ledger(self) -> Ledger:
        """What was skipped and counted as the entry's input was read."""
        metadata, names = self.open().metadata, [source.name for source in self.sources]
        whole = Ledger.from_dict(metadata["ledger"])
        examples = {
            name: case | {"source": names[case["source"]]} if isinstance(case, dict) else case
            for name, case in metadata["examples"].items()
        }
        own = Ledger(
            whole.skipped.total(),
            skipped=whole.skipped,
            counts=whole.counts,
            examples=examples,
            unread=metadata["unread"],
        )
        return Ledger.total([own, self.filter_warnings])

    def rebuilt(self) -> CacheFile:
        source = self.sources[0].label
        warn(
            f"An entry of the token cache is gone or damaged, so part of {source} is tokenized "
            f"again. If that goes on, check that every machine sees {self.cache.folder}."
        )
        if (
            rebuilt := tokenize(self.part, self.unit, self.cache)
        ).checksum != self.summary.checksum:
            raise TokpackError(f"{source} changed while it was read. Build again.")
        return rebuilt


def read_stored(entries: Sequence[Entry], owners: np.ndarray, rows: Rows) -> list[memoryview]:
    """The bytes of documents, by their `start`, `size` and `check`. `owners` are sorted."""
    starts, sizes, checks = rows["start"].astype(np.int64), rows["size"], rows["check"]
    numbers, files = np.unique(owners, return_inverse=True)
    names = [entries[number].unit.name for number in numbers.tolist()]
    stored = entries[0].cache.read(names, files, starts, sizes)
    for number in np.unique(owners[_checks(stored) != checks]).tolist():
        body, own = (
            entries[number].rebuilt().body,
            slice(*owners.searchsorted([number, number + 1])),
        )
        ranges = zip(starts[own].tolist(), sizes[own].tolist(), strict=True)
        stored[own] = [body[start : start + size] for start, size in ranges]
        if (_checks(stored[own]) != checks[own]).any():
            raise TokpackError("The token cache was damaged while it was read. Build again.")
    return stored


def summary_of(file: CacheFile) -> Summary:
    tokens = Ledger.from_dict(file.metadata["ledger"]).document_tokens
    return Summary(
        file.checksum, len(file.array("index", INDEX)), tokens, file.metadata["last_records"]
    )


def tokenize(part: Part, unit: EntryUnit, cache: TokenCache) -> CacheFile:
    with part.in_errors():
        return cache.store(unit.name, functools.partial(_write, part, unit))


def placed(kind: np.dtype, places: np.ndarray) -> np.ndarray:
    """Rows of a type that starts with `PLACE`."""
    rows = np.zeros(len(places), kind)
    rows["source"], rows["record"] = places["source"], places["record"]
    return rows


def record_keys(sources: np.ndarray, records: np.ndarray) -> np.ndarray:
    """One number for each record, in the order of the input."""
    return (sources.astype(np.int64) << 40) + records


def _write(part: Part, unit: EntryUnit, file: BinaryIO) -> None:
    sources, ledger, last_records = part.sources(unit), Ledger(), 0
    index, events = [np.empty(0, INDEX)], [np.empty(0, EVENT)]
    kinds: dict[tuple[bool, str], int] = {}
    for records, places in unit.batches(part, ledger):
        documents = part.encode(records, ledger, with_keys=True)
        assert documents.of_records is not None and documents.keys is not None
        live = np.flatnonzero(documents.lengths)
        owners = documents.of_records[live]
        rows = placed(INDEX, places[owners])
        keys = documents.keys[live]
        rows["manifest_content"], rows["bare_ids_hash"] = keys["content"], keys["ids"]
        contents = part.split_contents(records)
        rows["content_hash"] = keys["content"] if contents is None else hashes_of(contents)[owners]
        rows["has_bos"] = keys["has_bos"]
        rows["split_hash"] = (
            hashes_of(part.groups(records))[owners] if part.split_by else rows["content_hash"]
        )
        rows["text_bytes"] = part.encoding.text_bytes(records)[owners]
        rows["added"] = np.broadcast_to(documents.added, len(documents))[live]
        stored = _stored(documents.cut(np.unique(documents.offsets)), part.encoding, rows)
        heads = keys[list(HEAD.names or ())].astype(HEAD).view(f"V{HEAD.itemsize}").tolist()
        stored = list(map(bytes.__add__, heads, stored))
        rows["size"], rows["check"] = list(map(len, stored)), _checks(stored)
        rows["start"] = file.tell() + offsets_of(rows["size"])[:-1]
        file.write(b"".join(stored))
        index.append(rows)
        for is_skip, name, which in records.events:
            if len(which):
                events.append(placed(EVENT, places[which]))
                events[-1]["kind"] = kinds.setdefault((is_skip, name), len(kinds))
        last_records += int((places["source"] == len(sources) - 1).sum())
    arrays: dict[str, Any] = {"index": np.concatenate(index), "events": np.concatenate(events)}
    arrays = {name: array.view(np.uint8) for name, array in arrays.items()}
    # A source's name depends on the other files, so an example holds its number instead.
    numbers = {(source.name, source.version): number for number, source in enumerate(sources)}
    examples = {
        name: case | {"source": numbers[case["source"], case["version"]]}
        if isinstance(case, dict)
        else case
        for name, case in ledger.examples.items()
    }
    more = f" and {len(sources) - 1:,} more" * (len(sources) > 1)
    metadata = {
        "source": sources[0].label + more,
        "last_records": last_records,
        "kinds": list(kinds),
    }
    metadata |= {"ledger": ledger.as_dict(), "examples": examples, "unread": ledger.unread}
    write_tail(file, arrays, metadata)


def _stored(documents: Documents, encoding: Encoding, rows: np.ndarray) -> list[Any]:
    """Return the bytes of each document, and fill in what its row of `rows` says of its tokens."""
    # Text and chats hash their ids at one width, so that `dedup` can compare them.
    ids = stored = documents.ids.values.astype(
        np.min_scalar_type(encoding.loaded_tokenizer.size - 1)
    )
    if documents.loss_mask is not None:
        stored = ids.astype(TokenLayout.of(encoding).kind) << 1 | documents.loss_mask.values
        labels, starts = np.flatnonzero(documents.loss_mask.values), documents.offsets[:-1]
        rows["first_label"] = np.append(labels, len(ids))[labels.searchsorted(starts)] - starts
        rows["supervised"] = np.diff(labels.searchsorted(documents.offsets))
        masks = _each(documents.loss_mask.values.view(np.uint8), documents.offsets)
        rows["labels_hash"] = list(map(xxhash.xxh32_intdigest, masks))
    hashes = b"".join(map(xxhash.xxh3_128_digest, _each(ids, documents.offsets)))
    rows["length"] = documents.lengths
    rows["ids_hash"] = np.frombuffer(hashes, "<u8").reshape(-1, 2)
    tokens = _each(stored.view(np.uint8), documents.offsets * stored.itemsize)
    if (kept := documents.extra_columns) is None:
        return list(tokens)
    messages = (batch.serialize() for batch in kept.to_batches(1))
    return list(map(b"".join, zip(tokens, messages, strict=True)))


def _each(values: np.ndarray, offsets: np.ndarray) -> Iterator[Any]:
    return slices_of(values, offsets[:-1], offsets[1:])


def _checks(stored: list[Any]) -> np.ndarray:
    return hashes_of(stored).astype(np.uint32)
