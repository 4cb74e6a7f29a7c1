"""A recipe as keywords again, for the card's command, the folder's recipe file, and `verify`.

A recorded option comes back from the record, by its declaration. For any other the record holds
only a hash or a description, so a stand-in is needed: a name, a copy, or the place of a file.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokpack.core.options import Option, off_defaults
from tokpack.mixing.parts import MixPart
from tokpack.processors.flags import flag_values
from tokpack.processors.processor import name_of
from tokpack.recipes.recipe import Recipe
from tokpack.sources.inputs import InputOptions

IN_MEMORY = "./DATASET"  # Stands for a dataset object, which only Python can give.


def keywords_of(
    record: Mapping[str, Any], declared: Mapping[str, Option], stand_ins: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that are off their defaults. `record` may be the provenance of any release."""
    described = {"processors", *(name for name, option in declared.items() if not option.recorded)}
    recorded = {name: value for name, value in record["recipe"].items() if name not in described}
    return off_defaults({**recorded, **stand_ins}, declared)


def needs_file(record: Mapping[str, Any], declared: Mapping[str, Option]) -> bool:
    """Whether it has several sets of files. Only a recipe file can say where each lies."""
    holds = {declared[name].holds for name in record["recipe"] if name in declared}
    return bool(holds & {"paths", "parts"})


def all_keywords(recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    """With those of its processors and its script, and the names that only Python can give."""
    flags = flag_values(recipe.processors)
    values = keywords_of(recipe.record, recipe.declared(), recipe.stand_ins())
    # A name is no processor, so a recipe file is refused without the real ones.
    values |= {"processors": list(map(name_of, recipe.processors))} if flags is None else flags
    for name, option, value in recipe.script_options:
        if option.holds == "paths":  # Like a source, it is published by its last name.
            values[name] = Path(value).resolve().name
        elif option.can_spell(value):
            values[name] = value
    python_only = [name for name, _, _ in recipe.script_options if name not in values]
    python_only += ["builder"] * bool(recipe.script and not recipe.script_path)
    return values, ["processors"] * (flags is None) + python_only


def hub_keywords(hub: Mapping[str, Any]) -> dict[str, Any]:
    named = {f"dataset_{name}": hub[name] for name in ("config", "revision") if hub[name]}
    return {"dataset": hub["dataset"], **named}


def input_keywords(given: InputOptions) -> dict[str, Any]:
    """Never a glob, which could match a file of another split, or one that is added later."""
    if hub := given.inputs.hub:
        return hub_keywords(hub)
    if given.dataset is not None:
        is_saved = isinstance(given.dataset, str | os.PathLike)
        return {"dataset": Path(given.dataset) if is_saved else IN_MEMORY}
    if given.data_files is None:
        return {}
    if given.inputs.given_files:
        return {"data_files": given.inputs.given_files}
    return {"data_files": given.inputs.splits} | ({"splits": None} if given.splits else {})


def part_keywords(part: MixPart, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that were `given` for it, with their values as they were read."""
    recorded = part.input.recorded() | part.encoding.recorded() | part.options.recorded()
    return {
        name: recorded.get(name, getattr(part.encoding, name, value))
        for name, value in given.items()
        if name in recorded or name not in InputOptions.declared()
    } | input_keywords(part.input)
