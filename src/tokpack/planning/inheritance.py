"""A stage takes the options that it must not forget from the stages before it, unless it sets them."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from tokpack.chat.encoding import NO_TEMPLATE, ChatEncoding
from tokpack.core.errors import (
    TokpackError,
    log,
    named,
    option_context,
    printable,
    refuse,
    shorten,
    warn,
)
from tokpack.documents.encoding import Encoding
from tokpack.documents.text import PlainEncoding
from tokpack.formats.built_folder import stored_tokenizer
from tokpack.formats.manifest import MANIFEST
from tokpack.mixing.decontamination.evaluation_files import content_hashes, find_files
from tokpack.mixing.options import MixOptions
from tokpack.planning.corpus import Corpus
from tokpack.planning.resolved import Resolved
from tokpack.planning.stage import Stage, about_stage
from tokpack.planning.stages import written_paths
from tokpack.recipes.documents import INHERITED, DocumentRecipe
from tokpack.recipes.parts import PartOptions
from tokpack.tokenizing.tokenizer import Tokenizer

_BY_HASH = ("tokenizer", "decontaminate")
_OF_TEXT = ("doc_bos", "doc_eos")
_DEFAULTS = {k: o.default for k, o in (PlainEncoding.declared() | MixOptions.declared()).items()}


def inherit(recipe: DocumentRecipe, stages: Sequence[Stage]) -> DocumentRecipe:
    givers = {name: _giver(name, stages) for name in INHERITED if not _is_settled(name, recipe)}
    values = {name: _options_of(stage)[name] for name, stage in givers.items() if stage}
    changes = {name: values[name] for name in recipe.encoding.tokenizer_changes() if name in values}
    encoding = dataclasses.replace(recipe.encoding, **changes)
    if giver := givers.get("tokenizer"):
        encoding = _with_tokenizer_of(giver, encoding)
    for stage in stages:
        _check_added_ids(stage, encoding.loaded_tokenizer)
    if giver := givers.get("doc_bos"):
        values["doc_bos"] = _same_bos(values["doc_bos"], giver, encoding.loaded_tokenizer)
    values = {name: value for name, value in values.items() if not _is_default(name, value)}
    if values:
        log.info("From the stages before it, this one takes %s.", printable(_in_words(values)))
    if "decontaminate" in values:
        values["decontaminate"] = _evaluation_files(cast(Stage, givers["decontaminate"]), recipe)
    whole, mix = _text_options(recipe, values, givers)
    mixing = dataclasses.replace(recipe.mixing, **MixOptions.among(values), mix=mix)
    mixing.check_decontamination()
    encoding = dataclasses.replace(encoding, **whole)
    recipe = dataclasses.replace(recipe, encoding=encoding, ordering=mixing)
    if mixing.decontaminate and any(name.startswith("decontaminate") for name in recipe.given):
        _warn_of_less_decontamination(recipe, _latest("decontaminate", stages))
    return recipe


def _is_settled(name: str, recipe: DocumentRecipe) -> bool:
    """Whether the recipe leaves no room for an earlier stage's value."""
    if name in recipe.given:
        return True
    if name in _OF_TEXT:
        return not _parts_lacking(name, recipe)
    if "decontaminate" not in recipe.given:
        return False
    # Own files need not have the fields that were chosen of others.
    is_off = not recipe.mixing.decontaminate
    return name == "decontaminate_columns" or (name == "decontaminate_ngram" and is_off)


def _parts_lacking(name: str, recipe: DocumentRecipe) -> list[PartOptions]:
    """The parts of text that do not set this option themselves."""
    texts = (part for part in recipe.parts if not part.encoding.HAS_LABELS)
    return [p for p in texts if not p.name or recipe.mixing.mix[p.name].get(name) is None]


def _options_of(stage: Stage) -> dict[str, Any]:
    """A stage's value for each option that it can hand on.

    Files and a tokenizer go by their hashes. Where parts differ, the value is a dict by their names.
    """
    whole, builder = stage.record["recipe"], stage.record["builder"]
    options = {name: whole.get(name, _DEFAULTS[name]) for name in INHERITED if name not in _OF_TEXT}
    options["tokenizer"] = stage.record["tokenizer"]["sha256"]
    options["decontaminate"] = sorted(map(str, _evaluation_data(stage)))
    parts = whole.get("mix", [{"name": None, "options": whole}])
    texts = [part for part in parts if part.get("builder", builder) == "packed_text"]
    for name in _OF_TEXT:
        of_parts = {part["name"]: part["options"].get(name, _DEFAULTS[name]) for part in texts}
        if len(distinct := set(of_parts.values())) > 1:
            options[name] = of_parts
        elif distinct:
            options[name] = distinct.pop()
        elif whole.get(name, _DEFAULTS[name]) != _DEFAULTS[name]:  # It has only chats, but set it.
            options[name] = whole[name]
    # A stage with no manifests could inherit nothing, so its defaults were not chosen.
    if MANIFEST not in stage.record and stage.earlier:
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
    return ", ".join(
        named(name) if name in _BY_HASH or isinstance(value, dict) else named(name, value)
        for name, value in values.items()
    )


def _tokenizer_of(stage: Stage, **changes: Any) -> Tokenizer:
    if isinstance(stage.origin, Resolved):
        return cast(Corpus, stage.origin.content).tokenizer
    with about_stage(stage.label):
        return cast(Tokenizer, stored_tokenizer(stage.origin.folder, stage.record, **changes))


def _with_tokenizer_of(stage: Stage, encoding: Encoding) -> Encoding:
    """A stored tokenizer holds the stage's chat template, but not that the stage did without it."""
    if isinstance(stage.origin, Resolved):
        tokenizer = cast(DocumentRecipe, stage.origin.recipe).encoding.tokenizer
    else:
        tokenizer = _tokenizer_of(stage, **encoding.tokenizer_changes())
    encoding = dataclasses.replace(encoding, tokenizer=tokenizer)
    had_none = stage.record.get("chat_template_sha256") == NO_TEMPLATE
    if had_none and isinstance(encoding, ChatEncoding) and encoding.chat_template is None:
        return dataclasses.replace(encoding, chat_template=NO_TEMPLATE)
    return encoding


def _check_added_ids(stage: Stage, ours: Tokenizer) -> None:
    """The model has learnt the tokens that a stage added, so no other may take their ids."""
    added = stage.record["recipe"].get("add_tokens")
    if not added or stage.record["tokenizer"]["sha256"] == ours.fingerprint:
        return
    theirs, now = _tokenizer_of(stage).added_ids, {n: text for text, n in ours.added_ids.items()}
    for token in added:
        if (other := now.get(theirs[token], token)) != token:
            refuse(
                f"The earlier stage {stage.label} added {shorten(token)} with the id "
                f"{theirs[token]:,}, which is {shorten(other)} here. Leave out {named('tokenizer')}, "
                f"or put that token first in {named('add_tokens')}.",
                "after",
            )


def _same_bos(value: Any, stage: Stage, ours: Tokenizer) -> Any:
    """A stage's `doc_bos`, made explicit where it went by a tokenizer that does otherwise than ours."""
    if isinstance(value, dict):
        return {name: _same_bos(own, stage, ours) for name, own in value.items()}
    if value is not None or stage.record["tokenizer"]["sha256"] == ours.fingerprint:
        return value
    adds_bos = _tokenizer_of(stage).adds_bos
    return None if adds_bos == ours.adds_bos else adds_bos


def _text_options(
    recipe: DocumentRecipe, values: Mapping[str, Any], givers: Mapping[str, Stage | None]
) -> tuple[dict[str, Any], Any]:
    """The inherited BOS and EOS of the whole recipe, and its `mix` with those of single parts."""
    whole, mix = {}, recipe.mixing.mix and {k: dict(v) for k, v in recipe.mixing.mix.items()}
    for name in (name for name in _OF_TEXT if name in values):
        value = values[name]
        if not (isinstance(value, dict) or recipe.encoding.HAS_LABELS):
            whole[name] = value
            continue
        for part in _parts_lacking(name, recipe):
            if isinstance(value, dict) and part.name not in value:
                refuse(
                    f"The parts of {cast(Stage, givers[name]).label} differ in {named(name)}, so only "
                    "parts of the same names inherit it. Set it"
                    f"{f' in the part {part.name!r}' if part.name else ''}.",
                    "after",
                )
            mix[part.name][name] = value[part.name] if isinstance(value, dict) else value
    return whole, mix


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
    ours = _known_by(recipe.mixing.decontaminate, recipe)
    columns = recipe.mixing.decontaminate_columns
    for stage in stages:
        theirs = stage.record["recipe"]
        if not theirs.get("decontaminate"):
            continue
        files = zip(theirs["decontaminate"], _evaluation_data(stage), strict=True)
        less = [f"is not decontaminated against {f['name']}" for f, key in files if key not in ours]
        if columns and not set(theirs.get("decontaminate_columns") or [None]) <= set(columns):
            less.append(f"has fewer {named('decontaminate_columns')}")
        if recipe.mixing.decontaminate_ngram > theirs["decontaminate_ngram"]:
            less.append(f"has a longer {named('decontaminate_ngram')}")
        if less:
            warn(
                f"Unlike the earlier stage {stage.label}, this one {' and '.join(less)}, so it may "
                "train on what that skipped."
            )
