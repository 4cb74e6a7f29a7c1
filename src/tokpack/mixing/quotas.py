"""How many tokens each part is to give, and what to say where it cannot."""

import math
from bisect import bisect_left
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted, named, refusal
from tokpack.core.ledger import Ledger
from tokpack.mixing.parts import MixPart
from tokpack.mixing.seen import Seen

# A drawn document holds its number, its tokens, and their running sum, with a copy on the way.
BYTES_A_DRAW = 20


class Pool(NamedTuple):
    """The documents of one split that a part may give."""

    part: MixPart
    number: int  # The part's index.
    documents: np.ndarray
    seen: Seen | None  # What earlier stages trained on, if there are any.
    by_seen: list[int]  # Its tokens that would reach a row: those never seen, those seen once, ...
    ledger: Ledger  # It counts all that the part has in the split.
    elsewhere: int  # Its documents in other splits.

    @property
    def tokens(self) -> int:
        return sum(self.by_seen)

    def left(self, max_repeats: float) -> int:
        """The most tokens that the part may still give."""
        passes, rest = divmod(Fraction(str(max_repeats)), 1)
        whole = sum(tokens * (passes - n) for n, tokens in enumerate(self.by_seen[:passes]))
        return whole + max(0, math.floor(self.tokens * rest) - sum(self.by_seen[passes + 1 :]))


def quotas_of(pools: list[Pool], total: int | None) -> list[int]:
    """The tokens that each part is to give to train. Any other split takes every part whole."""
    most = [pool.left(pool.part.options.max_repeats) for pool in pools]
    for pool in pools:
        is_due = pool.part.options.share or pool.part.options.repeats
        if not pool.tokens and (is_due or (total and not any(p.tokens for p in pools))):
            raise _emptied(pool)
    if not (total or any(pool.part.options.share for pool in pools)):
        return [_own_quota(pool, limit) for pool, limit in zip(pools, most, strict=True)]
    # As decimals, so that 0.7 and 0.3 give what 70 and 30 do.
    weights = [Fraction(str(pool.part.options.share or pool.tokens)) for pool in pools]
    shares = [weight / sum(weights) for weight in weights]
    possible = math.floor(
        min(limit / share for limit, share in zip(most, shares, strict=True) if share)
    )
    quotas = [math.ceil((total or possible) * share) for share in shares]
    for pool, limit in zip(pools, most, strict=True):
        if not (total or limit) and pool.seen is not None:
            raise _used_up(pool)
    if short := [n for n, quota in enumerate(quotas) if quota > most[n]]:
        raise _too_small(pools, quotas, short, possible)
    return quotas


def _own_quota(pool: Pool, left: int) -> int:
    """Without shares, a part is taken as often as it says. That is once, less what was seen before."""
    if repeats := pool.part.options.repeats:
        return math.ceil(pool.tokens * Fraction(str(repeats)))
    if pool.tokens and not left:
        raise _used_up(pool)
    return min(pool.tokens, left)


def documents_drawn(pools: list[Pool], quotas: list[int]) -> float:
    """An estimate of how many documents these quotas draw."""
    return sum(len(p.documents) * q / (p.tokens or 1) for p, q in zip(pools, quotas, strict=True))


def misses(pools: list[Pool], quotas: list[int], drawn: list[int], total: int | None) -> Ledger:
    """A ledger with a warning if a share or the total is over a tenth off."""
    found = []
    for pool, quota, took in zip(pools, quotas, drawn, strict=True):
        wanted, share = quota / (sum(quotas) or 1), took / (sum(drawn) or 1)
        if abs(share - wanted) > wanted / 10:
            found.append(
                f"the part {pool.part.name!r} is {share:.1%} of the tokens, not {wanted:.1%}"
            )
    if total and 10 * abs(sum(drawn) - total) > total:
        found.append(f"it has {sum(drawn):,} tokens, not the {total:,} of {named('total_tokens')}")
    cause = "since documents are drawn whole (split the long ones, or draw more)"
    return Ledger(examples={"off target": ", ".join([*found, cause])} if found else {})


def _too_small(
    pools: list[Pool], quotas: list[int], short: list[int], possible: int
) -> TokpackError:
    """The error for parts that cannot fill their quotas, with only the remedies that work."""
    needs = {n: _repeats_for(pools[n], quotas[n]) for n in short}
    worst, remedies = max(needs, key=needs.__getitem__), []
    allowed = min(limits.MIXED_DOCUMENTS, limits.memory() / BYTES_A_DRAW)
    if documents_drawn(pools, quotas) <= allowed and needs[worst] <= limits.REPEATS:
        each = " and ".join(f"{need:g} in {pools[n].part.name!r}" for n, need in needs.items())
        is_common = len({pool.part.options.max_repeats for pool in pools}) == 1
        remedies.append(f"{named('max_repeats')} to {f'{needs[worst]:g}' if is_common else each}")
    if possible:
        remedies.append(f"{named('total_tokens')} to at most {possible:,}")
    remedy = f"Set {', or '.join(remedies)}" if remedies else "Give it more input"
    pool = pools[worst]
    has = counted(pool.tokens, "token")
    if pool.seen is not None:
        has = f"{pool.left(pool.part.options.max_repeats):,} of its {has} left after the earlier stages"
    return _refusal(
        pool.part, f"has {has}, and is to give {quotas[worst]:,}. {_overlap(pool)}{remedy}."
    )


def _used_up(pool: Pool) -> TokpackError:
    has, need = counted(pool.tokens, "token"), _repeats_for(pool, pool.tokens)
    remedy = f"To go through it once more, set {named('max_repeats')} to {need:g}"
    return _refusal(
        pool.part, f"has 0 of its {has} left after the earlier stages. {_overlap(pool)}{remedy}."
    )


def _overlap(pool: Pool) -> str:
    if not (count := pool.ledger.skipped["in_another_part"]):
        return ""
    return (
        f"{count:,} of its documents are left to a smaller part that has them too, so first check "
        "what the parts read and their shares. "
    )


def _repeats_for(pool: Pool, quota: int) -> float:
    """The least `max_repeats` that would do, in hundredths, or one past the limit."""
    hundredths = range(100 * limits.REPEATS + 1)
    return bisect_left(hundredths, quota, key=lambda number: pool.left(number / 100)) / 100


def _emptied(pool: Pool) -> TokpackError:
    too_long = len(pool.documents)
    causes = [f"{n:,} skipped as {reason}" for reason, n in sorted((+pool.ledger.skipped).items())]
    causes += [f"{too_long:,} longer than a row (see {named('overflow')})"] * bool(too_long)
    causes += [f"{pool.elsewhere:,} in other splits"] * bool(pool.elsewhere)
    cause = f"its documents are {', '.join(causes)}" if causes else "it holds no documents"
    return _refusal(pool.part, f"has no tokens for train: {cause}. Change that, or leave it out.")


def _refusal(part: MixPart, problem: str) -> TokpackError:
    if part.name:
        return refusal(f"The part {part.name!r} {problem}", "mix", part.name)
    return refusal(f"The input {problem}", "total_tokens")
