"""Stages whose rows are whole documents, so that a test can count what each one drew."""

from collections import Counter

from mixing.mixed import pieces

from support import folder_rows

WHOLE = {"packing": "none", "short_rows": "keep", "seq_len": 64}


def documents_in(folder, split="train"):
    return Counter(tuple(ids[:-1]) for ids in pieces(folder_rows(folder, split)))
