"""A recipe's processors and plain `.map` functions, run one after another on a unit's tables."""

import inspect
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import TokpackError, first_line, shorten, warn
from tokpack.core.ledger import DETAILS, LABELS_CHANGED, Ledger
from tokpack.core.ragged import is_list, same_rows
from tokpack.engines.unit import Unit
from tokpack.identity.user_code import CodeHash, closure_of, hash_code, state_warning
from tokpack.packing.documents import IGNORED
from tokpack.processors.processor import (
    Context,
    Processor,
    apply_processor,
    changed_schema,
    column_types,
    name_of,
)

_LEDGER_KEYS = {*Ledger().as_dict(), *DETAILS}
# The columns that models and trainers take to have a value for each token.
_PER_TOKEN = re.compile(
    r"(input|position|token_type|segment)_ids|labels|(block|turn)_idx"
    r"|(attention|loss|completion|assistant|scaffold|special_tokens)_masks?"
)
_FOR_A_BATCH = (
    "It is called on a batch, as under .map(batched=True), in which each column is a list of rows. "
    "Write it for a batch."
)


class MapFunction(Processor):
    """A plain function that takes and returns a dict of lists, as under `.map(batched=True)`."""

    def __init__(self, function: Callable[[dict[str, list[Any]]], Any]) -> None:
        self.function = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self._types: dict[str, pa.DataType] = {}

    def settings(self) -> dict[str, Any]:
        return {}

    def learn_features(self, sample: pa.Table) -> None:
        """A function declares nothing, so its columns are taken from what it makes of a sample."""
        self._types, name = {}, self.__name__
        try:
            columns = self.process(sample, Counter())
        except TokpackError:
            raise
        except Exception as error:
            if not (isinstance(error, TypeError) or self._on_one_row(sample)):
                raise
            raise TokpackError(f"{name} failed ({first_line(error)}). {_FOR_A_BATCH}") from error
        # A function that loops over a row's ids may loop over a batch's rows without an error.
        alone = self._on_one_row(sample)
        for column in alone.keys() & columns.keys():
            if _differs(alone[column], columns[column][0].as_py()):
                raise TokpackError(f"{name} makes {column!r} for one row. {_FOR_A_BATCH}")
        self._types = {column: values.type for column, values in columns.items()}

    def _on_one_row(self, sample: pa.Table) -> dict[str, Any]:
        try:
            return dict(self.function(sample.slice(0, 1).to_pylist()[0]))
        except Exception:  # Most functions for a batch fail on one row.
            return {}

    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        return self._types

    def process(self, rows: pa.Table, counts: Counter[str]) -> dict[str, pa.Array]:
        batch = rows.to_pydict()
        result = self.function(batch)
        if not isinstance(result, Mapping):
            raise TokpackError(
                f"{self.__name__} returned {shorten(result)}. Return a dict of columns."
            )
        types = dict(zip(rows.column_names, rows.schema.types, strict=True)) | self._types
        return {
            name: self._column(name, values, types.get(name)) for name, values in result.items()
        }

    def _column(self, name: str, values: Any, kind: pa.DataType | None) -> pa.Array:
        try:
            column = pa.array(list(values) if getattr(values, "ndim", 1) > 1 else values)
            if kind is None:
                return column
            if name not in self._types and not _PER_TOKEN.fullmatch(name):
                return _cast_if_lossless(column, kind)
            # Unlike `pa.array(values, kind)`, a cast refuses to cut 0.5 down to 0.
            return column.cast(kind)
        except (pa.ArrowException, TypeError) as error:
            raise TokpackError(
                f"{self.__name__} returned {shorten(values)} for {name!r} ({first_line(error)}), and must "
                f"return one value a row, of the same type each time. {_FOR_A_BATCH}"
            ) from error


def _differs(alone: Any, in_batch: Any) -> bool:
    """Whether a function's results for a row alone and in a batch have one shape but differ."""
    if isinstance(in_batch, str):
        return isinstance(alone, str) and alone != in_batch
    alone = alone.tolist() if hasattr(alone, "tolist") else alone
    if not (isinstance(alone, list) and isinstance(in_batch, list) and len(alone) == len(in_batch)):
        return False
    return not any(isinstance(item, list) for item in alone) and alone != in_batch


def _cast_if_lossless(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """As under `.map`, a column that is changed keeps its type if the new values have it too."""
    with suppress(pa.ArrowException):
        if (cast := column.cast(kind)).to_pylist() == column.to_pylist():
            return cast
    return column


def as_processors(value: Any) -> tuple[Processor, ...]:
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    for item in items:
        if isinstance(item, type) or not callable(item):
            raise TokpackError(
                f"processors holds {shorten(item)}. Give instances, such as Positions(), or functions."
            )
    return tuple(item if isinstance(item, Processor) else MapFunction(item) for item in items)


def code_of(step: Processor) -> CodeHash | None:
    """A user's processor is also known by its code, and by all that the code can read."""
    if isinstance(step, MapFunction):
        return hash_code(step.function)
    return None if type(step).__module__.startswith("tokpack.") else hash_code(step)


def uncacheable_reasons(steps: Sequence[Processor]) -> list[str]:
    """What could change in the steps without changing their hashes."""
    codes = {name_of(step): code_of(step) for step in steps}
    return [
        code.uncacheable_reason(name) for name, code in codes.items() if code and code.unhashable
    ]


def arguments_of(step: Processor) -> Any:
    if not isinstance(step, MapFunction):
        return [] if type(step).__module__.startswith("tokpack.") else vars(step)
    held = getattr(step.function, "__defaults__", None) or ()
    held += tuple(closure_of(step.function) if inspect.isfunction(step.function) else ())
    paths = [value for value in held if isinstance(value, os.PathLike)]
    return [step.function, getattr(step.function, "__dict__", None), paths]


def schema_after(
    steps: Sequence[Processor],
    schema: pa.Schema,
    context: Context,
    first_table: Callable[[], pa.Table | None],
) -> pa.Schema:
    """Check the steps, and give the columns after them. Rows are made only for a plain function."""
    sample = first_table() if any(isinstance(step, MapFunction) for step in steps) else None
    for position, step in enumerate(steps):
        step.check_context(replace(context, earlier=steps[:position], later=steps[position + 1 :]))
        if isinstance(step, MapFunction) and sample is not None:
            step.learn_features(_run_steps(steps[:position], sample, Counter(), "the first batch"))
        schema = changed_schema(step, schema)
    return schema


def describe(step: Processor) -> dict[str, Any]:
    """A step as the provenance records it."""
    try:
        described = {"name": name_of(step), "settings": json.loads(json.dumps(step.settings()))}
    except TypeError as error:
        raise TokpackError(
            f"A processor's settings cannot be recorded ({first_line(error)}). "
            "Override its settings() to return JSON values."
        ) from error
    return described | ({"code": code.digest} if (code := code_of(step)) else {})


def process(
    steps: Sequence[Processor], tables: Iterable[pa.Table], unit: Unit, ledger: Ledger
) -> Iterator[pa.Table]:
    first_row, before = 0, list(map(code_of, steps))
    first: tuple[pa.Table, pa.Table] | None = None
    for packed in tables:
        where = f"the batch from row {first_row} of unit {unit.index} of {unit.split}"
        table = _run_steps(steps, packed, ledger.counts, where)
        if "supervised_tokens" in ledger.counts and steps:
            change = _supervised(table) - _supervised(packed)
            ledger.counts.update({"supervised_tokens": change, LABELS_CHANGED: abs(change)})
        first, first_row = first or (packed, table), first_row + len(table)
        yield table
    # Each worker has its own copy of any state, which is harmless only if no row shows it.
    changed = [name_of(s) for s, code in zip(steps, before, strict=True) if code_of(s) != code]
    if changed and first:
        if not same_rows(_run_steps(steps, first[0], Counter(), "a repeated batch"), first[1]):
            raise TokpackError(
                f"{changed[0]} gave other values for the same rows, so the result would depend "
                "on the workers. A processor must keep no state between batches, such as a "
                "counter or a random generator: do that with .map on the built rows."
            )
        ledger.examples["a processor's state"] = state_warning(changed[0])


def warn_of_counts(steps: Sequence[Processor], subject: str, counts: Counter[str]) -> None:
    for step in steps:
        if problem := step._warning(counts):
            warn(f"{subject} {problem}.")


def _supervised(rows: pa.Table) -> int:
    return pc.sum(pc.not_equal(pc.list_flatten(rows["labels"]), IGNORED), min_count=0).as_py()


def _run_steps(
    steps: Sequence[Processor], table: pa.Table, totals: Counter[str], where: str
) -> pa.Table:
    counts: Counter[str] = Counter()
    try:
        for step in steps:
            table = apply_processor(step, before := table, counts)
            _check_per_token(step, column_types(step, before.schema), table)
    except TokpackError as error:
        raise TokpackError(f"{error} (This is in {where}.)") from error
    if reserved := counts.keys() & _LEDGER_KEYS:
        raise TokpackError(f"A processor counts {min(reserved)!r}, a ledger's own. Rename it.")
    totals.update(counts)
    return table


def _check_per_token(step: Processor, names: Iterable[str], rows: pa.Table) -> None:
    if "input_ids" not in rows.column_names:
        return
    for name in filter(_PER_TOKEN.fullmatch, names):
        lengths = [
            pc.list_value_length(rows[n]) for n in (name, "input_ids") if is_list(rows[n].type)
        ]
        if len(lengths) < 2 or not pc.all(pc.equal(*lengths)).as_py():
            advice = (
                f"{_FOR_A_BATCH} " * isinstance(step, MapFunction)
                + "If this is meant, rename the column."
            )
            raise TokpackError(
                f"{name_of(step)} gave {shorten(rows[name][:2].to_pylist(), 40)} as the {name!r} of the "
                f"first rows, but a row needs a value for each of its tokens. {advice}"
            )
