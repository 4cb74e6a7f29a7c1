"""A change in a user's code, its values or its input never gets earlier rows."""

import importlib
import os
import sqlite3
import sys
import threading
from pathlib import Path

import pytest

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedText

from support import (
    folder_rows,
    run_python,
    write_jsonl,
)


def load(builder=PackedText, **options):
    made = builder(**options)
    made.download_and_prepare()
    return made.as_dataset("train")[:]["input_ids"]


class Base(PackedText):
    word = "1"

    def documents(self, path):
        yield self.word


class ByClass(Base):
    word = "2"


class ByInit(Base):
    def __init__(self, word, **options):
        super().__init__(**options)
        self.word = word


def test_subclasses_that_differ_in_an_attribute_get_their_own_rows(tiny):
    options = {"tokenizer": tiny, "short_rows": "keep"}
    assert [load(Base, **options), load(ByClass, **options)] == [[[1, 99]], [[2, 99]]]
    assert [load(ByInit, word=word, **options) for word in "34"] == [[[3, 99]], [[4, 99]]]
    again = ByInit("3", **options)
    again._resolve()
    assert Path(again.cache_dir).is_dir() and again.info.splits["train"].num_examples == 1


EDITED = """
import functools
import numpy as np
import pyarrow as pa
import helpers
from tokpack.builders import PackedText
from tokpack.processors import Processor

LISTED, ARRAY = [{listed}], np.array([{array}])

@functools.cache
def cached():
    return {cached}

def value(default=({default},)):
    from late import LATE
    return sum(x for x in LISTED) + int(ARRAY[0]) + cached() + default[0] + helpers.get() + LATE

class Sum(Processor):
    def __init__(self):
        self._private = {private}

    def features(self, schema):
        return {{"n": pa.int32()}}

    def process(self, rows, counts):
        return {{"n": np.full(len(rows), value() + self._private)}}

def plain(batch, more=Sum()):
    return {{"n": [value() + more._private] * len(batch["input_ids"])}}

class Mine(PackedText):
    def documents(self, path):
        yield [value() + Sum()._private]
"""
EDITS = ["listed", "array", "cached", "default", "private", "helper", "late"]


def write_edited(edit=None):
    values = dict.fromkeys(EDITS, 0) | {edit: 1}
    Path("edited.py").write_text(EDITED.format_map(values))
    Path("helpers.py").write_text(f"def get():\n    return {values['helper']}\n")
    Path("late.py").write_text(f"LATE = {values['late']}\n")


@pytest.mark.parametrize("edit", EDITS)
def test_edited_code_never_gets_its_old_rows(edit, tiny, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    options = {"data_files": write_jsonl("a.jsonl", ["1"]), "tokenizer": tiny, "split": "train"}
    for value in (0, 1):
        write_edited(edit if value else None)
        importlib.invalidate_caches()
        edited = importlib.import_module("edited")
        try:
            for step in (edited.Sum(), edited.plain):
                assert (
                    tokpack.load_dataset("packed_text", processors=[step], **options)[0]["n"]
                    == value
                )
            assert load(edited.Mine, tokenizer=tiny)[0][0] == value
        finally:
            for name in ("edited", "helpers", "late"):
                sys.modules.pop(name, None)


def test_the_same_code_has_the_same_identity_in_another_process_and_folder(tiny):
    code = (
        "import edited, tokpack; edited.Sum.s = set('abcd');"
        f"print(edited.Mine(tokenizer={tiny!r}, processors=[edited.Sum(), edited.plain])._resolve().identity.key)"
    )
    keys = set()
    for seed in "12":
        os.chdir(Path(seed).mkdir() or seed)
        write_edited()
        keys.add(run_python("-c", code, env={"PYTHONHASHSEED": seed}).stdout)
    assert len(keys) == 1


def test_code_whose_values_cannot_be_seen_is_never_served_from_the_cache(tiny, caplog):
    database, lock = sqlite3.connect(":memory:"), threading.Lock()
    database.execute("create table t as select 1 n")

    def looked_up(batch):
        with lock:
            return {"n": [database.execute("select n from t").fetchone()[0]]}

    options = {"data_files": write_jsonl("a.jsonl", ["1"]), "tokenizer": tiny, "split": "train"}
    for value in (1, 2):
        database.execute("update t set n = ?", [value])
        assert (
            tokpack.load_dataset("packed_text", processors=[looked_up], **options)[0]["n"] == value
        )
    assert "looked_up holds a Connection" in caplog.text


def test_a_like_file_elsewhere_or_an_edit_that_keeps_its_time_is_not_served_from_the_cache(tiny):
    for folder, word in [("a", 1), ("b", 2), ("b", 3)]:
        os.utime(write_jsonl(f"{folder}/in.jsonl", [str(word)]), (1, 1))
        assert load(data_files=folder, tokenizer=tiny)[0][0] == word


STATEFUL = """
import json
from tokpack.builders import PackedText

STATE = set()

class Mine(PackedText):
    def documents(self, path):
        for line in open(path):
            text = json.loads(line)["text"]
            if text not in STATE or {harmless}:
                STATE.add(text)
                yield text
"""


@pytest.mark.parametrize("options", [{"workers": 1}, {"workers": 2}, {"max_docs": 1}])
def test_documents_that_depend_on_earlier_files_are_refused(tiny, options, caplog):
    files = [write_jsonl(f"{name}.jsonl", ["1", "2"]) for name in "ab"]
    options = options | {"tokenizer": tiny, "unit_bytes": 28, "short_rows": "keep"}
    Path("mine.py").write_text(STATEFUL.format(harmless=False))
    with pytest.raises(TokpackError, match="other documents .* depend on the workers"):
        tokpack.build("mine.py", files, out="out", **options)
    Path("mine.py").write_text(STATEFUL.format(harmless=True))
    tokpack.build("mine.py", files, out="out", **options)
    expected = [[1, 99]] if "max_docs" in options else [[1, 99, 2, 99]] * 2
    assert [row["input_ids"] for row in folder_rows("out")] == expected
    assert "max_docs" in options or "documents() keeps state between calls" in caplog.text


def test_a_processor_that_depends_on_earlier_batches_is_refused(tiny, caplog):
    calls = []

    def numbered(batch):
        calls.append(None)
        return {"batch": [len(calls)] * len(batch["input_ids"])}

    options = {"data_files": write_jsonl("a.jsonl", ["1"]), "tokenizer": tiny}
    with pytest.raises(TokpackError, match="numbered gave other values for the same rows"):
        tokpack.build("packed_text", processors=[numbered], out="out", **options)
    tokpack.build("packed_text", processors=[lambda _: calls.append(0) or {}], out="out", **options)
    assert "<lambda> keeps state between calls" in caplog.text
