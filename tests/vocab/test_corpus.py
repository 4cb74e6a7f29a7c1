"""Which tokens of each kind of input are counted."""

import datasets
import pytest
from vocab.helpers import PAIRS, plain_choice, texts

import tokpack
from tokpack import TokpackError, select_vocab
from tokpack.processors import Positions, ReduceVocab

from support import GPT2, auto_tokenizer, prose, write_jsonl, write_parquet


def test_real_text_is_counted_as_auto_tokenizer_cuts_it(caplog):
    corpus = [*prose(300), "naïve 你好 <|endoftext|>"]
    encoded = auto_tokenizer(GPT2)(corpus, split_special_tokens=True).input_ids
    vocab = select_vocab(write_parquet("in.parquet", corpus), size=256)
    assert vocab.ids.tolist() == plain_choice(encoded, [], 256, {50256}, full=50257)
    assert "multiple" not in caplog.text


def test_the_input_options_apply_and_only_train_is_counted(tiny, caplog):
    def chosen(source=None, **options):
        return select_vocab(source, size=4, tokenizer=tiny, **options).ids[0]

    both = datasets.DatasetDict(train=texts([[7], [8, 8]]), test=texts([[9] * 9]))
    both.save_to_disk("saved")
    assert chosen(both) == chosen(dataset="saved") == 8
    assert chosen(both, splits={"train": "test"}) == 9
    assert chosen(both, max_docs=1) == chosen(both["train"], validation_docs=1) == 7
    assert chosen(write_jsonl("in.jsonl", [3.5, None, "", "6"]), on_bad_record="skip") == 6
    assert all(f"1 of 4 documents: {why}" in caplog.text for why in ("bad_record", "null", "empty"))


@pytest.mark.parametrize("as_table", [False, True])
def test_either_half_of_a_pair_counts_without_the_other(tiny, as_table):
    records = [{"article": None, "summary": "5 5 6"}, {"article": "6", "summary": None}]
    source = datasets.Dataset.from_list(records) if as_table else write_jsonl("in.jsonl", records)
    vocab = select_vocab(source, size=4, tokenizer=tiny, **PAIRS)
    assert vocab.ids[0] == 6 and vocab.coverage["counted"]["tokens"] == 3


@pytest.mark.parametrize("as_table", [False, True])
def test_of_built_rows_the_supervised_tokens_are_counted_and_never_padding(tiny, as_table):
    def select(row, **options):
        source = datasets.Dataset.from_list([row]) if as_table else write_jsonl("in.jsonl", [row])
        vocab = select_vocab(source, size=4, tokenizer=tiny, **options)
        return vocab.ids[0], *(vocab.coverage["counted"][key] for key in ("tokens", "documents"))

    row = {"input_ids": [5, 5, 7, 5, 7, 1, 1, 1, 1], "seq_lengths": [3, 2]}
    labelled = row | {"labels": [-100, -100, 7, -100, 7, -100, -100, -100, -100]}
    assert select(labelled) == (7, 2, 2)
    assert select(row) == select(labelled, text_column="input_ids") == (5, 5, 2)
    assert select({"input_ids": [1, 1, 6], "attention_mask": [0.0, 0.0, 1.0]}) == (6, 1, 1)


def test_an_output_folder_brings_its_own_tokenizer(tiny):
    corpus = [[1, 2, 2], [1, 2, 3], [1, 3, 3, 3]]
    options = {"dataset": texts(corpus), "tokenizer": tiny, "seq_len": 16}
    tokpack.build("packed_text", out="rows", processors=[Positions()], **options)
    vocab = select_vocab("rows", size=5)
    # Positions leaves each document's first token unsupervised.
    assert vocab.ids.tolist() == [2, 3, 97, 98, 99] and vocab.coverage["counted"]["documents"] == 3
    assert select_vocab(dataset="rows", size=5).coverage == vocab.coverage
    with pytest.raises(TokpackError, match="made with another tokenizer"):
        select_vocab("rows", size=5, tokenizer=GPT2)
    with pytest.raises(TokpackError, match="must be the only input"):
        select_vocab(["rows", write_jsonl("in.jsonl", ["1"])], size=5)
    reduce = ReduceVocab(vocab, missing="unk")
    tokpack.build("packed_text", out="reduced", processors=[reduce], **options)
    with pytest.raises(TokpackError, match="reduced already"):
        select_vocab("reduced", size=5)
