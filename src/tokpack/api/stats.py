"""`stats` and `tokenize`: the work that comes before a build."""

import functools
from collections import Counter, deque
from typing import Any, cast

import numpy as np

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.hf.recipes import Builder, open_recipe, opened
from tokpack.planning.corpus import Corpus
from tokpack.planning.plan import RowMaker, make_plan
from tokpack.planning.resolving import resolve


def stats(builder: Builder, data_files: Any = None, **options: Any) -> dict[str, dict[str, Any]]:
    """The ledger that each split of a build would have before its processors. No row is written.

    It takes the arguments of `build` without `out`, and adds `length_percentiles`: the documents'
    tokens with their BOS and EOS. It fills the token cache, so trying other options is quick.

    >>> import datasets, tokpack
    >>> texts = datasets.Dataset.from_dict({"text": ["Hello world", "Bye", "Hello world"]})
    >>> train = tokpack.stats("packed_text", dataset=texts, seq_len=4, dedup=True)["train"]
    >>> train["rows"], train["skipped_by_reason"], train["length_percentiles"]["100"]
    (2, {'duplicate': 1}, 3)
    """
    return {
        split: as_stats(ledger) for split, ledger in measure(builder, data_files, options).items()
    }


def as_stats(ledger: Ledger) -> dict[str, Any]:
    lengths, counts = np.array(sorted((ledger.exact_lengths or {0: 1}).items())).T
    ranks = {str(percent): -(-counts.sum() * percent // 100) for percent in (50, 90, 99, 100)}
    found = {name: int(lengths[counts.cumsum().searchsorted(rank)]) for name, rank in ranks.items()}
    figures = ledger.as_dict() | {"length_percentiles": found if ledger.exact_lengths else {}}
    return figures | ({"contaminated": ledger.contaminated} if ledger.contaminated else {})


def measure(builder: Builder, data_files: Any, options: dict[str, Any]) -> dict[str, Ledger]:
    with opened(builder, data_files, options, Engine) as (recipe, engine):
        if engine.rank is not None:
            raise TokpackError(
                "stats sees the whole corpus. Run `tokpack tokenize` as ranks first."
            )
        plan = make_plan(resolve(recipe, open_recipe), engine, fills_cache=True)
        work = functools.partial(_measure_unit, plan.maker)
        with engine.run(work, plan.all_units, "Counting", lambda _, n: n.document_tokens) as done:
            ledgers = dict(done)
        plan.resolved.content.sources.check_unchanged()
    totals = {split: Ledger(exact_lengths=Counter()) for split in plan.units}
    for unit in plan.all_units:
        totals[unit.split].add(ledgers[unit])
    for split, total in totals.items():
        # No split is refused, since choosing seq_len is what this is for.
        plan.resolved.warn_of_losses(split, total)
    return totals


def _measure_unit(maker: RowMaker, unit: Unit) -> Ledger:
    ledger = Ledger(exact_lengths=Counter())
    deque(maker.packed_rows(unit, ledger), maxlen=0)
    return ledger


def tokenize(builder: Builder, data_files: Any, options: dict[str, Any]) -> None:
    """Fill the token cache, or one rank's share of it."""
    with opened(builder, data_files, options, Engine) as (recipe, engine):
        if "token_cache" not in recipe.declared():
            raise TokpackError(f"{recipe.BUILDER} uses no token cache. Build it directly.")
        cast(Corpus, resolve(recipe, open_recipe).content).fill_cache(engine)
