"""The recipe file that a build leaves in its folder, and that builds the same rows again."""

import functools
import os
import posixpath
from pathlib import Path
from typing import Any

import yaml

from tokpack.documents.part import Part
from tokpack.processors.flags import flag_values
from tokpack.processors.processor import name_of
from tokpack.recipes.composed import ComposedRecipe
from tokpack.recipes.file_values import JSON_EXPONENT, WRITTEN_HEAD
from tokpack.recipes.mixable import MixableRecipe
from tokpack.recipes.recipe import Recipe
from tokpack.sources.source import Source
from tokpack.storage.folder import Folder
from tokpack.storage.urls import as_path, shown

_LACKING = "# Only Python can give {}: pass it to tokpack.build beside this file.\n"


def recipe_text(recipe: Recipe, folder: Folder) -> str:
    """Every file is named, and never a glob. Paths are from `folder`, where it is a local one."""
    script = recipe.script_path and _from(folder, recipe.script_path)
    keys: dict[str, Any] = {"builder": script or recipe.BUILDER, **recipe.flag_values()}
    flags = flag_values(recipe.processors)
    # A name is no processor, so the file is refused without the real ones.
    keys |= {"processors": list(map(name_of, recipe.processors))} if flags is None else flags
    lacking = ["processors"] if flags is None else []
    for name, option, value in recipe.script_options:
        if option.can_spell(value):
            keys[name] = value
        else:
            lacking.append(name)
    if isinstance(recipe, ComposedRecipe):
        keys |= _reading_keys(recipe, folder)
        sources = [keys, *keys.get("mix", {}).values()]
        lacking += ["dataset"] * any(source.get("dataset") == "./DATASET" for source in sources)
    if not lacking:
        keys["fingerprint"] = recipe.identity.fingerprint[:16]
    # libyaml is ten times as fast on a long list of files, but refuses a name that is not UTF-8.
    is_plain = yaml.__with_libyaml__ and "\\ud" not in repr(keys)
    dumper: Any = type("Dumper", (yaml.CSafeDumper if is_plain else yaml.SafeDumper,), {})
    # So the text "1e3" gets quotes.
    dumper.add_implicit_resolver("tag:yaml.org,2002:float", JSON_EXPONENT, list("-0123456789"))
    text = yaml.dump(_plain(keys), Dumper=dumper, sort_keys=False, width=100)
    return WRITTEN_HEAD + "".join(map(_LACKING.format, lacking)) + text


def _reading_keys(recipe: ComposedRecipe, folder: Folder) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    given = recipe.encoding.tokenizer
    if not isinstance(given, str | os.PathLike) or not recipe.names_tokenizer:
        if given != recipe.loaded_tokenizer.name:
            keys["tokenizer"] = "tokenizer"  # The folder's copy.
    else:
        path = Path(given).expanduser()
        keys["tokenizer"] = _from(folder, path) if path.exists() else os.fspath(given)
    if recipe.input.filters:
        keys["filters"] = recipe.input.filters
    if not recipe.given_parts[0].name:
        keys |= _source_keys(recipe.given_parts[0], folder)
    elif isinstance(recipe, MixableRecipe):
        keys["mix"] = {}
        for part in recipe.given_parts:
            weight = part.options.recorded()
            options = part.input.recorded() | part.encoding.recorded() | weight
            own = {k: options[k] for k in recipe.ordering.mix[part.name] if k in options}
            keys["mix"][part.name] = own | _source_keys(part, folder)
    if others := recipe.other_inputs.sources:
        keys["decontaminate"] = _source_paths(others, folder)
    return keys


def _source_keys(part: Part, folder: Folder) -> dict[str, Any]:
    given, inputs = part.input, part.input.inputs
    if hub := inputs.hub:
        named = {f"dataset_{name}": hub[name] for name in ("config", "revision") if hub[name]}
        return {"dataset": hub["dataset"], **named}
    if given.dataset is not None:
        is_saved = isinstance(given.dataset, str | os.PathLike)
        return {"dataset": _from(folder, given.dataset) if is_saved else "./DATASET"}
    if given.data_files is None:
        return {}
    files = {split: _source_paths(found, folder) for split, found in inputs.splits.items()}
    return {"data_files": files} | ({"splits": None} if given.splits else {})


def _source_paths(sources: list[Source], folder: Folder) -> list[str]:
    way_to = functools.cache(functools.partial(_from, folder))  # Many files share a folder.

    def path(label: str) -> str:
        parent, name = posixpath.split(label)
        return label if "://" in label else posixpath.join(way_to(parent), name)

    return [path(shown(source.label)) for source in sources]


def _from(folder: Folder, path: str | os.PathLike[str]) -> str:
    if not folder.is_local:
        return Path(path).absolute().as_posix()
    relative = Path(os.path.relpath(path, Path(folder.url).resolve())).as_posix()
    return relative if relative.partition("/")[0] in (".", "..") else as_path(relative)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
