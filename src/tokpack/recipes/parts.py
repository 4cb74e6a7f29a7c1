"""The parts of a mix, each with its own options, and the ways in which those can contradict."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tokpack.chat.encoding import ChatEncoding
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
from tokpack.documents.part import in_part
from tokpack.documents.text import PlainEncoding
from tokpack.mixing.decontamination.evaluation_files import READING
from tokpack.mixing.options import MixOptions
from tokpack.sources.inputs import InputOptions
from tokpack.tokenizing.options import TokenizerOptions

ENCODINGS: dict[str, type[Encoding]] = {"packed_text": PlainEncoding, "packed_chat": ChatEncoding}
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


@dataclasses.dataclass(frozen=True)
class PartOptions:
    """The options of one part, with the whole recipe's values wherever it sets none."""

    input: InputOptions
    encoding: Encoding
    options: MixOptions
    name: str | None = None  # Only the parts of a mix have names.
    builder: str | None = None  # Its builder, if that is not the recipe's.

    def keys(self, name: str) -> tuple[str, ...]:
        """The path of keys to where the part got this option, for the line of a recipe file."""
        is_own = self.name and name in self.options.mix[self.name]
        return ("mix", str(self.name), name) if is_own else (name,)

    def describe(self, whole: MixOptions) -> dict[str, Any]:
        """The part's options as the provenance holds them."""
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
        }


def parts_of(whole: PartOptions) -> list[PartOptions]:
    """Give each part of `mix` its options. `whole` has those that were given outside `mix`."""
    options, mix = whole.options, whole.options.mix or {}
    parts = [_part(whole, name, given) for name, given in mix.items()] or [whole]
    is_unused = mix and all(given.keys() & _SOURCE[:2] for given in mix.values())
    if is_unused and (whole.input.data_files or whole.input.dataset is not None):
        refuse(
            f"Every part names its own input, so the one outside {named('mix')} is not read. Make "
            "it a part.",
            "mix",
        )
    _check_amounts(options, parts)
    for part in parts:
        with in_part(part.name):
            _check_lengths(part)
            _check_validation(part, parts)
    return parts


def warn_of_unused(options: MixOptions, keywords: Mapping[str, Any]) -> None:
    for name, value in sorted(keywords.items()) if options.mix else ():
        is_used = value is None or (name in READING and options.decontaminate)
        if not is_used and all(name in given for given in options.mix.values()):
            warn(f"{named(name)} changed nothing, since every part sets its own.")


def _part(whole: PartOptions, name: str, given: Mapping[str, Any]) -> PartOptions:
    with option_context("mix", name), in_part(name):
        builder, encoding = given.get("builder"), whole.encoding
        if builder is not None and builder not in [*ENCODINGS]:
            refuse(
                f"A part's builder is {shorten(builder)}. Choose from {listing(ENCODINGS)}.",
                "builder",
            )
        # The stored tokenizer holds the whole's template, where that has one.
        shared = _OF_THE_WHOLE | {"chat_template"}.intersection(encoding.declared())
        if builder is None or isinstance(encoding, ENCODINGS[builder]):
            builder = None
        else:
            encoding = ENCODINGS[builder](
                **{k: getattr(encoding, k) for k in TokenizerOptions.declared()}
            )
        known = {*InputOptions.declared(), *encoding.declared(), *_OF_PARTS, "builder"} - shared
        with as_keys(known):
            for key in (key for key in given if key not in known):
                if key in shared:
                    refuse(f"All parts share one {named(key)}. Set it outside {named('mix')}.", key)
                owners = [other for other, kind in ENCODINGS.items() if key in kind.declared()]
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
            own = dataclasses.replace(
                whole.options, **{k: given[k] for k in _OF_PARTS if k in given}
            )
            encoding = dataclasses.replace(encoding, **encoding.among(given))
    return PartOptions(input, encoding, own, name, builder)


def _check_amounts(options: MixOptions, parts: list[PartOptions]) -> None:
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
                f"Set either, or {named('repeats')} instead.",
                *part.keys("max_repeats"),
            )


def _check_lengths(part: PartOptions) -> None:
    least, most = part.options.min_tokens, part.options.max_tokens
    if least and most and least > most:
        refuse(
            f"{named('min_tokens', least)} is above {named('max_tokens', most)}, which leaves no "
            "document. Change either.",
            *max(part.keys("min_tokens"), part.keys("max_tokens"), key=len),
        )


def _check_validation(part: PartOptions, parts: list[PartOptions]) -> None:
    fraction, keys = named("validation_fraction"), part.keys("validation_by")
    if part.options.validation_fraction and part.input.validation_docs:
        problem = f"Give {fraction} or {named('validation_docs')}, not both."
        refuse(problem, *part.keys("validation_fraction"))
    has_effect = part.options.split_by or (
        len(keys) == 1 and any(other.options.split_by for other in parts)
    )
    if part.options.validation_by and not has_effect:
        refuse(f"{named('validation_by')} has no effect without {fraction}. Set that.", *keys)
