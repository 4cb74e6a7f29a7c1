"""The options of `packed_text` and `packed_chat` that say which documents are used, and in what order."""

import dataclasses
import json
import os
from collections.abc import Mapping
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
from tokpack.core.options import Options, count_of, option, strings
from tokpack.documents.part import Part, in_part
from tokpack.mixing.decontamination.evaluation import Evaluation
from tokpack.mixing.decontamination.evaluation_files import READING
from tokpack.packing.documents import ORIGINS
from tokpack.sources.inputs import InputOptions, check_split_name
from tokpack.tokenizing.options import TokenizerOptions

_SOURCE = ("data_files", "dataset", "dataset_config", "dataset_revision")
_OF_PARTS = ("share", "max_repeats", "validation_fraction", "validation_by")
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixPart(Part):
    options: "MixOptions"  # With its own values in place of the whole's.

    def split_name(self, name: str) -> str:
        """What one of its splits is called in the rows."""
        is_own = name == "validation" and self.options.validation_per_part
        return f"validation_{self.name}" if is_own else name

    def describe(self, whole: "MixOptions") -> dict[str, Any]:
        """As the provenance holds it."""
        own = {name: getattr(self.options, name) for name in _OF_PARTS[2:]}
        options = self.input.changed() | self.encoding.changed()
        options |= {name: value for name, value in own.items() if value != getattr(whole, name)}
        options.pop("splits", None)  # What it chose shows in the sources, however it was said.
        return {
            "name": self.name,
            "share": self.options.share,
            "max_repeats": self.options.max_repeats,
            "options": options,
            "hub": self.input.inputs.hub,
            "sources": {split: len(found) for split, found in self.input.inputs.splits.items()},
        }


class MixOptions(Options):
    mix: Any = option(
        None,
        "Named parts, each with its input and share. On the command line, as JSON.",
        convert=_named_parts,
        holds="parts",
        cli="text",
        recorded=False,
    )
    share: float | None = option(None, "The share of a part that names none.", minimum=0)
    max_repeats: float = option(
        1.0, "How often the input may be gone through.", minimum=0, maximum=limits.REPEATS
    )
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
        13, "How many consecutive words make a quotation.", minimum=1, maximum=256
    )
    decontaminate_columns: tuple[str, ...] = option(
        (), "A field of the evaluation data to use. Default: all.", convert=strings, cli="repeated"
    )
    validation_fraction: float | None = option(
        None, "The share of documents that go to validation, by a hash.", minimum=0, maximum=0.999
    )
    validation_by: str | None = option(
        None, "What is hashed for that: a column, or for chat `prompt`. Default: the document."
    )
    validation_per_part: bool = option(False, "Give each part a split validation_PART of its own.")
    origins: bool = option(False, "Add columns that lead from each piece to its record.")
    token_cache: str | None = option(
        None,
        "Tokenize into this folder first. Default: the Hugging Face cache, where one is needed.",
        convert=lambda value: _paths([value])[0],
        holds="paths",
        recorded=False,
    )
    evaluation: Evaluation | None = None  # A recipe sets it, once it has read those files.

    def check(self) -> None:
        for name in ("share", "max_repeats"):
            if getattr(self, name) == 0:
                refuse(f"{named(name)} must be above 0. To use none of a part, leave it out.", name)
        if self.share and not self.mix:
            refuse(
                f"{named('share')} is for the parts of a mix. For a sample, set "
                f"{named('total_tokens')}.",
                "share",
            )
        for name in ("decontaminate_ngram", "decontaminate_columns"):
            if name in self.changed() and not self.decontaminate:
                refuse(f"{named(name)} needs files. Set {named('decontaminate')}.", name)
        if self.validation_per_part and not self.mix:
            refuse(
                f"{named('validation_per_part')} needs parts. Set {named('mix')}.",
                "validation_per_part",
            )

    @property
    def is_shuffled(self) -> bool:
        return bool(self.mix or self.total_tokens) if self.shuffle is None else self.shuffle

    @property
    def split_by(self) -> str | None:
        return self.validation_by if self.validation_fraction else None

    @property
    def draws(self) -> bool:
        """Whether units are drawn from the corpus as a whole."""
        selects = self.dedup or self.decontaminate or self.validation_fraction
        return bool(self.mix or self.total_tokens or self.shuffle or selects)

    @property
    def origin_columns(self) -> list[pa.Field]:
        fields = list(ORIGINS)[: None if self.mix else -1] if self.origins else []
        return [field.with_type(pa.list_(field.type)) for field in fields]

    def splits(self, parts: list[MixPart]) -> list[str]:
        own = [part.split_name(name) for part in parts for name in part.splits]
        by_hash = [p.split_name("validation") for p in parts if p.options.validation_fraction]
        return list(dict.fromkeys(own + by_hash))

    def parts(self, whole: Part) -> list[MixPart]:
        """`whole` has the options that were given outside `mix`."""
        parts = [self._part(whole, name, given) for name, given in (self.mix or {}).items()]
        parts = parts or [MixPart(whole.input, whole.encoding, None, self.split_by, options=self)]
        is_unused = self.mix and all(given.keys() & _SOURCE[:2] for given in self.mix.values())
        if is_unused and (whole.input.data_files or whole.input.dataset is not None):
            refuse(
                f"Every part names its own input, so the one outside {named('mix')} is not "
                "read. Make it a part.",
                "mix",
            )
        lacking = [str(part.name) for part in parts if part.options.share is None]
        if 0 < len(lacking) < len(parts):
            problem = f"Some parts have a share, but not {listing(lacking)}. Give all one, or none."
            refuse(problem, "mix", lacking[0])
        if lacking and not self.total_tokens and any(p.options.max_repeats != 1 for p in parts):
            refuse(
                f"{named('max_repeats')} has no effect without shares or {named('total_tokens')}. "
                "Set either.",
                "max_repeats",
            )
        self._check_validation(parts)
        return parts

    def _check_validation(self, parts: list[MixPart]) -> None:
        fraction = named("validation_fraction")
        for part in parts:
            if part.options.validation_fraction and part.input.validation_docs:
                problem = f"Give {fraction} or {named('validation_docs')}, not both."
                refuse(problem, *self.keys_of(part, "validation_fraction"))
            keys = self.keys_of(part, "validation_by")
            has_effect = any(p.split_by for p in ([part] if keys[0] == "mix" else parts))
            if part.options.validation_by and not has_effect:
                refuse(
                    f"{named('validation_by')} has no effect without {fraction}. Set that.", *keys
                )

    def keys_of(self, part: MixPart, name: str) -> tuple[str, ...]:
        """The way to the option that a part goes by, for the line of a recipe file."""
        return ("mix", part.name, name) if part.name and name in self.mix[part.name] else (name,)

    def check_splits(self, parts: list[MixPart]) -> None:
        """Unlike the other checks, it needs the input."""
        splits = dict.fromkeys(name for part in parts for name in part.splits)
        of_train = [p.options.share or p.options.validation_fraction for p in parts]
        if (self.total_tokens or self.decontaminate or any(of_train)) and "train" not in splits:
            raise TokpackError(
                "Only train is sampled, parted and decontaminated, and the input has "
                f"{listing(splits)}. Choose one with {named('splits', {'train': 'NAME'})}."
            )
        if not self.validation_per_part:
            return
        held = [p for p in parts if p.options.validation_fraction or "validation" in p.splits]
        if not held:
            problem = f"No part has validation documents. Set {named('validation_fraction')}."
            refuse(problem, "validation_per_part")
        for part in held:
            with blaming("mix", str(part.name)), part.in_errors():
                check_split_name(part.split_name("validation"))

    def warn_of_idle(self, keywords: Mapping[str, Any]) -> None:
        for name, value in sorted(keywords.items()) if self.mix else ():
            is_used = value is None or (name in READING and self.decontaminate)
            if not is_used and all(name in given for given in self.mix.values()):
                warn(f"{named(name)} changed nothing, since every part sets its own.")

    def _part(self, whole: Part, name: str, given: Mapping[str, Any]) -> MixPart:
        known = {*InputOptions.declared(), *whole.encoding.declared(), *_OF_PARTS}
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
            options = dataclasses.replace(self, **{k: given[k] for k in _OF_PARTS if k in given})
            encoding = dataclasses.replace(whole.encoding, **whole.encoding.among(given))
        return MixPart(input, encoding, name, options.split_by, options=options)
