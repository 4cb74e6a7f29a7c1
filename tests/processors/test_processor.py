import sys
import types

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tokpack
from tokpack.processors import Processor

from support import folder_rows, write_jsonl


class Shift(Processor):
    def __init__(self, by):
        self.by = by

    def features(self, schema):
        return {"shifted": pa.list_(pa.int16())}

    def process(self, rows, counts):
        ids = rows["input_ids"].combine_chunks()
        counts["shifted_rows"] += len(rows)
        offsets = pc.subtract(ids.offsets, ids.offsets[0])
        return {"shifted": pa.ListArray.from_arrays(offsets, pc.add(ids.flatten(), self.by))}


@pytest.fixture
def load(tiny):
    path = write_jsonl("a.jsonl", ["1 2", "3 4 5", "6"])
    options = {
        "data_files": path,
        "tokenizer": tiny,
        "seq_len": 3,
        "doc_eos": False,
        "split": "train",
    }
    return lambda *processors, **more: tokpack.load_dataset(
        "packed_text", processors=processors, **options, **more
    )


def test_a_processor_adds_its_columns_and_its_counts(load):
    rows = load(Shift(10))
    assert rows[:]["shifted"] == [[11, 12, 13], [14, 15, 16]]
    assert rows.data.schema.field("shifted").type.value_type == "int16"
    assert tokpack.ledger(rows)["shifted_rows"] == 2
    assert list(load(Shift(10), streaming=True)) == rows.to_list()
    assert load(Shift(20))[0]["shifted"] == [21, 22, 23]


@pytest.mark.parametrize("form", [None, "numpy", "arrow", "pandas"])
def test_map_gives_the_same_values_and_types_in_any_format(load, form):
    mapped = load().with_format(form).map(Shift(10), batched=True).with_format(None)
    assert mapped.to_list() == load(Shift(10)).to_list()
    assert mapped.features == load(Shift(10)).features


def test_map_without_batches_is_refused(load):
    for rows in (load(), load(streaming=True)):
        with pytest.raises(tokpack.TokpackError, match="batched=True"):
            list(rows.map(Shift(1)))


def test_a_plain_function_runs_after_a_processor(load, tiny):
    def totals(batch):
        return {
            "total": [sum(ids) for ids in batch["shifted"]],
            "input_ids": [ids[::-1] for ids in batch["input_ids"]],
        }

    rows = load(Shift(10), totals)
    assert (rows[0]["total"], rows[0]["input_ids"]) == (36, [3, 2, 1])
    assert rows.features["input_ids"] == load().features["input_ids"]
    tokpack.build(
        "packed_text",
        "a.jsonl",
        tokenizer=tiny,
        seq_len=3,
        doc_eos=False,
        processors=[Shift(10), totals],
        out="out",
    )
    assert folder_rows("out") == datasets.load_dataset("out")["train"].to_list() == rows.to_list()


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda batch: {"first": batch["input_ids"][:1]}, "must keep the row count"),
        (lambda row: {"n": len(row["input_ids"])}, "called on a batch"),
        (lambda batch: {"input_ids": [ids[:1] for ids in batch["input_ids"]]}, "does not balance"),
        (Shift, "Give instances"),
    ],
)
def test_a_processor_cannot_lose_rows_or_tokens(load, processor, message):
    with pytest.raises(tokpack.TokpackError, match=message):
        load(processor)


EDITED = """
import numpy as np
import pyarrow as pa
from tokpack.processors import Processor

CONSTANT = {constant}

def plain(batch):
    return {{"n": [CONSTANT] * len(batch["input_ids"])}}

class Base(Processor):
    def features(self, schema):
        return {{"n": pa.int32()}}

    def process(self, rows, counts):
        return {{"n": np.full(len(rows), CONSTANT + self.attribute + self.getter + {inherited})}}

class Sum(Base):
    attribute = {attribute}

    @property
    def getter(self):
        return {getter}
"""


@pytest.mark.parametrize("edit", ["constant", "inherited", "attribute", "getter"])
def test_an_edited_processor_never_gets_its_old_rows(load, edit, monkeypatch):
    module = types.ModuleType("edited")
    monkeypatch.setitem(sys.modules, "edited", module)
    for value in (0, 1):
        values = {"constant": 0, "inherited": 0, "attribute": 0, "getter": 0, edit: value}
        exec(EDITED.format(**values), vars(module))
        assert load(module.Sum())[0]["n"] == value
        assert load(module.plain)[0]["n"] == values["constant"]
