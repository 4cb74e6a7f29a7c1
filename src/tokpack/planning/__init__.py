"""From a recipe to a plan: find and load what it names, then divide the work into units."""
