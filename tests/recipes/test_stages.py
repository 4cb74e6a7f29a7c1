"""`after`: a run of several stages, counted from their rows."""

import json
import logging
import math
import os
import re
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import document, pieces, write_part
from mixing.test_splits import is_held_out

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.processors import Positions

from pins import pinned_2
from support import GPT2, SMOL, flat, folder_files, folder_rows, words, write_jsonl

WHOLE = {"packing": "none", "short_rows": "keep", "seq_len": 64}


def documents_in(folder, split="train"):
    return Counter(tuple(ids[:-1]) for ids in pieces(folder_rows(folder, split)))


def tokens(documents):
    return sum(len(ids) + 1 for ids in documents)


@pytest.fixture
def build(tiny):
    def run(out, **options):
        options = {"tokenizer": tiny, "workers": 1} | WHOLE | options
        return tokpack.build("packed_text", out=out, **options)

    return run


def left_of(pool, seen, repeats):
    """The plain model: pass after pass over the least seen, as far as `repeats` allows."""
    whole = sum(tokens([ids]) * max(0, int(repeats) - seen[ids]) for ids in pool)
    beyond = tokens(ids for ids in pool if seen[ids] > int(repeats))
    return whole + max(0, int(tokens(pool) * (repeats % 1)) - beyond)


@settings(max_examples=20)
@given(st.integers().map(Random))
def test_a_chain_of_stages_follows_a_plain_model(build, tmp_path_factory, random):
    os.chdir(tmp_path_factory.mktemp("run"))
    corpus = [tuple(document(0, n, random.randrange(12))) for n in range(150)]
    seen, held_out, stages = Counter(), set(), []
    for number in range(4):
        repeats, fraction = random.choice([1, 1, 1.5, 2, 3]), random.choice([0.05, 0.1, 0.2])
        some, mix, pools = random.sample(corpus, 120), {}, {}
        for name, own in zip(random.sample("abcd", 2), (some[:70], some[70:]), strict=True):
            least, share = random.choice([0, 0, 6]), random.randint(1, 3)
            files = [write_jsonl(f"{number}{name}{n}.jsonl", map(words, own[n::2])) for n in (0, 1)]
            mix[name] = {"data_files": files, "share": share, "min_tokens": least}
            pools[name] = [ids for ids in own if tokens([ids]) >= least]
        hashed_out = {ids for ids in flat(pools.values()) if is_held_out(words(ids), fraction)}
        barred = {ids for ids in flat(pools.values()) if ids in held_out - hashed_out}
        pools = {name: set(pool) - hashed_out - barred for name, pool in pools.items()}
        total, shares = random.randrange(100, 700), sum(part["share"] for part in mix.values())
        quotas = {name: -(-total * part["share"] // shares) for name, part in mix.items()}
        options = {
            "mix": mix,
            "total_tokens": total,
            "validation_fraction": fraction,
            "seed": random.randrange(3),
        }
        options |= {
            "after": stages[-1:] + random.sample(stages, len(stages) // 2),
            "unit_bytes": 900,
        }
        if any(quotas[name] > left_of(pools[name], seen, repeats) for name in mix):
            with pytest.raises(TokpackError) as refusal:
                build(f"stage{number}", max_repeats=repeats, **options)
            name = re.search(r"The part '(.)'", str(refusal.value))[1]
            assert not stages or f"has {left_of(pools[name], seen, repeats):,} of its" in str(
                refusal.value
            )
            repeats = float(re.search(r"max_repeats to ([\d.]*\d)", str(refusal.value))[1])
        ledgers = build(stage := f"stage{number}", max_repeats=repeats, **options)["splits"]
        train, validation = documents_in(stage), documents_in(stage, "validation")
        assert set(validation) == {ids for ids in hashed_out if not seen[ids]}
        assert set(train) <= set().union(*pools.values()) and held_out.isdisjoint(train)
        reasons = [
            ledgers[split]["ledger"]["skipped_by_reason"] for split in ("train", "validation")
        ]
        assert reasons[0].get("held_out_earlier", 0) == len(barred)
        assert reasons[1].get("trained_on_earlier", 0) == len(hashed_out) - len(validation)
        for name, pool in pools.items():
            own = [ids for ids in train.elements() if ids in pool]
            assert quotas[name] <= tokens(own) < quotas[name] + 15
            reached = max(seen[ids] + train[ids] for ids in own)
            assert (
                reached <= math.ceil(repeats)
                and min(seen[i] + train[i] for i in pool) >= reached - 1
            )
            figures = ledgers["train"]["ledger"]["parts"][name]
            if stages:
                assert figures["tokens_seen_before"] == tokens(ids for ids in own if seen[ids])
                assert figures["available_tokens_seen_before"] == tokens(i for i in pool if seen[i])
            assert figures["documents"] - figures["skipped_documents"] == len(set(own))
        seen, held_out = seen + train, held_out | set(validation)
        stages.append(stage)


def test_anneals_branch_from_one_stage_and_tokenize_only_what_is_new(build, caplog):
    caplog.set_level(logging.INFO, "tokpack")
    web, options = write_part(0, [4] * 200), {"token_cache": "cache"}
    main = build("main", data_files=web, total_tokens=800, **options)
    for number in (1, 2):
        caplog.clear()
        mix = {"old": web, "new": write_part(number, [4] * 30)}
        anneal = build(
            out := f"anneal{number}", mix=mix, share=1, total_tokens=400, after="main", **options
        )
        assert re.findall(r"and tokenized (\d+)", caplog.text) == ["0", "240"]
        assert not documents_in(out) & documents_in("main") and documents_in(out).total() == 50
        assert anneal["recipe"]["after"] == [main["fingerprint"]]
        assert (
            main["fingerprint"] in (card := Path(out, "README.md").read_text())
            and "seen before" in card
        )
    assert "after:\n- ../main\n" in Path("anneal2/recipe.yaml").read_text()
    assert tokpack.verify("anneal2", against="anneal2/recipe.yaml", sample=None) == anneal
    assert CliRunner().invoke(app, ["inspect", "anneal2"]).exit_code == 0


def test_a_stage_counts_once_as_its_folder_or_its_recipe_file_and_the_rest_is_what_is_left(
    build, tiny
):
    path = write_part(0, [4] * 100)
    keys = {
        "builder": "packed_text",
        "data_files": path,
        "tokenizer": tiny,
        "positions": True,
        "out": "main",
    }
    Path("main.yaml").write_text(json.dumps(keys | WHOLE | {"total_tokens": 320}))
    tokpack.build("main.yaml")
    afters = ["main", "main.yaml", ["main.yaml", "main", "./main/recipe.yaml"]]
    found = [build(f"rest{n}", data_files=path, after=after) for n, after in enumerate(afters)]
    assert found[0]["splits"] == found[1]["splits"] == found[2]["splits"]
    assert list((documents_in("rest0") + documents_in("main")).values()) == [1] * 100
    options = {"data_files": path, "tokenizer": tiny, "after": "main", "split": "train"} | WHOLE
    for is_streaming in (False, True):
        assert list(
            tokpack.load_dataset("packed_text", streaming=is_streaming, **options)
        ) == folder_rows("rest0")
    with pytest.raises(TokpackError, match="has 0 of its 800 tokens left .* set max_repeats to 2"):
        build("more", data_files=path, after="rest0")
    build("more", data_files=path, after="rest0", max_repeats=2)
    assert len(documents_in("more")) == 100


def test_a_change_in_an_earlier_stage_changes_this_one(build, tiny):
    path = write_part(0, [4] * 100)
    build("main", data_files=path, total_tokens=320)
    build("anneal", data_files=path, after="main")
    tokpack.load_dataset("packed_text", data_files=path, tokenizer=tiny, after="main", **WHOLE)
    build("main", data_files=path, total_tokens=320, seed=1, overwrite=True)
    with pytest.raises(TokpackError, match="holds another recipe: it differs in after"):
        build("anneal", data_files=path, after="main")
    with pytest.raises(TokpackError, match="anneal.* a stage before it has changed"):
        build("last", data_files=path, after="anneal")
    rows = tokpack.load_dataset(
        "packed_text", data_files=path, tokenizer=tiny, after="main", **WHOLE
    )
    assert not {tuple(ids[:-1]) for ids in pieces(rows["train"])} & set(documents_in("main"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "megatron", "seq_len": None, "short_rows": "pad"},
        {"processors": [Positions(), lambda rows: {}]},
    ],
)
def test_a_plain_build_is_a_stage_too(build, options):
    build("main", data_files=write_part(0, [4] * 30), validation_docs=5, **options)
    ledger = build(
        "next",
        data_files=write_jsonl("all.jsonl", [words(document(0, n, 4)) for n in range(40)]),
        after="main",
    )
    assert ledger["splits"]["train"]["ledger"]["skipped_by_reason"] == {
        "held_out_earlier": 5,
        "not_sampled": 25,
    }
    assert sorted(ids[2] for ids in documents_in("next")) == list(range(30, 40))


def test_what_a_stage_dropped_was_not_seen_and_copies_were(build):
    write_jsonl("a.jsonl", ["1", "1", "2 " * 20, "3"])
    build("main", data_files="a.jsonl", max_docs=3, overflow="drop", seq_len=8)
    build("next", data_files="a.jsonl", after="main")
    assert set(documents_in("next")) == {(2,) * 20, (3,)}
    build("twice", data_files="a.jsonl", after="main", dedup=True, max_repeats=2, total_tokens=46)
    assert (1,) not in documents_in("twice")


@pytest.mark.parametrize("form", ["folder", "column"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_document_is_known_as_text_and_as_ids(build, form, step):
    text = write_part(0, [4] * 60)
    if form == "folder":
        build(ids := "ids", data_files=text)
    else:
        ids = write_jsonl("ids.jsonl", [{"text": document(0, n, 4)} for n in range(60)])
    first, second = (text, ids)[::step]
    build("main", data_files=first, total_tokens=160, validation_fraction=0.2)
    splits = build("next", data_files=second, after="main", validation_fraction=0.5)["splits"]
    trained = documents_in("main") + documents_in("next")
    held_out = documents_in("main", "validation") | documents_in("next", "validation")
    assert list((trained + held_out).values()) == [1] * 60
    skipped = splits["validation"]["ledger"]["skipped_by_reason"]["trained_on_earlier"]
    assert (
        splits["validation"]["ledger"]["documents"] - skipped
        == documents_in("next", "validation").total()
    )


def test_no_sample_of_a_conversation_is_repeated_beyond_max_repeats():
    roles = ["user", "assistant"] * 4
    turns = [[{"role": r, "content": f"{n} {k}"} for k, r in enumerate(roles)] for n in range(20)]
    options = {
        "data_files": write_jsonl("chats.jsonl", [{"messages": own} for own in turns]),
        "tokenizer": SMOL,
        "supervise": "each",
        "seq_len": None,
        "max_repeats": 2,
        "total_tokens": 1200,
        "workers": 1,
    }
    seen, stages = Counter(), []
    with pytest.raises(TokpackError, match="left after the earlier stages"):
        for number in range(20):
            tokpack.build("packed_chat", out=f"{number}", after=stages[-1:], **WHOLE | options)
            stages.append(f"{number}")
            seen += documents_in(stages[-1])
            assert max(seen.values()) <= 2
    assert len(stages) > 2


def test_repeats_takes_the_least_seen_for_its_last_pass_and_says_what_it_repeats(build, caplog):
    path = write_part(0, [4] * 100)
    build("main", data_files=path, total_tokens=400)
    build("next", data_files=path, after="main", repeats=1.5)
    assert list((documents_in("main") + documents_in("next")).values()) == [2] * 100
    assert "repeats makes the input give 400 tokens that earlier stages trained on" in caplog.text


SCRIPT = """
from pathlib import Path
from tokpack.builders import PackedText

class Mine(PackedText):
    def documents(self, path):
        yield from Path("own.txt").read_text().splitlines()
"""


def test_a_stage_of_a_script_is_known_while_it_gives_the_same_documents(build, tiny):
    Path("mine.py").write_text(SCRIPT)
    Path("own.txt").write_text("1\n2\n")
    tokpack.build("mine.py", tokenizer=tiny, out="main")
    build("next", data_files=write_jsonl("a.jsonl", "123"), after="main")
    assert set(documents_in("next")) == {(3,)}
    Path("own.txt").write_text("1\n3\n")
    with pytest.raises(TokpackError, match="Cannot follow the stage main.*differs from the rows"):
        build("other", data_files="a.jsonl", after="main")


def rewrite(old, new):
    Path("part0.jsonl").write_text(Path("part0.jsonl").read_text().replace(old, new))


def with_old_time(change):
    before = Path("part0.jsonl").stat()
    change()
    os.utime("part0.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: Path("part0.jsonl").unlink(), "No file matches .*part0.jsonl"),
        (lambda: rewrite("7 7", "7"), "Its input part0.jsonl has changed"),
        (lambda: rewrite("7 7", "7 8"), "differs from the rows"),
        (lambda: with_old_time(lambda: rewrite("7 7", "7  ")), "no longer gives the documents"),
        (
            lambda: Path("main/recipe.yaml").write_text(
                Path("main/recipe.yaml").read_text() + "seed: 1\n"
            ),
            "Its recipe.yaml",
        ),
        (lambda: Path("main/recipe.yaml").unlink(), "recipe.yaml"),
        (lambda: shutil.rmtree("main"), "no folder or file"),
        (lambda: tokpack.build("synthetic", out="main", overwrite=True), "a build of synthetic"),
        (
            lambda: tokpack.build(
                "packed_text", "part0.jsonl", tokenizer=GPT2, out="main", overwrite=True
            ),
            "Its tokenizer, .*gpt2, differs",
        ),
    ],
)
def test_a_stage_that_cannot_be_known_exactly_is_an_error(build, tiny, change, message):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=99)
    change()
    keys = {"data_files": write_part(1, [1]), "tokenizer": tiny}
    Path("next.yaml").write_text("builder: packed_text\nafter: main\n")
    with pytest.raises(
        TokpackError, match=f"next.yaml, line 2: Cannot follow the stage .*main.*{message}"
    ):
        tokpack.build("next.yaml", out="next", **keys)
    assert not Path("next").exists()


def test_rows_cached_after_a_recipe_file_do_not_hide_that_its_folder_is_stale(build, tiny):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    rewrite("7 7", "7 8")
    options = {"data_files": "part0.jsonl", "tokenizer": tiny}
    tokpack.load_dataset("packed_text", after="main/recipe.yaml", **options)
    with pytest.raises(TokpackError, match="differs from the rows"):
        tokpack.load_dataset("packed_text", after="main", **options)


def test_input_that_was_only_copied_is_still_known(build):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    os.utime("part0.jsonl", (5, 5))
    build("next", data_files="part0.jsonl", after="main")
    assert len(documents_in("main") + documents_in("next")) == 30


def test_a_circle_is_an_error_and_many_paths_to_a_stage_are_not(build, tiny):
    def write(name, *after):
        keys = {"builder": "packed_text", "tokenizer": tiny, "data_files": path, "total_tokens": 4}
        Path(f"{name}.yaml").write_text(json.dumps(keys | {"after": [f"{a}.yaml" for a in after]}))

    path = write_part(0, [0] * 30)
    for number in range(16):
        write(number, *range(number))
    assert tokpack.stats("15.yaml")["train"]["text_tokens"] == 3
    write(0, 2)
    with pytest.raises(
        TokpackError, match="The stages go in a circle: .*0.yaml comes before itself"
    ):
        tokpack.stats("1.yaml")
    build("main", data_files=path, total_tokens=8)
    with pytest.raises(TokpackError, match="main holds an earlier stage"):
        build("main", data_files=path, after="main", overwrite=True)


@pytest.mark.parametrize("name", ["mix", "decontaminated"])
def test_a_stage_follows_a_folder_of_the_second_release(name):
    pinned_2.copy_pins()
    folder = Path("release-2", name)
    tokenizer, texts = "release-1/tokenizer", "release-1/input/texts.jsonl"
    rows = {s: flat(pieces(folder_rows(folder, s))) for s in tokpack.ledger(folder)}
    spelled = {split: f" {words(ids)} " for split, ids in rows.items()}
    everything = {
        "tokenizer": tokenizer,
        "seq_len": 4096,
        "packing": "none",
        "short_rows": "keep",
        "min_tokens": 20,
    }
    tokpack.build("packed_text", texts, out="all", **everything)
    tokpack.build("packed_text", texts, out="next", after=folder, **everything)
    unused = [
        ids
        for ids in pieces(folder_rows("all"))
        if not any(f" {words(ids)} " in s for s in spelled.values())
    ]
    assert pieces(folder_rows("next")) == unused and 0 < len(unused) < len(folder_rows("all"))


def test_ranks_tokenize_the_earlier_stages_too(build, tiny):
    build("main", data_files=write_part(0, [4] * 30), total_tokens=80)
    options = {
        "data_files": [write_part(1, [4] * 30), "part0.jsonl"],
        "after": "main",
        "unit_bytes": 400,
    }
    build("alone", **options)
    with pytest.raises(TokpackError, match="tokpack tokenize"):
        build("out", rank=0, world_size=2, token_cache="shared", **options)
    for rank in "01":
        flags = [
            "alone/recipe.yaml",
            "--token-cache",
            "shared",
            "--world-size",
            "2",
            "--rank",
            rank,
        ]
        CliRunner().invoke(app, ["tokenize", *flags], catch_exceptions=False)
    for rank in (0, 1, None):
        build(
            "out",
            rank=rank,
            world_size=None if rank is None else 2,
            token_cache="shared",
            **options,
        )
    assert folder_rows("out") == folder_rows("alone")


ANNEAL = """
builder: packed_text
after: main
stable_sample: true
seq_len: 128
packing: best_fit
unit_bytes: 2000
validation_fraction: 0.1
mix:
  web: {data_files: web.jsonl, min_tokens: 12, max_tokens: 40, repeats: 0.3}
  chats: {builder: packed_chat, data_files: chats.jsonl, repeats: 1.5}
"""


@pytest.fixture
def anneal():
    """The provenance of a stage that has all the options of stages at once."""
    write_jsonl("web.jsonl", [f"Page {n}." + " So it is." * (n % 12) for n in range(150)])
    write_jsonl("chats.jsonl", [{"prompt": f"Say {n}.", "completion": f"{n}"} for n in range(30)])
    options = {"tokenizer": SMOL, "workers": 1, "validation_fraction": 0.2}
    tokpack.build("packed_text", "web.jsonl", total_tokens=1000, out="main", **options)
    Path("anneal.yaml").write_text(f"{ANNEAL}tokenizer: {SMOL}\n")
    return tokpack.build("anneal.yaml", out="anneal", workers=1)


def test_an_anneal_with_chats_is_foreseen_shown_verified_streamed_and_rebuilt(anneal):
    ledgers, foreseen = tokpack.ledger("anneal"), tokpack.stats("anneal.yaml")
    web, chats = ledgers["train"]["parts"].values()
    assert set(web["skipped_by_reason"]) == {"length", "held_out_earlier", "not_sampled"}
    assert web["available_tokens_seen_before"] > web["tokens_seen_before"] == 0
    assert round(chats["repeats"], 1) == 1.5 and chats["supervised_share"] < chats["share"]
    for split, ledger in ledgers.items():
        del foreseen[split]["length_percentiles"]
        assert foreseen[split] == ledger
        streamed = tokpack.load_dataset("anneal.yaml", streaming=True, split=split)
        assert list(streamed) == folder_rows("anneal", split)
    printed = [
        CliRunner().invoke(app, words, env={"COLUMNS": "200"}).stdout
        for words in (["stats", "anneal.yaml"], ["inspect", "anneal"])
    ]
    for text in (*printed, Path("anneal/README.md").read_text()):
        assert "seen before" in text and f"{chats['supervised_share']:.2%}" in text
    assert tokpack.verify("anneal", against="anneal/recipe.yaml", sample=None) == anneal
    tokpack.build("anneal/recipe.yaml", out="again", workers=1)
    assert folder_files("again") == folder_files("anneal")


def test_ranks_build_an_anneal_with_chats(anneal):
    for rank in "01":
        flags = ["--token-cache", "shared", "--world-size", "2", "--rank", rank]
        assert CliRunner().invoke(app, ["tokenize", "anneal.yaml", *flags]).exit_code == 0
    for share in ({"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}, {}):
        tokpack.build("anneal.yaml", out="out", token_cache="shared", workers=1, **share)
    assert folder_files("out") == folder_files("anneal")
