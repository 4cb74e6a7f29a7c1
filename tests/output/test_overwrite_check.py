"""Whenever a file of the user's reaches an output folder, no build removes it."""

from pathlib import Path

import pytest

import tokpack
from tokpack import TokpackError
from tokpack.output.staging import Staging
from tokpack.storage.folder import Folder

from support import write_jsonl


@pytest.fixture
def build(tiny):
    options = {"data_files": write_jsonl("in.jsonl", ["1 2 3"]), "tokenizer": tiny, "workers": 1}
    return lambda **more: tokpack.build("packed_text", out="out", **options | more)


def put(name):
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text("mine")


def check_refused(build, name, **options):
    with pytest.raises(TokpackError, match=f"did not write: '{name}'"):
        build(**options)
    assert Path("out", name).read_text() == "mine"
    Path("out", name).unlink()


@pytest.mark.parametrize(
    ("name", "format"),
    [("data/notes.txt", "parquet"), ("tokenizer/notes.txt", "nanogpt"), ("train.bin", "nanogpt")],
)
def test_a_file_that_comes_during_the_build(build, monkeypatch, name, format):
    build()
    mark_done = Staging.mark_done
    with monkeypatch.context() as patch:
        patch.setattr(Staging, "mark_done", lambda *given: (mark_done(*given), put(name)))
        check_refused(build, name, format=format, overwrite=True)
    assert build(format=format, overwrite=True) == tokpack.verify("out")


def test_a_file_that_comes_after_a_stop_during_publishing(build, monkeypatch):
    move = Folder.move

    def stopping(folder, old, new):
        if new == "provenance.json":
            raise KeyboardInterrupt
        move(folder, old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "move", stopping)
        build()
    put("data/notes.txt")
    check_refused(build, "data/notes.txt")
    assert build() == tokpack.verify("out")


@pytest.mark.parametrize("name", [".tokpack/notes.txt", ".tokpack/recipes/a.json"])
def test_a_file_in_a_hidden_folder_of_the_same_name(build, name):
    put(name)
    check_refused(build, name, overwrite=True)


def test_a_card_in_another_encoding_loses_no_letter(build):
    build()
    Path("out/README.md").write_bytes(card := "Café".encode("cp1252"))
    with pytest.raises(TokpackError, match="README.md is not UTF-8"):
        build(overwrite=True)
    assert Path("out/README.md").read_bytes() == card
