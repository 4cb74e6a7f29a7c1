import sys

import datasets
import pytest

from tokpack.engines import progress
from tokpack.engines.progress import with_progress
from tokpack.engines.unit import Unit
from tokpack.storage.retries import wait


def is_shown(capsys):
    unit = Unit("train", 0, 10)
    assert list(with_progress([(unit, "done")], [unit], "Building", lambda *_: 1)) == [
        (unit, "done")
    ]
    return "Building" in capsys.readouterr().err


def test_the_bar_obeys_the_functions_of_datasets(monkeypatch, capsys):
    switches = sys.modules["datasets.utils.tqdm"]
    monkeypatch.setattr(switches, "HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(switches, "_hf_datasets_progress_bars_disabled", False)
    assert is_shown(capsys)
    datasets.disable_progress_bars()
    assert not is_shown(capsys)


@pytest.mark.parametrize(("setting", "expected"), [("1", False), ("true", False), ("0", True)])
def test_the_bar_obeys_the_variable_without_datasets(monkeypatch, capsys, setting, expected):
    monkeypatch.delitem(sys.modules, "datasets")
    monkeypatch.setenv("HF_DATASETS_DISABLE_PROGRESS_BARS", setting)
    assert is_shown(capsys) == expected and "datasets" not in sys.modules


@pytest.fixture
def shown(monkeypatch):
    monkeypatch.delitem(sys.modules, "datasets")
    monkeypatch.delenv("HF_DATASETS_DISABLE_PROGRESS_BARS")


def test_a_log_gets_a_plain_line_every_half_minute_and_at_the_end(shown, monkeypatch, capsys):
    units, now = [Unit("train", index, 5) for index in range(10)], [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])

    def finishing():
        for unit in units:
            now[0] += 8
            yield unit, 20_000_000

    list(with_progress(finishing(), units, "Building", lambda _, tokens: tokens))
    assert capsys.readouterr().err.splitlines() == [
        "Building: 40%, 2.5M tokens/s, 0:00:48 left",
        "Building: 80%, 2.5M tokens/s, 0:00:16 left",
        "Building: 100%, 2.5M tokens/s, 200,000,000 tokens in 0:01:20",
    ]


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(shown, monkeypatch, capsys):
    units, now = [Unit("train", index, 5) for index in range(4)], [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")

    def first_only():
        now[0] += 8
        yield units[0], 4000

    list(with_progress(first_only(), units, "Building", lambda _, tokens: tokens))
    drawn = capsys.readouterr().err
    assert "━" in drawn and "25%, 500 tokens/s, 0:00:24 left" in drawn


def test_text_that_is_written_under_the_bar_is_not_markup(shown, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    unit = Unit("train", 0, 10)
    for _ in with_progress([(unit, 1)], [unit], "[/a]", lambda *_: 1):
        print("[/INST] :smile:", end="", file=sys.stderr, flush=True)
    drawn = capsys.readouterr().err
    assert "[/a]" in drawn and "[/INST] :smile:" in drawn


def test_a_log_is_told_of_a_wait(shown, caplog):
    unit = Unit("train", 0, 10)
    waiting = ((unit, wait(0.01, "the Hub's rate limit", "")) for _ in range(1))
    list(with_progress(waiting, [unit], "Building", lambda *_: 1))
    assert "Waiting 1 s: the Hub's rate limit" in caplog.text
