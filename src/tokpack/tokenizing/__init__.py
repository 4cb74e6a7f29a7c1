"""Texts in, ids out. This private stage loads tokenizers and runs them on their fastest backend."""
