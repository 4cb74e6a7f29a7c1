"""The columns that other trainers read. `scripts/check_trainers.py` runs them on these rows.

For documents `a b c` and `d e`, and one token of padding:

    input_ids        a b c d e .
    position_ids     0 1 2 0 1 0
    labels           - b c - e -    axolotl and llamafactory
    attention_mask   1 1 1 2 2 0    llamafactory
    labels           b c - e - -    nemo, with seq_lens [3, 2] and seq_lens_padded [3, 3]
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, counted, listing, named, shorten
from tokpack.core.ragged import Ragged
from tokpack.packing.documents import IGNORED
from tokpack.packing.layout import LAYOUT_COLUMNS, SHIFTED, Layout, read_layout
from tokpack.processors.positions import Positions
from tokpack.processors.processor import Context, Processor, require_columns

Trainer = Literal["axolotl", "llamafactory", "nemo"]

# What each trainer reads beside `input_ids`, `position_ids` and `labels`.
_OWN_COLUMNS = {"axolotl": (), "llamafactory": ("attention_mask",), "nemo": ("seq_lens", SHIFTED)}
# LLaMA-Factory pads a batch to a multiple of this, but not its `position_ids`.
_MULTIPLE = 8


@dataclass(frozen=True)
class ForTrainer(Processor):
    """Adds the columns with which `axolotl`, `llamafactory` or `nemo` keeps documents apart.

    `nemo` is NeMo Automodel, whose labels are shifted: each is the next token of its document.

    >>> import datasets
    >>> from tokpack.processors import ForTrainer
    >>> rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7, 8, 0]], "seq_lengths": [[2, 2]]})
    >>> row = rows.map(ForTrainer("nemo"), batched=True)[0]
    >>> row["labels"], row["seq_lens"], row["seq_lens_padded"]
    ([6, -100, 8, -100, -100], [2, 2], [2, 3])
    """

    name: Trainer

    reads = LAYOUT_COLUMNS

    def __post_init__(self) -> None:
        if self.name not in get_args(Trainer):
            raise TokpackError(
                f"ForTrainer has no trainer {shorten(self.name)}. It has {listing(get_args(Trainer))}."
            )

    def check_context(self, context: Context) -> None:
        self._check_length(context.row_length)

    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        require_columns(self, schema, "input_ids")
        if self.name == "axolotl" and "attention_mask" in schema.names:
            raise TokpackError(
                "These rows have an attention_mask, with which axolotl lets a row's documents see "
                "each other. Build them with packed_text or packed_chat, or remove that column "
                "after Positions."
            )
        own = dict.fromkeys(_OWN_COLUMNS[self.name], pa.list_(pa.int32()))
        return Positions().features(schema) | own

    def process(self, rows: pa.Table, counts: Counter[str]) -> dict[str, pa.Array]:
        layout = read_layout(rows)
        if len(lengths := np.unique(layout.ids.lengths)):
            self._check_length(int(lengths[0]) if len(lengths) == 1 else None)
        labels, own = layout.causal_labels(), {}
        if self.name == "llamafactory":
            documents = layout.count_in_rows(layout.starts_document) * layout.is_real
            own = {"attention_mask": layout.column(documents)}
        elif self.name == "nemo":
            # No document's first token has a label, so none moves into another document or row.
            labels[:-1], labels[-1:] = labels[1:], IGNORED
            own = _sequence_lengths(layout)
        return {
            "position_ids": layout.column(layout.position_ids()),
            "labels": layout.column(labels),
            **own,
        }

    def _check_length(self, length: int | None) -> None:
        """Check the rows' common length, which is None where they differ."""
        if self.name != "axolotl" and length is None:
            raise TokpackError(
                f"{self.name} cannot batch packed rows of different lengths. Build them with "
                f"{named('short_rows', 'pad')}."
            )
        if self.name == "llamafactory" and length and length % _MULTIPLE:
            raise TokpackError(
                f"llamafactory cannot batch packed rows of {counted(length, 'token')}. Build them "
                f"with {named('short_rows', 'pad')} and a multiple of {_MULTIPLE} for {named('seq_len')}."
            )


def _sequence_lengths(layout: Layout) -> dict[str, pa.Array]:
    """Each document's length, without and with the padding that follows it."""
    starts = np.union1d(np.flatnonzero(layout.starts_document), layout.row_starts())
    edges = np.append(starts, len(layout.is_real))
    in_rows = starts.searchsorted(layout.ids.offsets)
    return {
        "seq_lens": Ragged(Ragged(layout.is_real, edges).sums(), in_rows).to_arrow(),
        SHIFTED: Ragged(np.diff(edges), in_rows).to_arrow(),
    }
