"""One recipe gives one result: through the cache, the stream and the folder."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack.builders import BY_NAME
from tokpack.core.ledger import Ledger
from tokpack.packing.documents import Rows
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer

from support import (
    GPT2,
    auto_tokenizer,
    folder_files,
    folder_rows,
    prose,
    run_python,
    write_jsonl,
    write_parquet,
)


@pytest.fixture(params=["openwebtext", "packed_text"])
def recipe(request):
    texts = prose(900)
    files = [write_jsonl("a.jsonl", texts[:500]), write_parquet("b.parquet", texts[500:], 64)]
    own = {"window_docs": 50} if request.param == "openwebtext" else {}
    return request.param, {"data_files": files, "seq_len": 32, "unit_bytes": 20_000} | own


def test_rows_are_the_same_every_way(recipe):
    name, options = recipe
    stream = tokpack.load_dataset(name, split="train", streaming=True, **options)
    expected = list(stream)
    assert stream.num_shards > 3 and len(expected) > 800
    for workers in (1, 2, 3):
        cached = tokpack.load_dataset(
            name, split="train", num_proc=workers, cache_dir=f"c{workers}", **options
        )
        provenance = tokpack.build(name, out=f"out{workers}", workers=workers, **options)
        assert cached.to_list() == folder_rows(f"out{workers}") == expected
        assert tokpack.ledger(cached) == provenance["splits"]["train"]["ledger"]
    assert folder_files("out1") == folder_files("out2") == folder_files("out3")
    builder = BY_NAME[name](**options)
    assert isinstance(builder, datasets.GeneratorBasedBuilder)
    assert builder.info.features == cached.features


def test_spawned_workers_give_the_same_rows(recipe, monkeypatch):
    name, options = recipe
    options["processors"] = [lambda batch: {"first": [ids[0] for ids in batch["input_ids"]]}]
    tokpack.build(name, out="forked", workers=2, **options)
    monkeypatch.setattr("tokpack.engines.local._START_METHOD", "spawn")
    tokpack.build(name, out="spawned", workers=2, **options)
    assert folder_files("spawned") == folder_files("forked")


def test_a_dataloader_with_two_workers_gives_every_row_once(recipe):
    torch = pytest.importorskip("torch")
    stream = tokpack.load_dataset(recipe[0], split="train", streaming=True, **recipe[1])
    loaded = torch.utils.data.DataLoader(stream, batch_size=None, num_workers=2)
    assert sorted(row["input_ids"] for row in loaded) == sorted(row["input_ids"] for row in stream)


@pytest.mark.parametrize("form", [None, "arrow"])
def test_state_dict_resumes_exactly(recipe, form, monkeypatch):
    monkeypatch.setattr("tokpack.planning.plan._TABLE_TOKENS", 32 * 50)

    def stream():
        return tokpack.load_dataset(
            recipe[0], split="train", streaming=True, **recipe[1]
        ).with_format(form)

    expected = list(stream())
    for stop in (0, 1, 49, 50, 51, 333, len(expected) - 1, len(expected)):
        first, second = stream(), stream()
        head = list(islice(first, stop))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert head + list(second) == expected


@pytest.mark.parametrize("name", ["openwebtext", "packed_text"])
def test_the_first_row_does_not_wait_for_the_whole_input(name, monkeypatch):
    files = [write_jsonl("a.jsonl", prose(40_000)), write_jsonl("b.jsonl", prose(40_000))]
    if name == "packed_text":  # It needs no count, so it must not even open the last file.
        Path("c.jsonl.gz").write_bytes(b"not an archive")
        files.append("c.jsonl.gz")
    encoded, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer,
        "encode",
        lambda self, texts, **k: encoded.extend(texts) or encode(self, texts, **k),
    )
    row = next(iter(tokpack.load_dataset(name, data_files=files, split="train", streaming=True)))
    assert len(row["input_ids"]) == 1024
    assert 0 < len(encoded) < 10_000


def test_splits_and_slices_are_those_of_datasets(recipe):
    name, options = recipe[0], recipe[1] | {"validation_docs": 100}
    splits = tokpack.load_dataset(name, **options)
    train, validation = splits["train"].to_list(), splits["validation"].to_list()
    assert type(splits) is datasets.DatasetDict
    assert [ledger["documents"] for ledger in tokpack.ledger(splits).values()] == [800, 100]
    assert (
        tokpack.load_dataset(name, split="train[5:300]+validation", **options).to_list()
        == train[5:300] + validation
    )
    assert len(tokpack.load_dataset(name, split="train[:0]", **options)) == 0
    assert list(tokpack.load_dataset(name, streaming=True, **options)["validation"]) == validation
    in_memory = tokpack.load_dataset(name, split="train", keep_in_memory=True, **options)
    assert tokpack.ledger(in_memory.with_format("numpy")) == tokpack.ledger(splits["train"])
    for part in (
        tokpack.load_dataset(name, split="train[:9]", **options),
        splits["train"].select([1]),
    ):
        with pytest.raises(tokpack.TokpackError, match="not a whole split"):
            tokpack.ledger(part)
    for streaming in (False, True):
        with pytest.raises(tokpack.TokpackError, match="test"):
            tokpack.load_dataset(name, split="test", streaming=streaming, **options)


def test_the_cache_hits_across_processes_and_misses_on_any_edit():
    auto_tokenizer(GPT2).save_pretrained("tokenizer")
    options = {
        "data_files": write_jsonl("in.jsonl", ["the cat"]),
        "tokenizer": "tokenizer",
        "split": "train",
    }

    def cached():
        rows = tokpack.load_dataset("packed_text", **options)
        return Path(rows.cache_files[0]["filename"]), rows[0]["input_ids"][:4]

    load_tokenizer("tokenizer")  # The other process then needs neither transformers nor torch.
    code = f"import tokpack; print(tokpack.load_dataset('packed_text', **{options}).cache_files[0]['filename'])"
    file = Path(run_python("-c", code).stdout.strip())
    written = file.stat().st_mtime_ns
    assert cached()[0] == file and file.stat().st_mtime_ns == written
    before = cached()[1]

    definition = json.loads(Path("tokenizer/tokenizer.json").read_text())
    definition["model"]["merges"].remove(["Ġc", "at"])
    Path("tokenizer/tokenizer.json").write_text(json.dumps(definition))
    after_merge = cached()[1]
    write_jsonl("in.jsonl", ["the dog"])  # The same name and size.
    assert len({tuple(before), tuple(after_merge), tuple(cached()[1])}) == 3


def test_shards_do_not_depend_on_where_or_when_the_input_was_saved(recipe):
    name, options = recipe
    tokpack.build(name, out="here", **options)
    Path("elsewhere").mkdir()
    options["data_files"] = [shutil.copy(file, "elsewhere") for file in options["data_files"]]
    os.utime(options["data_files"][0], (1, 1))
    tokpack.build(name, out="there", **options)
    assert folder_files("here/data") == folder_files("there/data")


def test_a_split_with_no_rows_is_empty_and_says_why(caplog):
    files = {"train": write_jsonl("a.jsonl", prose(99)), "test": write_jsonl("b.jsonl", ["Short."])}
    splits = tokpack.load_dataset("openwebtext", data_files=files)
    assert len(splits["test"]) == 0 and splits["test"].features == splits["train"].features
    assert "The test split has no rows: dropped 3 tokens" in caplog.text
    tokpack.build("openwebtext", files, out="out")
    assert list(datasets.load_dataset("out")) == ["train"]
    with pytest.raises(tokpack.TokpackError, match="no rows: dropped 3 tokens"):
        tokpack.build("openwebtext", "b.jsonl", out="none")
    assert not Path("none").exists()


def test_a_stream_logs_drops_without_flooding(caplog):
    options = {"window_docs": 2, "seq_len": 16, "unit_bytes": 500}
    stream = tokpack.load_dataset(
        "openwebtext", data_files=write_jsonl("a.jsonl", prose(600)), streaming=True, **options
    )["train"]
    list(stream)
    dropped = tokpack.ledger(tokpack.load_dataset("openwebtext", data_files="a.jsonl", **options))[
        "train"
    ]["dropped_tokens"]
    assert stream.num_shards > 100 and 2 <= len(caplog.messages) <= 6
    assert f"dropped {dropped:,} tokens" in caplog.messages[-2]


def test_a_stage_that_miscounts_fails_the_build(monkeypatch):
    padded = Rows.padded
    monkeypatch.setattr(
        Rows, "padded", lambda rows, size, pad, ledger: padded(rows, size, pad, Ledger())
    )
    with pytest.raises(tokpack.TokpackError, match="does not balance"):
        tokpack.build("packed_text", write_jsonl("a.jsonl", ["a"]), out="out")
