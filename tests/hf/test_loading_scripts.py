"""A loading script gives packed rows once its base class is changed."""

import gzip
import json
import pickle
import tarfile
import threading
import zipfile
from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack.tokenizing.tokenizer import Tokenizer

from support import (
    call_cli,
    counting_documents,
    flat,
    folder_rows,
    words,
)

HEAD = """
import gzip
import json
import os

import datasets
import tokpack

class Corpus({base}):
    def _info(self):
        features = datasets.Features({{"id": datasets.Value("int32"), "text": datasets.Value("string")}})
        return datasets.DatasetInfo(features=features)
"""


SCRIPTS = {
    "several files": """
    def _split_generators(self, dl_manager):
        urls = {"train": [f"data/{n}.jsonl.gz" for n in range(5)], "test": ["data/5.jsonl.gz"]}
        found = dl_manager.download(urls)
        return [datasets.SplitGenerator(name, {"paths": found[name]}) for name in urls]

    def _generate_examples(self, paths):
        number = 0
        for path in paths:
            with gzip.open(open(path, "rb"), "rt") as lines:
                for line in lines:
                    yield number, {"id": number, **json.loads(line)}
                    number += 1
""",
    "named configs": """
    BUILDER_CONFIGS = [datasets.BuilderConfig("even"), datasets.BuilderConfig("odd")]

    def _split_generators(self, dl_manager):
        folder = dl_manager.download_and_extract("data/texts.zip")
        first = int(self.config.name == "odd")
        paths = [os.path.join(folder, f"{n}.txt") for n in range(first, 6, 2)]
        return [datasets.SplitGenerator(datasets.Split.TRAIN, {"paths": paths})]

    def _generate_examples(self, paths):
        for path in paths:
            for number, line in enumerate(open(path)):
                yield f"{path}{number}", {"id": number, "text": line.strip()}
""",
    "an archive": """
    def _split_generators(self, dl_manager):
        archive = dl_manager.download("data/texts.tar.gz")
        return [
            datasets.SplitGenerator(name, {"files": dl_manager.iter_archive(archive), "names": names})
            for name, names in (("train", "0123"), ("extra", "45"))
        ]

    def _generate_examples(self, files, names):
        for name, file in files:
            for number, line in enumerate(file if name[0] in names else ()):
                yield f"{name}{number}", {"id": number, "text": line.decode().strip()}
""",
    "an extracted archive and an iterator": """
    def _split_generators(self, dl_manager):
        folder = dl_manager.download_and_extract("data/texts.tar.gz")
        paths = (os.path.join(folder, name) for name in sorted(os.listdir(folder)))
        return [datasets.SplitGenerator("train", {"paths": paths})]

    def _generate_examples(self, paths):
        for number, path in enumerate(paths):
            yield number, {"id": number, "text": open(path).read()}
""",
}


TEXTS = list(map(words, counting_documents([3, 9, 1, 14, 6] * 12)))


def write_data(texts=TEXTS):
    Path("scripts/data").mkdir(parents=True, exist_ok=True)
    with (
        zipfile.ZipFile("scripts/data/texts.zip", "w") as zipped,
        tarfile.open("scripts/data/texts.tar.gz", "w:gz") as tar,
    ):
        for n in range(6):
            lines = "".join(json.dumps({"text": text}) + "\n" for text in texts[n::6])
            Path(f"scripts/data/{n}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
            Path(name := f"{n}.txt").write_text("\n".join(texts[n::6]))
            zipped.write(name)
            tar.add(name)


def write_script(kind, base, name="packed"):
    Path(path := f"scripts/{name}.py").write_text(HEAD.format(base=base) + SCRIPTS[kind])
    return path, {"name": "odd"} if kind == "named configs" else {}


def rows_of(splits):
    return {name: list(rows) for name, rows in splits.items()}


@pytest.mark.parametrize("kind", SCRIPTS)
@pytest.mark.parametrize(
    "base, stock, options",
    [
        ("PackedText", "packed_text", {}),
        # These rows do not depend on where units end, so there may be many.
        ("OpenWebText", "openwebtext", {"unit_bytes": 200, "window_docs": 2}),
    ],
)
def test_the_rows_are_those_of_packing_the_scripts_own_dataset(tiny, kind, base, stock, options):
    write_data()
    plain, config = write_script(kind, "datasets.GeneratorBasedBuilder", "plain")
    options = options | {"tokenizer": tiny, "seq_len": 8}
    own = tokpack.load_dataset(plain, **config)
    expected = rows_of(tokpack.load_dataset(stock, dataset=own, **options))
    assert list(expected) == list(own) and all(expected.values())
    script, _ = write_script(kind, f"tokpack.builders.{base}")
    options |= config
    for way in ({}, {"streaming": True}, {"num_proc": 2, "cache_dir": "other"}):
        assert rows_of(tokpack.load_dataset(script, **way, **options)) == expected
    flags = flat([f"--{name.replace('_', '-')}", value] for name, value in options.items())
    call_cli("build", script, *flags, "--workers", 2, "--out", "out")
    call_cli("build", "out/recipe.yaml", "--out", "again")
    for split, rows in expected.items():
        assert folder_rows("out", split) == folder_rows("again", split) == rows


@pytest.mark.parametrize("kind", SCRIPTS)
def test_replaced_data_gives_new_rows_and_unchanged_data_the_cached_ones(ids, kind):
    write_data()
    script, config = write_script(kind, "tokpack.builders.PackedText")
    before = ids(script, cache_dir="cache", **config)
    arrows = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")}
    assert ids(script, cache_dir="cache", **config) == before
    if "iterator" not in kind:  # Nobody can tell what one will give, so its rows are never reused.
        assert {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")} == arrows
    write_data(["7"] * 6)
    assert set(flat(ids(script, cache_dir="cache", **config))) == {7} != set(flat(before))


def test_an_extraction_that_was_cut_short_is_done_again(ids):
    write_data()
    script, config = write_script("named configs", "tokpack.builders.PackedText")
    whole = ids(script, cache_dir="cache", **config)
    next(Path("cache").rglob("1.txt")).write_text("1")
    for note in Path("cache").rglob("tokpack-*"):
        note.unlink()
    assert ids(script, cache_dir="cache", **config) == whole


def test_a_scripts_stream_pickles_and_spawned_workers_build_it(tiny, monkeypatch):
    write_data()
    script, config = write_script("named configs", "tokpack.builders.PackedText")
    options = config | {"tokenizer": tiny, "seq_len": 8, "unit_bytes": 200}
    stream = tokpack.load_dataset(script, split="train", streaming=True, **options)
    monkeypatch.setattr("tokpack.engines.local._START_METHOD", "spawn")
    tokpack.build(script, out="out", workers=2, **options)
    assert list(pickle.loads(pickle.dumps(stream))) == folder_rows("out") and stream.num_shards > 1


def test_the_mixing_options_work_on_a_scripts_splits(tiny):
    write_data()
    script, _ = write_script("several files", "tokpack.builders.PackedText")
    flags = ["--tokenizer", tiny, "--split", "train=test", "--shuffle", "--validation-docs", 3]
    call_cli("build", script, *flags, "--unit-bytes", 100, "--out", "out")
    ledgers = tokpack.ledger("out")
    assert {name: ledgers[name]["documents"] for name in ledgers} == {"train": 7, "validation": 3}
    assert tokpack.build("out/recipe.yaml", out="again")["splits"].keys() == ledgers.keys()


def test_a_relative_data_dir_is_the_callers(ids):
    write_data()
    script, _ = write_script("several files", "tokpack.builders.PackedText")
    text = Path(script).read_text().replace('f"data/', 'f"{self.config.data_dir}/')
    Path(script).write_text(text)
    Path("data").mkdir()
    for n in range(5):
        Path(f"data/{n}.jsonl.gz").write_bytes(gzip.compress(b'{"text": "7"}'))
    assert ids(script, data_dir="data") == [[7]] * 5


@pytest.mark.datasets3
def test_stock_load_dataset_runs_such_a_script(tiny):
    write_data()
    script, config = write_script("named configs", "tokpack.builders.PackedText")
    options = config | {"tokenizer": tiny, "seq_len": 8}
    expected = rows_of(tokpack.load_dataset(script, **options))
    for streaming in (False, True):
        found = datasets.load_dataset(
            script, trust_remote_code=True, streaming=streaming, **options
        )
        assert rows_of(found) == expected


def test_no_other_thread_tokenizes_while_a_script_downloads(ids, monkeypatch):
    """`datasets` rewrites the environment then, and a backend that reads it meanwhile can crash."""
    threads, encode = set(), Tokenizer.encode

    def watched(*args, **kwargs):
        threads.add(threading.current_thread())
        return encode(*args, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", watched)
    write_data()
    ids(write_script("several files", "tokpack.builders.PackedText")[0])
    assert threads == {threading.current_thread()}
