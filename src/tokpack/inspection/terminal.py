"""A survey in the terminal. Without colour, a line of marks under the text carries the masks."""

import re
from collections.abc import Iterator

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tokpack.core.errors import printable
from tokpack.inspection.annotated_rows import Piece, Role
from tokpack.inspection.survey import Survey

# Each role's style and mark. Both colours are set, so they suit dark and light terminals alike.
_STYLES = {
    Role.TEXT: ("", " "),
    Role.SUPERVISED: ("color(16) on color(157)", "^"),
    Role.IGNORED: ("", " "),
    Role.SCAFFOLD: ("underline color(16) on color(222)", "="),
    Role.PADDING: ("italic color(253) on color(241)", "."),
    Role.FAULT: ("bold color(231) on color(160)", "!"),
}
_ODD_BLOCK = "color(16) on color(115)"
_BLOCK_LABEL = ("color(231) on color(61)", "b")
_BAR_WIDTH = 40

_Cell = tuple[str, str, str]  # Text, style and mark.


def print_survey(survey: Survey, ledgers: str) -> None:
    console = Console()
    has_colour = console.color_system is not None and not console.no_color
    line_feed = r"\n" if console.options.ascii_only else "↵"
    split = printable(survey.split)
    console.print(Text.assemble((survey.name, "bold"), f": {survey.description}"))
    console.out(ledgers, highlight=False)
    if survey.fill_rate:
        console.print(Text.assemble(f"Fill rate of {split}: ", (survey.fill_rate, "bold"), "\n"))
    if survey.histogram:
        console.print(Text(f"Documents of {split} by their tokens"))
        console.print(_histogram(survey, console), "")
    for note in survey.notes:
        console.print(Text(note))
    if survey.rows:
        console.print(_legend(survey, has_colour))
    for row in survey.rows:
        console.print(Text.assemble((f"\nRow {row.number} of {split}", "bold"), f": {row.summary}"))
        for warning in row.warnings:
            console.print(Text(f"Warning: {warning}", "bold red"))
        for piece in row.pieces:
            console.print(Text(f"-- {piece.title}, tokens {piece.start}-{piece.stop - 1}", "cyan"))
            for line in _lines(piece, max(console.width - 3, 10), line_feed):
                cells = [(text, style) for text, style, _ in line]
                console.print(Text.assemble(("|  ", "cyan"), *cells), soft_wrap=True)
                marks = "".join(mark * cell_len(text) for text, _, mark in line).rstrip()
                if marks and not has_colour:
                    console.print(Text(f"   {marks}"), soft_wrap=True)


def _histogram(survey: Survey, console: Console) -> Table:
    figures = [Column(justify="right", no_wrap=True) for _ in range(2)]
    bars = Column(style="cyan", no_wrap=True, overflow="crop")
    table = Table.grid(*figures, bars, padding=(0, 0, 0, 2), pad_edge=True)
    stroke = "#" if console.options.ascii_only else "\N{BLACK SQUARE}"
    for lengths, count, share in survey.histogram:
        table.add_row(lengths, f"{count:,}", stroke * max(round(share * _BAR_WIDTH), count > 0))
    return table


def _legend(survey: Survey, has_colour: bool) -> Text:
    styles = [(role.value, *_STYLES[role]) for role in survey.legend]
    if survey.has_blocks:
        styles.append(("[block section]", *_BLOCK_LABEL))
    legend = Text("Legend:")
    for words, style, mark in styles:
        plain = f"{mark * 3} {words}" if mark.strip() else f"(no mark) {words}"
        legend.append("  ").append(f" {words} " if has_colour else plain, style)
    return legend


def _lines(piece: Piece, width: int, line_feed: str) -> Iterator[list[_Cell]]:
    """A piece's wrapped lines. rich's own wrapping would trim spaces and shift the marks."""
    line: list[_Cell] = []
    used = 0
    for text, style, mark in _cells(piece):
        for chunk in chop_cells(text.replace("\n", line_feed), width):
            if used + cell_len(chunk) > width:
                yield line
                line, used = [], 0
            line.append((chunk, style, mark))
            used += cell_len(chunk)
        if text.endswith("\n"):
            used = width + 1
    if line:
        yield line


def _cells(piece: Piece) -> Iterator[_Cell]:
    """A cell for each word, with the space before it and the line feeds after it."""
    for span in piece.spans:
        if span.block_label:
            yield f"[{span.block_label}]", *_BLOCK_LABEL
        style, mark = _STYLES[span.role]
        if span.in_odd_block and span.role is Role.SUPERVISED:
            style = _ODD_BLOCK
        for word in re.findall(r" *[^ \n]+\n*| *\n+| +", "".join(span.tokens)):
            yield word, f"{style} bold" if span.is_special else style, mark
