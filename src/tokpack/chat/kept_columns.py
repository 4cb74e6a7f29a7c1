"""Columns of the input that are carried into the rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from tokpack.core.errors import TokpackError, first_line, named, shorten
from tokpack.sources.records import Records


def kept_schema(names: Sequence[str], batches: Iterable[Records]) -> pa.Schema:
    """JSON declares no types, so they are taken from the first records that have a value."""
    types: dict[str, pa.DataType] = {}
    for records in batches:
        for name in records.columns.keys() & set(names):
            column = _as_arrow(name, records.columns[name], records)
            if (kind := _unified(types.get(name, pa.null()), column.type)) is not None:
                types[name] = kind
        if len(types) == len(names) and not any(map(_is_incomplete, types.values())):
            break
    for name in names:
        if name not in types:
            raise TokpackError(
                f"{named('keep_columns')} names {name!r}, which the first records lack."
            )
        if "struct<>" in str(types[name]):
            raise TokpackError(
                f"{name!r} holds an object that is empty in all the first records, which Parquet "
                f"cannot store. Make it null, or leave it out of {named('keep_columns')}."
            )
    return pa.schema({name: _plain(types[name]) for name in names})


def kept_columns(schema: pa.Schema, records: Records) -> pa.Table:
    return pa.table([_column(field, records) for field in schema], schema=schema)


def _column(field: pa.Field, records: Records) -> pa.Array:
    column = records.columns.get(field.name)
    if isinstance(column, pa.Array) and _plain(column.type) == field.type:
        return column.cast(field.type)
    values = records.values(field.name)
    values = [value if live else None for value, live in zip(values, records.live, strict=True)]
    # Given a type, pyarrow drops the keys that a struct lacks, so the type is checked first.
    if not _fits(values, field.type):
        misfit = next((i for i, value in enumerate(values) if not _fits([value], field.type)), 0)
        raise TokpackError(
            f"{records.place(misfit)} has {shorten(values[misfit], 40)} in {field.name!r}, where "
            f"the first records have {field.type}. A kept column has one type."
        )
    return pa.array(values, field.type)


def _as_arrow(name: str, column: Any, records: Records) -> pa.Array:
    try:
        return pa.array(column) if isinstance(column, list) else column
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise TokpackError(
            f"From {records.place(0)} on, {name!r} cannot be kept ({first_line(error)}). "
            "A kept column has one type."
        ) from error


def _fits(values: list[Any], kind: pa.DataType) -> bool:
    try:
        return _unified(kind, pa.array(values).type) == kind
    except (pa.ArrowException, OverflowError, UnicodeError):
        return False


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    try:
        schemas = [pa.schema({"_": first}), pa.schema({"_": second})]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _is_incomplete(kind: pa.DataType) -> bool:
    return kind in (pa.null(), pa.struct([])) or any(
        _is_incomplete(kind.field(i).type) for i in range(kind.num_fields)
    )


def _plain(kind: pa.DataType) -> pa.DataType:
    """A type that every version of `datasets` reads. A column of only nulls becomes text."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _plain(field.type) for field in kind})
    if pa.types.is_nested(kind):
        return pa.list_(_plain(kind.field(0).type))
    return pa.string() if kind in (pa.null(), pa.large_string(), pa.string_view()) else kind
