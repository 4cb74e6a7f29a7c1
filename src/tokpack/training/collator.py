"""Make a model's batch from stored rows."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np

from tokpack.core.errors import TokpackError
from tokpack.core.limits import SEQ_LEN
from tokpack.core.options import number
from tokpack.core.ragged import offsets_of
from tokpack.packing.documents import IGNORED
from tokpack.packing.layout import Layout, has_boundaries
from tokpack.training.batches import (
    Rows,
    batch_width,
    column_names,
    padded,
    padded_positions,
    read_rows,
    section_names,
)
from tokpack.training.model_inputs import PackedBatch, packing_arguments

# Columns of block diffusion that pass through, with their value on padding.
_CARRIED = {"scaffold_mask": False, "block_idx": -1, "turn_idx": -1}


@dataclass(frozen=True)
class Collator:
    """Turns rows into `input_ids`, `position_ids` and `labels` that keep documents apart.

    The batch also has `use_cache=False` and the boundaries that FlashAttention reads, so `model(**batch)`
    is right. It has no `attention_mask`, since transformers ignores the boundaries when there is one.
    Short rows are filled with `pad_id`. With `flatten`, the batch is one row with no padding.
    `eos_id` finds boundaries in rows that lack `seq_lengths`.
    With `block_section`, the batch also has that column, as a list of names for each of its rows.
    `pad_to` makes every batch that long, for compiled kernels.

    >>> import tokpack
    >>> rows = [{"input_ids": [5, 6, 7], "seq_lengths": [2, 1]}, {"input_ids": [8], "seq_lengths": [1]}]
    >>> batch = tokpack.Collator(flatten=True, return_tensors="np")(rows)
    >>> batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist()
    ([[0, 1, 0, 0]], [0, 2, 3, 4])
    """

    flatten: bool = False
    pad_id: int = 0
    eos_id: int | None = None
    return_tensors: Literal["pt", "np"] = "pt"
    block_section: bool = False
    pad_to: int | None = None

    def __post_init__(self) -> None:
        if self.pad_to is not None:
            object.__setattr__(self, "pad_to", number("pad_to", self.pad_to, int, 1, SEQ_LEN))
        if self.return_tensors not in ("pt", "np"):
            raise TokpackError(f"return_tensors is {self.return_tensors!r}. Choose 'pt' or 'np'.")

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if not has_boundaries(column_names(rows), self.eos_id):
            raise TokpackError(
                "These rows have no seq_lengths to tell where documents end. Give Trainer "
                "remove_unused_columns=False, or for rows that never had it, set Collator(eos_id=...)."
            )
        layout, carried = read_rows(rows, self.eos_id, _CARRIED)
        columns = {
            "input_ids": layout.ids.values.astype(np.int64),
            "position_ids": layout.position_ids(),
            "labels": layout.causal_labels(),
            **carried,
        }
        if self.flatten:
            columns = _flattened(columns, layout)
            batch = self._padded(columns, np.array([layout.is_real.sum()]), "The flattened batch")
        else:
            batch = self._padded(columns, layout.ids.lengths, "Row {} of the batch")
        starts = layout.starts_document
        is_packed = bool(np.count_nonzero(starts) > np.count_nonzero(starts[layout.row_starts()]))
        # With `pad_to` every batch has the same keys, so that a model is compiled once.
        has_edges = is_packed or self.flatten or self.pad_to is not None
        batch |= packing_arguments(batch["position_ids"], has_edges)
        if self.block_section:
            names = section_names(rows)
            batch["block_section"] = [list(chain.from_iterable(names))] if self.flatten else names
        return batch if self.return_tensors == "np" else PackedBatch.from_arrays(batch)

    def _padded(
        self, columns: dict[str, np.ndarray], lengths: np.ndarray, subject: str
    ) -> dict[str, Any]:
        width = batch_width(lengths, self.pad_to, subject)
        fills = {"input_ids": self.pad_id, "labels": IGNORED} | _CARRIED
        return {
            name: padded_positions(values, lengths, width)
            if name == "position_ids"
            else padded(values, lengths, width, fills[name])
            for name, values in columns.items()
        }


def _flattened(columns: dict[str, np.ndarray], layout: Layout) -> dict[str, np.ndarray]:
    """The columns without padding, with blocks and turns numbered through the whole batch."""
    for name in columns.keys() & {"block_idx", "turn_idx"}:
        numbers = columns[name]
        counts = [row.max(initial=-1) + 1 for row in layout.ids.with_values(numbers)]
        shift = np.repeat(offsets_of(counts)[:-1], layout.ids.lengths).astype(numbers.dtype)
        columns[name] = np.where(numbers < 0, numbers, numbers + shift)
    return {name: values[layout.is_real] for name, values in columns.items()}
