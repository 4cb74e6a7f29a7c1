"""The sampler: draw selected documents into units, with every part in its share.

web    7 2 9 4 0 5 | 3 8 1 6 ...      each pass over a part has an order of its own,
code   1 0 2 | 2 0 ...                and the part stops at its quota
units  [7 2 9 1] [4 0 5 0] ...        each takes the same fraction of every part's tokens,
       [9 1 7 2] [0 5 4 0] ...        and shuffles them together
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.engines.unit import Unit
from tokpack.mixing.index import check_count
from tokpack.mixing.options import MixOptions
from tokpack.mixing.quotas import BYTES_A_DRAW, Pool, documents_drawn, misses, quotas_of
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import leaks
from tokpack.packing.packing import Packing
from tokpack.packing.shuffle import scrambled, shuffled

# A unit of a mix holds as many tokens as `unit_bytes` of ordinary text do.
_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class SampledUnit(Unit):
    documents: np.ndarray = field(compare=False)  # Their numbers in the index, in order.
    # A split's first unit carries all that was counted before the documents were drawn.
    ledger: Ledger = field(compare=False)


def sample(
    selection: Selection, options: MixOptions, packing: Packing, unit_bytes: int
) -> dict[str, list[SampledUnit]]:
    index = selection.index
    tokens = np.empty(len(index), np.uint32)
    for number, entry in enumerate(index.entries):
        rows = entry.rows()
        tokens[index.in_entry(number)] = packing.kept_tokens(rows["length"], rows["first_label"])
    units, is_trained = {}, np.zeros(len(index), bool)
    for split in sorted(selection.split_names, key=lambda name: name != "train"):
        draws, ledger = _draw_split(selection, split, tokens, options)
        if split == "train":
            for draw in draws:
                is_trained[draw] = True
        elif not options.dedup:
            ledger.add(leaks(index, np.concatenate(draws), is_trained & (tokens > 0)))
        has_repeats = ledger.counts["repeated_documents"] > 0 and packing.sorts_by_length
        units[split] = _units(split, draws, tokens, ledger, options, unit_bytes, has_repeats)
    return {split: units[split] for split in selection.split_names}


def _draw_split(
    selection: Selection, split: str, tokens: np.ndarray, options: MixOptions
) -> tuple[list[np.ndarray], Ledger]:
    """The documents that each part gives, and the split's ledger."""
    pools = []
    for number, part in enumerate(selection.index.parts):
        documents, ledger = selection.pool(split, number)
        elsewhere = int((~selection.is_in(split)[selection.index.in_part(number)]).sum())
        pools.append(Pool(part, documents, _sum(tokens[documents]), ledger, elsewhere))
    total = options.total_tokens if split == "train" else None
    quotas = quotas_of(pools, total) if split == "train" else [pool.tokens for pool in pools]
    check_count(documents_drawn(pools, quotas), BYTES_A_DRAW)
    draws = [
        _draw(pool, tokens, quota, options.is_shuffled, (options.seed, split, number))
        for number, (pool, quota) in enumerate(zip(pools, quotas, strict=True))
    ]
    drawn = [_sum(tokens[draw]) for draw in draws]
    ledgers = [_with_draw(pool, len(draw)) for pool, draw in zip(pools, draws, strict=True)]
    findings = [ledger for name, ledger in selection.findings if name == split]
    whole = Ledger.total([*ledgers, *findings, misses(pools, quotas, drawn, total)])
    if options.mix:
        whole.details["parts"] = {
            pool.part.name: _figures(ledger, pool.tokens, took, sum(drawn))
            for pool, ledger, took in zip(pools, ledgers, drawn, strict=True)
            if split == "train" or ledger.documents or not options.validation_per_part
        }
    return draws, whole


def _draw(
    pool: Pool, tokens: np.ndarray, quota: int, is_shuffled: bool, seed: tuple[Any, ...]
) -> np.ndarray:
    documents = pool.documents
    whole, rest = divmod(quota, pool.tokens) if pool.tokens else (1, 0)
    passes = [shuffled(documents, *seed, n) if is_shuffled else documents for n in range(whole)]
    if rest:
        order = shuffled(documents, *seed, whole)
        partial = order[: np.cumsum(tokens[order], dtype=np.int64).searchsorted(rest) + 1]
        passes.append(partial if is_shuffled else np.sort(partial))
    return np.concatenate([documents[:0], *passes])


def _units(
    split: str,
    draws: list[np.ndarray],
    tokens: np.ndarray,
    ledger: Ledger,
    options: MixOptions,
    unit_bytes: int,
    has_repeats: bool,
) -> list[SampledUnit]:
    count = -(-sum(_sum(tokens[draw]) for draw in draws) * _BYTES_A_TOKEN // unit_bytes)
    count = max(1, min(count, sum(map(len, draws))))
    runs = zip(*(np.split(draw, _cuts(tokens[draw], count)) for draw in draws), strict=True)
    # Even a split with no documents needs a unit, which carries its ledger.
    filled = [some for some in runs if any(map(len, some))] or [(np.empty(0, np.uint32),)]
    units = []
    for number, documents in enumerate(map(np.concatenate, filled)):
        if options.is_shuffled:
            order = _in_passes if has_repeats else shuffled
            documents = order(documents, options.seed, split, "unit", number)
        weight, own = _sum(tokens[documents]) * _BYTES_A_TOKEN, Ledger() if number else ledger
        units.append(SampledUnit(split, number, weight, documents, own, has_repeats=has_repeats))
    return units


def _cuts(tokens: np.ndarray, count: int) -> np.ndarray:
    """Where to cut a part's documents into `count` runs of about equal tokens."""
    ends = np.cumsum(tokens, dtype=np.int64)
    total = int(ends[-1]) if len(ends) else 0
    return ends.searchsorted([total * number // count for number in range(1, count)], "right")


def _in_passes(documents: np.ndarray, *seed: object) -> np.ndarray:
    """Shuffled, with the k-th of a document's m repeats in the k-th of m equal runs."""
    _, kinds, copies = np.unique(documents, return_inverse=True, return_counts=True)
    before = np.argsort(np.argsort(kinds, kind="stable")) - (copies.cumsum() - copies)[kinds]
    times = (before + scrambled(len(documents), *seed) / 2**64) / copies[kinds]
    return documents[np.argsort(times, kind="stable")]


def _with_draw(pool: Pool, drawn: int) -> Ledger:
    ledger = Ledger.total([pool.ledger])
    ledger.skipped["not_sampled"] += max(len(pool.documents) - drawn, 0)
    if drawn > len(pool.documents):
        ledger.counts["repeated_documents"] += drawn - len(pool.documents)
    return ledger


def _figures(ledger: Ledger, available: int, drawn: int, all_drawn: int) -> dict[str, Any]:
    stored = ledger.as_dict()
    return {
        **{name: stored[name] for name in ("documents", "skipped_documents", "skipped_by_reason")},
        "repeated_documents": ledger.counts["repeated_documents"],
        "available_tokens": available,
        "tokens": drawn,
        "share": round(drawn / (all_drawn or 1), 6),
        "repeats": round(drawn / (available or 1), 6),
    }


def _sum(tokens: np.ndarray) -> int:
    return int(tokens.sum(dtype=np.int64))
