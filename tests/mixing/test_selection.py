"""`dedup`, `decontaminate` and `validation_fraction`, against plain loops."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import documents_of, write_part

import tokpack
from tokpack.core.ragged import Ragged
from tokpack.mixing.ngram_index import Matcher

from support import GPT2, SMOL, auto_tokenizer, folder_rows, prose, words, write_jsonl

FILE = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=2), min_size=1, max_size=8)


@settings(max_examples=15)
@given(FILE, FILE, FILE, FILE)
def test_dedup_keeps_the_first_and_another_split_wins(tiny, a, b, c, held_out):
    paths = [write_jsonl(f"{n}.jsonl", map(words, d)) for n, d in enumerate((a, b, c, held_out))]
    mix = {"x": paths[:2], "y": {"data_files": {"train": paths[2], "test": paths[3]}}}
    seen, expected = [], {"test": [], "train": []}
    for split, documents in (("test", held_out), ("train", a + b + c)):
        for ids in documents:
            if ids not in seen:
                seen.append(ids)
                expected[split].append(ids)
    options = {"mix": mix, "dedup": True, "shuffle": False}
    assert {split: documents_of(tiny, split=split, **options) for split in expected} == expected
    ledger = tokpack.stats("packed_text", tokenizer=tiny, workers=1, **options)["train"]
    assert ledger["skipped_documents"] == len(a + b + c) - len(expected["train"])


def runs(ids, ngram):
    return [tuple(ids[start : start + ngram]) for start in range(len(ids) - ngram + 1)]


SEQUENCES = st.lists(st.lists(st.integers(0, 4), max_size=24), min_size=1, max_size=6)


@settings(max_examples=300)
@given(SEQUENCES, SEQUENCES, st.integers(1, 9), st.data())
def test_matching_equals_a_plain_loop(strings, documents, ngram, data):
    strings.append(list(range(ngram + 3)))
    quoted = data.draw(st.sampled_from(strings))[data.draw(st.integers(0, 3)) :]
    # One quotation is whole, and the other lies across two documents.
    documents += [[*documents[0], *quoted, 9], quoted[: ngram - 1], quoted[ngram - 1 :]]
    check_matches(strings, documents, ngram)


@pytest.mark.parametrize("ngram", [3, 13, 50])
def test_matching_holds_across_steps_and_for_ids_that_hash_alike(monkeypatch, ngram):
    monkeypatch.setattr("tokpack.mixing.ngram_index._STEP", 64)
    rng = np.random.default_rng(ngram)
    strings = [rng.integers(0, 500, size).tolist() for size in rng.integers(0, 90, 150)]
    strings += [ids[5:] for ids in strings[:20]]
    strings += [[token + 2**16 for token in ids] for ids in strings[20:40]]
    documents = []
    for ids in strings:
        quoted = ids[rng.integers(9) :][: ngram + rng.integers(-1, 3)]
        documents.append(rng.integers(0, 500, rng.integers(30)).tolist() + quoted)
        documents.append([token + 2**17 for token in quoted])
    assert len(check_matches(strings, documents, ngram, np.uint32)) > 30


def check_matches(strings, documents, ngram, kind=np.uint16):
    firsts = {}
    for number, ids in enumerate(strings):
        for run in runs(ids, ngram):
            if len(set(run)) >= ngram / 2:
                firsts.setdefault(run, number)
    expected = {
        (n, firsts[r]) for n, ids in enumerate(documents) for r in runs(ids, ngram) if r in firsts
    }
    found = Matcher(Ragged.from_lists(strings), ngram).find(Ragged.from_lists(documents, kind))
    assert found.tolist() == sorted(expected)
    return expected


QUESTIONS = [
    f"A train leaves {city} at noon and travels ninety miles an hour toward a bridge that {who} built"
    for city, who in [("Oslo", "nobody"), ("Lima", "the king")]
] + ["Which planet of our own solar system has the longest day, and how many hours does it last"]


def test_planted_questions_are_removed_from_train_and_nothing_else_is(caplog):
    Path("evals").mkdir()
    records = [
        {"q": {"parts": [QUESTIONS[0]]}, "a": "B"},
        {"q": {"parts": [" " * 40 + "\n" * 20]}, "a": "C"},
    ]
    write_jsonl("evals/a.jsonl", records)
    pq.write_table(pa.table({"n": [1], "prompt": [QUESTIONS[2]]}), "evals/b.parquet")
    clean = [
        *prose(30),
        " " * 60 + "\n" * 30,
        QUESTIONS[2][:45],
        QUESTIONS[1],
    ]  # The last shares 12 tokens.
    planted = [f"Quiz time! {QUESTIONS[n]}, they asked." for n in (0, 2, 0)]
    mix = {
        "a": write_jsonl("a.jsonl", [*clean[:9], planted[0], planted[1]]),
        "b": {
            "data_files": {
                "train": write_jsonl("b.jsonl", [planted[2], *clean[9:]]),
                "test": "a.jsonl",
            }
        },
    }
    options = {"mix": mix, "decontaminate": "evals", "packing": "none", "short_rows": "keep"}
    splits = tokpack.build("packed_text", out="out", doc_eos=False, **options)["splits"]
    texts = [auto_tokenizer(GPT2).decode(row["input_ids"]) for row in folder_rows("out")]
    assert sorted(texts) == sorted(clean) and len(folder_rows("out", "test")) == 11
    ledger = splits["train"]["ledger"]
    assert (
        ledger["skipped_by_reason"] == {"contaminated": 3}
        and ledger["short_evaluation_strings"] == 2
    )
    assert ledger["most_matched"] == [
        {"source": "a.jsonl", "record": 0, "documents": 2},
        {"source": "b.parquet", "record": 0, "documents": 1},
    ]
    assert "A train leaves Oslo" in caplog.text and "Oslo" not in json.dumps(splits)
    write_jsonl("evals/a.jsonl", ["x"])
    assert tokpack.stats("packed_text", doc_eos=False, **options)["train"]["skipped_documents"] == 1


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


def marked(*weights):
    turns = [
        [("user", "Say it", None), ("assistant", f"No. {n}", w)] for n, w in enumerate(weights)
    ]
    return {"messages": [{"role": r, "content": c, "weight": w} for t in turns for r, c, w in t]}


def test_chats_are_copies_by_ids_and_labels_in_a_split_and_by_ids_between_splits():
    train = [marked(1, 0), marked(0, 1), marked(1, 0), marked(0, 1), marked(1, 1, 0)]
    test = [marked(0, 0, 1), marked(1, 0, 0), marked(0, 0, 1)]
    files = {
        name: write_jsonl(f"{name}.jsonl", c) for name, c in [("train", train), ("test", test)]
    }
    options = {"tokenizer": SMOL, "dedup": True, "origins": True, "packing": "none"}
    rows = tokpack.load_dataset("packed_chat", data_files=files, **options)
    assert {split: list(rows[split]["doc_record"]) for split in rows} == {
        "train": [[0], [1]],
        "test": [[0], [1]],
    }


def test_documents_that_are_equal_only_as_ids_are_warned_of(caplog):
    def skipped(texts):
        caplog.clear()
        options = {"tokenizer": "google-t5/t5-small", "dedup": True}
        return tokpack.stats("packed_text", write_jsonl("a.jsonl", texts), **options)["train"]

    ledger = skipped(["Rain", "今天下雨", "我爱读书", "山很高", "今天下雨"])
    assert (ledger["skipped_documents"], ledger["duplicates_only_as_ids"]) == (3, 2)
    assert "2 duplicates_only_as_ids (the first: " in caplog.text
    assert "a.jsonl, record 2 (from 0) has the ids of " in caplog.text
    assert "duplicates_only_as_ids" not in skipped(["Rain", "Rain"])


def test_chats_are_decontaminated():
    path = write_jsonl("a.jsonl", map(chat, [*prose(3), f"Quiz! {QUESTIONS[2]}?"]))
    options = {"tokenizer": SMOL, "decontaminate": write_jsonl("eval.jsonl", QUESTIONS)}
    assert tokpack.stats("packed_chat", path, **options)["train"]["skipped_by_reason"] == {
        "contaminated": 1
    }


def test_matches_of_another_length_are_not_used():
    path = write_jsonl("a.jsonl", [*prose(3), " ".join(QUESTIONS[2].split()[:10])])
    options = {"decontaminate": write_jsonl("eval.jsonl", QUESTIONS), "token_cache": "cache"}
    found = [
        tokpack.stats("packed_text", path, decontaminate_ngram=n, **options)["train"]
        for n in (13, 9, 13)
    ]
    assert [ledger["skipped_documents"] for ledger in found] == [0, 1, 0]


def test_validation_is_not_decontaminated():
    path = write_jsonl("a.jsonl", [f"{QUESTIONS[2]} {n}" for n in range(20)])
    options = {"decontaminate": write_jsonl("eval.jsonl", QUESTIONS), "validation_fraction": 0.5}
    train, validation = tokpack.stats("packed_text", path, **options).values()
    assert train["skipped_documents"] == train["documents"] == 20 - validation["documents"]
    assert validation["documents"] > 3 and validation["skipped_documents"] == 0


def test_only_train_gives_documents_to_validation(tiny):
    files = {"train": write_part(0, [1] * 40), "test": write_part(1, [1] * 40)}
    found = tokpack.stats("packed_text", files, tokenizer=tiny, validation_fraction=0.5)
    assert found["test"]["documents"] == 40 > found["validation"]["documents"] > 0


def test_dedup_finds_every_copy_among_thousands(tiny):
    path = write_jsonl("a.jsonl", [{"text": [n % 50, n // 50 % 60]} for n in range(9000)])
    assert (
        tokpack.stats("packed_text", path, tokenizer=tiny, dedup=True)["train"]["skipped_documents"]
        == 6000
    )


def test_the_document_that_matched_is_skipped_however_far_into_an_entry_it_lies():
    texts = [*["All work and no play. " * 2000] * 120, QUESTIONS[2], "The end."]
    options = {"decontaminate": write_jsonl("eval.jsonl", QUESTIONS), "doc_eos": False}
    ledger = tokpack.stats("packed_text", write_jsonl("a.jsonl", texts), **options)["train"]
    assert (ledger["skipped_documents"], ledger["documents_by_length"]) == (
        1,
        {"4": 1, "16384": 120},
    )
