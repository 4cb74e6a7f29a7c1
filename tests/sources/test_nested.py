"""An option that names a column takes dots."""

import csv
import json
from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack import TokpackError

from support import EOS, PLAIN_TEMPLATE, write_jsonl


def sources(records):
    dataset = datasets.Dataset.from_list(records)
    dataset.to_parquet("a.parquet")
    with Path("a.csv").open("w", newline="") as file:
        rows = ([json.dumps(value) for value in record.values()] for record in records)
        csv.writer(file).writerows([records[0], *rows])
    files = [write_jsonl("a.jsonl", records), "a.parquet", "a.csv"]
    return [{"dataset": dataset}, *({"data_files": name} for name in files)]


@pytest.fixture
def load(tiny):
    def load(builder, **options):
        options |= {"tokenizer": tiny, "packing": "none", "split": "train", "streaming": True}
        return list(tokpack.load_dataset(builder, **options))

    return load


@pytest.mark.parametrize("value", ["1 2", [1, 2]])
def test_a_text_or_its_ids_may_be_nested(load, value):
    for source in sources([{"a": {"b": {"c": value}}}, {"a": {"b": None}}]):
        rows = load("packed_text", text_column="a.b.c", short_rows="keep", **source)
        assert [row["input_ids"] for row in rows] == [[1, 2, EOS]]
        with pytest.raises(TokpackError, match="no field 'x' in 'a.b', which has 'c'"):
            load("packed_text", text_column="a.b.x", **source)


def test_a_column_whose_own_name_has_a_dot_comes_first(load):
    for source in sources([{"a.b": "1", "a": {"b": "2"}}])[:3]:
        assert load("packed_text", text_column="a.b", short_rows="keep", **source)[0][
            "input_ids"
        ] == [1, EOS]


def test_every_column_of_a_chat_may_be_nested(load, caplog):
    options = {"prompt_format": "{q.x} {q.y}", "completion_column": "a.text"}
    options |= {
        "system_column": "meta.system",
        "keep_columns": "meta.id",
        "chat_template": PLAIN_TEMPLATE,
    }
    record = {"q": {"x": 1, "y": "2"}, "a": {"text": "3"}, "meta": {"system": "4", "id": 7}}
    for source in sources([record]):
        (row,) = load("packed_chat", **source, **options)
        assert (row["input_ids"], row["meta.id"]) == ([90, 4, EOS, 90, 1, 2, EOS, 91, 3, EOS], 7)
    assert not caplog.text


def test_a_vocabulary_counts_nested_columns(tiny):
    path = write_jsonl("a.jsonl", [{"doc": {"text": "7 7 8"}}])
    flat = write_jsonl("b.jsonl", [{"text": "7 7 8"}])
    nested = tokpack.select_vocab(path, text_column="doc.text", tokenizer=tiny, size=6)
    assert nested.ids.tolist() == tokpack.select_vocab(flat, tokenizer=tiny, size=6).ids.tolist()
