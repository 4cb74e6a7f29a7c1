"""A folder or a glob as input: its splits, its links, and the files that are no data."""

import os
import re
from pathlib import Path

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokpack
from tokpack import TokpackError
from tokpack.sources.folder_splits import splits_by_name
from tokpack.sources.inputs import InputOptions

from support import EOS, call_cli, folder_rows, write_jsonl

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)) * 3


def write_files(*names):
    for name in names:
        write_jsonl(f"corpus/{name}", [name])


def splits_of(data_files, **options):
    splits = InputOptions(data_files=data_files, **options).find().splits
    return {
        split: [os.path.relpath(source.label, "corpus") for source in sources]
        for split, sources in splits.items()
    }


@pytest.mark.parametrize(
    "splits",
    [
        {"train": ["train.jsonl"], "validation": ["validation.jsonl"], "test": ["test.jsonl"]},
        {"train": ["c4-train.0.json", "c4-train.1.json"], "validation": ["wiki.valid.jsonl"]},
        {"train": ["train/a.jsonl", "train/test_1.jsonl"], "test": ["en/eval/b.jsonl"]},
        {
            "train": ["data/train-00000-of-00001.jsonl"],
            "extra": ["data/extra-00000-of-00001.jsonl"],
        },
    ],
)
def test_a_folder_has_the_splits_that_its_names_stand_for(splits, caplog):
    write_files(*(name for names in splits.values() for name in names))
    assert splits_of("corpus") == splits_of(Path("corpus").absolute()) == splits
    assert splits_of(f"file://{Path('corpus').absolute()}/") == splits and not caplog.text


def test_every_way_to_give_a_folder_keeps_its_test_split_out_of_train(tiny):
    for number, split in enumerate(["train", "validation", "test"]):
        write_jsonl(f"corpus/{split}/a.jsonl", [str(number)])
    Path("corpus/README.md").write_text("About")
    Path("rows.yaml").write_text("builder: packed_text\ndata_files: corpus\n")
    options = {"tokenizer": tiny, "short_rows": "keep"}
    expected = {"train": [0, EOS], "validation": [1, EOS], "test": [2, EOS]}
    for source in ({"data_dir": "corpus"}, {"data_files": "corpus"}, {"mix": {"a": "corpus"}}):
        for streaming in (False, True):
            splits = tokpack.load_dataset("packed_text", streaming=streaming, **source, **options)
            assert {
                name: next(iter(rows))["input_ids"] for name, rows in splits.items()
            } == expected
    call_cli("build", "packed_text", "corpus", "--tokenizer", tiny, "--short-rows=keep", "--out=a")
    tokpack.build("rows.yaml", out="b", **options)
    tokpack.build("b/recipe.yaml", out="c")
    for out in "abc":
        assert {split: folder_rows(out, split)[0]["input_ids"] for split in expected} == expected
    tokpack.verify("a", against="corpus")
    tokpack.build("rows.yaml", out="d", splits={"train": "test"}, **options)
    assert list(tokpack.build("d/recipe.yaml", out="e")["splits"]) == ["train"]
    assert folder_rows("e")[0]["input_ids"] == expected["test"]


@pytest.mark.parametrize(
    "names, warned",
    [
        (["a.jsonl", "test.jsonl", "train.jsonl"], ["test.jsonl"]),
        (["test.jsonl", "validation.jsonl"], ["test.jsonl", "validation.jsonl"]),
        (["Test.jsonl", "Train.jsonl"], ["Test.jsonl"]),
        (["dev/a.jsonl", "train.jsonl"], ["dev/a.jsonl"]),
        (["train.jsonl", "train_test.jsonl"], ["train_test.jsonl"]),
        (["contest.jsonl", "latest/a.jsonl", "train.jsonl"], []),
    ],
)
def test_any_other_folder_is_train_and_its_test_files_are_named(names, warned, caplog):
    write_files(*names)
    assert splits_of("corpus") == {"train": names}
    assert re.findall(r"'([^']*\.jsonl)'", caplog.text) == warned


def test_a_glob_a_list_a_dict_and_text_mean_what_they_say(caplog):
    write_files(*(names := ["test/a.txt", "train/a.txt"]))
    for source in ("corpus/*", "corpus/**/*.txt", ["corpus"], {"train": "corpus"}):
        assert splits_of(source) == {"train": names}
    assert splits_of("corpus", input_format="text") == {"train": names} and not caplog.text


WORDS = st.sampled_from(["train", "training", "test", "eval", "dev", "val", "a", "tests", "Train"])
STEPS = st.builds("".join, st.tuples(WORDS, st.sampled_from(["", "-", "_", "7", " ", "x"]), WORDS))
PATHS = st.builds("/".join, st.lists(WORDS | STEPS, min_size=1, max_size=2)).map("{}.txt".format)


@settings(max_examples=60)
@given(st.lists(PATHS, max_size=2, unique=True), st.sampled_from(["train.txt", "train/a.txt"]))
def test_the_rule_for_names_is_that_of_datasets(tmp_path_factory, names, first):
    folder, names = tmp_path_factory.mktemp("named"), sorted({first, *names})
    for name in names:
        write_jsonl(folder / name, ["a"])
    patterns = datasets.data_files.get_data_patterns(str(folder))
    found = datasets.data_files.DataFilesDict.from_patterns(patterns, str(folder))
    theirs = {
        str(split): sorted({os.path.relpath(path, folder) for path in paths})
        for split, paths in found.items()
    }
    is_whole = "train" in theirs and sorted(sum(theirs.values(), [])) == names  # noqa: RUF017
    assert splits_by_name(names) == (theirs if is_whole else None)


@pytest.mark.parametrize("source", ["corpus", "corpus/*", "corpus/*/*.jsonl", "corpus/**/*.jsonl"])
@pytest.mark.parametrize(
    "links",
    [
        {"latest": "v2"},
        {"data": ".", "more": "."},
        {"v2/0.jsonl": "a.jsonl"},
        {"v2/up": "..", "one": "v2", "two": "one"},
    ],
)
def test_a_file_that_is_reached_twice_is_read_once(source, links):
    write_files("v2/a.jsonl", "v2/b.jsonl")
    for link, target in links.items():
        Path("corpus", link).symlink_to(target)
    assert splits_of(source) == {"train": ["v2/a.jsonl", "v2/b.jsonl"]}


@pytest.mark.parametrize("source", ["corpus", "corpus/*", "corpus/*/*.jsonl", "corpus/**/*.jsonl"])
def test_a_linked_folder_is_not_passed_over(read, source):
    write_jsonl("corpus/a/1.jsonl", ["here"])
    write_jsonl("elsewhere/1.jsonl", ["there"])
    Path("corpus/b").symlink_to("../elsewhere")
    Path("corpus/c").symlink_to("../elsewhere")
    assert read(source) == ["here", "there"]
    assert read([source, source]) == ["here", "there"] * 2


@pytest.mark.parametrize(
    "options", [{}, {"encoding": "cp1252"}, {"encoding": "latin-1"}, {"doc_separator": "\n"}]
)
@pytest.mark.parametrize("data", [PNG, b"\x7fELF" + bytes(900) + b"main"], ids=["png", "program"])
def test_a_binary_file_is_called_that_and_can_be_skipped(read, options, data):
    Path("tree").mkdir()
    Path("tree/a.py").write_text("pass")
    Path("tree/logo").write_bytes(data)
    with pytest.raises(
        TokpackError, match=r'(?s)logo is binary data.*on_bad_record="skip"'
    ) as error:
        read("tree", input_format="text", **options)
    assert "cp1252" not in str(error.value)
    assert read("tree", input_format="text", on_bad_record="skip", **options) == ["pass"]


def test_the_advice_for_a_readme_that_is_left_out_works(read, caplog):
    Path("tree").mkdir()
    Path("tree/a.py").write_text("pass")
    Path("tree/README.md").write_text("About")
    assert read("tree", input_format="text") == ["pass"]
    assert "give their paths beside the folder's." in caplog.text
    assert read(["tree", "tree/README.md"], input_format="text") == ["pass", "About"]


def test_the_names_of_links_count_for_the_splits(caplog):
    write_files("train.jsonl", "dev.jsonl")
    Path("corpus/test.jsonl").symlink_to("dev.jsonl")
    assert list(splits_of("corpus")) == ["train", "validation", "test"]
    Path("corpus/dev.jsonl").rename("corpus/raw.jsonl")
    Path("corpus/dev.jsonl").symlink_to("raw.jsonl")
    assert splits_of("corpus") == {"train": ["raw.jsonl", "train.jsonl"]}
    assert "train holds 'dev.jsonl', 'test.jsonl'" in caplog.text


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["validation=more.jsonl"], {"train": 1, "test": 2, "validation": 3}),
        (["train=train", "validation=test"], {"train": 1, "validation": 2}),
    ],
)
def test_the_flag_for_splits_adds_to_a_folders_or_chooses_among_them(tiny, flags, expected):
    for number, name in enumerate(["corpus/train", "corpus/test", "more"], 1):
        write_jsonl(f"{name}.jsonl", ["1"] * number)
    flags = [f"--split={flag}" for flag in flags]
    call_cli("build", "packed_text", "corpus", *flags, "--tokenizer", tiny, "--out=out")
    assert {name: ledger["documents"] for name, ledger in tokpack.ledger("out").items()} == expected
