"""Divide sources into units, from the input and the options alone.

    sources   |------ a.jsonl ------|-- b.csv --|c|d|
    segments  |----|----|----|------|-----------|-|-|
    units     |---------|-----------|---------------|

Units are runs of segments of about equal weight. Where documents have numbers, each edge between
units moves on to the next window's start, so no unit reads far into another's segments.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise
from typing import Any

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted, named
from tokpack.core.ragged import offsets_of
from tokpack.sources.columns import Columns
from tokpack.sources.inputs import Input
from tokpack.sources.reading import Extent, InputUnit, reading
from tokpack.sources.source import SEGMENTS_A_UNIT, Segment, Source

# From a split's number of documents to the numbers at which its windows start and end.
WindowEdges = Callable[[int], np.ndarray]
_ENTRY_BYTES = 32 * limits.MIB
# Files under this size share the entries of the token cache with their neighbours.
_SMALL_FILE = limits.MIB


def plan_units(
    input: Input,
    columns: Columns,
    window_edges: WindowEdges | None = None,
    *,
    with_firsts: bool = False,
    by_file: bool = False,
) -> dict[str, list[InputUnit]]:
    """Cut each split into units.

    `with_firsts` gives each extent its first record's number, for which it may read the input.
    With `by_file` the units are the token cache's, which no other file and no option moves.
    """
    options = input.options
    splits, held_out, most = input.splits, options.validation_docs, options.max_docs
    if held_out and ("train" not in splits or "validation" in splits):
        raise TokpackError(
            f"{named('validation_docs')} needs an input with a train split and no validation split. "
            f"Leave it out, or choose the input with {named('splits', {'train': 'NAME'})}."
        )
    plan = {}
    for split, sources in splits.items():
        layout = _Layout(split, sources, _ENTRY_BYTES if by_file else options.unit_bytes, by_file)
        if held_out and split == "train":
            total = layout.scan(columns)
            if total <= held_out:
                raise TokpackError(
                    f"{named('validation_docs', held_out)} leaves none of the "
                    f"{counted(total, 'document')} for train. Lower it."
                )
            ranges = {split: range(total - held_out), "validation": range(total - held_out, total)}
        elif window_edges or most is not None:
            ranges = {split: range(layout.scan(columns, most))}
        else:
            plan[split] = layout.whole_units(columns if with_firsts else None)
            continue
        for name, records in ranges.items():
            plan[name] = layout.numbered_units(name, records[:most], window_edges)
    return plan


class _Layout:
    """The segments of one split of the input, each with the index of its source."""

    def __init__(
        self, origin: str, sources: Sequence[Source], unit_bytes: int, by_file: bool
    ) -> None:
        self._by_file = by_file
        self._origin, self._sources, self._unit_bytes = origin, sources, unit_bytes
        self._segments: list[tuple[int, Segment]] = []

    def scan(
        self, columns: Columns | None, enough: int | None = None, only_cut: bool = False
    ) -> int:
        """Find the segments. With `columns`, count records too, until there are `enough`."""

        def cut(index: int) -> list[tuple[int, Segment]]:
            with reading(self._sources[index]) as source:
                weight = max(1, self._unit_bytes // SEGMENTS_A_UNIT)
                segments = source.segments(weight)
            if only_cut and len(segments) == 1:  # Its first record is number 0.
                segments = [segments[0]._replace(records=0)]
            return [(index, segment) for segment in segments]

        def with_count(found: tuple[int, Segment]) -> tuple[int, Segment]:
            index, segment = found
            if segment.records is not None or not columns:
                return found
            records = 0
            with reading(self._sources[index]) as source:
                for count in source.counts(segment.start, segment.stop, columns):
                    records += count
                    if enough is not None and records >= enough:
                        break
            return index, segment._replace(records=records)

        # Threads overlap downloads, decompression and long reads; elsewhere they only cost.
        is_threaded = enough is None and any(source.is_slow_to_read for source in self._sources)
        total = 0
        with ThreadPoolExecutor(8) as pool:
            each: Any = pool.map if is_threaded else map
            segments = chain.from_iterable(each(cut, range(len(self._sources))))
            for index, segment in each(with_count, segments) if columns else segments:
                self._segments.append((index, segment))
                total += segment.records or 0
                if enough is not None and total >= enough:
                    break
        return total

    def whole_units(self, columns: Columns | None) -> list[InputUnit]:
        self.scan(columns, only_cut=True)
        weights = offsets_of([segment.weight for _, segment in self._segments])
        cuts = self._file_cuts(weights) if self._by_file else self._even_cuts(weights)
        return [
            InputUnit(
                self._origin, index, int(weights[b] - weights[a]), self._origin, self._extents(a, b)
            )
            for index, (a, b) in enumerate(pairwise(cuts.tolist()))
        ]

    def numbered_units(
        self, split: str, records: range, window_edges: WindowEdges | None
    ) -> list[InputUnit]:
        firsts = offsets_of([segment.records or 0 for _, segment in self._segments])
        weights = offsets_of([segment.weight for _, segment in self._segments])
        inner = firsts[self._file_cuts(weights)] if self._by_file else firsts
        inner = inner[(inner > records.start) & (inner < records.stop)]
        edges = np.unique([records.start, *inner.tolist(), records.stop])
        if not self._by_file:
            edges = edges[self._even_cuts(np.interp(edges, firsts, weights))]
        windows = edges
        if window_edges:
            windows = records.start + window_edges(len(records))
            edges = np.unique(windows[windows.searchsorted(edges)])
        unit_weights = np.diff(np.interp(edges, firsts, weights)).astype(np.int64).tolist()
        units = []
        for index, (start, stop) in enumerate(pairwise(edges.tolist())):
            a, b = int(firsts.searchsorted(start, "right")) - 1, int(firsts.searchsorted(stop))
            sizes = np.diff(windows[windows.searchsorted(start) : windows.searchsorted(stop) + 1])
            span = self._origin, self._extents(a, b), start - int(firsts[a]), stop - start
            units.append(InputUnit(split, index, unit_weights[index], *span, tuple(sizes.tolist())))
        return units

    def _even_cuts(self, weights: np.ndarray) -> np.ndarray:
        """Indices into running `weights` that divide them most evenly, both ends among them."""
        middles = (weights[:-1] + weights[1:]) / 2 - weights[0]
        total = max(int(weights[-1] - weights[0]), 1)
        units = -(-total // self._unit_bytes)
        unit_of = np.minimum(middles * units // total, units - 1)
        return np.append(np.flatnonzero(np.diff(unit_of, prepend=-1)), len(middles))

    def _file_cuts(self, weights: np.ndarray) -> np.ndarray:
        """Even cuts within each large file, and within each run of small ones."""
        owners = np.array([source for source, _ in self._segments], np.int64)
        owners[np.bincount(owners, np.diff(weights))[owners] < _SMALL_FILE] = -1
        edges = [*np.flatnonzero(np.diff(owners, prepend=-2)).tolist(), len(owners)]
        cuts = [a + self._even_cuts(weights[a : b + 1]) for a, b in pairwise(edges)]
        return np.unique(np.concatenate([[0], *cuts]))

    def _extents(self, first: int, last: int) -> tuple[Extent, ...]:
        extents: list[Extent] = []
        for index, (source, segment) in enumerate(self._segments[first:last], first):
            if extents and extents[-1].source == source:
                extents[-1] = extents[-1]._replace(stop=segment.stop)
            else:
                extents.append(Extent(source, segment.start, segment.stop, self._firsts[index]))
        return tuple(extents)

    @functools.cached_property
    def _firsts(self) -> list[int]:
        """How many records of its source lie before each segment."""
        before: Counter[int] = Counter()
        firsts = []
        for source, segment in self._segments:
            firsts.append(before[source])
            before[source] += segment.records or 0
        return firsts
