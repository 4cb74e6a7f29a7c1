"""The evaluation data of `decontaminate`: its strings, their ids, and the report of matches."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted, named, shorten
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged, batch_edges
from tokpack.engines.engine import Engine
from tokpack.identity.hashing import digest
from tokpack.mixing.cache.entries import Entry, TokenLayout
from tokpack.mixing.cache.fill import scan
from tokpack.mixing.ngram_index import MATCH, Matcher
from tokpack.mixing.options import MixOptions
from tokpack.mixing.selection import Selection
from tokpack.sources.columns import Columns
from tokpack.sources.inputs import InputOptions
from tokpack.sources.plan import plan_units
from tokpack.sources.reading import read_unit
from tokpack.tokenizing.tokenizer import Tokenizer

_EVERYTHING = Columns(("text",), named("decontaminate"), takes_all=True)


@dataclass(eq=False)
class Evaluation:
    files: InputOptions
    tokenizer: Tokenizer
    ngram: int

    @functools.cached_property
    def key(self) -> str:
        return digest([self.ngram, [[s.place, s.stamp] for s in self.files.inputs.sources]])

    @functools.cached_property
    def strings(self) -> dict[str, tuple[str, int]]:
        """Each distinct string, with the file and the record in which it first stands."""
        found: dict[str, tuple[str, int]] = {}
        for unit in plan_units(self.files, _EVERYTHING, with_firsts=True)["train"]:
            sources = self.files.inputs.splits["train"]
            for records in read_unit(self.files, unit, _EVERYTHING, Ledger()):
                places = zip(records.sources.tolist(), records.numbers.tolist(), strict=True)
                for (source, number), *values in zip(
                    places, *map(records.values, sorted(records.columns)), strict=True
                ):
                    for text in _strings_in(values):
                        found.setdefault(text, (sources[source].name, number))
        return found

    @functools.cached_property
    def ids(self) -> Ragged:
        size = sum(map(len, self.strings))
        ids = None
        if size <= 8 * limits.EVALUATION_TOKENS:  # Text has fewer characters a token.
            ids = self.tokenizer.encode(list(self.strings), special_text=True)
        if ids is None or len(ids.values) > limits.EVALUATION_TOKENS:
            raise TokpackError(
                f"The files of {named('decontaminate')} hold over {limits.EVALUATION_TOKENS:,} "
                "tokens. Give only their test splits."
            )
        if not (ids.lengths >= self.ngram).any():
            raise TokpackError(
                f"No string in the files of {named('decontaminate')} has "
                f"{counted(self.ngram, 'token')}, so nothing would be checked. Check the files, or "
                f"lower {named('decontaminate_ngram')}."
            )
        return ids

    @functools.cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.ids, self.ngram)

    def report(self, matched: Counter[int], ledger: Ledger) -> None:
        """`matched` counts documents by string. The strings themselves are never published."""
        ledger.counts["short_evaluation_strings"] = int((self.ids.lengths < self.ngram).sum())
        texts = list(self.strings)
        most = [
            (texts[i], matched[i]) for i in sorted(matched, key=lambda i: (-matched[i], i))[:10]
        ]
        ledger.details["most_matched"] = [
            dict(zip(("source", "record", "documents"), (*self.strings[text], count), strict=True))
            for text, count in most
        ]
        if most:
            shown = ", ".join(f"{shorten(text)} ({count:,})" for text, count in most)
            ledger.examples["most matched"] = (
                f"the evaluation strings that matched most are {shown}"
            )


def skip_contaminated(selection: Selection, options: MixOptions, engine: Engine) -> Selection:
    if not options.evaluation:
        return selection
    index, is_used = selection.index, selection.is_used_in("train")
    found = find_matches(index.entries, options, engine)
    matches = np.concatenate([np.empty(0, MATCH), *found.values()])
    matches["document"] += np.repeat(index.starts[list(found)], list(map(len, found.values())))
    matches = matches[is_used[matches["document"]]]
    options.evaluation.report(Counter(matches["string"].tolist()), ledger := Ledger())
    return selection.skipping(matches["document"], "contaminated").with_finding("train", ledger)


def find_matches(
    entries: list[Entry], options: MixOptions, engine: Engine
) -> dict[int, np.ndarray]:
    if not (evaluation := options.evaluation):
        return {}
    own = {n: entry for n, entry in enumerate(entries) if entry.unit.split == "train"}
    found = scan(
        list(own.values()),
        evaluation.key,
        lambda: functools.partial(_matches, evaluation.matcher),
        engine,
        "Decontaminating",
    )
    return {number: some.view(MATCH) for number, some in zip(own, found, strict=True)}


def _matches(matcher: Matcher, entry: Entry) -> np.ndarray:
    found, lengths = [np.empty(0, MATCH)], entry.rows()["length"]
    for start, stop in pairwise(batch_edges(lengths, 2**19)):
        stored = entry.read(np.arange(start, stop)).stored
        found.append(
            matcher.find(
                TokenLayout.of(entry.part.encoding).decode(stored, lengths[start:stop]).ids
            )
        )
        found[-1]["document"] += start
    return np.concatenate(found)


def _strings_in(values: list[Any]) -> Iterator[str]:
    waiting = values[::-1]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list | tuple):
            waiting += reversed(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str) and value:
            yield value
