"""Fields inside a column, which a name with dots leads to: `input.messages`."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokpack.core.errors import listing, shorten
from tokpack.sources.arrow_values import parsed_json
from tokpack.sources.columns import MissingColumn


def field_of(value: Any, path: str) -> Any:
    """The field that `path` leads to in `value`, the column of its first name. A null gives None."""
    names = path.split(".")
    for depth, name in enumerate(names[1:], 1):
        if value is None or value == "":
            return None
        if not isinstance(fields := parsed_json(value), dict) or name not in fields:
            has = listing(fields) if isinstance(fields, dict) else shorten(value, 40)
            raise MissingColumn(
                f"has no field {name!r} in {'.'.join(names[:depth])!r}, which has {has}. Check the "
                f"name {path!r}."
            )
        value = fields[name]
    return value


def struct_field(column: Any, path: str) -> pa.Array | None:
    """The field of a whole column at once, if that is made of Arrow's structs."""
    for name in path.split(".")[1:]:
        is_struct = isinstance(column, pa.Array) and pa.types.is_struct(column.type)
        if not is_struct or column.type.get_field_index(name) < 0:
            return None
        column = pc.struct_field(column, [name])
    return column


def holder_of(record: dict[str, Any], path: str) -> dict[str, Any]:
    """The object in which a nested field lies. It is empty for a plain column."""
    root, parent = path.partition(".")[0], path.rpartition(".")[0]
    try:
        holder = parsed_json(field_of(record.get(root), parent)) if parent else None
    except MissingColumn:
        return {}
    return {k: v for k, v in holder.items() if v is not None} if isinstance(holder, dict) else {}
