"""Builds that see the corpus as a whole. `mix.py` has the steps."""
