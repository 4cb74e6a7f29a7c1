"""The ranks of a build make a mix's plan once, and give the folder of a local build."""

import logging
import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import pytest
from mixing.mixed import pieces, write_part

import tokpack
from tokpack import TokpackError
from tokpack.engines.engine import Engine
from tokpack.hf.recipes import open_recipe
from tokpack.mixing import mix, shared_plan
from tokpack.planning.plan import make_plan
from tokpack.planning.resolving import resolve
from tokpack.recipes.text import PackedTextRecipe

from support import EOS, folder_files, folder_rows, write_jsonl


@pytest.fixture
def plans(monkeypatch):
    """It returns how many plans were made since it was last called, in any process."""
    select, made = mix.Mix._select, Path("plans.log")

    def noted(*given):
        with made.open("a") as log:
            log.write("x")
        time.sleep(0.05)  # Without a lock, the other ranks would begin too.
        return select(*given)

    def count():
        found = len(made.read_text())
        made.write_text("")
        return found

    monkeypatch.setattr(mix.Mix, "_select", noted)
    return count


@pytest.fixture
def build(tiny):
    parts = {"a": write_part(0, list(range(20)) * 5), "b": write_part(1, [3] * 30)}
    options = {"mix": parts, "tokenizer": tiny, "token_cache": "cache", "unit_bytes": 900}
    options |= {"seq_len": 32, "workers": 1}
    return lambda out, **more: tokpack.build("packed_text", out=out, **options | more)


def in_processes(*targets):
    processes = [multiprocessing.get_context("fork").Process(target=t) for t in targets]
    for process in processes:
        process.start()
    return [(process.join(), process.exitcode)[1] for process in processes]


def test_ranks_that_start_together_plan_once_and_the_last_run_not_at_all(build, plans, caplog):
    build("main", total_tokens=300, validation_fraction=0.2)
    write_jsonl("eval.jsonl", ["a b c d e f g h", "e"])
    options = {"after": "main", "validation_fraction": 0.2, "origins": True, "dedup": True}
    options |= {"packing": "best_fit", "repeats": 2, "decontaminate": "eval.jsonl"}
    plans(), caplog.clear()
    build("local", **options)
    warnings = caplog.messages[:]
    assert warnings and plans() == 1 and not list(Path("cache").glob("*.plan"))
    ranks = [lambda n=n: build("out", rank=n, world_size=4, **options) for n in range(3)]
    assert in_processes(*ranks) == [0, 0, 0] and plans() == 1
    caplog.clear()
    build("out", **options)
    assert plans() == 0 and caplog.messages == warnings
    assert folder_files("out") == folder_files("local") and not list(Path("cache").glob("*.lock"))


@pytest.mark.parametrize("change", [{"seed": 1}, {"unit_bytes": 700}, {"total_tokens": 200}])
def test_another_recipe_has_another_plan(build, change):
    build("local", **change)
    build("other", rank=0, world_size=2)
    build("out", **change)
    assert folder_files("out") == folder_files("local")


SCRIPT = """
from pathlib import Path
from tokpack.builders import PackedText

class Mine(PackedText):
    def documents(self, path):
        yield from Path("own.txt").read_text().splitlines()
"""


def test_no_plan_outlives_what_a_script_reads_by_itself(tiny):
    Path("mine.py").write_text(SCRIPT)
    options = {"tokenizer": tiny, "shuffle": True, "token_cache": "cache"}
    for text in ("3 4\n", "1 2\n"):
        Path("own.txt").write_text(text)
        tokpack.stats("mine.py", **options)
    tokpack.build("mine.py", out="first", rank=0, world_size=1, **options)
    Path("own.txt").write_text("3 4\n")
    tokpack.build("mine.py", out="out", **options)
    assert pieces(folder_rows("out")) == [[3, 4, EOS]]


def test_a_rank_tells_of_missing_entries_though_it_has_a_plan(build):
    build("local")
    build("out", rank=0, world_size=2)
    min(Path("cache").glob("*.tokens")).unlink()
    with pytest.raises(TokpackError, match="Run `tokpack tokenize`"):
        build("out", rank=1, world_size=2)
    build("out")
    assert folder_files("out") == folder_files("local")


def test_a_damaged_plan_gives_no_row(build):
    build("local")
    build("out", rank=1, world_size=2)
    (plan,) = Path("cache").glob("*.plan")
    plan.write_bytes(b"\xff" + plan.read_bytes()[1:])
    with pytest.raises(TokpackError, match="plan of the mix in .*cache is gone or damaged"):
        build("out", rank=0, world_size=2)
    build("out", rank=0, world_size=2)
    build("out")
    assert folder_files("out") == folder_files("local")


def test_a_rank_that_is_killed_while_it_plans_leaves_nothing_behind(build):
    def killed():
        shared_plan.write_tail = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        build("out", rank=0, world_size=2)

    build("local")
    before = set(Path("cache").iterdir())
    assert in_processes(killed) == [-signal.SIGKILL] and list(Path("cache").glob(".*.partial"))
    build("out", rank=0, world_size=2)
    assert [path.suffix for path in set(Path("cache").iterdir()) - before] == [".plan"]


def test_a_rank_builds_though_the_cache_has_no_room_for_the_plan(build, monkeypatch, caplog):
    build("local")
    with monkeypatch.context() as patch:
        patch.setattr(shared_plan, "write_tail", lambda *_: Path("/dev/full").write_text("x"))
        build("out", rank=0, world_size=1)
    assert "Each rank plans the mix itself" in caplog.text and "No space left" in caplog.text
    with caplog.at_level(logging.INFO, "tokpack"):
        build("out")
    assert "Resuming" in caplog.text and folder_files("out") == folder_files("local")


@pytest.mark.parametrize("engine", [Engine(rank=0, world_size=2), Engine(engine="ray")])
def test_what_a_worker_is_given_does_not_grow_with_the_documents(tiny, engine):
    def sizes(documents):
        options = {"data_files": write_part(0, [0] * documents), "tokenizer": tiny}
        options |= {"shuffle": True, "token_cache": "cache", "unit_bytes": 1600}
        resolved = resolve(PackedTextRecipe.from_keywords(options), open_recipe)
        resolved.content.fill_cache(Engine(workers=1))
        plan = make_plan(resolved, engine, for_folder=True)
        return len(pickle.dumps([plan.maker, plan.all_units[1]]))

    assert sizes(8000) - sizes(500) < 500


@pytest.fixture
def follow(tiny):
    """A script's stage, which drew "1" and now reads "2". A rank has planned to follow its recipe."""
    Path("mine.py").write_text(SCRIPT)
    Path("own.txt").write_text("1\n")
    options = {"tokenizer": tiny, "token_cache": "cache", "workers": 1}
    tokpack.build("mine.py", out="main", **options)
    pinned = Path("main/recipe.yaml").read_text().replace("../", "")
    Path("main.yaml").write_text(pinned.replace("tokenizer: ", f"tokenizer: {tiny} # "))
    Path("own.txt").write_text("2\n")
    path = write_jsonl("a.jsonl", "12")

    def run(out, after="main.yaml", **more):
        tokpack.build("packed_text", path, out=out, after=after, **options, **more)

    run("local")
    run("ranked", rank=0, world_size=1)
    return run


def test_no_plan_outlives_what_an_earlier_stages_script_reads_by_itself(follow):
    Path("own.txt").write_text("1\n")
    follow("out")
    assert pieces(folder_rows("out")) == [[2, EOS]]


def test_a_plan_that_follows_a_recipe_file_is_not_taken_for_one_that_follows_its_folder(follow):
    follow("out", after="main")
    assert pieces(folder_rows("out")) == [[2, EOS]] != pieces(folder_rows("local"))
