"""Damage, a kill, a full disk or another build costs the cache's users no row."""

import json
import multiprocessing
import os
import resource
import signal
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner
from mixing.cache.cached import DAMAGES, cache_command, shards
from mixing.mixed import document, pieces, write_part

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.mixing.cache import entries

from support import (
    EOS,
    folder_rows,
    words,
    write_jsonl,
)


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_made_again(build, damage):
    texts = [words(document(0, n, n)) + " a b c d" * (n == 3) for n in range(40)]
    options = {"data_files": write_jsonl("a.jsonl", texts), "shuffle": True, "unit_bytes": 900}
    options |= {"decontaminate": write_jsonl("eval.jsonl", ["a b c d"]), "decontaminate_ngram": 4}
    build("clean", **options)
    assert tokpack.ledger("clean")["train"]["skipped_by_reason"] == {"contaminated": 1}
    for suffix in ("tokens", "matches"):
        for path in sorted(Path("cache").glob(f"*.{suffix}")):
            if damage != "the index" or suffix == "tokens":
                data = DAMAGES[damage](path.read_bytes())
                path.unlink() if data is None else path.write_bytes(data)
        build(**options)
        assert shards("out") == shards("clean")
    assert build(**options) == 0


def in_process(target):
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    return process


@pytest.mark.parametrize("writes", [0, 1, 4])
def test_a_kill_while_tokenizing_loses_nothing(build, writes):
    options = {"data_files": write_part(0, range(40)), "shuffle": True}

    def killed():
        left, write = iter(range(writes, -1, -1)), entries.write_tail
        entries.write_tail = lambda *a: (
            write(*a) if next(left) else os.kill(os.getpid(), signal.SIGKILL)
        )
        build(**options)

    (process := in_process(killed)).join()
    assert process.exitcode == -signal.SIGKILL and list(Path("cache").glob(".*.partial"))
    build(**options)
    build("clean", token_cache="other", **options)
    assert shards("out") == shards("clean") and not list(Path("cache").glob(".*.partial"))


def test_a_full_disk_names_token_cache(build):
    options = {"data_files": write_part(0, range(40)), "shuffle": True}
    build("clean", token_cache="other", **options)

    def limited():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        with pytest.raises(TokpackError, match="Set token_cache to a folder with more room"):
            build(**options)

    (process := in_process(limited)).join()
    assert process.exitcode == 0 and not Path("out").exists()
    build(**options)
    assert shards("out") == shards("clean")


def test_builds_share_the_cache_while_it_is_cleared(build, tiny):
    options = {"data_files": write_part(0, list(range(30)) * 4), "shuffle": True, "unit_bytes": 900}
    build("clean", token_cache="other", **options)
    for attempt in range(4):
        runs = [partial(build, f"out{n}", token_cache=f"c{attempt}", **options) for n in "ab"]
        pair = list(map(in_process, runs))
        assert [(process.join(), process.exitcode)[1] for process in pair] == [0, 0]
        assert shards("outa") == shards("outb") == shards("clean")
    stream = iter(
        tokpack.load_dataset(
            "packed_text",
            tokenizer=tiny,
            streaming=True,
            token_cache="c0",
            split="train",
            **options,
        )
    )
    first = next(stream)
    assert CliRunner().invoke(app, ["cache", "--clear", "--token-cache", "c0"]).exit_code == 0
    assert [first, *stream] == folder_rows("clean")


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "decontaminate": "eval.jsonl"}])
def test_a_build_finishes_though_the_cache_is_cleared_all_the_while(build, monkeypatch, options):
    write_jsonl("eval.jsonl", ["a b c d e f g h"])
    options = options | {"data_files": write_part(0, range(25))}
    build("clean", token_cache="other", **options)
    dumps = json.dumps

    def clearing(value, **settings):
        """Every file of the cache ends in JSON, so each is cleared while it is written."""
        if isinstance(value, dict) and "arrays" in value:
            cache_command("cache", "--clear")
        return dumps(value, **settings)

    monkeypatch.setattr(json, "dumps", clearing)
    build(**options)
    assert shards("out") == shards("clean") and not list(Path("cache").glob("*.tokens"))


def test_a_cache_that_cannot_be_read_or_cleared_is_named(build, monkeypatch):
    path = write_part(0, [5] * 9)
    Path("file").touch()
    with pytest.raises(TokpackError, match="the token cache in .*file: Not a directory"):
        build(data_files=path, token_cache="file")
    for words_after in ([], ["--clear"]):
        with pytest.raises(TokpackError, match="the token cache in .*file: Not a directory"):
            cache_command("file", *words_after)
    build(data_files=path)
    (entry,) = Path("cache").glob("*.tokens")
    with monkeypatch.context() as patch:
        # Root may remove anything.
        patch.setattr(Path, "unlink", lambda *_, **__: Path("file").mkdir())
        with pytest.raises(TokpackError, match="Cannot clear the token cache in .*cache"):
            cache_command("cache", "--clear")
    entry.unlink()
    entry.symlink_to(entry.name)
    with pytest.raises(TokpackError, match="Cannot read the token cache in .*cache"):
        build(data_files=path)


def test_an_entry_that_is_made_again_from_other_input_stops_the_build(tiny, monkeypatch):
    options = {"data_files": write_part(0, [1]), "tokenizer": tiny, "token_cache": "cache"}
    stream = tokpack.load_dataset("packed_text", streaming=True, split="train", **options)
    cache_command("cache", "--clear")
    Path(write_part(1, [1])).replace("part0.jsonl")
    # As on a filesystem that shows no change.
    monkeypatch.setattr("tokpack.sources.files.FileSource.is_unchanged", lambda _: True)
    with pytest.raises(TokpackError, match="changed while it was read"):
        list(stream)


def test_an_entry_that_another_has_replaced_since_planning_is_made_again(build, tiny):
    build(data_files=write_part(1, [1]), token_cache="other")
    options = {"data_files": write_part(0, [1]), "tokenizer": tiny, "token_cache": "cache"}
    stream = tokpack.load_dataset("packed_text", streaming=True, split="train", **options)
    (own,), (other,) = Path("cache").glob("*.tokens"), Path("other").glob("*.tokens")
    other.replace(own)
    assert pieces(stream) == [[*document(0, 0, 1), EOS]]


def test_a_build_leaves_the_draft_of_an_entry_that_another_is_writing(build):
    def write(file):
        build(data_files=write_part(0, [1]))
        entries.write_tail(file, {}, {})

    cache, name = entries.TokenCache.at("cache"), f"{'ab' * 16}.tokens"
    cache.store(name, write)
    assert cache.has(name)
