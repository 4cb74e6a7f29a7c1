"""A schema: the sections of an answer, the kind and slots of each leaf, and how sections train."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, listing, named, shorten, suggestion
from tokpack.core.options import number
from tokpack.processors.scaffold.outline import MAX_DEPTH, Nullable, unique_keys
from tokpack.sources.built import find_built

SCHEMA_FILE = "schema.json"
# The options of `Scaffold` that a schema may hold, as that of an output folder does.
SETTINGS = ("block_size", "straddle", "on_invalid")
MAX_SLOTS = 2**20
MAX_BYTES = limits.MIB
# What a node of each kind must have, beside its kind.
_KINDS = {
    "object": ("fields",),
    "array": ("items", "length"),
    "text": ("slots",),
    "short": ("slots",),
    "number": ("slots",),
    "boolean": ("slots",),
    "numbers": ("shape", "format"),
}
_TRAINING_KEYS = ("loss_weight", "noise", "steps")
PRESETS = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.json"))}
_JSON_SCHEMA_KEYS = {
    *("properties", "$ref", "$schema", "allOf"),
    *("json_schema", "schema", "function", "parameters", "input_schema"),
}
_FORMAT = re.compile(r"0([1-9][0-9]?)\.([0-9])f")

# A checked node of a schema, as it is written in the file.
Node = Mapping[str, Any]


@dataclass(frozen=True)
class Schema:
    name: str
    mask_token: str
    fill_token: str
    remove: list[str]
    sections: dict[str, Node]
    settings: dict[str, Any] = field(default_factory=dict)  # The `SETTINGS` in the file.

    @property
    def root(self) -> Node:
        return {"kind": "object", "fields": self.sections}

    @property
    def is_preset(self) -> bool:
        return self.name in PRESETS and self.to_json() == load_schema(self.name).to_json()

    @property
    def has_nullable(self) -> bool:
        return any(node.get("nullable") for _, node in walk(self.root))

    def to_json(self, **settings: Any) -> str:
        """The text that fingerprints hash. It lacks `self.settings`, which options may override."""
        content = {name: value for name, value in vars(self).items() if name != "settings"}
        return json.dumps(content | settings, indent=2) + "\n"

    def training(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "loss_weight": float(node.get("loss_weight", 1)),
                "noise": [float(value) for value in node.get("noise", (1, 1))],
                "steps": node.get("steps"),
            }
            for name, node in self.sections.items()
        }

    def with_slots(self, slots: Mapping[str, int]) -> "Schema":
        """Set the slots, or a list's length, of leaves named by their key or the end of their path."""
        if not slots:
            return self
        copy = Schema(**json.loads(self.to_json()))
        nodes = [(path, node) for path, node in walk(copy.root) if node["kind"] != "object"]
        # Longer names come last, so that "vendor.name" wins over "name".
        for name in sorted(slots, key=len):
            leaves: list[Any] = [node for path, node in nodes if f".{path}".endswith(f".{name}")]
            if not leaves:
                known = dict.fromkeys(path.rpartition(".")[2] for path, _ in nodes)
                raise TokpackError(
                    f"{named('slots')} names {shorten(name)}, which is no leaf of the schema. "
                    f"{suggestion(name, known)}"
                )
            for node in leaves:
                if node["kind"] == "numbers":
                    node["shape"][0] = slots[name]
                else:
                    node["length" if node["kind"] == "array" else "slots"] = slots[name]
        return load_schema(json.loads(copy.to_json(**self.settings)))


def walk(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """Every node from this one down, with a path such as "lines[].price"."""
    yield path, node
    for key, child in node.get("fields", {}).items():
        yield from walk(child, f"{path}.{key}" if path else key)
    if "items" in node:
        yield from walk(node["items"], f"{path}[]")


def number_paths(node: Node) -> Any:
    children = {None: node["items"]} if "items" in node else node.get("fields", {})
    found = {key: paths for key, child in children.items() if (paths := number_paths(child))}
    below = node["kind"] == "numbers" or found
    return Nullable(below) if node.get("nullable") else below


def load_schema(source: Any) -> Schema:
    """Load a preset by its name, a JSON file, or what such a file holds."""
    if isinstance(source, Schema):
        return source
    if not isinstance(source, str | os.PathLike | Mapping):
        raise TokpackError(
            f"{named('schema')} must be a preset's name, a JSON file or a dict, not "
            f"{type(source).__name__}."
        )
    label = "The schema" if isinstance(source, Mapping) else f"The schema {os.fspath(source)}"
    try:
        data = json.dumps(dict(source)).encode() if isinstance(source, Mapping) else _read(source)
        if len(data) > MAX_BYTES:
            raise TokpackError(f"{label} is over the limit of 1 MiB. Check that it is a schema.")
        content = json.loads(data, object_pairs_hook=unique_keys)
    except RecursionError:
        raise TokpackError(f"{label} is nested past the limit of {MAX_DEPTH} levels.") from None
    except (ValueError, TypeError) as error:
        raise TokpackError(f"{label} is not valid JSON ({first_line(error)}). Fix it.") from None
    if (
        isinstance(content, dict)
        and "sections" not in content
        and content.keys() & _JSON_SCHEMA_KEYS
    ):
        raise TokpackError(
            f"{label} is a JSON Schema, which has no slots. Make a schema from it and your answers "
            "with tokpack schema --json-schema, or tokpack.infer_schema."
        )
    try:
        schema = _checked(content)
    except TokpackError as error:
        raise TokpackError(f"{label}: {error}") from None
    if schema.settings or isinstance(source, Mapping) or Path(source).name != SCHEMA_FILE:
        return schema
    # Folders from before 0.4.0 have the settings only in their provenance.
    built = find_built(str(Path(source).expanduser().absolute().parent), {})
    return replace(schema, settings=stored_settings(built.provenance)) if built else schema


def stored_settings(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of the `Scaffold` that made a folder's rows, if there was one."""
    for step in provenance["recipe"]["processors"]:
        if "straddle" in step["settings"] and "tokenizer_sha256" in step["settings"]:
            return {name: step["settings"][name] for name in SETTINGS}
    return {}


def _read(source: Any) -> bytes:
    try:
        with Path(PRESETS.get(source, source)).expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise TokpackError(
            f"{named('schema')} is {shorten(os.fspath(source), 200)}, which is no preset and cannot "
            f"be read ({error.strerror}). Give a JSON file, or one of {listing(PRESETS)}."
        ) from None


def _checked(content: Any) -> Schema:
    required = ("sections", "mask_token", "fill_token")
    _check_keys("the top level", content, required, ("name", "remove", *SETTINGS))
    settings = {name: content.pop(name) for name in SETTINGS if name in content}
    schema = Schema(**{"name": "custom", "remove": []} | content, settings=settings)
    if not isinstance(schema.name, str):
        _refuse("name", "a string", schema.name)
    for key in required[1:]:
        token = content[key]
        # A token must be the same text inside a JSON string, and hold none of JSON's own syntax.
        if not (isinstance(token, str) and re.fullmatch(r'[^"\\\s]{2,}', token)):
            _refuse(key, "a token's text, with no quote, backslash or space", token)
    if schema.mask_token == schema.fill_token:
        _refuse("mask_token", "another token than fill_token", schema.mask_token)
    if not isinstance(schema.remove, list) or not all(
        isinstance(text, str) and text for text in schema.remove
    ):
        _refuse("remove", "a list of strings, none empty", schema.remove)
    if _check_fields("sections", schema.sections, 1) > MAX_SLOTS:
        raise TokpackError(f"it has over {MAX_SLOTS:,} slots in all. Lower slots or length.")
    for name, node in schema.sections.items():
        number(f"sections.{name}.loss_weight", node.get("loss_weight", 1), float, 0, 10**9)
        number(f"sections.{name}.steps", node.get("steps", 1))
        noise, where = node.get("noise", [1, 1]), f"sections.{name}.noise"
        is_pair = isinstance(noise, list) and len(noise) == 2
        if not is_pair or not all(number(where, value, float, 0, 10**9) for value in noise):
            _refuse(where, "the [a, b] of a Beta distribution, both above 0", noise)
    return schema


def _check_fields(where: str, fields: Any, depth: int) -> int:
    if not isinstance(fields, dict) or not fields:
        _refuse(where, "an object with one key or more", fields)
    return sum(_check_node(f"{where}.{key}", node, depth) for key, node in fields.items())


def _check_node(where: str, node: Any, depth: int) -> int:
    """Check a node and return its total slots. `depth` counts the objects and arrays around it."""
    if depth > MAX_DEPTH:
        raise TokpackError(f"it is nested past the limit of {MAX_DEPTH} levels. Flatten it.")
    if not isinstance(node, dict):
        _refuse(where, 'an object such as {"kind": "text", "slots": 32}', node)
    kind = node.get("kind")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise TokpackError(f"{where}.kind is {shorten(kind)}. {suggestion(str(kind), _KINDS)}")
    others = ("nullable", "optional", "default", *(_TRAINING_KEYS if depth == 1 else ()))
    _check_keys(where, node, ("kind", *_KINDS[kind]), others)
    for key in ("nullable", "optional"):
        if not isinstance(node.get(key, False), bool):
            _refuse(f"{where}.{key}", "true or false", node[key])
    if kind == "object":
        return _check_fields(f"{where}.fields", node["fields"], depth + 1)
    if kind == "array":
        length = number(f"{where}.length", node["length"])
        return length * _check_node(f"{where}.items", node["items"], depth + 1)
    if kind != "numbers":
        return number(f"{where}.slots", node["slots"])
    shape, form = node["shape"], _FORMAT.fullmatch(str(node["format"]))
    if not isinstance(shape, list) or not 0 < len(shape) <= 8:
        _refuse(f"{where}.shape", "a list of 1 to 8 sizes, such as [5, 2]", shape)
    # The width holds a digit before the point.
    if not form or int(form[1]) < int(form[2]) + 1 + (form[2] != "0"):
        _refuse(f"{where}.format", 'a width and decimals, such as "06.2f"', node["format"])
    return math.prod(number(f"{where}.shape", size) for size in shape) * (int(form[1]) + 1)


def _check_keys(where: str, node: Any, required: tuple[str, ...], others: tuple[str, ...]) -> None:
    if not isinstance(node, dict):
        _refuse(where, "an object", node)
    for key in node:
        if key not in required + others:
            hint = suggestion(key, required + others)
            raise TokpackError(f"{where} has the unknown key {shorten(key)}. {hint}")
    for key in required:
        if key not in node:
            raise TokpackError(f"{where} lacks {key!r}. Add it.")


def _refuse(where: str, wanted: str, found: Any) -> NoReturn:
    raise TokpackError(f"{where} must be {wanted}, not {shorten(found)}.")
