import enum
import json
import logging
import random
from decimal import Decimal
from itertools import groupby
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from scaffold_support import ADDED

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.processors import Scaffold

from support import SMOL, folder_rows, write_jsonl


class Status(enum.Enum):
    OPEN = "open"
    PAID = "paid"
    DISPUTED = "disputed by the customer's bank"


class Address(pydantic.BaseModel):
    city: str
    postcode: str | None = None


class Line(pydantic.BaseModel):
    item: str
    quantity: int
    price: Decimal
    gift: bool | None = None


class Order(pydantic.BaseModel):
    version: Literal["v1"]
    status: Status
    billing: Address
    shipping: Address | None = None
    lines: list[Line]
    tags: list[str] | None = None
    offset: tuple[float, float]
    note: str | None = None


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def orders(count):
    rng = random.Random(0)
    words = ["green tea", "(spare) ink", "Tromsø", '6" nails', "$5 off", "前方", "C++", "Inc.", ""]

    def maybe(value):
        return rng.choice([value, None])

    def address():
        return Address(city=rng.choice(words), postcode=maybe(str(rng.randrange(10**5))))

    def line():
        price, item = Decimal(rng.randrange(-999, 9999)) / 100, rng.choice(words)
        return Line(item=item, quantity=rng.randrange(200), price=price, gift=maybe(True))

    return [
        Order(
            version="v1",
            status=rng.choice([Status.OPEN, Status.PAID]),
            billing=address(),
            shipping=maybe(address()),
            lines=[line() for _ in range(rng.randrange(4))],
            tags=maybe(rng.sample(words, rng.randrange(3))),
            offset=(rng.randrange(-99, 99) / 4, rng.randrange(-99, 99) / 4),
            note=maybe("\n".join(rng.choices(words[:-1], k=rng.randrange(14)))),
        )
        for _ in range(count)
    ]


def write_answers(answers):
    texts = (answer if isinstance(answer, str) else json.dumps(answer) for answer in answers)
    return write_jsonl("chats.jsonl", ({"prompt": "Go.", "completion": text} for text in texts))


def infer(answers, **options):
    return tokpack.infer_schema(write_answers(answers), tokenizer=SMOL, **options)


def object_of(**properties):
    return {"type": "object", "properties": properties}


def command(*words):
    app(["schema", "chats.jsonl", "--tokenizer", SMOL, *words], standalone_mode=False)


@pytest.fixture(autouse=True)
def _notes(caplog):
    caplog.set_level(logging.INFO, "tokpack")


@pytest.mark.parametrize("flags", [["--json-schema", "order.json"], []], ids=["pydantic", "alone"])
def test_answers_of_a_pydantic_model_build_with_the_templates_layout_and_decode(flags, caplog):
    given = orders(200)
    write_answers(o.model_dump_json(exclude_none=i % 2 == 0) for i, o in enumerate(given))
    Path("order.json").write_text(json.dumps(Order.model_json_schema()))
    command("--out", "schema.json", *flags)
    assert "The template fits 200 of 200 answers." in caplog.text
    assert "The costliest values: 'note' (" in caplog.text

    options = {"tokenizer": SMOL, "add_tokens": ADDED, "packing": "none", "seq_len": None}
    tokpack.build("packed_chat", "chats.jsonl", schema="schema.json", out="rows", **options)
    assert [r.message for r in caplog.records if r.levelno > logging.INFO] == []
    scaffold = Scaffold(SMOL, "rows/schema.json", add_tokens=ADDED)
    template = scaffold.template()
    for row, order in zip(folder_rows("rows"), given, strict=True):
        columns = zip(row["input_ids"], row["scaffold_mask"], row["block_idx"], strict=True)
        ids, frozen, blocks = zip(*(token for token in columns if token[2] >= 0), strict=True)
        masked = [i if f else scaffold.mask_id for i, f in zip(ids, frozen, strict=True)]
        assert (masked, list(blocks)) == (template["tokens"], template["block_idx"])
        assert scaffold.decode(ids) == order.model_dump(mode="json")


def test_each_value_gets_its_kind_and_the_fewest_slots_that_hold_it():
    long = " ".join(["go"] * 30)
    answers = [
        {"a": "tea", "c": [1, 22], "d": long, "e": True},
        {"a": "green tea", "b": "go", "c": [], "d": "", "e": False},
    ]
    assert list(infer(answers)["sections"].items()) == [
        ("a", {"kind": "short", "slots": 2}),
        ("b", {"kind": "short", "slots": 4, "nullable": True}),
        ("c", {"kind": "array", "length": 2, "items": {"kind": "number", "slots": 3}}),
        ("d", {"kind": "text", "slots": 31}),
        ("e", {"kind": "boolean", "slots": 1}),
    ]


@pytest.mark.parametrize(
    "answers",
    [
        [{"a": "x", "b": 1}, {"b": 2, "a": "y"}],
        [{"a": [1, None]}, {"a": [1]}],
        [{"a": [[], []]}, {"a": [["x"]]}],
        [{"a": [{"b": ""}]}, {"a": []}],
        [{"a": 1}, {"a": "one"}, {"a": False}],
        [{"a": {}, "b": [], "c": None}],
    ],
    ids=["order", "last null", "last array", "last object", "mixed", "empty"],
)
def test_awkward_answers_fit_and_decode(answers, caplog):
    scaffold = Scaffold(SMOL, infer(answers), add_tokens=ADDED)
    assert f"fits {len(answers)} of {len(answers)} " in caplog.text
    for answer in answers:
        text = scaffold.normalize(json.dumps(answer))
        assert (
            scaffold.decode(scaffold._tokenizer.encode([text], special_text=False).values) == answer
        )


def test_a_choice_that_no_answer_makes_has_room():
    declared = object_of(status={"enum": ["open", "disputed by the bank"]})
    scaffold = Scaffold(SMOL, infer([{"status": "open"}], json_schema=declared), add_tokens=ADDED)
    runs = groupby(scaffold.template()["scaffold_mask"])
    needed = scaffold._tokenizer.encode(["disputed by the bank"], special_text=False).values
    assert [len(list(run)) for frozen, run in runs if not frozen] == [len(needed)]


def test_answers_that_break_the_json_schema_are_counted_and_the_first_is_named(caplog):
    declared = object_of(a={"type": "string"}) | {"required": ["a"]}
    infer([{"a": "x"}, {"a": None}, {"a": "x", "b": 1}, {"a": ["x"]}], json_schema=declared)
    (warning,) = (r.message for r in caplog.records if r.levelno > logging.INFO)
    assert "fits 1 of 4 answers" in warning and '{"a": null}' in warning and "line 2" in warning


def test_chats_are_read_in_any_shape_and_only_their_answers_count():
    turns = [{"from": "human", "value": '{"asked": 1}'}, {"from": "gpt", "value": '{"a": 1}'}]
    write_jsonl("a.jsonl", [{"conversations": turns}, {"instruction": "Go.", "output": '{"b": 1}'}])
    assert set(tokpack.infer_schema("a.jsonl", SMOL)["sections"]) == {"a", "b"}
    write_jsonl("b.jsonl", [{"q": "Go.", "r": '{"c": 1}'}])
    found = tokpack.infer_schema("b.jsonl", SMOL, prompt_column="q", completion_column="r")
    assert set(found["sections"]) == {"c"}


def test_an_answer_that_is_no_json_is_a_bad_record(caplog):
    with pytest.raises(TokpackError, match="line 2 has the answer 'No.', which holds no JSON"):
        infer([{"a": 1}, "No."])
    infer([{"a": 1}, "No."], on_bad_record="skip")
    assert "skipped 1 of 2 documents" in caplog.text and "fits 1 of 1 answer." in caplog.text


@pytest.mark.parametrize(
    ("answers", "options", "message"),
    [
        ([{}], {}, "no answer that is a JSON object with a key"),
        ([{"a": dict.fromkeys(range(1025), 1)}], {}, "over 1,024 different keys in 'a'"),
        ([{"a": [[1] * 1100] + [[1]] * 1100}], {}, "over 1,048,576 slots for 'a'"),
        ([{"a": 1}], {"fill_token": "a b"}, "fill_token must be a token's text"),
        ([{"a": 1}], {"chat_template": "none"}, "Unknown option 'chat_template'"),
    ],
)
def test_what_cannot_give_a_schema_is_explained(answers, options, message):
    with pytest.raises(TokpackError, match=message):
        infer(answers, **options)


def chained(levels, make):
    """Each definition is `make` of a reference to the next."""
    defs = {f"d{i}": make({"$ref": f"#/$defs/d{i + 1}"}) for i in range(levels)}
    return object_of(x={"$ref": "#/$defs/d0"}) | {
        "$defs": defs | {f"d{levels}": {"type": "string"}}
    }


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (Tree.model_json_schema(), r"'children\[\]' is recursive"),
        (object_of(a=object_of(b={"$ref": "#"})), "'a.b' is recursive"),
        (chained(64, lambda ref: object_of(a=ref)), "'x(.a){64}' is nested past the limit of 64"),
        (chained(2000, lambda ref: ref), "'x' is nested past the limit"),
        (chained(40, lambda ref: object_of(a=ref, b=ref)), "'x.a.a[.ab]+' takes it past the limit"),
        (chained(40, lambda ref: {"anyOf": [ref, ref]}), "'x' takes it past the limit of 32,768"),
        (chained(3, lambda ref: {"items": ref, "minItems": 999}), "1,048,576 slots for 'x'"),
        (chained(12, lambda ref: object_of(a=ref, b=ref)), "1 MiB. Its largest section is 'x'"),
        (chained(9, lambda ref: object_of(a=ref, b=ref, c={"const": "x" * 10**5})), "'x.a.*past"),
        (object_of(a={"$ref": "other.json"}), "'a' has the .ref 'other.json'.*Nothing is fetched"),
        (object_of(a={"$ref": "other.json#/type"}), "Nothing is fetched"),
        (object_of(a={"$ref": "#/$defs/gone"}), "'a' has the .ref .* leads nowhere"),
        (object_of(a={"type": "object"}), "'a' is an object with no fixed properties"),
        (object_of(a={"anyOf": [object_of(b={}), {"type": "string"}]}), "'a' is a union"),
        (object_of(a={"type": "text"}), "'a' has the unknown type 'text'"),
        (object_of(a={"enum": "x"}), "'a' has the enum 'x', which is no list"),
        ({"type": "array"}, "the top level is no object with properties"),
        (Tree, "give its model_json_schema"),
        ("missing.json", "'missing.json' cannot be read"),
    ],
    ids=range(19),
)
def test_a_json_schema_that_cannot_be_a_template_is_refused_before_any_input_is_read(
    declared, message
):
    Path("other.json").write_text('{"type": "string"}')
    with pytest.raises(TokpackError, match=message):
        tokpack.infer_schema("missing.jsonl", "no-tokenizer", json_schema=declared)


def test_the_command_prints_the_schema_and_replaces_no_other_kind_of_file(capsys):
    found = infer([{"a": 1}])
    command()
    assert json.loads(capsys.readouterr().out) == found
    for _ in range(2):
        command("--out", "schema.json")
    assert json.loads(Path("schema.json").read_text()) == found
    with pytest.raises(TokpackError, match="chats.jsonl exists, and is no scaffold's schema"):
        command("--out", "chats.jsonl")


def test_prose_that_shares_a_token_with_the_brace_is_among_the_causes_of_a_misfit(caplog):
    infer(['Sure: {"a": 1}.'])
    assert "fits 0 of 1" in caplog.text and "prose around it on lines of its own" in caplog.text
    infer(['Sure:\n{"a": 1}\nDone.'])
    assert "fits 1 of 1" in caplog.text
