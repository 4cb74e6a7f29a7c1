"""Built rows as a shuffled stream for one rank of many.

    row groups  |0 0 0 0|1 1 1 1|2 2 2|      of all shards, each in a shuffled order of its own
    slices      |1 1|2|0 0|2 2|0 0|1 1|      cut and shuffled: every rank computes the same order
    ranks       |---rank 0--|--rank 1--|x    equal runs of it; what is left over is reported
    chunks      |-----|-----|-----|----|     read, mixed and yielded one at a time

Chunks are the stream's shards, and are as long on one rank as on another, so DataLoader workers run
out together. There is no shuffle buffer: a checkpoint is a chunk's number and a row in it.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokpack.core.ragged import cut_runs, offsets_of
from tokpack.formats.built_folder import Built
from tokpack.formats.parquet import ShardFile
from tokpack.formats.provenance import Shard
from tokpack.packing.shuffle import permutation

# These fix the order and what a checkpoint counts, so a change would break the stored ones.
_SLICES_A_CHUNK = 8
_LEAST_CHUNKS = 16
_TABLES_A_ROW_GROUP = 8


@dataclass(frozen=True)
class Reader:
    built: Built
    shards: Sequence[Shard]
    key: tuple[int, int] | None
    start: int  # This rank's run of the order.
    rows: int

    @property
    def group_rows(self) -> int:
        return self.built.provenance["row_group_rows"]

    @property
    def slice_rows(self) -> int:
        return min(self.group_rows, -(-self.rows // (_LEAST_CHUNKS * _SLICES_A_CHUNK)))

    @functools.cached_property
    def chunks(self) -> list[range]:
        """Each chunk's places in the order."""
        places = range(self.start, self.start + self.rows)
        step = self.slice_rows * _SLICES_A_CHUNK
        return [places[first : first + step] for first in range(0, self.rows, step)]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self._read(0, None).schema.remove_metadata()

    def tables(self, shards: list[int]) -> Iterator[tuple[str, pa.Table]]:
        step = -(-self.group_rows // _TABLES_A_ROW_GROUP)
        for chunk in (self.chunks[shard] for shard in shards):
            rows, order = (
                self._rows(chunk.start, chunk.stop),
                self._order(len(chunk), 2, chunk.start),
            )
            for first in range(0, len(chunk), step):
                yield str(chunk[first]), rows.take(order[first : first + step])

    def _rows(self, start: int, stop: int) -> pa.Table:
        slices, edges = self._slices
        read = functools.lru_cache(maxsize=2)(self._read)
        tables = []
        for index in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
            shard, group, first = slices[index].tolist()
            table, shift = read(shard, group), first - edges[index]
            wanted = slice(max(start, edges[index]) + shift, min(stop, edges[index + 1]) + shift)
            tables.append(table.take(self._order(len(table), 1, shard, group)[wanted]))
        return pa.concat_tables(tables).combine_chunks()

    @functools.cached_property
    def _slices(self) -> tuple[np.ndarray, np.ndarray]:
        """The shard, row group and first row of each slice, and where each begins in the order."""
        shard_of, group_starts, group_rows = cut_runs(
            np.array([s["rows"] for s in self.shards]), self.group_rows
        )
        group_of, firsts, sizes = cut_runs(group_rows, self.slice_rows)
        slices = np.stack(
            [shard_of[group_of], group_starts[group_of] // self.group_rows, firsts], 1
        )
        order = self._order(len(slices), 0)
        return slices[order], offsets_of(sizes[order])

    def _order(self, count: int, *what: int) -> np.ndarray:
        return np.arange(count) if self.key is None else permutation(count, *what, *self.key)

    def _read(self, shard: int, group: int | None) -> pa.Table:
        """One row group, or with None the shard's columns with no rows."""
        listed = self.shards[shard]
        with self.built.reading(listed["path"]), self.built.folder.open(listed["path"]) as stored:
            file = ShardFile(stored, check_pages=True)
            is_whole = file.metadata.num_rows == listed["rows"]
            self.built.require(is_whole, listed["path"], "does not have the listed rows")
            return file.schema_arrow.empty_table() if group is None else file.group(group)
