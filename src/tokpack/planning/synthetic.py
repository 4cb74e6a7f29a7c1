"""Seeded mock rows, which need no tokenizer and no network.

    row        7 42 9 E | 13 5 E | 88 2 E      sentences of Gaussian length, the last cut to fit

Rows are drawn a chunk at a time from the raw bits of a generator seeded with the chunk's number. So
row i depends on the seed, the options and i alone, in any version of NumPy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged
from tokpack.engines.engine import Engine
from tokpack.engines.unit import RowRange
from tokpack.packing.layout import positions_in_runs
from tokpack.planning.content import Content, OnRows, Sharing, UnitReader, Units
from tokpack.recipes.synthetic import SyntheticRecipe

EOS, FIRST_WORD = 1, 2
_CHUNK_TOKENS = 2**17
_UNIT_CHUNKS = 64
_MOST_UNITS = 8192
_IDS = pa.list_(pa.int64())
_SCHEMA = pa.schema(
    {"input_ids": _IDS, "attention_mask": pa.list_(pa.int8()), "labels": _IDS, "position_ids": _IDS}
)


@dataclass(frozen=True, kw_only=True)
class MockRows(Content, UnitReader):
    recipe: SyntheticRecipe

    @classmethod
    def of(cls, recipe: SyntheticRecipe) -> Self:
        length, size = recipe.seq_len, recipe.vocab_size
        return cls(
            schema=_SCHEMA, row_length=length, splits=["train"], vocab_size=size, recipe=recipe
        )

    def divide(self, engine: Engine, sharing: Sharing) -> tuple[Units, UnitReader]:
        rows = self.recipe.num_rows
        chunks = -(-rows // self._chunk_rows)
        step = max(_UNIT_CHUNKS, -(-chunks // _MOST_UNITS)) * self._chunk_rows
        edges = enumerate(pairwise([*range(0, rows, step), rows]))
        units = [RowRange("train", i, (b - a) * self.row_length * 8, a, b) for i, (a, b) in edges]
        return {"train": units}, self

    def tables(self, unit: RowRange, ledger: Ledger, on_rows: OnRows = None) -> Iterator[pa.Table]:
        recipe = self.recipe
        shares = length_shares(recipe, 0.5)
        thresholds = np.round(shares * 2**32).astype(np.uint64)
        for start in range(unit.start, unit.stop, self._chunk_rows):
            rows = min(self._chunk_rows, unit.stop - start)
            bits = np.random.PCG64([start // self._chunk_rows, recipe.seed])
            ends = self._sentence_ends(bits, thresholds)
            ends = ends[: ends.searchsorted(rows * self.row_length, "right")]
            words = bits.random_raw(-(-ends[-1] // 2)).view(np.uint32)[: ends[-1]]
            ids = (words.astype(np.int64) * (recipe.vocab_size - FIRST_WORD) >> 32) + FIRST_WORD
            ids[ends - 1] = EOS
            lengths = np.diff(ends, prepend=0) - 1
            ledger.documents += len(ends)
            ledger.special_tokens += len(ends)
            ledger.text_tokens += int(lengths.sum())
            ledger.count_lengths(lengths)
            yield sentence_table(ids, ends, self.row_length)

    @property
    def _chunk_rows(self) -> int:
        return max(1, _CHUNK_TOKENS // self.row_length)

    def _sentence_ends(self, bits: "np.random.PCG64", thresholds: np.ndarray) -> np.ndarray:
        """Where each sentence of a chunk ends, counted from the chunk's start."""
        length, rows = self.row_length, self._chunk_rows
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


def sentence_table(ids: np.ndarray, sentence_ends: np.ndarray, seq_len: int) -> pa.Table:
    positions = positions_in_runs(np.append(0, sentence_ends)[:-1], len(ids))
    rows = Ragged(ids, np.arange(0, len(ids) + 1, seq_len))
    columns = [ids, np.ones(len(ids), np.int8), ids, positions]
    return pa.Table.from_arrays([rows.with_values(c).to_arrow() for c in columns], schema=_SCHEMA)


def length_shares(recipe: SyntheticRecipe, rounding: float) -> np.ndarray:
    """The share of sentences with at most 1, 2, ... words, up to one below the longest."""
    longest, mean, spread = (
        min(recipe.max_sentence_len, recipe.seq_len),
        recipe.mean_len,
        recipe.std_len,
    )
    reach = min(longest, int(min(mean + 9 * spread, longest)) + 2)
    gaps = np.arange(1, reach) + rounding - mean
    if not spread:
        return (gaps > 0).astype(float)
    return np.array([math.erfc(-gap / spread / 2**0.5) / 2 for gap in gaps.tolist()])
