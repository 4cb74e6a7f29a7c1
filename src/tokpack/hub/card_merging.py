"""Merge a folder's card into a repository's, so that edits on both sides are kept.

A push stores a copy of the folder's card in the repository, as the base of the next three-way merge.
The merge goes line by line. With diff3's hunks, an edited line of a table would freeze the figures
next to it.

The default config's text is as in the folder. Every other config has a section between two comments.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from tokpack.core.errors import shorten, warn
from tokpack.formats.locating import config_prefix
from tokpack.output.card import CARD, generated_block, join_card, split_card, with_config

_SECTION = re.compile(
    r"(^<!-- tokpack config [\w-]+ -->\n.*?^<!-- /tokpack config -->\n)", re.DOTALL | re.MULTILINE
)
_BLOCK_COMMENT = re.compile(r"^<!-- (tokpack \w+|/tokpack) -->\n", re.MULTILINE)
_CLOSING = "<!-- /tokpack config -->\n"


def merge_cards(
    base: str, on_hub: str, in_folder: str, provenance: Mapping[str, Any], config: str
) -> str:
    """Return the merged card. `base` and `on_hub` are empty if the repository lacks them."""
    base_keys, base_text = split_card(base if on_hub else "")
    hub_keys, hub_text = split_card(on_hub)
    keys, text = split_card(in_folder)
    metadata = _merge_keys(base_keys, hub_keys, keys)
    metadata = with_config(metadata, provenance, config, config_prefix(config))

    # Sections are at the odd indices. The folder has some too, if it was downloaded from the Hub.
    pieces = _SECTION.split(_with_newline(hub_text))
    base_text, text = (_SECTION.sub("", _with_newline(whole)) for whole in (base_text, text))
    generated = generated_block(text)
    if config == "default":
        index = next((i for i in range(0, len(pieces), 2) if _BLOCK_COMMENT.search(pieces[i])), 0)
        base_text = base_text or generated_block(pieces[index])
        pieces[index] = _merge_text(base_text, pieces[index], text, generated)
    else:
        opening = f"<!-- tokpack config {config} -->\n"
        if not any(piece.startswith(opening) for piece in pieces[1::2]):
            pieces[-1] += "\n" if hub_text.strip() else ""
            pieces.append(opening + _CLOSING)
        index = next(i for i in range(1, len(pieces), 2) if pieces[i].startswith(opening))
        old = pieces[index].removeprefix(opening).removesuffix(_CLOSING)
        base_text, text, generated = (_as_section(t, config) for t in (base_text, text, generated))
        pieces[index] = opening + _merge_text(base_text, old, text, generated) + _CLOSING
    return join_card(metadata, "".join(pieces))


def _with_newline(text: str) -> str:
    return text if text.endswith("\n") or not text else text + "\n"


def _as_section(text: str, config: str) -> str:
    text = _BLOCK_COMMENT.sub("", text)
    text = text.replace("load_dataset(PATH, ", f'load_dataset(PATH, "{config}", ')
    return f"# Config `{config}`\n\nIts files lie under `{config}/`.\n\n{text}"


def _merge_keys(
    base: Mapping[str, Any], on_hub: Mapping[str, Any], in_folder: Mapping[str, Any]
) -> dict[str, Any]:
    merged = dict(on_hub)
    for key in {**base, **in_folder}:
        old, theirs, ours = base.get(key), on_hub.get(key), in_folder.get(key)
        if key in ("configs", "dataset_info"):
            merged.setdefault(key, [])  # This keeps the order of keys. `with_config` fills it.
        elif ours in (old, theirs):
            continue
        elif theirs == old:
            merged[key] = ours
        elif isinstance(theirs, list) and isinstance(ours, list):
            old = old if isinstance(old, list) else []
            merged[key] = [item for item in theirs if item in ours or item not in old]
            merged[key] += [item for item in ours if item not in theirs and item not in old]
        else:
            warn(
                f"{CARD} has {key}: {shorten(theirs)} on the Hub and {shorten(ours)} in the "
                "folder. The Hub's is kept: edit it there to change it."
            )
    return {key: value for key, value in merged.items() if value is not None}


def _merge_text(base: str, on_hub: str, in_folder: str, generated: str) -> str:
    """Merge lines. In a conflict, an edit wins over generated text, and two edits are both kept."""
    if not on_hub.strip():
        return in_folder + on_hub
    lines = base.splitlines(keepends=True)
    added: dict[int, list[str]] = defaultdict(list)
    theirs = list(_changes(lines, on_hub))
    for old, new in theirs:
        added[old.start] += new
    removed_on_hub = {number for old, _ in theirs for number in old}
    removed, has_conflict = set(removed_on_hub), False
    for old, new in _changes(lines, in_folder):
        if (old, new) in theirs:
            continue
        conflicts = not removed_on_hub.isdisjoint(old or [old.start]) and (
            bool(old) or old.start - 1 in removed_on_hub
        )
        has_conflict |= conflicts
        removed.update(old)
        if conflicts and set(new) <= set(generated.splitlines(keepends=True)):
            continue
        there = added[old.start]
        if set(there) < set(new):
            added[old.start] = new
        elif not set(new) <= set(there):
            added[old.start] = there + new
    if has_conflict:
        warn(f"The same lines of {CARD} changed on the Hub and in the folder. Check its figures.")
    return "".join(
        "".join(added[number]) + ("" if number in removed else line)
        for number, line in enumerate([*lines, ""])
    )


def _changes(base: list[str], text: str) -> Iterator[tuple[range, list[str]]]:
    """Yield each changed range of `base` with its new lines, one line at a time where possible."""
    lines = text.splitlines(keepends=True)
    for kind, start, stop, first, last in SequenceMatcher(None, base, lines, False).get_opcodes():
        if kind == "replace" and stop - start == last - first:
            for number, line in enumerate(lines[first:last], start):
                yield range(number, number + 1), [line]
        elif kind != "equal":
            yield range(start, stop), lines[first:last]
