"""`dedup`, against plain loops."""

from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import documents_of

import tokpack

from support import SMOL, words, write_jsonl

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


def test_chats_that_differ_only_in_what_the_template_leaves_out_blame_the_template(caplog):
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}
    chats = [{"messages": [question, answer | {"reasoning": why}]} for why in ("Greet.", "Reply.")]
    tokpack.stats("packed_chat", write_jsonl("a.jsonl", chats), tokenizer=SMOL, dedup=True)
    assert "but another text. The template may leave out what differs" in caplog.text


def test_dedup_finds_every_copy_among_thousands(tiny):
    path = write_jsonl("a.jsonl", [{"text": [n % 50, n // 50 % 60]} for n in range(9000)])
    assert (
        tokpack.stats("packed_text", path, tokenizer=tiny, dedup=True)["train"]["skipped_documents"]
        == 6000
    )
