"""The packing of chat samples, which are never split."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted, named
from tokpack.core.ledger import Ledger
from tokpack.core.options import number, option
from tokpack.packing.best_fit import Overflow, fit, pack_pieces
from tokpack.packing.documents import Documents, Rows
from tokpack.packing.packing import Packing, SpecialIds


def _length(value: Any) -> int:
    value = int(value) if isinstance(value, str) and value.isdecimal() else value
    return number(named("seq_len"), value, int, 3, limits.SEQ_LEN)


class ChatPacking(Packing):
    has_labels: bool = True
    seq_len: int | None = option(  # type: ignore[assignment]
        1024, "Tokens a row, or none for no limit.", convert=_length, is_length=True
    )
    packing: Literal["best_fit", "none"] = option("best_fit", "How samples share rows.")
    overflow: Literal["drop", "truncate", "error"] | None = option(
        None, "For a sample longer than a row. Default: drop, but fail if over a tenth are."
    )
    short_rows: Literal["keep", "pad"] = option("keep", "What becomes of a row that is not full.")
    align: int | None = option(
        None,
        "Pad each sample to a multiple of N. Default with a schema: the block size.",
        minimum=1,
        maximum=limits.SEQ_LEN,
        is_length=True,
    )

    def check(self) -> None:
        if self.seq_len is None and self.packing != "none":
            raise TokpackError(
                f"{named('seq_len', None)} needs a sample a row. Set {named('packing', 'none')}."
            )
        if self.seq_len is None and self.short_rows == "pad":
            raise TokpackError(
                f"{named('short_rows', 'pad')} needs a length to pad to. Set {named('seq_len')}."
            )
        if self.room == 0:
            raise TokpackError(
                f"{named('align', self.align)} is more than {named('seq_len', self.seq_len)}. Lower "
                "it."
            )

    @property
    def sorts_by_length(self) -> bool:
        return self.packing == "best_fit"

    def needed_ids(self, ids: SpecialIds) -> list[int]:
        return [ids.pad_id] if self.short_rows == "pad" or self.align else []

    def pack(self, batches: Iterator[Documents], ids: SpecialIds, ledger: Ledger) -> Iterator[Rows]:
        samples = (self._fitted(batch, ids, ledger) for batch in batches)
        for rows in pack_pieces(samples, self.packing, self.room, self.has_repeats):
            if self.seq_len and self.short_rows == "pad":
                rows = rows.padded(self.seq_len, ids.pad_id, ledger)
            yield rows

    def overflow_of(self, is_text: np.ndarray | bool) -> Overflow:
        return np.where(is_text, "split", self.overflow or "drop")

    def review(self, split: str, ledger: Ledger) -> None:
        samples, too_long = ledger.lengths.total(), ledger.counts["overflow_documents"]
        if "chats" in ledger.counts:  # A mix also has texts.
            samples, too_long = ledger.counts["chats"], ledger.counts["overflow_chats"]
        if self.overflow is None and too_long > samples / 10:
            by_length = sorted((int(length), count) for length, count in ledger.lengths.items())
            held = np.cumsum([count for _, count in by_length])
            enough = by_length[int(held.searchsorted(0.99 * held[-1]))][0]
            them = "all documents" if "chats" in ledger.counts else "them"
            raise TokpackError(
                f"{too_long:,} of the {counted(samples, 'sample')} of {split} "
                f"{'is' if too_long == 1 else 'are'} longer than a row. Set "
                f"{named('seq_len', enough + -enough % (self.align or 1))}, which holds 99% of "
                f'{them}, or choose {named("overflow", "drop")} or "truncate".'
            )

    @property
    def room(self) -> int:
        """The longest sample that fits a row once it is aligned."""
        return 2**30 if self.seq_len is None else self.seq_len - self.seq_len % (self.align or 1)

    def _fitted(self, samples: Documents, ids: SpecialIds, ledger: Ledger) -> Documents:
        is_text = False if samples.is_text is None else samples.is_text
        samples = fit(samples, self.room, self.overflow_of(is_text), ledger)
        if not self.align:
            return samples
        padding = -samples.lengths % self.align
        ledger.pad_tokens += int(padding.sum())
        return samples.extend(0, 0, padding, ids.pad_id)
