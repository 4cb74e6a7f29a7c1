"""The splits that the names in a folder stand for, by the rule of `datasets`.

    data/extra-00000-of-00002.parquet    any split, as `push_to_hub` names its shards
    en/dev/a.jsonl                       else a word in the name of a folder
    wiki.valid.txt                       else a word in the name of the file

The first of these that fits any file decides for all. Asking `datasets` would take a second to import.
"""

import re

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARD = re.compile(r"data/([^/]*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_IN_FOLDER = r"(^|[-._ 0-9/])({})([-._ 0-9][^/]*)?/"
_IN_FILE = r"(^|[-._ 0-9/])({})[-._ 0-9][^/]*$"


def splits_by_name(names: list[str]) -> dict[str, list[str]] | None:
    """The paths by split, or None unless each is in exactly one split, and some are in train."""
    splits = _shards(names) or _matching(names, _IN_FOLDER) or _matching(names, _IN_FILE)
    assigned = [name for found in splits.values() for name in found]
    return splits if "train" in splits and sorted(assigned) == sorted(names) else None


def named_as_held_out(names: list[str]) -> list[str]:
    words = f"{_WORDS['validation']}|{_WORDS['test']}"
    pattern = re.compile(f"{_IN_FOLDER}|{_IN_FILE}".format(words, words), re.IGNORECASE)
    return list(filter(pattern.search, names))


def _shards(names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {split: [] for split in _WORDS}
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        splits.setdefault(shard[1], []).append(shard[0])
    return {split: found for split, found in splits.items() if found}


def _matching(names: list[str], rule: str) -> dict[str, list[str]]:
    patterns = {split: re.compile(rule.format(words)) for split, words in _WORDS.items()}
    splits = {split: list(filter(pattern.search, names)) for split, pattern in patterns.items()}
    return {split: found for split, found in splits.items() if found}
