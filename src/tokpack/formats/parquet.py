"""Parquet, in which a unit's rows are one shard."""

import functools
import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, groupby, zip_longest
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokpack.core import limits
from tokpack.core.errors import counted, listing
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged, regroup, same_rows
from tokpack.engines.local import available_cores
from tokpack.formats.built_folder import Built
from tokpack.formats.format import Format, Joined, StagedUnit, WriterSpec, hash_end_rows
from tokpack.formats.joining import Joiner
from tokpack.formats.provenance import PROVENANCE, Shard, describe_features
from tokpack.storage.failures import failing
from tokpack.storage.folder import CountedFile
from tokpack.storage.threads import write_behind

FOOTER_KEY = "tokpack"
# A hash of a shard's `input_ids` alone, in its footer and the provenance. Folders before 0.4.0 have none.
IDS_HASH = "input_ids_xxh3"
_SETTINGS = {
    # Plain zstd is smaller than a dictionary here, and no slower.
    "compression": "zstd",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,  # A stream reads too little of a shard to hash it.
    "write_batch_size": 2**16,
    "data_page_size": 2**18,
}
# Groups and batches of input end at different indices, so with fewer each thread waits for the other.
_GROUPS_IN_FLIGHT = 3


class ShardFile(pq.ParquetFile):
    """A Parquet file that is read on the caller's thread alone.

    A thread of Arrow's that still holds a Python file when Python exits aborts the process.
    """

    def __init__(
        self, file: BinaryIO, check_pages: bool = False, footer: pq.FileMetaData | None = None
    ) -> None:
        super().__init__(
            file, metadata=footer, pre_buffer=False, page_checksum_verification=check_pages
        )

    def group(self, number: int, columns: Sequence[str] | None = None) -> pa.Table:
        return self.read_row_group(number, columns, use_threads=False)


def chunk_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Where one column of a row group starts and stops in its file."""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    return start, start + chunk.total_compressed_size


class Parquet(Format):
    name = "parquet"
    holds_rows = True

    def names(self, splits: Iterable[str]) -> list[str]:
        return ["data"]

    def owns(self, path: str) -> bool:
        return path.startswith("data/")

    def write_unit(
        self,
        tables: Iterable[pa.Table],
        spec: WriterSpec,
        footer: Callable[[], Any],
        file: CountedFile,
    ) -> dict[str, str]:
        hashes: dict[str, str] = {}
        ids_hash = xxhash.xxh3_128()
        # The schema holds none of the metadata of `datasets`, which its old versions cannot read.
        # Without the buffer, the writing thread would wait for Python's lock twice a page.
        with (
            pa.output_stream(pa.PythonFile(file, "w"), buffer_size=limits.MIB) as buffered,
            pq.ParquetWriter(buffered, spec.schema, **_SETTINGS) as writer,
        ):

            def write(group: pa.Table) -> None:
                writer.write_table(group, len(group))
                hash_end_rows(hashes, group)
                _hash_ids(ids_hash, [*map(Ragged.from_arrow, group["input_ids"].chunks)])

            write_behind(write, regroup(tables, spec.group_rows), _GROUPS_IN_FLIGHT)
            of_ids = {IDS_HASH: ids_hash.hexdigest()}
            writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer() | of_ids)})
        return hashes | of_ids

    def join(
        self, joiner: Joiner, split: str, units: Iterator[StagedUnit], spec: WriterSpec
    ) -> Joined:
        joined, first_row, finished = Joined(), 0, list(units)
        for number, (unit, staged, receipt) in enumerate(finished):
            path, rows = _shard_path(split, number, len(finished)), receipt["ledger"]["rows"]
            shard: Any = {"path": path, "unit": unit, "first_row": first_row, "rows": rows}
            hashes = ("bytes", "sha256", "first_row_sha256", "last_row_sha256", IDS_HASH)
            joined.shards.append(shard | {name: receipt[name] for name in hashes})
            joined.moves[staged] = path
            first_row += rows
        return joined

    def check_split(self, built: Built, split: str) -> None:
        listed = built.provenance["splits"][split]
        shards, stored = listed["shards"], listed["ledger"]
        for number, shard in enumerate(shards):
            is_in_order = shard["path"] == _shard_path(split, number, len(shards))
            built.require(is_in_order, shard["path"], "is listed out of order")
        # Hashing, decoding and downloading all release the interpreter's lock.
        with ThreadPoolExecutor(min(available_cores(), 8)) as pool:
            ledgers = list(pool.map(functools.partial(_checked_ledger, built, split), shards))
        ledgers.append(Ledger.from_dict(listed["ledger_of_rowless_units"]))
        total = Ledger.total(ledgers).as_dict()
        differing = [key for key in total | stored if total.get(key) != stored.get(key)]
        problem = f"has a ledger for {split} that differs from its shards' in {listing(differing)}"
        built.require(not differing, PROVENANCE, problem)

    def units_in(self, shard: Shard) -> list[int]:
        return [shard["unit"]]

    def has_rows(self, built: Built, split: str, unit: int, rows: Iterator[pa.Table]) -> bool:
        (shard,) = (shard for shard in built.shards(split) if shard["unit"] == unit)
        passed_over = set(built.provenance.get("processed_columns", [])) - {"input_ids"}
        with built.folder.open(shard["path"]) as stored:
            file = ShardFile(stored)
            names = [name for name in file.schema_arrow.names if name not in passed_over]
            groups = (file.group(group, names) for group in range(file.num_row_groups))
            return all(
                ours is not None
                and theirs is not None
                and set(names) <= set(theirs.column_names)
                and same_rows(ours, theirs.select(names))
                for ours, theirs in zip_longest(
                    groups, regroup(rows, built.provenance["row_group_rows"])
                )
            )

    def count_rows(self, built: Built, split: str) -> int:
        return built.provenance["splits"][split]["ledger"]["rows"]

    def read_rows(
        self, built: Built, split: str, numbers: list[int], columns: Sequence[str]
    ) -> Iterator[pa.Table]:
        folder, shards = built.folder, built.shards(split)
        first_rows = [shard["first_row"] for shard in shards]
        for index, in_shard in groupby(
            numbers, lambda number: bisect_right(first_rows, number) - 1
        ):
            path = shards[index]["path"]
            indices = [number - first_rows[index] for number in in_shard]
            what = f"Cannot read {folder.label}/{path}"
            with (
                failing(what, "Run `tokpack verify`.", IndexError, pa.ArrowException),
                folder.open_unbuffered(path) as file,
            ):
                yield from _rows_of(ShardFile(file), indices, columns)


def _rows_of(shard: ShardFile, indices: list[int], columns: Sequence[str]) -> Iterator[pa.Table]:
    sizes = (shard.metadata.row_group(group).num_rows for group in range(shard.num_row_groups))
    starts = [0, *accumulate(sizes)]
    columns = [name for name in columns if name in shard.schema_arrow.names]
    for group, in_group in groupby(indices, lambda index: bisect_right(starts, index) - 1):
        table = shard.group(group, columns)
        for index in in_group:
            yield table.take([index - starts[group]])


def _hash_ids(hasher: xxhash.xxh3_128, chunks: list[Ragged]) -> None:
    """Hash one row group, however it is cut into chunks."""
    for numbers in (*(ids.lengths for ids in chunks), *(ids.values for ids in chunks)):
        hasher.update(np.ascontiguousarray(numbers, "<i4").data)


def _shard_path(split: str, number: int, shards: int) -> str:
    # `datasets` reads the files in the order of their names.
    digits = max(5, len(str(shards)))
    return f"data/{split}-{number:0{digits}d}-of-{shards:0{digits}d}.parquet"


def _checked_ledger(built: Built, split: str, shard: Shard) -> Ledger:
    provenance, path = built.provenance, shard["path"]
    with built.intact(shard) as stored:
        file = ShardFile(stored)
        footer = json.loads(file.metadata.metadata[FOOTER_KEY.encode()])
        origin = [footer["fingerprint"], footer["split"], footer["unit"]]
        is_its_own = origin == [provenance["fingerprint"], split, shard["unit"]]
        built.require(is_its_own, path, "belongs to another recipe, split or unit")
        features = describe_features(file.schema_arrow)
        built.require(features == provenance["features"], path, "has other columns than listed")
        rows, tokens, group_rows = 0, 0, provenance["row_group_rows"]
        hashes: dict[str, str] = {}
        ids_hash = xxhash.xxh3_128()
        for group in range(file.num_row_groups):
            built.require(rows == group * group_rows, path, "has other row groups than listed")
            table = file.group(group, ["input_ids"])
            ids = Ragged.from_arrow(table["input_ids"])
            built.check_ids(ids.values, path)
            _hash_ids(ids_hash, [ids])
            hash_end_rows(hashes, table)
            rows, tokens = rows + len(table), tokens + len(ids.values)
    built.require(rows == shard["rows"], path, f"has {counted(rows, 'row')}, not {shard['rows']:,}")
    built.require(
        hashes.items() <= shard.items(), path, "has another first or last row than listed"
    )
    has_its_ids = shard.get(IDS_HASH) in (None, ids_hash.hexdigest())
    built.require(has_its_ids, path, "has other ids than listed")
    ledger = Ledger.from_dict(footer["ledger"])
    is_counted = (rows, tokens) == (ledger.rows, ledger.row_tokens)
    built.require(is_counted, path, "does not match its own ledger")
    return ledger
