"""Block indices for block diffusion on plain rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, named
from tokpack.core.options import check_choice, number
from tokpack.packing.layout import LAYOUT_COLUMNS, Grid, Layout, positions_in_runs, read_layout
from tokpack.processors.processor import Processor, require_columns


@dataclass(frozen=True)
class Blocks(Processor):
    """Adds `block_idx`, which numbers runs of `block_size` supervised tokens, and `turn_idx`.

    Blocks restart at each document and each answer. Where rows have no labels, every token but
    padding is supervised. Other tokens have the block -1. `eos_id` ends documents in rows that lack
    `seq_lengths`, and with it a text's first token is in a block even if `Positions` hid its label.
    With `grid="position"`, a block is `position // block_size` in its document, the prompt included.

    >>> import datasets
    >>> from tokpack.processors import Blocks
    >>> rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 8, 0]], "seq_lengths": [[3, 1]]})
    >>> row = rows.map(Blocks(2), batched=True)[0]
    >>> row["block_idx"], row["turn_idx"]
    ([0, 0, 1, 2, -1], [0, 0, 1, 2, 3])
    """

    block_size: int
    eos_id: int | None = None
    grid: Grid = "answer"

    reads = LAYOUT_COLUMNS

    def __post_init__(self) -> None:
        size = number(named("blocks", python="block_size"), self.block_size, int, 1, 2**31)
        object.__setattr__(self, "block_size", size)
        if self.eos_id is not None:
            object.__setattr__(self, "eos_id", number("eos_id", self.eos_id, int, 0))
        check_choice("grid", self.grid, Grid)

    def settings(self) -> dict[str, Any]:
        # Stored fingerprints have no key for an eos_id or a grid at its default.
        return {k: v for k, v in super().settings().items() if v not in (None, "answer")}

    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        require_columns(self, schema, "input_ids")
        if "block_section" in schema.names:
            raise TokpackError(
                f"These rows have a scaffold's blocks, which {named('blocks', python='Blocks')} "
                f"would overwrite. To change their size, set the scaffold's {named('block_size')}."
            )
        return {"block_idx": pa.list_(pa.int32()), "turn_idx": pa.list_(pa.int32())}

    def process(self, rows: pa.Table, counts: Counter[str]) -> dict[str, pa.Array]:
        layout = read_layout(rows, self.eos_id)
        if self.grid == "position":
            in_block, opens = layout.is_real, layout.opens_grid_block(self.block_size)
        else:
            in_block, opens = self._from_answers(layout)
        block_idx = np.where(in_block, layout.count_in_rows(opens) - 1, np.int32(-1))
        return {
            "block_idx": layout.column(block_idx),
            "turn_idx": layout.column(layout.turn_idx(block_idx)),
        }

    def _from_answers(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Whether each token is in a block, and whether it opens one."""
        is_supervised = layout.is_supervised
        if self.eos_id is not None:
            # A document with no prompt counts from its first token, whose label Positions hides.
            starts, is_text = layout.run_starts(), is_supervised | layout.starts_document
            is_supervised[starts] |= np.logical_and.reduceat(is_text, starts)
        restarts = layout.starts_document | np.diff(is_supervised, prepend=~is_supervised[:1])
        positions = positions_in_runs(np.flatnonzero(restarts), len(restarts))
        return is_supervised, is_supervised & (positions % self.block_size == 0)
