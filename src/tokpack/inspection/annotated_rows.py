"""One row as documents, and each document as spans of text that the masks treat alike."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, counted, printable
from tokpack.inspection.decoding import Decoder
from tokpack.packing.documents import IGNORED, ORIGINS
from tokpack.packing.layout import SHIFTED, Layout, read_layout

_PER_TOKEN = ("labels", "attention_mask", "position_ids", "scaffold_mask", "block_idx")
COLUMNS = ("input_ids", *_PER_TOKEN, "seq_lengths", SHIFTED, "block_section", *ORIGINS.names)
# This many repeats of padding or a special token, or more, are shown once with their count.
_REPEATS = 3
# The tokens that are shown at each end of a long row.
_END_TOKENS = 1024
# Tokens decoded beyond a cut, which may fall inside a character.
_MARGIN = 8
_BY_CHOICE = {
    "last": "Only each sample's last answer is supervised, since supervise is last.",
    "each": "Each answer is supervised in a sample of its own, since supervise is each.",
}
_BY_COUNT = {
    "answers_marked_off": "marked in the input, as by weight: 0",
    "answers_in_prompts": "inside a prompt, where only the completion is trained on",
}


class Role(Enum):
    """How the masks treat a token. The values are the legend's words."""

    TEXT = "text"
    SUPERVISED = "supervised"
    IGNORED = "not supervised"
    SCAFFOLD = "scaffold"
    PADDING = "padding"
    FAULT = "supervised padding"


@dataclass(frozen=True)
class Span:
    tokens: list[str]  # Each token's text, printable except for line feeds.
    role: Role
    is_special: bool
    in_odd_block: bool
    block_label: str  # Empty unless a block starts or ends here.

    def as_dict(self) -> dict[str, Any]:
        text, block = "".join(self.tokens), self.block_label or None
        return {"text": text, "role": self.role.value, "special": self.is_special, "block": block}


@dataclass(frozen=True)
class Piece:
    """A document, a run of padding, or with no spans the tokens that are left out."""

    title: str
    start: int
    stop: int
    spans: list[Span]


@dataclass(frozen=True)
class Row:
    number: int
    pieces: list[Piece]  # Only the pieces shown. The other fields cover the whole row.
    documents: int
    edges: list[int]  # The boundaries of documents and runs of padding.
    roles: list[Role]
    warnings: list[str]

    @property
    def summary(self) -> str:
        counts = Counter(self.roles)
        words = [counted(len(self.roles), "token"), counted(self.documents, "document")]
        words += [f"{counts[r]:,} {r.value}" for r in Role if counts[r] and r is not Role.TEXT]
        return ", ".join(words)

    def as_dict(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "tokens": len(self.roles),
            "documents": self.documents,
            "tokens_by_role": dict(Counter(role.value for role in self.roles)),
            "warnings": self.warnings,
            "parts": [
                vars(piece) | {"spans": [span.as_dict() for span in piece.spans]}
                for piece in self.pieces
            ],
        }

    @property
    def runs(self) -> list[list[tuple[Role, int]]]:
        """For each document or run of padding, its runs of one role with their lengths."""
        return [
            [(role, len(list(run))) for role, run in groupby(self.roles[start:stop])]
            for start, stop in pairwise(self.edges)
        ]


def annotate_row(
    number: int, row: pa.Table, decoder: Decoder, frame_eos: int | None = None, full: bool = False
) -> Row:
    """Annotate a stored row. `frame_eos` ends documents if no column marks their boundaries."""
    ids = decoder.original("input_ids", np.array(row["input_ids"][0].as_py() or [], np.int64))
    columns, warnings = _per_token(row, len(ids))
    if "labels" in columns:
        columns["labels"] = decoder.original("labels", columns["labels"].astype(np.int64))
    layout = _layout(row, {"input_ids": ids, **columns}, frame_eos, warnings)
    is_real = layout.is_real & (columns.get("attention_mask", 1) != 0)

    roles = np.where(is_real, np.array(Role.TEXT), np.array(Role.PADDING))
    if (labels := layout.labels) is not None:
        columns["labels"] = labels
        roles[is_real] = Role.IGNORED
        roles[is_real & (labels != IGNORED)] = Role.SUPERVISED
        roles[~is_real & (labels != IGNORED)] = Role.FAULT
    if "scaffold_mask" in columns:
        roles[is_real & (columns["scaffold_mask"] != 0)] = Role.SCAFFOLD
    warnings += _mask_warnings(ids, columns, is_real, layout.starts_document)

    sections = row["block_section"][0].as_py() if "block_section" in row.column_names else None
    blocks = columns.get("block_idx", np.full(len(ids), -1)).astype(int).tolist()
    is_special = [token in decoder.special_ids for token in ids.tolist()]
    kinds = list(zip(roles.tolist(), is_special, blocks, strict=True))
    edges = [*layout.run_starts().tolist(), len(ids)]
    documents, origins = np.cumsum(layout.starts_document), _origins(row)

    def pieces_between(first: int, last: int) -> Iterator[Piece]:
        lead = max(first - _MARGIN, 0)
        texts = [
            printable(text.replace("\t", "\N{RIGHTWARDS ARROW TO BAR}"))
            for text in decoder.texts(ids[lead : last + _MARGIN].tolist())
        ]
        for start, stop in pairwise(edges):
            if (low := max(start, first)) < (high := min(stop, last)):
                title = f"document {documents[start]}" if layout.is_real[start] else "padding"
                title += origins.get(int(documents[start]) - 1, "") if layout.is_real[start] else ""
                spans = _spans(texts[low - lead : high - lead], kinds[low:high], sections or [])
                yield Piece(title, start, stop, spans)

    # Padding is shown in a few characters, so the ends are counted in other tokens.
    real = np.flatnonzero(is_real)
    if full or len(real) <= 2 * _END_TOKENS:
        pieces = [*pieces_between(0, len(ids))]
    else:
        head, tail = int(real[_END_TOKENS]), int(real[-_END_TOKENS])
        gap = Piece(f"{counted(tail - head, 'token')} left out (--full shows them)", head, tail, [])
        pieces = [*pieces_between(0, head), gap, *pieces_between(tail, len(ids))]
    return Row(number, pieces, int(documents.max(initial=0)), edges, roles.tolist(), warnings)


def _origins(row: pa.Table) -> dict[int, str]:
    """Where each piece comes from, as words for its title."""
    columns = [row[name][0].as_py() for name in ORIGINS.names if name in row.column_names]
    if len(columns) < 3 or not all(isinstance(column, list) for column in columns):
        return {}
    return {
        number: printable(
            f" ({''.join(f'{p}: ' for p in corpus)}{source}, record {record}, from token {start})"
        )
        for number, (source, record, start, *corpus) in enumerate(zip(*columns, strict=False))
    }


def unsupervised_answers(recipe: Mapping[str, Any], ledger: Mapping[str, Any]) -> list[str]:
    """Why an answer in chat rows may have no labels. Rows hold no reasons, but their recipe does."""
    notes = [note for choice, note in _BY_CHOICE.items() if recipe.get("supervise") == choice]
    return notes + [
        f"Not supervised in this split: {counted(count, 'answer')} {reason}."
        for name, reason in _BY_COUNT.items()
        if (count := ledger.get(name))
    ]


def _per_token(row: pa.Table, size: int) -> tuple[dict[str, np.ndarray], list[str]]:
    """The columns with a number for each token, and warnings of those that hold something else."""
    columns, warnings = {}, []
    for name in (name for name in _PER_TOKEN if name in row.column_names):
        value = row[name][0].as_py()
        is_fit = isinstance(value, list) and len(value) == size
        if is_fit and all(isinstance(item, int | float) for item in value):
            columns[name] = np.array(value)
        else:
            warnings.append(f"{name} does not hold a number for each token, so it is not shown.")
    return columns, warnings


def _layout(
    row: pa.Table, columns: dict[str, np.ndarray], frame_eos: int | None, warnings: list[str]
) -> Layout:
    table = pa.table({name: [values] for name, values in columns.items()})
    if SHIFTED in row.column_names:
        table = table.append_column(SHIFTED, row[SHIFTED])
    if "seq_lengths" in row.column_names:
        try:
            return read_layout(table.append_column("seq_lengths", row["seq_lengths"]))
        except TokpackError:
            warnings.append("seq_lengths does not fit the row, so it is not shown.")
    if frame_eos is None or "position_ids" in columns:
        return read_layout(table)
    layout = read_layout(table, frame_eos)
    # The frame's two tokens are not documents of their own.
    if (real := int(layout.is_real.sum())) > 1:
        layout.starts_document[[1, real - 1]] = False
    return layout


def _mask_warnings(
    ids: np.ndarray, columns: dict[str, np.ndarray], is_real: np.ndarray, starts: np.ndarray
) -> list[str]:
    """Warnings of likely mistakes in labels and positions, which are hard to see by eye."""
    warnings = []
    if (labels := columns.get("labels")) is not None:
        is_labelled = labels != IGNORED
        if not is_labelled.any():
            warnings.append("No token is supervised.")
        if count := int((is_labelled & ~is_real).sum()):
            warnings.append(f"The loss falls on {counted(count, 'token')} of padding.")
        if count := int((is_labelled & is_real & (labels != ids)).sum()):
            warnings.append(f"labels differs from input_ids at {counted(count, 'token')}.")
    if "position_ids" in columns and (count := int((columns["position_ids"][starts] != 0).sum())):
        warnings.append(f"position_ids does not start at 0 in {counted(count, 'document')}.")
    return warnings


def _spans(
    texts: list[str], kinds: list[tuple[Role, bool, int]], sections: list[str]
) -> list[Span]:
    spans: list[Span] = []
    last_block, last_section = -1, ""
    for (role, is_special, block), run in groupby(zip(kinds, texts, strict=True), lambda t: t[0]):
        tokens = [text for _, text in run]
        if is_special or role in (Role.PADDING, Role.FAULT):
            tokens = _without_repeats(tokens)
        label = ""
        if block >= 0 and block != last_block:
            section = " ".join(str(sections[block]).split()) if block < len(sections) else ""
            label = printable(f"{block} {section if section != last_section else ''}".strip())
            last_section = section
        elif block < 0 <= last_block and role is spans[-1].role:
            label = "no block"
        # A mask that changes inside a character must still show.
        tokens = [text for text in tokens if text] or ["\N{MIDDLE DOT}"]
        spans.append(Span(tokens, role, is_special, block >= 0 and block % 2 == 1, label))
        last_block = block
    return spans


def _without_repeats(tokens: list[str]) -> list[str]:
    shown = []
    for text, run in groupby(tokens):
        count = len(list(run))
        shown += [f"{text.rstrip(' ')} ×{count:,} "] if count >= _REPEATS else [text] * count
    return shown
