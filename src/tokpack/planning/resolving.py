"""Find and load what a recipe names. No record is tokenized."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokpack.planning.corpus_loading import load_corpus
from tokpack.planning.export import resolve_export
from tokpack.planning.resolved import Resolved
from tokpack.planning.stages import open_stages
from tokpack.planning.synthetic import MockRows
from tokpack.recipes.documents import DocumentRecipe
from tokpack.recipes.export import Export
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.synthetic import SyntheticRecipe

# From an earlier stage's recipe file and keywords to its recipe. Only `hf` can load a script.
OpenRecipe = Callable[[Path, Mapping[str, Any]], Recipe]


def resolve(recipe: Recipe, open_recipe: OpenRecipe) -> Resolved:
    if isinstance(recipe, SyntheticRecipe):
        return Resolved.of(recipe, MockRows.of(recipe))
    if isinstance(recipe, Export):
        return resolve_export(recipe)
    assert isinstance(recipe, DocumentRecipe)
    stages = open_stages(recipe, lambda *given: resolve(open_recipe(*given), open_recipe))
    return Resolved.of(recipe, load_corpus(recipe, stages))
