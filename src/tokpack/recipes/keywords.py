"""A recipe's record in the provenance, as keywords again.

A recorded option comes back from the record, by its declaration. For any other the record holds
only a hash or a description, so the caller gives a value: a name, a copy, or the path of a file.
"""

from collections.abc import Mapping
from typing import Any

from tokpack.core.options import Option, non_defaults


def keywords_of(
    record: Mapping[str, Any], declared: Mapping[str, Option], unrecorded: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords that are off their defaults. `record` may be the provenance of any release."""
    described = {"processors", *(name for name, option in declared.items() if not option.recorded)}
    recorded = {name: value for name, value in record["recipe"].items() if name not in described}
    return non_defaults({**recorded, **unrecorded}, declared)


def needs_file(record: Mapping[str, Any], declared: Mapping[str, Option]) -> bool:
    """Whether the recipe has several sets of files. Only a recipe file can say where each lies."""
    holds = {declared[name].holds for name in record["recipe"] if name in declared}
    return bool(holds & {"paths", "parts"}) or "after" in record["recipe"]


def hub_keywords(hub: Mapping[str, Any]) -> dict[str, Any]:
    named = {f"dataset_{name}": hub[name] for name in ("config", "revision") if hub[name]}
    return {"dataset": hub["dataset"], **named}
