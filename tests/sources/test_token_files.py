"""Tokens go out and come back as the same documents."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import pieces

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.processors import Positions, ReduceVocab

from support import (
    BOS,
    EOS,
    GPT2,
    SMOL,
    counting_documents,
    flat,
    folder_rows,
    numbers_tokenizer,
    prose,
    words,
    write_jsonl,
)


def back(source, split="train", **options):
    options = {"packing": "none", "short_rows": "keep"} | options
    return pieces(
        tokpack.load_dataset(
            "packed_text", data_files=source, streaming=True, split=split, **options
        )
    )


def build(tiny, lengths, builder="packed_text", **options):
    documents = counting_documents(lengths)
    path = write_jsonl("a.jsonl", map(words, documents))
    tokpack.build(builder, path, tokenizer=tiny, out="out", overwrite=True, workers=1, **options)
    return [[*ids, EOS] for ids in documents]


@settings(max_examples=8)
@given(st.lists(st.integers(1, 20), min_size=3, max_size=20), st.integers(8, 200))
@pytest.mark.parametrize("format", ["parquet", "megatron", "nanogpt", "llmc"])
def test_a_folder_comes_back_as_the_same_documents(tiny, format, lengths, unit_bytes):
    packing = {"packing": "best_fit", "seq_len": 24, "processors": [Positions()]}
    documents = build(
        tiny,
        lengths,
        format=format,
        validation_docs=2,
        unit_bytes=150,
        **packing if format == "parquet" else {},
    )
    order = sorted if format == "parquet" else list
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokpack.sources.token_files._BATCH_TOKENS", 8)
        assert order(back("out", unit_bytes=unit_bytes)) == order(documents[:-2])
        assert order(back("out", "validation")) == order(documents[-2:])
    repacked = back("out", packing="concat", seq_len=7, shuffle=True)
    assert sorted(flat(repacked)) == sorted(flat(documents[:-2])) and max(map(len, repacked)) <= 7


def test_pieces_stay_as_they_are_and_are_counted(tiny):
    documents = build(tiny, [2, 9, 1], seq_len=5)
    first = tokpack.build("packed_text", "out", out="again", packing="none", doc_bos=True)
    assert pieces(folder_rows("again")) == pieces(folder_rows("out")) != documents
    ledger = first["splits"]["train"]["ledger"]
    assert (ledger["cut_documents"], ledger["special_tokens"], ledger["text_tokens"]) == (2, 0, 15)
    assert tokpack.build("again/recipe.yaml", out="third")["splits"] == first["splits"]
    tokpack.verify("again", against="out")


def test_frames_and_padding_are_left_out(tiny):
    documents = build(tiny, [2, 3, 4], "openwebtext", seq_len=6, short_rows="pad")
    assert back("out") == [
        documents[0],
        documents[1][:1],
        documents[1][1:],
        documents[2][:1],
        documents[2][1:],
    ]
    assert BOS not in flat(back("out"))


def test_labels_that_a_processor_made_of_text_are_not_its_own():
    options = {"tokenizer": SMOL, "seq_len": 256, "packing": "none"}
    source = write_jsonl("a.jsonl", ["one two", "three"])
    tokpack.build("packed_text", source, out="out", processors=[Positions()], **options)
    again = tokpack.load_dataset("packed_text", data_files="out", **options)["train"]
    plain = tokpack.load_dataset("packed_text", data_files=source, **options)["train"]
    assert again.to_list() == plain.to_list()


@pytest.mark.parametrize(("align", "steps"), [(None, []), (8, []), (None, [Positions()])])
def test_chat_rows_keep_their_labels(align, steps):
    chats = [{"prompt": text, "completion": text[:30]} for text in prose(12)]
    options = {"data_files": write_jsonl("a.jsonl", chats), "tokenizer": SMOL}
    tokpack.build("packed_chat", out="out", seq_len=256, align=align, processors=steps, **options)
    plain = tokpack.load_dataset("packed_chat", packing="none", **options)["train"].to_list()
    found = tokpack.load_dataset("packed_chat", data_files="out", packing="none")["train"].to_list()
    assert sorted(found, key=str) == sorted(plain, key=str)
    with pytest.raises(TokpackError, match="has labels, which these rows would lose"):
        back("out")


@pytest.mark.parametrize(
    ("size", "marks", "kind"), [(100, (20240520, 1), "<u2"), (70_000, (20240801, 7), "<u4")]
)
def test_llmc_shards_have_its_header_and_size(size, marks, kind):
    numbers_tokenizer(size=size).save_pretrained("words")
    options = {"format": "llmc", "shard_tokens": 10, "validation_docs": 1, "unit_bytes": 30}
    documents = build("words", [3, 25, 1, 1, 9, 2], **options)
    paths = sorted(Path("out").glob("*.bin"))
    assert [path.name for path in paths] == [
        *(f"train_{n:06d}.bin" for n in range(5)),
        "val_000000.bin",
    ]
    for path, count in zip(paths, [10, 10, 10, 10, 4, 3], strict=True):
        assert np.fromfile(path, "<i4", 256).tolist() == [*marks, count, *[0] * 253]
    assert flat(np.fromfile(path, kind, offset=1024).tolist() for path in paths) == flat(documents)
    tokpack.verify("out", against="a.jsonl", sample=None)
    Path("bare").mkdir()
    for path in paths[:-1]:
        shutil.copy(path, "bare")
    assert flat(back("bare", tokenizer="words")) == flat(documents[:-1])


def write_megatron(sequences, document_edges):
    """As Megatron's own script does with --split-sentences."""
    lengths = np.array(list(map(len, sequences)), "<i4")
    Path("m.bin").write_bytes(np.array(flat(sequences), "<i4").tobytes())
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), len(document_edges))
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * 4
    Path("m.idx").write_bytes(
        header + lengths.tobytes() + pointers.tobytes() + np.array(document_edges, "<i8").tobytes()
    )


def test_bare_megatron_files_are_read_by_their_index(tiny):
    write_megatron([[1, 2], [3], [4, EOS, 5], [6]], [0, 2, 2, 4])
    for source in ("m.idx", "m.bin", "m.*"):
        assert back(source, tokenizer=tiny) == [[1, 2, 3], [4, EOS, 5, 6]]
    mix = {"tokens": "m.idx", "text": write_jsonl("a.jsonl", ["7"])}
    options = {"tokenizer": tiny, "mix": mix, "packing": "none", "split": "train"}
    assert sorted(pieces(tokpack.load_dataset("packed_text", **options))) == [
        [1, 2, 3],
        [4, EOS, 5, 6],
        [7, EOS],
    ]
    Path("m.bin").write_bytes(Path("m.bin").read_bytes()[::-1][:-1])
    with pytest.raises(TokpackError, match="m.idx: it ends early"):
        tokpack.load_dataset("packed_text", **options)


def test_tokens_that_would_be_misread_are_refused(tiny):
    write_megatron([[1, 200]], [0, 1])
    build(tiny, [3, 4], format="nanogpt", validation_docs=1)
    shutil.copy("out/train.bin", "loose.bin")
    tokpack.build(
        "packed_text",
        "a.jsonl",
        tokenizer=tiny,
        out="reduced",
        processors=[ReduceVocab(tokpack.VocabMap([*range(9), EOS]))],
    )
    for source, options, message in [
        ("m.idx", {}, "holds bare tokens. Set tokenizer"),
        ("m.idx", {"tokenizer": tiny}, "has ids that tiny lacks"),
        ("out", {"tokenizer": GPT2}, "was built with another tokenizer"),
        ("out", {"filters": "score>1"}, "holds tokens alone, and no column 'score'"),
        ("loose.bin", {"tokenizer": tiny}, "has no llm.c header"),
        ("reduced", {}, "are reduced"),
    ]:
        with pytest.raises(TokpackError, match=message):
            back(source, **options)


@pytest.mark.parametrize(
    "format, files",
    [("parquet", "out/data/*.parquet"), ("nanogpt", "out/*.bin"), ("megatron", "out/*.idx")],
)
def test_the_files_of_several_splits_of_a_folder_are_not_joined(tiny, format, files):
    options = {"tokenizer": tiny, "validation_docs": 1, "format": format, "out": "out"}
    tokpack.build("packed_text", write_jsonl("a.jsonl", ["1", "2"]), **options)
    for source in (files, list(Path().glob(files))):
        with pytest.raises(TokpackError, match="files of both .* Give the folder .*out itself"):
            tokpack.build("packed_text", source, out="again")


@pytest.mark.parametrize("format", ["megatron", "nanogpt", "llmc"])
def test_inspect_decodes_every_format(format):
    options = {"shard_tokens": 3} if format == "llmc" else {}
    tokpack.build(
        "packed_text",
        write_jsonl("a.jsonl", ["Hello there", "Good night"]),
        format=format,
        out="out",
        **options,
    )
    shown = CliRunner().invoke(app, ["inspect", "out"]).stdout
    assert "Hello there<|endoftext|>" in shown and "document 2, tokens 3-5" in shown
