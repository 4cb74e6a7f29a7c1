"""Rows that cut a text hold other documents than the text, so a run may not read it in both forms."""

import shutil

import pytest
from mixing.mixed import write_part
from planning.staged import documents_in

import tokpack
from tokpack import TokpackError

from support import write_jsonl

CUTS = {
    "joined": {"packing": "concat", "seq_len": 16},
    "split": {"packing": "best_fit", "seq_len": 4},
    "truncated": {"packing": "best_fit", "seq_len": 4, "overflow": "truncate"},
    "llm.c's files": {"format": "llmc", "shard_tokens": 50, "seq_len": None, "short_rows": "pad"},
}
REFUSAL = r"part0.jsonl .* cut .* twice"


@pytest.fixture
def text():
    return write_part(0, [6] * 30)


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_stage_does_not_read_the_cut_rows_of_the_one_before_it(build, text, cut):
    build("main", data_files=text, **cut)
    with pytest.raises(TokpackError, match=REFUSAL):
        build("next", data_files="main", after="main")


def test_nor_rows_of_a_text_that_it_read_whole_even_through_other_folders(build, text, tiny):
    tokpack.build("packed_text", text, tokenizer=tiny, format="megatron", out="tokens")
    tokpack.build("openwebtext", text, tokenizer=tiny, seq_len=16, out="framed")
    tokpack.build("packed_text", "framed", format="megatron", out="pieces")
    build("main", data_files="tokens", total_tokens=70)
    for folder in ("framed", "pieces"):
        with pytest.raises(TokpackError, match=REFUSAL):
            build("next", mix={"a": folder}, after="main")


def test_nor_the_text_of_rows_that_it_read_though_those_are_gone(build, text):
    build("pool", data_files=text, **CUTS["joined"])
    build("main", data_files="pool", total_tokens=70)
    shutil.rmtree("pool")
    with pytest.raises(TokpackError, match=REFUSAL):
        build("next", data_files=text, after="main")


def test_the_same_rows_other_text_and_rows_of_whole_documents_are_read(build, text):
    build("pool", data_files=text, **CUTS["joined"])
    build(
        "other",
        data_files=write_jsonl("b.jsonl", [f"{n}" + " 8" * 8 for n in range(30)]),
        **CUTS["joined"],
    )
    build("main", data_files="pool", total_tokens=70)
    build("next", mix={"a": "pool", "b": "other", "c": write_part(2, [6])}, after="main")
    tokens = {name: tokpack.ledger(name)["train"]["row_tokens"] for name in ("main", "next")}
    assert sum(tokens.values()) == 61 * 10

    build("whole", data_files=text, packing="best_fit")
    build("first", data_files=text, total_tokens=70)
    build("rest", data_files="whole", after="first")
    assert list((documents_in("first") + documents_in("rest")).values()) == [1] * 30
