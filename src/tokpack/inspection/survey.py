"""All that `inspect` shows, gathered once for the terminal and the page alike."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokpack.core.errors import TokpackError, counted, printable, shorten, suggestion
from tokpack.formats import FORMATS
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import read_provenance
from tokpack.inspection.annotated_rows import COLUMNS, Role, Row, annotate_row, unsupervised_answers
from tokpack.inspection.decoding import Decoder
from tokpack.storage.folder import Folder

_MOST_ROWS = 1000


@dataclass(frozen=True)
class Survey:
    name: str
    provenance: Mapping[str, Any]
    split: str
    rows: list[Row]
    notes: list[str]

    @property
    def ledgers(self) -> dict[str, Any]:
        return {name: split["ledger"] for name, split in self.provenance["splits"].items()}

    @property
    def ledger(self) -> Mapping[str, Any]:
        return self.ledgers[self.split]

    @property
    def description(self) -> str:
        tokenizer = (self.provenance.get("tokenizer") or {}).get("name")
        processors = (self.provenance.get("recipe") or {}).get("processors", [])
        words = [
            self.provenance.get("builder"),
            self._seq_len and f"rows of {counted(self._seq_len, 'token')}",
            tokenizer and f"tokenizer {tokenizer}",
            *(processor["name"] for processor in processors),
        ]
        return printable(", ".join(str(word) for word in words if word))

    @property
    def fill_rate(self) -> str | None:
        """The share of the rows' slots that hold tokens other than padding."""
        ledger = self.ledger
        slots = max(ledger["row_tokens"], ledger["rows"] * (self._seq_len or 0))
        if not (slots and _has_rows(self.provenance)):
            return None
        # Rounded down, so that only full rows read 100%.
        return f"{(ledger['row_tokens'] - ledger['pad_tokens']) * 10_000 // slots / 100:.2f}%"

    @property
    def histogram(self) -> list[tuple[str, int, float]]:
        """Each range of lengths, its documents, and their share of the fullest range's."""
        counts = {int(top): count for top, count in self.ledger["documents_by_length"].items()}
        if not counts:
            return []
        tops = [2**bit for bit in range(min(counts).bit_length() - 1, max(counts).bit_length())]
        return [
            (
                f"{top // 2 + 1:,}-{top:,}" if top > 2 else str(top),
                counts.get(top, 0),
                counts.get(top, 0) / max(counts.values()),
            )
            for top in tops
        ]

    @property
    def legend(self) -> list[Role]:
        shown = {role for row in self.rows for role in row.roles}
        return [role for role in Role if role in shown]

    @property
    def has_blocks(self) -> bool:
        return any(s.block_label for row in self.rows for piece in row.pieces for s in piece.spans)

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "description": self.description,
            "ledgers": self.ledgers,
            "split": self.split,
            "notes": self.notes,
            "rows": [row.as_dict() for row in self.rows],
        }

    @property
    def _seq_len(self) -> int | None:
        recipe = self.provenance.get("recipe") or {}
        return recipe.get("seq_len") if _has_rows(self.provenance) else None


def survey(
    folder: Folder, split: str | None = None, rows: str | None = None, full: bool = False
) -> Survey:
    provenance = read_provenance(folder)
    splits = provenance["splits"]
    if split is None:
        split = max(splits, key=lambda name: bool(splits[name]["ledger"]["rows"]), default="train")
    if split not in splits:
        raise TokpackError(f"{folder.label} has no split {split!r}. {suggestion(split, splits)}")
    name = printable(folder.label)
    built, format = Built(folder, provenance), FORMATS[provenance["format"]]
    numbers = _row_numbers(rows, format.count_rows(built, split), split)
    if not numbers:
        return Survey(name, provenance, split, [], [])

    decoder = Decoder(folder, provenance)
    tables = format.read_rows(built, split, numbers, COLUMNS)
    eos_id = None
    if provenance.get("builder") == "openwebtext" or not format.holds_rows:
        eos = (provenance["tokenizer"] or {}).get("eos_id")
        eos_id = eos if provenance["recipe"].get("doc_eos") else None
    annotated = [
        annotate_row(n, table, decoder, eos_id, full)
        for n, table in zip(numbers, tables, strict=True)
    ]
    notes = [] if decoder.has_tokenizer else ["There is no tokenizer, so ids are shown."]
    if not format.holds_rows:
        notes.append("These files hold a stream of tokens. A row here is 1,024 of them in turn.")
    elif not any(feature["name"] == "labels" for feature in provenance["features"]):
        notes.append("There is no labels column, so no token is marked as supervised.")
    notes += unsupervised_answers(provenance.get("recipe") or {}, splits[split]["ledger"])
    return Survey(name, provenance, split, annotated, notes)


def _has_rows(provenance: Mapping[str, Any]) -> bool:
    return FORMATS[provenance["format"]].holds_rows


def _row_numbers(chosen: str | None, rows: int, split: str) -> list[int]:
    """The sorted, distinct row numbers that a text such as `0,5-7,-1` names."""
    if chosen is None:
        return sorted({0, rows - 1}) if rows else []
    numbers: set[int] = set()
    for item in [] if chosen == "none" else chosen.split(","):
        match = re.fullmatch(r"(-?\d{1,18})(?:-(-?\d{1,18}))?", item.strip())
        ends = [int(end) for end in match.groups(match[1])] if match else []
        if not all(-rows <= end < rows for end in ends):
            raise TokpackError(
                f"The {split} split has {counted(rows, 'row')}, numbered from 0, so --rows cannot "
                f"take {item}."
            )
        if not ends or ends[0] % rows > ends[1] % rows:
            raise TokpackError(
                f"--rows cannot take {shorten(item)}. Give numbers and rising ranges, as in 0,5-7,-1."
            )
        numbers.update(range(ends[0] % rows, ends[1] % rows + 1)[: _MOST_ROWS + 1])
        if len(numbers) > _MOST_ROWS:
            raise TokpackError(f"--rows names more than {_MOST_ROWS:,} rows. Choose fewer.")
    return sorted(numbers)
