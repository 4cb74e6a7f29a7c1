"""Built rows as a shuffled stream for one rank of many.

    row groups  |0 0 0 0|1 1 1 1|2 2 2|      of all shards, each in a shuffled order of its own
    slices      |1 1|2|0 0|2 2|0 0|1 1|      cut and shuffled: every rank computes the same order
    ranks       |---rank 0--|--rank 1--|x    equal runs of it; what is left over is reported
    chunks      |-----|-----|-----|----|     read, mixed and yielded one at a time

Chunks are the stream's shards, and are as long on one rank as on another, so DataLoader workers run
out together. There is no shuffle buffer: a checkpoint is a chunk's number and a row in it.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokpack.core.ragged import cut_runs, offsets_of
from tokpack.packing.shuffle import permutation
from tokpack.training.row_groups import RowGroups

# These fix the order and what a checkpoint counts, so a change would break stored checkpoints.
_SLICES_PER_CHUNK = 8
_LEAST_CHUNKS = 16
_TABLES_PER_GROUP = 8

_CACHED_GROUPS = 2 * _LEAST_CHUNKS * _SLICES_PER_CHUNK


@dataclass(frozen=True)
class StreamReader:
    groups: RowGroups
    key: tuple[int, int] | None
    start: int  # This rank's first position in the order.
    rows: int

    @property
    def slice_rows(self) -> int:
        return min(self.groups.most_rows, -(-self.rows // (_LEAST_CHUNKS * _SLICES_PER_CHUNK)))

    @functools.cached_property
    def chunks(self) -> list[range]:
        """Each chunk's positions in the order."""
        positions = range(self.start, self.start + self.rows)
        step = self.slice_rows * _SLICES_PER_CHUNK
        return [positions[first : first + step] for first in range(0, self.rows, step)]

    def tables(self, shards: list[int]) -> Iterator[tuple[str, pa.Table]]:
        step = -(-self.groups.most_rows // _TABLES_PER_GROUP)
        for chunk in (self.chunks[shard] for shard in shards):
            rows = self._rows(chunk.start, chunk.stop)
            order = self._order(len(chunk), 2, chunk.start)
            for first in range(0, len(chunk), step):
                yield str(chunk[first]), rows.take(order[first : first + step])

    def _rows(self, start: int, stop: int) -> pa.Table:
        slices, edges = self._slices
        read = functools.lru_cache(maxsize=2)(self._cached_groups.read)
        tables = []
        for index in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
            group, first = slices[index].tolist()
            table, shift = read(group), first - edges[index]
            name = int(self.groups.shard_of[group]), int(self.groups.number_in_shard[group])
            wanted = slice(max(start, edges[index]) + shift, min(stop, edges[index + 1]) + shift)
            tables.append(table.take(self._order(len(table), 1, *name)[wanted]))
        return pa.concat_tables(tables).combine_chunks()

    @functools.cached_property
    def _slices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row group and first row of each slice, and where each begins in the order."""
        group_of, firsts, sizes = cut_runs(self.groups.sizes, self.slice_rows)
        slices = np.stack([group_of, firsts], 1)
        order = self._order(len(slices), 0)
        return slices[order], offsets_of(sizes[order])

    def _order(self, count: int, *what: int) -> np.ndarray:
        return np.arange(count) if self.key is None else permutation(count, *what, *self.key)

    @functools.cached_property
    def _cached_groups(self) -> RowGroups:
        """The row groups, with a cache of the downloaded bytes that will be needed again.

        A slice can span two chunks. If slices are smaller than groups, a rank may return to any
        group, but then it has only about `_LEAST_CHUNKS` chunks.
        """
        groups = self.groups
        is_sliced = self.slice_rows < groups.most_rows and not groups.built.folder.is_local
        return RowGroups(groups.built, groups.split, _CACHED_GROUPS if is_sliced else 1)
