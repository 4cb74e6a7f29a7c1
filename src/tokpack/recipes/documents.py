"""The recipe that is composed of an input, an encoding, an arrangement and a packing."""

import dataclasses
import functools
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, option_context
from tokpack.core.ledger import Ledger
from tokpack.core.options import Options
from tokpack.documents.arrangement import Arrangement, Plan
from tokpack.documents.encoding import Encoding
from tokpack.documents.part import Part
from tokpack.documents.pretokenized import settle_tokenizer
from tokpack.engines.unit import Unit
from tokpack.identity.hashing import digest
from tokpack.packing.documents import Documents
from tokpack.packing.packing import Packing, Unpacked
from tokpack.recipes.keywords import input_keywords
from tokpack.recipes.recipe import Recipe
from tokpack.sources.inputs import InputOptions, Sources
from tokpack.sources.source import Source
from tokpack.tokenizing.tokenizer import Tokenizer

AnyPart = TypeVar("AnyPart", bound=Part)


class ComposedRecipe(Recipe):
    """A subclass gives these fields narrower types."""

    input: InputOptions
    encoding: Encoding
    ordering: Options  # Those of its arrangements.
    packing: Packing

    names_tokenizer: bool = True  # If not, a built folder among the input may bring its own.

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        is_named = keywords.get("tokenizer") is not None
        return super().from_keywords(keywords, also_known, **fields, names_tokenizer=is_named)

    def check(self) -> None:
        super().check()
        _ = self.given_parts

    @functools.cached_property
    def given_parts(self) -> Sequence[Part]:
        """As the options name them, before anything is loaded."""
        return [Part(self.input, self.encoding)]

    @property
    def _is_mix(self) -> bool:
        return any(part.name for part in self.given_parts)

    @functools.cached_property
    def inputs(self) -> Sources:
        splits: dict[str, list[Source]] = {}
        for part in self.given_parts:
            with (
                option_context(*(("mix", part.name) if part.name else ("data_files",))),
                part.in_errors(),
            ):
                for split, sources in part.input.inputs.splits.items():
                    splits.setdefault(split, []).extend(sources)
        return Sources(splits, None if self._is_mix else self.input.inputs.hub)

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return settle_tokenizer(self.encoding, self.names_tokenizer, self.inputs)

    def settled_encoding(self, encoding: Encoding) -> Encoding:
        """With the fields that are known only once something is loaded."""
        return dataclasses.replace(encoding, tokenizer=self.loaded_tokenizer)

    def settled(self, parts: Sequence[AnyPart]) -> list[AnyPart]:
        return [dataclasses.replace(p, encoding=self.settled_encoding(p.encoding)) for p in parts]

    @abstractmethod
    def arrange(self) -> Arrangement: ...

    @functools.cached_property
    def arrangement(self) -> Arrangement:
        _ = self.record  # With that, all that the recipe names has been loaded and checked.
        self.packer.check_ids(self._special_ids)
        return self.arrange()

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.given_parts for name in part.splits))

    @functools.cached_property
    def plan(self) -> dict[str, list[Unit]]:
        return self._plan.units

    @functools.cached_property
    def _plan(self) -> Plan:
        return self.arrangement.plan(self.runs_on)

    def for_workers(self) -> Self:
        other = super().for_workers()
        other.set("_plan", self._plan._replace(units={}))
        vars(other).pop("arrangement")
        return other

    def pack(self, unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
        packer = dataclasses.replace(self.packer, has_repeats=unit.has_repeats)
        for documents in self._plan.read(unit, ledger):
            if ledger.exact_lengths is not None:
                documents = _measured(documents, ledger.exact_lengths)
            for rows in packer.pack(documents, self._special_ids, ledger):
                if (sizes := rows.content.text_bytes) is not None:
                    ledger.counts["text_bytes"] += int(sizes.values.sum(dtype=np.int64))
                columns = [*packer.columns(rows, ledger), *rows.further_columns()]
                yield pa.table(columns, schema=self.packed_schema)

    @property
    def packer(self) -> Packing:
        return self.packing if self.file_format.holds_rows else Unpacked()

    @functools.cached_property
    def _special_ids(self) -> Encoding:
        return dataclasses.replace(self.encoding, tokenizer=self.loaded_tokenizer)

    @property
    def row_length(self) -> int:
        return self.packing.seq_len or 1024

    @property
    def keeps_short_rows(self) -> bool:
        return getattr(self.packing, "short_rows", None) == "keep"

    @functools.cached_property
    def packed_schema(self) -> pa.Schema:
        return pa.schema([*self.packing.schema, *self.extra_columns])

    @property
    def extra_columns(self) -> list[pa.Field]:
        return []

    @property
    def stamp(self) -> str:
        others = self.other_inputs.describe()
        return digest([self.inputs.describe(), others] if others else self.inputs.describe())

    def input_checksum(self, unit: Unit) -> str | None:
        return self._plan.checksum(unit) if self._plan.checksum and not self.named_files else None

    def doubts(self) -> list[str]:
        others = [
            source.uncacheable_reason for source in self.other_inputs if source.uncacheable_reason
        ]
        return super().doubts() + others

    def stand_ins(self) -> dict[str, Any]:
        # Each split's files are listed, which leaves nothing to choose.
        is_listed = self.input.data_files and (self._is_mix or not self.input.inputs.given_files)
        return super().stand_ins() | ({"splits": None} if is_listed else {})

    def locations(self) -> dict[str, Any]:
        given = self.encoding.tokenizer
        if isinstance(given, str | os.PathLike) and self.names_tokenizer:
            path = Path(given).expanduser()
            tokenizer = {"tokenizer": path if path.exists() else os.fspath(given)}
        else:  # The folder has a copy.
            tokenizer = {} if given == self.loaded_tokenizer.name else {"tokenizer": "tokenizer"}
        return (
            super().locations() | tokenizer | ({} if self._is_mix else input_keywords(self.input))
        )

    def warm_up(self) -> None:
        super().warm_up()
        if self.arrangement.IS_TOKENIZED_AHEAD:  # It loads the backend itself, if it needs it.
            return
        # Not on a thread beside the plan. A backend reads the environment without the GIL, and can
        # crash if a download by `datasets` rewrites it meanwhile.
        self.loaded_tokenizer.load_backend()
        self.loaded_tokenizer.suggest_extra(self.units)

    def review(self, split: str, ledger: Ledger) -> None:
        if not ledger.parts_balance:
            raise TokpackError(
                f"The parts of {split} gave other tokens than planned. Do not use it."
            )
        self.packing.review(split, ledger)
        super().review(split, ledger)


def _measured(batches: Iterator[Documents], lengths: Counter[int]) -> Iterator[Documents]:
    for batch in batches:
        lengths.update(batch.lengths[batch.lengths > 0].tolist())
        yield batch
