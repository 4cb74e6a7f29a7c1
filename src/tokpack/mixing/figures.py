"""How much of each document reaches the rows, and a split's ledger with its table of parts."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tokpack.core.errors import counted, named
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged, offsets_of
from tokpack.mixing.cache.entries import Entry
from tokpack.mixing.index import Index
from tokpack.mixing.quotas import Pool
from tokpack.mixing.seen import Seen
from tokpack.packing.packing import Packing


@dataclass(frozen=True)
class Sizes:
    """The tokens of each document that `overflow` leaves. Shares count in these."""

    tokens: np.ndarray
    supervised: np.ndarray | None  # Where rows have labels.

    @classmethod
    def of(cls, index: Index, packing: Packing) -> Self:
        tokens = np.empty(len(index), np.uint32)
        supervised = np.empty(len(index), np.uint32) if packing.has_labels else None
        for number, entry in enumerate(index.entries):
            rows, own, is_text = (
                entry.rows(),
                index.in_entry(number),
                not entry.part.encoding.HAS_LABELS,
            )
            tokens[own] = kept = packing.kept_tokens(rows["length"], rows["first_label"], is_text)
            if supervised is not None:
                supervised[own] = (
                    kept - packing.pieces(kept) if is_text else _supervised(entry, rows, kept)
                )
        return cls(tokens, supervised)

    def with_items(self, seen: Seen, packing: Packing) -> "Sizes":
        """Add the sizes of the stretches that passes take of partly seen documents."""
        if not len(seen.owners):
            return self
        lengths = Ragged(seen.stops - seen.starts, seen.edges)
        tokens, supervised = np.append(self.tokens, lengths.sums().astype(np.uint32)), None
        if self.supervised is not None:
            own = lengths.with_values(lengths.values - packing.pieces(lengths.values)).sums()
            supervised = np.append(self.supervised, own.astype(np.uint32))
        return Sizes(tokens, supervised)

    def total(self, documents: np.ndarray) -> int:
        return int(self.tokens[documents].sum(dtype=np.int64))


def split_ledger(pools: list[Pool], draws: list[np.ndarray], sizes: Sizes, split: str) -> Ledger:
    whole, parts = Ledger(), {}
    for pool, draw in zip(pools, draws, strict=True):
        lowest, highest = pool.documents[[0, -1]].tolist() if len(draw) else (0, 0)
        is_drawn = np.zeros(highest + 1 - lowest, bool)
        is_drawn[(pool.seen.documents_of(draw) if pool.seen else draw) - lowest] = True
        ledger, distinct = Ledger.total([pool.ledger]), int(is_drawn.sum())
        ledger.skipped["not_sampled"] += len(pool.documents) - distinct
        if len(draw) > distinct:
            ledger.counts["repeated_documents"] += len(draw) - distinct
        figures = _figures(pool, ledger, draw, sizes)
        if pool.seen is not None:
            if len(stretches := pool.seen.stretches_in(draw)):
                ledger.counts["partly_seen_documents"] += len(stretches)
                ledger.counts["stretches"] += int(stretches.sum())
            ledger.counts["tokens_seen_before"] += (again := figures["tokens_seen_before"])
            if again and pool.part.options.repeats:
                whose = f"the part {pool.part.name!r}" if pool.part.name else "the input"
                ledger.examples[f"{whose} again"] = (
                    f"{named('repeats')} makes {whose} give {counted(again, 'token')} that earlier "
                    "stages trained on; leave it out for only unseen ones"
                )
        whole.add(ledger)
        is_foreign = (
            pool.part.options.validation_per_part and split != "train" and not ledger.documents
        )
        if pool.part.name and not is_foreign:
            parts[pool.part.name] = figures
    for count, share in (("tokens", "share"), ("supervised_tokens", "supervised_share")):
        total = sum(figures.get(count, 0) for figures in parts.values())
        for figures in (figures for figures in parts.values() if count in figures):
            figures[share] = round(figures[count] / (total or 1), 6)
    if any(pool.part.name for pool in pools):
        whole.details["parts"] = parts
    return whole


def _figures(pool: Pool, ledger: Ledger, draw: np.ndarray, sizes: Sizes) -> dict[str, Any]:
    stored, drawn = ledger.as_dict(), sizes.total(draw)
    figures = {
        **{name: stored[name] for name in ("documents", "skipped_documents", "skipped_by_reason")},
        "repeated_documents": ledger.counts["repeated_documents"],
        "available_tokens": pool.tokens,
        "tokens": drawn,
        "share": None,  # It needs all the parts.
        "repeats": round(drawn / (pool.tokens or 1), 6),
    }
    if pool.seen is not None:
        figures["available_tokens_seen_before"] = sum(pool.by_seen[1:])
        figures["tokens_seen_before"] = pool.seen.tokens_seen_in(draw, sizes.tokens)
    if sizes.supervised is not None:
        figures["supervised_tokens"] = int(sizes.supervised[draw].sum(dtype=np.int64))
    return figures


def _supervised(entry: Entry, rows: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The supervised tokens of each chat. Only the truncated ones need to be read."""
    counts = rows["supervised"] * (kept > 0)
    cut = np.flatnonzero((kept > 0) & (kept < rows["length"]))
    for batch, documents in entry.batches(rows[cut]):
        some, mask = cut[batch], documents.loss_mask
        assert mask is not None
        before, starts = offsets_of(mask.values), mask.offsets[:-1]
        counts[some] = before[starts + kept[some]] - before[starts]
    return counts
