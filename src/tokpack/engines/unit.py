"""The unit: the granularity of parallelism, streaming shards, resuming and cluster tasks."""

from dataclasses import dataclass, field
from typing import TypeVar


@dataclass(frozen=True)
class Unit:
    """Documents that are packed on their own. The code that plans a unit also reads it."""

    split: str
    index: int
    weight: int  # Roughly the bytes of its input.
    has_repeats: bool = field(default=False, kw_only=True)  # Whether a document may come twice.


AnyUnit = TypeVar("AnyUnit", bound=Unit)


@dataclass(frozen=True)
class RowRange(Unit):
    """A range of rows that need no packing."""

    start: int
    stop: int
