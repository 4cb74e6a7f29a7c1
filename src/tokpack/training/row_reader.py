"""Stored rows by their numbers, as dicts whose lists of numbers are NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.ragged import Ragged
from tokpack.training.row_groups import RowGroups

Row = dict[str, Any]


class RowReader:
    """A reader that caches a row group for each lane, so that a loop reads no group twice."""

    def __init__(self, groups: RowGroups, lanes: int) -> None:
        self._groups, self._lanes = groups, lanes
        # The lanes take turns, so the group that was used longest ago is one that its lane has left.
        self._columns = functools.lru_cache(lanes)(lambda group: _columns(groups.read(group)))

    def __reduce__(self) -> tuple[type[Self], tuple[RowGroups, int]]:
        return type(self), (self._groups, self._lanes)

    def read(self, numbers: np.ndarray) -> list[Row]:
        edges, columns = self._groups.edges, self._columns
        owners = edges.searchsorted(numbers, "right") - 1
        pairs = zip(owners.tolist(), (numbers - edges[owners]).tolist(), strict=True)
        return [{name: at(i) for name, at in columns(group).items()} for group, i in pairs]

    def clear(self) -> None:
        self._columns.cache_clear()


def _columns(table: pa.Table) -> dict[str, Callable[[int], Any]]:
    return {name: _value_getter(table[name]) for name in table.column_names}


def _value_getter(column: pa.ChunkedArray) -> Callable[[int], Any]:
    """A function from a row's number to its value, which is the caller's to keep or change."""
    inner = getattr(column.type, "value_type", pa.null())
    is_numbers = pa.types.is_integer(inner) or pa.types.is_floating(inner) or inner == pa.bool_()
    is_list = pa.types.is_nested(column.type)
    if not (is_list and is_numbers) or column.null_count or pc.list_flatten(column).null_count:
        return lambda row: column[row].as_py()
    ragged = Ragged.from_arrow(column)
    values, offsets = ragged.values, ragged.offsets.tolist()
    return lambda row: values[offsets[row] : offsets[row + 1]].copy()
