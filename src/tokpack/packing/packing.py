"""What every packing offers, and the one that packs nothing."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa

from tokpack.core import limits
from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, option
from tokpack.packing.best_fit import one_a_row
from tokpack.packing.documents import Documents, Rows


class SpecialIds(Protocol):
    """They are asked for only by what needs them, since a tokenizer may lack them."""

    @property
    def pad_id(self) -> int: ...

    def role_id(self, role: str, remedy: str) -> int: ...


class Packing(Options, ABC):
    SCHEMA: ClassVar[pa.Schema] = pa.schema(
        {"input_ids": pa.list_(pa.int32()), "seq_lengths": pa.list_(pa.int32())}
    )

    seq_len: int = option(1024, "Tokens a row.", minimum=3, maximum=limits.SEQ_LEN, is_length=True)

    has_repeats: bool = False  # Whether documents come more than once, as a mix may ask.

    @property
    def sorts_by_length(self) -> bool:
        """Whether a document's repeats would meet in a row, without `has_repeats`."""
        return False

    def check_ids(self, ids: SpecialIds) -> None:
        """Refuse a tokenizer that lacks a token which any row would need, before any is made."""

    @abstractmethod
    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        """The rows must not depend on where the batches end."""

    def columns(self, rows: Rows, ledger: Ledger) -> list[pa.Array]:
        """Those of `SCHEMA`."""
        return [rows.content.ids.to_arrow(), rows.seq_lengths.to_arrow()]

    def kept_tokens(self, lengths: np.ndarray, first_labels: np.ndarray) -> np.ndarray:
        """How many tokens of each document reach a row. A mix counts its shares in these."""
        return lengths

    def review(self, split: str, ledger: Ledger) -> None:
        """Refuse a finished split that lost too much."""


class Unpacked(Packing):
    """Each whole document is a row, for the formats that hold documents."""

    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        # A skipped document has no tokens, so its two offsets are one.
        return (one_a_row(batch.cut(np.unique(batch.offsets))) for batch in batches)
