"""Which ids are chosen, and which options are refused."""

import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from vocab.helpers import PAIRS, SPECIAL, plain_choice, texts, write_config, zipf_documents

from tokpack import TokpackError, VocabMap, select_vocab
from tokpack.vocab import coverage as coverage_module

from support import prose, run_python, words, write_jsonl, write_parquet

TAILOR = PAIRS | {"method": "vocab_tailor"}
# Few enough ids that counts tie, and some at each end of the vocabulary.
documents = st.lists(st.sampled_from([*range(0, 60, 3), 1, 2, 95, 96, 99]), max_size=12)


@settings(max_examples=120)
@given(
    pairs=st.lists(st.tuples(documents, documents), max_size=25),
    keep=st.sets(st.integers(0, 99), max_size=4),
    tolerance=st.none() | st.integers(0, 6),
    data=st.data(),
)
def test_both_methods_equal_a_plain_loop_in_any_order(tiny, pairs, keep, tolerance, data):
    pairs = data.draw(st.permutations([*pairs, ([3], [6])]))
    size = data.draw(st.integers(len(SPECIAL | keep), 99))
    write_jsonl("in.jsonl", [{"article": words(a), "summary": words(b)} for a, b in pairs])
    inputs, outputs = zip(*pairs, strict=True)
    options = PAIRS | {"tolerance": tolerance}
    if tolerance is None:
        options, inputs = {"text_column": "summary"}, []
    vocab = select_vocab("in.jsonl", size=size, tokenizer=tiny, keep=keep, **options)
    assert vocab.ids.tolist() == plain_choice(outputs, inputs, size, SPECIAL | keep, tolerance)


@pytest.mark.parametrize("options", [{"text_column": "summary"}, PAIRS], ids=["frequency", "aware"])
def test_every_valid_size_gives_that_many_sorted_ids_with_the_required_ones(tiny, options):
    outputs, inputs = zipf_documents(40), zipf_documents(80)[40:]
    rows = datasets.Dataset.from_dict({"article": inputs, "summary": outputs})
    required = SPECIAL | {50, 4, 11}
    reference = (inputs, 5) if options is PAIRS else ([], None)
    for size in range(6, 100):
        ids = select_vocab(rows, size=size, tokenizer=tiny, keep=50, d2t=[4, 10], **options).ids
        assert ids.dtype == np.int32 and len(set(ids)) == size and required <= set(ids)
        assert ids.tolist() == plain_choice(outputs, reference[0], size, required, reference[1])


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    workers=st.integers(1, 3),
    unit_bytes=st.integers(800, 8000),
    is_aware=st.booleans(),
)
def test_ids_and_coverage_ignore_order_units_and_workers(
    tiny, monkeypatch, seed, workers, unit_bytes, is_aware
):
    monkeypatch.setattr(coverage_module, "SAMPLE_TOKENS", 60)
    outputs, inputs = zipf_documents(300), zipf_documents(600)[300:]
    records = [
        {"article": words(a), "summary": words(b)} for a, b in zip(inputs, outputs, strict=True)
    ]
    options = {"size": 40, "tokenizer": tiny, **(PAIRS if is_aware else {"text_column": "summary"})}
    first = select_vocab(write_jsonl("a.jsonl", records), workers=1, **options)
    random.Random(seed).shuffle(records)
    files = [write_jsonl("b.jsonl", records[:99]), write_jsonl("c.jsonl", records[99:])]
    second = select_vocab(files, workers=workers, unit_bytes=unit_bytes, **options)
    expected = plain_choice(outputs, inputs * is_aware, 40, tolerance=5 if is_aware else None)
    assert first.ids.tolist() == second.ids.tolist() == expected
    assert first.coverage == second.coverage
    assert first.coverage["sampled"]["documents"] < 60 < first.coverage["counted"]["documents"]


def test_fewer_tokens_than_slots_are_filled_with_a_note(caplog):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(10)}, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save("ten.json")
    corpus = texts([[2] * 5, [5] * 3, [9]])
    assert select_vocab(corpus, size=3, tokenizer="ten.json").d2t.tolist() == [2, 4, 7]
    assert "filled" not in caplog.text and "3 is no multiple of 128" in caplog.text
    assert select_vocab(corpus, size=5, tokenizer="ten.json").ids.tolist() == [0, 1, 2, 5, 9]
    assert "no token for 2 of the 5 slots" in caplog.text


def test_a_drafts_targets_are_kept_from_its_file_or_folder(tiny):
    VocabMap([2, 5, 9], 100).save("draft")
    safetensors.numpy.save_file({"d2t": np.array([2, 4, 7], np.int32)}, "d2t.safetensors")
    for d2t in ("draft", Path("d2t.safetensors"), np.array([2, 4, 7])):
        vocab = select_vocab(texts([[1]]), size=6, tokenizer=tiny, d2t=d2t)
        assert vocab.ids.tolist() == [2, 5, 9, 97, 98, 99]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 100}, "not below the full vocabulary's 100"),
        ({"size": 2}, "3 ids are required .* at least 3"),
        ({"size": 4, "d2t": [0, 0]}, "at least 5"),
        ({"size": 0}, "size must be at least 1"),
        ({"size": None}, "There is no size"),
        ({"d2t": [0, 99]}, r"draft id 1 to 1 \+ 99 = 100, outside 0 to 99"),
        ({"d2t": [-1]}, "outside 0 to 99"),
        ({"d2t": [0.5]}, "whole numbers"),
        ({"d2t": [[1], [2]]}, r"flat array .* \(2, 1\)"),
        ({"d2t": []}, "at least one number"),
        ({"d2t": "other.safetensors"}, "no tensor 'd2t'. It has 'weight'"),
        ({"d2t": "ids.safetensors"}, "offsets, not ids"),
        ({"d2t": "cut.safetensors"}, "Cannot read ./cut.safetensors"),
        ({"d2t": "none.safetensors"}, "There is no file none.safetensors"),
        ({"keep": [100]}, "keep has the id 100"),
        ({"keep": ["the"]}, "keep must be a whole number"),
        ({"text_column": "body"}, "no column 'body'. It has 'text'"),
        (PAIRS, "no column 'summary'. .* Set output_column"),
        (PAIRS | {"output_column": "text"}, "No record has text in 'article'"),
        (PAIRS | {"output_column": "text", "source": "in.parquet"}, "no column 'article'"),
        ({"method": "input_aware"}, "Set input_column and output_column"),
        ({"output_column": "text"}, 'are for method="input_aware"'),
        (TAILOR | {"size": None}, "There is no size.* or set miss_rate"),
        (TAILOR | {"miss_rate": 0.1}, "Set one of them"),
        (TAILOR | {"size": None, "miss_rate": 5}, "miss_rate must be at most 1"),
        (TAILOR | {"tolerance": 1}, "paper calls so is miss_rate"),
        (TAILOR | {"lossless": True}, "use reduce_head"),
        (TAILOR | {"scripts": ["english"]}, "'english' is no Unicode script"),
        (TAILOR | {"scripts": ["Latin}|."]}, "is no Unicode script"),
        (TAILOR | {"input_column": None}, "reads two columns, or chats"),
        ({"scripts": "Latin"}, 'are for method="vocab_tailor"'),
        ({"messages_column": "turns", "text_column": "text"}, "messages_column is for chats"),
        ({"messages_column": "turns"}, "no column 'turns'"),
        ({"source": "chats.jsonl"}, "no default chat template"),
        ({"source": "torn.jsonl"}, "torn.jsonl, line 2"),
        ({"source": "bodies.jsonl"}, "no column 'text'. It has 'body'.* for chats messages_column"),
        ({"method": "best"}, "Choose from 'frequency', 'input_aware'"),
        ({"sise": 5}, "Did you mean 'size'"),
        ({"max_docs": 0}, "no tokens to count"),
        ({"source": {"test": "in.jsonl"}}, "Only train is counted"),
        ({"source": None}, "There is no input"),
        ({"dataset": "name"}, "given twice"),
        ({"source": "labels.jsonl"}, "labels.jsonl, line 1 .* The label 100 is no id"),
        ({"source": "classes.jsonl"}, 'set text_column="input_ids"'),
        ({"model": "sizeless"}, "no vocab_size, nor has its text_config"),
        ({"model": "small"}, "has 100 tokens, and the model small has 50"),
        ({"model": "small", "tokenizer": None}, "comes with no tokenizer"),
        ({"model": "exact", "add_tokens": ["<new>"]}, "Resize the model"),
        ({"model": "."}, "Cannot read config.json"),
        ({"model": 5}, "model must be"),
        ({"lossless": True}, "needs a byte-level BPE"),
    ],
)
def test_a_mistake_gets_a_short_clear_error(tiny, options, message):
    write_parquet("in.parquet", ["1"])
    write_jsonl("labels.jsonl", [{"input_ids": [1], "labels": [100]}])
    write_jsonl("classes.jsonl", [{"input_ids": [1], "labels": 1}])
    chat = {"prompt": "1", "completion": "2"}
    write_jsonl("chats.jsonl", [chat])
    Path("torn.jsonl").write_text(json.dumps(chat) + '\n{"prompt\n')
    write_jsonl("bodies.jsonl", [{"body": "1"}])
    write_config("sizeless", {"text_config": {}})
    write_config("small", {"vocab_size": 50})
    write_config("exact", {"vocab_size": 100})
    safetensors.numpy.save_file({"weight": np.zeros(1)}, "other.safetensors")
    as_ids = {"d2t": np.array([2, 5]), "t2d": np.isin(range(100), [2, 5])}
    safetensors.numpy.save_file(as_ids, "ids.safetensors")
    Path("cut.safetensors").write_bytes(Path("ids.safetensors").read_bytes()[:-9])
    defaults = {"source": write_jsonl("in.jsonl", ["1 2"]), "size": 10, "tokenizer": tiny}
    with pytest.raises(TokpackError, match=message) as raised:
        select_vocab(**defaults | options)
    assert str(raised.value).count("\n") <= 1


def test_choosing_saving_and_loading_need_no_torch():
    script = """
import sys
sys.modules["torch"] = None
import tokpack
tokpack.select_vocab("in.jsonl", size=300, model="distilbert/distilgpt2", lossless=True).save("out")
print(len(tokpack.VocabMap.load("out")))
"""
    write_jsonl("in.jsonl", prose(10))
    assert run_python("-c", script).stdout == "300\n"
