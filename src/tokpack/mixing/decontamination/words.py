"""Texts as words, in a form that case, punctuation, wrapping and the tokenizer do not change.

    "Isn't it 3.5\\nMILES?"   isnt | it | 35 | miles
    "有3个 apples"            有 | 3 | 个 | apples

Text is put in NFKC and case-folded, and keeps only letters, digits, marks and white space. A batch is
one buffer throughout. Only what is not ASCII goes through Python's Unicode tables, in one call.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.ragged import Ragged, cut_runs, offsets_of

# Each character of a script with no spaces is a word, but says less than one. In twelfths of a word:
WORD = 12
_WEIGHTS = {
    # Han and kana.
    8: [(0x3005, 0x3007), (0x3021, 0x3029), (0x3038, 0x30FF), (0x31F0, 0x31FF), (0x3400, 0x9FFF),
        (0xF900, 0xFAFF), (0x1AFF0, 0x1B16F), (0x20000, 0x3FFFF)],
    # Thai, Lao, Burmese and Khmer.
    3: [(0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0xA9E0, 0xA9FF), (0xAA60, 0xAA7F)],
}  # fmt: skip
# UTF-8 never holds these bytes. One is a word between texts, and one ends a run that is not ASCII.
BREAK, _END = 0xFE, 0xFF
_SPACE = ord(" ")
_ASCII = [chr(code) for code in range(128)]
_FOLDED = "".join(" " if c.isspace() else c.lower() for c in _ASCII).encode() + bytes(
    range(128, 256)
)
_DELETED = bytes([*(ord(c) for c in _ASCII if not (c.isalnum() or c.isspace())), _END])
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class _Characters(dict[int, str]):
    """What `str.translate` makes of each, worked out when it is first met."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            character = " " * character.isspace()
        elif any(low <= code <= high for ranges in _WEIGHTS.values() for low, high in ranges):
            character = f" {character} "
        return self.setdefault(code, character)


_CHARACTERS = _Characters({0xDC00 + byte: chr(0xDC00 + byte) for byte in (BREAK, _END)})


@dataclass(frozen=True)
class Words:
    """Those of several texts, with the word `BREAK` after each text."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        encoded = [text.encode(errors="ignore") for text in texts]
        # Spaces before and after let every word be read eight bytes at a time.
        joined = b" " + bytes([_SPACE, BREAK, _SPACE]).join([*encoded, b" " * 8])
        folded = _with_unicode_folded(np.frombuffer(joined, np.uint8)).tobytes()
        data = np.frombuffer(folded.translate(_FOLDED, _DELETED), np.uint8)
        edges = _edges(data != _SPACE)
        return cls(data, edges[0::2], edges[1::2] - edges[0::2])

    def hashes(self) -> np.ndarray:
        """A word of up to eight bytes is its own hash."""
        eights = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))
        hashes = eights[self.starts] & _FIRST_BYTES.take(self.lengths, mode="clip")
        if len(long := np.flatnonzero(self.lengths > 8)):
            owners, shifts, sizes = cut_runs(self.lengths[long], 8)
            pieces = eights[self.starts[long][owners] + shifts] & _FIRST_BYTES[sizes]
            pieces = stirred(stirred(pieces) + shifts.view(np.uint64))
            hashes[long] = np.add.reduceat(pieces, np.flatnonzero(shifts == 0))
        return hashes

    def weights(self) -> np.ndarray:
        weights = np.full(len(self.starts), WORD, np.uint8)
        wide = np.flatnonzero((self.data[self.starts] >= 0xE0) & (self.data[self.starts] != BREAK))
        words = self._strings().take(wide)
        for weight, ranges in _WEIGHTS.items():
            pattern = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges)
            weights[wide[np.array(pc.match_substring_regex(words, f"^[{pattern}]"))]] = weight
        return weights

    def are_numbers(self) -> np.ndarray:
        return np.array(pc.utf8_is_decimal(self._strings()))

    def spelled(self) -> list[str]:
        return self._strings().to_pylist()

    def _strings(self) -> pa.Array:
        data = self.data.tobytes().translate(bytes(range(BREAK)) + b"||", b" ")
        buffers = [None, pa.py_buffer(offsets_of(self.lengths)), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_string(), len(self.lengths), buffers)


def stirred(numbers: np.ndarray) -> np.ndarray:
    """Every bit moves many others, and no two numbers give the same."""
    numbers = (numbers ^ numbers >> _HALF) * _ODD
    return numbers ^ numbers >> _HALF


def _with_unicode_folded(data: np.ndarray) -> np.ndarray:
    is_unicode = data >= 0x80
    is_unicode[1:-1] |= is_unicode[2:].copy()  # An accent combines with the letter before it.
    runs = Ragged(data, np.concatenate([[0], _edges(is_unicode), [len(data)]]))
    odd = np.arange(1, len(runs), 2)
    text = runs.take(odd).extend(0, 0, 1, _END).values.tobytes().decode(errors="surrogateescape")
    text = unicodedata.normalize("NFKC", text).casefold().translate(_CHARACTERS)
    folded = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
    order = np.arange(len(runs))
    order[odd] = len(runs) + np.arange(len(odd))
    ends = np.append(0, np.flatnonzero(folded == _END) + 1)
    return Ragged.concat([runs, Ragged(folded, ends)]).take(order).values


def _edges(mask: np.ndarray) -> np.ndarray:
    """Where each run of True starts, and where it stops. Both ends of `mask` are False."""
    return np.flatnonzero(mask[1:] != mask[:-1]) + 1
