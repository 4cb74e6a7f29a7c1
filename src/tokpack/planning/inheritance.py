"""A stage takes the options that it must not forget from the stages before it, unless it sets them."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from tokpack.core.errors import TokpackError, log, named, option_context, printable, refuse, warn
from tokpack.documents.text import PlainEncoding
from tokpack.formats.built_folder import stored_tokenizer
from tokpack.formats.manifest import MANIFEST
from tokpack.mixing.decontamination.evaluation_files import content_hashes, find_files
from tokpack.mixing.options import MixOptions
from tokpack.planning.resolved import Resolved
from tokpack.planning.stage import Stage, about_stage
from tokpack.planning.stages import written_paths
from tokpack.recipes.documents import INHERITED, DocumentRecipe

_OF_TEXT = ("doc_bos", "doc_eos")
_DEFAULTS = {k: o.default for k, o in (PlainEncoding.declared() | MixOptions.declared()).items()}


def inherit(recipe: DocumentRecipe, stages: Sequence[Stage]) -> DocumentRecipe:
    # Own files need not have the fields that were chosen of others.
    own = recipe.given | ({"decontaminate_columns"} if "decontaminate" in recipe.given else set())
    if "decontaminate" in recipe.given and not recipe.mixing.decontaminate:
        own |= {"decontaminate_ngram"}
    givers = {name: _giver(name, stages) for name in INHERITED if name not in own}
    values = {name: _options_of(stage)[name] for name, stage in givers.items() if stage}
    values = {name: value for name, value in values.items() if not _is_default(name, value)}
    if values:
        log.info("From the stages before it, this one takes %s.", printable(_in_words(values)))
    if "decontaminate" in values:
        values["decontaminate"] = _evaluation_files(cast(Stage, givers["decontaminate"]), recipe)
    values.pop("tokenizer", None)
    encoding = dataclasses.replace(recipe.encoding, **recipe.encoding.among(values))
    if giver := givers.get("tokenizer"):
        encoding = dataclasses.replace(
            encoding, tokenizer=_tokenizer(giver, encoding.tokenizer_changes())
        )
    mixing = dataclasses.replace(
        recipe.mixing, **MixOptions.among(values), mix=_mix(recipe, values)
    )
    mixing.check_decontamination()
    recipe = dataclasses.replace(recipe, encoding=encoding, ordering=mixing)
    if mixing.decontaminate and recipe.given & {
        "decontaminate",
        "decontaminate_columns",
        "decontaminate_ngram",
    }:
        _warn_of_less_decontamination(recipe, _latest("decontaminate", stages))
    return recipe


def _options_of(stage: Stage) -> dict[str, Any]:
    """A stage's value for each option that it can hand on. Files and a tokenizer go by their hashes."""
    whole = stage.record["recipe"]
    options = {name: whole.get(name, _DEFAULTS[name]) for name in INHERITED if name not in _OF_TEXT}
    options["tokenizer"] = stage.record["tokenizer"]["sha256"]
    options["decontaminate"] = sorted(map(str, _evaluation_data(stage)))
    texts = [
        p["options"]
        for p in whole.get("mix", [])
        if p.get("builder", stage.record["builder"]) == "packed_text"
    ]
    for name in _OF_TEXT:
        of_parts = {part.get(name, _DEFAULTS[name]) for part in texts}
        if len(of_parts) == 1 or name in whole:
            options[name] = of_parts.pop() if len(of_parts) == 1 else whole[name]
    if (
        MANIFEST not in stage.record and stage.earlier
    ):  # It could inherit nothing, so a default is no choice.
        return {name: value for name, value in options.items() if not _is_default(name, value)}
    return options


def _evaluation_data(stage: Stage) -> list[str | int]:
    """The hash of each of its evaluation files, or its size where the folder has no hashes."""
    sizes = [file["size"] for file in stage.record["recipe"].get("decontaminate", [])]
    return stage.record.get("evaluation_sha256", sizes)


def _is_default(name: str, value: Any) -> bool:
    return (tuple(value) if isinstance(value, list) else value) == _DEFAULTS[name]


def _latest(name: str, stages: Sequence[Stage]) -> list[Stage]:
    """The stages that have a value for an option, but for those that another of them follows."""
    having = [stage for stage in stages if name in _options_of(stage)]
    followed = [listed for stage in having for listed in stage.earlier]
    return [stage for stage in having if not any(map(stage.is_listed_as, followed))]


def _giver(name: str, stages: Sequence[Stage]) -> Stage | None:
    if not (latest := _latest(name, stages)):
        return None
    first, *others = latest
    for other in others:
        if _options_of(other)[name] != _options_of(first)[name]:
            refuse(
                f"The stages {first.label} and {other.label} differ in {named(name)}, so this one cannot "
                "inherit it. Set it here.",
                "after",
            )
    return first


def _in_words(values: Mapping[str, Any]) -> str:
    is_hash = ("tokenizer", "decontaminate")
    return ", ".join(
        named(name) if name in is_hash else named(name, v) for name, v in values.items()
    )


def _tokenizer(stage: Stage, changes: Mapping[str, Any]) -> Any:
    if isinstance(stage.origin, Resolved):
        return cast(DocumentRecipe, stage.origin.recipe).encoding.tokenizer
    with about_stage(stage.label):
        return stored_tokenizer(stage.origin.folder, stage.record, **changes)


def _mix(recipe: DocumentRecipe, values: Mapping[str, Any]) -> Any:
    """The parts. Text among chats does not get BOS and EOS from the whole recipe, which has neither."""
    of_text = {name: values[name] for name in _OF_TEXT if name in values}
    if not (recipe.mixing.mix and recipe.encoding.HAS_LABELS):
        return recipe.mixing.mix
    return {
        p.name: (of_text if p.builder else {}) | recipe.mixing.mix[p.name] for p in recipe.parts
    }


def _evaluation_files(stage: Stage, recipe: DocumentRecipe) -> list[str]:
    """Where a stage's evaluation files lie, if they are all there and unchanged."""
    paths, found = written_paths(stage, "decontaminate"), set[str | int]()
    with suppress(TokpackError):
        found = _known_by(paths, recipe) if paths else found
    for file, known_by in zip(
        stage.record["recipe"]["decontaminate"], _evaluation_data(stage), strict=True
    ):
        if known_by not in found:
            with about_stage(stage.label):
                raise TokpackError(
                    f"It was decontaminated against {file['name']}, which is gone or has changed. Give "
                    f"that file in {named('decontaminate')}, or to train on what it skipped, set "
                    f"{named('decontaminate', [])}."
                )
    return paths


def _known_by(paths: Sequence[str], recipe: DocumentRecipe) -> set[str | int]:
    with option_context("decontaminate"):
        files = find_files(tuple(paths), recipe.input)
        return {*content_hashes(files), *(source.size for source in files)}


def _warn_of_less_decontamination(recipe: DocumentRecipe, stages: Sequence[Stage]) -> None:
    """What an earlier stage skipped is unseen, so a later one draws it before any repeat."""
    ours, columns = (
        _known_by(recipe.mixing.decontaminate, recipe),
        recipe.mixing.decontaminate_columns,
    )
    for stage in stages:
        theirs = stage.record["recipe"]
        files = zip(theirs.get("decontaminate", []), _evaluation_data(stage), strict=True)
        less = [f"is not decontaminated against {f['name']}" for f, key in files if key not in ours]
        if not theirs.get("decontaminate"):
            continue
        if columns and not set(theirs.get("decontaminate_columns") or [None]) <= set(columns):
            less.append(f"has fewer {named('decontaminate_columns')}")
        if recipe.mixing.decontaminate_ngram > theirs["decontaminate_ngram"]:
            less.append(f"has a longer {named('decontaminate_ngram')}")
        if less:
            warn(
                f"Unlike the earlier stage {stage.label}, this one {' and '.join(less)}, so it may "
                "train on what that skipped."
            )
