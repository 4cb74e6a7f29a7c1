"""What both collators do: rows to flat columns, and flat columns to padded tensors."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, shorten
from tokpack.core.ragged import Ragged
from tokpack.packing.documents import IGNORED
from tokpack.packing.layout import LAYOUT_COLUMNS, SHIFTED, Layout, read_layout

Rows = Sequence[Mapping[str, Any]]


def column_names(rows: Rows) -> list[str]:
    first = next(iter(rows), None)
    if not (isinstance(first, Mapping) and "input_ids" in first):
        raise TokpackError("The collator takes a list of one or more rows with input_ids.")
    return list(first)


def read_rows(
    rows: Rows, eos_id: int | None, others: Iterable[str]
) -> tuple[Layout, dict[str, np.ndarray]]:
    """The rows' layout, and each per-token column of `others` that the rows have."""
    present = {name for row in rows for name in row}
    table = {name: _numbers(rows, name).to_arrow() for name in LAYOUT_COLUMNS if name in present}
    layout = read_layout(pa.table(table), eos_id)
    if _looks_shifted(layout):
        raise TokpackError(
            "Each label of these rows is the next token's id, and the model would shift them again. "
            f"Use unshifted labels. If the rows were made for nemo, keep their {SHIFTED}: give "
            "Trainer remove_unused_columns=False."
        )
    columns = {name: _numbers(rows, name) for name in others if name in present}
    for name, column in columns.items():
        if (is_off := column.lengths != layout.ids.lengths).any():
            raise TokpackError(
                f"Row {is_off.argmax()} of the batch has {name} and input_ids of different lengths."
            )
    return layout, {name: column.values for name, column in columns.items()}


def section_names(rows: Rows) -> list[list[str]]:
    """For each row, the section of each of its blocks."""
    if not all("block_section" in row and "block_idx" in row for row in rows):
        raise TokpackError(
            "Sections were asked for, but these rows have no block_section and block_idx. Build "
            "them with a schema or Scaffold, and give Trainer remove_unused_columns=False."
        )
    return [list(map(str, row["block_section"])) for row in rows]


def batch_width(lengths: np.ndarray, pad_to: int | None, subject: str) -> int:
    longest = int(lengths.max())
    if pad_to is not None and longest > pad_to:
        raise TokpackError(
            f"{subject.format(lengths.argmax())} has {longest:,} tokens, and pad_to is {pad_to:,}. "
            "Raise pad_to, or build the rows with a lower seq_len."
        )
    return pad_to or longest


def padded(values: np.ndarray, lengths: np.ndarray, width: int, fill: Any) -> np.ndarray:
    """A flat column as a rectangle, with `fill` after each short row."""
    if len(values) == len(lengths) * width:
        return values.reshape(len(lengths), width)
    rectangle = np.full((len(lengths), width), fill, values.dtype)
    rectangle[np.arange(width) < lengths[:, None]] = values
    return rectangle


def padded_positions(positions: np.ndarray, lengths: np.ndarray, width: int) -> np.ndarray:
    """Position ids as a rectangle, in which added padding counts as one more document."""
    is_full = len(positions) == len(lengths) * width
    return padded(positions, lengths, width, 0 if is_full else np.arange(width) - lengths[:, None])


def _looks_shifted(layout: Layout) -> bool:
    if layout.labels is None:
        return False
    ids, labels = layout.ids.values, layout.labels
    is_ignored = labels == IGNORED
    if (is_ignored | (labels == ids)).all():
        return False
    return bool(is_ignored[-1] and (is_ignored[:-1] | (labels[:-1] == ids[1:])).all())


def _numbers(rows: Rows, name: str) -> Ragged:
    arrays = []
    for index, row in enumerate(rows):
        if name not in row:
            raise TokpackError(
                f"Row {index} of the batch lacks {name}, which another has. "
                "Batch only rows with the same columns."
            )
        arrays.append(_array(row[name]))
        if arrays[-1].ndim != 1 or arrays[-1].dtype.kind not in "biuf":
            raise TokpackError(
                f"Row {index} of the batch has {shorten(row[name], 40)} for {name}. "
                "Give it a list of numbers."
            )
    # An empty list would make floats of the rest.
    filled = [array for array in arrays if len(array)] or [np.zeros(0, np.int64)]
    return Ragged.from_lengths(np.concatenate(filled), [len(array) for array in arrays])


def _array(values: Any) -> np.ndarray:
    # Reading lists is most of a collator's time, and `struct` is four times as fast as NumPy.
    if isinstance(values, list) and values and (kind := type(values[0])) in (int, bool, float):
        code = "d" if kind is float else "q"
        with suppress(struct.error):
            array = np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)
            return array.astype(np.int64 if kind is int else kind)
    return np.asarray(values)
