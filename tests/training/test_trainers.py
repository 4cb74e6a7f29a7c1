"""Two real ranks under `Trainer` and TRL. They start once, since their imports are slow."""

import json
import os
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

import tokpack

from support import ROOT, flat, numbers_tokenizer, words, write_jsonl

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
    tokpack.build("packed_chat", chats, out=folder / "chats", origins=True, **common)


def run_ranks(folder):
    settings = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests")]),
    }
    command = [sys.executable, str(Path(__file__).with_name("two_ranks.py"))]
    with (folder / "output").open("a") as output:
        ranks = [
            subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | settings | {"RANK": rank, "LOCAL_RANK": rank},
                stdout=output,
                stderr=output,
            )
            for rank in "01"
        ]
    try:
        # A rank whose partner has failed, or has taken fewer steps, waits for ever.
        deadline = time.monotonic() + 600
        while {rank.poll() for rank in ranks} in (
            {None},
            {None, 0},
        ) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert [rank.poll() for rank in ranks] == [0, 0], (folder / "output").read_text()[-6000:]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def test_two_ranks_get_every_row_once_or_are_told_the_way(tmp_path, subtests):
    """One test, so that no other worker of pytest starts the ranks again."""
    if not find_spec("trl"):  # Importing it here would cost as much again.
        pytest.skip("trl is not installed")
    build_corpora(tmp_path)
    run_ranks(tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert list(first) == list(second) == list(CHECKS)
    for name, check in CHECKS.items():
        with subtests.test(name):
            check(first[name], second[name])
    assert (tmp_path / "0.log").read_text().count("rows that it has already given") == 1


def gives_every_row_once_and_resumes(first, second):
    steps = [ours + theirs for ours, theirs in zip(first["whole"], second["whole"], strict=True)]
    assert sorted(flat(steps[:6])) == sorted(flat(steps[6:])) == NUMBERS
    assert steps[:6] != steps[6:]
    for rank in (first, second):
        assert rank["resumed"] == rank["whole"][8:] != []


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
CHECKS = {
    "Trainer, text": gives_every_row_once_and_resumes,
    "Trainer, chats": gives_every_row_once_and_resumes,
    "Trainer, chats, flattened": gives_every_row_once_and_resumes,
    "TRL, text": gives_every_row_once_and_resumes,
    "TRL, chats": gives_every_row_once_and_resumes,
    "share": DIVIDED_AGAIN,
    "share, not dispatched": DIVIDED_AGAIN,
    "share, split": DIVIDED_AGAIN,
    "share, mapped, with workers": DIVIDED_AGAIN,
    "share, TRL": DIVIDED_AGAIN,
    "share, interleaved, TRL": DIVIDED_AGAIN,
    "share, prepared": DIVIDED_AGAIN,
    "share, own loop": gives_equal_shares,
    "whole": repeats_rows_only_in_the_last_step,
    "whole, chats, split": repeats_rows_only_in_the_last_step,
    "whole, chats": is_refused("differ in length"),
    "whole, flattened": is_refused("a flattened batch is one row"),
    "whole, not dispatched": is_refused("some run out before others"),
    "whole, TRL": is_refused("some run out before others"),
    "Loader as dataset": is_refused("is no dataset"),
    "Loader as dataset, TRL": is_refused("is no dataset"),
    "Loader in a dataset": DIVIDED_AGAIN,
    "Loader as dataloader": gives_every_row_once,
    "Loader as dataloader, whole": is_refused("would get the same rows"),
    "Loader as dataloader, resumed": is_refused("cannot skip"),
    "Loader, prepared": gives_every_row_once,
    "Loader, prepared, whole": is_refused("would get the same rows"),
}
