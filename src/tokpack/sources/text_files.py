"""Plain text, CSV and TSV."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tokpack import _limits
from tokpack._errors import TokpackError
from tokpack.sources.columns import Columns, spellings
from tokpack.sources.files import FileSource, read_more, too_long
from tokpack.sources.json_files import NOT_UTF8
from tokpack.sources.source import BadRecord, Block, in_blocks

_UNDECODED = re.compile("[\udc80-\udcff\0]")


class TextFile(FileSource):
    """One document a file, or one between each two `doc_separator`s."""

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        def parse(text: str) -> dict[str, str]:
            return {columns.content[0]: text}

        with self.open_text() as text:
            yield from in_blocks(self._documents(text), f"{self.label}, line", parse)

    def _documents(self, text: TextIO) -> Iterator[tuple[str, int, int]]:
        separator = self.settings.doc_separator
        held, line = "", 1
        while more := read_more(text, len(held)):
            held += more
            if separator:
                *documents, held = held.split(separator)
                for document in documents:
                    yield document, len(document), line
                    line += document.count("\n") + separator.count("\n")
            if len(held) >= _limits.DOCUMENT_BYTES:
                raise too_long(f"{self.label}, line {line}", "this document", "Set doc_separator.")
        # What follows the last separator is no document if it is only the file's last line break.
        if held.strip("\n") or not separator:
            yield held, len(held), line


class CsvFile(FileSource):
    """Every cell stays the text that it is. The first filled line is the header."""

    # Tried in turn, until one shows a wanted column in the header.
    DELIMITERS = ",;\t|"

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        csv.field_size_limit(max(csv.field_size_limit(), _limits.DOCUMENT_BYTES))
        with self.open_text() as text:
            rows = self._rows(text, columns)
            first = next(rows, None)
            if first is None:
                return
            header = first[0]
            if _UNDECODED.search("".join(header)):
                raise TokpackError(f"{self.label} {NOT_UTF8}")
            found = columns.in_header(header, self.label)
            places = {name: header.index(spelling) for name, spelling in found.items()}
            parse = functools.partial(_parse_row, places, len(header))
            yield from in_blocks(rows, f"{self.label}, line", parse)

    def _rows(self, text: TextIO, columns: Columns) -> Iterator[tuple[list[str], int, int]]:
        lines = self._lines(text)
        line, first = next(((n, s) for n, s in enumerate(lines, 1) if s.strip(",; \t\n")), (0, ""))
        quoting: Any = csv.QUOTE_MINIMAL if self.settings.csv_quotes else csv.QUOTE_NONE
        delimiter = self.settings.delimiter or self._delimiter_of(first, columns)
        reader = csv.reader(
            itertools.chain([first], lines), delimiter=delimiter, quoting=quoting, strict=True
        )
        first_line = line
        try:
            for row in reader:
                # `""` alone on a line is an empty document; spaces or bare delimiters are no record.
                if row == [""] or any(cell and not cell.isspace() for cell in row):
                    yield row, sum(map(len, row)), line
                line = first_line + reader.line_num
        except csv.Error as error:
            raise TokpackError(
                f"{self.label}, line {line} has a quote that does not enclose a whole cell ({error}). "
                "Mend it, or set csv_quotes=False if quotes in this file are ordinary text."
            ) from None

    def _lines(self, text: TextIO) -> Iterator[str]:
        for number in itertools.count(1):
            line = text.readline(_limits.DOCUMENT_BYTES)
            if len(line) == _limits.DOCUMENT_BYTES:
                raise too_long(f"{self.label}, line {number}", "this line", "Split it.")
            if not line:
                return
            yield line

    def _delimiter_of(self, header: str, columns: Columns) -> str:
        for delimiter in self.DELIMITERS:
            names = next(csv.reader([header], delimiter=delimiter), [])
            if any(spellings(name, names) for name in columns.content):
                return delimiter
        return max(self.DELIMITERS, key=header.count)


class TsvFile(CsvFile):
    DELIMITERS = "\t,;|"


def _parse_row(places: dict[str, int], width: int, row: list[str]) -> dict[str, str]:
    if len(row) < width or any(row[width:]) or (width == 1 and len(row) > 1):
        raise BadRecord(
            f"has {len(row)} cells where the header has {width}. "
            "Quote the cells that hold a delimiter or a line break, or set delimiter."
        )
    return {name: row[place] for name, place in places.items()}
