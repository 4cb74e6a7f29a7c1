"""The options of `packed_text` and `packed_chat` that say which documents are used, and in what order."""

import json
import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, named, refuse, shorten
from tokpack.core.options import Options, count_of, option, strings
from tokpack.packing.documents import ORIGINS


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
    repeats: float | None = option(
        None,
        "Go through the input exactly this often, instead of a share.",
        minimum=0,
        maximum=limits.REPEATS,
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
    stable_sample: bool = option(
        False, "Draw by each document's content, not its position. `after` turns it on."
    )
    after: tuple[str, ...] = option(
        (),
        "An earlier stage, as its folder, URL or Hub repository. What it trained on counts as seen.",
        convert=_paths,
        holds="path or name",
        cli="repeated",
        recorded=False,
    )
    after_state: Any = option(
        None,
        "Where that stage stopped: a Loader's state, its JSON file, or a loaded Lightning checkpoint.",
        holds="path or name",
        cli="text",
        recorded=False,
    )
    min_tokens: int | None = option(
        None, "Skip shorter documents.", minimum=0, maximum=2**32 - 1, is_length=True
    )
    max_tokens: int | None = option(
        None, "Skip longer documents.", minimum=1, maximum=2**32 - 1, is_length=True
    )
    dedup: bool = option(
        False, "Of documents with equal ids, keep only the first.", is_inherited=True
    )
    decontaminate: tuple[str, ...] = option(
        (),
        "Skip training documents that quote these files of evaluation data.",
        convert=_paths,
        holds="paths",
        cli="repeated",
        is_inherited=True,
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

    def check(self) -> None:
        for name in ("share", "max_repeats", "repeats"):
            if getattr(self, name) == 0:
                refuse(f"{named(name)} must be above 0. To use none of a part, leave it out.", name)
        if self.share and not self.mix:
            refuse(
                f"{named('share')} is for the parts of a mix. For a sample, set "
                f"{named('total_tokens')}.",
                "share",
            )
        if not self.after:  # Or else it may yet inherit the files.
            self.check_decontamination()
        if self.after_state is not None and not self.after:
            refuse(
                f"{named('after_state')} says where an earlier stage stopped. Name its folder with "
                f"{named('after')}.",
                "after_state",
            )
        if self.stable_sample and not self.draws:
            refuse(
                f"{named('stable_sample')} has no effect, since nothing is drawn. Set "
                f"{named('total_tokens')} or {named('shuffle', True)}.",
                "stable_sample",
            )
        if self.validation_per_part and not self.mix:
            refuse(
                f"{named('validation_per_part')} needs parts. Set {named('mix')}.",
                "validation_per_part",
            )

    def check_decontamination(self) -> None:
        for name in ("decontaminate_ngram", "decontaminate_columns"):
            if name in self.changed() and not self.decontaminate:
                refuse(f"{named(name)} needs files. Set {named('decontaminate')}.", name)

    @property
    def is_shuffled(self) -> bool:
        by_default = bool(self.mix or self.total_tokens or self.repeats)
        return by_default if self.shuffle is None else self.shuffle

    @property
    def is_stable(self) -> bool:
        return bool(self.stable_sample or self.after)

    @property
    def split_by(self) -> str | None:
        return self.validation_by if self.validation_fraction else None

    @property
    def draws(self) -> bool:
        """Whether units are drawn from the corpus as a whole."""
        selects = self.dedup or self.decontaminate or self.validation_fraction
        selects = selects or self.min_tokens or self.max_tokens or self.after
        return bool(self.mix or self.total_tokens or self.repeats or self.shuffle or selects)

    @property
    def origin_columns(self) -> list[pa.Field]:
        fields = list(ORIGINS)[: None if self.mix else -1] if self.origins else []
        return [field.with_type(pa.list_(field.type)) for field in fields]
