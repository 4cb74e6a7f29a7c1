"""Validation splits: what is hashed, a split for each part, and what their ledgers tell."""

import json
from pathlib import Path

import datasets
import pytest
import xxhash
from click.testing import CliRunner
from mixing.mixed import write_part

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.mixing.cache.entries import Entry
from tokpack.mixing.selection import Selection

from support import GPT2, SMOL, folder_rows, prose, write_jsonl, write_parquet


def is_held_out(text, fraction):
    return xxhash.xxh3_64_intdigest(str(text).encode()) < fraction * 2**64


def records_by_split(folder):
    return {
        split: {
            (part, record)
            for row in folder_rows(folder, split)
            for part, record in zip(row["doc_part"], row["doc_record"], strict=True)
        }
        for split in tokpack.ledger(folder)
    }


@pytest.mark.parametrize("way", ["Python", "flags", "a recipe file"])
def test_each_part_is_parted_in_its_own_way_into_its_own_split(tiny, way):
    texts, books = [f"{n % 90} {n // 90}" for n in range(120)], [n // 6 for n in range(120)]
    write_jsonl(
        "a.jsonl", [{"text": t, "meta": {"book": b}} for t, b in zip(texts, books, strict=True)]
    )
    write_parquet("b.parquet", texts, book=list(map(float, books)))
    Path("c.csv").write_text(
        "text,book\n" + "".join(f"{t},{b}\n" for t, b in zip(texts, books, strict=True))
    )
    mix = {
        "a": {"data_files": "a.jsonl", "validation_by": "meta.book"},
        "b": {"data_files": "b.parquet"},
        "c": {"data_files": "c.csv", "validation_fraction": 0.5},
        "d": {"data_files": "a.jsonl", "validation_by": None},
        "e": {"data_files": "a.jsonl", "validation_fraction": 0},
    }
    options = {"mix": mix, "validation_fraction": 0.3, "validation_by": "book", "tokenizer": tiny}
    options |= {"validation_per_part": True, "origins": True, "out": "out"}
    Path("r.yaml").write_text(json.dumps({"builder": "packed_text"} | options))
    flags = [
        "packed_text",
        "--mix",
        json.dumps(mix),
        "--validation-fraction",
        "0.3",
        "--tokenizer",
        tiny,
    ]
    flags += ["--validation-by", "book", "--validation-per-part", "--origins", "--out", "out"]
    if way == "Python":
        tokpack.build("packed_text", **options)
    else:
        CliRunner().invoke(
            app, ["build", *(flags if way == "flags" else ["r.yaml"])], catch_exceptions=False
        )
    hashed = {"a": (books, 0.3), "b": (books, 0.3), "c": (books, 0.5), "d": (texts, 0.3)}
    expected = {
        f"validation_{part}": {(part, n) for n in range(120) if is_held_out(values[n], fraction)}
        for part, (values, fraction) in hashed.items()
    }
    everything = {(part, n) for part in mix for n in range(120)}
    assert (
        records_by_split("out") == {"train": everything.difference(*expected.values())} | expected
    )
    assert all(expected.values()) and list(tokpack.ledger("out")["validation_b"]["parts"]) == ["b"]
    assert set(datasets.load_dataset(str(Path("out").absolute()))) == {"train", *expected}
    tokpack.verify("out", against="out/recipe.yaml", sample=None)


def test_a_parts_own_validation_input_goes_to_its_split(tiny):
    own = {"train": write_part(0, [1] * 9), "validation": write_jsonl("v.jsonl", ["1", None])}
    mix = {
        "a": {"data_files": own},
        "b": {"data_files": write_part(1, [1] * 9), "validation_docs": 4},
    }
    found = tokpack.stats("packed_text", tokenizer=tiny, mix=mix, validation_per_part=True)
    assert {split: (f["documents"], f["skipped_documents"]) for split, f in found.items()} == {
        "train": (14, 0),
        "validation_a": (2, 1),
        "validation_b": (4, 0),
    }


@pytest.mark.parametrize("by", ["prompt", "topic"])
def test_all_answers_to_a_prompt_stay_on_one_side(caplog, by):
    def chat(n):
        turns = [("system", f"Be {n}."), ("user", f"Sum {n // 4}?"), ("assistant", f"{n}")]
        record = {"messages": [{"role": role, "content": text} for role, text in turns]}
        return record | ({"topic": f"Sum {n // 4}?"} if by == "topic" else {})

    options = {"tokenizer": SMOL, "validation_fraction": 0.3, "validation_by": by, "origins": True}
    tokpack.build(
        "packed_chat", mix={"a": write_jsonl("a.jsonl", map(chat, range(80)))}, out="out", **options
    )
    expected = {("a", n) for n in range(80) if is_held_out(f"Sum {n // 4}?", 0.3)}
    assert records_by_split("out")["validation"] == expected and expected and not caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("validation_by: book", "line 3: validation_by has no effect without validation_fraction"),
        ("validation_per_part: true", "line 3: validation_per_part needs parts"),
        ("validation_per_part: true\nmix: {a: {}}", "line 3: No part has validation documents"),
        (
            "validation_per_part: true\nmix:\n a-b: {validation_fraction: 0.1}",
            "line 5: 'validation_a-b' cannot",
        ),
        (
            "mix:\n a: {validation_fraction: 0.1}\n b:\n  validation_by: x",
            "line 6: validation_by has no effect",
        ),
        (
            "mix:\n a:\n  validation_fraction: 0.1\n  validation_docs: 1",
            "line 5: Give validation_fraction or",
        ),
        ("validation_by: book\nvalidation_fraction: 0.1", "a.jsonl, line 2 has no 'book'"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tiny, options, message):
    write_jsonl("a.jsonl", [{"text": "1", "book": 0}, "2"])
    Path("r.yaml").write_text(f"builder: packed_text\ndata_files: a.jsonl\n{options}\n")
    with pytest.raises(TokpackError, match=message):
        tokpack.stats("r.yaml", tokenizer=tiny)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"dedup": True}])
def test_held_out_documents_that_train_has_too_are_counted(tiny, caplog, options):
    files = {
        "train": write_jsonl("a.jsonl", ["1", "2", "3"]),
        "test": write_jsonl("b.jsonl", ["4", "3", "1"]),
    }
    test = tokpack.stats("packed_text", files, tokenizer=tiny, **options)["test"]
    assert ("test split: counted 2 documents_also_in_train" in caplog.text) != ("dedup" in options)
    assert ("b.jsonl, record 1 (from 0) has the ids of" in caplog.text) != ("dedup" in options)
    assert test.get("documents_also_in_train") == (2 if "shuffle" in options else None)


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("openwebtext", {}),
        ("packed_text", {}),
        ("packed_text", {"token_cache": "c"}),
        ("packed_text", {"shuffle": True}),
    ],
)
def test_a_held_out_split_counts_the_bytes_of_its_text(write, builder, options):
    texts = [*prose(9), "Zürich 你好 😀", "", None, "The end."]
    path = write("a.jsonl" if write is write_jsonl else "a.parquet", texts)
    tokpack.build(builder, path, tokenizer=GPT2, validation_docs=5, seq_len=4, out="out", **options)
    train, validation = tokpack.ledger("out").values()
    assert validation["text_bytes"] == len("".join(filter(None, texts[-5:])).encode())
    assert "text_bytes" not in train and tokpack.verify("out")


def chat(text):
    return {
        "messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}]
    }


@pytest.mark.parametrize("builder", ["packed_text", "packed_chat"])
def test_a_document_never_changes_sides(builder):
    texts = prose(200)
    records = list(map(chat, texts)) if builder == "packed_chat" else texts

    def sides(files, **options):
        options = {"tokenizer": SMOL, "validation_fraction": 0.25, "origins": True} | options
        rows = tokpack.load_dataset(builder, data_files=list(files), packing="none", **options)
        return {
            split: {files[row["doc_source"][0]][row["doc_record"][0]] for row in rows[split]}
            for split in rows
        }

    files = {"a.jsonl": range(150), "b.jsonl": range(199, 99, -1)}
    for name, numbers in files.items():
        write_jsonl(name, [records[n] for n in numbers])
    both = sides(files)
    assert both["train"].isdisjoint(both["validation"]) and 30 < len(both["validation"]) < 70
    assert len(both["train"] | both["validation"]) == 200
    template = "{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}"
    other = {"tokenizer": GPT2} | ({"chat_template": template} if builder == "packed_chat" else {})
    alone = sides({"b.jsonl": files["b.jsonl"]}, shuffle=True, seed=4, **other)
    assert alone["validation"] == {n for n in both["validation"] if n >= 100}
    assert sides(files, validation_fraction=0.5)["validation"] > both["validation"]


def test_only_train_gives_documents_to_validation(tiny):
    files = {"train": write_part(0, [1] * 40), "test": write_part(1, [1] * 40)}
    found = tokpack.stats("packed_text", files, tokenizer=tiny, validation_fraction=0.5)
    assert found["test"]["documents"] == 40 > found["validation"]["documents"] > 0


def test_a_validation_split_that_the_hash_leaves_empty_blames_the_fraction(tiny, caplog):
    mix = {"few": write_part(0, [4] * 3), "many": write_part(1, [4] * 300)}
    options = {"mix": mix, "validation_fraction": 0.02, "validation_per_part": True}
    ledgers = tokpack.stats("packed_text", tokenizer=tiny, workers=1, **options)
    assert not ledgers["validation_few"]["rows"] and ledgers["validation_many"]["rows"]
    assert "validation_few split has no rows: validation_fraction held out no" in caplog.text
    assert "validation_many" not in caplog.text


def test_a_copy_that_train_drops_for_its_length_is_no_leak(tiny):
    texts = ["1", "2 " * 9]
    files = {split: write_jsonl(f"{split}.jsonl", texts) for split in ("train", "test")}
    options = {"shuffle": True, "packing": "best_fit", "overflow": "drop", "seq_len": 4}
    test = tokpack.stats("packed_text", files, tokenizer=tiny, workers=1, **options)["test"]
    assert test["documents_also_in_train"] == 1


def test_a_plain_build_says_the_same_whether_or_not_stats_ran_before(tiny, caplog):
    files = {
        "train": write_jsonl("a.jsonl", ["1", "2"]),
        "validation": write_jsonl("b.jsonl", ["2"]),
    }
    tokpack.build("packed_text", files, tokenizer=tiny, out="before")
    before = caplog.messages
    tokpack.stats("packed_text", files, tokenizer=tiny)
    assert "documents_also_in_train" in caplog.text
    caplog.clear()
    tokpack.build("packed_text", files, tokenizer=tiny, out="after")
    assert caplog.messages == before


@pytest.mark.parametrize("records", [[], [""]])
def test_an_empty_input_is_not_blamed_on_the_fraction(tiny, records):
    options = {"tokenizer": tiny, "validation_fraction": 0.1, "out": "out"}
    with pytest.raises(TokpackError, match="holds no documents|1 document: empty") as error:
        tokpack.build("packed_text", write_jsonl("a.jsonl", records), **options)
    assert "raise it" not in str(error.value)


@pytest.mark.parametrize("options", [{}, {"stable_sample": True}])
def test_the_work_of_a_split_for_each_part_is_linear_in_the_parts(tiny, monkeypatch, options):
    calls = []
    for owner, name in [(Selection, "pool"), (Entry, "open")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, real=real: calls.append(0) or real(*given))

    def work(parts):
        calls.clear()
        mix = {f"p{n}": write_jsonl(f"{n}.jsonl", map(str, range(20))) for n in range(parts)}
        splitting = {"validation_fraction": 0.3, "validation_per_part": True}
        tokpack.stats("packed_text", mix=mix, tokenizer=tiny, workers=1, **splitting, **options)
        return len(calls)

    assert work(30) <= 10 * work(3)
