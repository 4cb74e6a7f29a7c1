"""An entry of the token cache: the documents of one run of input, with an index.

Tokens lie at their narrowest width. In chat, each is twice its id, plus one if it is supervised.
Each document is checked by its hash whenever it is read, so no build reads more than it uses.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged
from tokpack.documents.part import Part
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.store import CacheFile, Damaged, write_tail
from tokpack.packing.documents import Documents
from tokpack.sources.inputs import Inputs

# `extent` and `record` count from the entry's own start, so that no other file matters to it.
_PLACE = [("extent", "<u4"), ("record", "<i8")]
INDEX = np.dtype(
    [
        *_PLACE,
        ("start", "<i8"),
        ("length", "<u4"),
        ("added", "u1"),
        ("first_label", "<u4"),
        ("ids_hash", "<u8", 2),  # For `dedup`.
        ("labels_hash", "<u4"),
        ("side", "<u8"),  # For `validation_fraction`.
        ("check", "<u8"),
    ]
)
# Each thing that was skipped or counted. `kind` is its place in the entry's list of kinds.
EVENT = np.dtype([*_PLACE, ("kind", "<u4")])


class Read(NamedTuple):
    stored: list[bytes]  # Of each document.
    rows: np.ndarray  # Of the index.
    kept: pa.Table | None


def token_type(corpus: Part) -> np.dtype:
    return np.min_scalar_type(
        (corpus.encoding.loaded_tokenizer.size << corpus.encoding.HAS_LABELS) - 1
    )


def joined(stored: Iterable[bytes], lengths: np.ndarray, kind: np.dtype) -> Ragged:
    return Ragged.from_lengths(np.frombuffer(b"".join(stored), kind), lengths)


def as_documents(stored: Ragged, has_labels: bool) -> Documents:
    ids = stored.values.astype(np.int32)
    if not has_labels:
        return Documents(stored.with_values(ids))
    return Documents(stored.with_values(ids >> 1), stored.with_values((ids & 1).astype(bool)))


def write_entry(corpus: Part, run: Unit, file: BinaryIO) -> None:
    sources = [corpus.input.inputs.splits[run.origin][extent.source] for extent in run.extents]
    run = dataclasses.replace(
        run, extents=tuple(extent._replace(first=0) for extent in run.extents)
    )
    span_sources = np.array([extent.source for extent in run.extents])
    ledger, tokens, last_records = Ledger(), 0, 0
    index, events, extra_columns = [np.empty(0, INDEX)], [np.empty(0, EVENT)], []
    kinds: dict[tuple[bool, str], int] = {}

    def placed(kind: np.dtype, which: Any) -> np.ndarray:
        rows = np.zeros(len(which), kind)
        rows["extent"], rows["record"] = extents[which], records.numbers[which]
        return rows

    for records in corpus.records(run, ledger, checks_filters=False):
        documents = corpus.encode(records, ledger)
        extents = span_sources.searchsorted(records.sources)
        assert documents.of_records is not None
        live = np.flatnonzero(documents.lengths)
        owners, contents = documents.of_records[live], corpus.contents(records)
        rows = placed(INDEX, owners)
        rows["side"] = np.array(
            [xxhash.xxh3_64_intdigest(contents[i]) for i in owners.tolist()], np.uint64
        )
        rows["added"] = np.broadcast_to(documents.added, len(documents))[live]
        rows["start"] = tokens + documents.offsets[live]
        file.write(
            _stored(documents.cut(np.unique(documents.offsets)), token_type(corpus), rows).data
        )
        index.append(rows)
        extra_columns += (
            [] if documents.extra_columns is None else [documents.extra_columns.take(live)]
        )
        for is_skip, name, which in records.events:
            if len(which):
                events.append(placed(EVENT, which))
                events[-1]["kind"] = kinds.setdefault((is_skip, name), len(kinds))
        tokens += documents.tokens
        last_records += int((extents == len(sources) - 1).sum())
    Inputs({run.origin: sources}).check_unchanged()
    arrays: dict[str, Any] = {"index": np.concatenate(index), "events": np.concatenate(events)}
    arrays = {name: array.view(np.uint8) for name, array in arrays.items()}
    if extra_columns:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), extra_columns[0].schema) as writer:
            writer.write_table(pa.concat_tables(extra_columns))
        arrays["kept"] = sink.getvalue()
    # A source's name depends on the other files, so an example holds its number instead.
    numbers = {(source.name, source.stamp): number for number, source in enumerate(sources)}
    examples = {
        name: case | {"source": numbers[case["source"], case["stamp"]]}
        if isinstance(case, dict)
        else case
        for name, case in ledger.examples.items()
    }
    more = f" and {len(sources) - 1:,} more" * (len(sources) > 1)
    about = {"source": sources[0].label + more, "last_records": last_records, "kinds": list(kinds)}
    about |= {"ledger": ledger.as_dict(), "examples": examples, "unread": ledger.unread}
    write_tail(file, arrays, about)


def _stored(documents: Documents, kind: np.dtype, rows: np.ndarray) -> np.ndarray:
    """The tokens as they are stored. It fills in the rest of the documents' `rows`."""
    ids = stored = documents.ids.values.astype(kind)
    if documents.loss_mask is not None:
        stored = ids + ids + documents.loss_mask.values
        labels, starts = np.flatnonzero(documents.loss_mask.values), documents.offsets[:-1]
        rows["first_label"] = np.append(labels, len(ids))[labels.searchsorted(starts)] - starts
        masks = _each(documents.loss_mask.values.view(np.uint8), documents.offsets)
        rows["labels_hash"] = list(map(xxhash.xxh32_intdigest, masks))
    hashes = b"".join(map(xxhash.xxh3_128_digest, _each(ids, documents.offsets)))
    rows["length"] = documents.lengths
    rows["ids_hash"] = np.frombuffer(hashes, "<u8").reshape(-1, 2)
    rows["check"] = _checks(_each(stored, documents.offsets), rows)
    return stored


def _each(values: np.ndarray, offsets: np.ndarray) -> Iterator[Any]:
    view = values.data
    return (view[start:stop] for start, stop in pairwise(offsets.tolist()))


def _checks(stored: Iterable[Any], rows: np.ndarray) -> np.ndarray:
    """Seeded by the rest of what a worker takes from the index, so that covers it too."""
    seeds = (rows["record"] * 4 + rows["added"]) ^ (rows["extent"].astype(np.int64) << 42)
    checks = map(xxhash.xxh3_64_intdigest, stored, seeds.astype(np.uint64).tolist())
    return np.fromiter(checks, np.uint64, len(rows))


def read_entry(entry: CacheFile, kind: np.dtype, numbers: np.ndarray) -> Read:
    has_kept = "kept" in entry.about["arrays"]
    if has_kept and not entry.is_intact():  # Kept columns have no check of their own.
        raise Damaged
    rows = entry.array("index", INDEX)[numbers]
    stored = entry.read(
        rows["start"] * kind.itemsize, rows["length"].astype(np.int64) * kind.itemsize
    )
    if not np.array_equal(_checks(stored, rows), rows["check"]):
        raise Damaged
    if not has_kept:
        return Read(stored, rows, None)
    kept = pa.ipc.open_stream(pa.py_buffer(entry.array("kept", np.uint8))).read_all()
    return Read(stored, rows, kept.take(numbers))


def reading_ledger(entry: CacheFile, names: list[str]) -> Ledger:
    """What was skipped and counted. `names` are those of its sources now."""
    whole = Ledger.from_dict(entry.about["ledger"])
    examples = {
        name: case | {"source": names[case["source"]]} if isinstance(case, dict) else case
        for name, case in entry.about["examples"].items()
    }
    skipped: Counter[str] = whole.skipped
    unread = dict(entry.about.get("unread", {}))
    return Ledger(
        skipped.total(), skipped=skipped, counts=whole.counts, examples=examples, unread=unread
    )
