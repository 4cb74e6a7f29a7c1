"""Find an answer's JSON object, its sections and its value spans, as byte offsets.

    Sure: {"city": "Oslo", "at": [59.9, true]}
          ^start                              ^stop
          ^section         ^section
                    ----          ---- -----    spans

One pass takes a key with its value at each step, and orjson then checks the grammar. Normalising and
the rows both take from here what an invalid answer is, so that they cannot disagree.
"""

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson

from tokpack.core.errors import shorten
from tokpack.processors.scaffold.pattern_cache import AnswerPattern

MAX_DEPTH = 64
# A number inside a string of numbers, without the space before it.
NUMBER = r"[+-]?+(?:[0-9]++(?:\.[0-9]++|\.(?=[ ,\]]))?+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?+"
# Where strings of numbers lie: True at such a string, a mapping by key above it, and the key None
# for an array's items. Any of these may lie inside a `Nullable`.
NumberPaths = Mapping[str | None, Any]

# The first choice is several times as fast, and serves wherever no backslash precedes a quote.
_STRING = rb'"(?>[^"]*+(?<!\\)"|[^"\\]*+(?:\\.[^"\\]*+)*+")'
_OPENING = re.compile(rb"\{\s*+%b\s*+:" % _STRING, re.DOTALL)
_NOTHING = b"(?!)"
_EMPTY_OBJECT = re.compile(rb"\{\s*+\}")
_NUMBER_OR_ESCAPE = re.compile(rb"( ?%b)|\\u....|\\." % NUMBER.encode())
_SEPARATOR = r"[\s\[\](),;]"
_ONLY_NUMBERS = re.compile(rf"{_SEPARATOR}*+(?:{NUMBER}(?:{_SEPARATOR}++|\Z))*+")
# A number as normalising spells it, which cannot overflow.
_FORMATTED_NUMBER = rb' [+-][0-9]{1,99}+(?:\.[0-9]++)?+(?=[ ,\]"])'
# A pattern costs about 50 scans to make, so few are made, and only of short answers.
_FIRST_PATTERN, _SCANS_PER_PATTERN, _PATTERNS, _PATTERN_BYTES = 8, 1024, 3, 2**14
_KEY, _TEXT, _BARE, _OPEN, _CLOSE = 1, 2, 3, 4, 5


class InvalidAnswer(Exception):
    """The message continues a sentence that starts with "the answer"."""


@dataclass(frozen=True)
class Nullable:
    """A value that is one span, with its quotes or brackets and the fill tokens after them."""

    paths: Any  # The `NumberPaths` inside the value.


@dataclass(slots=True)
class Outline:
    start: int
    stop: int
    names: list[str] = field(default_factory=list)
    # For each section, its key's opening quote (for the first, the object's brace) and its colon.
    section_starts: list[int] = field(default_factory=list)
    colons: list[int] = field(default_factory=list)
    span_edges: list[int] = field(default_factory=list)  # A start, a stop, a start, ...
    # After a scan, a regex for each span, which matches only values that would scan alike.
    forms: list[bytes] = field(default_factory=list, compare=False)
    has_more_objects: bool = False  # Another object follows this one.

    @classmethod
    def plain(cls, start: int, stop: int) -> "Outline":
        """An outline of one nameless section, all of which is value."""
        return cls(start, stop, [""], [start], [start], [start, stop])


class Outliner:
    """Finds outlines. With `numbers`, which a schema gives, a repeated key is invalid.

    `fill` may follow a bare value, and with `has_nullable` any value. With `spaced_fill`, a space
    after it is not the text's own.
    """

    def __init__(
        self,
        numbers: NumberPaths | None = None,
        fill: str = "",
        spaced_fill: bool = False,
        has_nullable: bool = False,
    ) -> None:
        self._numbers = numbers
        self._fill = fill.encode()
        self._spaced_fill = self._fill + b" " if spaced_fill else b""
        escaped = re.escape(self._fill) or _NOTHING
        fills = rb"(?:%b)*+" % escaped
        bare = rb"(?:[-0-9][-+.0-9eE]*+|true|false|null)" + fills
        scalar = rb'(?:"[^"]*+(?<!\\)"%b|%b)' % (fills, bare)
        self._bare_forms, self._scalar_forms = (bare, b" " + bare), (scalar, b" " + scalar)
        self._text_form = rb'[^"]++(?<!\\)' + (b"(?<!%b )" % escaped if spaced_fill else b"")
        self._spaced_text_form = rb'[^"]+(?= ")(?<=%b)' % escaped
        self._patterns: list[tuple[AnswerPattern, list[str]]] = []  # Each with its sections' names.
        self._scans = 0
        # The last, empty choice keeps the search from skipping ahead over what is not JSON.
        self._step = re.compile(
            rb"[\s,]*+(?:(%b)\s*+:\s*+)?+(?:(%b)|(%b)|([{\[])|([}\]])|())%b"
            % (_STRING, _STRING, bare, fills * has_nullable),
            re.DOTALL,
        )

    def find(self, text: bytes, start: int = 0, stop: int | None = None) -> Outline:
        """The first object in `text[start:stop]`. Braces in the prose before it are passed over."""
        stop = len(text) if stop is None else stop
        opening = _OPENING.search(text, start, stop) or _EMPTY_OBJECT.search(text, start, stop)
        if not opening:
            raise InvalidAnswer("holds no JSON object")
        brace = opening.start()
        matched = self._matched(text, brace, stop)
        outline = matched or self._scan(text, brace, stop)
        whole = text[outline.start : outline.stop].replace(self._fill, b"")
        parsed = _loaded(whole)
        may_repeat = self._numbers is not None and not matched  # A pattern's keys were checked.
        # A member that orjson drops takes its colon with it. Counting those spares a slower parser.
        if may_repeat and (
            orjson.dumps(parsed).count(b":") != whole.count(b":") or rb"\u003" in whole
        ):
            _loaded(whole, functools.partial(json.loads, object_pairs_hook=unique_keys))
        if outline.start > start:
            before, after = text[start : outline.start], text[outline.stop : stop]
            if before.count(b"{") > before.count(b"}") and after.count(b"}") > after.count(b"{"):
                raise InvalidAnswer("is not valid JSON (its outer braces hold no quoted key)")
        outline.has_more_objects = bool(_OPENING.search(text, outline.stop, stop))
        if outline.forms:
            self._learn(text, outline)
        return outline

    def _matched(self, text: bytes, start: int, stop: int) -> Outline | None:
        for pattern, names in self._patterns:
            if fitted := pattern.fit(text, start, stop):
                (edges, anchors), count = fitted, len(names)
                return Outline(
                    start, edges[-1], names, anchors[:count], anchors[count:], edges[1:-1]
                )
        return None

    def _learn(self, text: bytes, scanned: Outline) -> None:
        self._scans += 1
        start, stop = scanned.start, scanned.stop
        if self._scans % _SCANS_PER_PATTERN == _FIRST_PATTERN and stop - start <= _PATTERN_BYTES:
            edges = [start, *scanned.span_edges, stop]
            pattern = AnswerPattern(
                text, edges, scanned.forms, scanned.section_starts + scanned.colons
            )
            # The forms are narrower than JSON, and say nothing of a span that is not of its form.
            if (fitted := pattern.fit(text, start, stop)) and fitted[0] == edges:
                self._patterns = [(pattern, scanned.names), *self._patterns][:_PATTERNS]

    def _scan(self, text: bytes, start: int, stop: int) -> Outline:
        outline = Outline(start, stop)
        edges, forms, spaced_fill = outline.span_edges, outline.forms, self._spaced_fill
        parents: list[Any] = []
        paths: Any = self._numbers
        nullable = None  # Inside a nullable value: its depth, its start, and the spans before it.
        for step in self._step.finditer(text, start + 1, stop):
            kind, below = step.lastindex, None
            if paths or not parents:
                key = _loaded(step[_KEY]) if step[_KEY] else None
                below = paths.get(key) if paths else None
                if key is not None and not parents:
                    outline.section_starts.append(step.start(_KEY) if outline.names else start)
                    outline.colons.append(text.index(b":", step.end(_KEY)))
                    outline.names.append(key)
                if isinstance(below, Nullable):
                    below = below.paths
                    if not nullable and kind and kind < _CLOSE:
                        nullable = len(parents), step.start(kind), len(forms)
            if kind == _TEXT:
                first, last = step.span(_TEXT)
                if below is True:
                    check_numbers(_loaded(step[_TEXT].replace(self._fill, b"")))
                    for number in _NUMBER_OR_ESCAPE.finditer(text, first, last):
                        if number.lastindex:
                            edges += number.span()
                            forms.append(_FORMATTED_NUMBER)
                elif last - first > 2:
                    is_spaced = bool(spaced_fill) and text.endswith(spaced_fill, first, last - 1)
                    edges += (first + 1, last - 1 - is_spaced)
                    forms.append(self._spaced_text_form if is_spaced else self._text_form)
            elif kind == _BARE:
                first, last = step.span(_BARE)
                is_spaced = text[first - 1] == ord(" ")
                edges += (first - is_spaced, last)
                forms.append(self._bare_forms[is_spaced])
            elif kind == _OPEN:
                parents.append(paths)
                paths = None if below is True else below
                if len(parents) >= MAX_DEPTH:
                    raise InvalidAnswer(f"is nested past the limit of {MAX_DEPTH} levels")
            elif kind != _CLOSE:
                found = text[step.end() : min(step.end() + 20, stop)].decode(errors="replace")
                if found[:1] in ('"', ""):
                    break
                raise InvalidAnswer(f"is cut off, or is not valid JSON, at {found!r}")
            elif parents:
                paths = parents.pop()
            else:
                outline.stop = step.end(_CLOSE)
                if not outline.names:
                    return Outline(start, outline.stop, [""], [start], [start])
                return outline
            if nullable and nullable[0] == len(parents):
                (_, first, spans), nullable = nullable, None
                is_spaced = text[first - 1] == ord(" ")
                edges[2 * spans :] = first - is_spaced, step.end()
                needs_scan = kind == _CLOSE or below is True
                forms[spans:] = [_NOTHING if needs_scan else self._scalar_forms[is_spaced]]
        raise InvalidAnswer("is cut off before its JSON object closes")


def check_numbers(text: str) -> None:
    """Prose would have its digits reformatted, and its words frozen as if they were structure."""
    if not _ONLY_NUMBERS.fullmatch(text):
        raise InvalidAnswer(f"holds {shorten(text, 40)} where the schema has numbers")
    may_overflow = "e" in text.lower() or len(text) > sys.float_info.max_10_exp
    for number in re.findall(NUMBER, text) if may_overflow else ():
        if math.isinf(float(number)):
            raise InvalidAnswer(f"holds {shorten(number, 20)}, which is too large a number")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A hook for `json.loads`, which alone would keep only the last value of a repeated key."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {shorten(key, 40)} is repeated")
        members[key] = value
    return members


def _loaded(text: bytes, load: Callable[[bytes], Any] = orjson.loads) -> Any:
    try:
        return load(text)
    except ValueError as error:
        raise InvalidAnswer(f"is not valid JSON ({getattr(error, 'msg', error)})") from None
