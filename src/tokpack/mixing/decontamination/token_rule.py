"""The rule of 0.1.0, by shared tokens. It only finds out what a stage of that release trained on."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tokpack.core.hashing import sha256
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.mixing.cache.entries import Entry
from tokpack.mixing.cache.fill import scan
from tokpack.mixing.decontamination.ngram_index import NgramIndex, count_distinct
from tokpack.mixing.selection import Selection
from tokpack.sources.columns import ALL_COLUMNS
from tokpack.sources.inputs import Input
from tokpack.sources.reading import read_unit
from tokpack.sources.units import plan_units
from tokpack.tokenizing.tokenizer import Tokenizer


class TokenRuns(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


def token_runs(files: Input, tokenizer: Tokenizer, ngram: int) -> TokenRuns:
    """The ids of every string, and the runs in them of which at least half are distinct."""
    units = plan_units(files, ALL_COLUMNS)["train"]
    batches = (batch for unit in units for batch in read_unit(files, unit, ALL_COLUMNS, Ledger()))
    strings = {s for batch in batches for n in batch.columns for s in _strings_in(batch.values(n))}
    ids = tokenizer.encode(sorted(strings), special_text=True)
    starts = np.arange(len(ids.values))
    starts = starts[starts + ngram <= np.repeat(ids.offsets[1:], ids.lengths)]
    values, lengths = ids.values.astype(np.uint64), np.full(len(starts), ngram)
    is_run = count_distinct(values, np.ones(len(values), bool), starts, lengths) >= ngram / 2
    return TokenRuns(values, starts[is_run], lengths[is_run])


def skip_by_token_rule(selection: Selection, runs: TokenRuns, engine: Engine) -> Selection:
    if not (found := find_quotes(selection.index.entries, runs, engine)):
        return selection
    quotes = np.concatenate(found).view(bool)
    return selection.skipping(quotes & selection.is_in("train"), "contaminated")


def find_quotes(entries: list[Entry], runs: TokenRuns, engine: Engine) -> list[np.ndarray]:
    if not len(runs.starts):
        return []
    return scan(
        entries,
        [sha256(array.data) for array in runs],
        lambda: functools.partial(_quotes, NgramIndex(*runs), int(runs.lengths[0])),
        engine,
        "Decontaminating",
    )


def _quotes(index: NgramIndex, ngram: int, entry: Entry) -> np.ndarray:
    """Whether each document holds a run."""
    rows = entry.checked_rows()
    quotes = np.zeros(len(rows), bool)
    for some, documents in entry.batches(rows):
        ids = documents.ids
        starts, _ = index.find(ids.values.astype(np.uint64))
        owners = ids.offsets.searchsorted(starts, "right") - 1
        quotes[some.start + owners[starts + ngram <= ids.offsets[owners + 1]]] = True
    return quotes


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
    elif isinstance(value, str):
        yield value
