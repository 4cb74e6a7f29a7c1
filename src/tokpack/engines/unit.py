"""The unit: the one grain of parallelism, streaming shards, resume and cluster tasks."""

from dataclasses import dataclass, field
from typing import TypeVar


@dataclass(frozen=True)
class Unit:
    """Documents that are packed on their own. Whoever plans a kind of unit also reads it."""

    split: str
    index: int
    weight: int  # Roughly the bytes of its input.
    has_repeats: bool = field(default=False, kw_only=True)  # Whether a document may come twice.


AnyUnit = TypeVar("AnyUnit", bound=Unit)


@dataclass(frozen=True)
class RowRange(Unit):
    """Rows that need no packing, by their numbers."""

    start: int
    stop: int
