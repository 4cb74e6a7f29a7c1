"""The command that builds a recipe's rows again, for its card."""

from tokpack.formats.provenance import PROVENANCE
from tokpack.processors.flags import ProcessorFlags, flag_values
from tokpack.processors.processor import name_of
from tokpack.recipes.composed import ComposedRecipe
from tokpack.recipes.export import Export
from tokpack.recipes.files import RECIPE_FILE
from tokpack.recipes.recipe import Recipe
from tokpack.storage.urls import as_path

# A longer list of files would swamp the card, and pass what Windows lets a command hold.
_MOST_CHARACTERS = 20_000


def command(recipe: Recipe) -> list[str]:
    if _needs_file(recipe):
        return ["tokpack", "build", RECIPE_FILE, "--out", "OUT"]
    flags = recipe.words(recipe.flag_values())
    flags += ProcessorFlags.words(flag_values(recipe.processors) or {})
    for _, option, value in recipe.script_options:
        flags += option.words(value) if option.can_spell(value) else []
    if isinstance(recipe, Export):
        return ["tokpack", "export", "CACHE", *flags, "--out", "OUT"]
    source = _input_words(recipe) if isinstance(recipe, ComposedRecipe) else []
    # A dataset object gets another fingerprint once it is saved.
    if "DATASET" not in source and not python_only(recipe):
        flags += ["--fingerprint", recipe.identity.fingerprint[:16]]
    builder = recipe.script["name"] if recipe.script else recipe.BUILDER
    return ["tokpack", "build", builder, *source, *flags, "--out", "OUT"]


def python_only(recipe: Recipe) -> list[str]:
    """What the command leaves out, since it has no flag."""
    names = list(map(name_of, recipe.processors)) if flag_values(recipe.processors) is None else []
    names += [name for name, option, value in recipe.script_options if not option.can_spell(value)]
    if isinstance(recipe, ComposedRecipe) and not _needs_file(recipe):
        lacking = {"filters": len(recipe.input.filters) > 1, "data_files": _has_namesakes(recipe)}
        names += filter(lacking.get, lacking)
    return names


def _needs_file(recipe: Recipe) -> bool:
    """These have several sets of files, each named from a folder of its own."""
    return bool({"mix", "decontaminate"} & recipe.record["recipe"].keys())


def _input_words(recipe: ComposedRecipe) -> list[str]:
    if hub := recipe.inputs.hub:
        named = {f"dataset_{name}": hub[name] for name in ("config", "revision") if hub[name]}
        return recipe.words({"dataset": hub["dataset"], **named})
    if recipe.input.dataset is not None:
        return ["--dataset", "DATASET"]
    if recipe.input.data_files is None:
        return []
    if _has_namesakes(recipe):
        return ["INPUT"]
    # Never a glob, which could match a file of another split, or one that is added later.
    words: list[str] = []
    for split, sources in recipe.inputs.splits.items():
        paths = [as_path(source.name) for source in sources]
        is_plain = split == "train" and not words
        words += paths if is_plain else [w for p in paths for w in ("--split", f"{split}={p}")]
    return words if len("".join(words)) <= _MOST_CHARACTERS else ["--sources", PROVENANCE]


def _has_namesakes(recipe: Recipe) -> bool:
    """Files that share no folder are published by their last names, which may be the same."""
    sources = recipe.inputs.sources
    return len({source.name for source in sources}) < len({source.label for source in sources})
