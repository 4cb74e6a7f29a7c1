import json
import random

import pytest
from scaffold_support import FILL, MASK, run_answer, tokenizer, values_of

from tokpack import TokpackError
from tokpack.processors import Scaffold
from tokpack.processors.scaffold import outline
from tokpack.processors.scaffold.outline import InvalidAnswer, Nullable, Outliner

from support import SMOL

NOTE = {"kind": "short", "slots": 9, "nullable": True}
COUNT = {"kind": "number", "slots": 4}
SECTIONS = {
    "note": NOTE,
    "essay": NOTE | {"kind": "text"},
    "tags": {"kind": "array", "length": 2, "items": NOTE},
    "home": {"kind": "object", "nullable": True, "fields": {"city": NOTE, "zip": COUNT}},
    "marks": {"kind": "array", "nullable": True, "length": 2, "items": COUNT},
    "paid": {"kind": "boolean", "slots": 1, "nullable": True},
}
VALUES = {
    "note": [None, "", "null", "(left)", 'a"', "a\\", "前"],
    "essay": [None, "Go.", "$5"],
    "tags": [[], ["#a"], [None, ""]],
    "home": [None, {"city": None, "zip": None}, {"city": "Oslo", "zip": 12}],
    "marks": [None, [], [None], [-1, 2]],
    "paid": [None, True, False],
}


def scaffold_with(name=SMOL, **sections):
    return Scaffold(tokenizer(name), {"mask_token": MASK, "fill_token": FILL, "sections": sections})


@pytest.mark.parametrize("name", [SMOL, "llama_like"])
def test_one_template_fits_values_and_nulls_and_each_decodes_to_itself(name):
    scaffold, rng = scaffold_with(name, **SECTIONS), random.Random(0)
    template = scaffold.template()
    for _ in range(40):
        answer = {key: rng.choice(values) for key, values in VALUES.items()}
        text = scaffold.normalize(json.dumps(answer))
        row, counts = run_answer(scaffold, text, name)
        assert counts == {"answers": 1}, text
        assert row["scaffold_mask"] == template["scaffold_mask"]
        assert scaffold.decode(row["input_ids"]) == answer
        assert scaffold.normalize(text) == text


def test_quotes_are_among_the_slots_and_keys_are_completed_in_order():
    scaffold = scaffold_with(a=NOTE | {"slots": 5}, b=NOTE | {"slots": 3})
    text = scaffold.normalize('{"c": 1, "b": null, "a": "go"}')
    assert text == scaffold.normalize('{"a": "go", "c": 1}')
    row, _ = run_answer(scaffold, text)
    assert values_of(row) == [f' "go"{FILL * 2}', f" null{FILL * 2}", " 1"]


def test_without_a_nullable_value_keys_stay_as_they_come():
    one = {"kind": "boolean", "slots": 1}
    scaffold = scaffold_with(a=one, b=one, c=one | {"nullable": False})
    assert scaffold.normalize('{"b": true, "a": true}') == '{"b": true, "a": true}'


def test_a_value_that_leaves_no_slot_for_a_fill_token_is_an_overrun():
    scaffold, overruns = scaffold_with(a=NOTE | {"slots": 3}), []
    assert (
        scaffold._normalize('{"a": "go"}', lambda *n: overruns.append(n)) == f'{{"a": "go"{FILL}}}'
    )
    assert overruns == [("slot_overruns", "has 4 tokens in 'a', which has 3 slots")]


def test_nullable_numbers_fit_and_still_refuse_prose():
    box = {"kind": "numbers", "shape": [2], "format": "03.0f", "nullable": True}
    scaffold = scaffold_with(box=box)
    for text in ('{"box": "[3, 41]"}', "{}"):
        assert run_answer(scaffold, scaffold.normalize(text))[1] == {"answers": 1}
    with pytest.raises(TokpackError, match="where the schema has numbers"):
        run_answer(scaffold, '{"box": "far"}')


def test_nullable_must_be_true_or_false():
    with pytest.raises(TokpackError, match="sections.a.nullable must be true or false"):
        scaffold_with(a=NOTE | {"nullable": "no"})


def test_cached_patterns_give_the_spans_of_a_scan(monkeypatch):
    def outcome(outliner, text):
        try:
            return outliner.find(text)
        except InvalidAnswer as error:
            return str(error)

    monkeypatch.setattr(outline, "_SCANS_PER_PATTERN", 9)
    paths = {"a": Nullable({}), "b": {None: Nullable({})}}
    learning, scanning = (Outliner(paths, "~", has_nullable=True) for _ in range(2))
    monkeypatch.setattr(scanning, "_learn", lambda text, scanned: None)
    values = ['"x"~', "null~~", '""', "-1"] * 4 + ['"\\""~', '"\\\\"', "[1~]~", '{"a": "x"}~', '"', ' "x"', "~"]  # fmt: skip
    rng, matched = random.Random(0), 0
    for _ in range(1000):
        text = '{{"a": {}, "b": [{}, {}]}}'.format(*rng.choices(values, k=3)).encode()
        found = outcome(learning, text)
        assert found == outcome(scanning, text), text
        matched += not isinstance(found, str) and not found.forms
    assert matched > 200
