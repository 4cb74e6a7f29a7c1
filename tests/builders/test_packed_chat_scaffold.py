import json
from pathlib import Path

import pytest
from scaffold_support import ADDED, DRIVING, FILL, INVOICE, run, scaffold_of, tokenizer, waypoints

import tokpack
from tokpack import TokpackError
from tokpack.processors import Blocks, ReduceVocab, Scaffold

from support import ROOT, SMOL, call_cli, folder_rows, write_jsonl

OPTIONS = {"tokenizer": SMOL, "add_tokens": ADDED}


def chat(*answers, prompt="Go."):
    texts = [answer if isinstance(answer, str) else json.dumps(answer) for answer in answers]
    turns = [[{"from": "human", "value": prompt}, {"from": "gpt", "value": t}] for t in texts]
    return {"conversations": [message for turn in turns for message in turn]}


def load(records, **options):
    files = write_jsonl("chat.jsonl", records)
    return tokpack.load_dataset("packed_chat", data_files=files, split="train", **OPTIONS | options)


def test_fast_ddrive_records_build_with_their_other_columns(caplog):
    scaffold = scaffold_of("fast_ddrive")
    stored = "<|mdm_start|>" + json.dumps(DRIVING).replace("right", f"right {FILL}") + "<|mdm_end|>"
    records = [
        chat(stored, prompt="<image>" + " road" * 700)
        | {"sample_id": f"s{i}", "image": [f"front/{i}.jpg", f"left/{i}.jpg"]}
        for i in range(3)
    ]
    Path("train.json").write_text(json.dumps(records, indent=2))
    kept = {"packing": "none", "seq_len": None, "keep_columns": ["image", "sample_id"]}
    tokpack.build(
        "packed_chat", data_files="train.json", out="out", schema="fast_ddrive", **OPTIONS, **kept
    )
    for row, record in zip(folder_rows("out"), records, strict=True):
        assert (row["image"], row["sample_id"]) == (record["image"], record["sample_id"])
        answer = [i for i, block in zip(row["labels"], row["block_idx"], strict=True) if block >= 0]
        assert tokenizer().decode(answer) == scaffold.normalize(json.dumps(DRIVING))
        assert row["block_section"] == scaffold.template()["block_section"]
        assert len(row["input_ids"]) > 1100 and len(row["input_ids"]) % 32 == 0
    assert not caplog.records
    (recorded,) = json.loads(Path("out/provenance.json").read_text())["recipe"]["processors"]
    assert recorded["settings"]["sections"] == scaffold.sections
    card = Path("out/README.md").read_text()
    assert "| `future_meta_behavior` | 2 | Beta(1, 1.5) | 1 |" in card
    assert "--schema fast_ddrive" in card


def test_packed_samples_of_several_turns_get_what_the_processor_gives():
    records = [chat(INVOICE, INVOICE), chat(INVOICE), chat({"paid": True})]
    options = {"schema": "invoice", "block_size": 8, "seq_len": 2048, "short_rows": "pad"}
    (row,) = load(records, **options)
    assert [length % 8 for length in row["seq_lengths"]] == [0] * 3
    scaffold = scaffold_of("invoice", block_size=8)
    assert row["block_section"] == scaffold.template()["block_section"] * 3 + ["paid"]
    assert [row] == run(scaffold, [{k: row[k] for k in ("input_ids", "labels", "seq_lengths")}])[0]
    assert list(load(records, streaming=True, **options)) == [row]


def test_the_ledger_counts_what_breaks_the_template_and_the_build_warns(caplog):
    changes = [{}, {"explanation": "(left) is clear"}, {"explanation": "go " * 200}, {"trajectory": waypoints(8)}]  # fmt: skip
    records = [chat(DRIVING | change) for change in changes] + [chat("No idea.")]
    ledger = tokpack.ledger(load(records, schema="fast_ddrive", on_invalid="blocks"))
    expected = {"answers": 5, "invalid_answers": 1, "answers_off_template": 4, "merged_values": 1, "slot_overruns": 2}  # fmt: skip
    assert {name: ledger[name] for name in expected} == expected
    assert "has 200 tokens in 'explanation', which has 192 slots" in caplog.text
    assert "4 lack the template's layout" in caplog.text


@pytest.mark.parametrize(
    ("answer", "problem"), [('{"total": 1', "is cut off"), ("No idea.", "holds no JSON object")]
)
def test_an_invalid_answer_is_named_by_file_and_line_or_skipped(answer, problem):
    records = [chat(INVOICE), chat(answer)]
    with pytest.raises(TokpackError, match=f"chat.jsonl.* 2 has the answer .*{problem}"):
        load(records, schema="invoice")
    ledger = tokpack.ledger(load(records, schema="invoice", on_bad_record="skip"))
    assert (ledger["answers"], ledger["skipped_by_reason"]) == (1, {"bad_record": 1})


def test_prose_for_numbers_is_refused_or_skipped_or_gets_plain_blocks(caplog):
    prose = json.dumps(DRIVING | {"trajectory": "stop in 3 s"})
    records, options = [chat(DRIVING), chat(prose)], {"schema": "fast_ddrive", "packing": "none"}
    with pytest.raises(TokpackError, match="chat.jsonl.* 2 has the answer .*'stop in 3 s' where"):
        load(records, **options)
    ledger = tokpack.ledger(load(records, on_bad_record="skip", **options))
    assert (ledger["answers"], ledger["skipped_by_reason"]) == (1, {"bad_record": 1})

    rows = load(records, on_invalid="blocks", **options)
    assert prose in tokenizer().decode(rows[1]["input_ids"])
    assert set(rows[1]["block_section"]) == {""} and not any(rows[1]["scaffold_mask"])
    assert tokpack.ledger(rows)["invalid_answers"] == 1 and "got plain blocks" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"block_size": 8}, "block_size has no effect without a schema"),
        (lambda: {"schema": "invoice", "add_tokens": []}, "Set add_tokens="),
        (lambda: {"schema": "invoice", "overflow": "truncate", "seq_len": 64}, "cuts answers off"),
        (lambda: {"schema": "invoice", "processors": [Blocks(8)]}, "would overwrite"),
        (lambda: {"processors": [Scaffold(SMOL)]}, "Give both the same tokenizer and add_tokens"),
        (lambda: {"processors": [ReduceVocab(tokpack.VocabMap([1, 49_000])), scaffold_of()]}, "ReduceVocab has replaced. Put Scaffold first"),
    ],
)  # fmt: skip
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(TokpackError, match=message):
        load([chat(INVOICE)], **options())


def test_the_processor_runs_in_a_builder_without_a_schema():
    (row,) = load([chat({"a": 1, "b": 2})], processors=[Scaffold(tokenizer())], pad_token=FILL)
    assert row["block_section"] == ["a", "b"]


def test_the_folder_carries_the_schema_and_its_command_builds_the_same_rows(tmp_path):
    schema = json.loads((ROOT / "processors/scaffold/invoice.json").read_text())
    schema["sections"]["a|b"] = {"kind": "short", "slots": 2}
    (tmp_path / "mine.json").write_text(json.dumps(schema))
    files = write_jsonl("chat.jsonl", [chat(INVOICE)])
    options = {"schema": tmp_path / "mine.json", "slots": {"notes": 16}, "block_size": 4}
    tokpack.build("packed_chat", data_files=files, out="out", **OPTIONS, **options)
    card, provenance = (Path("out", n).read_text() for n in ("README.md", "provenance.json"))
    assert str(tmp_path) not in card + provenance and "mine.json" not in card + provenance
    assert r"| `a\|b` | 1 | Beta(1, 1) |" in card

    Path("out/schema.json").rename("schema.json")
    call_cli(*json.loads(provenance)["command"][1:], "--workers", 2)
    assert folder_rows("OUT") == folder_rows("out")
    rebuilt = json.loads(Path("OUT/provenance.json").read_text())
    assert rebuilt["fingerprint"] == json.loads(provenance)["fingerprint"]


def test_an_edited_schema_misses_the_cache():
    def build(slots):
        sections = {"a": {"kind": "short", "slots": slots}}
        schema = {"mask_token": ADDED[0], "fill_token": FILL, "sections": sections}
        Path("s.json").write_text(json.dumps(schema))
        rows = tokpack.load_dataset("packed_chat", data_files=files, schema="s.json", **OPTIONS)
        return tokenizer().decode(rows["train"][0]["input_ids"]).count(FILL)

    files = write_jsonl("chat.jsonl", [chat({"a": "x"})])
    assert [build(3), build(5)] == [2, 4]
