"""`tokpack cache` lists and removes entries, and nothing else."""

import json
import os
import shutil
import time
from pathlib import Path

from click.testing import CliRunner
from mixing.cache.cached import cache_command
from mixing.mixed import write_part

from tokpack.cli import app

from support import (
    folder_files,
)


def test_the_command_lists_and_removes_only_entries(build):
    build(data_files=[write_part(0, [5] * 60), write_part(1, [5] * 9)])
    Path("cache/mine.txt").write_text("kept")

    def cache(*words):
        result = CliRunner().invoke(app, ["cache", "--token-cache", "cache", *words])
        assert result.exit_code == 0, result.output
        return result.stdout

    listed = json.loads(cache("--json"))
    assert [Path(line["source"]).name for line in listed] == ["part0.jsonl", "part1.jsonl"]
    assert sum(line["bytes"] for line in listed) == sum(
        p.stat().st_size for p in Path("cache").glob("*.tokens")
    )
    for path in Path("cache").iterdir():
        os.utime(path, (0, time.time() - 40 * 86_400))
    build(data_files="part1.jsonl")
    cache("--older-than", "30d")
    assert [Path(line["source"]).name for line in json.loads(cache("--json"))] == ["part1.jsonl"]
    assert "last use" in cache()
    cache("--clear")
    assert [path.name for path in Path("cache").iterdir()] == ["mine.txt"]


def test_a_users_files_are_neither_listed_nor_removed(build):
    names = ["wiki.train.tokens", "a.matches", "b.used", ".c.tokens.1.partial", "d.tokens/inner"]
    names += [f"{'0f' * 16}.{suffix}" for suffix in ("tokens", "matches", "used")]
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("A corpus.")
    before = folder_files("data")
    build(data_files=write_part(0, [5] * 9), token_cache="data")
    listed = json.loads(cache_command("data", "--json").stdout)
    assert [Path(line["source"]).name for line in listed] == ["part0.jsonl"]
    # This is how the last release named its entries.
    shutil.copy(next(Path("data").glob("tokpack-*.tokens")), f"data/{'ab' * 16}.tokens")
    cache_command("data", "--clear")
    assert folder_files("data") == before
