"""A plan is a value: the units of each split, and what makes the rows of any one of them.

Folders, `datasets` caches, streams and `stats` all get their rows from one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.core.ragged import regroup
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats.format import WriterSpec
from tokpack.planning.content import OnRows, Sharing, UnitReader, Units
from tokpack.planning.resolved import Resolved
from tokpack.processors import pipeline
from tokpack.processors.processor import Processor
from tokpack.processors.reduce_vocab import input_reducer

# A stream's checkpoint counts tables, so a change here would break the stored ones.
_TABLE_TOKENS = 2**17


@dataclass(frozen=True)
class RowMaker:
    """All that a worker gets beside its unit."""

    reader: UnitReader
    steps: Sequence[Processor]
    spec: WriterSpec

    def rows(self, unit: Unit, ledger: Ledger, on_rows: OnRows = None) -> Iterator[pa.Table]:
        tables = _even_tables(self.reader.tables(unit, ledger, on_rows), self.spec.row_length)
        return _counted(pipeline.process(self.steps, tables, unit, ledger), unit, ledger)

    def packed_rows(self, unit: Unit, ledger: Ledger, on_rows: OnRows = None) -> Iterator[pa.Table]:
        """The unit's rows before any processor, in tables of any size."""
        return _counted(self.reader.tables(unit, ledger, on_rows), unit, ledger)


@dataclass(frozen=True)
class Plan:
    resolved: Resolved
    units: Units
    maker: RowMaker

    @property
    def all_units(self) -> list[Unit]:
        return list(chain(*self.units.values()))


def make_plan(
    resolved: Resolved, engine: Engine, *, fills_cache: bool = False, for_folder: bool = False
) -> Plan:
    """Do all the work that comes before the first row, with `engine` for any that is parallel."""
    content, steps = resolved.content, resolved.steps
    plan_key = digest([resolved.identity.key, resolved.local_version]) if for_folder else None
    units, reader = content.divide(engine, Sharing(fills_cache, plan_key, for_folder))
    schema = resolved.schema or _schema_from_sample(resolved, units, reader)
    reducer = input_reducer(steps)
    id_limit = len(reducer.vocab) if reducer else content.vocab_size
    shard_tokens = resolved.record["recipe"].get("shard_tokens", 0)
    spec = WriterSpec(schema, content.row_length, id_limit, shard_tokens)
    return Plan(resolved, units, RowMaker(reader, steps, spec))


def _schema_from_sample(resolved: Resolved, units: Units, reader: UnitReader) -> pa.Schema:
    content = resolved.content
    tables = (
        _even_tables(reader.tables(u, Ledger()), content.row_length) for u in chain(*units.values())
    )
    return content.schema_after(resolved.steps, next(chain.from_iterable(tables), None))


def _even_tables(tables: Iterator[pa.Table], row_length: int) -> Iterator[pa.Table]:
    return regroup(tables, max(1, _TABLE_TOKENS // row_length))


def _counted(tables: Iterator[pa.Table], unit: Unit, ledger: Ledger) -> Iterator[pa.Table]:
    for table in filter(len, tables):
        ledger.rows += len(table)
        ledger.row_tokens += pc.sum(pc.list_value_length(table["input_ids"])).as_py()
        yield table
    ledger.check_balance(f"unit {unit.index} of {unit.split}")
