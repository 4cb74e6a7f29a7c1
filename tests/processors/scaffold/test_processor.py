import json
import os
import pickle
from itertools import groupby

import datasets
import pyarrow as pa
import pytest
from datasets.fingerprint import Hasher
from hypothesis import given, settings
from hypothesis import strategies as st
from scaffold_support import (
    ADDED,
    DRIVING,
    FILL,
    encode,
    run,
    run_answer,
    scaffold_of,
    tokenizer,
    values_of,
    waypoints,
)

from tokpack import TokpackError
from tokpack.processors import Scaffold

from support import GPT2, SMOL, run_python, vectors

COLUMNS = ("scaffold_mask", "block_idx", "turn_idx", "block_section")


@pytest.mark.parametrize("line", vectors("scaffold_rows"), ids=lambda line: line["kind"])
def test_rows_match_the_reference(line):
    scaffold = scaffold_of("fast_ddrive", block_size=line["block_size"])
    rows, _ = run(scaffold, [{"input_ids": line["input_ids"], "labels": line["labels"]}] * 2)
    for row in rows:
        assert {name: row[name] for name in COLUMNS} == {name: line[name] for name in COLUMNS}


@pytest.mark.parametrize("count", [1, 8, 20])
@pytest.mark.parametrize("others", [DRIVING, {}], ids=["in full", "alone"])
def test_every_number_of_a_trajectory_is_a_value(count, others):
    scaffold = scaffold_of("fast_ddrive")
    answer = json.dumps(others | {"trajectory": waypoints(count)})
    row, _ = run_answer(scaffold, scaffold.normalize(answer))
    numbers = [text for i in range(count) for text in (f" +{i:03}.25", f" -{i:03}.50")]
    assert values_of(row)[15 if others else 0 :] == numbers
    assert row["block_section"].count("trajectory") == -(-count * 14 // 32)


@pytest.mark.parametrize(
    ("text", "values", "sections"),
    [
        ('{"a":"x y","b":[1,true,null]}', ["x y", "1", "true", "null"], "ab"),
        ('{\n  "a": "x",\n  "b": {\n    "c": -1.5e3\n  }\n}', ["x", " -1.5e3"], "ab"),
        ('Sure {ok}, {"no"} key:\n```json\n{"a": "x"}\n```\nBye }', ["x"], "a"),
        (r'{"\u0061": "x \"y\" \\ \n z", "b": "w"}', [r"x \"y\" \\ \n z", "w"], "ab"),
        (r'{"a": "x \", \"b\": {\"c} y", "b": "z"}', [r"x \", \"b\": {\"c} y", "z"], "ab"),
        ('{"a": "前方有行人🚗 ok", "路": "龘"}', ["前方有行人🚗 ok", "龘"], "a路"),
        ('{"a": "keep speed ", "b": "x"}', ["keep speed", "x"], "ab"),
        ('{"a": "", "b": {}, "c": []}', [], "abc"),
        ("{ }", [], [""]),
    ],
    ids=["compact", "indented", "prose", "escapes", "key in a value", "CJK", "space", "no values", "empty"],
)  # fmt: skip
@pytest.mark.parametrize("name", [SMOL, "llama_like"])
def test_values_and_sections_are_found_in_any_json(text, values, sections, name):
    row, _ = run_answer(scaffold_of(name=name), text, name)
    assert values_of(row, name) == values
    assert row["block_section"] == list(sections)


def test_reordered_and_extra_keys_are_sections_in_the_answers_order():
    text = '{"trajectory": "[[ +1.5, -2]]", "more": {"trajectory": "a 1"}, "explanation": "x"}'
    row, _ = run_answer(scaffold_of("fast_ddrive"), text)
    assert row["block_section"] == ["trajectory", "more", "explanation"]
    assert values_of(row) == [" +1.5", " -2", "a 1", "x"]


def test_a_unigram_tokenizer_gives_each_value_its_slots():
    scaffold = scaffold_of("fast_ddrive", "unigram")
    answer = {"explanation": "前方 is clear", "future_meta_behavior": {"lateral": "no"}}
    row, counts = run_answer(scaffold, scaffold.normalize(json.dumps(answer)), "unigram")
    assert row["block_idx"][:2] == [-1, 0]  # The space that it puts before the brace.
    runs = groupby(row["scaffold_mask"][1:])
    assert [len(list(run)) for frozen, run in runs if not frozen] == [192, 3]
    assert counts == {"answers": 1}
    assert scaffold.decode(row["input_ids"]) == answer
    with pytest.raises(TokpackError, match="puts a space after fill tokens.*no template fits"):
        scaffold.template()


def test_blocks_count_on_through_turns_and_packed_samples():
    answer = encode('{"a": "x y z"}')  # {" a ": " x y z "}
    ids = [5, *answer, 6, *answer, *answer, 0]
    labels = [-100, *answer, -100, *answer, *answer, 0]
    rows = [
        {"input_ids": [7], "labels": [-100], "seq_lengths": [1]},
        {"input_ids": ids, "labels": labels, "seq_lengths": [18, 8]},
        {"input_ids": [], "labels": [], "seq_lengths": []},
        {"input_ids": answer, "labels": answer, "seq_lengths": [8]},
    ]
    (prompt, packed, empty, last), counts = run(scaffold_of(block_size=2), rows)
    first, second, third = ([block] * 6 + [block + 1] * 2 for block in (0, 2, 4))
    assert packed["block_idx"] == [-1, *first, -1, *second, *third, -1]
    assert [len(list(turn)) for _, turn in groupby(packed["turn_idx"])] == [1, 6, 2, 1, 6, 2, 6, 2, 1]  # fmt: skip
    assert (packed["block_section"], last["block_idx"]) == (["a"] * 6, first)
    assert (prompt["block_idx"], prompt["block_section"], empty["block_section"]) == ([-1], [], [])
    assert counts == {"answers": 4}


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_with_no_answer_has_no_blocks(rows):
    table = pa.table({"input_ids": [[5]], "labels": [[-100]]})[:rows]
    assert scaffold_of("invoice")(table)["block_section"].to_pylist() == [[]] * rows


def test_straddle_chooses_whether_content_or_structure_gives_way():
    text = '{"a": "(left) now.", "b": 1}'
    frozen, counts = run_answer(scaffold_of(), text)
    free, _ = run_answer(scaffold_of(straddle="value"), text)
    assert values_of(frozen) == ["left) now", " 1"]
    assert values_of(free) == [' "(left) now.",', " 1"]
    assert counts["merged_values"] == 1


TEXTS = st.text('ab {}[]":,\\\n.1-é前🚗', max_size=8)
LEAVES = st.none() | st.booleans() | st.integers(-999, 999) | st.floats(-1e30, 1e30) | TEXTS
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(TEXTS, TREES, min_size=1, max_size=4)
STYLES = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}, {"ensure_ascii": True}])


def labelled_bytes(answer, style):
    """The answer's text, and for each byte its section and the number of its span, or None."""
    style, leaves = {"ensure_ascii": False} | style, []

    def hollow(value):
        if isinstance(value, dict):
            return {key: hollow(item) for key, item in value.items()}
        if isinstance(value, list):
            return [hollow(item) for item in value]
        leaves.append(json.dumps(value, **style).encode())
        return "@"

    keyed = {f"#{key}": hollow(value) for key, value in answer.items()}
    skeleton = json.dumps(keyed, **style).encode().replace(b'"@"', b"@").replace(b'"#', b'#"')
    text, labels, section = b"", [], -1
    for byte in skeleton:
        if byte == ord("#"):
            section += 1
        elif byte == ord("@"):
            leaf = leaves.pop(0)
            span = [(section, len(leaves))] * len(leaf)
            if leaf.startswith(b'"'):
                span[0] = span[-1] = (section, None)
            elif text.endswith(b" "):
                labels[-1] = span[0]
            text, labels = text + leaf, labels + span
        else:
            text, labels = text + bytes([byte]), [*labels, (max(section, 0), None)]
    assert text.decode() == json.dumps(answer, **style)
    return text.decode(), labels


@settings(max_examples=200)
@given(
    st.lists(OBJECTS, min_size=1, max_size=3),
    STYLES,
    st.sampled_from([1, 2, 5]),
    st.sampled_from([SMOL, GPT2]),
    st.sampled_from(["scaffold", "value"]),
)
def test_any_json_gets_the_blocks_of_a_plain_loop(answers, style, block_size, name, straddle):
    ids, labels, frozen, blocks, names, sections = [], [], [], [], [], []
    for answer in answers:
        text, byte_labels = labelled_bytes(answer, style)
        tokens = encode(text, name)
        ids, labels = [*ids, 9, *tokens], [*labels, -100, *tokens]
        frozen, blocks, sections = [*frozen, False], [*blocks, -1], [*sections, None]
        own = [[] for _ in answer]
        for piece in tokenizer(name).convert_ids_to_tokens(tokens):
            held, byte_labels = byte_labels[: len(piece)], byte_labels[len(piece) :]
            spans = {span for _, span in held}
            is_inside = len(spans) == 1 and None not in spans
            own[held[-1][0]].append(is_inside if straddle == "scaffold" else spans != {None})
        for key, is_value in zip(answer, own, strict=True):
            seen = [sum(is_value[: i + 1]) for i in range(len(is_value))]
            blocks += [len(names) + max(k - 1, 0) // block_size for k in seen]
            frozen += [not value for value in is_value]
            sections += [key] * len(is_value)
            names += [key] * max(1, -(-sum(is_value) // block_size))

    scaffold = scaffold_of(None, name, block_size=block_size, straddle=straddle)
    (_, row), _ = run(scaffold, [{"input_ids": ids, "labels": labels}] * 2)
    # So by default, no byte of a key or of structure lies in a value token.
    assert row["scaffold_mask"] == frozen
    assert (row["block_idx"], row["block_section"]) == (blocks, names)
    found = row["block_idx"]
    values = [b for b, is_frozen in zip(found, frozen, strict=True) if b >= 0 and not is_frozen]
    assert max(map(values.count, values), default=0) <= block_size
    assert [row["block_section"][b] if b >= 0 else None for b in found] == sections
    assert [b for b in found if b >= 0] == sorted(b for b in found if b >= 0)


@given(OBJECTS, st.data())
def test_an_answer_cut_off_anywhere_is_invalid(answer, data):
    text = json.dumps(answer)
    cut = text[: data.draw(st.integers(1, len(text) - 1))]
    assert run_answer(scaffold_of(on_invalid="blocks"), cut)[1]["invalid_answers"] == 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("No idea.", "holds no JSON object"),
        ('{"a": {"b": 1}, "c": "tr', "is cut off"),
        ('{"a": 1,, "b": {"c": 2}}', "is not valid JSON"),
        ('{"a": [1}]', "is not valid JSON"),
        ('{"a": NaN}', "is not valid JSON, at .*NaN"),
        ('{a: {"b": 1}}', "outer braces hold no quoted key"),
        (f'{{"a": 1{FILL}}}', "is not valid JSON"),
        ('{"a":' * 65 + "1" + "}" * 65, "nested past the limit of 64 levels"),
        ('{"a":' + "[" * 100_000, "nested past the limit of 64 levels"),
    ],
    ids=range(9),
)
def test_an_invalid_answer_is_an_error_that_names_the_row(text, problem):
    rows = [dict.fromkeys(["input_ids", "labels"], encode(t)) for t in ('{"a": 1}', text)]
    with pytest.raises(TokpackError, match=f'Row 1 of the batch .*{problem}.*on_invalid="blocks"'):
        run(scaffold_of(), rows)


def test_nesting_up_to_the_limit_works():
    assert values_of(run_answer(scaffold_of(), '{"a":' * 64 + "1" + "}" * 64)[0]) == ["1"]


def test_an_invalid_answer_can_get_plain_blocks():
    row, counts = run_answer(scaffold_of(block_size=2, on_invalid="blocks"), "I do not know.")
    assert (row["block_idx"], row["block_section"]) == ([0, 0, 1, 1, 2], [""] * 3)
    assert not any(row["scaffold_mask"])
    assert counts == {"answers": 1, "invalid_answers": 1}


def test_a_second_object_is_counted():
    row, counts = run_answer(scaffold_of(), '{"a": "x"} or {"b": "y"}')
    assert (values_of(row), counts["answers_with_more_objects"]) == (["x"], 1)


def test_rows_and_tokenizers_that_cannot_work_are_refused(tiny):
    with pytest.raises(TokpackError, match="holds the id 60000, which .* lacks"):
        run(scaffold_of(), [{"input_ids": [60000], "labels": [60000]}])
    with pytest.raises(TokpackError, match="needs the column 'labels'"):
        scaffold_of()({"input_ids": [[5]]})
    with pytest.raises(TokpackError, match="Use a byte-level BPE or a SentencePiece-style"):
        Scaffold(tiny)


def test_map_gives_the_same_columns_on_a_dataset_a_stream_and_in_workers(monkeypatch):
    # With num_proc, `.map` swaps `os.environ` for a copy, and rich goes on reading the original.
    monkeypatch.setattr(os, "environ", os.environ)
    lines = [{k: line[k] for k in ("input_ids", "labels")} for line in vectors("scaffold_rows")]
    scaffold, rows = scaffold_of("fast_ddrive"), datasets.Dataset.from_list(lines)
    expected, _ = run(scaffold, lines)
    mapped = rows.map(scaffold, batched=True, batch_size=2, num_proc=2)
    assert mapped.to_list() == expected
    assert mapped.data["block_idx"].type == pa.list_(pa.int32())
    stream = rows.to_iterable_dataset().map(scaffold, batched=True, batch_size=3)
    assert list(stream) == expected


def test_its_hash_follows_its_settings_and_nothing_else():
    scaffold = Scaffold(SMOL, "invoice", add_tokens=ADDED)
    fresh = Hasher.hash(scaffold)
    template = scaffold.template()
    copy = pickle.loads(pickle.dumps(scaffold))
    code = (
        "from datasets.fingerprint import Hasher; from tokpack.processors import Scaffold;"
        f"print(Hasher.hash(Scaffold({SMOL!r}, 'invoice', add_tokens={ADDED})))"
    )
    assert {Hasher.hash(scaffold), Hasher.hash(copy), run_python("-c", code).stdout.strip()} == {
        fresh
    }
    assert copy.template() == template
    changes = [{"block_size": 8}, {"slots": {"notes": 8}}, {"straddle": "value"}]
    others = [Scaffold(SMOL, "invoice", add_tokens=ADDED, **change) for change in changes]
    assert len({fresh, *map(Hasher.hash, [*others, scaffold_of("invoice", GPT2)])}) == 5
