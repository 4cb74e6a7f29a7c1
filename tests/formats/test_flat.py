import struct
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.processors import Positions

from support import EOS, counting_documents, flat, folder_files, numbers_tokenizer, write_jsonl


def read_megatron(prefix):
    index = Path(f"{prefix}.idx").read_bytes()
    magic, version, code, count, entries = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version, entries) == (b"MMIDIDX\0\0", 1, count + 1)
    lengths = np.frombuffer(index, "<i4", count, 34).tolist()
    offsets, numbers = np.split(np.frombuffer(index, "<i8", offset=34 + 4 * count), [count])
    assert numbers.tolist() == list(range(count + 1))
    data, kind = Path(f"{prefix}.bin").read_bytes(), {8: "<u2", 4: "<i4"}[code]
    return [
        np.frombuffer(data, kind, n, at).tolist() for n, at in zip(lengths, offsets, strict=True)
    ]


def test_megatron_lengths_include_the_eos(tiny):
    tokpack.build(
        "packed_text",
        write_jsonl("a.jsonl", ["1 2", "3"]),
        tokenizer=tiny,
        format="megatron",
        out="out",
    )
    index = Path("out/train.idx").read_bytes()
    assert (Path("out/train.bin").stat().st_size, len(index)) == (10, 82)
    assert struct.unpack_from("<2i2q", index, 34) == (3, 2, 0, 6)


@pytest.mark.parametrize("format", ["megatron", "nanogpt"])
def test_units_are_joined_into_whole_documents(tiny, format):
    documents = counting_documents([i * 37 % 11 for i in range(300)] + [3000, 2])
    options = {"tokenizer": tiny, "validation_docs": 2, "unit_bytes": 900, "workers": 2}
    tokpack.build(
        "packed_text", write_jsonl("a.jsonl", documents), format=format, out="out", **options
    )
    expected = [[*ids, EOS] for ids in documents if ids]
    if format == "megatron":
        assert (read_megatron("out/train"), read_megatron("out/validation")) == (
            expected[:-2],
            expected[-2:],
        )
    else:
        assert np.memmap("out/train.bin", np.uint16, "r").tolist() == flat(expected[:-2])
        assert np.memmap("out/val.bin", np.uint16, "r").tolist() == flat(expected[-2:])
    assert tokpack.verify("out")["splits"]["train"]["ledger"]["rows"] == len(expected) - 2
    assert "data_files" not in Path("out/README.md").read_text()
    Path("out/train.bin").write_bytes(Path("out/train.bin").read_bytes()[::-1])
    with pytest.raises(TokpackError, match="train.bin does not have the listed checksum"):
        tokpack.verify("out")


@pytest.fixture
def build_units(tiny, monkeypatch):
    """Build a document a unit. `order(tasks)` gives the units as they are to finish."""
    files = [
        write_jsonl(f"{number}.jsonl", [ids]) for number, ids in enumerate(["1", "", "2", "3"])
    ]
    size = Path(files[0]).stat().st_size

    def build(out, order=iter):
        @contextmanager
        def engine(work, tasks, workers):
            yield ((task, work(task)) for task in order(tasks))

        monkeypatch.setattr("tokpack.engines.engine.run_locally", engine)
        tokpack.build(
            "packed_text", files, tokenizer=tiny, unit_bytes=size, format="megatron", out=out
        )

    return build


def test_units_are_joined_in_order_however_they_finish(build_units):
    build_units("out", reversed)
    assert read_megatron("out/train") == [[1, EOS], [2, EOS], [3, EOS]]
    build_units("clean")
    assert folder_files("out") == folder_files("clean")


def test_ctrl_c_keeps_the_units_of_a_half_joined_file_and_leaves_no_copy(build_units):
    def stopping(tasks):
        yield from tasks[:3]
        raise KeyboardInterrupt

    def resuming(tasks):
        assert len(tasks) == 1 and half.stat().st_size == size
        yield from tasks

    with pytest.raises(KeyboardInterrupt):
        build_units("out", stopping)
    (half,) = Path("out").glob(".tokpack/*/joined/train.bin")
    size = half.stat().st_size
    assert size == 8 and not list(Path("out").glob(".tokpack/*/train-0000[02]"))
    build_units("out", resuming)
    assert read_megatron("out/train") == [[1, EOS], [2, EOS], [3, EOS]]


def test_a_unit_that_is_gone_before_its_turn_is_named(build_units):
    def losing(tasks):
        yield from tasks[1:]
        next(Path("out").glob(".tokpack/*/train-00002")).unlink()
        yield tasks[0]

    with pytest.raises(TokpackError, match="Unit 2 of train was built, but is not in out"):
        build_units("out", losing)
    build_units("out")
    assert read_megatron("out/train") == [[1, EOS], [2, EOS], [3, EOS]]


def test_ids_never_wrap():
    options = {
        "data_files": write_jsonl("a.jsonl", ["65535 65536 151643"]),
        "tokenizer": numbers_tokenizer(size=151_644),
    }
    tokpack.build("packed_text", format="megatron", out="wide", **options)
    assert read_megatron("wide/train") == [[65535, 65536, 151643, EOS]]
    with pytest.raises(TokpackError, match="151,643 does not fit"):
        tokpack.build("packed_text", format="nanogpt", out="narrow", **options)


@pytest.mark.parametrize(
    ("builder", "options", "message"),
    [
        ("openwebtext", {}, "Build it with packed_text"),
        ("packed_text", {"processors": [Positions()]}, "no processors"),
        ("packed_text", {"seq_len": 8}, "leave out seq_len"),
    ],
)
def test_flat_formats_hold_nothing_but_documents(builder, options, message):
    with pytest.raises(TokpackError, match=message):
        tokpack.build(builder, "a.jsonl", format="megatron", out="out", **options)


@pytest.mark.parametrize(
    ("size", "reader", "other"),
    [(100, "modded-nanogpt", "train_llama3.py"), (2**16 + 1, "train_llama3.py", "modded-nanogpt")],
)
def test_the_card_of_llmc_names_a_program_that_reads_its_ids(size, reader, other):
    options = {"tokenizer": numbers_tokenizer(size=size), "format": "llmc", "workers": 1}
    tokpack.build("packed_text", write_jsonl("in.jsonl", ["1 2"]), out="out", **options)
    card = Path("out/README.md").read_text()
    assert reader in card and other not in card


@pytest.mark.parametrize(
    ("options", "warnings"),
    [
        ({"shard_tokens": 4100}, []),
        ({"shard_tokens": 8000}, ["train_000001.bin has only 200 tokens"]),
        ({"validation_docs": 3}, ["val_000000.bin has only 300 tokens"]),
    ],
)
def test_an_llmc_shard_that_is_smaller_than_a_batch_gets_a_warning(tiny, caplog, options, warnings):
    path = write_jsonl("in.jsonl", ["1 " * 99] * 82)
    tokpack.build("packed_text", path, tokenizer=tiny, format="llmc", out="out", **options)
    assert [message.partition(",")[0] for message in caplog.messages] == warnings
