"""The parts of a mix, each with its own options, and the ways in which those can contradict."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tokpack.core.errors import (
    TokpackError,
    as_keys,
    listing,
    named,
    option_context,
    refuse,
    shorten,
    suggestion,
    warn,
)
from tokpack.documents.encoding import Encoding
from tokpack.documents.part import Part, in_part
from tokpack.mixing.decontamination.evaluation_files import READING
from tokpack.mixing.options import MixOptions
from tokpack.sources.inputs import InputOptions, check_split_name
from tokpack.tokenizing.options import TokenizerOptions

_SOURCE = ("data_files", "dataset", "dataset_config", "dataset_revision")
_WEIGHTS = ("share", "max_repeats")
_OF_PARTS = (
    *_WEIGHTS,
    "repeats",
    "min_tokens",
    "max_tokens",
    "validation_fraction",
    "validation_by",
)
# All parts go into the same rows, so they share these.
_OF_THE_WHOLE = {*TokenizerOptions.declared(), "keep_columns", "unit_bytes"} - {"token"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixPart(Part):
    options: MixOptions  # With its own values in place of the whole's.
    builder: str | None = None  # If it is not the whole's.

    def split_name(self, name: str) -> str:
        """What one of its splits is called in the rows."""
        is_own = name == "validation" and self.options.validation_per_part
        return f"validation_{self.name}" if is_own else name

    def keys(self, name: str) -> tuple[str, ...]:
        """The way to where it got an option, for the line of a recipe file."""
        is_own = self.name and name in self.options.mix[self.name]
        return ("mix", str(self.name), name) if is_own else (name,)

    def describe(self, whole: MixOptions) -> dict[str, Any]:
        """As the provenance holds it."""
        own = {name: getattr(self.options, name) for name in _OF_PARTS if name not in _WEIGHTS}
        options = self.input.changed() | self.encoding.changed()
        options |= {name: value for name, value in own.items() if value != getattr(whole, name)}
        options.pop("splits", None)  # What it chose shows in the sources, however it was said.
        return {
            "name": self.name,
            **({"builder": self.builder} if self.builder else {}),
            "share": self.options.share,
            "max_repeats": self.options.max_repeats,
            "options": options,
            "hub": self.input.inputs.hub,
            "sources": {split: len(found) for split, found in self.input.inputs.splits.items()},
        }


def parts_of(
    options: MixOptions, whole: Part, encodings: Mapping[str, type[Encoding]]
) -> list[MixPart]:
    """`whole` has the options that were given outside `mix`. `encodings` are by their builders."""
    mix = options.mix or {}
    parts = [_part(options, whole, encodings, name, given) for name, given in mix.items()]
    parts = parts or [MixPart(whole.input, whole.encoding, None, options.split_by, options=options)]
    is_unused = mix and all(given.keys() & _SOURCE[:2] for given in mix.values())
    if is_unused and (whole.input.data_files or whole.input.dataset is not None):
        refuse(
            f"Every part names its own input, so the one outside {named('mix')} is not read. Make "
            "it a part.",
            "mix",
        )
    _check_amounts(options, parts)
    for part in parts:
        with part.in_errors():
            _check_lengths(part)
            _check_validation(part, parts)
    return parts


def split_names(parts: list[MixPart]) -> list[str]:
    return list(parts_by_split(parts))


def parts_by_split(parts: list[MixPart]) -> dict[str, list[int]]:
    """The splits of the rows, each with the numbers of the parts that can give it documents."""
    own = [(part.split_name(name), n) for n, part in enumerate(parts) for name in part.splits]
    own += [
        (p.split_name("validation"), n)
        for n, p in enumerate(parts)
        if p.options.validation_fraction
    ]
    found: dict[str, set[int]] = {}
    for name, number in own:
        found.setdefault(name, set()).add(number)
    return {name: sorted(numbers) for name, numbers in found.items()}


def check_splits(options: MixOptions, parts: list[MixPart]) -> None:
    """Unlike the other checks, it needs the input."""
    splits = dict.fromkeys(name for part in parts for name in part.splits)
    of_train = [
        p.options.share or p.options.repeats or p.options.validation_fraction for p in parts
    ]
    if (options.total_tokens or options.decontaminate or any(of_train)) and "train" not in splits:
        raise TokpackError(
            "Only train is sampled, parted and decontaminated, and the input has "
            f"{listing(splits)}. Choose one with {named('splits', {'train': 'NAME'})}."
        )
    if not options.validation_per_part:
        return
    held = [p for p in parts if p.options.validation_fraction or "validation" in p.splits]
    if not held:
        problem = f"No part has validation documents. Set {named('validation_fraction')}."
        refuse(problem, "validation_per_part")
    for part in held:
        with option_context("mix", str(part.name)), part.in_errors():
            check_split_name(part.split_name("validation"))


def warn_of_idle(options: MixOptions, keywords: Mapping[str, Any]) -> None:
    for name, value in sorted(keywords.items()) if options.mix else ():
        is_used = value is None or (name in READING and options.decontaminate)
        if not is_used and all(name in given for given in options.mix.values()):
            warn(f"{named(name)} changed nothing, since every part sets its own.")


def _part(
    options: MixOptions,
    whole: Part,
    encodings: Mapping[str, type[Encoding]],
    name: str,
    given: Mapping[str, Any],
) -> MixPart:
    with option_context("mix", name), in_part(name):
        builder, encoding = given.get("builder"), whole.encoding
        if builder is not None and builder not in [*encodings]:
            refuse(
                f"A part's builder is {shorten(builder)}. Choose from {listing(encodings)}.",
                "builder",
            )
        # The stored tokenizer holds the whole's template, where that has one.
        shared = _OF_THE_WHOLE | {"chat_template"}.intersection(encoding.declared())
        if builder is None or isinstance(encoding, encodings[builder]):
            builder = None
        else:
            encoding = encodings[builder](
                **{k: getattr(encoding, k) for k in TokenizerOptions.declared()}
            )
        known = {*InputOptions.declared(), *encoding.declared(), *_OF_PARTS, "builder"} - shared
        with as_keys(known):
            for key in (key for key in given if key not in known):
                if key in shared:
                    refuse(f"All parts share one {named(key)}. Set it outside {named('mix')}.", key)
                owners = [other for other, kind in encodings.items() if key in kind.declared()]
                hint = (
                    f"It needs {named('builder', owners[0])}."
                    if owners
                    else suggestion(str(key), sorted(known))
                )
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
            own = dataclasses.replace(options, **{k: given[k] for k in _OF_PARTS if k in given})
            encoding = dataclasses.replace(encoding, **encoding.among(given))
    return MixPart(input, encoding, name, own.split_by, options=own, builder=builder)


def _check_amounts(options: MixOptions, parts: list[MixPart]) -> None:
    if repeated := next((part for part in parts if part.options.repeats), None):
        rivals = {
            "share": any(part.options.share for part in parts),
            "max_repeats": any(
                part.options.max_repeats != 1 or len(part.keys("max_repeats")) > 1 for part in parts
            ),
            "total_tokens": options.total_tokens,
        }
        for name in filter(rivals.get, rivals):
            refuse(
                f"{named('repeats')} says how much is taken, and so does {named(name)}. Give one of them.",
                *repeated.keys("repeats"),
            )
    lacking = [str(part.name) for part in parts if part.options.share is None]
    if 0 < len(lacking) < len(parts):
        problem = f"Some parts have a share, but not {listing(lacking)}. Give all one, or none."
        refuse(problem, "mix", lacking[0])
    for part in parts if lacking and not (options.total_tokens or options.after) else ():
        if part.options.max_repeats != 1:
            refuse(
                f"{named('max_repeats')} has no effect without shares or {named('total_tokens')}. "
                f"Set either, or {named('repeats')} in its place.",
                *part.keys("max_repeats"),
            )


def _check_lengths(part: MixPart) -> None:
    least, most = part.options.min_tokens, part.options.max_tokens
    if least and most and least > most:
        refuse(
            f"{named('min_tokens', least)} is above {named('max_tokens', most)}, which leaves no "
            "document. Change either.",
            *max(part.keys("min_tokens"), part.keys("max_tokens"), key=len),
        )


def _check_validation(part: MixPart, parts: list[MixPart]) -> None:
    fraction, keys = named("validation_fraction"), part.keys("validation_by")
    if part.options.validation_fraction and part.input.validation_docs:
        problem = f"Give {fraction} or {named('validation_docs')}, not both."
        refuse(problem, *part.keys("validation_fraction"))
    has_effect = part.split_by or (len(keys) == 1 and any(other.split_by for other in parts))
    if part.options.validation_by and not has_effect:
        refuse(f"{named('validation_by')} has no effect without {fraction}. Set that.", *keys)
