"""The arrangement of `packed_text` and `packed_chat`: the input's order, or a mix."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import (
    TokpackError,
    as_keys,
    blaming,
    first_line,
    listing,
    named,
    refuse,
    shorten,
    suggestion,
    warn,
)
from tokpack.core.ledger import Ledger
from tokpack.core.options import Options, count_of, option
from tokpack.documents.arrangement import Arrangement
from tokpack.documents.part import Part, in_part
from tokpack.engines.unit import Unit
from tokpack.mixing.cache.fill import TokenCache
from tokpack.mixing.decontamination import Evaluation
from tokpack.mixing.fetch import fetch, fetch_in_order
from tokpack.mixing.replay import replayed
from tokpack.mixing.sampling import Rules, draw_split, in_passes
from tokpack.mixing.selection import choose
from tokpack.packing.documents import ORIGINS, Documents
from tokpack.packing.packing import Packing
from tokpack.packing.shuffle import shuffled
from tokpack.sources.inputs import InputOptions, Inputs
from tokpack.sources.plan import plan_units
from tokpack.tokenizing.options import TokenizerOptions

_SOURCE = ("data_files", "dataset", "dataset_config", "dataset_revision")
# All parts go into the same rows, so they share these.
_OF_THE_WHOLE = {*TokenizerOptions.declared(), "chat_template", "keep_columns", "unit_bytes"} - {
    "token"
}


def _named_parts(value: Any) -> dict[str, dict[str, Any]]:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise TokpackError(
            f"{named('mix')} is no JSON ({first_line(error)}). Use a recipe file."
        ) from None
    if not (isinstance(value, Mapping) and value and all(map(str, value))):
        raise TokpackError(
            f"{named('mix')} must name its parts, as in {{'web': {{...}}}}, not {shorten(value)}."
        )
    return {
        str(name): dict(part) if isinstance(part, Mapping) else {"data_files": part}
        for name, part in value.items()
    }


def _paths(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    if not all(item and isinstance(item, str | os.PathLike) for item in items):
        raise TokpackError(f"Expected paths, globs or URLs, not {shorten(value)}.")
    return tuple(map(os.fspath, items))


def _own_options(part: Part) -> dict[str, Any]:
    options = part.input.changed() | part.encoding.changed()
    options.pop("splits", None)  # What it chose shows in the sources, however it was said.
    return options


class Weight(Options):
    share: float | None = option(None, "The share of a part that names none.", minimum=0)
    max_repeats: float = option(
        1.0, "How often the input may be gone through.", minimum=0, maximum=limits.REPEATS
    )

    def check(self) -> None:
        for name in ("share", "max_repeats"):
            if getattr(self, name) == 0:
                refuse(f"{named(name)} must be above 0. To use none of a part, leave it out.", name)


class Mixing(Arrangement):
    mix: Any = option(
        None,
        "Named parts, each with its input and share. On the command line, as JSON.",
        convert=_named_parts,
        holds="parts",
        cli="text",
        recorded=False,
    )
    weight: Weight
    total_tokens: int | None = option(
        None,
        "The size of train, such as 500M. Default: the most that the shares allow.",
        convert=count_of("total_tokens", 2**60),
        cli="text",
    )
    shuffle: bool | None = option(
        None, "Put documents in random order. Default: in a mix or a sample."
    )
    seed: int = option(0, "The seed of that order.", minimum=0)
    dedup: bool = option(False, "Of documents with equal ids, keep only the first.")
    decontaminate: tuple[str, ...] = option(
        (),
        "Skip training documents that quote these files of evaluation data.",
        convert=_paths,
        holds="paths",
        cli="repeated",
        recorded=False,
    )
    decontaminate_ngram: int = option(
        13, "How many consecutive tokens make a quotation.", minimum=1, maximum=256
    )
    validation_fraction: float | None = option(
        None, "The share of documents that go to validation, by a hash.", minimum=0, maximum=0.999
    )
    origins: bool = option(False, "Add columns that lead from each piece to its record.")
    token_cache: str | None = option(
        None,
        "Tokenize into this folder first. Default: the Hugging Face cache, where one is needed.",
        convert=lambda value: _paths([value])[0],
        holds="paths",
        recorded=False,
    )
    token: Any = option(None, "A Hub token.", cli="none", recorded=False)
    storage_options: Any = option(None, "Options for fsspec.", cli="none", recorded=False)

    def check(self) -> None:
        if self.weight.share and not self.mix:
            refuse(
                f"{named('share')} is for the parts of a mix. For a sample, set "
                f"{named('total_tokens')}.",
                "share",
            )
        if "decontaminate_ngram" in self.changed() and not self.decontaminate:
            refuse(
                f"{named('decontaminate_ngram')} needs files. Set {named('decontaminate')}.",
                "decontaminate_ngram",
            )

    @property
    def is_shuffled(self) -> bool:
        return bool(self.mix or self.total_tokens) if self.shuffle is None else self.shuffle

    @property
    def draws(self) -> bool:
        """Whether units are drawn from the corpus as a whole."""
        chooses = self.dedup or self.decontaminate or self.validation_fraction
        return bool(self.mix or self.total_tokens or self.shuffle or chooses)

    def parts(self, whole: Part) -> list[Part]:
        parts = [dataclasses.replace(whole, max_repeats=self.weight.max_repeats)]
        if self.mix:
            parts = [self._part(whole, name, given) for name, given in self.mix.items()]
            is_unused = all(given.keys() & _SOURCE[:2] for given in self.mix.values())
            if is_unused and (whole.input.data_files or whole.input.dataset is not None):
                refuse(
                    f"Every part names its own input, so the one outside {named('mix')} is not "
                    "read. Make it a part.",
                    "mix",
                )
        lacking = [str(part.name) for part in parts if part.share is None]
        if 0 < len(lacking) < len(parts):
            problem = f"Some parts have a share, but not {listing(lacking)}. Give all one, or none."
            refuse(problem, "mix", lacking[0])
        if lacking and not self.total_tokens and any(part.max_repeats != 1 for part in parts):
            refuse(
                f"{named('max_repeats')} has no effect without shares or {named('total_tokens')}. "
                "Set either.",
                "max_repeats",
            )
        if self.validation_fraction and any(part.input.validation_docs for part in parts):
            refuse(
                f"Give {named('validation_fraction')} or {named('validation_docs')}, not both.",
                "validation_fraction",
            )
        return parts

    def _part(self, whole: Part, name: str, given: Mapping[str, Any]) -> Part:
        known = {*InputOptions.declared(), *whole.encoding.declared(), *Weight.declared()}
        with blaming("mix", name), in_part(name), as_keys(known - _OF_THE_WHOLE):
            for key in given:
                if key in _OF_THE_WHOLE:
                    refuse(f"All parts share one {named(key)}. Set it outside {named('mix')}.", key)
                if key not in known:
                    hint = suggestion(str(key), sorted(known - _OF_THE_WHOLE))
                    refuse(f"The part {name!r} has the unknown option {key!r}. {hint}", str(key))
            own_source: dict[str, Any] = (
                dict.fromkeys(_SOURCE) if given.keys() & _SOURCE[:2] else {}
            )
            input = dataclasses.replace(whole.input, **own_source | InputOptions.among(given))
            if input.data_files is None and input.dataset is None and not input.supplier:
                raise TokpackError(
                    f"The part {name!r} has no input. Set {named('data_files')} or "
                    f"{named('dataset')}."
                )
            weight = dataclasses.replace(self.weight, **Weight.among(given))
            encoding = dataclasses.replace(whole.encoding, **whole.encoding.among(given))
        return Part(input, encoding, name, weight.share, weight.max_repeats)

    def warn_of_idle(self, keywords: Mapping[str, Any]) -> None:
        for name, value in sorted(keywords.items()) if self.mix else ():
            if value is not None and all(name in given for given in self.mix.values()):
                warn(f"{named(name)} changed nothing, since every part sets its own.")

    def splits(self, parts: list[Part]) -> list[str]:
        held_out = ["validation"] if self.validation_fraction else []
        return list(dict.fromkeys([*super().splits(parts), *held_out]))

    def record(self, parts: list[Part]) -> dict[str, Any]:
        # A list, since the parts' order counts.
        mix = [
            {
                "name": part.name,
                "share": part.share,
                "max_repeats": part.max_repeats,
                "options": _own_options(part),
                "hub": part.input.inputs.hub,
                "sources": {split: len(found) for split, found in part.input.inputs.splits.items()},
            }
            for part in parts
        ]
        files = [{"name": s.name, "size": s.size} for s in self.other_inputs.sources]
        return ({"mix": mix} if self.mix else {}) | ({"decontaminate": files} if files else {})

    @property
    def other_inputs(self) -> Inputs:
        return self._evaluation_files.inputs if self.decontaminate else Inputs({})

    @property
    def added_columns(self) -> list[pa.Field]:
        fields = list(ORIGINS)[: None if self.mix else -1] if self.origins else []
        return [field.with_type(pa.list_(field.type)) for field in fields]

    def cache(self, corpora: list[Part], made_by: Any) -> TokenCache:
        evaluation = None
        if self.decontaminate:
            files, tokenizer = self._evaluation_files, corpora[0].encoding.loaded_tokenizer
            evaluation = Evaluation(files, tokenizer, self.decontaminate_ngram)
        is_wanted = self.draws or self.token_cache is not None
        return TokenCache(corpora, made_by, self.token_cache, evaluation, is_wanted=is_wanted)

    def plan(self, cache: TokenCache, packing: Packing) -> dict[str, list[Unit]]:
        corpus = cache.corpora[0]
        if not self.draws:
            with_firsts = self.origins or cache.is_in_use
            plan = plan_units(corpus.input, corpus.columns, with_firsts=with_firsts)
            return {s: replayed(cache, s, plan[s]) for s in plan} if cache.is_in_use else plan
        of_train = (
            self.total_tokens or corpus.share or self.validation_fraction or self.decontaminate
        )
        if of_train and "train" not in cache.runs:
            raise TokpackError(
                "Only train is sampled, parted and decontaminated, and the input has "
                f"{listing(cache.runs)}. Choose one with {named('splits', {'train': 'NAME'})}."
            )
        _ = cache.evaluation and cache.evaluation.ids  # A mistake shows before hours of tokenizing.
        chosen = choose(cache, packing, self.dedup, self.validation_fraction)
        rules = Rules(
            self.total_tokens,
            self.is_shuffled,
            self.seed,
            corpus.input.unit_bytes,
            packing.sorts_by_length,
        )
        return {split: draw_split(cache, chosen, split, rules) for split in chosen.names}

    def runs(self, cache: TokenCache, unit: Unit, ledger: Ledger) -> Iterable[Iterator[Documents]]:
        picks = unit.picks
        if picks is None:
            return [cache.corpora[0].documents(unit, ledger, self.origins)]
        ledger.add(unit.ledger or Ledger())
        if isinstance(picks, range):
            return [fetch_in_order(cache, picks, ledger, self.origins)]
        if self.is_shuffled:
            order = in_passes if unit.spreads_repeats else shuffled
            picks = order(picks, self.seed, unit.split, "unit", unit.index)
        return [fetch(cache, picks, ledger, self.origins)]

    @functools.cached_property
    def _evaluation_files(self) -> InputOptions:
        access = {"token": self.token, "storage_options": self.storage_options}
        files = InputOptions(data_files=self.decontaminate, **access)
        with blaming("decontaminate"):
            _ = files.inputs
        return files
