"""S3, which the machines of a cluster share, gives the folder of a local build."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from engines.settings import FLAGS, OPTIONS
from planning.staged import stop_after

import tokpack
from tokpack.storage import folder as folders

from support import (
    ROOT,
    folder_files,
    folder_rows,
    prose,
    run_cli,
    write_parquet,
)


@pytest.fixture
def bucket(monkeypatch):
    """A real S3 server on loopback, in a process of its own."""
    s3fs, _ = pytest.importorskip("s3fs"), pytest.importorskip("moto")
    with Path("s3.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"], stderr=log
        )
    try:
        while not (address := re.search(r"http://127.0.0.1:\d+", Path("s3.log").read_text())):
            assert server.poll() is None
            time.sleep(0.05)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        settings = {
            "ENDPOINT_URL": address[0],
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy-secret",
            "EC2_METADATA_DISABLED": "true",
            "DEFAULT_REGION": "us-east-1",
        }
        for name, value in (
            settings | dict.fromkeys(["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"], os.devnull)
        ).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        filesystem.mkdir("bucket")
        yield filesystem
    finally:
        server.kill()
        server.wait()


def test_the_parts_of_a_file_on_s3_grow_with_it(bucket, monkeypatch):
    """At a small scale: parts of 5 MiB that did not grow would be eight."""
    monkeypatch.setattr(folders, "_S3_GROWTH", 1)
    monkeypatch.setattr(folders, "_S3_COPIED_PARTS", 4)
    monkeypatch.setattr(folders, "_S3_COPY_BYTES", 5 * 2**20)
    monkeypatch.setattr("s3fs.core.MANAGED_COPY_THRESHOLD", 0)
    folder = folders.Folder.at("s3://bucket/out", {"default_block_size": 5 * 2**20})
    chunks = [bytes([number]) * 2**20 for number in range(40)]
    with folder.create("train.bin") as file:
        file.write_all(chunks)
    assert bucket.cat("bucket/out/train.bin") == b"".join(chunks)
    parts = re.findall(r"PUT /bucket/out/(\.?)train\S*partNumber", Path("s3.log").read_text())
    assert parts.count(".") <= 6 and parts.count("") == 4


def test_the_parts_of_the_largest_file_on_s3_are_within_its_limits():
    size, parts = 0, []
    while size < 5 * 2**40:
        parts.append(max(50 * 2**20, size // folders._S3_GROWTH))
        size += parts[-1]
    assert len(parts) <= 10_000 and parts[-1] <= 5 * 2**30


def test_a_build_reads_from_s3_resumes_there_and_verifies(corpus, bucket):
    write_parquet("in/6.parquet", prose(100), 20)
    tokpack.build("packed_text", "in", out="local", **OPTIONS)
    bucket.put("in", "bucket/in", recursive=True)
    command = ["build", "packed_text", "s3://bucket/in/*", *FLAGS, "--out", "s3://bucket/out"]
    process = subprocess.Popen([sys.executable, "-m", "tokpack", *map(str, command)])
    while not bucket.glob("bucket/out/.tokpack/*/train-*.json"):
        assert process.poll() is None
    process.kill()
    process.wait()
    assert not bucket.exists("bucket/out/provenance.json")
    assert "Resuming" in run_cli(*command).stderr

    tokpack.verify("s3://bucket/out", against="s3://bucket/in", sample=1)
    assert list(tokpack.stream("s3://bucket/out", "validation", seed=None)) == folder_rows(
        "local", "validation"
    )
    for name in ("release-1/parquet", "release-2/mix"):
        bucket.put(str(ROOT / "tests/pins" / name), f"bucket/{name}", recursive=True)
        here, there = (
            [batch["input_ids"].tolist() for batch in tokpack.Loader(folder, batch_size=2)]
            for folder in (ROOT / "tests/pins" / name, f"s3://bucket/{name}")
        )
        assert here == there != []
    bucket.get("bucket/out", "fetched", recursive=True)
    assert folder_files("fetched").keys() == folder_files("local").keys()
    assert folder_files("fetched/data") == folder_files("local/data")
    assert not any(
        b"dummy" in folder_files("fetched")[name] for name in ("README.md", "provenance.json")
    )

    bucket.pipe("bucket/in/0.jsonl", Path("in/0.jsonl").read_bytes().replace(b"word", b"ward"))
    with pytest.raises(tokpack.TokpackError, match="input has changed"):
        tokpack.build("packed_text", "s3://bucket/in/*", out="s3://bucket/out", **OPTIONS)
    tokpack.build(
        "packed_text",
        "s3://bucket/in/0.jsonl",
        format="megatron",
        out="s3://bucket/out",
        overwrite=True,
    )
    assert tokpack.verify("s3://bucket/out")["format"] == "megatron" and not bucket.exists(
        "bucket/out/data"
    )
    with pytest.raises(tokpack.TokpackError, match="Cannot write to s3://missing"):
        tokpack.build("synthetic", out="s3://missing/out")


def test_a_rerun_aborts_the_uploads_of_a_killed_build_and_no_others(corpus, bucket):
    options = {"format": "megatron", "out": "s3://bucket/out", "workers": 1}
    tokpack.build("packed_text", "in", rank=0, world_size=1, **options)
    (root,) = bucket.ls("bucket/out/.tokpack")
    ours = [f"{root.removeprefix('bucket/')}/joined/.train.bin.0.partial", "out/train.bin"]
    others = ["out/train.bin.backup", "out/weights.pt", "outer/.tokpack/a"]
    for key in [*ours, *others]:
        bucket.call_s3("create_multipart_upload", Bucket="bucket", Key=key)
    tokpack.build("packed_text", "in", **options)
    left = bucket.call_s3("list_multipart_uploads", Bucket="bucket")["Uploads"]
    assert sorted(upload["Key"] for upload in left) == others


def test_a_stage_follows_a_run_that_lies_on_s3(bucket):
    path, options = write_parquet("a.parquet", prose(60)), {"seq_len": 32, "workers": 1}
    for run in ("s3://bucket/run", "local"):
        tokpack.build("packed_text", path, out=f"{run}/main", total_tokens=600, **options)
        state = stop_after(f"{run}/main", 3)[1]
        after = {"after": f"{run}/main", "after_state": state, "total_tokens": 300}
        tokpack.build("packed_text", path, out=f"{run}/anneal", **after, **options)
        tokpack.build("packed_text", path, out=f"after-{run[:2]}", after=f"{run}/anneal", **options)
    assert folder_files("after-s3/data") == folder_files("after-lo/data")
    with pytest.raises(tokpack.TokpackError, match="holds an earlier stage"):
        tokpack.build(
            "packed_text",
            path,
            out="s3://bucket/run/main",
            after="s3://bucket/run/anneal",
            overwrite=True,
        )
