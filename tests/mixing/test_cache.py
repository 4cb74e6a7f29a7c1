"""The token cache serves only what would be made again, and gives the rows of a build without it."""

import json
import logging
import multiprocessing
import os
import re
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import document, pieces, write_part

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.mixing.cache import entries

from support import (
    EOS,
    SMOL,
    auto_tokenizer,
    folder_files,
    folder_rows,
    numbers_tokenizer,
    words,
    write_jsonl,
    write_parquet,
)


@pytest.fixture(autouse=True)
def small_entries(monkeypatch, caplog):
    monkeypatch.setattr("tokpack.sources.plan._ENTRY_BYTES", 400)
    monkeypatch.setattr("tokpack.sources.plan._SMALL_FILE", 100)
    caplog.set_level(logging.INFO, "tokpack")


@pytest.fixture
def build(tiny, caplog):
    """It returns the tokens that were tokenized, by the build's own report."""

    def run(out="out", **options):
        options = {"tokenizer": tiny, "token_cache": "cache", "workers": 1} | options
        caplog.clear()
        tokpack.build("packed_text", out=out, overwrite=True, **options)
        found = re.search(r"and tokenized ([\d,]+)", caplog.text)
        return found and int(found[1].replace(",", ""))

    return run


def shards(folder):
    return {name: data for name, data in folder_files(folder).items() if name.startswith("data/")}


VALUES = st.lists(
    st.sampled_from(["1 2 3", "4 " * 40, "", None, "5 </s> 6", 7]), min_size=4, max_size=40
)


@settings(max_examples=20)
@given(
    VALUES,
    st.integers(60, 2000),
    st.sampled_from([{}, {"max_docs": 13}, {"validation_docs": 5}, {"filters": "n>2"}]),
)
def test_a_plain_build_has_the_same_shards_and_warnings_with_the_cache(
    build, caplog, values, unit_bytes, options
):
    records = [{"text": value, "n": n} for n, value in enumerate([*values, "9"])]
    texts = [value if isinstance(value, str) else None for value in values]
    files = [
        write_jsonl("a.jsonl", [{"text": "8", "n": 9}, *records]),
        write_parquet("b.parquet", texts, 3, n=range(len(texts))),
        *(write_jsonl(f"small{n}.jsonl", records[n : n + 1]) for n in range(3)),
    ]
    options = options | {"data_files": files, "unit_bytes": unit_bytes, "on_bad_record": "skip"}
    results = []
    for cache in (None, "cache"):
        options |= {"token_cache": cache, "origins": True, "seq_len": 16}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tokpack.mixing.replay._CHUNK_TOKENS", 50)
            assert (build(**options) is None) == (cache is None)
        warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
        # Only the cache can show which held-out documents are in train too.
        leaks = r"(; )?counted \d+ documents_also_in_train .*dedup=True\)"
        warnings = [re.sub(leaks, "", w).replace(": ; ", ": ") for w in warnings]
        warnings = [warning for warning in warnings if not warning.endswith("split: .")]
        results.append((shards("out"), tokpack.ledger("out"), warnings))
    assert results[0] == results[1]


def test_only_what_changed_is_tokenized_again(build, tiny):
    a, b, c = (write_part(n, [5] * 60) for n in range(3))
    assert build(mix={"a": a, "b": b}, share=1) == 2 * 540
    others = {"seq_len": 7, "seed": 3, "packing": "best_fit", "dedup": True, "unit_bytes": 900}
    mix = {"y": {"data_files": b, "share": 2}, "x": {"data_files": a, "share": 3}}
    assert build(mix=mix, validation_fraction=0.1, **others) == 0
    assert build(data_files=[b, c, a]) == 540
    Path("sub").mkdir()
    assert build(data_files=[a, write_jsonl("sub/d.jsonl", ["1"] * 20)]) == 40

    before = Path(a).stat()
    Path(a).write_text(Path(a).read_text().replace("7", "8"))
    os.utime(a, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(data_files=[a, b]) == 540 and pieces(folder_rows("out"))[0][-2] == 8
    numbers_tokenizer(size=101).save_pretrained("other")
    for change in (
        {"tokenizer": "other"},
        {"encoding": "latin-1"},
        {"filters": "text!=''"},
        {"doc_bos": True},
    ):
        assert build(data_files=b, **change) >= 540


def test_a_plain_build_uses_what_stats_tokenized(build, tiny):
    path = write_part(0, [5] * 60)
    assert build(data_files=path, token_cache=None) is None
    stats = tokpack.stats("packed_text", path, tokenizer=tiny, seq_len=20)["train"]
    assert build(data_files=path, token_cache=None, seq_len=20) == 0
    assert stats.pop("length_percentiles") == {"50": 9, "90": 9, "99": 9, "100": 9}
    assert stats == tokpack.ledger("out")["train"]


DAMAGES = {
    "removed": lambda data: None,
    "empty": lambda data: b"",
    "cut": lambda data: data[:-9],
    "zeroed": lambda data: bytes(len(data)),
    "a token": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "the index": lambda data: data[:300] + bytes([data[300] ^ 1]) + data[301:],
}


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


def test_chat_keeps_its_labels_and_kept_columns(build):
    def chat(n):
        turns = [
            {"role": "user", "content": "Count " * n},
            {"role": "assistant", "content": f"{n}"},
        ]
        return {"messages": turns, "n": n}

    options = {"data_files": write_jsonl("a.jsonl", map(chat, range(30))), "tokenizer": SMOL}
    options |= {"packing": "none", "keep_columns": "n", "split": "train", "origins": True}
    plain = tokpack.load_dataset("packed_chat", **options).to_list()
    mixed = tokpack.load_dataset("packed_chat", shuffle=True, **options).to_list()
    assert mixed != plain and sorted(mixed, key=lambda row: row["n"]) == plain
    assert [row["doc_record"] for row in plain] == [[n] for n in range(30)]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "none"])
@pytest.mark.parametrize(
    "order", [{"token_cache": None}, {"shuffle": True}, {"validation_docs": 7}]
)
def test_origins_lead_from_every_piece_to_its_record(build, packing, order):
    texts = {
        name: [" ".join(str((n + k) % 90) for k in range(n % 23)) for n in range(start, start + 50)]
        for name, start in [("a.jsonl", 0), ("b.parquet", 30)]
    }
    files = [
        write_jsonl("a.jsonl", texts["a.jsonl"]),
        write_parquet("b.parquet", texts["b.parquet"], 8),
    ]
    options = {"data_files": files, "seq_len": 8, "packing": packing, "unit_bytes": 500} | order
    build("plain", **options)
    build(origins=True, **options)
    for split in tokpack.ledger("out"):
        rows = folder_rows("out", split)
        assert [{k: row[k] for k in ("input_ids", "seq_lengths")} for row in rows] == folder_rows(
            "plain", split
        )
        for row in rows:
            places = zip(row["doc_source"], row["doc_record"], row["doc_start"], strict=True)
            for ids, (source, record, start) in zip(pieces([row]), places, strict=True):
                assert (
                    ids == [*map(int, texts[source][record].split()), EOS][start : start + len(ids)]
                )
    row = folder_rows("out")[0]
    shown = CliRunner().invoke(app, ["inspect", "out", "--rows", "0"]).stdout
    assert f"({row['doc_source'][0]}, record {row['doc_record'][0]}, from token" in shown


def cache_command(*words):
    return CliRunner().invoke(app, ["cache", "--token-cache", *words], catch_exceptions=False)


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


@pytest.fixture
def default_cache(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", "assets")
    return Path("assets/tokpack/tokens/default")


@pytest.mark.parametrize("lacking", ["capped", "removed", "damaged"])
def test_a_cache_that_nobody_asked_for_is_only_read(build, tiny, default_cache, lacking):
    path = write_part(0, range(40))
    build("clean", data_files=path)
    tokpack.stats("packed_text", path, tokenizer=tiny, max_docs=10 if lacking == "capped" else None)
    first = min(default_cache.glob("*.tokens"))
    if lacking != "capped":
        data = DAMAGES["removed" if lacking == "removed" else "a token"](first.read_bytes())
        first.unlink() if data is None else first.write_bytes(data)
    before = folder_files(default_cache)
    stream = tokpack.load_dataset("packed_text", data_files=path, tokenizer=tiny, streaming=True)
    assert list(stream["train"]) == folder_rows("clean")
    assert not build(data_files=path, token_cache=None) and shards("out") == shards("clean")
    assert folder_files(default_cache) == before


SCRIPT = """
from pathlib import Path
from tokpack.builders import PackedText

class Mine(PackedText):
    def documents(self, path):
        yield from Path("own.txt").read_text().splitlines()
"""


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"token_cache": "cache"}])
def test_what_a_script_reads_by_itself_is_never_served_stale(tiny, caplog, options):
    Path("mine.py").write_text(SCRIPT)
    Path("own.txt").write_text("1 2\n" * 5)
    tokpack.stats("mine.py", tokenizer=tiny, **options)
    Path("own.txt").write_text("1 2\n" * 4 + "3 4\n")
    tokpack.build("mine.py", tokenizer=tiny, out="out", **options)
    assert sorted(pieces(folder_rows("out"))) == [[1, 2, EOS]] * 4 + [[3, 4, EOS]]
    caplog.clear()
    tokpack.build("mine.py", tokenizer=tiny, out="again", seq_len=9, **options)
    assert not options or "and tokenized 0" in caplog.text


@pytest.mark.parametrize("unit_bytes", [300, 10_000])
@pytest.mark.parametrize("filters", ["score>=1", "score not in 0", "typo>=1", "typo not in 0"])
def test_a_column_that_only_a_later_file_has_is_judged_alike_with_the_cache(
    build, caplog, filters, unit_bytes
):
    files = [write_part(0, [5] * 20), write_jsonl("b.jsonl", [{"text": "1 2", "score": 2}] * 20)]

    def result(**options):
        try:
            build(data_files=files, filters=filters, unit_bytes=unit_bytes, **options)
        except TokpackError as error:
            return str(error)
        return tokpack.ledger("out")["train"].get("filter_columns_not_found", 0)

    plain = result(token_cache=None)
    assert plain == result() == result(shuffle=True)
    expected = {"typo not in 0": 1, "typo>=1": plain if "'typo'" in str(plain) else None}
    assert plain == expected.get(filters, 0)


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
        patch.setattr(
            Path, "unlink", lambda *_, **__: Path("file").mkdir()
        )  # Root may remove anything.
        with pytest.raises(TokpackError, match="Cannot clear the token cache in .*cache"):
            cache_command("cache", "--clear")
    entry.unlink()
    entry.symlink_to(entry.name)
    with pytest.raises(TokpackError, match="Cannot read the token cache in .*cache"):
        build(data_files=path)


def test_another_chat_template_is_not_served_from_the_cache():
    path = write_jsonl("a.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    options = {"data_files": path, "tokenizer": SMOL, "shuffle": True, "split": "train"}
    for mark in ":=":
        template = "{% for m in messages %}{{ m.role + '@' + m.content + eos_token }}{% endfor %}"
        rows = tokpack.load_dataset(
            "packed_chat", chat_template=template.replace("@", mark), **options
        )
        assert auto_tokenizer(SMOL).decode(rows[0]["input_ids"]).startswith(f"user{mark}Hi")


def test_entries_that_hold_other_records_of_one_extent_are_told_apart(build):
    path = write_part(0, [0] * 5)
    for most in (2, 3):
        build(data_files=path, max_docs=most)
        assert len(pieces(folder_rows("out"))) == most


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
