import hashlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokpack

from support import (
    BOS,
    EOS,
    counting_documents,
    flat,
    prose,
    vectors,
    words,
    write_jsonl,
    write_parquet,
)


def spread(texts, layout):
    if layout == "one file":
        return [write_jsonl("all.jsonl", texts)]
    edges = pairwise([0, 1, 1, 700, 1999, 2503, 3700])
    return [
        write_parquet(f"{i}.parquet", texts[a:b], 97)
        if i % 2 == 0
        else write_jsonl(f"{i}.jsonl", texts[a:b])
        for i, (a, b) in enumerate(edges)
    ]


@pytest.mark.parametrize("unit_bytes", [2**25, 20_000])
@pytest.mark.parametrize("layout", ["one file", "uneven files"])
@pytest.mark.parametrize(
    "vector", vectors("openwebtext"), ids=lambda v: f"{v['map_shards']} shards"
)
def test_rows_match_the_reference(vector, layout, unit_bytes):
    options = {name: vector[name] for name in ("map_shards", "validation_docs")}
    files = spread(prose(3700), layout)
    splits = tokpack.load_dataset("openwebtext", data_files=files, unit_bytes=unit_bytes, **options)
    for name, rows in splits.items():
        assert vector[name] == {
            "rows": len(rows),
            "dropped_tokens": tokpack.ledger(rows)["dropped_tokens"],
            "sha256": hashlib.sha256(np.array(rows[:]["input_ids"], "<i4")).hexdigest(),
        }
    assert list(splits) == ["train", "validation"]
    assert rows.data.schema.field("attention_mask").type.value_type == "float32"
    assert rows.data.schema.field("input_ids").type.value_type == "int32"


def plain_loop(documents, seq_len, map_shards, window_docs, short_rows, frame, doc_eos):
    rows, dropped, width = [], 0, seq_len - 2 * frame
    for shard in np.array_split(np.arange(len(documents)), map_shards):
        for start in range(0, len(shard), window_docs):
            window = [documents[i] for i in shard[start : start + window_docs]]
            joined = flat(ids + [EOS] * doc_eos for ids in window if ids is not None)
            for payload in (joined[i : i + width] for i in range(0, len(joined), width)):
                if len(payload) < width and short_rows == "drop":
                    dropped += len(payload)
                    continue
                ids, padding = [BOS] * frame + payload + [EOS] * frame, width - len(payload)
                rows.append(
                    {
                        "input_ids": ids + [EOS] * padding,
                        "attention_mask": [1] * len(ids) + [0] * padding,
                    }
                )
    return rows, dropped


recipes = st.fixed_dictionaries(
    {
        "seq_len": st.integers(3, 9),
        "map_shards": st.integers(1, 4),
        "window_docs": st.integers(1, 6),
        "short_rows": st.sampled_from(["drop", "pad"]),
        "frame": st.booleans(),
        "doc_eos": st.booleans(),
    }
)


@settings(max_examples=80)
@given(
    st.lists(st.integers(0, 9), max_size=20),
    st.sets(st.integers(0, 19), max_size=3),
    recipes,
    st.integers(30, 400),
)
def test_rows_and_ledger_equal_a_plain_loop(tiny, lengths, nulls, recipe, unit_bytes):
    documents = [None if i in nulls else ids for i, ids in enumerate(counting_documents(lengths))]
    path = write_jsonl("in.jsonl", [None if ids is None else words(ids) for ids in documents])
    options = {
        "data_files": path,
        "tokenizer": tiny,
        "unit_bytes": unit_bytes,
        "split": "train",
    } | recipe
    rows = tokpack.load_dataset("openwebtext", **options)
    expected, dropped = plain_loop(documents, **recipe)
    assert rows.to_list() == expected
    assert list(tokpack.load_dataset("openwebtext", streaming=True, **options)) == expected
    kept = [ids for ids in documents if ids is not None]
    counted = {
        "documents": len(documents),
        "skipped_documents": len(documents) - len(kept),
        "text_tokens": len(flat(kept)),
        "special_tokens": len(kept) * recipe["doc_eos"] + 2 * len(expected) * recipe["frame"],
        "pad_tokens": sum(row["attention_mask"].count(0) for row in expected),
        "dropped_tokens": dropped,
        "rows": len(expected),
        "row_tokens": len(expected) * recipe["seq_len"],
    }
    assert {name: tokpack.ledger(rows)[name] for name in counted} == counted


def test_special_token_text_becomes_its_id_as_in_the_reference():
    path = write_jsonl("in.jsonl", ["a<|endoftext|>[PAD]", ""])
    rows = tokpack.load_dataset(
        "openwebtext", data_files=path, seq_len=7, add_tokens=["[PAD]"], split="train"
    )
    assert rows[0]["input_ids"] == [50256, 64, 50256, 50257, 50256, 50256, 50256]


def test_max_docs_limits_each_split_after_validation_is_taken(tiny):
    path = write_jsonl("in.jsonl", map(str, range(1, 11)))
    options = {"seq_len": 3, "doc_eos": False, "validation_docs": 4, "max_docs": 3}
    splits = tokpack.load_dataset("openwebtext", data_files=path, tokenizer=tiny, **options)
    payloads = {name: [row["input_ids"][1] for row in rows] for name, rows in splits.items()}
    assert payloads == {"train": [1, 2, 3], "validation": [7, 8, 9]}


def test_a_frame_needs_a_bos():
    with pytest.raises(tokpack.TokpackError, match=r"no BOS token.*frame=False"):
        tokpack.load_dataset(
            "openwebtext",
            data_files=write_jsonl("in.jsonl", prose(99)),
            tokenizer="google-t5/t5-small",
        )


@pytest.mark.parametrize(
    ("builder", "options", "masks"),
    [
        ("openwebtext", {}, 3),
        ("openwebtext", {"special_tokens": "text"}, 0),
        ("packed_text", {"special_tokens": "parse"}, 3),
    ],
)
def test_text_that_becomes_an_added_token_is_counted_or_stays_text(caplog, builder, options, masks):
    path = write_jsonl("a.jsonl", ["Plain.", "A <mask> and a <mask>.", "<mask>"])
    options = options | {"add_tokens": ["<mask>"], "short_rows": "pad", "split": "train"}
    rows = tokpack.load_dataset(builder, data_files=path, **options)
    assert flat(rows[:]["input_ids"]).count(50257) == masks
    assert tokpack.ledger(rows).get("documents_with_added_tokens") == (2 if masks else None)
    assert ("line 2 holds '<mask>', which becomes that token" in caplog.text) == bool(masks)
