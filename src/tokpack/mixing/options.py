"""The options of `packed_text` and `packed_chat` that say which documents are used, and in what order."""

import dataclasses
import functools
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
from tokpack.core.options import Options, count_of, option
from tokpack.documents.part import Part, in_part
from tokpack.packing.documents import ORIGINS
from tokpack.sources.inputs import InputOptions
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


class PartOptions(Options):
    """Those that may differ by part."""

    share: float | None = option(None, "The share of a part that names none.", minimum=0)
    max_repeats: float = option(
        1.0, "How often the input may be gone through.", minimum=0, maximum=limits.REPEATS
    )

    def check(self) -> None:
        for name in ("share", "max_repeats"):
            if getattr(self, name) == 0:
                refuse(f"{named(name)} must be above 0. To use none of a part, leave it out.", name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixPart(Part):
    options: PartOptions

    def describe(self) -> dict[str, Any]:
        """As the provenance holds it."""
        options = self.input.changed() | self.encoding.changed()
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
    of_parts: PartOptions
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
    evaluation: Any = None

    def check(self) -> None:
        if self.of_parts.share and not self.mix:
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
        selects = self.dedup or self.decontaminate or self.validation_fraction
        return bool(self.mix or self.total_tokens or self.shuffle or selects)

    @property
    def origin_columns(self) -> list[pa.Field]:
        fields = list(ORIGINS)[: None if self.mix else -1] if self.origins else []
        return [field.with_type(pa.list_(field.type)) for field in fields]

    @functools.cached_property
    def evaluation_files(self) -> InputOptions | None:
        if not self.decontaminate:
            return None
        access = {"token": self.token, "storage_options": self.storage_options}
        files = InputOptions(data_files=self.decontaminate, **access)
        with blaming("decontaminate"):
            _ = files.inputs
        return files

    def splits(self, parts: list[MixPart]) -> list[str]:
        held_out = ["validation"] if self.validation_fraction else []
        return list(dict.fromkeys([*(name for part in parts for name in part.splits), *held_out]))

    def parts(self, whole: Part) -> list[MixPart]:
        """`whole` has the options that were given outside `mix`."""
        parts = [self._part(whole, name, given) for name, given in (self.mix or {}).items()]
        parts = parts or [MixPart(whole.input, whole.encoding, options=self.of_parts)]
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
        if self.validation_fraction and any(part.input.validation_docs for part in parts):
            refuse(
                f"Give {named('validation_fraction')} or {named('validation_docs')}, not both.",
                "validation_fraction",
            )
        return parts

    def check_train(self, parts: list[MixPart]) -> None:
        splits = dict.fromkeys(name for part in parts for name in part.splits)
        has_shares = any(part.options.share for part in parts)
        needs_train = self.total_tokens or self.validation_fraction or self.decontaminate
        if (needs_train or has_shares) and "train" not in splits:
            raise TokpackError(
                "Only train is sampled, parted and decontaminated, and the input has "
                f"{listing(splits)}. Choose one with {named('splits', {'train': 'NAME'})}."
            )

    def warn_of_idle(self, keywords: Mapping[str, Any]) -> None:
        for name, value in sorted(keywords.items()) if self.mix else ():
            if value is not None and all(name in given for given in self.mix.values()):
                warn(f"{named(name)} changed nothing, since every part sets its own.")

    def _part(self, whole: Part, name: str, given: Mapping[str, Any]) -> MixPart:
        known = {*InputOptions.declared(), *whole.encoding.declared(), *PartOptions.declared()}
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
            options = dataclasses.replace(self.of_parts, **PartOptions.among(given))
            encoding = dataclasses.replace(whole.encoding, **whole.encoding.among(given))
        return MixPart(input, encoding, name, options=options)
