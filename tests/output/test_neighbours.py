"""A folder is safe from another build, and from a disk that changes what was staged."""

import json
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import tokpack
from tokpack.storage.folder import Folder

from support import ROOT, folder_files, run_python, write_jsonl

PINS = ROOT / "tests/pins/release-1"
PAIRS = """
import json, multiprocessing, sys
import tokpack

def build(start, results, out, options):
    start.wait()
    try:
        built = tokpack.build("packed_text", out=out, **BASE, **options)
        results.put(built.get("fingerprint"))
    except tokpack.TokpackError as error:
        results.put(f"Error: {error}")

BASE = {"data_files": "in.jsonl", "tokenizer": sys.argv[1], "unit_bytes": 100, "workers": 1}
KINDS = [
    [{}, {}],
    [{"format": "megatron"}] * 2,
    [{"seq_len": 8}, {"seq_len": 9}],
    [{"seq_len": 8, "overwrite": True}, {"format": "nanogpt", "overwrite": True}],
    [{}, {"rank": 1, "world_size": 2}],
]
tokpack.build("packed_text", out="warm", **BASE)
context = multiprocessing.get_context("fork")
for number in range(50):
    start, results = context.Barrier(2), context.SimpleQueue()
    pair = [
        context.Process(target=build, args=(start, results, f"out{number}", options))
        for options in KINDS[number % 5]
    ]
    [process.start() for process in pair]
    [process.join() for process in pair]
    assert not any(process.exitcode for process in pair)
    print(json.dumps([results.get(), results.get()]), flush=True)
"""


def test_fifty_pairs_of_builds_started_together_each_leave_a_folder_that_verifies(tiny):
    write_jsonl("in.jsonl", ["1 2 3"] * 40)
    lines = run_python("-c", PAIRS, tiny).stdout.splitlines()
    assert len(lines) == 50
    for number, line in enumerate(lines):
        reported, built = json.loads(line), tokpack.verify(f"out{number}")["fingerprint"]
        assert not list(Path(f"out{number}").glob(".*"))
        reported.remove(built)
        (other,) = reported
        match number % 5:
            case 2:
                assert "holds another recipe" in other
            case 3:
                assert len(other) == len(built)  # It was whole, and was then replaced.
            case kind:
                assert other == built or (kind == 4 and other is None)


def test_ranks_work_at_the_same_time_and_a_whole_build_waits_for_them(tiny, monkeypatch, caplog):
    options = {"data_files": write_jsonl("in.jsonl", ["1"] * 4), "tokenizer": tiny}
    options |= {"unit_bytes": 28, "workers": 1, "out": "out"}
    together, write_json = threading.Barrier(3, timeout=60), Folder.write_json

    def meet(folder, name, value):
        if threading.current_thread() in ranks:
            together.wait()
            while "Waiting for it to end" not in caplog.text and whole.is_alive():
                whole.join(0.01)
        write_json(folder, name, value)

    def thread(**more):
        return threading.Thread(target=tokpack.build, args=["packed_text"], kwargs=options | more)

    monkeypatch.setattr(Folder, "write_json", meet)
    *ranks, whole = thread(rank=0, world_size=2), thread(rank=1, world_size=2), thread()
    [rank.start() for rank in ranks]
    while together.n_waiting < 2 and all(rank.is_alive() for rank in ranks):
        ranks[0].join(0.01)
    whole.start()
    together.wait()
    [done.join() for done in (*ranks, whole)]
    assert "Waiting for it to end" in caplog.text
    assert tokpack.verify("out")["splits"]["train"]["ledger"]["documents"] == 4


class Crash(BaseException):
    pass


def crash_at(name, patch):
    """Stop a build just before a file gets this name."""
    move = Folder.move

    def moved(folder, old, new):
        if new.endswith(name) and (name != "provenance.json" or new == name):
            raise Crash
        move(folder, old, new)

    patch.setattr(Folder, "move", moved)


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "changed": lambda data: data[:5] + bytes(byte ^ 1 for byte in data[5:6]) + data[6:],
    "a figure changed": lambda data: data.replace(b'"documents": 1', b'"documents": 2'),
}


@pytest.mark.parametrize("format", ["parquet", "megatron"])
@pytest.mark.parametrize("stop", ["train-00002.json", "README.md", "provenance.json", "tokenizer"])
def test_whichever_staged_file_is_damaged_a_rerun_gives_a_clean_build(tiny, format, stop):
    options = {"data_files": write_jsonl("in.jsonl", ["1 2 3", "4 5 6", "7 8 9"])}
    options |= {"tokenizer": tiny, "unit_bytes": 18, "workers": 1, "format": format}
    tokpack.build("packed_text", out="clean", **options)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at(stop, patch)
        tokpack.build("packed_text", out="killed", **options)
    # The card is the user's once it is in place.
    names = [name for name in folder_files("killed") if name != "README.md"]
    assert len(names) >= 5
    for name in names:
        for how, damage in DAMAGE.items():
            if damage(data := Path("killed", name).read_bytes()) != data:
                shutil.rmtree("out", ignore_errors=True)
                shutil.copytree("killed", "out")
                Path("out", name).write_bytes(damage(data))
                tokpack.build("packed_text", out="out", **options)
                assert folder_files("out") == folder_files("clean"), (name, how)


def test_a_stop_during_publishing_costs_no_unit(tiny, caplog):
    options = {"data_files": write_jsonl("in.jsonl", ["1", "2"]), "tokenizer": tiny}
    options |= {"unit_bytes": 14, "workers": 1, "out": "out"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        crash_at("provenance.json", patch)
        tokpack.build("packed_text", **options)
    caplog.set_level("INFO", "tokpack")
    tokpack.build("packed_text", **options)
    assert "2 of 2 units finished" in caplog.text


def test_units_from_before_an_upgrade_are_built_again(tiny, monkeypatch):
    options = {"data_files": write_jsonl("in.jsonl", ["1", "2"]), "tokenizer": tiny}
    options |= {"unit_bytes": 14, "workers": 1}
    with monkeypatch.context() as earlier:
        earlier.setattr("tokpack.identity.fingerprint.ROWS_VERSION", 1)
        earlier.setattr("tokpack.tokenizing.options.TokenizerOptions.pad_id", 5)
        tokpack.build("packed_text", out="out", rank=0, world_size=2, **options)
    for out in ("out", "clean"):
        tokpack.build("packed_text", out=out, **options)
    assert folder_files("out") == folder_files("clean")


@pytest.mark.parametrize("way", ["resumed", "ranks"])
def test_a_chat_build_in_several_runs_gives_the_warnings_of_one(way, caplog):
    chats = [{"prompt": "a <|end|>", "completion": "b"}, {"messages": 5}] * 3
    options = {"data_files": write_jsonl("in.jsonl", chats), "tokenizer": PINS / "tokenizer"}
    options |= {"unit_bytes": 60, "workers": 1, "on_bad_record": "skip"}
    tokpack.build("packed_chat", out="clean", **options)
    expected = caplog.messages
    assert "line 1 holds '<|end|>'" in expected[0] and "line 2 has 5" in expected[0]
    caplog.clear()
    if way == "ranks":
        for rank in range(2):
            tokpack.build("packed_chat", out="out", rank=rank, world_size=2, **options)
    else:
        with pytest.MonkeyPatch.context() as patch, suppress(Crash):
            crash_at("train-00002.json", patch)
            tokpack.build("packed_chat", out="out", **options)
    tokpack.build("packed_chat", out="out", **options)
    assert caplog.messages == expected
