"""What a unit costs does not depend on the size of the cache."""

import mmap
import os

import pytest
from mixing.mixed import pieces, write_part

import tokpack

from support import SMOL, write_jsonl


@pytest.fixture(autouse=True)
def small_entries(monkeypatch):
    monkeypatch.setattr("tokpack.sources.units._ENTRY_BYTES", 400)
    monkeypatch.setattr("tokpack.sources.units._SMALL_FILE", 100)


def chat(n):
    turns = [{"role": "user", "content": "Count " * n}, {"role": "assistant", "content": f"{n}"}]
    return {"messages": turns, "n": n, "tags": {"even": ["yes"] * n} if n % 2 == 0 else None}


@pytest.mark.parametrize("kind", ["text", "chats with kept columns"])
def test_a_shuffled_document_costs_one_read_and_no_entry_is_mapped(tiny, monkeypatch, kind):
    builder, options = "packed_text", {"data_files": write_part(0, [5] * 90), "tokenizer": tiny}
    if kind != "text":
        options = {"data_files": write_jsonl("a.jsonl", map(chat, range(90))), "tokenizer": SMOL}
        builder, options = "packed_chat", options | {"keep_columns": ["n", "tags"]}
    options |= {"shuffle": True, "origins": True, "packing": "none", "unit_bytes": 900}
    stream = tokpack.load_dataset(builder, streaming=True, split="train", **options)
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: reads.append(given) or pread(*given))
    monkeypatch.delattr(mmap, "mmap")
    rows = list(stream)
    assert sorted(row["doc_record"] for row in rows) == [[n] for n in range(90)]
    assert 45 < len(reads) <= len(pieces(rows)) == 90
    for row in rows if kind != "text" else []:
        record = chat(*row["doc_record"])
        assert (row["n"], row["tags"]) == (record["n"], record["tags"])
