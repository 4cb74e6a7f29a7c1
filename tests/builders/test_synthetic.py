import random
from itertools import islice

import datasets
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tokpack
from tokpack.builders.synthetic import build_packed_dataset

from support import folder_rows, vectors


def stream(**options):
    return tokpack.load_dataset("synthetic", split="train", streaming=True, **options)


@pytest.mark.parametrize("vector", vectors("synthetic"))
def test_the_drop_in_matches_the_reference(vector):
    rows = build_packed_dataset(**vector["params"], tokenizer="ignored")
    columns = {name: values for name, values in vector.items() if name != "params"}
    assert {name: rows[:][name] for name in columns} == columns
    assert rows[:]["labels"] == columns["input_ids"] and rows.features == stream().features


@pytest.mark.parametrize(
    "options",
    [
        {"std_len": 0},
        {"block_size": 1},
        {"block_size": 3, "std_len": 1},
        {"std_len": 0.01, "mean_len": 20.5},
        {"vocab_size": 2},
        {"std_len": -1},
        {"std_len": 0, "block_size": 2**20},
    ],
)
def test_the_drop_in_refuses_what_would_hang(options):
    with pytest.raises(tokpack.TokpackError):
        build_packed_dataset(**options)


def test_the_drop_in_takes_a_fixed_length_that_fits():
    assert len(build_packed_dataset(std_len=0, block_size=63)) == 10


@settings(max_examples=40)
@given(
    st.integers(2, 40), st.floats(0, 50), st.floats(0, 20), st.integers(1, 30), st.integers(3, 9)
)
def test_every_row_is_exactly_full_of_sentences(seq_len, mean_len, std_len, longest, vocab_size):
    assume(longest > 1 or seq_len % 2 == 0)
    for row in stream(
        seq_len=seq_len,
        mean_len=mean_len,
        std_len=std_len,
        max_sentence_len=longest,
        vocab_size=vocab_size,
    ):
        ids, positions = row["input_ids"], [0]
        for token in ids[:-1]:
            positions.append(0 if token == 1 else positions[-1] + 1)
        assert row == {
            "input_ids": ids,
            "attention_mask": [1] * seq_len,
            "labels": ids,
            "position_ids": positions,
        }
        assert len(ids) == seq_len and ids[-1] == 1 and min(ids) >= 1 and max(ids) < vocab_size
        assert all(
            1 <= words <= longest for token, words in zip(ids, positions, strict=True) if token == 1
        )


def test_lengths_are_gaussian_and_words_uniform():
    rows = tokpack.load_dataset("synthetic", num_rows=100, seq_len=8192, split="train")
    ids, positions = (np.array(rows[:][name]) for name in ("input_ids", "position_ids"))
    lengths, counts = positions[ids == 1], np.bincount(ids.ravel())[2:]
    assert (lengths.mean(), lengths.std()) == pytest.approx((20, 6), abs=0.15)
    assert len(counts) == 98 and counts.std() / counts.mean() < 0.02
    assert tokpack.ledger(rows)["documents"] == len(lengths)
    assert [str(kind.value_type) for kind in rows.data.schema.types] == [
        "int64",
        "int8",
        "int64",
        "int64",
    ]


def test_a_row_depends_on_the_seed_and_its_number_alone(monkeypatch):
    state = random.getstate(), np.random.get_state()[1].tolist()
    expected = list(stream(num_rows=2100))
    assert list(stream(num_rows=7)) == expected[:7] != list(stream(num_rows=7, seed=1))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == state
    monkeypatch.setattr("tokpack.planning.synthetic._UNIT_CHUNKS", 1)
    provenance = tokpack.build("synthetic", num_rows=2100, out="out", workers=2)
    assert len(provenance["splits"]["train"]["shards"]) == 3
    assert (
        folder_rows("out")
        == datasets.load_dataset("out", cache_dir="cache")["train"].to_list()
        == expected
    )


def test_a_billion_rows_stream_from_any_shard():
    rows = stream(num_rows=10**9)
    assert list(islice(rows, 10)) == list(stream())
    assert len(next(iter(rows.shard(rows.num_shards, rows.num_shards - 1)))["input_ids"]) == 128


def test_no_rows_is_an_empty_dataset():
    assert (
        len(tokpack.load_dataset("synthetic", num_rows=0, split="train"))
        == 0
        == len(list(stream(num_rows=0)))
    )


@pytest.mark.parametrize(
    "options",
    [
        {"seq_len": 1},
        {"max_sentence_len": 1, "seq_len": 5},
        {"mean_len": float("nan")},
        {"num_rows": -1},
        {"tokenizer": "a"},
    ],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(tokpack.TokpackError, match=next(iter(options))):
        stream(**options)
