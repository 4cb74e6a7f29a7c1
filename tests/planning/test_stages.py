"""`after`: what each stage of a run draws, counted from its rows."""

import json
import logging
import math
import os
import re
from collections import Counter
from pathlib import Path
from random import Random

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import document, write_part
from mixing.test_splits import is_held_out
from planning.staged import WHOLE, documents_in

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.processors import Positions

from support import SMOL, flat, folder_rows, words, write_jsonl


def tokens(documents):
    return sum(len(ids) + 1 for ids in documents)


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
        assert re.findall(r"and tokenized (\d+)", caplog.text) == ["240"]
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


def test_a_conversation_was_seen_as_often_as_its_most_drawn_sample(tiny):
    turns = [{"role": role, "content": "1"} for role in ["user", "assistant"] * 2]
    template = "{% for m in messages %}{{ m.role | length }} {{ m.content }} </s> {% endfor %}"
    options = {"data_files": write_jsonl("a.jsonl", [{"messages": turns}]), "tokenizer": tiny}
    options |= WHOLE | {"chat_template": template, "supervise": "each", "workers": 1}
    tokpack.build("packed_chat", out="main", repeats=1.1, **options)
    assert sorted(documents_in("main").values()) == [1, 2]
    with pytest.raises(TokpackError, match="has 0 of its .* left after the earlier stages"):
        tokpack.build("packed_chat", out="next", after="main", max_repeats=2, **options)
