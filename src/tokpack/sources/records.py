"""A batch of records, each of which is used, skipped and counted, or refused by its place."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, named, shorten
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import ranges
from tokpack.sources.arrow_values import restorer
from tokpack.sources.columns import Columns, MissingColumn
from tokpack.sources.filters import Filters
from tokpack.sources.nested import field_of, struct_field
from tokpack.sources.source import BadRecord, Block, Line, Place, Source, SuspectRecord


def example(place: Place, problem: str) -> str | dict[str, Any]:
    """An entry of `Ledger.examples`. Every unit makes one, so its line number is worked out later."""
    if isinstance(place, Line):
        return {
            "source": place.source.name,
            "version": place.source.version,
            "offset": place.offset,
            "problem": problem,
        }
    return f"{place} {problem}"


def bad_record(place: Place, problem: str) -> TokpackError:
    return TokpackError(
        f"{place} {problem}\nTo skip and count such records, set {named('on_bad_record', 'skip')}."
    )


def is_null(value: Any) -> bool:
    """Whether a value is None or NaN, which pandas writes for a blank."""
    return value is None or (isinstance(value, float) and value != value)


class Records:
    """A batch of records. Those that are no longer `live` have been counted as skipped."""

    def __init__(
        self,
        blocks: Sequence[Block],
        wanted: Columns,
        ledger: Ledger,
        skip_bad: bool,
        split: Sequence[Source] = (),
    ) -> None:
        """`blocks` are any number of lists, or one Arrow batch. They come from `split`."""
        self._blocks, self._ledger, self._skip_bad, self.split = blocks, ledger, skip_bad, split
        sizes = [len(block.items) for block in blocks]
        *self._starts, size = 0, *accumulate(sizes)
        # The index of each record's source in the split, and the record's number there.
        self.sources = np.repeat([block.source for block in blocks], sizes)
        self.numbers = ranges([block.first for block in blocks], sizes)
        self.live = np.ones(size, bool)
        self.paths = wanted.paths
        # All that was counted, for the token cache: whether as skipped, its name, and which records.
        self.events: list[tuple[bool, str, Any]] = []
        self._counted: set[tuple[str, int]] = set()
        ledger.documents += size
        # For each record, the names of its other columns, where the builder warns of those.
        self.unread: list[tuple[str, ...]] = [()] * size
        self.columns: dict[str, list[Any] | pa.Array]
        if isinstance(batch := blocks[0].items, pa.RecordBatch):
            self.columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            self.unread = [blocks[0].unread] * size
        else:
            self.columns = self._parse(wanted)
        for path in wanted.nested:
            if path.partition(".")[0] in self.columns:
                self._add_nested(path, is_needed=path in (*wanted.content, *wanted.named))

    def __len__(self) -> int:
        return len(self.live)

    def place(self, index: int) -> Place:
        which = bisect_right(self._starts, index) - 1
        return self._blocks[which].place(index - self._starts[which])

    def values(self, name: str, drops_nulls: bool = False) -> list[Any]:
        """A column as Python objects, with None where a record lacks it."""
        column = self.columns.get(name, [None] * len(self))
        if isinstance(column, list):
            return column
        try:
            values = column.to_pylist()
        except UnicodeDecodeError:
            values = [self._decoded(column, index) for index in range(len(self))]
        restore = restorer(column.type, drops_nulls)
        return list(map(restore, values)) if restore else values

    def dicts(self) -> list[dict[str, Any]]:
        """Each record, without its null columns and the null fields that Arrow fills structs with."""
        dicts: list[dict[str, Any]] = [{} for _ in range(len(self))]
        for name in sorted(self.columns):
            for record, value in zip(dicts, self.values(name, drops_nulls=True), strict=True):
                if not is_null(value):
                    record[name] = value
        return dicts

    def skip(self, which: np.ndarray, reason: str) -> None:
        skipped = np.flatnonzero(which & self.live)
        self._ledger.skipped[reason] += len(skipped)
        self.events.append((True, reason, skipped))
        self.live &= ~which

    def filter(self, filters: Filters) -> None:
        values = {c.column: self.nested(c.column) for group in filters for c in group}
        fails = np.zeros(len(self), bool)
        for index in np.flatnonzero(self.live).tolist():
            try:
                fails[index] = not any(
                    all(condition.holds(values[condition.column][index]) for condition in group)
                    for group in filters
                )
            except BadRecord as error:
                self.reject(index, str(error))
        self.skip(fails, "filtered")

    def has(self, path: str) -> bool:
        """Whether there is such a column, or some record has such a nested field."""
        return path in self.columns or any(value is not None for value in self.nested(path))

    def reject(self, index: int, problem: str) -> None:
        """Refuse or skip a bad record. `problem` continues a sentence that starts with its place."""
        if not self.live[index]:
            return
        if not self._skip_bad:
            raise bad_record(self.place(index), problem)
        self.note("bad_record", index, problem)
        self._ledger.skipped["bad_record"] += 1
        self.events.append((True, "bad_record", [index]))
        self.live[index] = False

    def count(self, name: str, index: int, problem: str) -> None:
        """Count a record that is used but deserves a warning, once however many columns show it."""
        if (name, index) not in self._counted:
            self._counted.add((name, index))
            self.add(name, [index], problem)

    def add(self, name: str, indices: Sequence[int], problem: str) -> None:
        """Count one case of something in each of these records. With no `problem`, none is warned of."""
        if len(indices):
            self._ledger.counts[name] += len(indices)
            self.events.append((False, name, indices))
            self.note(name, indices[0], problem)

    def count_unread(self, phrase: str, names: Mapping[str, int]) -> None:
        """Count unread fields, given how many records have each name."""
        shown = Counter[str]()
        for name, count in names.items():
            shown[shorten(name)] += count
        if shown:
            self._ledger.count_unread(phrase, shown)

    def note(self, name: str, index: int, problem: str) -> None:
        """Keep the first case of something that the ledger counts, for its warning."""
        if problem and name not in self._ledger.examples:
            self._ledger.examples[name] = example(self.place(index), problem)

    def _parse(self, wanted: Columns) -> dict[str, list[Any]]:
        parsed: list[dict[str, Any]] = []
        matches: dict[tuple[str, ...], dict[str, str]] = {}
        unread: dict[tuple[str, ...], tuple[str, ...]] = {}
        for block in self._blocks:
            for item in block.items:
                try:
                    record = block.parse(item)
                    if not isinstance(record, dict):
                        raise BadRecord(
                            f"is {shorten(record, 40)}, not an object with named columns. Write "
                            f'{{"{wanted.content[0]}": ...}} for each, or if a JSON Lines file holds '
                            f"one array of such objects, set {named('input_format')} to json."
                        )
                    if isinstance(record, SuspectRecord):
                        self.count(record.name, len(parsed), record.problem)
                    keys = tuple(record)
                    if (found := matches.get(keys)) is None:
                        found = matches[keys] = wanted.in_record(keys)
                        unread[keys] = wanted.unread(keys, found)
                    if wanted.warns_of_others:
                        self.unread[len(parsed)] = block.unread or unread[keys]
                    parsed.append({name: record[spelling] for name, spelling in found.items()})
                except (BadRecord, MissingColumn) as error:
                    self.reject(len(parsed), str(error))
                    parsed.append({})
        names = {name for found in matches.values() for name in found}
        return {name: [record.get(name) for record in parsed] for name in names}

    def nested(self, path: str) -> list[Any]:
        """A column, or where none has this name, the field that its dots lead to."""
        if path in self.columns or "." not in path:
            return self.values(path)
        values: list[Any] = [None] * len(self)
        for index, value in enumerate(self.values(path.partition(".")[0])):
            with suppress(MissingColumn):
                values[index] = field_of(value, path)
        return values

    def _add_nested(self, path: str, is_needed: bool) -> None:
        """Make the field a column. A JSON record may lack one that is not needed."""
        root = path.partition(".")[0]
        field = None if path in self.columns else struct_field(self.columns[root], path)
        if field is not None:
            self.columns[path] = field
            return
        is_table = isinstance(self.columns[root], pa.StructArray)
        values = list(self.values(path))
        for index, value in enumerate(self.values(root)):
            try:
                values[index] = field_of(value, path) if values[index] is None else values[index]
            except MissingColumn as error:
                if is_needed or is_table:
                    self.reject(index, str(error))
        if is_needed or any(value is not None for value in values):
            self.columns[path] = values

    def _decoded(self, column: pa.Array, index: int) -> Any:
        try:
            return column[index].as_py()
        except UnicodeDecodeError:
            self.reject(index, "holds a string that is not UTF-8. Fix it.")
            return None
