"""A recipe's documents: how they are arranged into units, and how a unit is packed into rows."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, log, option_context, printable
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.documents.arrangement import (
    Arrangement,
    Runs,
    WindowOptions,
    arrange_in_order,
    arrange_in_windows,
)
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats.built_folder import Built
from tokpack.identity.fingerprint import DECONTAMINATED_BY
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.evaluation_files import read_files
from tokpack.mixing.decontamination.glued_rule import GLUED_RULE
from tokpack.mixing.decontamination.rule import RULE, Rule
from tokpack.mixing.decontamination.token_rule import TokenRuns, token_runs
from tokpack.mixing.history import Drawn, History
from tokpack.mixing.mix import Mix
from tokpack.mixing.parts import MixPart, check_splits
from tokpack.mixing.replay import replay
from tokpack.mixing.shared_plan import SharedMix
from tokpack.packing.documents import Documents
from tokpack.packing.packing import Packing, SpecialIds, Unpacked
from tokpack.planning.comparison import compare_units
from tokpack.planning.content import Content, Sharing, UnitReader, Units
from tokpack.planning.resolved import Resolved
from tokpack.recipes.documents import DocumentRecipe
from tokpack.sources.inputs import Input
from tokpack.sources.source import Source
from tokpack.storage.urls import shown
from tokpack.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Corpus(Content):
    recipe: DocumentRecipe
    tokenizer: Tokenizer
    parts: list[MixPart]
    evaluation: Input | None  # The files of `decontaminate`.
    stages: Sequence["Stage"]  # All the earlier stages, each once.

    @property
    def evaluation_files(self) -> list[Source]:
        return list(self.evaluation or ())

    @property
    def packing(self) -> Packing:
        return self.recipe.packing if self.recipe.file_format.holds_rows else Unpacked()

    def divide(self, engine: Engine, sharing: Sharing) -> tuple[Units, UnitReader]:
        special_ids = dataclasses.replace(self.recipe.encoding, tokenizer=self.tokenizer)
        self.packing.needed_ids(special_ids)
        units, read, checksum = self._arrange(engine, sharing)
        return units, _Packer(read, checksum, self.packing, special_ids, self.schema)

    def check_split(self, split: str, ledger: Ledger) -> None:
        if not ledger.parts_balance:
            raise TokpackError(
                f"The parts of {split} gave other tokens than planned. Do not use it."
            )
        self.recipe.packing.review(split, ledger)

    def fill_cache(self, engine: Engine) -> None:
        """Put into the token cache all that planning needs, or one rank's share of it."""
        for corpus, rule in [*((s.corpus, s.rule) for s in self.stages), (self, RULE)]:
            corpus._mix(corpus._read_evaluation(rule), None).fill_cache(engine)

    def _arrange(self, engine: Engine, sharing: Sharing) -> Arrangement:
        options, part = self.recipe.mixing, self.parts[0]
        if isinstance(self.recipe.ordering, WindowOptions):
            return arrange_in_windows(part, self.recipe.ordering)
        if options.draws and sharing.plan_key:
            return self._shared_mix(engine, sharing.plan_key).arrange(engine)
        if options.draws:
            return self.mix(engine, RULE, {}).arrange(engine)
        if options.token_cache is not None or sharing.tokens:
            return replay(part, options.origins, TokenCache.at(options.token_cache), engine)
        return arrange_in_order(part, options.origins)

    def mix(self, engine: Engine, rule: Rule | None, known: dict["Stage", Drawn]) -> Mix:
        """Read the evaluation data, and plan each earlier stage again unless it is `known`."""
        evaluation = self._read_evaluation(rule)  # A mistake shows before hours of tokenizing.
        check_splits(self.recipe.mixing, self.parts)
        for stage in self.stages:
            known[stage] = known.get(stage) or stage.drawn(engine, known)
        drawn = [known[stage] for stage in self.stages]
        return self._mix(evaluation, History.total(drawn) if drawn else None)

    def _mix(self, evaluation: Evaluation | TokenRuns | None, history: History | None) -> Mix:
        options, unit_bytes = self.recipe.mixing, self.recipe.input.unit_bytes
        cache = TokenCache.at(options.token_cache)
        return Mix(self.parts, options, self.packing, cache, unit_bytes, evaluation, history)

    def _shared_mix(self, engine: Engine, key: str) -> SharedMix:
        # Planning checks each stage's folder, so a stored plan holds only for the folders that it saw.
        built = [stage.built and stage.built.provenance["splits"] for stage in self.stages]
        return SharedMix(
            functools.partial(self.mix, engine, RULE, {}),
            digest([key, built])[:32],
            self.parts,
            [stage.corpus.parts for stage in self.stages],
            self.packing.has_labels,
            TokenCache.at(self.recipe.mixing.token_cache),
        )

    def _read_evaluation(self, rule: Rule | None) -> Evaluation | TokenRuns | None:
        if not self.evaluation:
            return None
        options = self.recipe.mixing
        with option_context("decontaminate"):
            if rule is None:
                return token_runs(self.evaluation, self.tokenizer, options.decontaminate_ngram)
            files = read_files(self.evaluation, self.recipe.input, options.decontaminate_columns)
            return Evaluation(files, options.decontaminate_ngram, rule)


@dataclass(frozen=True)
class _Packer(UnitReader):
    read: Callable[[Any, Ledger], Runs]
    input_checksum: Callable[[Any], str | None] | None
    packing: Packing
    special_ids: SpecialIds
    schema: pa.Schema

    def tables(self, unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
        packing = dataclasses.replace(self.packing, has_repeats=unit.has_repeats)
        for documents in self.read(unit, ledger):
            if ledger.exact_lengths is not None:
                documents = _measured(documents, ledger.exact_lengths)
            for rows in packing.pack(documents, self.special_ids, ledger):
                if (sizes := rows.content.text_bytes) is not None:
                    ledger.counts["text_bytes"] += int(sizes.values.sum(dtype=np.int64))
                columns = [*packing.columns(rows, ledger), *rows.further_columns()]
                yield pa.Table.from_arrays(columns, schema=self.schema)

    def checksum(self, unit: Unit) -> str | None:
        return self.input_checksum(unit) if self.input_checksum else None


def _measured(batches: Iterator[Documents], lengths: Counter[int]) -> Iterator[Documents]:
    for batch in batches:
        lengths.update(batch.lengths[batch.lengths > 0].tolist())
        yield batch


@dataclass(frozen=True, eq=False)
class Stage:
    """An earlier stage. It is planned again from its recipe, and checked against its folder's ledger."""

    label: str
    resolved: Resolved
    fingerprint: str
    built: Built | None = None

    @property
    def corpus(self) -> Corpus:
        return cast(Corpus, self.resolved.content)

    @property
    def input_versions(self) -> list[str]:
        """The version of its input now and as it was built, so that no cache hides a stale folder."""
        then = [self.built.provenance["sources_fingerprint"]] if self.built else []
        return list(dict.fromkeys([self.corpus.input_version, *then]))

    @property
    def rule(self) -> Rule | None:
        """The rule by which it was decontaminated. None stands for the rule of shared tokens."""
        name = self.built.provenance.get(DECONTAMINATED_BY) if self.built else RULE.name
        return {rule.name: rule for rule in (RULE, GLUED_RULE)}.get(str(name))

    def drawn(self, engine: Engine, known: dict["Stage", Drawn]) -> Drawn:
        with about_stage(self.label):
            log.info("Planning the earlier stage %s again.", printable(self.label))
            drawn, ledgers = self.corpus.mix(engine, self.rule, known).drawn(engine)
            if self.built:
                self._check(self.built, ledgers)
        files = self.corpus.evaluation_files
        return dataclasses.replace(drawn, label=self.label, evaluation_files=files)

    def _check(self, built: Built, ledgers: Mapping[str, Mapping[str, Any]]) -> None:
        for name, split in built.provenance["splits"].items():
            if any(split["ledger"][key] != value for key, value in ledgers[name].items()):
                raise TokpackError(
                    f"Its input no longer gives the documents that the ledger of {name} counts, or "
                    "a result has been corrected since it was built. Restore the input, or build "
                    "that stage again."
                )
        # A copy of the input has other times. A script may read files of which nothing is known.
        if self.resolved.recipe.script or len(self.input_versions) > 1:
            log.info("Its input may have changed, so its rows are compared with it.")
            compare_units(self.resolved, built, None)


@contextmanager
def about_stage(label: str) -> Iterator[None]:
    """Name an earlier stage in the errors that come from it."""
    with option_context("after"):
        try:
            yield
        except TokpackError as error:
            raise TokpackError(f"Cannot follow the stage {shown(label)}. {error}") from None
