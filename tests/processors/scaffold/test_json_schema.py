"""A decoded answer is valid under the JSON Schema that it came from, and says what its source said."""

import json
from collections import Counter
from decimal import Decimal
from random import Random
from typing import Literal

import datasets
import jsonschema
import pydantic
import pytest
from scaffold_support import ADDED, encode, scaffold_of

import tokpack
from tokpack import TokpackError
from tokpack.processors import Scaffold

from support import SMOL, vectors

SCALARS = {
    "string": ["tea", "", "(a) b.", " indented\n", "前方", 'a "b"'],
    "integer": [0, 7, -120],
    "number": [0.5, -3, 1e-7],
    "boolean": [True, False],
}


def round_trip(json_schema, answers):
    """Each answer, normalized, tokenized and decoded, with what was counted on the way."""
    texts = [json.dumps(answer) for answer in answers]
    chats = datasets.Dataset.from_dict({"prompt": ["Go."] * len(texts), "completion": texts})
    schema = tokpack.infer_schema(dataset=chats, tokenizer=SMOL, json_schema=json_schema)
    scaffold, found = Scaffold(scaffold_of()._tokenizer, schema, add_tokens=ADDED), []
    for text in texts:
        counts = Counter()
        normal = scaffold._normalize(text, lambda name, _, counts=counts: counts.update([name]))
        assert not counts["slot_overruns"]
        found.append((scaffold.decode(encode(normal)), counts))
    return found


def decoded(json_schema, *answers):
    return [answer for answer, _ in round_trip(json_schema, answers)]


class Kind:
    """A random JSON Schema, which can make its own answers and say what they must decode to."""

    def __init__(self, random, definitions, depth=0):
        containers = ["object", "array"] * (depth < 3)
        self.name = random.choice([*SCALARS, "enum", *containers]) if depth else "object"
        self.takes_null, self.default = depth > 0 and random.random() < 0.3, None
        schema = {"type": self.name}
        if self.name == "enum":
            schema = {"type": "string", "enum": ["S", "extra large", *[None] * self.takes_null]}
        elif self.name == "array":
            self.items = Kind(random, definitions, depth + 1)
            schema["items"] = self.items.schema
        elif self.name == "object":
            self.fields = {
                k: Kind(random, definitions, depth + 1)
                for k in random.sample("abcde", random.randint(1, 3))
            }
            self.required = [key for key in self.fields if random.random() < 0.4]
            for field in self.fields.values():
                default = field.answer(random)
                if random.random() < 0.3 and default is not None and "indented" not in str(default):
                    field.default, field.schema = default, field.schema | {"default": default}
            first, *rest = ((key, field.schema) for key, field in self.fields.items())
            schema |= {"properties": dict([first, *rest]), "required": self.required}
            if not self.takes_null and random.random() < 0.5:
                definitions[name := str(len(definitions))] = {"properties": dict([first])}
                base = {"$ref": f"#/$defs/{name}"}
                schema |= {"properties": dict(rest)} | random.choice([base, {"allOf": [base]}])
        if self.takes_null:
            listed = schema | {"type": [schema["type"], "null"]}
            schema = random.choice([listed, {"anyOf": [schema, {"type": "null"}]}])
        self.schema = schema

    def answer(self, random):
        if self.takes_null and random.random() < 0.3:
            return None
        if self.name == "object":
            keys = [key for key in self.fields if key in self.required or random.random() < 0.6]
            return {key: self.fields[key].answer(random) for key in random.sample(keys, len(keys))}
        if self.name == "array":
            return [self.items.answer(random) for _ in range(random.randrange(3))]
        return random.choice(SCALARS.get(self.name, ["S", "extra large"]))

    def expected(self, value, counts):
        if isinstance(value, str):
            counts["stripped_values"] += value != value.strip()
            return value.strip()
        if isinstance(value, list):
            return [self.items.expected(item, counts) for item in value]
        if not isinstance(value, dict):
            return value
        whole = {}
        for key, field in self.fields.items():
            if key in value or field.default is not None:
                whole[key] = field.expected(value.get(key, field.default), counts)
            elif field.takes_null:
                whole[key] = None
                counts["keys_written_as_null"] += 1
        return whole


@pytest.mark.parametrize("seed", range(6))
def test_every_decoded_answer_is_valid_and_equals_its_source_but_for_defaults_and_counts(seed):
    random = Random(seed)
    for _ in range(10):
        kind = Kind(random, definitions := {})
        json_schema = kind.schema | {"$defs": definitions}
        validator = jsonschema.Draft202012Validator(json_schema)
        answers = [kind.answer(random) for _ in range(8)]
        for source, (answer, counts) in zip(answers, round_trip(json_schema, answers), strict=True):
            validator.validate(source)
            validator.validate(answer)
            assert answer == kind.expected(source, expected := Counter())
            assert counts == +expected


class Line(pydantic.BaseModel):
    item: str
    qty: int = 1
    unit: Literal["kg", "box"] = "box"


class Order(pydantic.BaseModel):
    lines: list[Line]
    tags: list[str] = pydantic.Field(default_factory=list)
    first: Line = Line(item="a long default")
    note: str | None = None
    legacy: int = None


def test_pydantic_takes_what_is_decoded_for_the_same_order():
    answers = [
        {"lines": [{"item": "tea"}, {"item": "ink", "qty": 3}]},
        {"lines": [], "tags": ["a"], "legacy": 2},
    ]
    found = decoded(Order.model_json_schema(), *answers)
    assert list(map(Order.model_validate, found)) == list(map(Order.model_validate, answers))
    assert found[0]["lines"][0] == {"item": "tea", "qty": 1, "unit": "box"}
    assert found[0].keys() == {"lines", "first", "note"}


@pytest.mark.parametrize("line", vectors("zod_schemas"), ids=lambda line: line["name"])
def test_zods_schemas_are_read(line):
    given = {"item": "tea", "size": None, "gift": None, "at": [1.5, -2], "to": {"city": "Oslo"}}
    given |= {"both": {"a": 1}, "codes": ["x"]}
    more = given | {"note": "Hi", "size": "S", "from": {"city": "Rome", "zip": "1"}, "codes": []}
    defaults = {"qty": 1, "tags": ["new"], "both": {"a": 1, "b": "x"}}
    found = decoded(line["schema"], given, more)
    assert found == [given | defaults, more | defaults]
    if "OpenAPI" not in line["name"]:  # Its `nullable` is no part of JSON Schema.
        jsonschema.validate(found[0], line["schema"])


def sections(json_schema):
    chats = datasets.Dataset.from_dict({"prompt": ["Go."], "completion": ['{"a": "S"}']})
    return tokpack.infer_schema(dataset=chats, tokenizer=SMOL, json_schema=json_schema)["sections"]


def object_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    "value", [{"type": "string", "nullable": True}, {"type": ["string", "null"], "enum": ["S"]}]
)
def test_a_null_that_no_answer_has_is_not_lost(value):
    assert sections(object_of(a=value))["a"]["nullable"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: {
            "type": "json_schema",
            "json_schema": {"name": "A", "strict": True, "schema": s},
        },
        lambda s: {"type": "json_schema", "name": "A", "schema": s},
        lambda s: {"type": "function", "function": {"name": "f", "parameters": s}},
        lambda s: {"name": "f", "input_schema": s},
    ],
)
def test_a_response_format_or_a_tool_gives_its_schema(wrap):
    schema = object_of(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"type": "string"}}}
    assert sections(wrap(schema)) == sections(schema)
    with pytest.raises(TokpackError, match="is a JSON Schema, which has no slots"):
        Scaffold(SMOL, wrap(schema))


def test_a_base_may_serve_an_object_and_its_child_and_a_unions_keys_are_kept():
    base, text = {"$ref": "#/$defs/base"}, {"type": "string"}
    schema = base | object_of(b=base) | {"$defs": {"base": object_of(a=text)}}
    found = sections(schema | {"oneOf": [object_of(c=text), object_of(d=text)]})
    assert list(found) == ["a", "b", "c", "d"] and list(found["b"]["fields"]) == ["a"]


def test_a_choice_that_stripping_would_make_invalid_is_refused():
    with pytest.raises(TokpackError, match="'a' has the choice ' S'"):
        sections(object_of(a={"enum": [" S"]}))


@pytest.mark.parametrize(
    ("value", "beside"),
    [
        ({"type": "string", "anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, {}),
        ({"type": ["string", "null"], "enum": ["x"]}, {}),
        ({"not": {"type": "null"}}, {}),
        ({"enum": ["x"], "default": ""}, {}),
        ({"type": "string", "minLength": 1, "default": ""}, {}),
        ({"type": ["string", "null"], "default": ", "}, {}),
        ({"default": float("inf")}, {}),
        ({"default": Decimal(1)}, {}),
        ({"type": "string", "default": "x"}, {"dependentRequired": {"u": ["v"]}}),
    ],
)
def test_a_missing_key_stays_out_if_neither_its_default_nor_null_can_stand_for_it(value, beside):
    text = {"type": "string"}
    schema = {"properties": {"n": text, "u": value, "v": text}, "required": ["n"]} | beside
    answers = [{"n": "a"}, {"n": "a", "u": "x", "v": "y"}]
    assert decoded(schema, *answers) == answers


def test_a_null_that_an_optional_key_has_is_kept():
    schema = {"properties": {"u": {"type": ["string", "null"], "enum": ["x"]}}}
    assert decoded(schema, {"u": None}, {"u": "x"}) == [{"u": None}, {"u": "x"}]
