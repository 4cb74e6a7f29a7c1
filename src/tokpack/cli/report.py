"""Tables as plain text. Importing `rich` for them would slow down every small build."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

import click

from tokpack.core.errors import printable

_BAR_WIDTH = 16


def table(lines: list[list[str]], first: Literal["left", "right"] = "left") -> str:
    """Align lines under a header. Later columns are figures, or bars if their header is empty."""
    columns = []
    for position, column in enumerate(zip(*lines, strict=True)):
        cells = list(map(printable, column))
        is_figure = bool(cells[0]) if position else first == "right"
        justify, width = str.rjust if is_figure else str.ljust, max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    header, *rows = ("  " + "   ".join(row) for row in zip(*columns, strict=True))
    rule = " " + _glyph("\N{BOX DRAWINGS LIGHT HORIZONTAL}", "-") * len(header)
    return "\n".join(["", header, rule, *rows, ""])


def _glyph(unicode: str, plain: str) -> str:
    return unicode if (sys.stdout.encoding or "utf").lower().startswith("utf") else plain


def ledger_table(ledgers: Mapping[str, Mapping[str, Any]]) -> str:
    from tokpack.core.ledger import figure_table, part_table, stop_notes

    figures = [["ledger", *ledgers]]
    for line in figure_table(ledgers):
        figures.append(line)
        if line[0] == "supervised_tokens":
            figures.append(["  share of row_tokens", *map(_supervised_share, ledgers.values())])
    tables = [figures, part_table(ledgers.get("train", {}))]
    notes = map(printable, stop_notes(ledgers.get("train", {})))
    return "\n".join([*(table(lines) for lines in tables if lines), *notes])


def print_ledgers(provenance: Mapping[str, Any]) -> None:
    if provenance:  # One rank of several has none.
        click.echo(ledger_table({name: s["ledger"] for name, s in provenance["splits"].items()}))


def print_stats(
    stats: Mapping[str, Mapping[str, Any]], lengths: Mapping[str, Mapping[int, int]]
) -> None:
    click.echo(ledger_table(stats))
    for split, counts in lengths.items():
        if counts:
            limits = [f"{n:,} ({key}%)" for key, n in stats[split]["length_percentiles"].items()]
            click.echo(f"Tokens a document in {printable(split)}: up to {', '.join(limits)}.")
            click.echo(table(_length_lines(counts, _glyph("\N{BLACK SQUARE}", "#"))))


def _length_lines(counts: Mapping[int, int], glyph: str) -> list[list[str]]:
    """For each power of two, a bar of a histogram, and what a row of that length would not hold."""
    import numpy as np

    lengths, documents = np.array(list(counts.items())).T
    limits = [
        2**bit for bit in range((min(counts) - 1).bit_length(), (max(counts) - 1).bit_length() + 1)
    ]
    bars = [int(documents[(lengths > limit // 2) & (lengths <= limit)].sum()) for limit in limits]
    lines = [["seq_len", "documents", "", "longer", "their tokens", "past the end"]]
    for limit, bar in zip(limits, bars, strict=True):
        longer, tokens = documents * (lengths > limit), documents @ lengths
        shares = (
            longer.sum() / documents.sum(),
            longer @ lengths / tokens,
            longer @ (lengths - limit) / tokens,
        )
        drawn = glyph * max(round(_BAR_WIDTH * bar / max(bars)), bar > 0)
        lines.append([f"{limit:,}", f"{bar:,}", drawn, *(f"{s:.1%}" for s in shares)])
    return lines


def _supervised_share(ledger: Mapping[str, Any]) -> str:
    tokens = ledger["row_tokens"]
    return percent(ledger.get("supervised_tokens", 0) / tokens if tokens else None)


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    # 100% must mean that nothing is missing.
    return f"{share if share == 1 else min(share, 0.9999):.2%}"
