"""Positions and labels that keep packed documents apart."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from tokpack.core.errors import TokpackError, named
from tokpack.core.options import number
from tokpack.packing.layout import LAYOUT_COLUMNS, SHIFTED, has_boundaries, read_layout
from tokpack.processors.processor import Processor, require_columns


@dataclass(frozen=True)
class Positions(Processor):
    """Adds `position_ids` that restart at every document, and `labels` that stop at its edges.

    Boundaries come from `seq_lengths`, or from `eos_id` on rows that lack it. Existing labels are
    kept, but for each document's first and those of padding, which become -100.

    >>> import datasets
    >>> from tokpack.processors import Positions
    >>> rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 8, 0]], "seq_lengths": [[2, 2]]})
    >>> row = rows.map(Positions(), batched=True)[0]
    >>> row["position_ids"], row["labels"]
    ([0, 1, 0, 1, 0], [-100, 6, -100, 8, -100])
    """

    eos_id: int | None = None

    reads = LAYOUT_COLUMNS

    def __post_init__(self) -> None:
        if self.eos_id is not None:
            object.__setattr__(self, "eos_id", number("eos_id", self.eos_id, int, 0))

    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        require_columns(self, schema, "input_ids")
        if SHIFTED in schema.names:
            raise TokpackError(
                f"These rows are already made for nemo, as their {SHIFTED} shows, so their labels "
                "are shifted. Start from the rows without it, or give their folder to a new build."
            )
        if not has_boundaries(schema.names, self.eos_id):
            raise TokpackError(
                "These rows have no seq_lengths to tell where documents end. Name the id that ends "
                f"them: {named('positions_eos_id', python='Positions(eos_id=...)')}."
            )
        return {"position_ids": pa.list_(pa.int64()), "labels": pa.list_(pa.int64())}

    def process(self, rows: pa.Table, counts: Counter[str]) -> dict[str, pa.Array]:
        layout = read_layout(rows, self.eos_id)
        return {
            "position_ids": layout.column(layout.position_ids()),
            "labels": layout.column(layout.causal_labels()),
        }
