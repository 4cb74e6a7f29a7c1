"""A message names an option as its reader gave it, wherever the message was made."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.engines import local

from support import write_jsonl

# A mark's first character, raw or escaped.


def run(line):
    return CliRunner().invoke(app, line, catch_exceptions=False)


def refusal(call, *arguments, **options):
    with pytest.raises(TokpackError) as raised:
        call(*arguments, **options)
    return str(raised.value)


@pytest.fixture(autouse=True)
def files(in_own_folder, tiny):
    Path("tiny").symlink_to(tiny)
    write_jsonl("a.jsonl", ["1 2 3"])
    write_jsonl("b.jsonl", ["4", {"body": "5"}])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build packed_text", "Name files (INPUT) or a dataset (--dataset)."),
        ("build packed_text a.jsonl --overflow drop", "For --overflow, set --packing best_fit."),
        ("build packed_text a.jsonl --blocks 0", "--blocks must be at least 1"),
        ("build packed_text a.jsonl --split a", "Cannot read --split. Expected NAME=VALUE"),
        ("build packed_text a.jsonl --add-tokens ''", "Cannot read --add-tokens."),
        ("build openwebtext a.jsonl", "(--short-rows pad keeps them)"),
        ("build packed_chat a.jsonl --seq-len none", "--seq-len none needs a sample a row."),
        ("build packed_chat a.jsonl --chat-template-kwargs a", "read --chat-template-kwargs."),
        ("build packed_chat a.jsonl --schema invoice --slots a=b", "'a' in --slots must be"),
        ("export --split a", "Cannot read --split."),
        ("vocab a.jsonl --size 8 --script Latin", "--miss-rate and --script are for --method"),
    ],
)
def test_an_error_names_flags(line, message):
    assert message in refusal(run, f"{line} --tokenizer tiny --out out")


def test_one_mistake_is_told_in_keywords_flags_or_keys():
    Path("r.yaml").write_text("builder: packed_text\ndata_files: a.jsonl\nout: out\n")
    in_python = refusal(tokpack.build, "packed_text", "a.jsonl", overflow="drop", out="out")
    assert in_python.endswith('For overflow, set packing="best_fit".')
    in_both = refusal(run, "build r.yaml --overflow drop")
    assert in_both.endswith("For --overflow, set packing: best_fit.")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_workers_error_names_flags(monkeypatch, start):
    monkeypatch.setattr(local, "_START_METHOD", start)
    line = (
        "build packed_text a.jsonl b.jsonl --tokenizer tiny --unit-bytes 20 --workers 2 --out out"
    )
    with pytest.raises(TokpackError) as raised:
        run(line)
    assert "_run_task" in str(raised.value.__cause__)  # The worker's traceback.
    assert "Set --text-column." in str(raised.value) and "--on-bad-record skip." in str(
        raised.value
    )


def test_a_stored_warning_is_shown_by_each_later_run(caplog):
    flags = "--tokenizer tiny --on-bad-record skip --token-cache tokens"
    run(f"tokenize packed_text b.jsonl {flags}")
    run(f"build packed_text b.jsonl {flags} --out out --rank 0 --world-size 1")
    run(f"build packed_text b.jsonl {flags} --out out --json")
    assert "Set --text-column." in caplog.text
    caplog.clear()
    options = {"tokenizer": "tiny", "on_bad_record": "skip", "token_cache": "tokens"}
    tokpack.load_dataset("packed_text", data_files="b.jsonl", split="train", **options)
    assert "b.jsonl, line 2" in caplog.text


def test_the_users_text_is_never_taken_for_an_option(caplog):
    name = "seq_len"
    write_jsonl(f"in/{name}.jsonl", ["1", {"body": "2"}])
    line = "build packed_text in --tokenizer tiny --out out"
    message = refusal(run, line)
    run(f"{line} --on-bad-record skip")
    for text in (message, caplog.text):
        assert f"{name}.jsonl, line 2" in text and "Set --text-column." in text


def test_one_of_a_thing_is_not_plural(caplog):
    caplog.set_level("INFO", "tokpack")
    write_jsonl("one.jsonl", ["1", ""])
    recipe = "packed_text one.jsonl --tokenizer tiny --no-doc-eos --token-cache tokens"
    lines = [
        f"tokenize {recipe}",
        f"build {recipe} --out out --rank 0 --world-size 1",
        f"build {recipe} --out out",
        "verify out",
        "inspect out",
        "vocab one.jsonl --tokenizer tiny --size 8 --out map",
    ]
    shown = "".join(run(line).stdout for line in lines) + caplog.text
    shown += refusal(run, "inspect out --rows 3") + Path("out/README.md").read_text()
    assert all(words in shown for words in ("1 row in 1 shard.", "its 1 unit.", "Found 1 token "))
    assert re.findall(r"(?<![\d,.])1 (?:row|token|document|unit|shard|file)s", shown) == []
