"""Where the documents, the padding and the answers lie in a batch of rows, token by token."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError
from tokpack.core.ragged import Ragged, offsets_of
from tokpack.packing.documents import IGNORED

# NeMo Automodel's packed rows have this column, and each of their labels is the next token's.
SHIFTED = "seq_lens_padded"
LAYOUT_COLUMNS = ("input_ids", "labels", "seq_lengths", "position_ids", "attention_mask", SHIFTED)
# Where blocks are counted from: each answer's start, or each document's.
Grid = Literal["answer", "position"]


@dataclass(frozen=True)
class Layout:
    """Every array but `ids` is flat, with a value for each token of the batch."""

    ids: Ragged
    labels: np.ndarray | None  # These are never shifted.
    is_real: np.ndarray  # False on padding.
    starts_document: np.ndarray

    @property
    def is_supervised(self) -> np.ndarray:
        return self.is_real if self.labels is None else self.is_real & (self.labels != IGNORED)

    def row_starts(self) -> np.ndarray:
        return self.ids.offsets[:-1][self.ids.lengths > 0]

    def run_starts(self) -> np.ndarray:
        """The index of the first token of every document, and of every run of padding."""
        starts = self.starts_document.copy()
        starts[1:] |= self.is_real[1:] != self.is_real[:-1]
        starts[self.row_starts()] = True
        return np.flatnonzero(starts)

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each run of supervised tokens in one document starts, and where it stops."""
        is_supervised = self.is_supervised
        continues = np.zeros(len(is_supervised) + 1, bool)
        continues[1:-1] = is_supervised[1:] & is_supervised[:-1] & ~self.starts_document[1:]
        starts = np.flatnonzero(is_supervised & ~continues[:-1])
        return starts, np.flatnonzero(is_supervised & ~continues[1:]) + 1

    def position_ids(self) -> np.ndarray:
        return positions_in_runs(self.run_starts(), len(self.is_real))

    def opens_grid_block(self, block_size: int) -> np.ndarray:
        """Whether each real token's position in its document is a multiple of `block_size`."""
        return self.is_real & (self.position_ids() % block_size == 0)

    def causal_labels(self) -> np.ndarray:
        """Labels with which no loss crosses a boundary or falls on padding."""
        labels = self.ids.values if self.labels is None else self.labels
        # Cast first: NumPy 1 would keep the labels' type, whatever the scalar's is.
        labels = labels.astype(np.int64, copy=False)
        return np.where(self.is_real & ~self.starts_document, labels, IGNORED)

    def count_in_rows(self, marks: np.ndarray) -> np.ndarray:
        """For each token, how many tokens of its row up to and including it are marked."""
        marked = np.flatnonzero(marks)
        # A row is a run of 0, and then a run from each mark on.
        before = marked.searchsorted(self.ids.offsets[:-1])
        edges = np.insert(marked, before, self.ids.offsets[:-1])
        counts = positions_in_runs(before + np.arange(len(before)), len(edges)).astype(np.int32)
        return np.repeat(counts, np.diff(edges, append=len(marks)))

    def turn_idx(self, block_idx: np.ndarray) -> np.ndarray:
        """A count from 0 in each row, which rises where the block changes or a document starts."""
        rises = self.starts_document.copy()
        rises[1:] |= block_idx[1:] != block_idx[:-1]
        rises[self.row_starts()] = False
        return self.count_in_rows(rises)

    def column(self, values: np.ndarray) -> pa.Array:
        return self.ids.with_values(values).to_arrow()


def positions_in_runs(starts: np.ndarray, size: int) -> np.ndarray:
    """Count 0, 1, 2, ... from each of `starts`, the first of which is 0."""
    return np.arange(size) - np.repeat(starts, np.diff(starts, append=size))


def has_boundaries(names: list[str], eos_id: int | None) -> bool:
    return eos_id is not None or "seq_lengths" in names or "position_ids" in names


def read_layout(rows: pa.Table, eos_id: int | None = None) -> Layout:
    """Boundaries come from `seq_lengths`, else from `eos_id`, else from `position_ids`.

    With none of them, a row is one document. Padding lies past the sum of `seq_lengths`, or where
    `attention_mask` is 0. It is never recognised by its id. Shifted labels are moved back.
    """
    ids = Ragged.from_arrow(rows["input_ids"])

    def per_token(name: str) -> np.ndarray | None:
        if name not in rows.column_names:
            return None
        column = Ragged.from_arrow(rows[name])
        _require(column.lengths == ids.lengths, f"has {name} and input_ids of different lengths")
        return column.values

    size = len(ids.values)
    starts = np.zeros(size + 1, bool)
    starts[ids.offsets] = True
    if "seq_lengths" in rows.column_names:
        pieces = Ragged.from_arrow(rows["seq_lengths"])
        pieces = pieces.with_values(pieces.values.astype(np.int64))
        filled = pieces.sums()
        is_possible = (filled <= ids.lengths) & (pieces.with_values(pieces.values < 0).sums() == 0)
        _require(is_possible, "has seq_lengths that do not fit its input_ids")
        shift = np.repeat(ids.offsets[:-1] - offsets_of(filled)[:-1], pieces.lengths)
        starts[offsets_of(pieces.values)[:-1] + shift] = True
        runs = np.stack([filled, ids.lengths - filled], 1).ravel()
        is_real = np.repeat(np.tile([True, False], len(ids)), runs)
    else:
        mask = per_token("attention_mask")
        is_real = np.ones(size, bool) if mask is None else mask != 0
        starts[1:] |= ~is_real
        if eos_id is not None:
            starts[1:] |= ids.values == eos_id
        elif (positions := per_token("position_ids")) is not None:
            starts[:-1] |= positions == 0
    labels = per_token("labels")
    if labels is not None and SHIFTED in rows.column_names:
        labels = np.where(starts[:-1], np.int64(IGNORED), np.roll(labels, 1))
    return Layout(ids, labels, is_real, starts[:-1] & is_real)


def _require(holds: np.ndarray, problem: str) -> None:
    if not holds.all():
        raise TokpackError(f"Row {int(holds.argmin())} of the batch {problem}.")
