"""What `packed_text` and `packed_chat` share: they may have parts, and use the token cache."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pyarrow as pa

from tokpack.core.errors import blaming, named
from tokpack.documents.arrangement import Arrangement, InputOrder
from tokpack.documents.part import Part
from tokpack.engines.engine import Engine
from tokpack.identity.hashing import digest
from tokpack.mixing.cache.fill import filled_cache
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.evaluation_files import find_files, read_files
from tokpack.mixing.mix import Mix, prepare
from tokpack.mixing.options import MixOptions, MixPart
from tokpack.mixing.replay import Replay
from tokpack.recipes.composed import ComposedRecipe
from tokpack.recipes.keywords import part_keywords
from tokpack.sources.inputs import InputOptions, Inputs

# A record without it was decontaminated by an earlier release's rule, of shared tokens.
_RULE = "decontaminated_by"


class MixableRecipe(ComposedRecipe):
    ordering: MixOptions

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        recipe = super().from_keywords(keywords, also_known, **fields)
        recipe.ordering.warn_of_idle(keywords)
        return recipe

    @functools.cached_property
    def given_parts(self) -> list[MixPart]:
        return self.ordering.parts(Part(self.input, self.encoding))

    def arrange(self) -> Arrangement:
        options, parts = self.ordering, self.settled(self.given_parts)
        if options.draws:
            options.check_splits(parts)
            cache = TokenCache.at(options.token_cache)
            return Mix(parts, self._options, self.packer, cache, self.input.unit_bytes)
        (part,) = parts
        if options.token_cache is not None or self.fills_cache:
            return Replay(part, options.origins, TokenCache.at(options.token_cache))
        # Other machines would not see this one's cache.
        if self.runs_on.is_one_machine and (filled := filled_cache(part)):
            return Replay(part, options.origins, filled)
        return InputOrder(part, options.origins)

    def tokenize(self, engine: Engine) -> None:
        cache = TokenCache.at(self.ordering.token_cache)
        prepare(self.settled(self.given_parts), self._options, cache, engine)

    @property
    def _options(self) -> MixOptions:
        """The evaluation data is read first, so that a mistake shows before hours of tokenizing."""
        if not (files := self._evaluation_files):
            return self.ordering
        options = self.ordering
        with blaming("decontaminate"):
            found = read_files(files, self.input, options.decontaminate_columns)
            return dataclasses.replace(
                options, evaluation=Evaluation(found, options.decontaminate_ngram)
            )

    @functools.cached_property
    def _evaluation_files(self) -> InputOptions | None:
        with blaming("decontaminate"):
            patterns = self.ordering.decontaminate
            return find_files(patterns, self.input) if patterns else None

    @property
    def splits(self) -> list[str]:
        return self.ordering.splits(self.given_parts)

    @property
    def other_inputs(self) -> Inputs:
        files = self._evaluation_files
        return files.inputs if files else Inputs({})

    @property
    def extra_columns(self) -> list[pa.Field]:
        return self.ordering.origin_columns

    def locations(self) -> dict[str, Any]:
        given = self.ordering.mix
        mix = {p.name: part_keywords(p, given[p.name]) for p in self.given_parts if p.name}
        own = {"mix": mix, "decontaminate": self.other_inputs.sources}
        return super().locations() | {name: value for name, value in own.items() if value}

    def further_record(self) -> dict[str, Any]:
        return {_RULE: "words"} if self.ordering.decontaminate else {}

    @classmethod
    def fingerprinted(cls, record: Mapping[str, Any]) -> Any:
        return super().fingerprinted(record) | {
            name: record[name] for name in [_RULE] if name in record
        }

    def correction_since(self, fingerprint: str) -> str | None:
        before = {name: value for name, value in self.record.items() if name != _RULE}
        if _RULE in self.record and digest(self.fingerprinted(before)).startswith(fingerprint):
            return f"{named('decontaminate')} went by tokens then. That rule was corrected to words"
        return None

    def further_options(self) -> dict[str, Any]:
        # A list, since the parts' order counts.
        mix = [part.describe(self.ordering) for part in self.given_parts if part.name]
        files = [{"name": source.name, "size": source.size} for source in self.other_inputs.sources]
        return {name: value for name, value in [("mix", mix), ("decontaminate", files)] if value}
