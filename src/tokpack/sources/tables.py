"""Parquet files, Arrow files and dataset objects: sources that are addressed by row."""

import functools
import struct
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby, islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokpack.core import limits
from tokpack.core.ragged import holds_integer_lists
from tokpack.formats.parquet import FOOTER_KEY, chunk_range
from tokpack.sources.columns import Columns, MissingColumn
from tokpack.sources.files import FileSource, too_long
from tokpack.sources.source import Block, Segment, Source

# Sizes understate text that repeats, so a batch is bounded in rows too.
_MOST_BATCH_ROWS = 2048
# Every piece of a row group decodes the pieces before it. A cap keeps that cost linear.
_MOST_PIECES = 8
_MAGIC = b"ARROW1"
_UNTHREADED = pa.ipc.IpcReadOptions(use_threads=False)
_EXTENT = np.dtype([("offset", "<i8"), ("head", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_DICTIONARIES, _BATCHES = 2, 3  # Fields of an Arrow file's footer.
# The wanted columns, and the names of the others.
_Batch = tuple[pa.RecordBatch, tuple[str, ...]]


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(_MOST_BATCH_ROWS, rows * limits.BATCH_BYTES // max(size, 1)))


def _even_segments(start: int, rows: int, size: int, pieces: int) -> list[Segment]:
    pieces = min(rows, max(1, pieces))
    edges = [(rows * piece // pieces, rows * (piece + 1) // pieces) for piece in range(pieces)]
    return [Segment(start + a, start + b, size * (b - a) // rows, b - a) for a, b in edges]


def _wanted(batch: pa.RecordBatch, found: dict[str, str]) -> pa.RecordBatch:
    return pa.record_batch({name: batch[spelling] for name, spelling in found.items()})


def _block(batch: pa.RecordBatch, unread: tuple[str, ...], label: str, first_row: int) -> Block:
    return Block(batch, batch.nbytes, lambda i: f"{label}, row {first_row + i + 1}", unread=unread)


class _GroupedFile(FileSource):
    """A file of row groups, each of which is decoded from its start."""

    @property
    @abstractmethod
    def groups(self) -> list[tuple[int, int]]:
        """The rows and the decoded bytes of each group."""

    @abstractmethod
    def batches(self, groups: range, columns: Columns) -> Iterator[_Batch]:
        """The rows of the given groups, in batches."""

    def segments(self, weight: int) -> list[Segment]:
        segments, start = [], 0
        for rows, size in self.groups:
            if rows and size > rows * limits.DOCUMENT_BYTES:
                raise too_long(f"{self.label}, row {start + 1}", "a row here", "Split it.")
            segments += _even_segments(start, rows, size, min(_MOST_PIECES, size // weight))
            start += rows
        return segments

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        firsts = [0, *accumulate(rows for rows, _ in self.groups)]
        groups = range(bisect_right(firsts, start) - 1, bisect_left(firsts, stop))
        row = firsts[groups.start]
        for batch, unread in self.batches(groups, columns):
            if len(wanted := batch[max(start - row, 0) : stop - row]):
                yield _block(wanted, unread, self.label, max(start, row))
            row += len(batch)
            if row >= stop:
                return


class ParquetFile(_GroupedFile):
    @functools.cached_property
    def groups(self) -> list[tuple[int, int]]:
        with self.open_stored() as stored:
            footer = pq.read_metadata(stored)
        groups = map(footer.row_group, range(footer.num_row_groups))
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def batches(self, groups: range, columns: Columns) -> Iterator[_Batch]:
        with self.open_stored() as stored:
            # With these settings a row group is read page by page, however large it is.
            file = pq.ParquetFile(stored, buffer_size=limits.BATCH_BYTES, pre_buffer=False)
            is_shard = FOOTER_KEY.encode() in (file.metadata.metadata or {})
            found = columns.in_header(file.schema_arrow.names, self.label, is_shard)
            unread = columns.unread(file.schema_arrow.names, found)
            for index in groups:
                rows, names = _batch_rows(*self.groups[index]), list(dict.fromkeys(found.values()))
                for batch in file.iter_batches(rows, [index], names, use_threads=False):
                    yield _wanted(batch, found), unread

    def byte_ranges(
        self, stored: BinaryIO, start: int, stop: int, columns: Columns
    ) -> list[tuple[int, int]] | None:
        """The footer, and the wanted columns of each row group that is read."""
        footer = pq.read_metadata(stored)
        try:
            found = columns.in_record(tuple(footer.schema.to_arrow_schema().names))
        except MissingColumn:
            return None
        wanted = tuple(f"{name}." for name in found.values())
        ranges, row = [(self.size - footer.serialized_size - 8, self.size)], 0
        for group in map(footer.row_group, range(footer.num_row_groups)):
            if row < stop and start < row + group.num_rows:
                for chunk in map(group.column, range(group.num_columns)):
                    if f"{chunk.path_in_schema}.".startswith(wanted):
                        ranges.append(chunk_range(chunk))
            row += group.num_rows
        return ranges


class ArrowFile(_GroupedFile):
    """Arrow IPC, as a file (Feather) or as a stream (the `datasets` cache)."""

    @functools.cached_property
    def groups(self) -> list[tuple[int, int]]:
        return [(len(batch), batch.nbytes) for batch in self._stored_batches(0, None)]

    def batches(self, groups: range, columns: Columns) -> Iterator[_Batch]:
        for batch in self._stored_batches(groups.start, groups.stop):
            found = columns.in_header(batch.schema.names, self.label)
            wanted, unread = _wanted(batch, found), columns.unread(batch.schema.names, found)
            rows = _batch_rows(len(batch), batch.nbytes)
            yield from ((wanted.slice(start, rows), unread) for start in range(0, len(batch), rows))

    def checksum(self, start: int, stop: int, columns: Columns) -> str | None:
        """Hash a local file by its rows, which need no decoding."""
        if "://" in self.url:
            return super().checksum(start, stop, columns)
        checksum = xxhash.xxh3_128()
        for block in self.read(start, stop, columns):
            # Unlike `serialize`, a stream holds the schema and the dictionaries too.
            rows, sink = pa.table(block.items), pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, rows.schema) as stream:
                stream.write_table(rows)
            checksum.update(sink.getvalue())
        return checksum.hexdigest()

    def _stored_batches(self, start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
        # In a mapped file, a batch that is passed over is never read.
        with self.open_stored() if "://" in self.url else pa.memory_map(self.url) as stored:
            is_stream = stored.read(6) != _MAGIC
            stored.seek(0)
            if is_stream:
                yield from islice(pa.ipc.open_stream(stored, options=_UNTHREADED), start, stop)
            elif "://" in self.url:
                yield from _remote_batches(stored, self.size, slice(start, stop))
            else:
                file = pa.ipc.open_file(stored, options=_UNTHREADED)
                yield from map(file.get_batch, range(file.num_record_batches)[start:stop])


class DatasetSource(Source):
    def __init__(self, dataset: Any, split: str) -> None:
        # A build from files needs no `datasets`.
        from tokpack.datasets_internals import fingerprint_of

        self.version = fingerprint_of(dataset)
        self.name = f"{split}@{self.version}"
        self.label = f"the dataset's {split} split"
        # A selection shares its parent's table, so it weighs its share of that.
        self.size = dataset.data.nbytes * len(dataset) // max(len(dataset.data), 1)
        self._dataset = dataset.with_format("arrow")

    def segments(self, weight: int) -> list[Segment]:
        return _even_segments(0, len(self._dataset), self.size, self.size // weight)

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        found = columns.in_header(self._dataset.column_names, self.label)
        unread = columns.unread(self._dataset.column_names, found)
        # An id takes far less work than text of its size, so a batch's fixed cost would rule.
        types = self._dataset.data.schema
        are_ids = all(holds_integer_lists(types.field(name).type) for name in found.values())
        rows = _batch_rows(len(self._dataset), self.size) * (4 if are_ids else 1)
        for first in range(start, stop, rows):
            table = self._dataset[first : min(first + rows, stop)]
            (batch,) = table.select(list(set(found.values()))).combine_chunks().to_batches()
            yield _block(_wanted(batch, found), unread, self.label, first)


def _remote_batches(stored: BinaryIO, size: int, which: slice) -> Iterator[pa.RecordBatch]:
    """Batches of an Arrow IPC file that only Python can open. No others are downloaded.

    `pyarrow.ipc.open_file` reads the footer on a thread of Arrow's, whatever its options, and a
    thread that still holds a Python file at exit aborts the process. So Arrow is given small files in
    its own memory: the dictionaries, a run of batches, and the footer with their offsets changed.

        "ARROW1" | schema | dictionaries and batches | footer | the footer's size | "ARROW1"
    """
    stored.seek(max(size - 10, 0))
    end = stored.read(10)
    footer_size = int.from_bytes(end[:4], "little")
    if not end.endswith(_MAGIC) or footer_size > size - 10:
        raise EOFError("it has no Arrow footer")
    stored.seek(size - 10 - footer_size)
    footer = stored.read(footer_size + 10)
    # Arrow checks the footer here, before any offset in it is followed.
    count = _excerpt(stored, footer, []).num_record_batches
    offsets = _extents(footer, _BATCHES)["offset"]
    for _, run in groupby(range(count)[which], lambda i: offsets[i] // limits.BATCH_BYTES):
        wanted = list(run)
        yield from map(_excerpt(stored, footer, wanted).get_batch, wanted)


def _excerpt(stored: BinaryIO, footer: bytes, batches: list[int]) -> pa.ipc.RecordBatchFileReader:
    file, changed = pa.BufferOutputStream(), bytearray(footer)
    file.write(_MAGIC.ljust(8, b"\0"))
    if batches:
        extents = _extents(changed, _BATCHES)
        for extent in [*_extents(changed, _DICTIONARIES), *(extents[i] for i in batches)]:
            stored.seek(int(extent["offset"]))
            extent["offset"] = file.tell()
            file.write(stored.read(int(extent["head"] + extent["body"])))
    file.write(changed)
    return pa.ipc.open_file(file.getvalue(), options=_UNTHREADED)


def _extents(footer: bytes | bytearray, field: int) -> np.ndarray:
    """A view of one list in the footer, which is a FlatBuffers table."""

    def number(kind: str, at: int) -> int:
        return struct.unpack_from(f"<{kind}", footer, at)[0]

    table = number("I", 0)
    slots, slot = table - number("i", table), 4 + 2 * field
    if slot >= number("H", slots) or not number("H", slots + slot):
        return np.empty(0, _EXTENT)
    pointer = table + number("H", slots + slot)
    start = pointer + number("I", pointer)
    return np.frombuffer(footer, _EXTENT, number("I", start), start + 4)
