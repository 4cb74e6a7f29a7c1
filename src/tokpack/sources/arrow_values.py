"""Arrow's values as the Python objects that were stored."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

Restore = Callable[[Any], Any]


def restorer(kind: pa.DataType, drops_nulls: bool) -> Restore | None:
    """A function from a value of `to_pylist` to what was stored, if one is needed.

    A `Json()` feature of `datasets` comes as text, and a map as pairs. Arrow also gives every struct
    in a column the same keys: `drops_nulls` removes the unused ones, but no null inside JSON.
    """
    restore = _restorer(kind, drops_nulls)
    return restore and (lambda value: None if value is None else restore(value))


def _restorer(kind: pa.DataType, drops_nulls: bool) -> Restore | None:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parsed_json
    if pa.types.is_struct(kind):
        fields = {field.name: restorer(field.type, drops_nulls) for field in kind}
        if not (drops_nulls or any(fields.values())):
            return None
        return lambda value: {
            name: restore(item) if (restore := fields[name]) else item
            for name, item in value.items()
            if item is not None or not drops_nulls
        }
    if pa.types.is_map(kind):
        of_item = restorer(kind.item_type, drops_nulls)
        return lambda pairs: {key: of_item(item) if of_item else item for key, item in pairs}
    if kind.num_fields == 1 and (each := restorer(kind.field(0).type, drops_nulls)):
        return lambda items: list(map(each, items))
    return None


def parsed_json(value: Any) -> Any:
    """Parse JSON text, which is how CSV holds an object too. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):  # `datasets` checks only a column's first few values.
        return value
