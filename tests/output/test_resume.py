"""Whatever stops a build, running it again ends with the folder of a clean one."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import datasets
import psutil
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.storage.folder import CountedFile, Folder

from support import ROOT, folder_files, folder_rows, prose, write_jsonl

UNITS = 40
# It logs each unit that it starts, and is slow enough to be interrupted.
SCRIPT = """
import json, os, time
from tokpack.builders import PackedText

class Slow(PackedText):
    def documents(self, path):
        with open("started.log", "a") as log:
            print(os.path.basename(path), file=log)
        time.sleep(float(os.environ.get("DELAY", 0)))
        return map(json.loads, open(path))
"""
TOKENIZER = ROOT / "tests/pins/release-1/tokenizer"
OPTIONS = {"tokenizer": TOKENIZER, "unit_bytes": 1, "seq_len": 64}
FLAGS = ["--tokenizer", TOKENIZER, "--unit-bytes", "1", "--seq-len", "64", "--workers", "2"]


def build(out="out", workers=2):
    tokpack.build("slow.py", "in", out=out, workers=workers, **OPTIONS)


@pytest.fixture
def clean():
    for number in range(UNITS):
        write_jsonl(f"in/{number:02d}.jsonl", prose(20 + number))
    Path("slow.py").write_text(SCRIPT)
    build("clean", workers=1)
    return folder_files("clean")


def started():
    return [int(line[:2]) for line in Path("started.log").read_text().split()]


def finished():
    return {int(path.stem[-5:]) for path in Path("out").glob(".tokpack/*/train-*.json")}


@contextmanager
def delayed(seconds):
    """For a process that starts meanwhile, each unit takes this long."""
    Path("started.log").write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DELAY", str(seconds))
        yield


def workers_of(pid):
    """It waits until they have begun, or the build has ended."""
    process = psutil.Process(pid)
    while not started() and process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.005)
    return process.children()


def assert_gone(workers):
    def is_running(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 20
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(map(is_running, workers))


def assert_rerun_completes(clean):
    done = finished()
    with delayed(0):
        build()
    assert sorted(started()) == sorted(set(range(UNITS)) - done)
    assert folder_files("out") == clean


def test_twenty_kills_at_random_moments_redo_no_finished_unit(clean):
    rng = random.Random(0)
    for _ in range(20):
        done = finished()
        # A fork spares each round the seconds that a new Python would spend on imports.
        process = multiprocessing.get_context("fork").Process(target=build)
        with delayed(0.1):
            process.start()
        workers = workers_of(process.pid)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        assert_gone(workers)
        assert done.isdisjoint(started())
        if Path("out/provenance.json").exists():
            assert folder_files("out/data") == folder_files("clean/data")
            shutil.rmtree("out")
    assert_rerun_completes(clean)


@pytest.mark.parametrize("victim", ["Ctrl-C", "a worker", "the parent"])
def test_an_interrupted_build_stops_its_workers_and_resumes(clean, victim):
    command = [sys.executable, "-m", "tokpack", "build", "slow.py", "in", *FLAGS, "--out", "out"]
    with delayed(0.2):
        process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
    workers = workers_of(process.pid)
    while not finished():
        time.sleep(0.005)
    if victim == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        (workers[0] if victim == "a worker" else process).kill()
    _, errors = process.communicate()
    assert process.returncode and "Traceback" not in errors and len(workers) == 2
    assert ("A worker was killed" in errors) == (victim == "a worker")
    assert_gone(workers)
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset("out")
    assert_rerun_completes(clean)


def test_a_full_disk_is_named_and_the_rerun_keeps_what_was_finished(clean, monkeypatch):
    write = CountedFile.write

    def write_until_full(file, data):
        if len(finished()) == 7:
            with Path("/dev/full").open("wb", buffering=0) as full:
                full.write(data)
        return write(file, data)

    with (
        monkeypatch.context() as patch,
        pytest.raises(TokpackError, match=os.strerror(errno.ENOSPC)),
    ):
        patch.setattr(CountedFile, "write", write_until_full)
        build(workers=1)
    assert len(finished()) == 7 and not list(Path("out").rglob("*.partial"))
    assert_rerun_completes(clean)


class Crash(BaseException):
    pass


def crash_after(steps, patch):
    """Stop a build just before it moves or removes a file for the `steps`th time."""
    left = iter(range(steps))

    def counted(method):
        def step(*arguments):
            if next(left, None) is None:
                raise Crash
            return method(*arguments)

        return step

    for name in ("move", "remove"):
        patch.setattr(Folder, name, counted(getattr(Folder, name)))


@pytest.mark.parametrize("format", ["parquet", "megatron"])
@pytest.mark.parametrize("replaces", [False, True])
def test_a_crash_at_every_step_of_publishing_is_completed(tiny, monkeypatch, format, replaces):
    options = {
        "data_files": write_jsonl("a.jsonl", ["1 2", "3", "4 5 6"]),
        "tokenizer": tiny,
        "unit_bytes": 25,
        "workers": 1,
        "overwrite": replaces,
    }
    tokpack.build("packed_text", format=format, out="clean", **options)
    for steps in itertools.count():
        out = Path(f"out{steps}")
        if replaces:
            tokpack.build("packed_text", doc_eos=False, out=out, **options)
        with monkeypatch.context() as patch, suppress(Crash):
            crash_after(steps, patch)
            tokpack.build("packed_text", format=format, out=out, **options)
            break
        if (out / "provenance.json").exists():
            tokpack.verify(out)
        if (out / "data").exists():
            assert len(folder_rows(out)) == 2
        tokpack.build("packed_text", format=format, out=out, **options)
        assert folder_files(out) == folder_files("clean")
    assert steps > 10


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("change", ["input", "recipe"])
def test_a_changed_input_or_recipe_is_never_mixed_in(tiny, monkeypatch, is_finished, change):
    options = {
        "data_files": write_jsonl("a.jsonl", ["1", "2", "3"]),
        "tokenizer": tiny,
        "unit_bytes": 14,
        "workers": 1,
    }
    with monkeypatch.context() as patch, suppress(Crash):
        # A unit is finished by three moves: of its rows, its manifest and its receipt.
        crash_after(999 if is_finished else 3, patch)
        tokpack.build("packed_text", out="out", **options)
    if change == "input":
        write_jsonl("a.jsonl", ["4", "5", "6"])  # The same name and size.
    else:
        options["seq_len"] = 8
    before = folder_files("out")
    with pytest.raises(TokpackError, match="pass overwrite=True"):
        tokpack.build("packed_text", out="out", **options)
    assert folder_files("out") == before
    tokpack.build("packed_text", out="out", overwrite=True, **options)
    tokpack.build("packed_text", out="clean", **options)
    assert folder_files("out") == folder_files("clean")


def test_input_that_changes_during_a_build_is_refused(tiny):
    def touch(batch):
        os.utime("a.jsonl", (1, 1))
        return {}

    with pytest.raises(TokpackError, match="changed while it was read"):
        tokpack.build(
            "packed_text",
            write_jsonl("a.jsonl", ["1"]),
            tokenizer=tiny,
            processors=[touch],
            out="out",
        )


def test_files_that_tokpack_did_not_write_are_never_touched():
    Path("out/.git").mkdir(parents=True)
    Path("out/.git/HEAD").write_text("mine")
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(TokpackError, match="did not write: 'notes.txt'"):
        tokpack.build("synthetic", out="out")
    tokpack.build("synthetic", out="out", overwrite=True)
    tokpack.build("synthetic", out="out", overwrite=True, seed=1)
    assert Path("out/notes.txt").read_text() == Path("out/.git/HEAD").read_text() == "mine"
    Path("out/data/mine.parquet").write_text("mine")
    with pytest.raises(TokpackError, match="did not write: 'data/mine.parquet'"):
        tokpack.build("synthetic", out="out", overwrite=True)


def test_a_failed_build_removes_only_a_folder_that_it_made():
    Path("broken.jsonl").write_text("{")
    Path("mine").mkdir()
    for out in ("mine", "new"):
        with pytest.raises(TokpackError, match="line 1"):
            tokpack.build("packed_text", "broken.jsonl", out=out)
    assert list(Path("mine").iterdir()) == [] and not Path("new").exists()


def test_a_failed_overwrite_leaves_the_old_dataset_whole():
    tokpack.build("synthetic", out="out")
    before = folder_files("out")
    Path("broken.jsonl").write_text("{")
    with pytest.raises(TokpackError, match="line 1"):
        tokpack.build("packed_text", "broken.jsonl", out="out", overwrite=True)
    assert folder_files("out") == before


def test_a_rerun_of_a_finished_build_writes_nothing_unless_a_shard_is_gone():
    provenance = tokpack.build("synthetic", out="out")
    (shard,) = Path("out/data").iterdir()
    written = shard.stat().st_mtime_ns
    assert (
        tokpack.build("synthetic", out="out")
        == provenance
        == json.loads(Path("out/provenance.json").read_text())
    )
    assert shard.stat().st_mtime_ns == written
    shard.unlink()
    with pytest.raises(TokpackError, match="missing or damaged"):
        tokpack.build("synthetic", out="out")
