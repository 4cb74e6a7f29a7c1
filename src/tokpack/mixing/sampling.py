"""Draw chosen documents into units, with every part in its share.

    web    7 2 9 4 0 5 | 3 8 1 6 ...      each pass over a part has an order of its own,
    code   1 0 2 | 2 0 ...                and the part stops at its quota
    units  [7 2 9 1] [4 0 5 0] ...        each takes the same fraction of every part's tokens

A worker then shuffles its unit's documents together.
"""

import math
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted, named
from tokpack.core.ledger import Ledger
from tokpack.documents.part import Part
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.fill import TokenCache
from tokpack.mixing.selection import REASONS, Chosen, check_count
from tokpack.packing.shuffle import scrambled, shuffled

# A unit of a mix holds as many tokens as `unit_bytes` of ordinary text do.
_BYTES_A_TOKEN = 4
# A drawn document holds its number, its tokens, and their running sum, with a copy on the way.
_BYTES_A_DRAW = 20


class Rules(NamedTuple):
    total_tokens: int | None
    is_shuffled: bool
    seed: int
    unit_bytes: int
    spreads_repeats: bool


def draw_split(cache: TokenCache, chosen: Chosen, split: str, rules: Rules) -> list[Unit]:
    parts, tokens = cache.corpora, chosen.tokens
    pools, ledgers = zip(*(_pool(cache, chosen, split, n) for n in range(len(parts))), strict=True)
    available = [int(tokens[pool].sum(dtype=np.int64)) for pool in pools]
    quotas = available
    if split == "train" and (rules.total_tokens or parts[0].share):
        for number, (part, pool, ledger) in enumerate(zip(parts, pools, ledgers, strict=True)):
            if not available[number] and (part.share or not any(available)):
                read = sum(len(e.documents) for e in cache.entries if e.run.part == number)
                _refuse_empty(part, ledger, len(pool), read)
        quotas = _quotas(parts, available, list(map(len, pools)), rules.total_tokens)
    check_count(_documents(list(map(len, pools)), quotas, available), _BYTES_A_DRAW)
    draws = [
        _draw(pool, tokens, quota, rules.is_shuffled, (rules.seed, split, number))
        for number, (pool, quota) in enumerate(zip(pools, quotas, strict=True))
    ]
    drawn = [int(tokens[draw].sum(dtype=np.int64)) for draw in draws]
    for ledger, pool, draw in zip(ledgers, pools, draws, strict=True):
        ledger.skipped["not_sampled"] += max(len(pool) - len(draw), 0)
        if len(draw) > len(pool):
            ledger.counts["repeated_documents"] += len(draw) - len(pool)
    whole = Ledger.total(ledgers)
    if parts[0].name:
        whole.details["parts"] = {
            part.name: _figures(ledger, has, took, sum(drawn))
            for part, ledger, has, took in zip(parts, ledgers, available, drawn, strict=True)
        }
    if cache.evaluation and split == "train":
        cache.evaluation.report(chosen.matched, whole)
    whole.examples |= _misses(
        parts, quotas, drawn, rules.total_tokens if split == "train" else None
    )
    if len(
        unlike := chosen.unlike[chosen.splits[chosen.unlike[:, 0]] == chosen.names.index(split)]
    ):
        skipped, kept = map(cache.place_of, unlike[unlike[:, 0].argmin()].tolist())
        whole.counts["duplicates_only_as_ids"] = len(unlike)
        whole.examples["duplicates_only_as_ids"] = (
            f"{skipped} has the ids of {kept}, but another text. The tokenizer may lack its characters"
        )
    spreads_repeats = rules.spreads_repeats and whole.counts["repeated_documents"] > 0
    del pools

    count = -(-sum(drawn) * _BYTES_A_TOKEN // rules.unit_bytes)
    count = max(1, min(count, sum(map(len, draws))))
    cuts = [_cuts(tokens[draw], count) for draw in draws]
    picks = (
        np.concatenate([draw[cut[a] : cut[b]] for draw, cut in zip(draws, cuts, strict=True)])
        for a, b in pairwise(range(count + 1))
    )
    # Even a split with no documents needs a unit, which carries its ledger.
    filled = [some for some in picks if len(some)] or [np.empty(0, np.uint32)]
    return [
        Unit(
            split,
            index,
            int(tokens[some].sum()) * _BYTES_A_TOKEN,
            picks=some,
            spreads_repeats=spreads_repeats,
            ledger=None if index else whole,
        )
        for index, some in enumerate(filled)
    ]


def in_passes(numbers: np.ndarray, *seed: object) -> np.ndarray:
    """Shuffled, with the k-th of a document's m repeats in the k-th of m equal stretches."""
    _, kinds, copies = np.unique(numbers, return_inverse=True, return_counts=True)
    before = np.argsort(np.argsort(kinds, kind="stable")) - (copies.cumsum() - copies)[kinds]
    times = (before + scrambled(len(numbers), *seed) / 2**64) / copies[kinds]
    return numbers[np.argsort(times, kind="stable")]


def _pool(cache: TokenCache, chosen: Chosen, split: str, part: int) -> tuple[np.ndarray, Ledger]:
    """A part's usable documents in a split, and the ledger of all that it has there."""
    own = [entry for entry in cache.entries if entry.run.part == part]
    ledger = Ledger.total(cache.reading_ledger(entry) for entry in own if entry.run.split == split)
    start, stop = (own[0].documents.start, own[-1].documents.stop) if own else (0, 0)
    is_here = chosen.splits[start:stop] == chosen.names.index(split)
    fates = chosen.fates[start:stop]
    ledger.documents += int(is_here.sum())
    for fate, reason in enumerate(REASONS, 1):
        ledger.skipped[reason] += int((is_here & (fates == fate)).sum())
    return np.arange(start, stop, dtype=np.uint32)[is_here & (fates == 0)], ledger


def _documents(pools: list[int], quotas: list[int], available: list[int]) -> float:
    return sum(p * q / (a or 1) for p, q, a in zip(pools, quotas, available, strict=True))


def _quotas(
    parts: list[Part], available: list[int], pools: list[int], total: int | None
) -> list[int]:
    # As decimals, so that 0.7 and 0.3 give what 70 and 30 do.
    weights = [Fraction(str(part.share or has)) for part, has in zip(parts, available, strict=True)]
    shares = [weight / sum(weights) for weight in weights]
    most = [
        math.floor(has * Fraction(str(part.max_repeats)))
        for part, has in zip(parts, available, strict=True)
    ]
    possible = math.floor(
        min(limit / share for limit, share in zip(most, shares, strict=True) if share)
    )
    quotas = [math.ceil((total or possible) * share) for share in shares]
    needs = {
        number: math.ceil(Fraction(100 * quota, available[number])) / 100
        for number, quota in enumerate(quotas)
        if quota > most[number]
    }
    if not needs:
        return quotas
    worst, remedies = max(needs, key=needs.__getitem__), []
    documents = _documents(pools, quotas, available)
    fits = documents <= min(limits.MIXED_DOCUMENTS, limits.memory() / _BYTES_A_DRAW)
    if fits and needs[worst] <= limits.REPEATS:
        each = " and ".join(f"{need:g} in {parts[n].name!r}" for n, need in needs.items())
        is_common = len({part.max_repeats for part in parts}) == 1
        remedies.append(f"{named('max_repeats')} to {f'{needs[worst]:g}' if is_common else each}")
    if possible:
        remedies.append(f"{named('total_tokens')} to at most {possible:,}")
    remedy = f"Set {', or '.join(remedies)}" if remedies else "Give it more input"
    problem = f"has {counted(available[worst], 'token')}, and is to give {quotas[worst]:,}"
    raise _refusal(parts[worst], f"{problem}. {remedy}.")


def _refuse_empty(part: Part, ledger: Ledger, too_long: int, read: int) -> NoReturn:
    """`read` counts its documents of every split that reached the token cache."""
    skipped = +ledger.skipped
    elsewhere = read - too_long - sum(skipped[reason] for reason in REASONS)
    causes = [f"{count:,} skipped as {reason}" for reason, count in sorted(skipped.items())]
    causes += [f"{too_long:,} longer than a row (see {named('overflow')})"] * bool(too_long)
    causes += [f"{elsewhere:,} in other splits"] * bool(elsewhere)
    cause = f"its documents are {', '.join(causes)}" if causes else "it holds no documents"
    raise _refusal(part, f"has no tokens for train: {cause}. Change that, or leave it out.")


def _refusal(part: Part, problem: str) -> TokpackError:
    error = TokpackError(
        f"The part {part.name!r} {problem}" if part.name else f"The input {problem}"
    )
    error._keys = ("mix", part.name) if part.name else ("total_tokens",)
    return error


def _misses(
    parts: list[Part], quotas: list[int], drawn: list[int], total: int | None
) -> dict[str, str]:
    """A note for the ledger, if a share or the total is over a tenth off."""
    misses = []
    for part, quota, took in zip(parts, quotas, drawn, strict=True):
        wanted, share = quota / (sum(quotas) or 1), took / (sum(drawn) or 1)
        if abs(share - wanted) > wanted / 10:
            misses.append(f"the part {part.name!r} is {share:.1%} of the tokens, not {wanted:.1%}")
    if total and 10 * abs(sum(drawn) - total) > total:
        misses.append(f"it has {sum(drawn):,} tokens, not the {total:,} of {named('total_tokens')}")
    cause = "since documents are drawn whole (split the long ones, or draw more)"
    return {"off target": ", ".join([*misses, cause])} if misses else {}


def _draw(
    pool: np.ndarray, tokens: np.ndarray, quota: int, is_shuffled: bool, seed: tuple[Any, ...]
) -> np.ndarray:
    available = int(tokens[pool].sum(dtype=np.int64))
    whole, rest = divmod(quota, available) if available else (1, 0)
    passes = [shuffled(pool, *seed, number) if is_shuffled else pool for number in range(whole)]
    if rest:
        order = shuffled(pool, *seed, whole)
        sample = order[: np.cumsum(tokens[order], dtype=np.int64).searchsorted(rest) + 1]
        passes.append(sample if is_shuffled else np.sort(sample))
    return np.concatenate([pool[:0], *passes])


def _cuts(tokens: np.ndarray, count: int) -> list[int]:
    """Where to cut a part's documents into `count` runs of about equal tokens."""
    ends = np.cumsum(tokens, dtype=np.int64)
    total = int(ends[-1]) if len(ends) else 0
    marks = [total * number // count for number in range(1, count)]
    return [0, *ends.searchsorted(marks, "right").tolist(), len(tokens)]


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
