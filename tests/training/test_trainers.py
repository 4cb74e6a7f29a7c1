"""One real rank, and two, under each framework. They start once, since their imports are slow."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

import tokpack

from support import ROOT, flat, numbers_tokenizer, run_python, words, write_jsonl

# A document starts with its number, and has a row to itself. Six steps of four hold three rows more.
NUMBERS = list(range(10, 31))
WAY = 'datasets.load_dataset(folder, split="train")'
TEMPLATE = "{% for m in messages %}{{ m.content if m.role == 'user' else ' 1 ' + m.content + eos_token }}{% endfor %}"


def build_corpora(folder):
    numbers_tokenizer().save_pretrained(folder / "tiny")
    (folder / "tiny/chat_template.jinja").write_text(TEMPLATE)
    text = [{"text": words([number] * 15)} for number in NUMBERS]
    chats = [{"prompt": str(n), "completion": words([5] * (6 + n % 7))} for n in NUMBERS]
    common = {"tokenizer": str(folder / "tiny"), "seq_len": 16, "workers": 1}
    text, chats = write_jsonl(folder / "t.jsonl", text), write_jsonl(folder / "c.jsonl", chats)
    tokpack.build("packed_text", text, out=folder / "texts", **common)
    tokpack.build("packed_text", text, out=folder / "packed", **common | {"seq_len": 32})
    tokpack.build("packed_chat", chats, out=folder / "chats", origins=True, **common)


def run_ranks(folder, count):
    def launched(rank):
        variables = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        return (
            variables | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2") if count > 1 else {}
        )

    settings = {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")]),
    }
    command = [sys.executable, str(Path(__file__).with_name("one_rank.py"))]
    with (folder / "output").open("a") as output:
        ranks = [
            subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | settings | launched(rank),
                stdout=output,
                stderr=output,
            )
            for rank in range(count)
        ]
    try:
        # A rank whose partner has failed, or has taken fewer steps, waits for ever.
        deadline = time.monotonic() + 600
        while {rank.poll() for rank in ranks} in (
            {None},
            {None, 0},
        ) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert [rank.poll() for rank in ranks] == [0] * count, (folder / "output").read_text()[
            -6000:
        ]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.mark.parametrize("count", [1, 2])
def test_each_framework_gets_every_row_once_or_is_told_the_way(tmp_path, subtests, count):
    """One test for all, so that no other worker of pytest starts the ranks again."""
    for name in ("trl", "lightning"):
        if not find_spec(name):  # Importing it here would cost as much again.
            pytest.skip(f"{name} is not installed")
    build_corpora(tmp_path)
    run_ranks(tmp_path, count)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(count)]
    checks = frameworks(count) | (TWO_RANKS if count > 1 else ONE_RANK)
    assert all(list(rank) == list(checks) for rank in ranks)
    for name, check in checks.items():
        with subtests.test(name):
            check(*(rank[name] for rank in ranks))
    assert (tmp_path / "0.log").read_text().count("rows that it has already given") == count - 1


def gives_every_row_once_and_resumes(*ranks):
    steps = [flat(step) for step in zip(*(rank["whole"] for rank in ranks), strict=True)]
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    assert sorted(flat(first)) == sorted(flat(second)) == NUMBERS and first != second
    for rank in ranks:
        assert (
            rank["resumed"] == [[stop, rank["whole"][stop:]] for stop, _ in rank["resumed"]] != []
        )


def after_remedies(*remedies):
    def check(*ranks):
        gives_every_row_once_and_resumes(*ranks)
        for rank in ranks:
            assert all(r in error for r, error in zip(remedies, rank["errors"], strict=True))

    return check


def frameworks(count):
    give_ranks = ["Give rank and world_size"] * (count > 1)
    return {
        "own loop": after_remedies(*give_ranks),
        "Trainer": gives_every_row_once_and_resumes,
        "TRL": gives_every_row_once_and_resumes,
        "accelerate": after_remedies(*give_ranks, "register_for_checkpointing(loader)"),
        "Lightning": after_remedies(*give_ranks),
    }


def gives_packed_rows(*ranks):
    """The rank has checked each batch's boundaries."""
    assert set(flat(flat(ranks))) == set(NUMBERS) and max(map(len, flat(ranks))) == 4


def gives_steps_of_two(*ranks):
    assert all(list(map(len, steps)) == [2] * 6 for steps in ranks)


def fails_with(words):
    def check(*errors):
        assert all(words in error for error in errors), errors

    return check


def gives_every_row_once(first, second):
    assert len(first) == len(second) and sorted(flat(first + second)) == NUMBERS


def gives_equal_shares(first, second):
    assert list(map(len, first)) == list(map(len, second))
    assert len(set(flat(first + second))) == len(flat(first + second)) == len(NUMBERS) - 1


def repeats_rows_only_in_the_last_step(first, second):
    assert len(first) == len(second) and set(flat(first + second)) == set(NUMBERS)
    before = flat(first[:5] + second[:5])
    assert len(before) == len(set(before))


def is_refused(reason):
    def check(*errors):
        assert all(reason in error and WAY in error for error in errors), errors

    return check


DIVIDED_AGAIN = is_refused("divides it again among 2 ranks")
ONE_RANK = {"whole, flattened": gives_steps_of_two, "whole, packed": gives_packed_rows}
TWO_RANKS = {
    "Trainer, text": gives_every_row_once_and_resumes,
    "Trainer, chats, flattened": gives_every_row_once_and_resumes,
    "TRL, text": gives_every_row_once_and_resumes,
    "share": DIVIDED_AGAIN,
    "share, not dispatched": DIVIDED_AGAIN,
    "share, split": DIVIDED_AGAIN,
    "share, mapped, with workers": DIVIDED_AGAIN,
    "share, TRL": DIVIDED_AGAIN,
    "share, interleaved, TRL": DIVIDED_AGAIN,
    "share, prepared": DIVIDED_AGAIN,
    "share, own loop": gives_equal_shares,
    "whole": repeats_rows_only_in_the_last_step,
    "whole, packed": gives_packed_rows,
    "whole, shuffled": repeats_rows_only_in_the_last_step,
    "whole, interleaved": gives_steps_of_two,
    "whole, own loop": fails_with("This stream has no world_size"),
    "whole, chats, split": repeats_rows_only_in_the_last_step,
    "whole, chats": is_refused("differ in length"),
    "whole, flattened": is_refused("a flattened batch is one row"),
    "whole, not dispatched": is_refused("some run out before others"),
    "whole, TRL": is_refused("some run out before others"),
    "Loader as dataset": is_refused("is no dataset"),
    "Loader as dataset, TRL": fails_with("must be a `Dataset`"),
    "Loader in a dataset": DIVIDED_AGAIN,
    "Loader beside prepared batches": gives_every_row_once,
    "Loader as dataloader": gives_every_row_once,
    "Loader as dataloader, resumed": is_refused("cannot be skipped"),
}


ON_THREADS = """
import sys, datasets, tokpack
from concurrent.futures import ThreadPoolExecutor

rows, looks = tokpack.stream("rows"), []
sys.addaudithook(lambda event, _: event == "sys._current_frames" and looks.append(event))
mixed = datasets.interleave_datasets([rows, rows], stopping_strategy="all_exhausted")
print(len(list(mixed)), len(ThreadPoolExecutor().submit(list, rows).result()), looks)
"""


def test_a_stream_never_looks_at_the_stack_of_another_thread(in_own_folder):
    """Python 3.11 can deadlock then, or hand out a frame that was freed."""
    tokpack.build("synthetic", out="rows", num_rows=4, seq_len=8, workers=1)
    assert run_python("-c", ON_THREADS).stdout == "8 4 []\n"
