import json
import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scaffold_support import (
    ADDED,
    DRIVING,
    FILL,
    INVOICE,
    MASK,
    encode,
    run_answer,
    scaffold_of,
    values_of,
    waypoints,
)

from tokpack import TokpackError
from tokpack.processors import Scaffold

from support import GPT2, SMOL, vectors

TEXT = {"kind": "text", "slots": 4}


def schema_of(**sections):
    return {"mask_token": MASK, "fill_token": FILL, "sections": sections}


def has_the_layout(scaffold, row):
    template = scaffold.template()
    frozen = np.array(row["scaffold_mask"])
    masked = np.where(frozen, row["input_ids"], scaffold.mask_id).tolist()
    names = ("scaffold_mask", "block_idx", "block_section")
    return masked == template["tokens"] and all(row[name] == template[name] for name in names)


@pytest.mark.parametrize("line", vectors("scaffold_normalize"))
def test_normalize_matches_the_reference_and_changes_nothing_twice(line):
    scaffold = scaffold_of("fast_ddrive")
    assert scaffold.normalize(line["raw"]) == line["normalized"]
    assert scaffold.normalize(line["normalized"]) == line["normalized"]


def test_the_template_matches_the_reference():
    (line,), template = vectors("scaffold_template"), scaffold_of("fast_ddrive").template()
    for name in ("tokens", "scaffold_mask", "section_ranges"):
        assert template[name] == line[name]


def test_normalize_removes_markers_and_space_and_keeps_what_surrounds_the_object():
    answer = '{"future_meta_behavior":{"lateral":" keep speed |<NULL>|"},"é":[" x "],"trajectory":"[ [14.7, -0.001],[1e1,.5],[1.,2.] ]"}'
    assert scaffold_of("fast_ddrive").normalize(f"So: <|mdm_start|>{answer}<|mdm_end|>.") == (
        f'So: {{"future_meta_behavior": {{"lateral": "keep speed{FILL}"}}, "é": ["x"], '
        '"trajectory": "[[ +014.70, -000.00], [ +010.00, +000.50], [ +001.00, +002.00]]"}.'
    )


@pytest.mark.parametrize(
    ("kind", "words", "fills"),
    [("text", 3, 1), ("text", 4, 4), ("text", 8, 8), ("short", 3, 1), ("short", 4, 0), ("short", 9, 0)],
)  # fmt: skip
def test_a_value_is_padded_and_never_truncated(kind, words, fills):
    scaffold = Scaffold(SMOL, schema_of(a={"kind": kind, "slots": 4}), 8, add_tokens=ADDED)
    value = " ".join(["go"] * words)
    assert scaffold.normalize(json.dumps({"a": value})) == json.dumps({"a": value + FILL * fills})


@pytest.mark.parametrize("name", [SMOL, "llama_like"])
def test_an_invoice_has_the_templates_layout_and_decodes(name):
    scaffold = scaffold_of("invoice", name)
    answer = INVOICE | {"vendor": INVOICE["vendor"] | {"name": "Fjord"}}
    row, counts = run_answer(scaffold, scaffold.normalize(json.dumps(answer, indent=2)), name)
    assert has_the_layout(scaffold, row)
    assert counts == {"answers": 1}
    assert scaffold.decode(np.array(row["input_ids"])) == answer


@given(
    st.text('ab (.")\\\n前🚗', max_size=20),
    st.sampled_from(["stop", "keep speed ", "(left)", "come to stop", "go on.", ""]),
    st.lists(st.integers(-99999, 99999), min_size=10, max_size=10),
)
def test_an_answer_below_budget_has_the_layout_or_is_counted(explanation, lateral, cents):
    scaffold, points = scaffold_of("fast_ddrive"), (np.reshape(cents, (5, 2)) / 100).tolist()
    behavior = {"longitudinal": "stop", "lateral": lateral}
    changes = {"explanation": explanation, "future_meta_behavior": behavior}
    text = scaffold.normalize(json.dumps(DRIVING | changes | {"trajectory": json.dumps(points)}))
    row, counts = run_answer(scaffold, text)
    assert counts["answers_off_template"] == (not has_the_layout(scaffold, row))
    if explanation.strip()[:1] in "ab前" and lateral not in ("(left)", "go on."):
        assert counts == {"answers": 1}
    decoded = scaffold.decode(row["input_ids"])
    assert decoded["explanation"] == explanation.strip()
    assert decoded["future_meta_behavior"]["lateral"] == lateral.strip()
    assert [*map(float, re.findall(r"[-+][\d.]+", decoded["trajectory"]))] == [
        c / 100 for c in cents
    ]


def test_content_that_merges_with_a_quote_is_counted():
    scaffold = scaffold_of("fast_ddrive")
    text = scaffold.normalize(json.dumps(DRIVING | {"explanation": "(left) is clear"}))
    assert run_answer(scaffold, text)[1] == {
        "answers": 1,
        "merged_values": 1,
        "answers_off_template": 1,
    }


def test_numbers_are_found_inside_arrays_of_objects():
    box = {"kind": "numbers", "shape": [2], "format": "03.0f"}
    item = {"kind": "object", "fields": {"box": box}}
    schema = schema_of(seen={"kind": "array", "length": 2, "items": item})
    scaffold = Scaffold(SMOL, schema, add_tokens=ADDED)
    row, _ = run_answer(scaffold, scaffold.normalize('{"seen": [{"box": "[3, 41]"}]}'))
    assert values_of(row) == [" +003", " +041", " +000", " +000"]
    assert has_the_layout(scaffold, row)
    assert scaffold.decode(row["input_ids"]) == {"seen": [{"box": "[ +003, +041]"}]}


def test_slots_change_budgets_and_the_number_of_waypoints():
    slots = {"explanation": 64, "future_meta_behavior.lateral": 5, "trajectory": 8}
    scaffold = Scaffold(SMOL, "fast_ddrive", slots=slots, add_tokens=ADDED)
    runs = groupby(scaffold.template()["scaffold_mask"])
    assert [len(list(run)) for frozen, run in runs if not frozen] == [1] * 12 + [64, 3, 5] + [
        7
    ] * 16
    text = scaffold.normalize(json.dumps(DRIVING | {"trajectory": waypoints(8)}))
    assert has_the_layout(scaffold, run_answer(scaffold, text)[0])


def test_the_preset_gives_each_sections_weight_and_noise():
    assert scaffold_of("fast_ddrive").sections == {
        "critical_objects": {"loss_weight": 1.5, "noise": [1, 2], "steps": 1},
        "explanation": {"loss_weight": 1, "noise": [1, 1], "steps": 3},
        "future_meta_behavior": {"loss_weight": 2, "noise": [1, 1.5], "steps": 1},
        "trajectory": {"loss_weight": 3, "noise": [2, 1], "steps": 1},
    }


def test_gpt2_gets_rows_but_no_template_with_number_slots():
    scaffold = scaffold_of("fast_ddrive", GPT2)
    row, _ = run_answer(scaffold, scaffold.normalize('{"trajectory": "[[1,2]]"}'), GPT2)
    assert values_of(row, GPT2) == [" +001.00", " +002.00"]
    with pytest.raises(TokpackError, match="merges digits, and the slots of 'trajectory' vary"):
        scaffold.template()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.normalize('{"total": 1'), "is cut off"),
        (lambda s: s.normalize('{"total": 1, "total": 2}'), "the key 'total' is repeated"),
        (lambda s: s.normalize('{"a":' * 10**6), "nested past the limit of 64"),
        (lambda s: s.normalize('{"a": "\ud800"}'), "is not valid JSON"),
        (lambda s: s.normalize({}), "takes an answer's text, not dict"),
        (lambda s: s.decode(s.template()["tokens"]), "mask token is still in 121 slots"),
        (lambda s: s.decode([[1, 2]]), "the ids of one answer"),
        (lambda s: s.decode([]), "holds no JSON object"),
        (lambda s: s.decode(encode('{"total": 1x}')), "not valid JSON"),
        (lambda s: scaffold_of().template(), "template needs a schema"),
        (lambda s: Scaffold(SMOL, "invoice"), r'Set add_tokens=\["\|<MASK>\|", "<\|NULL\|>"\]'),
        (lambda s: Scaffold(SMOL, "invoice", add_tokens=MASK), r"lacks '<\|NULL\|>', which"),
        (lambda s: Scaffold(SMOL, "invoice", slots={"note": 1}), "Did you mean 'notes'"),
        (lambda s: Scaffold(SMOL, slots={"notes": 1}), "Set schema"),
        (lambda s: Scaffold(SMOL, block_size=0), "block_size must be at least 1"),
        (lambda s: Scaffold(SMOL, "fast_drive"), "no preset.*'fast_ddrive', 'invoice'"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(TokpackError, match=message):
        call(scaffold_of("invoice"))


def nested(depth):
    return {"kind": "array", "length": 1, "items": nested(depth - 1)} if depth else TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"sections": ', "is not valid JSON .*line 1 column 14"),
        ("[" * 100_000, "nested past the limit"),
        (" " * 2**21, "over the limit of 1 MiB"),
        ([], "the top level must be an object"),
        ({"type": "object"}, "unknown key 'type'"),
        ({"sections": {"a": TEXT}}, "lacks 'mask_token'"),
        (schema_of(), "sections must be an object with one key or more"),
        (schema_of(a=TEXT) | {"fill_token": MASK}, "another token than fill_token"),
        (schema_of(a=TEXT) | {"remove": "x"}, "remove must be a list"),
        (schema_of(a={"kind": "txt"}), "sections.a.kind is 'txt'. Did you mean 'text'"),
        (schema_of(a={"kind": "text", "slot": 1}), "Did you mean 'slots'"),
        (schema_of(a=TEXT | {"slots": 0}), "sections.a.slots must be at least 1"),
        (schema_of(a=TEXT | {"slots": 10**9}), "over 1,048,576 slots"),
        (schema_of(a=TEXT | {"noise": [0, 1]}), "sections.a.noise must be the .a, b. of a Beta"),
        (schema_of(a=TEXT | {"loss_weight": "2"}), "loss_weight must be a finite number"),
        (schema_of(a={"kind": "numbers", "shape": [2], "format": "x"}), "format must be a width"),
        (schema_of(a=nested(64)), "nested past the limit of 64 levels"),
    ],
    ids=range(17),
)
def test_a_bad_schema_file_is_named_with_its_fault(content, message):
    Path("bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(TokpackError, match=f"The schema bad.json.*{message}"):
        Scaffold(SMOL, Path("bad.json"))


def test_a_json_schema_given_as_the_schema_leads_to_the_command_that_converts_it():
    with pytest.raises(TokpackError, match="is a JSON Schema.*tokpack schema --json-schema"):
        Scaffold(SMOL, {"properties": {"town": {"type": "string"}}, "type": "object"})


@pytest.mark.parametrize(
    "value", ["stop in 3 s", "unknown", "[[1 m, 2 m]]", "2024-01-05", "1.2.3", "[- 3]", "3秒"]
)
def test_prose_for_numbers_is_neither_reformatted_nor_frozen(value):
    text, strict = json.dumps({"trajectory": value}), scaffold_of("fast_ddrive")
    for use in (strict.normalize, lambda text: run_answer(strict, text)):
        with pytest.raises(TokpackError, match="where the schema has numbers.*on_invalid"):
            use(text)
    lenient = scaffold_of("fast_ddrive", on_invalid="blocks")
    row, counts = run_answer(lenient, lenient.normalize(text))
    assert values_of(row) == [text] and counts["invalid_answers"] == 1


@pytest.mark.parametrize("value", ["[1,\n\t-2]", "(1, -2)", "1 -2", "1;-2", f"[1,-2]{FILL}"])
def test_numbers_may_be_parted_in_any_usual_way(value):
    text, scaffold = json.dumps({"trajectory": value}), scaffold_of("fast_ddrive")
    row, _ = run_answer(scaffold, scaffold.normalize(text))
    assert "".join(values_of(row)) == " +001.00 -002.00"
    assert run_answer(scaffold, text)[0]["block_section"] == ["trajectory"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"explanation": "a", "explanation": "b"}', "'explanation' is repeated"),
        ('{"more": [{"a": 1, "\\u0061": 2}]}', "'a' is repeated"),
        ('{"a": 1, "a": "\\u003A"}', "'a' is repeated"),
        ('{"trajectory": "[[1e999, 2]]"}', "too large a number"),
        (f'{{"trajectory": "[[1, -{"9" * 400}]]"}}', "too large a number"),
    ],
    ids=["repeated", "nested and escaped", "escaped colon", "exponent", "digits"],
)
def test_an_answer_that_cannot_be_normalised_is_invalid_in_rows_too(text, problem):
    lenient, strict = scaffold_of("fast_ddrive", on_invalid="blocks"), scaffold_of("fast_ddrive")
    row, counts = run_answer(lenient, lenient.normalize(text))
    assert counts["invalid_answers"] == 1
    assert values_of(row) == [text] and set(row["block_section"]) == {""}
    for use in (strict.normalize, lambda text: run_answer(strict, text)):
        with pytest.raises(TokpackError, match=f"{problem}.*on_invalid"):
            use(text)


def test_a_key_may_come_again_in_another_object_or_where_there_is_no_schema():
    text = '{"a": {"a": "b:"}, "b": [{"a": "\\u003a"}, {"a": 2}]}'
    assert run_answer(scaffold_of("fast_ddrive"), text)[0]["block_section"] == ["a", "b"]
    assert run_answer(scaffold_of(), '{"a": 1, "a": 2}')[0]["block_section"] == ["a", "a"]
