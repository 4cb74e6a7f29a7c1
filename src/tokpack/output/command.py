"""The command that builds a recipe's rows again, for its card."""

from collections.abc import Mapping
from typing import Any

from tokpack.formats.provenance import PROVENANCE
from tokpack.output.keywords import all_keywords, locations
from tokpack.planning.resolved import Resolved
from tokpack.processors.flags import ProcessorFlags
from tokpack.recipes.files import RECIPE_FILE
from tokpack.recipes.keywords import hub_keywords, needs_file
from tokpack.sources.filters import as_filters
from tokpack.sources.source import Source
from tokpack.storage.urls import as_path

# A longer list of files would swamp the card, and pass what Windows lets a command hold.
_MOST_CHARACTERS = 20_000


def command(resolved: Resolved) -> tuple[list[str], list[str]]:
    """The command's words, and what it leaves out for want of a flag."""
    recipe = resolved.recipe
    declared = recipe.declared() | ProcessorFlags.declared()
    declared |= {name: option for name, option, _ in recipe.script.options} if recipe.script else {}
    values, python_only = all_keywords(resolved)
    python_only = values.pop("processors", []) + [n for n in python_only if n != "processors"]

    def words(keywords: Mapping[str, Any]) -> list[str]:
        return [word for name, value in keywords.items() for word in declared[name].words(value)]

    if needs_file(resolved.record, declared):
        return ["tokpack", "build", RECIPE_FILE, "--out", "OUT"], python_only
    if not recipe.IS_BUILDER:
        flags = words(recipe.among(values))
        return ["tokpack", recipe.BUILDER, "CACHE", *flags, "--out", "OUT"], python_only
    if "filters" in values:
        values["filters"], *alternatives = as_filters(values["filters"])
        if alternatives:
            del values["filters"]
            python_only.append("filters")
    paths, sources = locations(resolved), resolved.content.sources
    # Files that share no folder are published by their last names, which may be the same.
    has_namesakes = len({s.name for s in sources}) < len({s.label for s in sources})
    python_only += ["data_files"] * has_namesakes
    if hub := sources.hub:
        source = words(hub_keywords(hub))
    elif "dataset" in paths:
        source = ["--dataset", "DATASET"]
    else:
        source = ["INPUT"] if has_namesakes else _file_words(paths.get("data_files", {}))
    flags = words(values)
    # A dataset object gets another fingerprint once it is saved.
    if "DATASET" not in source and not python_only:
        flags += ["--fingerprint", resolved.identity.fingerprint[:16]]
    builder = recipe.script.name if recipe.script else recipe.BUILDER
    return ["tokpack", "build", builder, *source, *flags, "--out", "OUT"], python_only


def _file_words(splits: Mapping[str, list[Source]]) -> list[str]:
    words: list[str] = []
    for split, sources in splits.items():
        paths = [as_path(source.name) for source in sources]
        is_plain = split == "train" and not words
        words += paths if is_plain else [w for p in paths for w in ("--split", f"{split}={p}")]
    return words if len("".join(words)) <= _MOST_CHARACTERS else ["--sources", PROVENANCE]
