"""`stats` and `tokenize`: the work that comes before a build."""

import functools
from collections import Counter
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.hf.recipes import Builder, opened
from tokpack.recipes.recipe import Recipe


def stats(builder: Builder, data_files: Any = None, **options: Any) -> dict[str, dict[str, Any]]:
    """The ledger that each split of a build would have before its processors. No row is written.

    It takes the arguments of `build` without `out`, and adds `length_percentiles`: the documents'
    tokens with their BOS and EOS. It fills the token cache, so the build that follows is quick.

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
        recipe = recipe.on(engine, fills_cache=True)
        units = recipe.units
        work = functools.partial(_measure_unit, recipe.for_workers())
        with engine.run(
            work, units, "Counting", lambda _, ledger: ledger.document_tokens
        ) as finished:
            ledgers = dict(finished)
        recipe.inputs.check_unchanged()
    totals = {split: Ledger(exact_lengths=Counter()) for split in recipe.plan}
    for unit in units:
        totals[unit.split].add(ledgers[unit])
    for split, total in totals.items():
        Recipe.review(recipe, split, total)  # It only warns: choosing seq_len is what this is for.
    return totals


def _measure_unit(recipe: Recipe, unit: Unit) -> Ledger:
    ledger = Ledger(exact_lengths=Counter())
    for table in recipe.pack(unit, ledger):
        ledger.rows += len(table)
        ledger.row_tokens += pc.sum(pc.list_value_length(table["input_ids"]), min_count=0).as_py()
    ledger.check_balance(f"unit {unit.index} of {unit.split}")
    return ledger


def tokenize(builder: Builder, data_files: Any, options: dict[str, Any]) -> None:
    """Fill the token cache, or one rank's share of it."""
    with opened(builder, data_files, options, Engine) as (recipe, engine):
        recipe.tokenize(engine)
