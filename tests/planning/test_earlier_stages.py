"""An earlier stage is known exactly, or following it is an error."""

import json
import os
import shutil
from pathlib import Path

import pytest
from mixing.mixed import pieces, write_part
from planning.staged import WHOLE, documents_in

import tokpack
from tokpack import TokpackError

from pins import pinned_2
from support import GPT2, flat, folder_rows, words, write_jsonl


def test_a_change_in_an_earlier_stage_changes_this_one(build, tiny):
    path = write_part(0, [4] * 100)
    build("main", data_files=path, total_tokens=320)
    build("anneal", data_files=path, after="main")
    tokpack.load_dataset("packed_text", data_files=path, tokenizer=tiny, after="main", **WHOLE)
    build("main", data_files=path, total_tokens=320, seed=1, overwrite=True)
    with pytest.raises(TokpackError, match="holds another recipe: it differs in after"):
        build("anneal", data_files=path, after="main")
    with pytest.raises(TokpackError, match="anneal.* a stage before it has changed"):
        build("last", data_files=path, after="anneal")
    rows = tokpack.load_dataset(
        "packed_text", data_files=path, tokenizer=tiny, after="main", **WHOLE
    )
    assert not {tuple(ids[:-1]) for ids in pieces(rows["train"])} & set(documents_in("main"))


SCRIPT = """
from pathlib import Path
from tokpack.builders import PackedText

class Mine(PackedText):
    def documents(self, path):
        yield from Path("own.txt").read_text().splitlines()
"""


def test_a_stage_of_a_script_is_known_while_it_gives_the_same_documents(build, tiny):
    Path("mine.py").write_text(SCRIPT)
    Path("own.txt").write_text("1\n2\n")
    tokpack.build("mine.py", tokenizer=tiny, out="main")
    build("next", data_files=write_jsonl("a.jsonl", "123"), after="main")
    assert set(documents_in("next")) == {(3,)}
    Path("own.txt").write_text("1\n3\n")
    with pytest.raises(TokpackError, match="Cannot follow the stage main.*differs from the rows"):
        build("other", data_files="a.jsonl", after="main")


def rewrite(old, new):
    Path("part0.jsonl").write_text(Path("part0.jsonl").read_text().replace(old, new))


def with_old_time(change):
    before = Path("part0.jsonl").stat()
    change()
    os.utime("part0.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("part0.jsonl").unlink(), "No file matches .*part0.jsonl"),
        (lambda: rewrite("7 7", "7"), "Its input part0.jsonl has changed"),
        (lambda: rewrite("7 7", "7 8"), "differs from the rows"),
        (lambda: with_old_time(lambda: rewrite("7 7", "7  ")), "no longer gives the documents"),
        (
            lambda: Path("main/recipe.yaml").write_text(
                Path("main/recipe.yaml").read_text() + "seed: 1\n"
            ),
            "Its recipe.yaml",
        ),
        (lambda: Path("main/recipe.yaml").unlink(), "recipe.yaml"),
        (lambda: shutil.rmtree("main"), "no folder or file"),
        (lambda: tokpack.build("synthetic", out="main", overwrite=True), "a build of synthetic"),
        (
            lambda: tokpack.build(
                "packed_text", "part0.jsonl", tokenizer=GPT2, out="main", overwrite=True
            ),
            "Its tokenizer, .*gpt2, differs",
        ),
    ],
)
def test_a_stage_that_cannot_be_known_exactly_is_an_error(build, tiny, change, message):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=99)
    change()
    keys = {"data_files": write_part(1, [1]), "tokenizer": tiny}
    Path("next.yaml").write_text("builder: packed_text\nafter: main\n")
    with pytest.raises(
        TokpackError, match=f"next.yaml, line 2: Cannot follow the stage .*main.*{message}"
    ):
        tokpack.build("next.yaml", out="next", **keys)
    assert not Path("next").exists()


def test_rows_cached_after_a_recipe_file_do_not_hide_that_its_folder_is_stale(build, tiny):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    rewrite("7 7", "7 8")
    options = {"data_files": "part0.jsonl", "tokenizer": tiny}
    tokpack.load_dataset("packed_text", after="main/recipe.yaml", **options)
    with pytest.raises(TokpackError, match="differs from the rows"):
        tokpack.load_dataset("packed_text", after="main", **options)


def test_input_that_was_only_copied_is_still_known(build):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    os.utime("part0.jsonl", (5, 5))
    build("next", data_files="part0.jsonl", after="main")
    assert len(documents_in("main") + documents_in("next")) == 30


def test_a_circle_is_an_error_and_many_paths_to_a_stage_are_not(build, tiny):
    def write(name, *after):
        keys = {"builder": "packed_text", "tokenizer": tiny, "data_files": path, "total_tokens": 4}
        Path(f"{name}.yaml").write_text(json.dumps(keys | {"after": [f"{a}.yaml" for a in after]}))

    path = write_part(0, [0] * 30)
    for number in range(16):
        write(number, *range(number))
    assert tokpack.stats("15.yaml")["train"]["text_tokens"] == 3
    write(0, 2)
    with pytest.raises(
        TokpackError, match="The stages go in a circle: .*0.yaml comes before itself"
    ):
        tokpack.stats("1.yaml")
    build("main", data_files=path, total_tokens=8)
    with pytest.raises(TokpackError, match="main holds an earlier stage"):
        build("main", data_files=path, after="main", overwrite=True)


@pytest.mark.parametrize("name", ["mix", "decontaminated"])
def test_a_stage_follows_a_folder_of_the_second_release(name):
    pinned_2.copy_pins()
    folder = Path("release-2", name)
    tokenizer, texts = "release-1/tokenizer", "release-1/input/texts.jsonl"
    rows = {s: flat(pieces(folder_rows(folder, s))) for s in tokpack.ledger(folder)}
    spelled = {split: f" {words(ids)} " for split, ids in rows.items()}
    everything = {
        "tokenizer": tokenizer,
        "seq_len": 4096,
        "packing": "none",
        "short_rows": "keep",
        "min_tokens": 20,
    }
    tokpack.build("packed_text", texts, out="all", **everything)
    tokpack.build("packed_text", texts, out="next", after=folder, **everything)
    unused = [
        ids
        for ids in pieces(folder_rows("all"))
        if not any(f" {words(ids)} " in s for s in spelled.values())
    ]
    assert pieces(folder_rows("next")) == unused and 0 < len(unused) < len(folder_rows("all"))
