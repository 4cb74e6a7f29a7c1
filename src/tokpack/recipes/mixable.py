"""What `packed_text` and `packed_chat` share: they may have parts, and use the token cache."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from tokpack.chat.encoding import ChatEncoding
from tokpack.core.errors import named, option_context
from tokpack.documents.arrangement import Arrangement, InputOrder
from tokpack.documents.encoding import Encoding
from tokpack.documents.part import Part
from tokpack.documents.text import PlainEncoding
from tokpack.engines.engine import Engine
from tokpack.identity.hashing import digest
from tokpack.mixing.cache.fill import filled_cache
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.evaluation_files import find_files, read_files
from tokpack.mixing.decontamination.glued_rule import GLUED_RULE
from tokpack.mixing.decontamination.rule import RULE, Rule
from tokpack.mixing.decontamination.token_rule import token_runs
from tokpack.mixing.history import History
from tokpack.mixing.mix import Mix, prepare
from tokpack.mixing.options import MixOptions
from tokpack.mixing.parts import MixPart, check_splits, parts_of, split_names, warn_of_idle
from tokpack.mixing.replay import Replay
from tokpack.mixing.shared_plan import SharedMix
from tokpack.planning.stages import DECONTAMINATED_BY, Stage, open_stages
from tokpack.recipes.documents import ComposedRecipe
from tokpack.recipes.keywords import part_keywords
from tokpack.sources.inputs import Input, Sources
from tokpack.sources.source import Source

ENCODINGS: dict[str, type[Encoding]] = {"packed_text": PlainEncoding, "packed_chat": ChatEncoding}


class MixableRecipe(ComposedRecipe):
    ordering: MixOptions
    open_recipe: Any = None  # An `OpenRecipe`, for the stages of `after`.

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        recipe = super().from_keywords(keywords, also_known, **fields)
        warn_of_idle(recipe.ordering, keywords)
        return recipe

    def check(self) -> None:
        super().check()
        if self.chat_parts:
            self.set("packing", dataclasses.replace(self.packing, has_labels=True))

    @functools.cached_property
    def given_parts(self) -> list[MixPart]:
        return parts_of(self.ordering, Part(self.input, self.encoding), ENCODINGS)

    @property
    def chat_parts(self) -> list[MixPart]:
        return [part for part in self.given_parts if part.encoding.HAS_LABELS]

    @functools.cached_property
    def stages(self) -> list[Stage]:
        """All the earlier ones."""
        if not self.ordering.after:
            return []
        given = {"token": self.input.token, "storage_options": self.input.storage_options}
        given["token_cache"] = self.ordering.token_cache
        given = {name: value for name, value in given.items() if value is not None}
        return open_stages(self.ordering.after, given, self.loaded_tokenizer, self.open_recipe)

    @property
    def stage_folders(self) -> list[Path]:
        return [Path(stage.built.folder.url).resolve() for stage in self.stages if stage.built]

    def arrange(self) -> Arrangement:
        if (options := self.ordering).draws:
            return self._shared_mix() if self.shares_plan else self.mix(self.runs_on)
        (part,) = self.settled(self.given_parts)
        if options.token_cache is not None or self.fills_cache:
            return Replay(part, options.origins, TokenCache.at(options.token_cache))
        # Other machines would not see this one's cache.
        if self.runs_on.is_one_machine and (filled := filled_cache(part)):
            return Replay(part, options.origins, filled)
        return InputOrder(part, options.origins)

    def mix(self, engine: Engine, rule: Rule | None = RULE) -> Mix:
        """A later stage plans even a plain build this way, which has the same documents."""
        parts, options = self.settled(self.given_parts), self._with_evaluation(rule)
        check_splits(options, parts)
        if self.stages:
            history = History.total([stage.history(engine) for stage in self.stages])
            options = dataclasses.replace(options, history=history)
        cache = TokenCache.at(options.token_cache)
        return Mix(parts, options, self.packer, cache, self.input.unit_bytes)

    def _shared_mix(self) -> SharedMix:
        # Planning checks each stage's folder, so a plan vouches only for those that it saw.
        built = [stage.built and stage.built.provenance["splits"] for stage in self.stages]
        return SharedMix(
            functools.partial(self.mix, self.runs_on),
            digest([self.identity.key, self.places, built])[:32],
            self.settled(self.given_parts),
            [s.recipe.settled(s.recipe.given_parts) for s in self.stages],
            self.packer.has_labels,
            TokenCache.at(self.ordering.token_cache),
        )

    def tokenize(self, engine: Engine) -> None:
        for recipe, rule in [*((s.recipe, s.rule) for s in self.stages), (self, RULE)]:
            options = recipe._with_evaluation(rule)
            prepare(
                recipe.settled(recipe.given_parts),
                options,
                TokenCache.at(options.token_cache),
                engine,
            )

    def for_workers(self) -> Self:
        other = super().for_workers()
        other.set("stages", [])
        return other

    def _with_evaluation(self, rule: Rule | None) -> MixOptions:
        """It is read first, so that a mistake shows before hours of tokenizing."""
        options, ngram = self.ordering, self.ordering.decontaminate_ngram
        if not (files := self._evaluation_files):
            return options
        with option_context("decontaminate"):
            if rule is None:
                return dataclasses.replace(
                    options, token_runs=token_runs(files, self.loaded_tokenizer, ngram)
                )
            found = read_files(files, self.input, options.decontaminate_columns)
            return dataclasses.replace(options, evaluation=Evaluation(found, ngram, rule))

    @functools.cached_property
    def _evaluation_files(self) -> Input | None:
        with option_context("decontaminate"):
            patterns = self.ordering.decontaminate
            return find_files(patterns, self.input) if patterns else None

    @property
    def splits(self) -> list[str]:
        return split_names(self.given_parts)

    @property
    def other_inputs(self) -> Sources:
        files = self._evaluation_files
        return files if files else Sources({})

    @functools.cached_property
    def stamp(self) -> str:
        stamps = [stamp for stage in self.stages for stamp in stage.stamps]
        return digest([super().stamp, stamps]) if stamps else super().stamp

    @functools.cached_property
    def all_sources(self) -> list[Source]:
        earlier = [[*s.recipe.inputs, *s.recipe.other_inputs] for s in self.stages]
        return [*super().all_sources, *chain(*earlier)]

    @property
    def extra_columns(self) -> list[pa.Field]:
        return self.ordering.origin_columns

    def locations(self) -> dict[str, Any]:
        given = self.ordering.mix
        mix = {p.name: part_keywords(p, given[p.name]) for p in self.given_parts if p.name}
        after = [Path(location).expanduser() for location in self.ordering.after]
        own = {"mix": mix, "decontaminate": [*self.other_inputs], "after": after}
        return super().locations() | {name: value for name, value in own.items() if value}

    def further_record(self) -> dict[str, Any]:
        record = {DECONTAMINATED_BY: RULE.name} if self.ordering.decontaminate else {}
        templates = []
        for part in self.chat_parts:
            with option_context(*part.keys("builder")), part.in_errors():
                encoding: Any = super().settled_encoding(part.encoding)
                _ = encoding.finders  # A template that is missing or broken is refused at once.
            templates.append(encoding.template_digest)
        if len(set(templates)) > 1:
            templates = [digest(templates)]
        return record | ({"chat_template_sha256": templates[0]} if templates else {})

    @classmethod
    def fingerprinted(cls, record: Mapping[str, Any]) -> Any:
        return super().fingerprinted(record) | {
            name: record[name] for name in [DECONTAMINATED_BY] if name in record
        }

    def correction_since(self, fingerprint: str) -> str | None:
        before = {name: value for name, value in self.record.items() if name != DECONTAMINATED_BY}
        for record, rule in [
            (before, "went by tokens then. That rule was corrected to words"),
            (
                before | {DECONTAMINATED_BY: GLUED_RULE.name},
                "missed quotations in markup and JSON then. That rule was corrected",
            ),
        ]:
            is_that = digest(self.fingerprinted(record)).startswith(fingerprint)
            if is_that and DECONTAMINATED_BY in self.record:
                return f"{named('decontaminate')} {rule}"
        return None

    def further_options(self) -> dict[str, Any]:
        # A list, since the parts' order counts.
        mix = [part.describe(self.ordering) for part in self.given_parts if part.name]
        files = [{"name": source.name, "size": source.size} for source in self.other_inputs]
        own = {"mix": mix, "decontaminate": files, "after": [s.fingerprint for s in self.stages]}
        return {name: value for name, value in own.items() if value}
