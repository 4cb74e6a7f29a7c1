"""The extra for WordPiece, as in BERT.

tokie cuts words into pieces as the reference does, but its Unicode tables are of another year. The
two disagree on whether some characters are dropped, punctuation or within a word. So a character
is tried on both when it is first met, and a text that holds one on which they differ is handed on.
"""

import re
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import orjson
import tokenizers
import tokie

from tokpack.tokenizing.backends.extras import Settings

# From 64 KiB on, tokie shares a text among threads, and may cut it inside a word.
_PIECE_CHARACTERS = 16_000
# tokie cleans a text that is all ASCII in another way than the rest.
_CONTEXTS = ("{}", "a{}a", "é{}")
_DIFFERS, _UNTRIED, _AGREES = range(3)


class Encoder:
    """An encoder of one text at a time, as a batch would start a thread for every core."""

    def __init__(self, definition: str, special_text: bool) -> None:
        settings = orjson.loads(definition)
        parsed = [t for t in settings["added_tokens"] if not (special_text and t["special"])]
        self._added = re.compile("|".join(re.escape(token["content"]) for token in parsed))
        settings["added_tokens"] = []
        self._tokenizer = _load(settings)
        self._characters = _Characters(settings)

    def __call__(self, text: str) -> np.ndarray:
        if self._added.pattern and self._added.search(text):
            raise ValueError("The text holds an added token.")
        ids = []
        for piece in _pieces(text):
            if not self._characters.agree(piece):
                raise ValueError("The text holds a character that tokie treats differently.")
            ids.append(_encode(self._tokenizer, piece))
        return ids[0] if len(ids) == 1 else np.concatenate(ids)


class _Characters:
    """Both libraries with a vocabulary of single characters, whose ids spell what each made of a text.

    The real vocabulary would hide a difference wherever both end in the unknown token.
    """

    def __init__(self, settings: Settings) -> None:
        model = settings["model"]
        # With "##ab" but no "##a", tokie drops a word's last "a", where the word should be unknown.
        starts = {token[2] for token in model["vocab"] if token.startswith("##") and token[2:]}
        self._may_be_dropped = {c for c in starts if f"##{c}" not in model["vocab"]}
        alphabet = sorted(set("".join(model["vocab"])) | set("aeé"))
        tokens = ["[UNK]", *alphabet, *(f"##{character}" for character in alphabet)]
        vocab = {token: index for index, token in enumerate(tokens)}
        spelling = {"vocab": vocab, "unk_token": "[UNK]", "max_input_chars_per_word": 100}
        settings = settings | {"model": model | spelling}
        self._fast = _load(settings)
        self._reference = tokenizers.Tokenizer.from_buffer(orjson.dumps(settings))
        self._strips_accents = settings["normalizer"]["lowercase"]
        self._verdicts = np.full(0x110000, _UNTRIED, np.int8)

    def agree(self, text: str) -> bool:
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        worst = self._verdicts.take(codes).min(initial=_AGREES)
        if worst != _UNTRIED:
            return worst == _AGREES
        for code in np.unique(codes[self._verdicts[codes] == _UNTRIED]).tolist():
            self._verdicts[code] = _AGREES if self._try(chr(code)) else _DIFFERS
        return self.agree(text)

    def _try(self, character: str) -> bool:
        kept = self._reference.normalizer.normalize_str(character)
        if self._may_be_dropped & set(kept) or (self._strips_accents and _may_be_reordered(kept)):
            return False
        return all(
            _encode(self._fast, text).tolist() == self._reference.encode(text).ids
            for text in (context.format(character) for context in _CONTEXTS)
        )


def _may_be_reordered(characters: str) -> bool:
    """Whether any are combining characters, which the two libraries may sort differently."""
    return any(unicodedata.combining(c) or unicodedata.category(c) == "Cn" for c in characters)


def _pieces(text: str) -> Iterator[str]:
    """Cut at spaces and line ends, which no word crosses."""
    start = 0
    while (end := start + _PIECE_CHARACTERS) < len(text):
        cut = max(text.rfind(" ", start, end), text.rfind("\n", start, end))
        if cut < 0:
            raise ValueError("The text has a long stretch without a space.")
        yield text[start:cut]
        start = cut + 1
    yield text[start:]


def _encode(tokenizer: tokie.Tokenizer, text: str) -> np.ndarray:
    ids, _ = tokenizer.encode_batch_flat([text], False)  # type: ignore[attr-defined]
    return ids.view(np.int32)


def _load(settings: Settings) -> tokie.Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_bytes(orjson.dumps(settings))
        return tokie.Tokenizer.from_json(str(path))
