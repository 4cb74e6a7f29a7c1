"""The sampler: draw selected documents into units, with every part in its share.

    web    7 2 9 4 0 5 | 3 8 1 6 ...      each pass over a part has an order of its own,
    code   1 0 2 | 2 0 ...                and the part stops at its quota
    units  [7 2 9 1] [4 0 5 0] ...        each takes the same fraction of every part's tokens,
           [9 1 7 2] [0 5 4 0] ...        and shuffles them together

A document that earlier stages saw n times sits out the first n passes. See `seen.py` for one that they
saw in part.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.engines.unit import Unit
from tokpack.mixing.figures import Sizes, split_ledger
from tokpack.mixing.index import check_count
from tokpack.mixing.options import MixOptions
from tokpack.mixing.order import ByContent, ByPosition, Order, later_copies
from tokpack.mixing.parts import parts_by_split
from tokpack.mixing.quotas import BYTES_A_DRAW, Pool, documents_drawn, misses, quotas_of
from tokpack.mixing.seen import Seen
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import leaks, repeats_across_parts
from tokpack.packing.packing import Packing

# A unit of a mix holds as many tokens as `unit_bytes` of ordinary text do.
_BYTES_A_TOKEN = 4
_MOST_READ_A_TOKEN = 4


@dataclass(frozen=True)
class SampledUnit(Unit):
    documents: np.ndarray = field(compare=False)  # Their numbers in the index or in `Seen`.
    # A split's first unit carries all that was counted before the documents were drawn.
    ledger: Ledger = field(compare=False)


def sample(
    selection: Selection,
    sizes: Sizes,
    seen: Seen | None,
    options: MixOptions,
    packing: Packing,
    unit_bytes: int,
) -> dict[str, list[SampledUnit]]:
    index, units, held_out = selection.index, dict[str, list[SampledUnit]](), {}
    is_trained, documents_of = np.zeros(len(index), bool), seen.documents_of if seen else np.asarray
    givers, keys = parts_by_split(index.parts), None
    for split in sorted(selection.split_names, key=lambda name: name != "train"):
        # With a split for each part, a look at every part for each would take quadratic time.
        is_own = options.validation_per_part and split != "train"
        parts = givers[split] if is_own else range(len(index.parts))
        pools = _pools(selection, split, parts, sizes, seen if split == "train" else None)
        order: Order = ByPosition(options.seed, split)
        if options.is_stable:
            keys = index.column("content_hash") if keys is None else keys
            order = ByContent.of(options.seed, split, keys, [(p.part, p.documents) for p in pools])
        draws, ledger = _draw_split(selection, split, pools, sizes, options, order)
        del pools
        if split == "train":
            for draw in draws:
                is_trained[documents_of(draw)] = True
            is_trained &= sizes.tokens[: len(index)] > 0
        elif not options.dedup:
            held_out[split] = np.concatenate(draws)
        has_repeats = ledger.counts["repeated_documents"] > 0 and packing.sorts_by_length
        units[split] = []
        read = sum(sizes.total(documents_of(draw)) for draw in draws)
        for number, documents in enumerate(_cut(draws, sizes, read, unit_bytes)):
            if options.is_shuffled:
                owners = documents_of(documents)
                documents = documents[
                    _shuffled(owners, order.for_unit(owners, number), has_repeats)
                ]
            weight, own = sizes.total(documents) * _BYTES_A_TOKEN, Ledger() if number else ledger
            unit = SampledUnit(split, number, weight, documents, own, has_repeats=has_repeats)
            units[split].append(unit)
        del draws, order  # The next split needs the room.
    del keys
    for split, found in leaks(index, held_out, is_trained).items():
        units[split][0].ledger.add(found)
    if len(index.parts) > 1 and "train" in units and not options.dedup:
        units["train"][0].ledger.add(repeats_across_parts(index, is_trained))
    return {split: units[split] for split in selection.split_names}


def _draw_split(
    selection: Selection,
    split: str,
    pools: list[Pool],
    sizes: Sizes,
    options: MixOptions,
    order: Order,
) -> tuple[list[np.ndarray], Ledger]:
    """The documents that each part gives, and the split's ledger."""
    total = options.total_tokens if split == "train" else None
    quotas = quotas_of(pools, total) if split == "train" else [pool.tokens for pool in pools]
    check_count(documents_drawn(pools, quotas), BYTES_A_DRAW)
    draws = [
        _draw(pool, selection.index.in_part(pool.number), quota, sizes, order)
        for pool, quota in zip(pools, quotas, strict=True)
    ]
    findings = [ledger for name, ledger in selection.findings if name == split]
    off_target = misses(pools, quotas, list(map(sizes.total, draws)), total)
    return draws, Ledger.total([split_ledger(pools, draws, sizes, split), *findings, off_target])


def _pools(
    selection: Selection, split: str, parts: Iterable[int], sizes: Sizes, seen: Seen | None
) -> list[Pool]:
    index, pools = selection.index, []
    for number in parts:
        (documents, ledger), own = selection.pool(split, number), index.in_part(number)
        elsewhere = int((~selection.is_in(split, own)).sum())
        by_seen = (
            seen.tokens_by_count(documents, own, sizes.tokens) if seen else [sizes.total(documents)]
        )
        pools.append(Pool(index.parts[number], number, documents, seen, by_seen, ledger, elsewhere))
    return pools


def _draw(pool: Pool, part: slice, quota: int, sizes: Sizes, order: Order) -> np.ndarray:
    options, seen, passes = pool.part.options, pool.seen, [pool.documents[:0]]
    documents_of, number, left = seen.documents_of if seen else np.asarray, 0, quota
    while left > 0 or not (pool.tokens or number):  # Documents that reach no row are still counted.
        drawn, size = pool.documents, pool.tokens
        if seen and not options.repeats:
            drawn, size = seen.in_pass(drawn, part, number), sum(pool.by_seen[: number + 1])
        if options.is_shuffled or size > left:
            drawn = drawn[np.argsort(order.for_pass(documents_of(drawn), pool.number, number))]
        if size > left:
            if seen and options.repeats:
                drawn = drawn[np.argsort(seen.counts[drawn], kind="stable")]
            ends = np.cumsum(sizes.tokens[drawn], dtype=np.int64)
            drawn = drawn[: ends.searchsorted(left) + 1]
            drawn = drawn if options.is_shuffled else drawn[np.argsort(documents_of(drawn))]
        passes += [drawn] if size or not pool.tokens else []
        number, left = number + 1, left - size
    return np.concatenate(passes)


def _cut(draws: list[np.ndarray], sizes: Sizes, read: int, unit_bytes: int) -> list[np.ndarray]:
    """Each unit's documents. Even a split with none needs a unit, which carries its ledger.

    `read` counts the whole documents, which a worker holds even if it takes only stretches of them.
    """
    tokens = max(sum(map(sizes.total, draws)), read // _MOST_READ_A_TOKEN)
    count = -(-tokens * _BYTES_A_TOKEN // unit_bytes)
    count = max(1, min(count, sum(map(len, draws))))

    def runs(draw: np.ndarray) -> list[np.ndarray]:
        ends, total = np.cumsum(sizes.tokens[draw], dtype=np.int64), sizes.total(draw)
        edges = [total * number // count for number in range(1, count)]
        return np.split(draw, ends.searchsorted(edges, "right"))

    units = map(np.concatenate, zip(*map(runs, draws), strict=True))
    return [documents for documents in units if len(documents)] or [np.empty(0, np.uint32)]


def _shuffled(documents: np.ndarray, randoms: np.ndarray, in_passes: bool) -> np.ndarray:
    """An order. With `in_passes`, the k-th of a document's m repeats lies in the k-th of m equal runs."""
    if not in_passes:
        return np.argsort(randoms)
    _, kinds, copies = np.unique(documents, return_inverse=True, return_counts=True)
    times, (later, before) = randoms / 2**64, later_copies(documents)
    times[later] += before
    return np.argsort(times / copies[kinds], kind="stable")
