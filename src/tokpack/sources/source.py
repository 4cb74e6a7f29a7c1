"""What every source offers: segments to plan with, and blocks of records to read."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from tokpack.core import limits
from tokpack.sources.columns import Columns

SEGMENTS_A_UNIT = 4


class BadRecord(Exception):
    """Why one record cannot be used. `on_bad_record` decides what follows."""


class SuspectRecord(dict[str, Any]):
    """A record that is used, though it may be misread. It is counted under `name` and warned of."""

    def __init__(self, record: dict[str, Any], name: str, problem: str) -> None:
        super().__init__(record)
        self.name, self.problem = name, problem


class Segment(NamedTuple):
    """A range of a source that can be read alone, in the source's own measure: bytes or rows."""

    start: int
    stop: int
    weight: int  # Roughly its bytes.
    records: int | None = None  # Where known without reading.


class Line(NamedTuple):
    """The line at an offset. Its number costs a read from the file's start, so is found only if shown."""

    source: "Source"
    offset: int

    def __str__(self) -> str:
        return self.source.line_at(self.offset)


Place = str | Line


@dataclass(frozen=True)
class Block:
    """Consecutive records. They are parsed only when used, so counting and skipping are cheap."""

    items: list[Any] | pa.RecordBatch
    weight: int
    place: Callable[[int], Place]
    # Turns one item of a list into a record, or raises `BadRecord`.
    parse: Callable[[Any], Any] = lambda item: item
    unread: tuple[str, ...] = ()  # The columns of a table that `items` lack.
    # Its source's index in the split, and its first record's number there. The reader sets them.
    source: int = 0
    first: int = 0

    def sliced(self, start: int, stop: int, source: int, first: int) -> "Block":
        items, place = self.items[start:stop], lambda index: self.place(start + index)
        return Block(items, self.weight, place, self.parse, self.unread, source, first + start)


class Source(ABC):
    """One file, or one split of a dataset object."""

    name: str  # Relative and free of credentials, as it is published.
    label: str  # As messages show it.
    size: int
    version: str  # Changes when the content does.
    uncacheable_reason = ""  # Why the version may miss a change.
    local_version = ""  # Changes whenever a local file is written, moved or copied.
    changed_at = 0.0  # When a local file was last written or copied, whatever time it was given.
    is_slow_to_read = False

    @property
    def stateful_code(self) -> str | None:
        """The name of the code that makes its records, if reading has changed that code's state."""
        return None

    def segments(self, weight: int) -> list[Segment]:
        """Ranges of about `weight` bytes each, where the format can be split."""
        return [Segment(0, self.size, self.size)]

    @abstractmethod
    def read(self, start: int, stop: int, columns: Columns) -> Iterator[Block]:
        """The records of consecutive segments."""

    def counts(self, start: int, stop: int, columns: Columns) -> Iterator[int]:
        """How many records `read` gives, block by block."""
        return (len(block.items) for block in self.read(start, stop, columns))

    def content_key(self, start: int, stop: int, columns: Columns) -> Any:
        """The token cache's key for these segments, which differs if their records do."""
        if self.uncacheable_reason:
            return uuid.uuid4().hex
        return [self.local_version, self.size, self.version]

    def checksum(self, start: int, stop: int, columns: Columns) -> str | None:
        """A hash that changes if the records do, and that a copy keeps, or None if none is cheap."""
        return None

    def line_at(self, offset: int) -> str:
        return f"{self.label}, byte {offset}"

    def is_unchanged(self) -> bool:
        return True


def in_blocks(
    numbered: Iterable[tuple[Any, int, int]],
    label: str,
    parse: Callable[[Any], Any] = lambda item: item,
) -> Iterator[Block]:
    """Gather (item, weight, number) triples. `label` and the number make up an item's place."""

    def block(items: list[Any], weight: int, numbers: list[int]) -> Block:
        return Block(items, weight, lambda index: f"{label} {numbers[index]}", parse)

    items, weight, numbers = [], 0, []
    for item, item_weight, number in numbered:
        items.append(item)
        numbers.append(number)
        weight += item_weight + 16  # Empty records take room too.
        if weight >= limits.BATCH_BYTES:
            yield block(items, weight, numbers)
            items, weight, numbers = [], 0, []
    if items:
        yield block(items, weight, numbers)
