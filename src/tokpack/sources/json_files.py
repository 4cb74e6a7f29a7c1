"""JSON Lines, and JSON files that hold an array of records."""

import codecs
import functools
import io
import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, BinaryIO, TextIO

import jiter
import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError, named
from tokpack.sources.columns import Columns
from tokpack.sources.files import FileSource, binary_data, read_more, too_long, undecodable
from tokpack.sources.source import BadRecord, Block, Line, Segment, in_blocks

_SPACE = re.compile(r"[ \t\r\n]*")
# An array whose first line is not the whole of it.
_OPEN_ARRAY = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[(?:\s*\{.*[^\]\s])?[ \t\r]*\n")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class JsonLinesFile(FileSource):
    """A line belongs to the byte range in which it starts, so planning reads none."""

    def segments(self, weight: int) -> list[Segment]:
        can_be_cut = self.size > weight and self.is_plain_utf8 and self._has_a_record_a_line
        pieces = -(-self.size // weight) if can_be_cut else 1
        edges = [self.size * piece // pieces for piece in range(pieces + 1)]
        return [Segment(start, stop, stop - start) for start, stop in pairwise(edges)]

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        for data, position in self._whole_lines(start, stop):
            if not position and _OPEN_ARRAY.match(data):
                yield from self._values(stop)
                return
            yield self._block(data, position)

    def counts(self, start: int, stop: int, columns: Columns) -> Iterator[int]:
        """Count without parsing, as every unit waits while `validation_docs` counts."""
        for data, position in self._whole_lines(start, stop):
            if not position and _OPEN_ARRAY.match(data):
                yield from super().counts(start, stop, columns)
                return
            # Where every line opens an object, none is blank, and none need be cut out to be counted.
            text = np.frombuffer(data, np.uint8)
            firsts = text[np.append(0, np.flatnonzero(text[:-1] == ord("\n")) + 1)]
            none_is_blank = (firsts == ord("{")).all()
            yield len(firsts if none_is_blank else self._block(data, position).items)

    @functools.cached_property
    def _has_a_record_a_line(self) -> bool:
        if "://" in self.url:  # Planning downloads nothing.
            return True
        with self.open_bytes() as stream:
            return not _OPEN_ARRAY.match(stream.read(2**16))

    def _values(self, stop: int) -> Iterator[Block]:
        if stop < self.size:
            raise TokpackError(
                f"{self.label} holds one array, and not a record a line. Set {named('input_format', 'json')}."
            )
        with self.open_text() as text:
            yield from in_blocks(_Values(text, self.label), f"{self.label}, line")

    def byte_ranges(
        self, stored: BinaryIO, start: int, stop: int, columns: Columns
    ) -> list[tuple[int, int]]:
        stored.seek(stop)
        return [(max(start - 1, 0), stop + len(stored.readline(limits.DOCUMENT_BYTES)))]

    def _whole_lines(self, start: int, stop: int) -> Iterator[tuple[bytes, int]]:
        """Runs of lines, each with its offset."""
        position = max(start - 1, 0)
        end = stop if self.is_plain_utf8 else 2**63
        with self.open_bytes(position) as stream:
            if start:
                position += len(stream.readline(stop - position))
            while position < end and (data := stream.read(min(limits.BATCH_BYTES, end - position))):
                if not data.endswith(b"\n"):
                    rest = stream.readline(limits.DOCUMENT_BYTES)
                    if len(rest) == limits.DOCUMENT_BYTES:
                        place = self.line_at(position + len(data))
                        raise too_long(place, "this line", "Write one record a line.")
                    data += rest
                if not data.isspace():
                    yield data, position
                position += len(data)

    def _block(self, data: bytes, position: int) -> Block:
        # Several times as fast as `split`, which looks at one byte at a time.
        lines = io.BytesIO(data if position else data.removeprefix(codecs.BOM_UTF8)).readlines()

        def place(index: int) -> Line:
            filled = [number for number, line in enumerate(lines) if line.strip()]
            return Line(self, position + len(data) - sum(map(len, lines[filled[index] :])))

        records = [line for line in lines if not line.isspace()]
        return Block(records, len(data), place, _parse_line)

    def line_at(self, offset: int) -> str:
        number = 1
        with self.open_bytes() as stream:
            while offset and (data := stream.read(min(offset, limits.BATCH_BYTES))):
                number += data.count(b"\n")
                offset -= len(data)
        return f"{self.label}, line {number}"


def _parse_line(line: bytes) -> Any:
    # Files that were joined have a byte-order mark at each seam.
    line = line.removeprefix(codecs.BOM_UTF8)
    try:
        return jiter.from_json(line, cache_mode="keys")
    except ValueError as error:
        problem = str(error).replace("line 1 column", "column").partition(" at line")[0]
    # jiter refuses half of a surrogate pair, which JSON allows, and text cut inside an emoji has.
    if _SURROGATE.search(line):
        _parse_line(_SURROGATE.sub(rb"\\u0020", line))  # Raises for any other fault.
        return json.loads(line.decode())
    if b"\0" in line:
        raise binary_data()
    try:
        line.decode()
    except UnicodeError as error:
        raise undecodable(error) from None
    if b"}\r{" in line:
        raise BadRecord("holds records parted by bare CRs. Save it with LF or CRLF.")
    if problem.startswith(("recursion limit", "number out of range")):
        raise BadRecord("is nested too deeply, or holds a number too long, to read.")
    raise BadRecord(f"is not one JSON record ({problem}). Fix the line.")


class JsonFile(JsonLinesFile):
    """A `.json` file, which holds an array, indented objects or, as in C4, JSON Lines."""

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        if self._has_a_record_a_line:
            return super().read(start, stop, columns)
        return self._values(stop)

    def counts(self, start: int, stop: int, columns: Columns) -> Iterator[int]:
        counts = JsonLinesFile.counts if self._has_a_record_a_line else FileSource.counts
        return counts(self, start, stop, columns)

    @functools.cached_property
    def _has_a_record_a_line(self) -> bool:
        with self.open_bytes() as stream:
            head = stream.read(2**16).removeprefix(codecs.BOM_UTF8).lstrip()
            if not head.startswith(b"{"):
                return False
            head += stream.readline(limits.DOCUMENT_BYTES) + stream.read(2**10)
        first_line, *rest = filter(None, map(bytes.strip, head.splitlines()))
        return not rest or (first_line.endswith(b"}") and rest[0][0] not in b",]}")


class _Values:
    """The items of a JSON array, or consecutive JSON values, decoded one at a time."""

    def __init__(self, text: TextIO, label: str) -> None:
        self._text, self._label = text, label
        self._buffer, self._position, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        while self._peek():
            if not self._accept("["):
                yield self._value()
            elif not self._accept("]"):
                yield self._value()
                while self._accept(","):
                    yield self._value()
                if not self._accept("]"):
                    raise self._invalid("Expecting ',' or ']'")

    def _value(self) -> tuple[Any, int, int]:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # More text can complete only an open string or an error at the buffer's very end.
                unfinished = "Unterminated" in error.msg or error.pos > len(self._buffer) - 16
                if unfinished and self._refill():
                    continue
                self._advance(error.pos)
                raise self._invalid(error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError):
                raise self._invalid("nested too deeply, or a number too long") from None
            numbered = value, end - self._position, self._line
            self._advance(end)
            return numbered

    def _accept(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _refill(self) -> bool:
        held = len(self._buffer) - self._position
        if held >= limits.DOCUMENT_BYTES:
            raise too_long(f"{self._label}, line {self._line}", "this record", "Split it.")
        more = read_more(self._text, held)
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _invalid(self, problem: str) -> TokpackError:
        return TokpackError(
            f"{self._label}, line {self._line} is not valid JSON ({problem}). Fix the file: "
            "the records after a fault in an array cannot be told apart."
        )
