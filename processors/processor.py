"""The contract of a processor, and how it runs on a builder's tables and under `.map`."""

import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack.core.errors import TokpackError, counted, listing, shorten, warn
from tokpack.core.ragged import Ragged, is_list
from tokpack.tokenizing.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Context:
    """What surrounds a processor in a builder."""

    tokenizer: Tokenizer | None  # Synthetic rows have none.
    earlier: Sequence["Processor"]
    later: Sequence["Processor"]
    row_length: int | None  # None where short rows are kept.


class Processor(ABC):
    """Maps a table of rows to new or changed columns of the same rows.

    A subclass declares its `features`, computes them in `process`, and must pickle. Its settings
    are its public attributes, unless it overrides `settings`.

    >>> import datasets, pyarrow as pa, pyarrow.compute as pc
    >>> from tokpack.processors import Processor
    >>> class Length(Processor):
    ...     def features(self, schema):
    ...         return {"length": pa.int32()}
    ...     def process(self, rows, counts):
    ...         return {"length": pc.list_value_length(rows["input_ids"])}
    >>> datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]]}).map(Length(), batched=True)[0]
    {'input_ids': [5, 6, 7], 'length': 3}
    """

    #: The columns that `process` reads, where they exist. None is all of them.
    reads: Sequence[str] | None = None

    @abstractmethod
    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        """The columns that the processor adds or changes in rows of this schema, with their types.

        A type is one of pyarrow, or a feature of `datasets` such as `Sequence(Value("int32"))`.
        """

    @abstractmethod
    def process(self, rows: pa.Table, counts: Counter[str]) -> Mapping[str, pa.Array]:
        """Compute the columns of `features`. What is added to `counts` appears in the ledger."""

    def settings(self) -> dict[str, Any]:
        """All that changes the result, as JSON values for the card and the provenance."""
        is_dataclass = dataclasses.is_dataclass(self)
        names = [field.name for field in dataclasses.fields(self)] if is_dataclass else vars(self)  # type: ignore[arg-type]
        return {name: getattr(self, name) for name in names if not name.startswith("_")}

    def check_context(self, context: Context) -> None:  # noqa: B027
        """Refuse an unsuitable tokenizer or neighbouring processor in a builder."""

    def _warning(self, counts: Counter[str]) -> str | None:
        """The problem that these counts show, as the rest of a sentence that starts with "The split"."""
        return None

    def folder_files(self) -> dict[str, bytes]:
        """What an output folder must hold for its rows to be understood, by path."""
        return {}

    def __call__(self, batch: Any) -> Any:
        """Run on a batch of `.map(batched=True)`, and return the changed columns."""
        if isinstance(batch, pa.Table):
            return self._mapped(batch)
        if hasattr(batch, "assign"):  # Under the pandas format, a whole frame must come back.
            return batch.assign(**self({name: batch[name].tolist() for name in batch}))
        rows = None
        if type(batch).__module__.startswith("datasets."):  # Or else it need not be imported.
            from tokpack.datasets_internals import untouched_table

            rows = untouched_table(batch)
        if rows is None:
            if any(np.ndim(first) == 0 for first in batch.get("input_ids", [])[:1]):
                raise TokpackError(
                    f"{name_of(self)} takes batches of rows. Pass batched=True to .map."
                )
            names = [name for name in batch if self.reads is None or name in self.reads]
            rows = pa.table({name: _to_arrow(batch[name]) for name in names})
        changed = self._mapped(rows)
        convert = pa.ChunkedArray.to_pylist if _holds_lists(batch) else _to_rows
        return {name: convert(changed[name]) for name in column_types(self, rows.schema)}

    def _check_rows(self, rows: pa.Table, counts: Counter[str]) -> None:  # noqa: B027
        """After `process`, refuse its input rows, or add the counts that `_warning` needs."""

    def _mapped(self, rows: pa.Table) -> pa.Table:
        changed = apply_processor(self, rows, counts := Counter[str]())
        if counts:
            _tally_of(self).add(self, counts)
        return changed

    def __repr__(self) -> str:
        return f"{name_of(self)}({', '.join(f'{k}={v!r}' for k, v in self.settings().items())})"


class Tally:
    """A processor's counts where there is no ledger, and the end of the rows is not known."""

    def __init__(self) -> None:
        self._counts, self._warned_at = Counter[str](), Counter[str]()

    def add(self, processor: Processor, counts: Counter[str]) -> None:
        """Warn of each new kind of count, and again whenever one has grown tenfold."""
        self._counts.update(counts)
        is_due = any(n and n >= 10 * self._warned_at[name] for name, n in self._counts.items())
        if is_due and (problem := processor._warning(self._counts)):
            warn(f"The data that {name_of(processor)} has seen so far {problem}.")
            self._warned_at = self._counts.copy()


# Tallies go by the processor's id, since an attribute would change the hash that `datasets` takes.
_tallies: dict[int, Tally] = {}


def _tally_of(processor: Processor) -> Tally:
    if id(processor) not in _tallies:
        _tallies[id(processor)] = Tally()
        weakref.finalize(processor, _tallies.pop, id(processor))
    return _tallies[id(processor)]


def name_of(processor: Processor) -> str:
    return getattr(processor, "__name__", type(processor).__name__)


def require_columns(processor: Processor, schema: pa.Schema, *names: str) -> None:
    for name in names:
        if name not in schema.names:
            raise TokpackError(
                f"{name_of(processor)} needs the column {name!r}, and these rows have "
                f"{listing(schema.names)}."
            )


def changed_schema(processor: Processor, schema: pa.Schema) -> pa.Schema:
    types = dict(zip(schema.names, schema.types, strict=True))
    return pa.schema(types | column_types(processor, schema))


def column_types(processor: Processor, schema: pa.Schema) -> dict[str, pa.DataType]:
    """A processor's `features` as Arrow types, though it may declare those of `datasets`."""
    declared: Any = processor.features(schema)
    if isinstance(declared, pa.Schema):
        return dict(zip(declared.names, declared.types, strict=True))
    return {name: _arrow_type(processor, name, kind) for name, kind in declared.items()}


def _arrow_type(processor: Processor, name: str, kind: Any) -> pa.DataType:
    if isinstance(kind, pa.DataType):
        return kind
    import datasets

    try:
        return datasets.Features({name: kind}).type.field(name).type
    except (TypeError, ValueError):
        raise TokpackError(
            f"{name_of(processor)} gives {shorten(kind)} as the type of {name!r}. Give a type of "
            "pyarrow, such as pa.list_(pa.int32()), or a feature of datasets."
        ) from None


def apply_processor(processor: Processor, rows: pa.Table, counts: Counter[str]) -> pa.Table:
    declared = column_types(processor, rows.schema)
    changed = processor.process(rows, counts)
    processor._check_rows(rows, counts)
    if changed.keys() != declared.keys():
        raise TokpackError(
            f"{name_of(processor)} returned the columns {listing(changed)}, not {listing(declared)}. "
            "A processor must give the same columns for every batch."
        )
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    for name, kind in declared.items():
        if len(changed[name]) != len(rows):
            raise TokpackError(
                f"{name_of(processor)} turned {counted(len(rows), 'row')} into "
                f"{counted(len(changed[name]), 'value')} of {name!r}. A processor must keep the row "
                "count; filter the built rows instead."
            )
        column = changed[name]
        column = column if isinstance(column, pa.Array | pa.ChunkedArray) else _to_arrow(column)
        columns[name] = column if column.type == kind else column.cast(kind)
    return pa.table(columns)


def _to_arrow(column: Any) -> pa.Array:
    """Convert a column of a batch in any format: lists, NumPy arrays or tensors."""
    if len(column) and hasattr(column[0], "shape") and len(column[0].shape) == 1:
        return pa.array([np.asarray(row) for row in column])
    return pa.array(np.asarray(column) if hasattr(column, "shape") else column)


def _holds_lists(batch: Any) -> bool:
    """A stream with no format gives lists, and passes on what it gets back unconverted."""
    if type(batch) is not dict:
        return False
    # Other columns may hold arrays that an earlier `.map` made.
    ids = batch.get("input_ids", next(iter(batch.values()), []))
    return not any(hasattr(row, "shape") for row in ids[:1])


def _to_rows(column: pa.ChunkedArray) -> Any:
    """A `Dataset` keeps the type of NumPy rows, where it would widen lists of Python numbers."""
    if is_list(column.type) and pa.types.is_primitive(column.type.value_type):
        # `datasets` converts an array of rows in one call, and a list of them row by row.
        return np.fromiter(Ragged.from_arrow(column), object, len(column))
    return column.to_numpy() if pa.types.is_primitive(column.type) else column.to_pylist()
