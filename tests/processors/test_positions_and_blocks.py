import copy
import pickle
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokpack
from tokpack.processors import Blocks, Positions

from support import BOS, EOS, SMOL, call_cli, folder_rows, prose, run_cli, write_jsonl

# A row is its documents, each a list of whether a token is supervised, and its padding.
packed_rows = st.lists(
    st.tuples(
        st.lists(st.lists(st.booleans(), min_size=1, max_size=7), max_size=4), st.integers(0, 3)
    ),
    min_size=1,
    max_size=5,
)


def stored(documents, padding):
    marks = [mark for document in documents for mark in document] + [False] * padding
    ids = list(range(1, len(marks) + 1))
    labels = [token if mark else -100 for token, mark in zip(ids, marks, strict=True)]
    return {
        "input_ids": ids,
        "labels": labels,
        "seq_lengths": [len(document) for document in documents],
    }


def processed(processor, rows):
    """Through a table that is both sliced and chunked."""
    schema = pa.schema(dict.fromkeys(rows[0], pa.list_(pa.int64())))
    table = pa.concat_tables(
        [pa.Table.from_pylist([rows[-1], rows[0]], schema), pa.Table.from_pylist(rows[1:], schema)]
    )
    return processor(table.slice(1)).to_pylist()


@given(packed_rows)
def test_positions_equal_a_plain_loop(rows):
    for (documents, padding), row in zip(
        rows, processed(Positions(), [stored(*r) for r in rows]), strict=True
    ):
        assert row["position_ids"] == [
            i for length in [*map(len, documents), padding] for i in range(length)
        ]
        assert (
            row["labels"] == stored([[False, *marks[1:]] for marks in documents], padding)["labels"]
        )


@given(packed_rows, st.integers(1, 4))
def test_blocks_equal_a_plain_loop(rows, size):
    for (documents, padding), row in zip(
        rows, processed(Blocks(size), [stored(*r) for r in rows]), strict=True
    ):
        blocks, starts, block = [], set(), -1
        for marks in documents:
            starts.add(len(blocks))
            run = 0
            for mark in marks:
                block += mark and run % size == 0
                run = run + 1 if mark else 0
                blocks.append(block if mark else -1)
        blocks += [-1] * padding
        rises = [i > 0 and (i in starts or blocks[i] != blocks[i - 1]) for i in range(len(blocks))]
        assert row["block_idx"] == blocks
        assert row["turn_idx"] == [sum(rises[: i + 1]) for i in range(len(blocks))]


@pytest.mark.parametrize(
    ("documents", "options", "labels", "positions"),
    [
        (
            ["1", "2"],
            {"doc_bos": True, "seq_len": 6},
            [[-100, 1, EOS, -100, 2, EOS]],
            [[0, 1, 2, 0, 1, 2]],
        ),
        (["1 2"], {"seq_len": 5}, [[-100, 2, EOS, -100, -100]], [[0, 1, 2, 0, 1]]),
        (["1 2 3 4 5"], {"seq_len": 3}, [[-100, 2, 3], [-100, 5, EOS]], [[0, 1, 2], [0, 1, 2]]),
    ],
    ids=[
        "no loss across a boundary",
        "EOS stays supervised when it pads",
        "a continued document restarts",
    ],
)
def test_boundaries_and_padding(tiny, documents, options, labels, positions):
    path = write_jsonl("in.jsonl", documents)
    rows = tokpack.load_dataset(
        "packed_text", data_files=path, tokenizer=tiny, processors=[Positions()], **options
    )["train"]
    assert (rows[:]["labels"], rows[:]["position_ids"]) == (labels, positions)


def test_rows_without_seq_lengths_need_an_eos_id():
    row = {"input_ids": [BOS, 1, EOS, 2, EOS, EOS, EOS], "attention_mask": [1, 1, 1, 1, 1, 0, 0]}
    (found,) = processed(Positions(eos_id=EOS), [row])
    assert found["position_ids"] == [0, 1, 2, 0, 1, 0, 1]
    assert found["labels"] == [-100, 1, EOS, -100, EOS, -100, -100]
    with pytest.raises(tokpack.TokpackError, match="eos_id"):
        processed(Positions(), [row])


@pytest.mark.parametrize(
    "row", [{"seq_lengths": [2, 1]}, {"seq_lengths": [3, -1]}, {"seq_lengths": [2], "labels": [1]}]
)
def test_columns_that_disagree_are_refused(row):
    with pytest.raises(tokpack.TokpackError, match="Row 0"):
        processed(Positions(), [{"input_ids": [1, 2]} | row])


@pytest.mark.parametrize("processor", [Positions(), Blocks(4)], ids=repr)
@pytest.mark.parametrize("builder", ["packed_text", "packed_chat"])
def test_a_processor_gives_the_same_result_every_way(builder, processor):
    path = write_jsonl(
        "in.jsonl", [{"text": text, "prompt": "Hi", "completion": text} for text in prose(90)]
    )
    options = {
        "data_files": path,
        "tokenizer": SMOL,
        "seq_len": 200,
        "split": "train",
        "unit_bytes": 9000,
    }
    expected = tokpack.load_dataset(builder, processors=[processor], **options)
    plain, stream = (tokpack.load_dataset(builder, streaming=s, **options) for s in (False, True))
    for num_proc in (None, 2):
        mapped = plain.map(
            pickle.loads(pickle.dumps(processor)), batched=True, batch_size=7, num_proc=num_proc
        )
        assert mapped.to_list() == expected.to_list() and mapped.features == expected.features
    assert list(stream.map(processor, batched=True, batch_size=5)) == expected.to_list()


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_a_stream_gives_values_of_the_kind_that_a_dataset_does(format):
    rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]], "seq_lengths": [[2, 1]]})
    stored, streamed = (
        next(iter(kind.with_format(format).map(Positions(), batched=True)))["labels"]
        for kind in (rows, rows.to_iterable_dataset())
    )
    assert repr(streamed) == repr(stored)


def test_an_array_in_another_column_of_a_stream_changes_nothing():
    rows = datasets.Dataset.from_dict({"input_ids": [[5, 6]]}).to_iterable_dataset()
    (row,) = rows.map(lambda _: {"noise": np.zeros(2)}).map(Positions(eos_id=6), batched=True)
    assert row["labels"] + [-100] == [-100, 6, -100]


@pytest.mark.parametrize(
    ("first", "second"), [(Blocks(2), Blocks(3)), (Positions(eos_id=1), Positions(eos_id=2))]
)
def test_a_changed_setting_changes_the_cache_key(first, second):
    def files(processor):
        rows = tokpack.load_dataset("synthetic", split="train")
        built = tokpack.load_dataset("synthetic", split="train", processors=[processor])
        return built.cache_files[0]["filename"], rows.map(processor, batched=True).cache_files[0][
            "filename"
        ]

    assert files(first) == files(copy.deepcopy(first))
    assert set(files(first)).isdisjoint(files(second))


def test_flags_give_the_processors():
    call_cli(
        "build",
        "packed_text",
        write_jsonl("in.jsonl", prose(9)),
        "--positions",
        "--blocks",
        8,
        "--out",
        "out",
    )
    expected = tokpack.load_dataset(
        "packed_text", data_files="in.jsonl", processors=[Positions(), Blocks(8)]
    )
    assert folder_rows("out") == expected["train"].to_list()
    assert "--positions --blocks 8" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("processors", "blocks"),
    [
        ([Blocks(2, eos_id=EOS)], [0, 0, 1, 2, 3, 3, 4, -1]),
        ([Positions(EOS), Blocks(2, eos_id=EOS)], [0, 0, 1, 2, 3, 3, 4, -1]),
        ([Positions(EOS), Blocks(2)], [-1, 0, 0, -1, -1, 1, 1, -1]),
    ],
    ids=repr,
)
def test_with_an_eos_id_blocks_count_from_each_documents_first_token(processors, blocks):
    rows = [{"input_ids": [1, 2, EOS, EOS, 3, 4, EOS, EOS], "attention_mask": [1] * 7 + [0]}]
    for processor in processors:
        rows = processed(processor, rows)
    assert rows[0]["block_idx"] == blocks


def test_an_eos_id_puts_no_prompt_in_a_block():
    row = {"input_ids": [1, 2, 3, EOS], "labels": [-100, -100, 3, EOS]}
    assert processed(Blocks(2, eos_id=EOS), [row])[0]["block_idx"] == [-1, -1, 0, 0]


def test_the_settings_of_blocks_hold_an_eos_id_only_if_it_is_given():
    assert Blocks(4).settings() == {"block_size": 4}
    assert Blocks(4, eos_id=0).settings() == {"block_size": 4, "eos_id": 0}
    with pytest.raises(tokpack.TokpackError, match="eos_id must be at least 0"):
        Blocks(4, eos_id=-1)


def test_the_eos_id_of_blocks_has_a_flag_that_the_card_repeats(tiny):
    path = write_jsonl("in.jsonl", ["1 2 3", "4 5"])
    command = ["build", "openwebtext", path, "--tokenizer", tiny, "--seq-len", 9, "--out", "out"]
    assert "Give it with --blocks." in run_cli(*command, "--blocks-eos-id", EOS, check=False).stderr
    call_cli(*command, "--blocks", 2, "--blocks-eos-id", EOS)
    (row,) = folder_rows("out")
    assert row["input_ids"] == [BOS, 1, 2, 3, EOS, 4, 5, EOS, EOS]
    assert row["block_idx"] == [0, 0, 1, 1, 2, 3, 3, 4, 5]
    assert "--blocks 2 --blocks-eos-id 99" in Path("out/README.md").read_text()
