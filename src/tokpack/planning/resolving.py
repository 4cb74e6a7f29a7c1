"""Find and load what a recipe names. No record is tokenized."""

import functools
from dataclasses import replace

from tokpack.planning.corpus_loading import load_corpus
from tokpack.planning.cut_inputs import check_forms
from tokpack.planning.export import resolve_export
from tokpack.planning.resolved import OpenRecipe, Resolved
from tokpack.planning.stage import Stage
from tokpack.planning.synthetic import MockRows
from tokpack.recipes.documents import DocumentRecipe
from tokpack.recipes.export import Export
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.synthetic import SyntheticRecipe


def resolve(recipe: Recipe, open_recipe: OpenRecipe) -> Resolved:
    if isinstance(recipe, SyntheticRecipe):
        return Resolved.of(recipe, MockRows.of(recipe))
    if isinstance(recipe, Export):
        return resolve_export(recipe)
    assert isinstance(recipe, DocumentRecipe)
    if not recipe.mixing.after:
        return Resolved.of(recipe, load_corpus(recipe, ()))
    recipe, stages = _after_stages(recipe, open_recipe)
    resolved = Resolved.of(recipe, load_corpus(recipe, stages))
    check_forms(resolved.record, stages)
    return resolved


def _after_stages(
    recipe: DocumentRecipe, open_recipe: OpenRecipe
) -> tuple[DocumentRecipe, list[Stage]]:
    """The recipe with what it inherits and with its state as a value, and all its earlier stages."""
    # These import the Hub's client, which a build that follows no stage does without.
    from tokpack.planning.inheritance import inherit
    from tokpack.planning.stages import Opener, open_stages
    from tokpack.planning.stopping import read_state, with_stops

    input, mixing = recipe.input, recipe.mixing
    access = {"token": input.token, "storage_options": input.storage_options}
    access = {
        k: v for k, v in (access | {"token_cache": mixing.token_cache}).items() if v is not None
    }
    opener = Opener(open_recipe, functools.partial(resolve, open_recipe=open_recipe), access)
    given, stages = open_stages(recipe, opener)
    if mixing.after_state is not None:
        state = read_state(mixing.after_state, input.storage_options)
        recipe = replace(recipe, ordering=replace(mixing, after_state=state))
    stages = with_stops(stages, given, recipe.mixing.after_state)
    return inherit(recipe, stages), stages
