"""Read a unit as batches of records."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, listing, named
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.engines.unit import Unit
from tokpack.sources.columns import Columns
from tokpack.sources.inputs import Input
from tokpack.sources.records import Records, example
from tokpack.sources.source import BadRecord, Block, Source
from tokpack.storage.threads import read_ahead

_MOST_CHECKSUMS = 1000
_SEARCHED_BYTES = 32 * limits.MIB


class Extent(NamedTuple):
    """Consecutive segments of one source."""

    source: int
    start: int
    stop: int
    first: int = 0  # The number of its first record in the source, where they were counted.


@dataclass(frozen=True)
class InputUnit(Unit):
    """A run of the input."""

    origin: str  # The split of the input that `extents` count in.
    extents: tuple[Extent, ...]
    skip: int = 0  # Records before the unit's first, in its extents.
    records: int | None = None  # None takes all that the extents hold.
    windows: tuple[int, ...] = ()


@contextmanager
def reading(source: Source) -> Iterator[Source]:
    """Name the source in any error of its decoders."""
    try:
        yield source
    except BadRecord as error:
        raise TokpackError(f"{source.label} {error}") from error
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, pa.ArrowException) as error:
        raise TokpackError(
            f"Cannot read {source.label}: {first_line(error)}. "
            "If it is cut off or damaged, fetch it again; if it is misnamed, rename it."
        ) from error


def checksum_unit(input: Input, unit: InputUnit, columns: Columns) -> str | None:
    """A hash of what `read_unit` reads, if every source can give one at little cost."""
    # The unit may read very little of a large file, and opening tiny files is most of their cost.
    if input.options.max_docs is not None or len(unit.extents) > _MOST_CHECKSUMS:
        return None
    columns = _with_filters(columns, input)
    checksums = []
    for extent in unit.extents:
        with reading(input.splits[unit.origin][extent.source]) as source:
            checksums.append(source.checksum(extent.start, extent.stop, columns))
    if None in checksums:
        return None
    return digest([checksums, unit.extents, unit.skip, unit.records, unit.windows])[:32]


def read_unit(
    input: Input,
    unit: InputUnit,
    columns: Columns,
    ledger: Ledger,
    checks_filters: bool = True,
) -> Iterator[Records]:
    if checks_filters and unit.index == 0:
        check_filter_columns(input, unit.origin, columns, ledger)
    columns = _with_filters(columns, input)
    split, skip_bad = input.splits[unit.origin], input.options.on_bad_record == "skip"
    for blocks in _batches(_blocks(input, unit, columns)):
        records = Records(blocks, columns, ledger, skip_bad, split)
        if input.options.filters:
            records.filter(input.options.filters)
        yield records


def check_filter_columns(input: Input, split: str, columns: Columns, ledger: Ledger) -> None:
    """Report a filter's column that a split's whole start lacks, since it is likely mistyped.

    It reads on its own, so the answer is the same however the split is cut into units.
    """
    unseen, start = [condition for group in input.options.filters for condition in group], None
    columns = _with_filters(columns, input)
    for block in _first_blocks(input, split, columns) if unseen else ():
        records = Records([block], columns, Ledger(), skip_bad=True)
        start = start or (records.place(0) if records.live.any() else None)
        if not (unseen := [c for c in unseen if not records.has(c.column)]):
            return
    if not start:
        return
    names = dict.fromkeys(condition.column for condition in unseen)
    problem = f"and the unit's other records have no column {listing(names)} to filter by. Check the name."
    if input.options.on_bad_record != "skip" and not all(c.holds(None) for c in unseen):
        raise TokpackError(
            f"{start} {problem} If it is only rare, set {named('on_bad_record', 'skip')}."
        )
    ledger.counts["filter_columns_not_found"] += len(names)
    ledger.examples["filter_columns_not_found"] = example(start, problem)


def _with_filters(columns: Columns, input: Input) -> Columns:
    return columns.with_paths([c.column for group in input.options.filters for c in group])


def _first_blocks(input: Input, split: str, columns: Columns) -> Iterator[Block]:
    """The blocks of at least a split's first unit and first entry of the token cache."""
    weight = 2 * max(input.options.unit_bytes, _SEARCHED_BYTES)
    records = input.options.max_docs or 2**63
    for source in input.splits[split]:
        with reading(source):
            for segment in source.segments(_SEARCHED_BYTES):
                for block in source.read(segment.start, segment.stop, columns):
                    yield block
                    if (records := records - len(block.items)) <= 0:
                        return
                if (weight := weight - segment.weight) <= 0:
                    return


def _blocks(input: Input, unit: InputUnit, columns: Columns) -> Iterator[Block]:
    start, stop = unit.skip, 2**63 if unit.records is None else unit.skip + unit.records
    for extent in unit.extents:
        with reading(input.splits[unit.origin][extent.source]) as source:
            first, blocks = extent.first, source.read(extent.start, extent.stop, columns)
            is_whole = (extent.start, extent.stop) == (0, source.size) and source.is_slow_to_read
            for block in read_ahead(blocks) if is_whole else blocks:
                size = len(block.items)
                if size and start < size:
                    yield block.sliced(max(start, 0), stop, extent.source, first)
                start, stop, first = start - size, stop - size, first + size
                if stop <= 0:
                    return


def _batches(blocks: Iterator[Block]) -> Iterator[list[Block]]:
    """Group blocks, since a batch has a fixed cost. The first is small, as a stream waits for it."""
    batch: list[Block] = []
    weight, enough = 0, limits.BATCH_BYTES // 2
    for block in blocks:
        is_arrow = not isinstance(block.items, list)
        if batch and is_arrow:
            yield batch
            batch, weight = [], 0
        batch.append(block)
        weight += block.weight
        if is_arrow or weight >= enough:
            yield batch
            # Reached by two full blocks, though each may be a little over or under its size.
            batch, weight, enough = [], 0, 3 * limits.BATCH_BYTES // 2
    if batch:
        yield batch
