"""A recipe's entries in the token cache: their keys, their making and their mending."""

import dataclasses
import functools
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from tokpack.core.errors import TokpackError, counted, log, named, warn
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import batch_edges, offsets_of
from tokpack.documents.part import Part
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.identity.fingerprint import ROWS_VERSION, version_of
from tokpack.identity.hashing import digest
from tokpack.mixing.cache.entries import (
    INDEX,
    Read,
    joined,
    read_entry,
    reading_ledger,
    token_type,
    write_entry,
)
from tokpack.mixing.cache.store import CacheFile, CacheFolder, Damaged, has_note, write_tail
from tokpack.mixing.decontamination import Evaluation
from tokpack.mixing.ngram_index import MATCH
from tokpack.sources.plan import plan_units
from tokpack.sources.reading import check_filter_columns
from tokpack.sources.source import Source

# Raise it when what an entry holds changes.
_LAYOUT = 2
# These choose which records are read, and show in an entry's extents.
_NOT_IN_KEYS = ("splits", "max_docs", "validation_docs", "unit_bytes")
_MATCHED_TOKENS = 2**19  # At a time.


class Entry(NamedTuple):
    run: Unit
    checksum: int
    documents: range  # Their numbers among those of all the entries.
    first_record: int  # In its first source.


class _Summary(NamedTuple):
    checksum: int
    documents: int
    tokens: int
    last_records: int

    @classmethod
    def of(cls, file: CacheFile) -> "_Summary":
        tokens = Ledger.from_dict(file.about["ledger"]).document_tokens
        count = len(file.array("index", INDEX))
        return cls(file.checksum, count, tokens, file.about["last_records"])


@dataclasses.dataclass(eq=False)
class TokenCache:
    corpora: list[Part]
    made_by: Any  # What else changes the documents, such as a user's code.
    given_folder: str | None = None
    evaluation: Evaluation | None = None
    is_allowed: bool = True
    is_wanted: bool = False
    engine: Engine = dataclasses.field(default_factory=lambda: Engine(workers=1))

    @property
    def folder(self) -> CacheFolder:
        return CacheFolder.at(self.given_folder, is_read_only=not self.is_wanted)

    @functools.cached_property
    def is_in_use(self) -> bool:
        """A build that needs no cache still reads one that has all of its entries."""
        if self.is_wanted or not self.is_allowed:
            return self.is_allowed
        if self.engine.engine == "local" and self.engine.rank is None and has_note(self._marker):
            with suppress(TokpackError):
                return all(self.folder.open(self._names[run]) for run in self._runs_by_part)
        return False

    @functools.cached_property
    def runs(self) -> dict[str, list[Unit]]:
        """The runs of input that become entries, by split."""
        runs: dict[str, list[Unit]] = {}
        for part, corpus in enumerate(self.corpora):
            with corpus.in_errors():
                plan = plan_units(corpus.input, corpus.columns, by_file=True)
            for split, units in plan.items():
                runs.setdefault(split, []).extend(dataclasses.replace(u, part=part) for u in units)
        return runs

    @property
    def _runs_by_part(self) -> list[Unit]:
        return sorted(chain(*self.runs.values()), key=lambda run: run.part)

    @functools.cached_property
    def filter_ledgers(self) -> dict[Unit, Ledger]:
        """An entry depends on no other file, so a split's filters are checked apart from it."""
        ledgers = {run: Ledger() for run in self._runs_by_part if run.index == 0}
        for run, ledger in ledgers.items():
            with (corpus := self.corpora[run.part]).in_errors():
                check_filter_columns(corpus.input, run.origin, corpus.columns, ledger)
        return ledgers

    def fill(self, ranks_may: bool) -> dict[Unit, _Summary]:
        """Make the missing entries. A rank makes only its share, and only if `ranks_may`."""
        _ = self.filter_ledgers
        runs = self.engine.share(self._runs_by_part) if ranks_may else self._runs_by_part
        files = ((run, self.folder.open(self._names[run])) for run in runs)
        found = {run: _Summary.of(file) for run, file in files if file}
        missing = [run for run in runs if run not in found or not self._has_matches(run)]
        if missing and self.engine.rank is not None and not ranks_may:
            raise TokpackError(
                f"Entries of the token cache are missing ({len(missing):,} of {len(runs):,}). Run "
                f"`tokpack tokenize` with this recipe first, with the same {named('token_cache')} "
                "on every rank."
            )
        if missing:
            encoder = self.corpora[0].encoding.loaded_tokenizer
            encoder.suggest_extra(run for run in missing if run not in found)
            encoder.load_backend()
            _ = self.evaluation and self.evaluation.matcher  # Once, before workers are forked.
        with self.engine.run(self._make, missing, "Tokenizing", lambda _, s: s.tokens) as finished:
            made = {run: summary for run, summary in finished if run not in found}
        log.info(
            "Found %s in the token cache, and tokenized %s.",
            counted(sum(summary.tokens for summary in found.values()), "token"),
            f"{sum(summary.tokens for summary in made.values()):,}",
        )
        self.folder.leave_note(self._marker)
        self.folder.mark_used(
            n for run in runs for n in (self._names[run], self._matches_name(run))
        )
        return found | made

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """In the order of the parts, and within each in the input's."""
        summaries = self.fill(ranks_may=False)
        found, documents, records = [], 0, 0
        for run in self._runs_by_part:
            checksum, count, _, last_records = summaries[run]
            # Where records were not counted beforehand, a run goes on from the one before.
            is_counted = run.records is not None or not run.extents[0].start
            first = run.extents[0].first if is_counted else records
            found.append(Entry(run, checksum, range(documents, documents + count), first))
            documents += count
            records = first * (len(run.extents) == 1) + last_records
        return found

    def index(self, entry: Entry) -> np.ndarray:
        return self.file(entry).array("index", INDEX)

    def file(self, entry: Entry) -> CacheFile:
        return self.folder.open(self._names[entry.run], entry.checksum) or self._mended(entry)

    def reading_ledger(self, entry: Entry) -> Ledger:
        ledger = reading_ledger(self.file(entry), [s.name for s in self.sources(entry.run)])
        return Ledger.total([ledger, self.filter_ledgers.get(entry.run, Ledger())])

    def matches(self, entry: Entry) -> np.ndarray:
        """The documents that share a run with the evaluation data, each with the strings."""
        file = self.folder.open(self._matches_name(entry.run))
        return (file or self._matched(entry, self.file(entry))).array("matches", MATCH)

    def read(self, entry: Entry, numbers: np.ndarray, file: CacheFile | None = None) -> Read:
        kind = token_type(self.corpora[0])
        try:
            return read_entry(file or self.file(entry), kind, numbers)
        except Damaged:
            return read_entry(self._mended(entry), kind, numbers)

    def sources(self, run: Unit) -> list[Source]:
        sources = self.corpora[run.part].input.inputs.splits[run.origin]
        return [sources[extent.source] for extent in run.extents]

    @functools.cached_property
    def ends(self) -> np.ndarray:
        """For each entry, the number of the first document after it."""
        return offsets_of([len(entry.documents) for entry in self.entries])[1:]

    def record_numbers(self, entry: Entry, rows: np.ndarray) -> np.ndarray:
        return rows["record"] + entry.first_record * (rows["extent"] == 0)

    def place(self, entry: Entry, rows: np.ndarray) -> str:
        """Of the first of these rows of its index."""
        source, name = self.sources(entry.run)[rows["extent"][0]], self.corpora[entry.run.part].name
        part = f" of the part {name!r}" * bool(name)
        return f"{source.label}, record {self.record_numbers(entry, rows)[0]} (from 0){part}"

    def place_of(self, number: int) -> str:
        entry = self.entries[self.ends.searchsorted(number, "right")]
        return self.place(entry, self.index(entry)[number - entry.documents.start :][:1])

    def _mended(self, entry: Entry) -> CacheFile:
        source = self.sources(entry.run)[0].label
        warn(
            f"An entry of the token cache is gone or damaged, so part of {source} is tokenized "
            f"again. If that goes on, check that every machine sees {self.folder.folder}."
        )
        if (mended := self._tokenized(entry.run)).checksum != entry.checksum:
            raise TokpackError(f"{source} changed while it was read. Build again.")
        return mended

    def _tokenized(self, run: Unit) -> CacheFile:
        with (corpus := self.corpora[run.part]).in_errors():
            return self.folder.store(self._names[run], functools.partial(write_entry, corpus, run))

    def _make(self, run: Unit) -> _Summary:
        """Another build may have made the entry meanwhile, or only its matches are missing."""
        stored = self.folder.open(self._names[run]) or self._tokenized(run)
        if not self._has_matches(run):
            self._matched(Entry(run, stored.checksum, range(0), 0), stored)
        return _Summary.of(stored)

    def _matched(self, entry: Entry, stored: CacheFile) -> CacheFile:
        assert self.evaluation
        found, lengths = [np.empty(0, MATCH)], stored.array("index", INDEX)["length"]
        for start, stop in pairwise(batch_edges(lengths, _MATCHED_TOKENS)):
            read = self.read(entry, np.arange(start, stop), stored)
            tokens = joined(read.stored, read.rows["length"], token_type(self.corpora[0]))
            if self.corpora[0].encoding.HAS_LABELS:
                tokens = tokens.with_values(tokens.values >> 1)
            found.append(self.evaluation.matcher.find(tokens))
            found[-1]["document"] += start
        arrays, about = (
            {"matches": np.concatenate(found).view(np.uint8)},
            {"source": stored.about["source"]},
        )
        return self.folder.store(
            self._matches_name(entry.run), lambda file: write_tail(file, arrays, about)
        )

    def _has_matches(self, run: Unit) -> bool:
        is_needed = self.evaluation and run.split == "train"
        return not is_needed or bool(self.folder.open(self._matches_name(run)))

    @functools.cached_property
    def _names(self) -> dict[Unit, str]:
        def name(run: Unit) -> str:
            corpus, extents = (
                self.corpora[run.part],
                zip(self.sources(run), run.extents, strict=True),
            )
            with corpus.in_errors():
                read = [
                    [s.content_key(corpus.columns), extent.start, extent.stop]
                    for s, extent in extents
                ]
            return f"{digest([self._settings[run.part], read, run.skip, run.records])[:32]}.tokens"

        return {run: name(run) for run in self._runs_by_part}

    def _matches_name(self, run: Unit) -> str:
        return f"{digest([self._names[run], self.evaluation and self.evaluation.key])[:32]}.matches"

    @functools.cached_property
    def _marker(self) -> str:
        """It spares a build that has no entries the work of naming them."""
        sources = [
            [s.place, s.stamp] for corpus in self.corpora for s in corpus.input.inputs.sources
        ]
        return f"{digest([self._settings, sources])[:32]}.used"

    @functools.cached_property
    def _settings(self) -> list[str]:
        """For each part, a hash of all but its files that made its documents."""
        tokenizer = self.corpora[0].encoding.loaded_tokenizer
        code = [
            _LAYOUT,
            ROWS_VERSION,
            version_of("tokpack"),
            tokenizer.fingerprint,
            tokenizer.backend,
        ]
        return [
            digest(
                [
                    [*code, self.made_by, type(corpus.encoding).__name__],
                    corpus.encoding.recorded(),
                    {k: v for k, v in corpus.input.recorded().items() if k not in _NOT_IN_KEYS},
                ]
            )
            for corpus in self.corpora
        ]
