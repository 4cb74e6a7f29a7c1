"""The runs of words that a training document must not hold.

    record    {"question": "a b c d", "choices": ["e f", "g"]}
    strings   a b c d | e f | g          each gives its runs, and so do all of them joined

A string gives its runs of `ngram` words. One that is shorter, but has at least 8 words, is one run.
A run counts only if it has at least half as many distinct words that are not numbers as it has words.
"""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokpack.core.errors import TokpackError, counted, named, shorten
from tokpack.core.hashing import sha256
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges, offsets_of
from tokpack.engines.local import available_cores
from tokpack.mixing.decontamination.evaluation_files import EvaluationFile
from tokpack.mixing.decontamination.ngram_index import NgramIndex, count_distinct
from tokpack.mixing.decontamination.rule import Rule
from tokpack.mixing.decontamination.words import BREAK, WORD

_FEWEST_WORDS = 8
_BATCH_CHARACTERS = 2**20
_MOST_FIELDS = 12
_MOST_THREADS = 4
# Three words with spaces between them, or five characters of a script that has none.
_PHRASE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{5}")


class Evaluation:
    """The runs of all evaluation files, whose records and words are numbered consecutively."""

    def __init__(self, files: list[EvaluationFile], ngram: int, rule: Rule) -> None:
        self._files, self.rule = files, rule
        self._records = [record for file in files for record in file.records]
        self._file_edges = offsets_of([len(file.records) for file in files])
        # No worker runs yet, and NumPy releases the interpreter's lock.
        with ThreadPoolExecutor(min(available_cores(), _MOST_THREADS)) as pool:
            runs = list(pool.map(lambda b: _Runs.of(b[0], ngram, b[1], rule), _batches(files)))
        shifts = offsets_of([len(some.words) for some in runs])[:-1].tolist()
        self._words = np.concatenate([some.words for some in runs])
        self._starts = np.concatenate([r.starts + s for r, s in zip(runs, shifts, strict=True)])
        self._lengths = np.concatenate([some.lengths for some in runs])
        self._record_edges = offsets_of(np.concatenate([some.record_sizes for some in runs]))
        self._short_strings = sum(some.short_strings for some in runs)
        self._has_run = np.concatenate([some.strings_with_runs for some in runs])
        # All that the matches depend on.
        arrays = self._words, self._starts, self._lengths
        self.key = [rule.name, *(sha256(array.data) for array in arrays)]
        # `_record_of` would search once for each run, and there are far fewer records.
        counts = np.diff(self._starts.searchsorted(self._record_edges))
        owners = np.repeat(np.arange(len(counts)), counts)
        self._is_checked = np.zeros(len(self._records), bool)
        is_inside = self._starts + self._lengths <= self._record_edges[owners + 1]
        self._is_checked[owners[is_inside]] = True
        for file, count in zip(files, np.diff(owners.searchsorted(self._file_edges)), strict=True):
            if not count:
                raise TokpackError(
                    f"{file.source.label} has no text of {counted(min(ngram, _FEWEST_WORDS), 'word')}"
                    " but numbers or repetition, so nothing in it would be checked. Check it and "
                    f"{named('decontaminate_columns')}, lower {named('decontaminate_ngram')}, "
                    "or leave it out."
                )

    @functools.cached_property
    def index(self) -> NgramIndex:
        return NgramIndex(self._words, self._starts, self._lengths)

    def records_of(self, runs: np.ndarray) -> np.ndarray:
        """The record in which each run starts."""
        return self._record_of(self._starts[runs])

    def place(self, record: int) -> dict[str, str | int]:
        number = int(self._file_edges.searchsorted(record, "right")) - 1
        own = record - int(self._file_edges[number])
        return {"source": self._files[number].source.name, "record": own}

    def quotation(self, run: int) -> str:
        start, stop = self._starts[run], self._starts[run] + self._lengths[run]
        first, last = self._record_of(np.array([start, stop - 1])).tolist()
        words = self.rule.words([" ".join(s for r in self._records[first : last + 1] for s in r)])
        own = slice(start - self._record_edges[first], stop - self._record_edges[first])
        pairs = zip(words.spelled()[own], words.weights()[own].tolist(), strict=True)
        spaced = (f" {word} " if weight == WORD else word for word, weight in pairs)
        return " ".join("".join(spaced).split())

    def unchecked(self) -> Ledger:
        """A ledger of the records and strings that cannot be checked."""
        ledger, notes = Ledger(), []
        for file, (start, stop) in zip(self._files, pairwise(self._file_edges), strict=True):
            if count := int((~self._is_checked[start:stop]).sum()):
                ledger.counts["unchecked_evaluation_records"] += count
                notes.append(
                    f"{count:,} of {counted(stop - start, 'record')} in {file.source.name}"
                )
        ledger.counts["short_evaluation_strings"] = self._short_strings
        if notes:
            cause = "which are too short, repetitive or unreadable"
            ledger.examples["unchecked"] = (
                f"decontamination cannot check {', '.join(notes)}, {cause}"
            )
        if fields := self._short_fields():
            more = " and more" * (len(fields) > _MOST_FIELDS)
            ledger.examples["unfindable"] = (
                "decontamination finds these texts only beside the rest of their records, since they "
                f"are too short or repetitive: {', '.join(fields[:_MOST_FIELDS])}{more} (see "
                f"{named('decontaminate_ngram')})"
            )
        return ledger

    def _short_fields(self) -> list[str]:
        """How many texts of each field have no run of their own, in records that count as checked."""
        if self._has_run.all():
            return []
        fields = [field for file in self._files for field in file.fields]
        strings = [text for record in self._records for text in record]
        is_checked = np.repeat(self._is_checked, list(map(len, self._records)))
        short, others, totals = Counter[str](), Counter[str](), Counter(fields)
        for number in np.flatnonzero(~self._has_run).tolist():
            short[fields[number]] += bool(is_checked[number])
            others[fields[number]] += not _PHRASE.search(strings[number])
        # A field of ids, labels or answers' letters has mostly no phrases, and nobody quotes it.
        return [
            f"{count:,} of {totals[field]:,} in {shorten(field, 40)}"
            for field, count in short.items()
            if field and count and 2 * others[field] <= totals[field]
        ]

    def _record_of(self, words: np.ndarray) -> np.ndarray:
        return self._record_edges.searchsorted(words, "right") - 1


@dataclass(frozen=True)
class _Runs:
    words: np.ndarray  # The hash of each word.
    starts: np.ndarray  # Each run's first word, ascending.
    lengths: np.ndarray
    record_sizes: np.ndarray
    short_strings: int
    strings_with_runs: np.ndarray  # Whether each string holds a whole run.

    @classmethod
    def of(cls, records: Sequence[list[str]], ngram: int, is_whole: bool, rule: Rule) -> "_Runs":
        """Find the records' runs. With `is_whole`, a run may span records."""
        found = rule.words([text for record in records for text in record])
        hashes = found.hashes()
        is_word = hashes != BREAK
        words, weights = hashes[is_word], offsets_of(found.weights()[is_word])
        breaks = np.flatnonzero(~is_word)
        strings = np.append(0, breaks - np.arange(len(breaks)))
        joined = strings[offsets_of(list(map(len, records)))]
        widest = joined[[0, -1]] if is_whole else joined
        # A string's runs of full length are among those of its record.
        starts, stops = np.arange(len(words)), weights.searchsorted(weights[:-1] + ngram * WORD)
        is_inside = stops <= np.repeat(widest[1:], np.diff(widest))
        runs = [np.stack([starts, stops])[:, is_inside]]
        for edges in (strings, joined, widest):
            sizes = np.diff(weights[edges])
            is_one = (sizes >= _FEWEST_WORDS * WORD) & (sizes < ngram * WORD)
            runs.append(np.stack([edges[:-1], edges[1:]])[:, is_one])
        starts, stops = np.concatenate(runs, 1)
        distinct = count_distinct(words, ~found.are_numbers()[is_word], starts, stops - starts)
        kept = np.flatnonzero(
            2 * WORD * distinct.astype(np.int64) >= weights[stops] - weights[starts]
        )
        kept = kept[np.argsort(starts[kept], kind="stable")]
        short = int((np.diff(weights[strings]) < min(ngram, _FEWEST_WORDS) * WORD).sum())
        starts, stops = starts[kept], stops[kept]
        owners = np.repeat(np.arange(len(breaks)), np.diff(strings))[starts]
        has_run = np.zeros(len(breaks), bool)
        has_run[owners[stops <= strings[owners + 1]]] = True
        lengths = (stops - starts).astype(np.uint16)
        return cls(words, starts, lengths, np.diff(joined), short, has_run)


def _batches(files: list[EvaluationFile]) -> list[tuple[list[list[str]], bool]]:
    batches = []
    for file in files:
        is_whole = file.is_one_text
        sizes = np.array([sum(map(len, record)) + 1 for record in file.records], np.int64)
        is_one_batch = is_whole or not len(sizes)
        edges = [0, len(sizes)] if is_one_batch else batch_edges(sizes, _BATCH_CHARACTERS)
        batches += [(file.records[start:stop], is_whole) for start, stop in pairwise(edges)]
    return batches
