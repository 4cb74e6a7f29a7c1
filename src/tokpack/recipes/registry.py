"""The recipes, by their builders' names."""

from tokpack.recipes.chat import PackedChatRecipe
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.synthetic import SyntheticRecipe
from tokpack.recipes.text import OpenWebTextRecipe, PackedTextRecipe

RECIPES: dict[str, type[Recipe]] = {
    recipe.BUILDER: recipe
    for recipe in (OpenWebTextRecipe, PackedTextRecipe, PackedChatRecipe, SyntheticRecipe)
}
