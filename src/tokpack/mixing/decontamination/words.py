"""Texts as words, in a form that case, spacing, markup and the tokenizer do not change.

    "Isn't it 3.5\\nMILES?"   isnt | it | 35 | miles
    "<p>f(a+b)</p>"          p | f | a | b | p
    "有3个 apples"            有 | 3 | 个 | apples

Text is put in NFKC and case-folded. Whatever is no letter, digit or mark parts words, but for an invisible
character, an apostrophe between letters, and a comma or a dot between digits, which are deleted. A batch
is one buffer throughout. Only what is not ASCII is decoded, and only what NFKC may change is normalized.
"""

import sys
import unicodedata
from collections.abc import Callable, Sequence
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
# Unicode's Default_Ignorable_Code_Point, which `unicodedata` does not tell.
_IGNORABLE = [
    (0x00AD, 0x00AD), (0x034F, 0x034F), (0x061C, 0x061C), (0x115F, 0x1160), (0x17B4, 0x17B5),
    (0x180B, 0x180F), (0x200B, 0x200F), (0x202A, 0x202E), (0x2060, 0x206F), (0x3164, 0x3164),
    (0xFE00, 0xFE0F), (0xFEFF, 0xFEFF), (0xFFA0, 0xFFA0), (0xFFF0, 0xFFF8), (0x1BCA0, 0x1BCA3),
    (0x1D173, 0x1D17A), (0xE0000, 0xE0FFF),
]  # fmt: skip
# UTF-8 never holds these bytes. The first two stand for what may join words until that is decided. A
# `_DIGIT` is on each side of one that is not ASCII, and is deleted with those that join. `BREAK` is a word
# between texts, and `_END` ends a run that is not ASCII.
_APOSTROPHE, _POINT, _DIGIT, BREAK, _END = range(0xFB, 0x100)
_ESCAPED = 0xDC00  # Decoding adds it to those bytes. Such a surrogate is in no text.
_SPACE = ord(" ")
_BETWEEN = bytes([_SPACE, BREAK, _SPACE])
# What becomes of a character, and how many it then takes.
_BLANK, _KEPT, _ALONE, _OTHER_DIGIT = range(4)
_WIDTHS = np.array([1, 1, 3, 3])
_JOINERS = dict.fromkeys(b"'`", _APOSTROPHE) | dict.fromkeys(b",.", _POINT)
_FOLDED = bytes(
    [ord(chr(c).lower()) if chr(c).isalnum() else _JOINERS.get(c, _SPACE) for c in range(128)]
    + list(range(128, 256))
)
# For each folded byte, the joiner that is deleted between two of its kind.
_JOINED_BY = np.zeros(256, np.uint8)
_JOINED_BY[[*range(ord("a"), ord("z") + 1), *range(0x80, _APOSTROPHE)]] = _APOSTROPHE
_JOINED_BY[[*b"0123456789", _DIGIT]] = _POINT
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class _Table:
    """A small number for each character, worked out when that is first met."""

    def __init__(self, value_of: Callable[[str], int]) -> None:
        self._value_of, self._values = value_of, np.zeros(sys.maxunicode + 1, np.uint8)

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        if not (values := self._values.take(codes)).all():
            for code in np.unique(codes[values == 0]).tolist():
                self._values[code] = self._value_of(chr(code)) + 1
            values = self._values.take(codes)
        return values - 1


@_Table
def _may_change(character: str) -> bool:
    """Whether `_normalized` may change a character, alone or with the one before it."""
    may_combine = unicodedata.category(character) in ("Mn", "Mc", "Lm")
    is_normal = unicodedata.is_normalized("NFKC", character) and not _is_in(character, _IGNORABLE)
    return may_combine or "\u1160" <= character <= "\u11ff" or not is_normal


@_Table
def _is_visible(character: str) -> bool:
    return not _is_in(character, _IGNORABLE)


@_Table
def _treatment(character: str) -> int:
    category = unicodedata.category(character)
    if character.isascii() or ord(character) == _ESCAPED + _END:
        return _KEPT
    if category[0] not in "LMN":
        return _BLANK
    if any(_is_in(character, ranges) for ranges in _WEIGHTS.values()):
        return _ALONE
    return _OTHER_DIGIT if category == "Nd" else _KEPT


def _is_in(character: str, ranges: list[tuple[int, int]]) -> bool:
    return any(low <= ord(character) <= high for low, high in ranges)


@dataclass(frozen=True)
class Words:
    """The words of several texts, with the word `BREAK` after each text."""

    data: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        encoded = [text.encode(errors="ignore") for text in texts]
        if wide := [number for number, text in enumerate(texts) if not text.isascii()]:
            some = np.frombuffer(_BETWEEN.join([encoded[number] for number in wide]), np.uint8)
            some = _with_runs_changed(some, (some >= 0x80) & (some != BREAK), _folded, _END)
            for number, own in zip(wide, some.tobytes().split(bytes([BREAK])), strict=True):
                encoded[number] = own
        data = _joined(encoded).translate(_FOLDED)
        folded = np.frombuffer(data, np.uint8)
        positions = np.flatnonzero(folded - np.uint8(_APOSTROPHE) <= _POINT - _APOSTROPHE)
        before, after = (_JOINED_BY.take(folded.take(positions + shift)) for shift in (-1, 1))
        joins = (before == folded.take(positions)) & (before == after)
        folded[positions] = np.where(joins, _DIGIT, _SPACE)
        return cls._split(data.replace(bytes([_DIGIT]), b""))

    @classmethod
    def of_spaced(cls, texts: Sequence[str]) -> "Words":
        """The words of texts that are in their final form, with spaces between their words."""
        return cls._split(_joined([text.encode() for text in texts]))

    @classmethod
    def _split(cls, spaced: bytearray) -> "Words":
        data = np.frombuffer(spaced, np.uint8)
        edges = _edges(data != _SPACE)
        return cls(data, edges[0::2], edges[1::2] - edges[0::2])

    def hashes(self) -> np.ndarray:
        """Each word's hash. A word of up to eight bytes is its own."""
        eights = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))
        hashes = eights[self.starts]
        hashes &= _FIRST_BYTES.take(self.lengths, mode="clip")
        if len(long := np.flatnonzero(self.lengths > 8)):
            owners, shifts, sizes = cut_runs(self.lengths[long], 8)
            pieces = eights[self.starts[long][owners] + shifts] & _FIRST_BYTES[sizes]
            pieces = mixed_bits(mixed_bits(pieces) + shifts.view(np.uint64))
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


def mixed_bits(numbers: np.ndarray) -> np.ndarray:
    """An invertible hash of each number, in which every bit affects many others."""
    numbers = (numbers ^ numbers >> _HALF) * _ODD
    return numbers ^ numbers >> _HALF


def _with_runs_changed(
    values: np.ndarray, mask: np.ndarray, change: Callable[[np.ndarray], np.ndarray], end: int
) -> np.ndarray:
    """`change` gets all the runs that `mask` marks at once, each followed by `end`."""
    mask[:-1] |= mask[1:].copy()  # An accent combines with the letter before it.
    edges = _edges(np.concatenate([[False], mask, [False]])) - 1
    runs = Ragged(values, np.concatenate([[0], edges, [len(values)]]))
    odd = np.arange(1, len(runs), 2)
    changed = change(runs.take(odd).extend(0, 0, 1, end).values)
    is_end = changed == end
    ends = np.append(0, np.flatnonzero(is_end) - np.arange(len(odd)))
    order = np.arange(len(runs))
    order[odd] = len(runs) + np.arange(len(odd))
    return Ragged.concat([runs, Ragged(changed[~is_end], ends)]).take(order).values


def _joined(texts: list[bytes]) -> bytearray:
    """Join texts, padded so that every word can be read eight bytes at a time."""
    first, *others = *texts, b" " * 8
    return bytearray(_BETWEEN).join([b" " + first, *others])


def _folded(data: np.ndarray) -> np.ndarray:
    codes = _codes(data.tobytes().decode(errors="surrogateescape"))
    codes = _with_runs_changed(codes, _may_change(codes) > 0, _normalized, _ESCAPED)
    text = _text(codes).casefold()
    # Turkish capitals fold to an i with a dot above it, and to a dotted i for the dotless one.
    for old, new in ("\u0131", "i"), ("i\u0307", "i"), ("\u2019", "'"), ("\u02bc", "'"):
        text = text.replace(old, new)
    treatments = _treatment(codes := _codes(text))
    stops = np.cumsum(_WIDTHS.take(treatments))
    spaced = np.full(stops.max(initial=0), _SPACE, np.uint32)
    digits = stops[treatments == _OTHER_DIGIT]
    spaced[digits - 3] = spaced[digits - 1] = _ESCAPED + _DIGIT
    kept = np.flatnonzero(treatments >= _KEPT)
    spaced[stops[kept] - 1 - (treatments[kept] >= _ALONE)] = codes[kept]
    return np.frombuffer(_text(spaced).encode(errors="surrogateescape"), np.uint8)


def _normalized(codes: np.ndarray) -> np.ndarray:
    # NFKC would make a space and a mark of the accent that people type for an apostrophe.
    text = _text(codes[_is_visible(codes) > 0]).replace("\u00b4", "'")
    return _codes(unicodedata.normalize("NFKC", text))


def _codes(text: str) -> np.ndarray:
    """A text's code points. The UTF-32 codec would call its error handler for each surrogate."""
    return np.array([text]).view(np.uint32)[: len(text)]


def _text(codes: np.ndarray) -> str:
    return codes.view(f"U{len(codes)}").item() if len(codes) else ""


def _edges(mask: np.ndarray) -> np.ndarray:
    """Where each run of True starts, and where it stops. Both ends of `mask` are False."""
    changes = np.zeros(len(mask), bool)
    np.not_equal(mask[1:], mask[:-1], out=changes[1:])
    return np.flatnonzero(changes)


def is_word_alone(character: str) -> bool:
    """Whether a character is a letter, a digit or a mark of a script with no spaces."""
    return bool(_treatment(np.array([ord(character)]))[0] == _ALONE)
