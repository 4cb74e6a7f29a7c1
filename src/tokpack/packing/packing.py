"""The base class of packings, and the one that leaves documents unpacked."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa

from tokpack.core import limits
from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, option
from tokpack.core.ragged import pooled
from tokpack.packing.best_fit import Overflow, kept_lengths, one_per_row
from tokpack.packing.documents import IGNORED, Documents, Rows


class SpecialIds(Protocol):
    """Special ids, which are looked up only when needed, since a tokenizer may lack them."""

    @property
    def pad_id(self) -> int: ...

    def role_id(self, role: str, remedy: str) -> int: ...


class Packing(Options, ABC):
    seq_len: int = option(1024, "Tokens a row.", minimum=3, maximum=limits.SEQ_LEN, is_length=True)

    has_repeats: bool = False  # Whether documents come more than once, as a mix may ask.
    has_labels: bool = False

    @property
    def sorts_by_length(self) -> bool:
        """Whether a document's repeats would meet in a row, without `has_repeats`."""
        return False

    def needed_ids(self, ids: SpecialIds) -> list[int]:
        """Return the special ids that the rows need, or refuse a tokenizer that lacks one."""
        return []

    @abstractmethod
    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        """The rows must not depend on where the batches end."""

    @property
    def schema(self) -> pa.Schema:
        ids, labels = pa.list_(pa.int32()), {"labels": pa.list_(pa.int64())}
        return pa.schema(
            {"input_ids": ids, **(labels if self.has_labels else {}), "seq_lengths": ids}
        )

    def columns(self, rows: Rows, ledger: Ledger) -> list[pa.Array]:
        ids, mask = rows.content.ids, rows.content.loss_mask
        if mask is None:
            return [ids.to_arrow(), rows.seq_lengths.to_arrow()]
        ledger.counts["supervised_tokens"] += int(np.count_nonzero(mask.values))
        labels = pooled(len(ids.values), np.int64)
        labels[:] = IGNORED
        np.copyto(labels, ids.values, where=mask.values)
        return [ids.to_arrow(), ids.with_values(labels).to_arrow(), rows.seq_lengths.to_arrow()]

    @property
    def room(self) -> int | None:
        """The most tokens of a piece, where documents are fitted into rows and not joined."""
        return None

    def overflow_of(self, is_text: np.ndarray | bool) -> Overflow:
        return "split"

    def kept_tokens(
        self, lengths: np.ndarray, first_labels: np.ndarray, is_text: bool
    ) -> np.ndarray:
        """How many tokens of each document reach a row."""
        if self.room is None:
            return lengths
        kept = kept_lengths(lengths, self.room, self.overflow_of(is_text))
        return kept * (first_labels < self.room)

    def pieces(self, kept: np.ndarray) -> np.ndarray:
        """Each text's number of pieces, whose first tokens have no label."""
        return (kept + (self.room - 1)) // self.room if self.room else kept > 0

    def review(self, split: str, ledger: Ledger) -> None:
        """Refuse a finished split that lost too much."""


class Unpacked(Packing):
    """Each whole document is a row, for the formats that hold documents."""

    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        # A skipped document has no tokens, so its two offsets are one.
        return (one_per_row(batch.cut(np.unique(batch.offsets))) for batch in batches)
