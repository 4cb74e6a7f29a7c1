"""The packings of text: plain rows that record their pieces, and MDLM's framed rows."""

import functools
from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import TokpackError, named, warn
from tokpack.core.ledger import Ledger
from tokpack.core.options import option
from tokpack.core.ragged import Ragged
from tokpack.packing.best_fit import Overflow, fit, one_per_row, pack_pieces
from tokpack.packing.concat import concatenate
from tokpack.packing.documents import Documents, Rows, delimit
from tokpack.packing.packing import Packing, SpecialIds


class TextPacking(Packing):
    seq_len: int | None = option(  # type: ignore[assignment]
        1024,
        "Tokens a row, or none for a format that is not packed.",
        minimum=3,
        maximum=limits.SEQ_LEN,
        is_length=True,
    )
    packing: Literal["concat", "best_fit", "none"] = option(
        "concat", "Join and cut documents, fit whole ones together, or give each a row."
    )
    overflow: Literal["split", "truncate", "drop", "error"] = option(
        "split", "For a document longer than a row, with best_fit or none."
    )
    short_rows: Literal["pad", "keep", "drop"] = option(
        "pad", "What becomes of a row that is not full."
    )

    def check(self) -> None:
        if self.packing == "concat" and self.overflow != "split":
            raise TokpackError(
                f"{named('packing', 'concat')} always splits. For {named('overflow')}, set "
                f"{named('packing', 'best_fit')}."
            )
        if self.packing != "concat" and self.short_rows == "drop":
            raise TokpackError(
                f'{named("short_rows", "drop")} is for {named("packing", "concat")}. Choose "pad" '
                'or "keep".'
            )

    @property
    def sorts_by_length(self) -> bool:
        return self.packing == "best_fit"

    def needed_ids(self, ids: SpecialIds) -> list[int]:
        return [ids.pad_id] if self.short_rows == "pad" else []

    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        assert self.seq_len
        width, drops = self.seq_len, self.short_rows == "drop"
        if self.packing == "concat":
            packed = concatenate(batches, width, ledger, drop_short_row=drops)
        else:
            pieces = (self._fitted(batch, width, ledger) for batch in batches)
            packed = pack_pieces(pieces, self.packing, width, self.has_repeats)
        for rows in packed:
            yield rows.padded(width, ids.pad_id, ledger) if self.short_rows == "pad" else rows

    @property
    def room(self) -> int | None:
        return None if self.packing == "concat" else self.seq_len

    def overflow_of(self, is_text: np.ndarray | bool) -> Overflow:
        """A chat is never cut."""
        return np.where(is_text, self.overflow, "error" if self.overflow == "error" else "drop")

    def _fitted(self, batch: Documents, width: int, ledger: Ledger) -> Documents:
        is_text = batch.loss_mask is None if batch.is_text is None else batch.is_text
        return fit(batch, width, self.overflow_of(is_text), ledger)


class FramedPacking(Packing):
    short_rows: Literal["drop", "pad"] = option("drop", "What becomes of a window's remainder.")
    frame: bool = option(True, "Start each row with BOS and end it with EOS.")

    def needed_ids(self, ids: SpecialIds) -> list[int]:
        if self.frame:  # The frame's EOS can pad too.
            return _frame_ids(ids)
        try:
            return [ids.pad_id] if self.short_rows == "pad" else []
        except TokpackError as error:  # Documents that fill their windows' rows need no padding.
            warn(f"The first window with a remainder will stop the build. {error}")
            return []

    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        width, drops = self.seq_len - 2 * self.frame, self.short_rows == "drop"
        for payloads in concatenate(batches, width, ledger, drop_short_row=drops):
            content = payloads.content
            if self.frame:
                bos_id, eos_id = _frame_ids(ids)
                content = delimit(content, np.ones(len(content), bool), bos_id, eos_id, ledger)
            rows = one_per_row(content)
            is_short = content.tokens < self.seq_len  # A remainder comes alone.
            yield rows.padded(self.seq_len, ids.pad_id, ledger) if is_short else rows

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(
            {"input_ids": pa.list_(pa.int32()), "attention_mask": pa.list_(pa.float32())}
        )

    def columns(self, rows: Rows, ledger: Ledger) -> list[pa.Array]:
        real = rows.seq_lengths.values
        tokens = int(real.sum())
        mask = Ragged.from_lengths(_ones(tokens.bit_length())[:tokens], real)
        mask = mask.extend(0, 0, self.seq_len - real, 0)
        return [rows.content.ids.to_arrow(), mask.to_arrow()]


def _frame_ids(ids: SpecialIds) -> list[int]:
    return [ids.role_id(role, f"set {named('frame', False)}") for role in ("bos", "eos")]


@functools.lru_cache(maxsize=8)
def _ones(bits: int) -> np.ndarray:
    """Tables share their masks, which are half of all their bytes."""
    return np.ones(2**bits, np.float32)
