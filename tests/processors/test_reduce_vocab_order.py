"""ReduceVocab beside the processors that read what it changes."""

import json

import datasets
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.processors import Blocks, Positions, ReduceVocab, Scaffold

from support import SMOL

ANSWERS = [json.dumps({"colour": colour, "count": 3}) for colour in ("deep red", "blue", "a green")]
HEAD_ONLY = {"columns": ["labels"], "missing": "ignore"}


def load(*processors, streaming=False):
    chats = datasets.Dataset.from_dict({"prompt": ["Describe it."] * 3, "completion": ANSWERS})
    options = {"dataset": chats, "tokenizer": SMOL, "split": "train", "streaming": streaming}
    return tokpack.load_dataset("packed_chat", processors=processors, **options)


def as_lists(row):
    return {name: list(values) for name, values in row.items()}


@pytest.fixture
def vocab():
    return tokpack.select_vocab(load(), size=128, tokenizer=SMOL, text_column="input_ids")


@pytest.mark.parametrize("streaming", [False, True])
def test_after_scaffold_it_changes_the_ids_alone(vocab, streaming):
    scaffold, reduce = Scaffold(SMOL, block_size=4), ReduceVocab(vocab)
    (expected,) = load(scaffold)
    assert any(expected["scaffold_mask"]) and max(expected["input_ids"]) > 128
    mapped = load(streaming=streaming).map(scaffold, batched=True).map(reduce, batched=True)
    for (row,) in (load(scaffold, reduce, streaming=streaming), mapped):
        assert max(row["input_ids"]) < 128
        restored = {name: vocab.restore(row[name]) for name in ("input_ids", "labels")}
        assert as_lists(row | restored) == expected


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("options", "later"),
    [
        ({}, lambda: Scaffold(SMOL)),
        (HEAD_ONLY, lambda: Scaffold(SMOL)),
        (HEAD_ONLY, lambda: Blocks(4)),
        ({}, lambda: Positions(eos_id=2)),
        ({}, lambda: Blocks(4, eos_id=2)),
    ],
)
def test_it_is_refused_before_a_processor_that_would_misread_its_rows(
    vocab, options, later, streaming
):
    with pytest.raises(TokpackError, match="ReduceVocab"):
        load(ReduceVocab(vocab, **options), later(), streaming=streaming)


def test_positions_and_blocks_may_follow_where_the_order_makes_no_difference(vocab):
    steps = Positions(), Blocks(4)
    assert load(ReduceVocab(vocab), *steps)[0] == load(*steps, ReduceVocab(vocab))[0]
