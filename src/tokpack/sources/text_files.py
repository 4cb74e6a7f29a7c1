"""Plain text, CSV and TSV."""

import csv
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn, TextIO

from tokpack.core import limits
from tokpack.core.errors import TokpackError, counted, named
from tokpack.sources.columns import Columns
from tokpack.sources.files import FileSource, NotText, read_more, too_long
from tokpack.sources.source import BadRecord, Block, SuspectRecord, in_blocks

# Excel's way to name the delimiter, on a line before the header.
_DELIMITER_HINT = re.compile(r'("?)sep=([^\w"\n])\1(?:\2| )*\n?', re.IGNORECASE)
# A row's cells, paired with its last line only if lone quotes may have made one row of several.
# A pair for every row made reading a third slower.
_Row = list[str] | tuple[list[str], int]


def _raw_quotes() -> str:
    return f"{named('csv_quotes', False)} if quotes in this file are ordinary text."


def _raise(error: BadRecord) -> NoReturn:
    raise error


class TextFile(FileSource):
    """A file of one document, or of one between each two `doc_separator`s."""

    @property
    def separator(self) -> str:
        # Every line break is read as `\n`.
        return re.sub("\r\n?", "\n", self.settings.doc_separator or "")

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        name = columns.content[0]
        try:
            with self.open_text() as text:
                yield from in_blocks(
                    self._documents(text), f"{self.label}, line", lambda t: {name: t}
                )
        except NotText as error:
            # A file of many documents must not be skipped as one record, for one byte.
            if self.separator and isinstance(error.__cause__, UnicodeError):
                raise
            yield Block([error], 0, lambda _: self.label, _raise)

    def lines(self) -> Iterator[tuple[str, int, int]]:
        """Each filled line, with its size and number."""
        with self.open_text() as text:
            yield from ((s, len(s), number) for s, number, _ in self._cut(text, "\n") if s)

    def _documents(self, text: TextIO) -> Iterator[tuple[str, int, int]]:
        for document, line, is_last in self._cut(text, separator := self.separator):
            # In a file of many documents, the line breaks at its end do not belong to the last one.
            if is_last and separator:
                document = document.rstrip("\n")
            if not separator or document.strip("\n"):
                yield document, len(document), line

    def _cut(self, text: TextIO, separator: str) -> Iterator[tuple[str, int, bool]]:
        """The texts around any separators, each with its line and whether it ends the file."""
        held, line, breaks = "", 1, separator.count("\n")
        while more := read_more(text, len(held)):
            held += more
            if separator:
                *documents, held = held.split(separator)
                for document in documents:
                    yield document, line, False
                    line += document.count("\n") + breaks
            if len(held) >= limits.DOCUMENT_BYTES:
                raise too_long(
                    f"{self.label}, line {line}", "this document", f"Set {named('doc_separator')}."
                )
        yield held, line, True


class CsvFile(FileSource):
    """A CSV file, whose cells stay text. Its first filled line is the header."""

    DELIMITERS = ",;\t|"  # Of those that fit equally well, the first is taken.

    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        def parse(quotes_are_real: bool, row: _Row) -> dict[str, str]:
            cells, joined_to = row if isinstance(row, tuple) else (row, 0)
            if len(cells) != len(header):
                raise BadRecord(
                    f"has {counted(len(cells), 'cell')} where the header has {len(header)}. Quote "
                    f"the cells that hold a delimiter or a line break, set {named('delimiter')}, or "
                    f"set {_raw_quotes()}"
                )
            record = {name: cells[index] for name, index in indices.items()}
            if joined_to and not quotes_are_real:
                problem = (
                    f"opens a quote that line {joined_to} closes, though each of those lines looks "
                    f"like a record. Set {_raw_quotes()}"
                )
                return SuspectRecord(record, "records_joined_by_quotes", problem)
            return record

        with self.open_text(has_header=True) as text:
            quotes = _Quotes()
            rows = self._rows(text, columns, quotes)
            if (first := next(rows, None)) is None:
                return
            row, _, line = first
            header = row[0] if isinstance(row, tuple) else row
            try:
                found = columns.in_header(header, self.label)
            except TokpackError as error:
                raise TokpackError(
                    f"{error}\nIf line {line} is not the header, remove it."
                ) from None
            indices = {name: header.index(spelling) for name, spelling in found.items()}
            unread = columns.unread(header, found)
            for block in in_blocks(rows, f"{self.label}, line"):
                # Any row up to the block's last may have shown the quotes to be real.
                yield replace(block, parse=functools.partial(parse, quotes.are_real), unread=unread)

    def rows(self) -> Iterator[tuple[list[str], int, int]]:
        """Each row's cells, size and line, for a file whose first row may be no header."""
        with self.open_text() as text:
            for row, size, line in self._rows(text, Columns((), ""), _Quotes()):
                yield row[0] if isinstance(row, tuple) else row, size, line

    def _rows(
        self, text: TextIO, columns: Columns, quotes: "_Quotes"
    ) -> Iterator[tuple[_Row, int, int]]:
        csv.field_size_limit(max(csv.field_size_limit(), limits.DOCUMENT_BYTES))
        runs = self._runs_of_lines(text)
        sample = next(runs, [])
        lines = itertools.chain(sample, itertools.chain.from_iterable(runs))
        filled = ((n, s) for n, s in enumerate(lines, 1) if s.strip(",; \t\n"))
        line, first = next(filled, (0, ""))
        if hint := _DELIMITER_HINT.fullmatch(first):
            line, first = next(filled, (0, ""))
        quoting: Any = csv.QUOTE_MINIMAL if self.settings.csv_quotes else csv.QUOTE_NONE
        delimiter = self.settings.delimiter or (
            hint[2] if hint else self._delimiter_of(first, sample, columns)
        )
        # Where the header has a space after every delimiter, the cells begin after those spaces.
        is_spaced = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
        # No Python code runs for each line, of which a document may have thousands.
        unread, read = itertools.tee(itertools.chain([first], lines))
        reader = csv.reader(
            unread, strict=True, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced
        )
        width, header_line = 0, line
        try:
            for cells in reader:
                raw = list(itertools.islice(read, header_line + reader.line_num - line))
                width, has_quote = width or len(cells), '"' in raw[-1]
                is_suspect = has_quote and not quotes.are_real
                is_joined = is_suspect and quotes.joins_records(cells, raw, delimiter, width)
                # Spaces or bare delimiters are no record, unless they are quoted.
                if has_quote or any(cell and not cell.isspace() for cell in cells):
                    row = (cells, line + len(raw) - 1) if is_joined else cells
                    yield row, sum(map(len, cells)), line
                line += len(raw)
        except csv.Error as error:
            raise TokpackError(
                f"{self.label}, line {line} has a quote that does not enclose a whole cell ({error}). "
                f"Fix it, or set {_raw_quotes()}"
            ) from None

    def _runs_of_lines(self, text: TextIO) -> Iterator[list[str]]:
        count = 0
        while run := read_more(text, 0):
            lines = io.StringIO(run).readlines()
            count, room = count + len(lines), limits.DOCUMENT_BYTES - len(lines[-1])
            rest = "" if run.endswith("\n") else text.readline(room)
            if len(rest) == room:
                raise too_long(f"{self.label}, line {count}", "this line", "Split it.")
            lines[-1] += rest
            yield lines

    def _delimiter_of(self, header: str, sample: list[str], columns: Columns) -> str:
        """The delimiter that shows a wanted column, or else that gives the most rows one width."""

        def fit(delimiter: str) -> float:
            names = next(csv.reader([header], delimiter=delimiter), [])
            if any(columns.is_among(name, names) for name in columns.content):
                return math.inf
            if columns.content and len(names) < 2:
                return 0
            rows = csv.reader(sample, delimiter=delimiter)
            return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

        return max(self.DELIMITERS, key=fit)


class TsvFile(CsvFile):
    DELIMITERS = "\t,;|"


class _Quotes:
    """Evidence on whether quotes enclose cells, or are lone ones that join records."""

    are_real = False  # Some row so far makes sense only with its quotes.

    def joins_records(self, row: list[str], raw: list[str], delimiter: str, width: int) -> bool:
        """Whether each `raw` line of a row would be a whole record, were its quotes ordinary text."""
        if len(row) != width:
            return False
        if width > 1:
            # A comma with a space after it is prose, unless the file spaces all of them.
            text = "".join(raw)
            is_prose = delimiter != "\t" and 0 < text.count(f"{delimiter} ") < text.count(delimiter)
            self.are_real = any(s.count(delimiter) != width - 1 for s in raw if s != "\n")
        else:
            # Any line fits one column. Only TSV is often raw, and then has no doubled quotes.
            is_prose = delimiter != "\t" or "\n" in raw
            self.are_real = delimiter in row[0] or row[0] not in "".join(raw)
        return len(raw) > 1 and not is_prose and not self.are_real
