"""A loading script gives packed rows once its base class is changed."""

import gzip
import json
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedChat, PackedText
from tokpack.tokenizing.loading import load_tokenizer

from support import (
    EOS,
    SMOL,
    call_cli,
    counting_documents,
    flat,
    folder_files,
    folder_rows,
    run_python,
    words,
    write_jsonl,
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


@pytest.fixture
def ids(tiny):
    """The documents of a builder's train split."""

    def ids(builder, **options):
        options = {"tokenizer": tiny, "packing": "none", "short_rows": "keep"} | options
        return [row["input_ids"][:-1] for row in tokpack.load_dataset(builder, **options)["train"]]

    return ids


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


class Shards(PackedText):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"shards": list(range(8)), "count": 20})]

    def _generate_examples(self, shards, count):
        with Path("workers").joinpath(str(os.getpid())).open("a"):
            yield from ((n, {"text": f"{shard} {n}"}) for shard in shards for n in range(count))


def test_lists_in_gen_kwargs_are_shared_out_among_workers(tiny, monkeypatch):
    Path("workers").mkdir()
    options = {"tokenizer": tiny, "seq_len": 9, "unit_bytes": 100}
    shards = tokpack.build(Shards, out="out", workers=2, **options)["splits"]["train"]["shards"]
    assert len(shards) > 4 and len(list(Path("workers").iterdir())) > 1
    tokens = [token for row in folder_rows("out") for token in row["input_ids"] if token != EOS]
    assert tokens == [token for shard in range(8) for n in range(20) for token in (shard, n)]
    tokpack.build(Shards, out="alone", workers=1, **options)
    assert folder_files("alone/data") == folder_files("out/data")
    stream = tokpack.load_dataset(Shards, split="train", streaming=True, **options)
    assert stream.num_shards == len(shards) and list(stream) == folder_rows("out")


def test_a_scripts_stream_pickles_and_spawned_workers_build_it(tiny, monkeypatch):
    write_data()
    script, config = write_script("named configs", "tokpack.builders.PackedText")
    options = config | {"tokenizer": tiny, "seq_len": 8, "unit_bytes": 200}
    stream = tokpack.load_dataset(script, split="train", streaming=True, **options)
    monkeypatch.setattr("tokpack.engines.local._START_METHOD", "spawn")
    tokpack.build(script, out="out", workers=2, **options)
    assert list(pickle.loads(pickle.dumps(stream))) == folder_rows("out") and stream.num_shards > 1


def builder_of(gen_kwargs, generate, base=PackedText, hook="_generate_examples", **members):
    def splits(self, dl_manager):
        return [datasets.SplitGenerator("train", gen_kwargs)]

    return type("Mine", (base,), {"_split_generators": splits, hook: generate, **members})


@pytest.mark.parametrize("unit_bytes", [10, 2**20])
@pytest.mark.parametrize(
    "gen_kwargs, generate",
    [
        ({"pair": [1, 2]}, lambda self, pair: enumerate([f"{pair[0]} {pair[1]}"] * 30)),
        ({"labels": ["a", "b"]}, lambda self, labels: enumerate(["1 2"] * 30)),
        (
            {"out": [3, 4]},
            lambda self, out: enumerate(t for t in ["1 2", "3", "4"] * 30 if int(t[0]) not in out),
        ),
        ({"a": [1], "b": [2, 0]}, lambda self, a, b: enumerate([f"{a[0]} {b[0]}"] * 30)),
    ],
)
def test_a_list_that_is_no_list_of_shards_is_given_whole(ids, gen_kwargs, generate, unit_bytes):
    assert ids(builder_of(gen_kwargs, generate), unit_bytes=unit_bytes) == [[1, 2]] * 30


def test_an_example_that_is_changed_after_it_was_yielded_keeps_its_value():
    def generate(self):
        example = {"messages": []}
        for number in range(3):
            example["messages"].append({"role": "user", "content": "More"})
            example["messages"].append({"role": "assistant", "content": str(number)})
            yield number, example

    options = {"tokenizer": SMOL, "packing": "none", "split": "train"}
    rows = tokpack.load_dataset(builder_of({}, generate, PackedChat), **options)
    lengths = [len(ids) for ids in rows["input_ids"]]
    assert lengths[0] < lengths[1] < lengths[2]


def test_the_features_describe_the_examples(ids):
    def generate(self):
        for number, label in enumerate(self.info.features["label"].names):
            yield number, {"text": number, "label": label}

    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["a", "b"])}
    info = datasets.DatasetInfo(features=datasets.Features(features))
    assert ids(builder_of({}, generate, _info=lambda self: info), filters="label==1") == [[1]]


def test_a_script_of_tables_is_packed_too(ids):
    def generate(self, firsts):
        yield from ((n, pa.table({"text": [str(n), str(n + 1)]})) for n in firsts)

    assert ids(builder_of({"firsts": [1, 3]}, generate, hook="_generate_tables")) == [
        [1],
        [2],
        [3],
        [4],
    ]


class OnlySplits(PackedText):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"files": dl_manager.download(["a.jsonl"])})]


class OnlyExamples(PackedText):
    def _generate_examples(self, files):
        for path in files:
            yield from enumerate(map(json.loads, Path(path).read_text().splitlines()))


class OnlyDocuments(PackedText):
    def documents(self, path):
        yield from map(json.loads, Path(path).read_text().splitlines())


class SplitsAndDocuments(OnlySplits, OnlyDocuments):
    pass


class ThroughSuper(PackedText):
    def _split_generators(self, dl_manager):
        return super()._split_generators(dl_manager)

    def _generate_examples(self, **gen_kwargs):
        yield from super()._generate_examples(**gen_kwargs)


class FromTheConfig(OnlyExamples):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"files": self.config.data_files["train"]})]


@pytest.mark.parametrize(
    "builder, files",
    [(builder, None) for builder in (OnlySplits, SplitsAndDocuments)]
    + [
        (builder, "a.jsonl")
        for builder in (OnlyExamples, OnlyDocuments, ThroughSuper, FromTheConfig)
    ],
)
def test_every_choice_of_hooks_gives_the_same_rows_and_ledger(tiny, builder, files):
    write_jsonl("a.jsonl", ["1 2", "", None, "3"])
    options = {"tokenizer": tiny, "seq_len": 4, "split": "train"}
    stock = tokpack.load_dataset("packed_text", data_files="a.jsonl", **options)
    rows = tokpack.load_dataset(builder, data_files=files, **options)
    assert rows.to_list() == stock.to_list() and tokpack.ledger(rows) == tokpack.ledger(stock)


def test_an_existing_builder_is_packed_by_a_second_base(ids):
    plain = builder_of({}, lambda self: enumerate(["1"]), datasets.GeneratorBasedBuilder)
    assert ids(type("Packed", (plain, PackedText), {})) == [[1]]
    with pytest.raises(TokpackError, match="put Mine before the tokpack builder"):
        type("Packed", (PackedText, plain), {})


def test_the_mixing_options_work_on_a_scripts_splits(tiny):
    write_data()
    script, _ = write_script("several files", "tokpack.builders.PackedText")
    flags = ["--tokenizer", tiny, "--split", "train=test", "--shuffle", "--validation-docs", 3]
    call_cli("build", script, *flags, "--unit-bytes", 100, "--out", "out")
    ledgers = tokpack.ledger("out")
    assert {name: ledgers[name]["documents"] for name in ledgers} == {"train": 7, "validation": 3}
    assert tokpack.build("out/recipe.yaml", out="again")["splits"].keys() == ledgers.keys()


def test_a_passing_failure_does_not_change_the_units(ids):
    def generate(self, shards):
        if shards == [0]:
            raise ConnectionError("The server is busy")
        yield from enumerate(f"{shard} 1" for shard in shards for _ in range(9))

    with pytest.raises(TokpackError, match="The server is busy"):
        ids(builder_of({"shards": [0, 1]}, generate), unit_bytes=10)


def test_copies_that_one_call_removes_across_its_shards_stay_removed(ids):
    def generate(self, shards):
        yield from enumerate(
            dict.fromkeys(str(n) for shard in shards for n in range(shard, shard + 9))
        )

    assert ids(builder_of({"shards": [0, 5, 10]}, generate), unit_bytes=20) == [
        [n] for n in range(19)
    ]


def test_a_set_that_one_split_fills_for_another_is_refused(tiny):
    class Held(PackedText):
        def _split_generators(self, dl_manager):
            self.held = set()
            return [datasets.SplitGenerator(name, {"name": name}) for name in ("test", "train")]

        def _generate_examples(self, name):
            self.held.update("1" * (name == "test"))
            yield from enumerate("1" if name == "test" else sorted({"1", "2"} - self.held))

    with pytest.raises(TokpackError, match="fills a set that outlives the call"):
        tokpack.build(Held, tokenizer=tiny, out="out", workers=2)


def test_a_relative_data_dir_is_the_callers(ids):
    write_data()
    script, _ = write_script("several files", "tokpack.builders.PackedText")
    text = Path(script).read_text().replace('f"data/', 'f"{self.config.data_dir}/')
    Path(script).write_text(text)
    Path("data").mkdir()
    for n in range(5):
        Path(f"data/{n}.jsonl.gz").write_bytes(gzip.compress(b'{"text": "7"}'))
    assert ids(script, data_dir="data") == [[7]] * 5


def test_a_set_of_texts_seen_that_outlives_a_call_is_refused(ids):
    seen = set()

    def generate(self, shards):
        for text in (text for text in "123" if text not in seen):
            seen.add(text)
            yield text, {"text": text}

    with pytest.raises(TokpackError, match=r"_generate_examples\(\) gave other documents"):
        ids(builder_of({"shards": [0, 1]}, generate))


@pytest.mark.parametrize(
    "builder, options, message",
    [
        (builder_of({"path": 1}, lambda self, file: ()), {}, "are 'path', which do not fit"),
        (builder_of({}, lambda self: ["1"]), {}, "Yield pairs"),
        (OnlyExamples, {}, "gets the list `files` if there are data_files"),
        (
            builder_of({}, lambda self: ()),
            {"data_files": "b.jsonl"},
            "would not read those of data_files",
        ),
        (builder_of({}, lambda self: ()), {"data_dir": "."}, "would not read those of data_dir"),
        (
            builder_of({}, None, datasets.GeneratorBasedBuilder, _info=datasets.DatasetInfo),
            {},
            "extends none",
        ),
        (OnlySplits, {}, "OnlySplits cannot find its input.*a.jsonl"),
        (type("Mine", (PackedText,), {"_split_generators": lambda *_: None}), {}, "Return a list"),
        (dict, {}, "is no builder's name, script or class"),
    ],
)
def test_mistakes_are_named(ids, builder, options, message):
    write_jsonl("b.jsonl", ["1"])
    with pytest.raises(TokpackError, match=message):
        ids(builder, **options)


NOTEBOOK = """
import datasets, tokpack

class Texts:
    def _info(self):
        return datasets.DatasetInfo()

    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"shards": ["1", "2"]})]

    def _generate_examples(self, shards):
        yield from ((text, {"text": text}) for text in shards)

class Plain(Texts, datasets.GeneratorBasedBuilder): pass
class Packed(Texts, tokpack.builders.PackedText): pass

options = dict(tokenizer=TINY, seq_len=4, unit_bytes=1, short_rows="keep")
print(tokpack.load_dataset(Plain, split="train")[:]["text"])
print(tokpack.load_dataset(Packed, split="train", num_proc=2, **options)[:]["input_ids"])
print(tokpack.build(Packed, out="out", workers=2, **options)["python_only"])
"""


def test_a_class_that_has_no_file_is_loaded_and_built(tiny):
    load_tokenizer(tiny)
    printed = run_python("-c", NOTEBOOK.replace("TINY", repr(tiny))).stdout.splitlines()
    assert printed == ["['1', '2']", "[[1, 99], [2, 99]]", "['builder']"]
    assert [row["input_ids"] for row in folder_rows("out")] == [[1, EOS], [2, EOS]]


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
