"""A folder with no manifests is planned again once and exactly, or following it is an error."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
from mixing.mixed import pieces, write_part
from planning.staged import WHOLE, documents_in, stop_after, without_manifests

import tokpack
from tokpack import TokpackError

from pins import pinned_2, pinned_3
from support import GPT2, flat, folder_files, folder_rows, words, write_jsonl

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
    without_manifests("main")
    shutil.copytree("main", "copy")
    build("next", data_files=write_jsonl("a.jsonl", "123"), after="main")
    assert set(documents_in("next")) == {(3,)}
    Path("own.txt").write_text("1\n3\n")
    with pytest.raises(TokpackError, match="Cannot follow the stage copy.*differs from the rows"):
        build("other", data_files="a.jsonl", after="copy")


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
        (lambda: with_old_time(lambda: rewrite("7 7", "7  ")), "differs from the rows"),
        (
            lambda: Path("main/recipe.yaml").write_text(
                Path("main/recipe.yaml").read_text() + "seed: 1\n"
            ),
            "Its recipe.yaml",
        ),
        (lambda: Path("main/recipe.yaml").unlink(), "recipe.yaml"),
        (lambda: shutil.rmtree("main"), "There is no folder main"),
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
    without_manifests("main")
    change()
    keys = {"data_files": write_part(1, [1]), "tokenizer": tiny}
    Path("next.yaml").write_text("builder: packed_text\nafter: main\n")
    with pytest.raises(
        TokpackError, match=f"next.yaml, line 2: Cannot follow the stage .*main.*{message}"
    ):
        tokpack.build("next.yaml", out="next", **keys)
    assert not Path("next").exists()


def test_input_that_was_only_copied_is_still_known(build):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    without_manifests("main")
    os.utime("part0.jsonl", (5, 5))
    build("next", data_files="part0.jsonl", after="main")
    assert len(documents_in("main") + documents_in("next")) == 30


@pytest.mark.parametrize("name", ["release-2/mix", "release-3/decontaminated"])
def test_a_stage_follows_a_folder_of_an_earlier_release(name):
    pinned_2.copy_pins()
    folder = Path(name)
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
    tokpack.build(
        "packed_text", texts, out="next", after=folder, dedup=False, decontaminate=[], **everything
    )
    unused = [
        ids
        for ids in pieces(folder_rows("all"))
        if not any(f" {words(ids)} " in s for s in spelled.values())
    ]
    assert pieces(folder_rows("next")) == unused and 0 < len(unused) < len(folder_rows("all"))


def test_a_folder_of_the_rule_of_shared_tokens_verifies_but_is_not_followed():
    pinned_2.copy_pins()
    folder = "release-2/decontaminated"
    assert tokpack.verify(folder)
    with pytest.raises(TokpackError, match="by shared tokens.*build it again with overwrite=True"):
        tokpack.build("packed_text", pinned_2.TEXTS, out="next", after=folder, decontaminate=[])


def test_a_stage_inherits_the_evaluation_file_of_the_third_releases_folder_and_skips_more():
    pinned_2.copy_pins()
    before = tokpack.ledger(folder := "release-3/decontaminated")["train"]["skipped_by_reason"]
    files = [pinned_2.TEXTS, pinned_3.QUOTING]
    ledger = tokpack.build("packed_text", files, out="next", after=folder)["splits"]["train"][
        "ledger"
    ]
    assert ledger["skipped_by_reason"]["contaminated"] == before["contaminated"] + 1


@pytest.mark.parametrize("is_writable", [True, False])
def test_the_third_releases_run_is_planned_once_and_branched_at_its_stored_state(
    monkeypatch, caplog, is_writable
):
    pinned_2.copy_pins()
    before, anneal = folder_files("release-3"), pinned_3.ANNEAL
    monkeypatch.setattr("tokpack.planning.migration.os.access", lambda *_: is_writable)
    caplog.set_level("INFO", "tokpack")
    taken, state = stop_after(anneal, 5)
    texts = shutil.copy(pinned_2.TEXTS, "texts.jsonl")
    options = {"after": anneal, "token_cache": "cache", "workers": 1}
    tokpack.build("packed_text", texts, out="whole", **options)
    assert caplog.text.count("Planning the earlier stage") == 2
    shutil.rmtree("release-1"), shutil.rmtree("release-2")
    if is_writable:
        shutil.rmtree("cache")
    tokpack.build("packed_text", texts, out="branch", after_state=state, **options)
    assert caplog.text.count("Planning the earlier stage") == 2
    tokens = {name: len(flat(pieces(folder_rows(name)))) for name in ("whole", "branch", anneal)}
    assert 0 < tokens["branch"] - tokens["whole"] <= tokens[anneal] - len(flat(pieces(taken)))
    after = folder_files("release-3")
    assert {name: after[name] for name in before} == before and (after != before) == is_writable
    assert tokpack.verify(anneal)


def test_a_stage_of_reduced_ids_whose_input_was_touched_is_migrated(build, tiny):
    path = write_part(0, [4] * 30)
    tokpack.select_vocab(path, size=50, tokenizer=tiny).save("vocab")
    build("main", data_files=path, total_tokens=80, reduce_vocab="vocab")
    without_manifests("main")
    os.utime(path, (5, 5))
    build("next", data_files=path, after="main")
    assert documents_in("next").total() == 20


def test_the_recipe_file_of_a_stage_that_forgot_an_option_says_why_its_rows_differ(build):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80, dedup=True)
    build("next", data_files="part0.jsonl", after="main", total_tokens=80, dedup=False)
    without_manifests("next")
    file = Path("next/recipe.yaml")
    file.write_text(file.read_text().replace("dedup: false\n", ""))
    with pytest.raises(TokpackError, match="a stage inherited no option then"):
        tokpack.build(file, out="again")
    assert build("last", data_files="part0.jsonl", after="next")["recipe"]["dedup"]
    assert list(sum(map(documents_in, ["main", "next", "last"]), Counter()).values()) == [1] * 30


@pytest.mark.parametrize("was_built", [True, False])
def test_a_stage_that_followed_a_recipe_file_with_no_pin_still_finds_it(build, tiny, was_built):
    keys = {"builder": "packed_text", "data_files": write_part(0, [4] * 30), "tokenizer": tiny}
    keys |= {"total_tokens": 50} | WHOLE
    Path("main.yaml").write_text(json.dumps(keys))
    pin = tokpack.build("main.yaml", out="main")["fingerprint"]
    first = documents_in("main")
    Path("main.yaml").write_text(json.dumps(keys | {"fingerprint": pin}))
    build("next", data_files="part0.jsonl", after="main.yaml", total_tokens=50)
    Path("main.yaml").write_text(json.dumps(keys))
    without_manifests("next"), without_manifests("main")
    if not was_built:
        shutil.rmtree("main")
    build("third", data_files="part0.jsonl", after="next", total_tokens=25)
    build("last", data_files="part0.jsonl", after="third")
    assert list(sum(map(documents_in, ["next", "third", "last"]), first).values()) == [1] * 30
