"""Seeded mock rows, which need no tokenizer and no network.

    row        7 42 9 E | 13 5 E | 88 2 E      sentences of Gaussian length, the last cut to fit

Rows are drawn a chunk at a time from the raw bits of a generator seeded with the chunk's number. So
row i depends on the seed, the options and i alone, in any version of NumPy.
"""

import functools
import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import TokpackError, named
from tokpack.core.ledger import Ledger
from tokpack.core.options import option
from tokpack.core.ragged import Ragged
from tokpack.engines.unit import RowRange
from tokpack.recipes.recipe import Recipe

EOS, FIRST_WORD = 1, 2
_CHUNK_TOKENS = 2**17
_UNIT_CHUNKS = 64
_MOST_UNITS = 8192


class SyntheticRecipe(Recipe):
    """Seeded mock rows for smoke tests and throughput runs, with no downloads."""

    BUILDER = "synthetic"

    num_rows: int = option(10, "Rows to make.", minimum=0, maximum=2**48)
    seq_len: int = option(128, "Tokens a row.", minimum=2, maximum=limits.SEQ_LEN, is_length=True)
    mean_len: float = option(20.0, "The mean length of a sentence, without its EOS.", minimum=0)
    std_len: float = option(6.0, "The standard deviation of that length.", minimum=0)
    max_sentence_len: int = option(64, "Lengths are clamped to 1 to this.", minimum=1)
    vocab_size: int = option(
        100, "Ids, of which 0 is padding and 1 is EOS.", minimum=3, maximum=2**31
    )
    seed: int = option(0, "The seed of the words and the lengths.", minimum=0)

    def check(self) -> None:
        super().check()
        if self.max_sentence_len == 1 and self.seq_len % 2:
            raise TokpackError(
                f"Sentences of one word and EOS cannot fill a row of {self.seq_len}. Raise "
                f"{named('max_sentence_len')}, or make the length even."
            )

    @property
    def row_length(self) -> int:
        return self.seq_len

    @property
    def full_size(self) -> int:
        return self.vocab_size

    @property
    def packed_schema(self) -> pa.Schema:
        ids, mask = pa.list_(pa.int64()), pa.list_(pa.int8())
        return pa.schema(
            {"input_ids": ids, "attention_mask": mask, "labels": ids, "position_ids": ids}
        )

    @functools.cached_property
    def plan(self) -> dict[str, list[RowRange]]:
        chunks = -(-self.num_rows // self._chunk_rows)
        step = max(_UNIT_CHUNKS, -(-chunks // _MOST_UNITS)) * self._chunk_rows
        edges = pairwise([*range(0, self.num_rows, step), self.num_rows])
        units = [
            RowRange("train", i, (b - a) * self.seq_len * 8, a, b) for i, (a, b) in enumerate(edges)
        ]
        return {"train": units}

    def pack(self, unit: RowRange, ledger: Ledger) -> Iterator[pa.Table]:
        for start in range(unit.start, unit.stop, self._chunk_rows):
            rows = min(self._chunk_rows, unit.stop - start)
            bits = np.random.PCG64([start // self._chunk_rows, self.seed])
            ends = self._sentence_ends(bits)
            ends = ends[: ends.searchsorted(rows * self.seq_len, "right")]
            words = bits.random_raw(-(-ends[-1] // 2)).view(np.uint32)[: ends[-1]]
            ids = (words.astype(np.int64) * (self.vocab_size - FIRST_WORD) >> 32) + FIRST_WORD
            ids[ends - 1] = EOS
            lengths = np.diff(ends, prepend=0) - 1
            ledger.documents += len(ends)
            ledger.special_tokens += len(ends)
            ledger.text_tokens += int(lengths.sum())
            ledger.count_lengths(lengths)
            yield self.table(ids, ends)

    def table(self, ids: np.ndarray, sentence_ends: np.ndarray) -> pa.Table:
        sizes = np.diff(sentence_ends, prepend=0)
        positions = np.arange(len(ids)) - np.repeat(sentence_ends - sizes, sizes)
        rows = Ragged(ids, np.arange(0, len(ids) + 1, self.seq_len))
        columns = [ids, np.ones(len(ids), np.int8), ids, positions]
        return pa.table(
            [rows.with_values(c).to_arrow() for c in columns], schema=self.packed_schema
        )

    def length_shares(self, longest: int, rounding: float) -> np.ndarray:
        """The share of sentences with at most 1, 2, ... `longest` - 1 words."""
        reach = min(longest, int(min(self.mean_len + 9 * self.std_len, longest)) + 2)
        gaps = np.arange(1, reach) + rounding - self.mean_len
        if not self.std_len:
            return (gaps > 0).astype(float)
        return np.array([math.erfc(-gap / self.std_len / 2**0.5) / 2 for gap in gaps.tolist()])

    @property
    def _chunk_rows(self) -> int:
        return max(1, _CHUNK_TOKENS // self.seq_len)

    @functools.cached_property
    def _length_thresholds(self) -> np.ndarray:
        shares = self.length_shares(min(self.max_sentence_len, self.seq_len), 0.5)
        return np.round(shares * 2**32).astype(np.uint64)

    def _sentence_ends(self, bits: np.random.PCG64) -> np.ndarray:
        """Where each sentence of a chunk ends, counted from the chunk's start."""
        thresholds, length, rows = self._length_thresholds, self.seq_len, self._chunk_rows
        a_round = length // (int(thresholds.searchsorted(2**31)) + 2) // 2 + 2
        sizes = np.empty((rows, 0), np.int64)
        while sizes.sum(1).min() < length:
            draws = bits.random_raw((rows, a_round)) >> np.uint64(32)
            sizes = np.hstack([sizes, thresholds.searchsorted(draws, "right") + 2])
        ends = sizes.cumsum(1)
        # One slot cannot hold a word and an EOS, so the sentence before gives up a word or takes it.
        ends -= (ends == length - 1) & (sizes > 2)
        is_kept = np.hstack([ends <= length - 2, np.ones((rows, 1), bool)])
        ends = np.hstack([ends, np.full((rows, 1), length)])
        return (ends + np.arange(rows)[:, None] * length)[is_kept]
