import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokpack

from support import call_cli, folder_files, prose, run_cli, run_python, write_jsonl, write_parquet


def test_a_build_shows_progress_and_ends_with_the_ledger():
    write_parquet("in/a.parquet", prose(2000))
    arguments = ["build", "openwebtext", "in/*", "--validation-docs", 100, "--out", "out"]
    result = run_cli(*arguments, env={"HF_DATASETS_DISABLE_PROGRESS_BARS": "0"})
    assert (
        re.search(r"(?m)^Building: 100%, [\d.]+\w? tokens/s, [\d,]+ tokens in 0:", result.stderr)
        and "dropped" in result.stderr
    )
    assert re.search(r"documents +1,900 +100", result.stdout)
    assert {name.split("/")[0] for name in folder_files("out")} == {
        "README.md",
        "data",
        "provenance.json",
        "recipe.yaml",
        "tokenizer",
    }


def test_the_cards_command_builds_the_same_shards(tiny):
    files = {
        "train": write_jsonl("it's $(a).jsonl", [{"my `text`": "1 2 3"}]),
        "test": write_jsonl("b.jsonl", [{"my `text`": "4"}]),
    }
    options = {
        "text_column": "my `text`",
        "doc_eos": False,
        "doc_bos": True,
        "add_tokens": ["<a>", "\n"],
        "seq_len": 3,
    }
    tokpack.build("packed_text", files, tokenizer=tiny, out="first", **options)
    Path("tiny").symlink_to(tiny)
    command = re.search(r"```sh\n(.*)\n```", Path("first/README.md").read_text())[1]
    subprocess.run(["bash", "-c", f"{sys.executable} -m {command}"], check=True)
    assert folder_files("OUT/data") == folder_files("first/data")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none/*.jsonl"], "No file matches 'none/*.jsonl'"),
        (["good.jsonl", "--text-column", "body"], "has no column 'body'. It has 'text'"),
        (
            ["good.jsonl", "broken.jsonl", "--unit-bytes", 900],
            "broken.jsonl, line 2 is not one JSON record",
        ),
        (["good.jsonl", "cut.jsonl.gz"], "cut.jsonl.gz: Truncated"),
        (
            ["good.jsonl", "--tokenizer", "./no/such/tokenizer"],
            "The tokenizer './no/such/tokenizer' is no local path",
        ),
        (["good.jsonl", "--seq-length", 8], "--seq-len"),
        (["good.jsonl", "--seq-len", 2], "--seq-len must be at least 3"),
        (["\x1b[2J.jsonl"], r"\x1b[2J.jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gives_a_short_message_and_no_dataset(arguments, message):
    write_jsonl("good.jsonl", prose(50))
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    Path("cut.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": "a"}).encode())[:-5])
    result = run_cli("build", "packed_text", *arguments, "--out", "out", check=False)
    assert result.returncode and message in result.stderr
    assert "Traceback" not in result.stderr and "\x1b" not in result.stderr
    assert len(result.stderr.splitlines()) <= (7 if "--seq-length" in arguments else 2)
    assert [path for path in Path("out").glob("*") if not path.name.startswith(".")] == []


@pytest.mark.parametrize("num_proc", [None, 2])
def test_load_dataset_does_not_hide_the_error(num_proc):
    Path("broken.jsonl").write_text('{"text": "a"}\n' * 50 + "{\n")
    for _ in range(2):  # A failed run leaves no cache to hit.
        with pytest.raises(tokpack.TokpackError, match="line 51"):
            tokpack.load_dataset(
                "packed_text", data_files="broken.jsonl", unit_bytes=200, num_proc=num_proc
            )


def test_help_lists_the_builders_and_their_flags():
    assert "openwebtext" in run_cli("build", "--help").stdout
    flags = run_cli("build", "openwebtext", "--help", env={"COLUMNS": "80"}).stdout
    assert all(
        text in flags for text in ("--dataset-revision TEXT", "--engine local|ray", "--rank N")
    )
    assert "openai-community/gpt2" in flags and "--format" not in flags
    assert all(flag in flags for flag in ("--map-shards", "--no-frame", "--out", "--split"))


TIMES = pa.array([1_000_000_001, 2 * 10**18 + 1], pa.timestamp("ns"))


def test_a_small_build_imports_no_library_that_it_does_not_use(tiny):
    build = ["build", "packed_text", write_jsonl("a.jsonl", ["1 2"]), "--tokenizer", tiny]
    call_cli(*build, "--out", "first")  # The tokenizer is now cached.
    lines = run_python("-X", "importtime", "-m", "tokpack", *build, "--out", "out").stderr
    imported = {line.rpartition("|")[2].strip() for line in lines.splitlines()}
    assert "pyarrow.parquet" in imported
    heavy = {"datasets", "transformers", "torch", "pandas.core", "dill", "huggingface_hub.hf_api"}
    assert imported & heavy == set()


def test_times_in_nanoseconds_can_be_filtered_by(tiny):
    pq.write_table(pa.table({"text": ["1", "2"], "at": TIMES}), "a.parquet")
    flags = ["--tokenizer", tiny, "--short-rows", "keep", "--filter", "at>2020-01-01"]
    run_cli("build", "packed_text", "a.parquet", *flags, "--out", "out")
    assert pq.read_table("out/data")["input_ids"].to_pylist() == [[2, 99]]


def test_a_kept_time_keeps_its_nanoseconds(tiny):
    records = {"prompt": ["1", "2"], "completion": ["3", "4"]}
    # The second file's values are converted one by one, as its column has another type.
    for name, fields in {"a": ["at", "more"], "b": ["at"]}.items():
        meta = pa.StructArray.from_arrays([TIMES] * len(fields), fields)
        pq.write_table(pa.table(records | {"meta": meta}), f"{name}.parquet")
    flags = ["--tokenizer", tiny, "--chat-template", "none", "--packing", "none"]
    files = ["a.parquet", "b.parquet"]
    run_cli("build", "packed_chat", *files, *flags, "--keep-columns", "meta", "--out", "out")
    kept = pq.read_table("out/data")["meta"].combine_chunks().field("at")
    assert kept.equals(pa.concat_arrays([TIMES, TIMES]))
