"""From a builder's name, a script or a recipe file, and keywords, to a recipe."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tokpack.core.errors import TokpackError, as_keys, named, refuse, suggestion
from tokpack.core.options import Option, Options
from tokpack.output.options import OutputOptions
from tokpack.processors.flags import ProcessorFlags, with_processors
from tokpack.recipes.files import RecipeFile, is_recipe_file
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.registry import RECIPES

Builder = str | os.PathLike[str] | type  # A name, a script, a recipe file or a class.
Run = TypeVar("Run", bound=Options)
_OF_ACCESS = {"token", "storage_options", "token_cache"}  # These change no row.


class Found(NamedTuple):
    """What a builder's name or script stands for."""

    recipe_class: type[Recipe]
    make: Callable[[dict[str, Any]], Recipe]  # Makes the recipe from keywords.
    summary: str
    script_options: dict[str, Option]
    preset: frozenset[str] = frozenset()  # The options that its class or a config has values for.
    names_splits: bool = False


@contextmanager
def with_recipe_file(
    builder: Builder, keywords: Mapping[str, Any], run: type[Options]
) -> Iterator[tuple[Builder, dict[str, Any]]]:
    """A file's builder, and its keywords under the given ones. Any other builder passes as it is.

    Of the file's options for the output, only those of `run` are kept.
    """
    if not (isinstance(builder, str | os.PathLike) and is_recipe_file(builder)):
        yield builder, dict(keywords)
        return
    file = RecipeFile(builder)
    with file.with_line_numbers():
        found = find_recipe(file.builder)
        declared = found.recipe_class.declared() | found.script_options
        row_options = {*declared, *ProcessorFlags.declared()} - _OF_ACCESS
        unused = OutputOptions.declared().keys() - {*run.declared(), *declared, *keywords}
        declared |= ProcessorFlags.declared() | OutputOptions.declared()
        # What the caller gave keeps the caller's name. So does advice on how to run.
        with as_keys({*row_options, *file.names} - {*keywords}):
            yield file.builder, file.overridden(keywords, declared, row_options, unused)


@contextmanager
def opened(
    builder: Builder, data_files: Any, keywords: Mapping[str, Any], run: type[Run]
) -> Iterator[tuple[Recipe, Run]]:
    """The recipe, and the options that say how to run it."""
    keywords = {**keywords, **({} if data_files is None else {"data_files": data_files})}
    with with_recipe_file(builder, keywords, run) as (name, merged):
        found = find_recipe(name)
        others = [*found.script_options, *ProcessorFlags.declared()]
        if "config_name" in merged:  # As the class itself takes it.
            merged["name"] = merged.pop("config_name")
        options, own = separate_options(merged, run, found.recipe_class, others)
        yield found.make(own), options


def open_recipe(path: Path, keywords: Mapping[str, Any]) -> Recipe:
    """The recipe of an earlier stage, with those of `keywords` that its builder has."""
    if not is_recipe_file(path):
        raise TokpackError("It is neither a built folder nor a YAML or JSON recipe file.")
    known = {
        *find_recipe(RecipeFile(path).builder).recipe_class.declared(),
        *ProcessorFlags.declared(),
    }
    own = {name: value for name, value in keywords.items() if name in known}
    with opened(path, None, own, Options) as (recipe, _):
        return recipe


def separate_options(
    keywords: Mapping[str, Any],
    run: type[Run],
    recipe_class: type[Recipe],
    others: Iterable[str] = (),
) -> tuple[Run, dict[str, Any]]:
    """Sort keywords into the run's and the recipe's. `storage_options` may go to both."""
    of_recipe = [*recipe_class.declared(), *others]
    ours = {k: v for k, v in keywords.items() if k in run.declared() or k not in of_recipe}
    own = {k: keywords[k] for k in of_recipe if k in keywords}
    return run.from_keywords(ours, also_known=of_recipe), own


def find_recipe(builder: Builder) -> Found:
    if isinstance(builder, str | os.PathLike) and (known := RECIPES.get(os.fspath(builder))):
        return Found(
            known, lambda own: known.from_keywords(with_processors(own)), _summary(known), {}
        )
    # Only a script needs `datasets`, which takes a second to import.
    from tokpack.hf.attributes import has_recipe, names_splits, preset_names
    from tokpack.hf.scripts import find_script, recipe_of, script_options

    found: Any = find_script(builder)
    if found is None:
        refuse(f"There is no builder {builder!r}. {suggestion(str(builder), RECIPES)}", "builder")
    title = builder.__name__ if isinstance(builder, type) else builder
    if not has_recipe(found):
        raise TokpackError(
            f"{title} does not extend a tokpack builder, so it has no ledger to build with. "
            "Load it with tokpack.load_dataset, or subclass tokpack.builders.PackedText."
        )
    own, required = script_options(found)
    taken = {*found.RECIPE.declared(), *OutputOptions.declared(), *ProcessorFlags.declared()}
    own = {name: option for name, option in own.items() if name not in taken}

    def make(keywords: dict[str, Any]) -> Recipe:
        if lacking := [name for name in required if name in own and name not in keywords]:
            raise TokpackError(f"{title} has no default for {named(lacking[0])}. Give it.")
        return recipe_of(found, own, keywords, is_loaded=builder is not found)

    return Found(found.RECIPE, make, _summary(found), own, preset_names(found), names_splits(found))


def _summary(cls: type) -> str:
    return (inspect.getdoc(cls) or "").partition("\n")[0]
