"""The recipe file that a build leaves in its folder, and that builds the same rows again."""

import functools
import os
import posixpath
from pathlib import Path
from typing import Any

import yaml

from tokpack.output.keywords import IN_MEMORY, all_keywords, locations
from tokpack.planning.resolved import Resolved
from tokpack.recipes.file_values import JSON_EXPONENT
from tokpack.recipes.files import GENERATED_HEADER
from tokpack.sources.source import Source
from tokpack.storage.folder import Folder
from tokpack.storage.urls import as_path, shown

_LACKING = "# Only Python can give {}: pass it to tokpack.build beside this file.\n"


def recipe_text(resolved: Resolved, folder: Folder) -> str:
    """The text of the recipe file, with paths relative to `folder` if that is a local one."""
    values, lacking = all_keywords(resolved)
    builder: str | Path = resolved.recipe.BUILDER
    if script := resolved.recipe.script:
        builder = Path(script.path) if script.path else script.name
    keys = _plain({"builder": builder, **values, **locations(resolved)}, folder)
    inputs = [keys, *keys.get("mix", {}).values()]
    lacking += ["dataset"] * any(input.get("dataset") == IN_MEMORY for input in inputs)
    if not lacking:
        keys["fingerprint"] = resolved.identity.fingerprint[:16]
    # libyaml is ten times as fast on a long list of files, but refuses a name that is not UTF-8.
    is_plain = yaml.__with_libyaml__ and "\\ud" not in repr(keys)
    dumper: Any = type("Dumper", (yaml.CSafeDumper if is_plain else yaml.SafeDumper,), {})
    # So the text "1e3" gets quotes.
    dumper.add_implicit_resolver("tag:yaml.org,2002:float", JSON_EXPONENT, list("-0123456789"))
    text = yaml.dump(keys, Dumper=dumper, sort_keys=False, width=100)
    return GENERATED_HEADER + "".join(map(_LACKING.format, lacking)) + text


def _plain(keywords: dict[str, Any], folder: Folder) -> Any:
    """The keywords as lists, dicts and scalars, with the path from `folder` to each `Path` and `Source`."""
    way_to = functools.cache(functools.partial(_from, folder))  # Many files share a folder.

    def plain(value: Any) -> Any:
        if isinstance(value, Source):
            parent, name = posixpath.split(label := shown(value.label))
            return label if "://" in label else posixpath.join(way_to(parent), name)
        if isinstance(value, Path):
            return way_to(value)
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return plain(keywords)


def _from(folder: Folder, path: str | os.PathLike[str]) -> str:
    if not folder.is_local:
        return Path(path).absolute().as_posix()
    relative = Path(os.path.relpath(path, Path(folder.url).resolve())).as_posix()
    return relative if relative.partition("/")[0] in (".", "..") else as_path(relative)
