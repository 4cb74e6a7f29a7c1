import functools
import sys
import types
from pathlib import Path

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


@pytest.mark.parametrize(
    "function",
    [
        lambda row: {"position_ids": list(range(len(row["input_ids"])))},
        lambda row: {"attention_mask": [1] * len(row["input_ids"])},
        lambda row: {"labels": [-100 if token == 1 else token for token in row["input_ids"]]},
        lambda row: {"reversed": row["input_ids"][::-1]},
        lambda row: {"total": sum(row["input_ids"])},
        lambda batch: {"labels": [ids[1:] for ids in batch["input_ids"]]},
    ],
)
def test_a_function_that_is_not_written_for_a_batch_is_refused(load, function):
    with pytest.raises(tokpack.TokpackError, match="Write it for a batch"):
        load(function)


def test_a_function_that_serves_for_a_row_and_for_a_batch_is_taken(load):
    rows = load(lambda rows: {"labels": rows["input_ids"]})
    assert rows[:]["labels"] == rows[:]["input_ids"]


@pytest.mark.parametrize(
    "features",
    [
        {"shifted": datasets.Sequence(datasets.Value("int16"))},
        {"shifted": [datasets.Value("int16")]},
        datasets.Features({"shifted": datasets.Sequence(datasets.Value("int16"))}),
        pa.schema({"shifted": pa.list_(pa.int16())}),
    ],
)
def test_features_may_be_those_of_datasets(load, tiny, features):
    step = type("Typed", (Shift,), {"features": lambda self, schema: features})(1)
    expected = load(Shift(1))
    assert load(step).data.table == expected.data.table
    assert load().map(step, batched=True).to_list() == expected.to_list()
    built = tokpack.build("packed_text", "a.jsonl", tokenizer=tiny, processors=[step], out="out")
    assert built["processed_columns"] == ["shifted"]


def test_a_type_that_is_neither_is_named(load):
    with pytest.raises(tokpack.TokpackError, match="gives <class 'int'> as the type of 'n'"):
        load(type("Typed", (Shift,), {"features": lambda self, schema: {"n": int}})(1))


def test_processors_run_after_those_of_a_recipe_file(load, tiny):
    Path("a.yaml").write_text("builder: packed_text\ndata_files: a.jsonl\npositions: true\n")
    steps = [lambda batch: {"last": [positions[-1] for positions in batch["position_ids"]]}]
    options = {"tokenizer": tiny, "seq_len": 3, "doc_eos": False, "processors": steps}
    tokpack.build("a.yaml", out="out", **options)
    assert tokpack.load_dataset("a.yaml", **options)["train"].to_list() == folder_rows("out")
    assert [(r["position_ids"], r["last"]) for r in folder_rows("out")] == [
        ([0, 1, 0], 0),
        ([0, 1, 0], 0),
    ]


def test_a_file_that_a_processor_is_made_with_is_stamped(load):
    def numbered(batch, path):
        return {"n": [int(path.read_text())] * len(batch["input_ids"])}

    for number in (1, 22):
        Path("n.txt").write_text(str(number))
        assert load(functools.partial(numbered, path=Path("n.txt")))[0]["n"] == number
        assert load(lambda batch, path=Path("n.txt"): numbered(batch, path))[0]["n"] == number
