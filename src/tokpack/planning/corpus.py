"""A recipe's documents: how they are arranged into units, and how a unit is packed into rows."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, option_context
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
from tokpack.formats.manifest import MANIFEST, Manifests
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.evaluation_files import read_files
from tokpack.mixing.decontamination.rule import RULE, Rule
from tokpack.mixing.history import History
from tokpack.mixing.mix import EarlierStages, Mix
from tokpack.mixing.parts import MixPart, check_splits
from tokpack.mixing.replay import replay
from tokpack.mixing.shared_plan import SharedMix
from tokpack.packing.documents import Documents
from tokpack.packing.packing import Packing, SpecialIds, Unpacked
from tokpack.planning.content import Content, OnRows, Sharing, UnitReader, Units
from tokpack.planning.stage import Stage
from tokpack.recipes.documents import DocumentRecipe
from tokpack.sources.inputs import Input
from tokpack.sources.source import Source
from tokpack.tokenizing.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Corpus(Content):
    recipe: DocumentRecipe
    tokenizer: Tokenizer
    parts: list[MixPart]
    evaluation: Input | None  # The files of `decontaminate`.
    stages: Sequence[Stage]  # All the earlier stages, each once.
    # Only the migration of a stored folder changes these two.
    rule: Rule = RULE
    history: type[History] = History

    @property
    def evaluation_files(self) -> list[Source]:
        return list(self.evaluation or ())

    @property
    def packing(self) -> Packing:
        return self.recipe.packing if self.recipe.file_format.holds_rows else Unpacked()

    @property
    def cache(self) -> TokenCache:
        return TokenCache.at(self.recipe.mixing.token_cache)

    @property
    def has_manifests(self) -> bool:
        return MANIFEST in self.record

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
        self._mix([stage.manifests(engine) for stage in self.stages]).fill_cache(engine)

    def _arrange(self, engine: Engine, sharing: Sharing) -> Arrangement:
        options, part = self.recipe.mixing, self.parts[0]
        if isinstance(self.recipe.ordering, WindowOptions):
            return arrange_in_windows(part, self.recipe.ordering)
        if options.draws:
            manifests = [stage.manifests(engine) for stage in self.stages]
            mix = functools.partial(self._mix, manifests)
            if not sharing.plan_key:
                return mix().arrange(engine)
            key = digest([sharing.plan_key, [own.files for own in manifests]])[:32]
            return SharedMix(mix, key, self.parts, self.packing.has_labels, self.cache).arrange(
                engine
            )
        if options.token_cache is not None or sharing.tokens:
            return replay(part, options.origins, self.cache, engine)
        return arrange_in_order(part, options.origins, sharing.manifests and self.has_manifests)

    def _mix(self, manifests: list[Manifests]) -> Mix:
        options, unit_bytes = self.recipe.mixing, self.recipe.input.unit_bytes
        evaluation = self._read_evaluation()  # A mistake in it shows before hours of tokenizing.
        check_splits(options, self.parts)
        earlier = self._earlier_stages(manifests) if self.stages else None
        return Mix(self.parts, options, self.packing, self.cache, unit_bytes, evaluation, earlier)

    def _read_evaluation(self) -> Evaluation | None:
        if not self.evaluation:
            return None
        options = self.recipe.mixing
        with option_context("decontaminate"):
            files = read_files(self.evaluation, self.recipe.input, options.decontaminate_columns)
            return Evaluation(files, options.decontaminate_ngram, self.rule)

    def _earlier_stages(self, manifests: list[Manifests]) -> EarlierStages:
        pairs = zip(self.stages, manifests, strict=True)
        taken = [functools.partial(stage.taken, own) for stage, own in pairs]
        columns = sorted({column for stage in self.stages for column in stage.group_columns})
        stops = [
            {"fingerprint": stage.fingerprint, "rows_consumed": stage.stop["rows_consumed"]}
            | {"rows": stage.record["splits"]["train"]["ledger"]["rows"]}
            for stage in self.stages
            if stage.stop
        ]
        ledger = Ledger(details={"stopped_stages": stops} if stops else {})
        return EarlierStages(
            lambda index: self.history.read(index, taken, columns), columns, ledger
        )


@dataclass(frozen=True)
class _Packer(UnitReader):
    read: Callable[[Any, Ledger], Runs]
    input_checksum: Callable[[Any], str | None] | None
    packing: Packing
    special_ids: SpecialIds
    schema: pa.Schema

    def tables(self, unit: Unit, ledger: Ledger, on_rows: OnRows = None) -> Iterator[pa.Table]:
        packing = dataclasses.replace(self.packing, has_repeats=unit.has_repeats)
        for documents in self.read(unit, ledger):
            if ledger.exact_lengths is not None:
                documents = _measured(documents, ledger.exact_lengths)
            for rows in packing.pack(documents, self.special_ids, ledger):
                if on_rows:
                    on_rows(rows)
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
