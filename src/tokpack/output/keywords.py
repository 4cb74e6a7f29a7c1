"""A resolved recipe as keywords again, for the card's command and the folder's recipe file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokpack.planning.corpus import Corpus
from tokpack.planning.resolved import Resolved
from tokpack.processors.flags import flag_values
from tokpack.processors.processor import name_of
from tokpack.processors.scaffold.schema import SCHEMA_FILE
from tokpack.recipes.chat import PackedChatRecipe
from tokpack.recipes.documents import INHERITED, DocumentRecipe
from tokpack.recipes.keywords import hub_keywords, keywords_of
from tokpack.recipes.parts import PartOptions
from tokpack.recipes.recipe import Recipe
from tokpack.sources.inputs import Input, InputOptions
from tokpack.storage.urls import shown

IN_MEMORY = "./DATASET"  # Stands for a dataset object, which only Python can give.


def all_keywords(resolved: Resolved) -> tuple[dict[str, Any], list[str]]:
    """The keywords that hold on any machine, and the names of those that only Python can give."""
    recipe, flags = resolved.recipe, flag_values(resolved.recipe.processors)
    values = keywords_of(resolved.record, recipe.declared(), _portable_options(resolved))
    values |= _against_other_defaults(recipe, values)
    # A name is no processor, so a recipe file is refused without the real ones.
    values |= {"processors": list(map(name_of, recipe.processors))} if flags is None else flags
    python_only = ["processors"] * (flags is None)
    if not (script := recipe.script):
        return values, python_only
    for name, option, value in script.options:
        if option.holds == "paths":  # Like a source, it is published by its last name.
            values[name] = Path(value).resolve().name
        elif option.can_spell(value):
            values[name] = value
    python_only += [name for name, _, _ in script.options if name not in values]
    return values, python_only + ["builder"] * (not script.path)


def locations(resolved: Resolved) -> dict[str, Any]:
    """The keywords that say where the recipe's files lie, with a `Path` or a `Source` for each."""
    script, corpus = resolved.recipe.script, resolved.content
    options = script.options if script else ()
    found: dict[str, Any] = {k: Path(v) for k, option, v in options if option.holds == "paths"}
    if not isinstance(corpus, Corpus):
        return found
    recipe, given = corpus.recipe, corpus.recipe.encoding.tokenizer
    if isinstance(given, str | os.PathLike) and "tokenizer" in recipe.given:
        path = Path(given).expanduser()
        found["tokenizer"] = path if path.exists() else os.fspath(given)
    elif given != corpus.tokenizer.name and not _inherits_tokenizer(corpus):
        found["tokenizer"] = "tokenizer"  # The folder has a copy.
    if recipe.mixing.mix:
        pairs = zip(recipe.parts, corpus.parts, strict=True)
        found["mix"] = {part.name: _part_keywords(given, part.input) for given, part in pairs}
    else:
        found |= _input_keywords(corpus.parts[0].input)
    paths = {location: Path(location).expanduser() for location in recipe.mixing.after}
    after = [path if path.exists() else shown(location) for location, path in paths.items()]
    others = {"decontaminate": corpus.evaluation_files, "after": after}
    return found | {name: value for name, value in others.items() if value}


def _portable_options(resolved: Resolved) -> dict[str, Any]:
    """The keywords that the record cannot give, by names that hold on any machine."""
    recipe, content = resolved.recipe, resolved.content
    values: dict[str, Any] = {"tokenizer": content.tokenizer.name} if content.tokenizer else {}
    if isinstance(content, Corpus) and content.recipe.input.data_files:  # noqa: SIM102
        if content.recipe.mixing.mix or not content.parts[0].input.given_files:
            # Each split's files are listed, which leaves nothing to choose.
            values["splits"] = None
    if isinstance(content, Corpus) and _inherits_tokenizer(content):
        del values["tokenizer"]
    if isinstance(content, Corpus) and content.recipe.mixing.after_state:
        values["after_state"] = content.recipe.mixing.after_state
    if isinstance(recipe, PackedChatRecipe):
        # The output folder holds copies of these two.
        if schema := recipe.scaffold.schema:
            values["schema"] = schema.name if schema.is_preset else SCHEMA_FILE
        if template := recipe.encoding.chat_template:
            copy = "tokenizer/chat_template.jinja"
            values["chat_template"] = copy if recipe.encoding.has_template else template
    return values


def _inherits_tokenizer(corpus: Corpus) -> bool:
    return bool(corpus.stages) and "tokenizer" not in corpus.recipe.given


def _against_other_defaults(recipe: Recipe, written: Mapping[str, Any]) -> dict[str, Any]:
    """The options at their defaults that must be written, since leaving them out gives other values."""
    if not isinstance(recipe, DocumentRecipe):
        return {}
    names = [name for name in INHERITED if name in recipe.given and recipe.mixing.after]
    names += ["packing"] * bool(recipe.chat_parts and recipe.HAS_DOCUMENTS)
    values = recipe.recorded()
    if not recipe.mixing.decontaminate:
        values["decontaminate"] = []
    return {name: values[name] for name in names if name in values and name not in written}


def _input_keywords(input: Input) -> dict[str, Any]:
    """The input's files one by one, since a glob could match another split's file or a later one."""
    given = input.options
    if input.hub:
        return hub_keywords(input.hub)
    if given.dataset is not None:
        is_saved = isinstance(given.dataset, str | os.PathLike)
        return {"dataset": Path(given.dataset) if is_saved else IN_MEMORY}
    if given.data_files is None:
        return {}
    if input.given_files:
        return {"data_files": input.given_files}
    return {"data_files": input.splits} | ({"splits": None} if given.splits else {})


def _part_keywords(part: PartOptions, input: Input) -> dict[str, Any]:
    """The keys that were given for a part, with their values as they were read."""
    recorded = part.input.recorded() | part.encoding.recorded() | part.options.recorded()
    return {
        name: recorded.get(name, getattr(part.encoding, name, value))
        for name, value in part.options.mix[part.name].items()
        if name in recorded or name not in InputOptions.declared()
    } | _input_keywords(input)
