"""Turn the outlines of a batch's answers into value tokens and blocks, with no loop over tokens.

token     {"   a    ":   ␣"   x    ␣y   ␣z   ",   ␣"   b    ":   ␣7   }
is value  .    .    .    .    x    x    x    .    .    .    .    x    .
block     0    0    0    0    0    0    1    1    2    2    2    2    2      block_size=2
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from tokpack.core.ragged import cut_runs, offsets_of, paint
from tokpack.processors.scaffold.outline import Outline


@dataclass(frozen=True)
class Sections:
    """The sections of many answers. Offsets count the answers' tokens, laid end to end."""

    names: list[str]
    starts: np.ndarray
    stops: np.ndarray
    by_answer: np.ndarray  # Answer i has the sections from by_answer[i] to by_answer[i + 1].
    is_value: np.ndarray  # One flag per token.
    merged_values: int  # Spans that share a token with what lies around them.

    def blocks(self, block_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, pa.Array]:
        """Where each block starts and stops, each answer's first block, and all blocks' names.

        Blocks count on through all the answers, and the last "first block" is their number.
        """
        values = np.flatnonzero(self.is_value)
        before = values.searchsorted(self.starts)
        counts = np.maximum(values.searchsorted(self.stops) - before, 1)
        owners, skipped, _ = cut_runs(counts, block_size)
        starts, stops, later = self.starts[owners], self.stops[owners], np.flatnonzero(skipped)
        starts[later] = stops[later - 1] = values[before[owners[later]] + skipped[later]]
        names = pa.array(self.names, pa.string()).take(owners)
        return starts, stops, owners.searchsorted(self.by_answer), names

    def count_off_template(self, ids: np.ndarray, template: np.ndarray) -> int:
        """How many of the objects differ from a template, whose slots are -1, in their layout."""
        starts, stops = self.starts[self.by_answer[:-1]], self.stops[self.by_answer[1:] - 1]
        # The first token is left out: a space may or may not belong to it, as the header has it.
        seconds = starts[stops - starts == len(template)] + 1
        if not len(seconds):
            return len(starts)
        found, is_value = (
            sliding_window_view(each, len(template) - 1)[seconds] for each in (ids, self.is_value)
        )
        is_slot = template[1:] < 0
        is_alike = ((is_value == is_slot) & (is_slot | (found == template[1:]))).all(axis=1)
        return len(starts) - int(is_alike.sum())


def find_sections(outlines: Sequence[Outline], bounds: np.ndarray, *, overlap: bool) -> Sections:
    """`bounds` are the tokens' edges in bytes. With `overlap`, touching a span makes a value."""
    edges = np.fromiter(chain.from_iterable(o.span_edges for o in outlines), np.int64)
    at_or_before = token_at(bounds, edges)
    is_inside_token = bounds[at_or_before] != edges
    at_or_after = at_or_before + is_inside_token
    if overlap:
        firsts, lasts = at_or_before[0::2], at_or_after[1::2]
    else:
        firsts, lasts = at_or_after[0::2], np.maximum(at_or_before[1::2], at_or_after[0::2])
    firsts[1:] = np.maximum(firsts[1:], lasts[:-1])  # Two spans may touch one token.

    by_answer = offsets_of([len(outline.names) for outline in outlines])
    quotes = np.fromiter(chain.from_iterable(o.section_starts for o in outlines), np.int64)
    starts = token_at(bounds, quotes)
    stops = np.roll(starts, -1)
    stops[by_answer[1:] - 1] = bounds.searchsorted([outline.stop for outline in outlines])
    return Sections(
        names=[name for outline in outlines for name in outline.names],
        starts=starts,
        stops=stops,
        by_answer=by_answer,
        is_value=paint(len(bounds) - 1, firsts, lasts, np.True_, False),
        merged_values=int((is_inside_token[0::2] | is_inside_token[1::2]).sum()),
    )


def token_at(bounds: np.ndarray, offsets: np.ndarray | Sequence[int]) -> np.ndarray:
    """The token that holds each of these bytes."""
    return bounds.searchsorted(offsets, "right") - 1
