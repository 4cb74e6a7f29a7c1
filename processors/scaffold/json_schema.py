"""Read a JSON Schema, as pydantic or zod writes one, into a draft. A `$ref` is never fetched."""

import functools
import json
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote

from tokpack.core import limits
from tokpack.core.errors import TokpackError, named, shorten
from tokpack.processors.scaffold.draft import CONTAINERS, Draft, check_size, kind_of, shown
from tokpack.processors.scaffold.normalizer import unpadded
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
_MAX_STEPS = 2**15
_STEP_CHARACTERS = 128  # A long key, choice or reference counts as several.
# A level of an answer may take an `anyOf`, a `$ref` and the object that it names.
_MAX_ANCESTORS = 4 * MAX_DEPTH
# The keys under which a response format or a tool's definition holds its schema.
_WRAPPERS = (
    *("response_format", "format", "json_schema", "function"),
    *("schema", "parameters", "input_schema", "inputSchema"),
)
_UNIONS = ("anyOf", "oneOf")
# Under these keywords, adding a key that an answer left out may make the answer invalid.
_CROSS_KEY_RULES = {
    *("oneOf", "not", "if", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
}


class _Applied(NamedTuple):
    """One of the schemas that all apply to a value."""

    schema: Any
    ancestors: tuple[int, ...]  # The ids of the schemas that lead to this one.

    def below(self, schema: Any) -> "_Applied":
        return _Applied(schema, (*self.ancestors, id(self.schema)))


def read_json_schema(source: Any) -> Draft:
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


def _unwrapped(root: Any) -> Any:
    schema_keys = {"properties", "$ref", "allOf", *_UNIONS}
    for _ in _WRAPPERS:
        if isinstance(root, Mapping) and not root.keys() & schema_keys:
            root = next(
                (root[key] for key in _WRAPPERS if isinstance(root.get(key), Mapping)), root
            )
    return root


def _is_never(schema: Any) -> bool:
    """zod writes `undefined` as a schema that nothing fits."""
    return schema is False or schema == {"not": {}}


def _properties(applied: list[_Applied]) -> dict[str, list[_Applied]]:
    found: dict[str, list[_Applied]] = {}
    for each in applied:
        if isinstance(properties := each.schema.get("properties"), Mapping):
            for key, schema in properties.items():
                if not _is_never(schema):
                    found.setdefault(str(key), []).append(each.below(schema))
    return found


class _Reader:
    def __init__(self, root: Any, label: str) -> None:
        self._root, self._label, self._steps = _unwrapped(root), label, 0

    @functools.cached_property
    def _validator(self) -> Any:
        """An empty registry keeps references from being fetched. The late import keeps start-up fast."""
        import jsonschema
        import referencing

        kind = jsonschema.validators.validator_for(self._root, jsonschema.Draft202012Validator)
        return kind(self._root, registry=referencing.Registry())

    def read(self) -> Draft:
        draft = self._draft([_Applied(self._root, ())], "", 0)
        if not draft.fields:
            self._refuse("", "is no object with properties", "Put the answer in one.")
        check_size(draft.sections())
        return draft

    def _draft(self, given: list[_Applied], path: str, depth: int) -> Draft:
        applied = self._with_referred(given, path, depth)
        schemas = [each.schema for each in applied]
        members = [
            each.below(member)
            for each in applied
            for key in _UNIONS
            for member in self._listed(each.schema, key, path)
        ]
        if choosing := [schema for schema in schemas if schema.keys() & {"enum", "const"}]:
            draft = self._choices(choosing, path)
        elif members and not any(schema.keys() & {"properties", "items"} for schema in schemas):
            draft = self._union(members, path, depth)
            if not draft.is_declared:  # Its members may only narrow its own type, as formats do.
                draft = self._typed(applied, members, path, depth)
        else:
            draft = self._typed(applied, members, path, depth)
        types = [schema["type"] for schema in schemas if "type" in schema]
        is_typed_null = bool(types) and all(
            isinstance(each, list) and "null" in each for each in types
        )
        if is_typed_null or any(schema.get("nullable") is True for schema in schemas):
            draft.nullable = draft.takes_null = True
        return draft

    def _with_referred(self, given: list[_Applied], path: str, depth: int) -> list[_Applied]:
        """Each schema after those that its `$ref` and `allOf` name, whose keys therefore come first."""
        found = []
        for each in given:
            self._count_steps(1 + len(path) // _STEP_CHARACTERS, path)
            if each.schema is True:
                continue
            if not isinstance(each.schema, Mapping):
                self._refuse(path, f"is {shorten(each.schema)}, which is no schema")
            if id(each.schema) in each.ancestors:
                self._refuse(
                    path, "is recursive", "Write its levels out, as a template has an end."
                )
            if depth > MAX_DEPTH or len(each.ancestors) > _MAX_ANCESTORS:
                self._refuse(path, f"is nested past the limit of {MAX_DEPTH} levels", "Flatten it.")
            referred = [self._target(each.schema["$ref"], path)] if "$ref" in each.schema else []
            referred += self._listed(each.schema, "allOf", path)
            found += [*self._with_referred(list(map(each.below, referred)), path, depth), each]
        return found

    def _typed(
        self, applied: list[_Applied], members: list[_Applied], path: str, depth: int
    ) -> Draft:
        allowed = list(filter(None, (self._kinds(each.schema, path) for each in applied)))
        common = [kind for kind in allowed[0] if all(kind in k for k in allowed)] if allowed else []
        if allowed and not common:
            self._refuse(path, "has types that exclude each other")
        kinds = Counter(filter(None, common))
        draft = Draft(path, kinds, nullable=None in common, is_declared=bool(common))
        draft.takes_null = None in common or not common
        if len(kinds) > 1 and kinds.keys() & CONTAINERS:
            self._refuse_union(path)
        if "object" in kinds:
            self._add_fields(draft, applied, members, depth)
        if "array" in kinds:
            self._add_items(draft, applied, depth)
        return draft

    def _kinds(self, schema: Mapping[str, Any], path: str) -> list[str | None]:
        """None stands for null."""
        has_items = bool(schema.keys() & {"items", "prefixItems"})
        types = schema.get("type", ["object"] * ("properties" in schema) + ["array"] * has_items)
        types = types if isinstance(types, list) else [types]
        self._count_steps(len(types[1:]), path)
        if not all(isinstance(name, str) and name in _KINDS for name in types):
            self._refuse(path, f"has the unknown type {shorten(schema['type'])}")
        return [_KINDS[name] for name in types]

    def _add_fields(
        self, draft: Draft, applied: list[_Applied], members: list[_Applied], depth: int
    ) -> None:
        """A key that only some `members` of a union have is optional, and has no default."""
        required = {
            str(key)
            for each in applied
            for key in self._listed(each.schema, "required", draft.path)
        }
        may_add = not any(each.schema.keys() & _CROSS_KEY_RULES for each in applied)
        for key, schemas in _properties(applied).items():
            field = draft.fields[key] = self._draft(schemas, draft.path_of(key), depth + 1)
            own = [each.schema for each in self._with_referred(schemas, field.path, depth)]
            default = next((schema["default"] for schema in own[::-1] if "default" in schema), None)
            self._count_steps(len(str(default)) // _STEP_CHARACTERS, field.path)
            is_openapi_null = default is None and any(s.get("nullable") is True for s in own)
            # With no default, null stands for a missing key, if it may.
            if may_add and (is_openapi_null or self._can_be_written(default, own)):
                field.default = default
            else:
                field.is_optional = True
            if field.default is not None:
                field.observe(field.default)
        for key, schemas in _properties(self._with_referred(members, draft.path, depth)).items():
            if key not in draft.fields:
                with suppress(TokpackError):  # An answer that has it is then off the template.
                    draft.fields[key] = self._union(schemas, draft.path_of(key), depth + 1)
                    draft.fields[key].is_optional = True
        if not draft.fields:
            remedy = "Name them, or write its pairs as an array of objects."
            self._refuse(draft.path, "is an object with no fixed properties", remedy)
        for key in required & draft.fields.keys():
            draft.fields[key].is_required, draft.fields[key].is_optional = True, False

    def _can_be_written(self, value: Any, schemas: list[Any]) -> bool:
        """Whether a default is valid and decodes unchanged. pydantic checks none, such as `int = None`."""
        try:
            is_kept = unpadded(json.loads(json.dumps(value, allow_nan=False)), {}) == value
            return is_kept and all(
                self._validator.evolve(schema=s).is_valid(value) for s in schemas
            )
        except ImportError:
            raise
        except Exception:  # A schema that breaks its draft's rules fails in many ways.
            return False

    def _add_items(self, draft: Draft, applied: list[_Applied], depth: int) -> None:
        path, positional, general = draft.path, list[_Applied](), list[_Applied]()
        for each in applied:
            is_tuple = isinstance(each.schema.get("items"), list)  # As drafts up to 7 write one.
            first, rest = ("items", "additionalItems") if is_tuple else ("prefixItems", "items")
            positional += map(each.below, self._listed(each.schema, first, path))
            general += [each.below(each.schema[rest])] if each.schema.get(rest) else []
            if not isinstance(fewest := each.schema.get("minItems", 0), int):
                self._refuse(path, f"has the minItems {shorten(fewest)}, which is no whole number")
            draft.length = max(draft.length, fewest)
        if positional:
            draft.items = self._union(positional + general, f"{path}[]", depth + 1)
        else:
            draft.items = self._draft(general, f"{path}[]", depth + 1)

    def _choices(self, schemas: list[Mapping[str, Any]], path: str) -> Draft:
        first, *others = (
            [schema["const"]] if "const" in schema else self._listed(schema, "enum", path)
            for schema in schemas
        )
        self._count_steps(sum(len(str(choice)) for choice in first) // _STEP_CHARACTERS, path)
        if any(kind_of(choice) in CONTAINERS for choices in (first, *others) for choice in choices):
            self._refuse(path, "has an object or an array as a choice", "Give its type instead.")
        common = set(first).intersection(*others)
        choices = [choice for choice in first if choice in common]
        for choice in choices:
            if isinstance(choice, str) and choice != choice.strip():
                remedy = "Answers lose the white space around a string, so remove it."
                self._refuse(path, f"has the choice {shorten(choice)}", remedy)
        kinds = Counter(kind for choice in choices if (kind := kind_of(choice)))
        draft = Draft(path, kinds, choices=choices, is_declared=True)
        draft.nullable = draft.takes_null = None in choices
        for choice in choices:
            draft.observe(choice)
        draft.seen = 0
        return draft

    def _union(self, members: list[_Applied], path: str, depth: int) -> Draft:
        drafts = [
            self._draft([each], path, depth) for each in members if not _is_never(each.schema)
        ]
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
        union.takes_null = any(draft.takes_null for draft in drafts)
        return union

    def _target(self, reference: Any, path: str) -> Any:
        has = f"has the $ref {shorten(reference, 200)}"
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            remedy = "Nothing is fetched, so copy that schema into $defs."
            self._refuse(path, f"{has}, which is no path in this schema", remedy)
        self._count_steps(len(reference) // _STEP_CHARACTERS, path)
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
        self._count_steps(len(values), path)
        return values

    def _count_steps(self, steps: int, path: str) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            fault = f"takes it past the limit of {_MAX_STEPS:,} values, choices and references"
            self._refuse(path, fault, "Make it smaller. Each use of a $ref counts in full.")

    def _refuse_union(self, path: str) -> NoReturn:
        fault = "is a union that holds an object or an array"
        self._refuse(path, fault, "Give each form a key of its own, which may be null.")

    def _refuse(self, path: str, fault: str, remedy: str = "Fix it.") -> NoReturn:
        raise TokpackError(f"{self._label} cannot be a template: {shown(path)} {fault}. {remedy}")
