"""Which tokens are written in some Unicode scripts."""

import codecs
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from tokpack.core.errors import TokpackError, shorten
from tokpack.core.options import strings
from tokpack.tokenizing.token_bytes import token_table
from tokpack.tokenizing.tokenizer import Tokenizer, tokens_of

# Digits, spaces, punctuation and combining marks, which text in any script needs.
_SHARED = ("Common", "Inherited")


def script_names(value: Any) -> tuple[str, ...]:
    """One name or several, or the command line's lists with commas."""
    names = tuple(name.strip() for item in strings(value) for name in item.split(","))
    for name in names:
        if not _is_script(name):
            raise TokpackError(
                f"{shorten(name)} is no Unicode script. Name the script and not the language: "
                "Latin, Cyrillic, Greek, Arabic, Devanagari, Han, Hiragana, Katakana, Hangul and so on."
            )
    return names


def in_scripts(tokenizer: Tokenizer, names: Sequence[str], size: int) -> np.ndarray:
    """For each id below `size`, whether its token can occur in a text in these scripts."""
    run = regex.compile(f"[{''.join(map(_property, [*names, *_SHARED]))}]*")
    allowed = "".join(run.findall("".join(map(chr, range(sys.maxunicode + 1)))))
    # A token may end inside a character, which then must be able to become an allowed one.
    starts = {data[:n] for data in map(str.encode, allowed) for n in range(len(data))}
    is_allowed = np.zeros(size, bool)
    for token_id, data in enumerate(_token_bytes(tokenizer)[:size]):
        text, used = codecs.utf_8_decode(data, "ignore", False)
        is_allowed[token_id] = data[used:] in starts and run.fullmatch(text) is not None
    return is_allowed


def _token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    try:
        return [spelled.tobytes() for spelled in token_table(tokenizer)]
    except TokpackError:  # A word or word piece is its own text.
        return [(token or "").encode() for token in tokens_of(tokenizer)]


def _is_script(name: str) -> bool:
    try:
        # Unknown is what Unicode calls the code points that are no characters.
        return name.replace("_", "").isalpha() and not regex.match(_property(name), "\ud800")
    except regex.error:
        return False


def _property(name: str) -> str:
    return rf"\p{{Script={name}}}"
