"""Ragged arrays: many sequences in one flat buffer.

    values   1 2 3 4 5 6
    offsets  0 2 2 6          [1, 2], [], [3, 4, 5, 6]

To move sequences, Arrow is shown each one as a byte string. It then copies whole sequences, where
NumPy would need an index for every token.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, DTypeLike

# An older pyarrow cannot be relied on to make an array of views from buffers.
_HAS_VIEWS = int(pa.__version__.partition(".")[0]) >= 21
# `pa.scalar` would import pandas.
_NO_SEPARATOR = pa.Array.from_buffers(
    pa.large_binary(), 1, [None, pa.py_buffer(bytes(16)), pa.py_buffer(b"")]
)[0]


def pooled(size: int, dtype: DTypeLike) -> np.ndarray:
    """`np.empty` from Arrow's pool, which reuses its memory where NumPy would fault in new pages."""
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(dtype).itemsize), dtype)


def offsets_of(lengths: ArrayLike) -> np.ndarray:
    sizes = np.ravel(lengths)
    offsets = np.zeros(len(sizes) + 1, np.int64)
    sizes.cumsum(dtype=np.int64, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray | list[int], sizes: np.ndarray | list[int]) -> np.ndarray:
    """The numbers of each range, one range after another."""
    offsets = offsets_of(sizes)
    return np.repeat(starts - offsets[:-1], sizes) + np.arange(offsets[-1])


def cut_runs(sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut runs into pieces of at most `most`: each piece's run, its start in it, and its size."""
    counts = -(-sizes // most)
    origins = np.repeat(np.arange(len(sizes)), counts)
    starts = (np.arange(len(origins)) - offsets_of(counts)[origins]) * most
    return origins, starts, np.minimum(sizes[origins] - starts, most)


def paint(size: int, starts: np.ndarray, stops: np.ndarray, values: Any, other: int) -> np.ndarray:
    """An array with `values` in runs that are in order and apart, and `other` between them."""
    edges, run_values = (
        np.full(2 * len(starts) + 2, size),
        np.empty(2 * len(starts) + 1, values.dtype),
    )
    edges[0], edges[1:-1:2], edges[2:-1:2] = 0, starts, stops
    run_values[0::2], run_values[1::2] = other, values
    return np.repeat(run_values, np.diff(edges))


def batch_edges(sizes: np.ndarray, about: int) -> list[int]:
    """Indices that cut `sizes` into runs of about that sum, both ends among them."""
    ends = offsets_of(sizes)
    return np.unique([0, *ends.searchsorted(range(0, ends[-1], about)), len(sizes)]).tolist()


def as_arrow(values: np.ndarray) -> pa.Array:
    """`pa.array` for numbers, without its import of pandas, which takes a fifth of a small build."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffers = [None, pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def as_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """`column.to_numpy`, without its import of pandas for plain integers."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if column.null_count or not pa.types.is_integer(column.type):
        return column.to_numpy(zero_copy_only=False)
    data = memoryview(column.buffers()[1] or b"").toreadonly()
    return np.frombuffer(data, str(column.type), column.offset + len(column))[column.offset :]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def holds_integer_lists(kind: pa.DataType) -> bool:
    return is_list(kind) and pa.types.is_integer(kind.value_type)


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    offsets: np.ndarray  # int64, from 0 to len(values)

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: ArrayLike) -> Self:
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[Any]], dtype: DTypeLike = np.int32) -> Self:
        offsets = offsets_of([len(items) for items in lists])
        return cls(np.fromiter(chain.from_iterable(lists), dtype, offsets[-1]), offsets)

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray) -> Self:
        """Null lists become empty ones."""
        lengths = pc.list_value_length(column)
        lengths = lengths.fill_null(0) if lengths.null_count else lengths
        return cls.from_lengths(as_numpy(pc.list_flatten(column)), as_numpy(lengths))

    @classmethod
    def concat(cls, batches: Sequence["Ragged"]) -> Self:
        values = pooled(sum(len(batch.values) for batch in batches), batches[0].values.dtype)
        np.concatenate([batch.values for batch in batches], out=values)
        return cls.from_lengths(values, np.concatenate([batch.lengths for batch in batches]))

    @classmethod
    def taker(cls, batches: Sequence["Ragged"]) -> Callable[[np.ndarray], "Ragged"]:
        """A function like `concat(batches).take`, without the first copy, by way of Arrow's views."""
        if not _HAS_VIEWS:
            return cls.concat(batches).take
        views = pa.concat_arrays([batch._as_bytes().cast(pa.binary_view()) for batch in batches])
        _, pointers, *data = views.buffers()
        data = [buffer or pa.py_buffer(b"") for buffer in data]

        def take(order: np.ndarray) -> Ragged:
            # Arrow has no `take` for views, each of which is 16 bytes.
            taken = np.frombuffer(pointers, "V16", len(views))[order].view(np.uint8)
            chosen = pa.Array.from_buffers(
                views.type, len(order), [None, pa.py_buffer(taken), *data]
            )
            return batches[0]._from_bytes(chosen.cast(pa.large_binary()))

        return take

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def sums(self) -> np.ndarray:
        sums, filled = np.zeros(len(self), np.int64), self.lengths > 0
        sums[filled] = np.add.reduceat(self.values, self.offsets[:-1][filled], dtype=np.int64)
        return sums

    def with_values(self, values: np.ndarray) -> "Ragged":
        return Ragged(values, self.offsets)

    def cut(self, edges: np.ndarray) -> "Ragged":
        """The values between consecutive `edges`, as new sequences. Nothing is copied."""
        return Ragged(self.values[edges[0] : edges[-1]], edges - edges[0])

    def take(self, order: np.ndarray) -> "Ragged":
        return self._from_bytes(self._as_bytes().take(as_arrow(np.asarray(order, np.int64))))

    def extend(self, before: ArrayLike, first: float, after: ArrayLike, last: float) -> "Ragged":
        """Put `before` copies of `first` and `after` copies of `last` around each sequence."""
        head, tail = self._filled(before, first), self._filled(after, last)
        if not (head or tail):
            return self
        joined = pc.binary_join_element_wise(*head, self._as_bytes(), *tail, _NO_SEPARATOR)
        return self._from_bytes(joined)

    def to_arrow(self) -> pa.ListArray:
        return pa.ListArray.from_arrays(
            as_arrow(self.offsets).cast(pa.int32()), as_arrow(self.values)
        )

    def _filled(self, counts: ArrayLike, value: float) -> list[pa.Array]:
        """That many copies of `value` for each sequence, or nothing if there are none at all."""
        if not np.count_nonzero(counts):
            return []
        offsets = offsets_of(np.full(len(self), counts))
        return [Ragged(np.full(offsets[-1], value, self.values.dtype), offsets)._as_bytes()]

    def _as_bytes(self) -> pa.Array:
        values = np.ascontiguousarray(self.values).view(np.uint8)
        buffers = [None, pa.py_buffer(self.offsets * self.values.itemsize), pa.py_buffer(values)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    def _from_bytes(self, strings: pa.Array) -> "Ragged":
        _, offsets, values = strings.buffers()
        edges = np.frombuffer(offsets, np.int64, len(strings) + 1) // self.values.itemsize
        return Ragged(np.frombuffer(values, self.values.dtype, edges[-1]), edges)


def regroup(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Yield the rows in tables of exactly `rows`, but for the last. Nothing is copied."""
    held: list[pa.Table] = []
    room = rows
    for table in tables:
        while len(table) >= room:
            yield pa.concat_tables([*held, table.slice(0, room)])
            table, held, room = table.slice(room), [], rows
        if len(table):
            held.append(table)
            room -= len(table)
    if held:
        yield pa.concat_tables(held)


def same_rows(first: pa.Table, second: pa.Table) -> bool:
    # As text, a NaN equals itself.
    return first.equals(second) or repr(first.to_pylist()) == repr(second.to_pylist())
