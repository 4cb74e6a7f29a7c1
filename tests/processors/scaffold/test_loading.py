"""The scaffold that is used is the one that made the rows."""

import json
from pathlib import Path
from random import Random

import datasets
import pytest
from scaffold_support import ADDED, FILL, MASK, encode, run, tokenizer

import tokpack
from tokpack import DiffusionCollator, TokpackError
from tokpack.processors import Scaffold

from support import SMOL, call_cli, folder_rows, write_jsonl

OPTIONS = {"tokenizer": SMOL, "add_tokens": ADDED, "workers": 1}
SECTIONS = {
    "a": {"kind": "text", "slots": 9, "loss_weight": 2},
    "b": {"kind": "number", "slots": 3},
}
SCHEMA = {"mask_token": MASK, "fill_token": FILL, "sections": SECTIONS}


def chats(*answers):
    records = [{"prompt": "Go.", "completion": json.dumps(answer)} for answer in answers]
    return write_jsonl("a.jsonl", records)


def random_value(random, depth=0):
    """A node of a schema, and a value that fits it."""
    kind = random.choice(["short", "text", "number", "boolean", *["object", "array"] * (depth < 2)])
    if kind == "object":
        pairs = {key: random_value(random, depth + 1) for key in random.sample("xyz", 2)}
        node = {"fields": {key: pair[0] for key, pair in pairs.items()}}
        value = {key: pair[1] for key, pair in pairs.items()}
    elif kind == "array":
        items, item = random_value(random, depth + 1)
        node, value = {"items": items, "length": random.randint(1, 3)}, [item]
    else:
        node = {"slots": random.randint(6, 12)}
        value = {"number": 42, "boolean": True}.get(kind, "green tea")
    return node | {"kind": kind} | ({"nullable": True} if random.random() < 0.2 else {}), value


@pytest.mark.parametrize("seed", range(8))
def test_a_folders_scaffold_has_the_template_the_mask_and_the_blocks_of_its_rows(seed):
    random = Random(seed)
    pairs = {key: random_value(random) for key in "abc"}
    sections = {key: pair[0] for key, pair in pairs.items()} | {"d": {"kind": "text", "slots": 4}}
    answer = {key: pair[1] for key, pair in pairs.items()} | {"d": "tea"}
    settings = {"block_size": random.randint(1, 5), "slots": {"d": random.randint(6, 9)}}
    settings |= {"straddle": random.choice(["scaffold", "value"])}
    settings |= {"on_invalid": random.choice(["error", "blocks"])}
    schema = SCHEMA | {"sections": sections}
    provenance = tokpack.build(
        "packed_chat", chats(answer), schema=schema, out="rows", **OPTIONS, **settings
    )
    (row,) = folder_rows("rows")
    if seed % 2:  # As releases up to 0.3.0 wrote it.
        stored = json.loads((file := Path("rows/schema.json")).read_text())
        file.write_text(json.dumps({k: v for k, v in stored.items() if k not in settings}))
    scaffold = Scaffold.load("rows")
    inside = [n for n, block in enumerate(row["block_idx"]) if block >= 0]
    frozen = [row["scaffold_mask"][n] for n in inside]
    template = scaffold.template()
    assert template["tokens"] == [
        row["input_ids"][n] if row["scaffold_mask"][n] else scaffold.mask_id for n in inside
    ]
    assert (template["scaffold_mask"], template["block_section"]) == (frozen, row["block_section"])
    assert template["block_idx"] == [row["block_idx"][n] for n in inside]
    assert run(scaffold, [row])[0] == [row]
    assert scaffold.decode([row["input_ids"][n] for n in inside]) == answer
    by_file = Scaffold(tokenizer(), "rows/schema.json")
    assert (
        scaffold.settings()
        == by_file.settings()
        == provenance["recipe"]["processors"][0]["settings"]
    )


def test_a_schemas_settings_are_the_defaults_of_a_build_and_a_given_one_wins():
    first = tokpack.build(
        "packed_chat", chats({"a": "x", "b": 1}), schema=SCHEMA, block_size=4, out="rows", **OPTIONS
    )
    Path("copy.json").write_text(Path("rows/schema.json").read_text())
    flags = ["--tokenizer", SMOL, *(word for token in ADDED for word in ("--add-tokens", token))]
    call_cli("build", "packed_chat", "a.jsonl", "--schema", "copy.json", *flags, "--out", "again")
    assert tokpack.verify("again")["fingerprint"] == first["fingerprint"]
    assert Scaffold(tokenizer(), "copy.json", 32).settings()["block_size"] == 32


def test_a_folder_with_no_scaffold_is_refused(tiny):
    tokpack.build(
        "packed_text", write_jsonl("a.jsonl", ["1"]), tokenizer=tiny, short_rows="keep", out="rows"
    )
    with pytest.raises(TokpackError, match="rows was built with no scaffold"):
        Scaffold.load("rows")


def answer_rows(*texts):
    return datasets.Dataset.from_list(
        [{"input_ids": ids, "labels": ids} for ids in map(encode, texts)]
    )


def test_an_answer_that_was_not_normalized_is_refused():
    scaffold, text = Scaffold(tokenizer(), SCHEMA), '{"a": "x", "b": 1}'
    with pytest.raises(TokpackError, match="Row 1 .* not padded .* this Scaffold's normalize"):
        answer_rows(scaffold.normalize(text), text).map(scaffold, batched=True)
    with pytest.raises(TokpackError, match="give packed_chat the schema"):
        tokpack.build(
            "packed_chat", chats(json.loads(text)), processors=[scaffold], out="o", **OPTIONS
        )


def test_under_map_it_warns_of_what_it_counts_and_not_for_every_batch(caplog):
    scaffold = Scaffold(tokenizer(), SCHEMA)
    fitting, other = (scaffold.normalize(text) for text in ('{"a": "x", "b": 1}', '{"a": "x"}'))
    answer_rows(fitting, *[other] * 20).map(scaffold, batched=True, batch_size=1)
    assert [message.partition(" has seen so far has ")[2] for message in caplog.messages] == [
        "2 answers: 1 lack the template's layout.",
        "11 answers: 10 lack the template's layout.",
    ]


def test_what_decode_will_not_give_back_is_counted(caplog):
    tags = {"kind": "array", "length": 3, "items": {"kind": "short", "slots": 2}}
    schema = SCHEMA | {"sections": {"a": SECTIONS["a"], "tags": tags}}
    answers = [
        {"a": "  x = 1", "tags": ["a"]},
        {"a": "x", "tags": ["a", ""]},
        {"a": "x", "tags": []},
    ]
    tokpack.build("packed_chat", chats(*answers), schema=schema, out="rows", **OPTIONS)
    assert tokpack.ledger("rows")["train"]["stripped_values"] == 2
    assert "line 1 has white space around 'a', which is removed" in caplog.text


def test_a_collator_with_no_sections_says_so_once(caplog):
    scaffold = Scaffold(tokenizer(), SCHEMA)
    rows = answer_rows(scaffold.normalize('{"a": "x", "b": 1}')).map(scaffold, batched=True)
    rows = [row | {"seq_lengths": [len(row["input_ids"])]} for row in rows]
    for mode in ("block", "full"):
        DiffusionCollator(scaffold.mask_id, mode, sections={}, return_tensors="np")(rows)
    assert not caplog.text
    collate = DiffusionCollator(scaffold.mask_id, "block", return_tensors="np")
    collate(rows), collate(rows)
    (warning,) = caplog.messages
    assert "loss_weight and noise are not used" in warning and "sections={}" in warning


def test_a_schema_may_lie_beside_another_tools_provenance():
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("provenance.json").write_text('{"author": "me"}')
    assert Scaffold(tokenizer(), "schema.json").settings()["block_size"] == 32
