"""Read a JSON Schema, as pydantic writes one, into a draft. A `$ref` is never fetched."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote

from tokpack.core import limits
from tokpack.core.errors import TokpackError, named, shorten
from tokpack.processors.scaffold.draft import CONTAINERS, Draft, check_size, kind_of, shown
from tokpack.processors.scaffold.outline import MAX_DEPTH
from tokpack.storage.failures import failing

_KINDS = {
    "object": "object",
    "array": "array",
    "string": "short",
    "integer": "number",
    "number": "number",
    "boolean": "boolean",
    "null": None,
}
# Each use of a `$ref` counts anew, since a few lines of them can stand for billions of values.
_MOST_STEPS = 2**15
_STEP_CHARACTERS = 128  # A long key, choice or reference counts as several.
# A level of an answer may take an `anyOf`, a `$ref` and the object that it names.
_LONGEST_TRAIL = 4 * MAX_DEPTH


def read_json_schema(source: Any) -> Draft:
    """`source` is a JSON file, or what such a file holds."""
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TokpackError(
            f"{named('json_schema')} must be a JSON file or a dict, not {shorten(source)}. For a "
            "pydantic model, give its model_json_schema()."
        )
    if isinstance(source, Mapping):
        reader = _Reader(source, "The JSON Schema")
    else:
        label = f"The JSON Schema {shorten(os.fspath(source), 200)}"
        with failing(f"{label} cannot be read", "Give a JSON file.", ValueError, RecursionError):
            with Path(source).expanduser().open("rb") as file:
                data = file.read(limits.MIB + 1)
            if len(data) > limits.MIB:
                raise TokpackError(f"{label} is over the limit of 1 MiB. Check that it is one.")
            reader = _Reader(json.loads(data), label)
    return reader.read()


class _Reader:
    def __init__(self, root: Any, label: str) -> None:
        self._root, self._label, self._steps = root, label, 0
        self._trail: list[int] = []  # The ids of the schemas that are being read.

    def read(self) -> Draft:
        draft = self._draft(self._root, "", 0)
        if not draft.fields:
            self._refuse("", "is no object with properties", "Put the answer in one.")
        check_size(draft.sections())
        return draft

    def _draft(self, schema: Any, path: str, depth: int) -> Draft:
        self._spend(1 + len(path) // _STEP_CHARACTERS, path)
        if schema is True:
            return Draft(path)
        if not isinstance(schema, Mapping):
            self._refuse(path, f"is {shorten(schema)}, which is no schema")
        if id(schema) in self._trail:
            self._refuse(path, "is recursive", "Write its levels out, as a template has an end.")
        if depth > MAX_DEPTH or len(self._trail) > _LONGEST_TRAIL:
            self._refuse(path, f"is nested past the limit of {MAX_DEPTH} levels", "Flatten it.")
        self._trail.append(id(schema))
        union = next((key for key in ("anyOf", "oneOf", "allOf") if key in schema), None)
        if "$ref" in schema:
            draft = self._draft(self._target(schema["$ref"], path), path, depth)
        elif "enum" in schema or "const" in schema:
            draft = self._choices(schema, path)
        elif union and not schema.keys() & {"properties", "items"}:
            members = self._listed(schema, union, path)
            if union == "allOf" and len(members) > 1:
                self._refuse(path, "has an allOf of several schemas", "Merge them into one.")
            draft = self._union(members, path, depth)
        else:
            draft = self._typed(schema, path, depth)
        self._trail.pop()
        return draft

    def _typed(self, schema: Mapping[str, Any], path: str, depth: int) -> Draft:
        implied = ["object"] * ("properties" in schema) + ["array"] * ("items" in schema)
        types = schema.get("type", implied)
        types = types if isinstance(types, list) else [types]
        self._spend(len(types[1:]), path)
        if not all(isinstance(name, str) and name in _KINDS for name in types):
            self._refuse(path, f"has the unknown type {shorten(schema['type'])}")
        kinds = Counter(kind for name in types if (kind := _KINDS[name]))
        draft = Draft(path, kinds, nullable="null" in types, is_declared=bool(types))
        if len(kinds) > 1 and kinds.keys() & CONTAINERS:
            self._refuse_union(path)
        if "object" in kinds:
            properties = schema.get("properties")
            if not properties or not isinstance(properties, Mapping):
                remedy = "Name them, or write its pairs as an array of objects."
                self._refuse(path, "is an object with no fixed properties", remedy)
            required = set(map(str, self._listed(schema, "required", path)))
            for key, child in properties.items():
                draft.fields[key] = self._draft(child, draft.path_of(str(key)), depth + 1)
                draft.fields[key].is_required = key in required
        if "array" in kinds:
            first = self._listed(schema, "prefixItems", path)
            rest = [schema["items"]] if schema.get("items") else []
            draft.items = self._union([*first, *rest] or [True], f"{path}[]", depth + 1)
            fewest = schema.get("minItems", 0)
            if not isinstance(fewest, int):
                self._refuse(path, f"has the minItems {shorten(fewest)}, which is no whole number")
            draft.length = max(fewest, 1)
        return draft

    def _choices(self, schema: Mapping[str, Any], path: str) -> Draft:
        choices = [schema["const"]] if "const" in schema else self._listed(schema, "enum", path)
        kinds = Counter(kind for choice in choices if (kind := kind_of(choice)))
        if kinds.keys() & CONTAINERS:
            self._refuse(path, "has an object or an array as a choice", "Give its type instead.")
        self._spend(sum(len(str(choice)) for choice in choices) // _STEP_CHARACTERS, path)
        draft = Draft(path, kinds, choices=choices, nullable=None in choices, is_declared=True)
        for choice in choices:
            draft.observe(choice)
        draft.seen = 0
        return draft

    def _union(self, members: list[Any], path: str, depth: int) -> Draft:
        drafts = [self._draft(member, path, depth) for member in members]
        containers = [draft for draft in drafts if draft.kinds.keys() & CONTAINERS]
        if not all(draft.is_declared for draft in drafts):
            union = Draft(path)
        elif containers:
            union = containers[0]
            if any(draft.kinds and draft != union for draft in drafts):
                self._refuse_union(path)
        else:
            kinds = Counter(kind for draft in drafts for kind in draft.kinds)
            choices = [choice for draft in drafts for choice in draft.choices]
            union = Draft(path, kinds, choices=choices, is_declared=True)
        union.nullable = any(draft.nullable for draft in drafts)
        return union

    def _target(self, reference: Any, path: str) -> Any:
        has = f"has the $ref {shorten(reference, 200)}"
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            remedy = "Nothing is fetched, so copy that schema into $defs."
            self._refuse(path, f"{has}, which is no path in this schema", remedy)
        self._spend(len(reference) // _STEP_CHARACTERS, path)
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                self._refuse(path, f"{has}, which leads nowhere")
        return target

    def _listed(self, schema: Mapping[str, Any], key: str, path: str) -> list[Any]:
        values = schema.get(key, [])
        if not isinstance(values, list):
            self._refuse(path, f"has the {key} {shorten(values)}, which is no list")
        self._spend(len(values), path)
        return values

    def _spend(self, steps: int, path: str) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            fault = f"takes it past the limit of {_MOST_STEPS:,} values, choices and references"
            self._refuse(path, fault, "Make it smaller. Each use of a $ref counts in full.")

    def _refuse_union(self, path: str) -> NoReturn:
        fault = "is a union that holds an object or an array"
        self._refuse(path, fault, "Give each form a key of its own, which may be null.")

    def _refuse(self, path: str, fault: str, remedy: str = "Mend it.") -> NoReturn:
        raise TokpackError(f"{self._label} cannot be a template: {shown(path)} {fault}. {remedy}")
