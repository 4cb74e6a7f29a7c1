"""Token files take little more room than their size, and no stop costs a finished unit."""

import itertools
import multiprocessing
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import tokpack
from tokpack import TokpackError
from tokpack.formats.joining import take_apart
from tokpack.output import writing
from tokpack.storage.folder import CountedFile, Folder

from support import folder_files, write_jsonl

# Megatron's files are nanoGPT's and an index.
FORMATS = {"megatron": {}, "llmc": {"shard_tokens": 7}}
STEPS = [(Folder, "move"), (Folder, "remove"), (CountedFile, "write_all"), (os, "truncate")]


@pytest.fixture
def built(monkeypatch):
    """The units that were built."""
    found, build_unit = [], writing._UnitWriter.__call__
    monkeypatch.setattr(
        writing._UnitWriter, "__call__", lambda *a: found.append(a[-1]) or build_unit(*a)
    )
    return found


@pytest.fixture(params=FORMATS)
def build(request, tiny):
    path = write_jsonl("a.jsonl", ["1 2 3", "4 " * 12, "5 6", "7 8 9"])
    options = {"tokenizer": tiny, "unit_bytes": 15, "workers": 1, "validation_docs": 1}
    options |= {"format": request.param, **FORMATS[request.param]}
    return lambda out: tokpack.build("packed_text", path, out=out, **options)


def before_each_step(patch, call):
    def noted(method):
        return lambda *given: (call(), method(*given))[1]

    for owner, name in STEPS:
        patch.setattr(owner, name, noted(getattr(owner, name)))


def is_killed(steps, work):
    """No handler runs, and nothing that Python still buffers is written."""
    left = iter(range(steps, 0, -1))

    def run():
        before_each_step(
            pytest.MonkeyPatch(), lambda: next(left, 0) or os.kill(os.getpid(), signal.SIGKILL)
        )
        work()

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def finished(out):
    return len(list(Path(out).glob(".tokpack/*/*-0*.json")))


def test_a_kill_at_any_step_costs_no_finished_unit(build, built):
    build("clean")
    units = len(built)
    for steps in itertools.count():
        if not is_killed(steps, lambda: build("out")):
            break
        done = units if Path("out/provenance.json").exists() else finished("out")
        built.clear()
        build("out")
        assert folder_files("out") == folder_files("clean") and len(built) == units - done
        shutil.rmtree("out")
    assert steps > 20


@pytest.fixture
def stopped(build, monkeypatch):
    """A build whose files are joined, and not yet published."""
    build("clean")
    with monkeypatch.context() as patch, suppress(ZeroDivisionError):
        patch.setattr("tokpack.output.publishing._review", lambda *_: 1 / 0)
        build("stopped")


def test_a_kill_while_a_rerun_takes_the_files_apart_costs_none_either(build, stopped, built):
    for steps in itertools.count():
        shutil.copytree("stopped", out := Path(f"out{steps}"))
        assert is_killed(steps, lambda: build(out))
        is_apart = not list(out.glob(".tokpack/*/joined"))
        built.clear()
        build(out)
        assert folder_files(out) == folder_files("clean") and not built
        if is_apart:
            break
    assert steps > 10


DAMAGES = {
    "removed": Path.unlink,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "its end": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\7"),
    "a place": lambda path: path.write_bytes(
        path.read_bytes().replace(b'bin", ', b'bin", 0, 2], ["train.bin", ')
    ),
}


def test_no_damage_to_a_half_joined_build_reaches_its_files(build, stopped):
    staged = [*Path("stopped").glob(".tokpack/*/*.rest"), *Path("stopped").rglob("*.bin")]
    assert len(staged) > 4
    for path, damage in itertools.product(staged, DAMAGES.values()):
        shutil.copytree("stopped", "out")
        damage("out" / path.relative_to("stopped"))
        build("out")
        assert folder_files("out") == folder_files("clean")
        shutil.rmtree("out")


def test_a_disk_that_fills_while_files_are_joined_loses_no_unit(build, built, monkeypatch):
    def half_written(file, chunks):
        file.write(next(iter(chunks))[:1])
        Path("/dev/full").write_text("x")

    build("clean")
    units = len(built)
    with monkeypatch.context() as patch, pytest.raises(TokpackError, match="No space left"):
        patch.setattr(CountedFile, "write_all", half_written)
        build("out")
    build("out")
    assert folder_files("out") == folder_files("clean") and len(built) == 2 * units


@pytest.mark.parametrize(
    ("format", "unit_bytes"), [*((name, 20_000) for name in FORMATS), ("megatron", 10**9)]
)
def test_a_build_needs_little_more_room_than_its_files(tiny, monkeypatch, format, unit_bytes):
    def used():
        return sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file())

    seen, path = [], write_jsonl("a.jsonl", ["1 " * 5000] * 40)
    before_each_step(monkeypatch, lambda: seen.append(used()))
    options = {"tokenizer": tiny, "unit_bytes": unit_bytes, "format": format, "workers": 1}
    tokpack.build("packed_text", path, out="out", **options)
    assert max(seen) < 1.15 * used()


def test_taking_apart_does_not_lengthen_a_file_that_was_cut(monkeypatch):
    folder, sizes = Folder.at("out"), []
    folder.write("job/joined/train.bin", b"12")
    folder.write("job/train-00001.rest", b'[["train.bin", 1000, 2]]\n')
    before_each_step(monkeypatch, lambda: sizes.extend(folder.sizes("job/joined").values()))
    take_apart(folder, "job")
    assert max(sizes) == 2
