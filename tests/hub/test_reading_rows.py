"""`stream` and `Loader` on pushed rows."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from planning.staged import stop_after

import tokpack
from tokpack.processors import Scaffold

from support import ROOT, SMOL, folder_files, folder_rows, write_jsonl

pytest_plugins = ["hub.client"]

LOADER = """[
    ids for rank in range(2) for batch in tokpack.Loader(
        repo, batch_size=3, rank=rank, world_size=2, drop_last=False,
        collate=lambda rows: [row["input_ids"].tolist() for row in rows if row["input_ids"].any()],
    ) for ids in batch
]"""


@pytest.mark.parametrize("folder", ["release-1/parquet", "release-2/mix"])
def test_a_loader_reads_folders_of_earlier_releases(hub, client, repo, folder):
    folder = ROOT / "tests/pins" / folder
    hub.create(repo, folder_files(folder))
    expected = sorted(row["input_ids"] for row in folder_rows(folder))
    assert sorted(client(LOADER, repo=repo)) == expected


@pytest.mark.parametrize("group_rows", [3, 100], ids=["slices are groups", "slices are less"])
def test_a_stream_downloads_its_rows_about_once(hub, client, repo, monkeypatch, group_rows):
    monkeypatch.setattr("tokpack.formats.format.WriterSpec.group_rows", group_rows)
    ids = np.random.default_rng(0).integers(50_000, size=(400, 500)).tolist()
    table = datasets.Dataset.from_dict({"input_ids": ids})
    tokpack.export(table, out="out", unit_bytes=400_000, workers=1)
    hub.create(repo, folder_files("out"))
    firsts = client("[row['input_ids'][0] for row in tokpack.stream(repo)]", repo=repo)
    assert firsts == [row["input_ids"][0] for row in tokpack.stream("out")]
    assert 1 <= hub.bytes_out / sum(map(len, folder_files("out/data").values())) < 1.1


def test_a_pushed_folder_gives_its_scaffold(client, repo, push):
    path = write_jsonl("a.jsonl", [{"prompt": "Go.", "completion": '{"paid": true}'}])
    options = {"tokenizer": SMOL, "add_tokens": ["|<MASK>|", "<|NULL|>"], "workers": 1}
    tokpack.build("packed_chat", path, schema="invoice", block_size=4, out="out", **options)
    push()
    code = "__import__('tokpack.processors').processors.Scaffold.load(repo).template()"
    template = Scaffold("out/tokenizer", "invoice", 4).template()
    assert client(code, repo=repo) == template


def test_a_stage_follows_a_run_that_lies_on_the_hub(client, repo, push, build):
    build(main := repo.partition("/")[2], total_tokens=160)
    options = {"seq_len": 16, "workers": 1}
    tokpack.build("packed_text", "a.jsonl", out="anneal", after=main, total_tokens=80, **options)
    options["after_state"] = stop_after("anneal", 1)[1]
    tokpack.build("packed_text", "a.jsonl", out="local", after="anneal", **options)
    push(main), push("anneal", f"{repo}-anneal")
    shutil.rmtree(main), shutil.rmtree("anneal")
    Path("last.yaml").write_text(
        f"builder: packed_text\ndata_files: a.jsonl\nafter: {repo}-anneal\n"
    )
    client("tokpack.build('last.yaml', out='last', **options)", options=options)
    client("tokpack.build('last/recipe.yaml', out='again')")
    assert folder_files("last/data") == folder_files("again/data") == folder_files("local/data")
