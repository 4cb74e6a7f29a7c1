"""The recipe that is composed of an input, an encoding, an arrangement and a packing."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import pyarrow as pa

from tokpack.core.errors import TokpackError, blaming
from tokpack.core.ledger import Ledger
from tokpack.documents.arrangement import Arrangement
from tokpack.documents.part import Encoding, Part
from tokpack.documents.pretokenized import settle_tokenizer
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.identity.hashing import digest
from tokpack.mixing.cache.fill import TokenCache
from tokpack.packing.documents import Documents
from tokpack.packing.packing import Packing, Unpacked
from tokpack.recipes.recipe import Recipe
from tokpack.sources.inputs import InputOptions, Inputs
from tokpack.sources.reading import checksum_unit
from tokpack.sources.source import Source
from tokpack.tokenizing.tokenizer import Tokenizer


class ComposedRecipe(Recipe):
    """A subclass chooses the parts by giving these fields narrower types."""

    input: InputOptions
    encoding: Encoding
    arrangement: Arrangement
    packing: Packing

    names_tokenizer: bool = True  # If not, a built folder among the input may bring its own.

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        is_named = keywords.get("tokenizer") is not None
        recipe = super().from_keywords(keywords, also_known, **fields, names_tokenizer=is_named)
        recipe.arrangement.warn_of_idle(keywords)
        return recipe

    def check(self) -> None:
        super().check()
        _ = self.parts

    @functools.cached_property
    def parts(self) -> list[Part]:
        """The corpora as they were given, before anything is loaded."""
        return self.arrangement.parts(Part(self.input, self.encoding))

    @functools.cached_property
    def inputs(self) -> Inputs:
        splits: dict[str, list[Source]] = {}
        for part in self.parts:
            with blaming(*(("mix", part.name) if part.name else ("data_files",))), part.in_errors():
                for split, sources in part.input.inputs.splits.items():
                    splits.setdefault(split, []).extend(sources)
        return Inputs(splits, None if self.parts[0].name else self.input.inputs.hub)

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return settle_tokenizer(self.encoding, self.names_tokenizer, self.inputs)

    def settled(self) -> dict[str, Any]:
        """The fields of the encoding that are known only once something is loaded."""
        return {"tokenizer": self.loaded_tokenizer}

    def made_by(self) -> list[Any]:
        """What changes the documents, beside the options of the input and the encoding."""
        return [self.script, self.identity.stamp if self.doubts() else None]

    @functools.cached_property
    def cache(self) -> TokenCache:
        corpora = [
            dataclasses.replace(part, encoding=dataclasses.replace(part.encoding, **self.settled()))
            for part in self.parts
        ]
        self._packer.check_ids(corpora[0].encoding)
        return self.arrangement.cache(corpora, self.made_by())

    def run_on(self, engine: Engine) -> None:
        self.cache.engine = engine

    @property
    def splits(self) -> list[str]:
        return self.arrangement.splits(self.parts)

    @functools.cached_property
    def plan(self) -> dict[str, list[Unit]]:
        return self.arrangement.plan(self.cache, self._packer)

    def pack(self, unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
        packer, ids = self._packer, self.cache.corpora[0].encoding
        if unit.spreads_repeats:
            packer = dataclasses.replace(packer, has_repeats=True)
        for documents in self.arrangement.runs(self.cache, unit, ledger):
            if ledger.exact_lengths is not None:
                documents = _measured(documents, ledger.exact_lengths)
            for rows in packer.pack(documents, ids, ledger):
                columns = [*packer.columns(rows, ledger), *rows.further_columns()]
                yield pa.table(columns, schema=self.packed_schema)

    @property
    def _packer(self) -> Packing:
        return self.packing if self.file_format.holds_rows else Unpacked()

    @property
    def row_length(self) -> int:
        return self.packing.seq_len or 1024

    @functools.cached_property
    def packed_schema(self) -> pa.Schema:
        kept = self.settled().get("kept") or []
        return pa.schema([*self.packing.SCHEMA, *kept, *self.arrangement.added_columns])

    @property
    def stamp(self) -> str:
        others = self.arrangement.other_inputs.describe()
        return digest([self.inputs.describe(), others] if others else self.inputs.describe())

    @property
    def all_sources(self) -> list[Source]:
        return [*self.inputs.sources, *self.arrangement.other_inputs.sources]

    def input_checksum(self, unit: Unit) -> str | None:
        if unit.picks is not None:  # What is drawn depends on the whole corpus.
            return None
        corpus = self.cache.corpora[unit.part]
        return checksum_unit(corpus.input, unit, corpus.columns)

    def doubts(self) -> list[str]:
        code = self.input.supplier and self.input.supplier.state()
        doubts = [code.doubt("documents()")] if code and code.unseen else []
        doubts += [source.doubt for source in self.arrangement.other_inputs.sources if source.doubt]
        return super().doubts() + doubts

    def further_options(self) -> dict[str, Any]:
        return self.arrangement.record(self.parts)

    def flag_values(self) -> dict[str, Any]:
        values = super().flag_values()
        if self.input.data_files is not None:
            values.pop("splits", None)  # The command lists each split's files.
        if filters := self.input.filters:
            values["filters"] = filters[0] if len(filters) == 1 else ()
        if self.loaded_tokenizer.name != self.declared()["tokenizer"].default:
            values["tokenizer"] = self.loaded_tokenizer.name
        return values

    def warm_up(self) -> None:
        if self.cache.is_in_use:  # It loads the backend itself, if anything is to be tokenized.
            super().warm_up()
            return
        # fastokens loads without the GIL, so the input's documents are counted meanwhile.
        with ThreadPoolExecutor(1) as background:
            loading = background.submit(self.loaded_tokenizer.load_backend)
            super().warm_up()
            loading.result()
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
