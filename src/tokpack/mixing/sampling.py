"""The sampler: draw selected documents into units, with every part in its share.

    web    7 2 9 4 0 5 | 3 8 1 6 ...      each pass over a part has an order of its own,
    code   1 0 2 | 2 0 ...                and the part stops at its quota
    units  [7 2 9 1] [4 0 5 0] ...        each takes the same fraction of every part's tokens,
           [9 1 7 2] [0 5 4 0] ...        and shuffles them together

A document that earlier stages saw n times sits out the first n passes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tokpack.core.ledger import Ledger
from tokpack.engines.unit import Unit
from tokpack.mixing.figures import Sizes, split_ledger
from tokpack.mixing.history import History
from tokpack.mixing.index import check_count
from tokpack.mixing.options import MixOptions
from tokpack.mixing.order import ByContent, ByPosition, Order, later_copies
from tokpack.mixing.parts import parts_by_split
from tokpack.mixing.quotas import BYTES_A_DRAW, Pool, documents_drawn, misses, quotas_of
from tokpack.mixing.selection import Selection
from tokpack.mixing.splits import leaks
from tokpack.packing.packing import Packing

# A unit of a mix holds as many tokens as `unit_bytes` of ordinary text do.
_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class SampledUnit(Unit):
    documents: np.ndarray = field(compare=False)  # Their numbers in the index, in order.
    # A split's first unit carries all that was counted before the documents were drawn.
    ledger: Ledger = field(compare=False)


def sample(
    selection: Selection,
    options: MixOptions,
    history: History | None,
    packing: Packing,
    unit_bytes: int,
) -> dict[str, list[SampledUnit]]:
    index, units, held_out = selection.index, dict[str, list[SampledUnit]](), {}
    sizes, is_trained = Sizes.of(index, packing), np.zeros(len(index), bool)
    givers, keys = parts_by_split(index.parts), None
    for split in sorted(selection.split_names, key=lambda name: name != "train"):
        # With a split for each part, a look at every part for each would take quadratic time.
        is_own = options.validation_per_part and split != "train"
        parts = givers[split] if is_own else range(len(index.parts))
        pools = _pools(selection, split, parts, sizes, history)
        order: Order = ByPosition(options.seed, split)
        if options.is_stable:
            # Read once, and only now, since finding what earlier stages saw needs the room.
            keys = index.column("content_hash") if keys is None else keys
            order = ByContent.of(options.seed, split, keys, [(p.part, p.documents) for p in pools])
        draws, ledger = _draw_split(selection, split, pools, sizes, options, order)
        del pools
        if split == "train":
            for draw in draws:
                is_trained[draw] = True
            is_trained &= sizes.tokens > 0
        elif not options.dedup:
            held_out[split] = np.concatenate(draws)
        has_repeats = ledger.counts["repeated_documents"] > 0 and packing.sorts_by_length
        units[split] = []
        for number, documents in enumerate(_cut(draws, sizes, unit_bytes)):
            if options.is_shuffled:
                documents = _shuffled(documents, order.for_unit(documents, number), has_repeats)
            weight, own = sizes.total(documents) * _BYTES_A_TOKEN, Ledger() if number else ledger
            unit = SampledUnit(split, number, weight, documents, own, has_repeats=has_repeats)
            units[split].append(unit)
        del draws, order  # The next split needs the room.
    del keys
    for split, found in leaks(index, held_out, is_trained).items():
        units[split][0].ledger.add(found)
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
    draws = [_draw(pool, quota, sizes, order) for pool, quota in zip(pools, quotas, strict=True)]
    findings = [ledger for name, ledger in selection.findings if name == split]
    off_target = misses(pools, quotas, list(map(sizes.total, draws)), total)
    return draws, Ledger.total([split_ledger(pools, draws, sizes, split), *findings, off_target])


def _pools(
    selection: Selection, split: str, parts: Iterable[int], sizes: Sizes, history: History | None
) -> list[Pool]:
    index, seen, pools = selection.index, None, []
    if history and split == "train":
        seen = history.seen(index, selection.is_used_in(split))
    for number in parts:
        documents, ledger = selection.pool(split, number)
        elsewhere = int((~selection.is_in(split, index.in_part(number))).sum())
        by_seen = [sizes.total(documents)]
        if seen is not None:
            by_seen = np.bincount(seen[documents], sizes.tokens[documents], 1).astype(int).tolist()
        pools.append(Pool(index.parts[number], number, documents, seen, by_seen, ledger, elsewhere))
    return pools


def _draw(pool: Pool, quota: int, sizes: Sizes, order: Order) -> np.ndarray:
    options, seen, passes = pool.part.options, pool.seen, [pool.documents[:0]]
    number, left = 0, quota
    while left > 0 or not (pool.tokens or number):  # Documents that reach no row are still counted.
        documents, size = pool.documents, pool.tokens
        if seen is not None and not options.repeats:
            documents, size = documents[seen[documents] <= number], sum(pool.by_seen[: number + 1])
        if options.is_shuffled or size > left:
            documents = documents[np.argsort(order.for_pass(documents, pool.number, number))]
        if size > left:
            if seen is not None and options.repeats:
                documents = documents[np.argsort(seen[documents], kind="stable")]
            ends = np.cumsum(sizes.tokens[documents], dtype=np.int64)
            documents = documents[: ends.searchsorted(left) + 1]
            documents = documents if options.is_shuffled else np.sort(documents)
        passes += [documents] if size or not pool.tokens else []
        number, left = number + 1, left - size
    return np.concatenate(passes)


def _cut(draws: list[np.ndarray], sizes: Sizes, unit_bytes: int) -> list[np.ndarray]:
    """Each unit's documents. Even a split with none needs a unit, which carries its ledger."""
    count = -(-sum(map(sizes.total, draws)) * _BYTES_A_TOKEN // unit_bytes)
    count = max(1, min(count, sum(map(len, draws))))

    def runs(draw: np.ndarray) -> list[np.ndarray]:
        ends, total = np.cumsum(sizes.tokens[draw], dtype=np.int64), sizes.total(draw)
        edges = [total * number // count for number in range(1, count)]
        return np.split(draw, ends.searchsorted(edges, "right"))

    units = map(np.concatenate, zip(*map(runs, draws), strict=True))
    return [documents for documents in units if len(documents)] or [np.empty(0, np.uint32)]


def _shuffled(documents: np.ndarray, randoms: np.ndarray, in_passes: bool) -> np.ndarray:
    """With `in_passes`, the k-th of a document's m repeats lies in the k-th of m equal runs."""
    if not in_passes:
        return documents[np.argsort(randoms)]
    _, kinds, copies = np.unique(documents, return_inverse=True, return_counts=True)
    times, (later, before) = randoms / 2**64, later_copies(documents)
    times[later] += before
    return documents[np.argsort(times / copies[kinds], kind="stable")]
