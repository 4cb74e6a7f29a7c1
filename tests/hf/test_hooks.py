"""Whichever hooks a class overrides, its examples are the records."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from hf.scripted import builder_of

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedChat, PackedText
from tokpack.tokenizing.loading import load_tokenizer

from support import (
    EOS,
    SMOL,
    folder_rows,
    run_python,
    write_jsonl,
)


def test_an_example_that_is_changed_after_it_was_yielded_keeps_its_value():
    def generate(self):
        example = {"messages": []}
        for number in range(3):
            example["messages"].append({"role": "user", "content": "More"})
            example["messages"].append({"role": "assistant", "content": str(number)})
            yield number, example

    options = {"tokenizer": SMOL, "packing": "none", "split": "train"}
    rows = tokpack.load_dataset(builder_of({}, generate, PackedChat), **options)
    lengths = [len(ids) for ids in rows["input_ids"]]
    assert lengths[0] < lengths[1] < lengths[2]


def test_the_features_describe_the_examples(ids):
    def generate(self):
        for number, label in enumerate(self.info.features["label"].names):
            yield number, {"text": number, "label": label}

    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["a", "b"])}
    info = datasets.DatasetInfo(features=datasets.Features(features))
    assert ids(builder_of({}, generate, _info=lambda self: info), filters="label==1") == [[1]]


def test_a_script_of_tables_is_packed_too(ids):
    def generate(self, firsts):
        yield from ((n, pa.table({"text": [str(n), str(n + 1)]})) for n in firsts)

    assert ids(builder_of({"firsts": [1, 3]}, generate, hook="_generate_tables")) == [
        [1],
        [2],
        [3],
        [4],
    ]


class OnlySplits(PackedText):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"files": dl_manager.download(["a.jsonl"])})]


class OnlyExamples(PackedText):
    def _generate_examples(self, files):
        for path in files:
            yield from enumerate(map(json.loads, Path(path).read_text().splitlines()))


class OnlyDocuments(PackedText):
    def documents(self, path):
        yield from map(json.loads, Path(path).read_text().splitlines())


class SplitsAndDocuments(OnlySplits, OnlyDocuments):
    pass


class ThroughSuper(PackedText):
    def _split_generators(self, dl_manager):
        return super()._split_generators(dl_manager)

    def _generate_examples(self, **gen_kwargs):
        yield from super()._generate_examples(**gen_kwargs)


class FromTheConfig(OnlyExamples):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"files": self.config.data_files["train"]})]


@pytest.mark.parametrize(
    "builder, files",
    [(builder, None) for builder in (OnlySplits, SplitsAndDocuments)]
    + [
        (builder, "a.jsonl")
        for builder in (OnlyExamples, OnlyDocuments, ThroughSuper, FromTheConfig)
    ],
)
def test_every_choice_of_hooks_gives_the_same_rows_and_ledger(tiny, builder, files):
    write_jsonl("a.jsonl", ["1 2", "", None, "3"])
    options = {"tokenizer": tiny, "seq_len": 4, "split": "train"}
    stock = tokpack.load_dataset("packed_text", data_files="a.jsonl", **options)
    rows = tokpack.load_dataset(builder, data_files=files, **options)
    assert rows.to_list() == stock.to_list() and tokpack.ledger(rows) == tokpack.ledger(stock)


def test_an_existing_builder_is_packed_by_a_second_base(ids):
    plain = builder_of({}, lambda self: enumerate(["1"]), datasets.GeneratorBasedBuilder)
    assert ids(type("Packed", (plain, PackedText), {})) == [[1]]
    with pytest.raises(TokpackError, match="put Mine before the tokpack builder"):
        type("Packed", (PackedText, plain), {})


@pytest.mark.parametrize(
    "builder, options, message",
    [
        (builder_of({"path": 1}, lambda self, file: ()), {}, "are 'path', which do not fit"),
        (builder_of({}, lambda self: ["1"]), {}, "Yield pairs"),
        (OnlyExamples, {}, "gets the list `files` if there are data_files"),
        (
            builder_of({}, lambda self: ()),
            {"data_files": "b.jsonl"},
            "would not read those of data_files",
        ),
        (builder_of({}, lambda self: ()), {"data_dir": "."}, "would not read those of data_dir"),
        (
            builder_of({}, None, datasets.GeneratorBasedBuilder, _info=datasets.DatasetInfo),
            {},
            "extends none",
        ),
        (OnlySplits, {}, "OnlySplits cannot find its input.*a.jsonl"),
        (type("Mine", (PackedText,), {"_split_generators": lambda *_: None}), {}, "Return a list"),
        (dict, {}, "is no builder's name, script or class"),
    ],
)
def test_mistakes_are_named(ids, builder, options, message):
    write_jsonl("b.jsonl", ["1"])
    with pytest.raises(TokpackError, match=message):
        ids(builder, **options)


NOTEBOOK = """
import datasets, tokpack

class Texts:
    def _info(self):
        return datasets.DatasetInfo()

    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"shards": ["1", "2"]})]

    def _generate_examples(self, shards):
        yield from ((text, {"text": text}) for text in shards)

class Plain(Texts, datasets.GeneratorBasedBuilder): pass
class Packed(Texts, tokpack.builders.PackedText): pass

options = dict(tokenizer=TINY, seq_len=4, unit_bytes=1, short_rows="keep")
print(tokpack.load_dataset(Plain, split="train")[:]["text"])
print(tokpack.load_dataset(Packed, split="train", num_proc=2, **options)[:]["input_ids"])
print(tokpack.build(Packed, out="out", workers=2, **options)["python_only"])
"""


def test_a_class_that_has_no_file_is_loaded_and_built(tiny):
    load_tokenizer(tiny)
    printed = run_python("-c", NOTEBOOK.replace("TINY", repr(tiny))).stdout.splitlines()
    assert printed == ["['1', '2']", "[[1, 99], [2, 99]]", "['builder']"]
    assert [row["input_ids"] for row in folder_rows("out")] == [[1, EOS], [2, EOS]]
