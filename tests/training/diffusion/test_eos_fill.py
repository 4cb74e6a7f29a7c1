"""A batch with `eos_fill` is the batch of rows that a plain loop has filled."""

import json
from itertools import accumulate, groupby, pairwise

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_support import MASK, chat_row, chat_rows

import tokpack
from tokpack import DiffusionCollator, TokpackError
from tokpack.processors import Blocks, ReduceVocab

from support import folder_rows, write_jsonl

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = [{}, {"mode": "block", "block_size": 3}]


def collate(rows, mask_id=MASK, **options):
    return DiffusionCollator(mask_id, seed=0, return_tensors="np", **options)(rows)


def assert_same(batch, other):
    assert batch.keys() == other.keys()
    for key in batch:
        np.testing.assert_array_equal(batch[key], other[key], key)


def plainly_filled(row, multiple):
    tokens, lengths = [], []
    pairs = list(zip(row["input_ids"], row["labels"], strict=True))
    for start, stop in pairwise([0, *accumulate(row["seq_lengths"])]):
        turns = [list(turn) for _, turn in groupby(pairs[start:stop], lambda t: t[1] != -100)]
        answers = [turn for turn in turns if turn[0][1] != -100]
        is_text = len(answers) == 1 and any(label != -100 for _, label in pairs[start:stop][:2])
        for answer in [] if is_text else answers:
            while len(answer) % multiple:
                answer.append(answer[-1])
        tokens += [token for turn in turns for token in turn]
        lengths.append(sum(map(len, turns)))
    tokens += pairs[len(tokens) :]
    ids, labels = zip(*tokens, strict=True)
    return {"input_ids": list(ids), "labels": list(labels), "seq_lengths": lengths}


@settings(max_examples=150)
@given(rows=chat_rows(), multiple=st.integers(1, 9), options=st.sampled_from(MODES))
def test_it_equals_a_plain_loop_on_packed_rows_of_several_turns(rows, multiple, options):
    filled = [plainly_filled(row, multiple) for row in rows]
    assert_same(collate(rows, eos_fill=multiple, **options), collate(filled, **options))


def test_added_end_tokens_are_noised_seen_and_counted():
    row = {"input_ids": [5, 6, 7, 9, 8], "labels": [-100, -100, 7, 9, -100], "seq_lengths": [5]}
    batch = collate([row], eos_fill=4, t_range=(1, 1))
    assert batch["input_ids"].tolist() == [[5, 6, MASK, MASK, MASK, MASK, 8]]
    assert batch["labels"].tolist() == [[-100, -100, 7, 9, 9, 9, -100]]
    assert batch["loss_weights"].tolist() == [[0, 0, 0.25, 0.25, 0.25, 0.25, 0]]
    assert batch["attention_mask"].all()


@pytest.mark.parametrize(("block_size", "eos_fill"), [(3, 3), (None, 3), (3, 9)])
def test_added_tokens_complete_a_stored_block_and_then_make_new_ones(block_size, eos_fill):
    row = chat_row([2, 4, 3, 5], [2, 1], padding=2)
    blocks = Blocks(3)({name: [values] for name, values in row.items()})["block_idx"][0]
    stored = row | {"block_idx": np.asarray(blocks)}
    assert_same(
        collate([stored], mode="block", block_size=block_size, eos_fill=eos_fill),
        collate([plainly_filled(row, eos_fill)], mode="block", block_size=3),
    )


def chats(**options):
    answers = ["Yes.", "No, not today.", "Perhaps on the first Tuesday of next month."]
    write_jsonl("a.jsonl", [{"prompt": "Well?", "completion": answer} for answer in answers])
    options |= {"tokenizer": SMOLLM2, "seq_len": 256, "overwrite": True}
    tokpack.build("packed_chat", "a.jsonl", out="rows", **options)
    return folder_rows("rows")


def test_the_padding_of_align_gives_way():
    plain, aligned = chats(), chats(align=16)
    assert sum(aligned[0]["seq_lengths"]) > sum(plain[0]["seq_lengths"])

    def documents(rows):
        batch = collate(rows, 60_000, eos_fill=8, t_range=(1, 1))
        cuts = np.flatnonzero(batch["position_ids"][0] == 0)[1:]
        return sorted(piece.tolist() for piece in np.split(batch["labels"][0], cuts))

    assert documents(aligned) == documents(plain)
    assert {sum(label != -100 for label in labels) for labels in documents(plain)} == {8, 16}


@pytest.mark.parametrize(("tail", "pad_id"), [([4], 4), ([4, 4], 0), ([9], 0)])
def test_padding_is_known_by_pad_id_the_end_token_or_its_repeats(tail, pad_id):
    def row(tail):
        ids = [5, 6, 7, 9, 8, *tail]
        labels = [-100, -100, 7, 9] + [-100] * (1 + len(tail))
        return {"input_ids": ids, "labels": labels, "seq_lengths": [len(ids)]}

    assert_same(*(collate([row(end)], eos_fill=3, pad_id=pad_id) for end in (tail, [])))


def test_a_scaffolded_answer_is_filled_after_its_object():
    answer = json.dumps({"count": 3})
    write_jsonl("a.jsonl", [{"prompt": "How many?", "completion": answer}])
    schema = {"mask_token": "<m>", "fill_token": "<f>"}
    schema["sections"] = {"count": {"kind": "number", "slots": 3}}
    options = {"tokenizer": SMOLLM2, "add_tokens": ["<m>", "<f>"], "schema": schema}
    tokpack.build("packed_chat", "a.jsonl", out="rows", block_size=4, **options)
    (row,) = folder_rows("rows")
    size = sum(label != -100 for label in row["labels"])
    before, after = (
        collate([row], 60_000, mode="block", block_size=4, t_range=(1, 1), **fill)["labels"][0]
        for fill in ({}, {"eos_fill": 32})
    )
    assert after[after != -100].tolist() == before[before != -100].tolist() + [2] * (32 - size)


def test_a_cut_answer_is_warned_about_and_with_eos_id_left_alone(caplog):
    whole, cut = chat_row([2, 3]), chat_row([2, 2])
    assert collate([whole, cut], eos_fill=8, eos_id=5, t_range=(1, 1))["labels"].tolist() == [
        [-100, -100, 3, 4, 5, 5, 5, 5, 5, 5],
        [-100, -100, 3, 4] + [-100] * 6,
    ]
    assert caplog.text == ""
    collate([whole, cut], eos_fill=8)
    assert "end in different tokens" in caplog.text


def test_an_eos_id_that_ends_no_answer_is_warned_about(caplog):
    collate([chat_row([0, 3])], eos_fill=8, eos_id=20)
    assert caplog.text == ""
    collate([chat_row([2, 3]), chat_row([2, 3])], eos_fill=8, eos_id=20)
    assert "ends in eos_id=20, so eos_fill adds nothing. The first ends in 5" in caplog.text


@pytest.mark.parametrize(
    ("row", "options", "warnings"),
    [
        (chat_row([2, 3]), {}, 1),
        (chat_row([2, 3]), {"eos_fill": 1}, 0),
        (chat_row([2, 3]) | {"scaffold_mask": [0, 0, 1, 0, 0]}, {}, 0),
        (chat_row([1, 4], [0, 3]), {}, 0),
        ({"input_ids": [1, 2, 3], "seq_lengths": [3]}, {}, 0),
    ],
    ids=["chats", "meant", "scaffold", "text in a mix", "text"],
)
def test_answers_that_give_their_length_away_get_one_warning(caplog, row, options, warnings):
    collator = DiffusionCollator(MASK, **options)
    collator([row])
    collator([row])
    assert caplog.text.count("will not learn to stop") == warnings


def test_a_row_that_outgrows_pad_to_is_an_error():
    with pytest.raises(TokpackError, match="With eos_fill, row 1 of the batch has 18 tokens"):
        collate([chat_row([2, 3]), chat_row([2, 9])], eos_fill=8, pad_to=16)


@pytest.mark.parametrize("eos_id", [None, 5])
def test_an_ignored_label_is_not_taken_for_the_end_of_an_answer(eos_id):
    def reduced(kept):
        step = ReduceVocab(tokpack.VocabMap(kept), ["labels"], "ignore")
        rows = datasets.Dataset.from_list([chat_row([2, 3])]).map(step, batched=True).to_list()
        return collate(rows, eos_fill=4, eos_id=eos_id, t_range=(1, 1))["labels"].tolist()

    assert reduced([3, 4, 5]) == [[-100, -100, 0, 1, 2, 2]]
    with pytest.raises(TokpackError, match="a label that ReduceVocab ignored"):
        reduced([3, 5])


def test_a_cut_answer_with_reduced_labels_is_left_alone():
    step = ReduceVocab(tokpack.VocabMap([3, 4, 5]), ["labels"])
    rows = datasets.Dataset.from_list([chat_row([2, 2]), chat_row([2, 3])]).map(step, batched=True)
    labels = collate(rows.to_list(), eos_fill=4, eos_id=5, t_range=(1, 1))["labels"]
    assert labels[:, 2:].tolist() == [[0, 1, -100, -100], [0, 1, 2, 2]]
