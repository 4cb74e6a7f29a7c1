"""Recipes compose the layers below into all that changes a dataset's rows."""
