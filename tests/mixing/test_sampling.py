"""What holds of a mix, counted from its rows."""

import hashlib
import json
import math
import multiprocessing
import re
import resource
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import document, documents_of, pieces, tokens_by_part, units_of, write_part

import tokpack
from tokpack import TokpackError
from tokpack.packing.shuffle import scrambled

from support import EOS, SMOL, flat, folder_rows, write_jsonl

LONGEST = 3 + 12 + 1
PARTS = st.lists(
    st.tuples(st.lists(st.integers(0, 12), min_size=4, max_size=30), st.integers(1, 9)),
    min_size=1,
    max_size=3,
)


def mix_of(parts, repeats):
    return {
        f"p{n}": {"data_files": write_part(n, lengths), "share": share, "max_repeats": repeats}
        for n, (lengths, share) in enumerate(parts)
    }


@settings(max_examples=25)
@given(PARTS, st.sampled_from([1, 1.5, 3]), st.sampled_from([None, 0.5, 1]), st.integers(0, 3))
def test_shares_passes_and_units_hold(tiny, parts, repeats, fraction, seed):
    shares = [Fraction(share, sum(s for _, s in parts)) for _, share in parts]
    available = [sum(n + 4 for n in lengths) for lengths, _ in parts]
    most = math.floor(min(int(a * repeats) / s for a, s in zip(available, shares, strict=True)))
    total = fraction and int(most * fraction)
    options = {"mix": mix_of(parts, repeats), "total_tokens": total, "seed": seed}
    units = units_of(tiny, unit_bytes=400, **options)
    found = tokens_by_part(flat(units))
    ledger = tokpack.stats("packed_text", tokenizer=tiny, workers=1, **options)["train"]
    for part, (lengths, _) in enumerate(parts):
        own = [[tuple(ids) for ids in unit if ids[0] == part] for unit in units]
        # It stops with the first document that reaches its quota, which lies in its last unit.
        quota, last = (total or most) * shares[part], [unit for unit in own if unit][-1]
        assert quota <= found[part] < quota + max(map(len, last))
        for unit in units:
            due = found[part] / found.total() * sum(map(len, unit))
            assert abs(tokens_by_part(unit)[part] - due) <= LONGEST * len(parts)
        seen = Counter({(*document(part, n, size), EOS): 0 for n, size in enumerate(lengths)})
        for unit in own:
            seen.update(unit)
            assert len(seen) == len(lengths) and max(seen.values()) - min(seen.values()) <= 1
        figures = ledger["parts"][f"p{part}"]
        assert (figures["tokens"], figures["available_tokens"]) == (found[part], available[part])
        assert figures["share"] == pytest.approx(found[part] / found.total(), abs=1e-6)
        assert figures["repeats"] == pytest.approx(found[part] / available[part], abs=1e-6)
        assert figures["skipped_documents"] == list(seen.values()).count(0)
        used = figures["documents"] - figures["skipped_documents"] + figures["repeated_documents"]
        assert used == seen.total()
    assert ledger["text_tokens"] + ledger["special_tokens"] == found.total()


@pytest.mark.parametrize("seed", range(3))
def test_the_shuffle_is_global(tiny, seed):
    path = write_part(0, [0] * 4000)
    units = units_of(tiny, data_files=path, shuffle=True, seed=seed, unit_bytes=6400)
    numbers = [[ids[1] * 90 + ids[2] for ids in unit] for unit in units]
    assert len(units) == 10 and sorted(flat(numbers)) == list(range(4000))
    # Each bound is four standard deviations.
    assert abs(np.corrcoef(flat(numbers), range(4000))[0, 1]) < 4 / 4000**0.5
    unit_of = {number: index for index, unit in enumerate(numbers) for number in unit}
    together = sum(unit_of[a] == unit_of[b] for a, b in pairwise(range(4000)))
    assert abs(together - 400) < 4 * (4000 * 0.09) ** 0.5


def test_parts_are_shuffled_together_and_each_pass_has_its_own_order(tiny):
    mix = mix_of([([0] * 400, 1), ([0] * 100, 1)], 4)
    (unit,) = units_of(tiny, mix=mix)
    changes = sum(a[0] != b[0] for a, b in pairwise(unit))
    assert len(unit) == 800 and abs(changes - 400) < 60
    units = units_of(
        tiny, data_files="part1.jsonl", total_tokens=1000, max_repeats=3, unit_bytes=800
    )
    halves = [{tuple(ids) for ids in unit} for unit in units]
    assert [len(half) for half in halves] == [50] * 5
    assert all(10 < len(halves[a] & halves[b]) < 40 for a, b in [(0, 2), (0, 4), (2, 4)])


def test_without_shuffle_a_sample_is_random_and_in_the_inputs_order(tiny):
    found = documents_of(tiny, data_files=write_part(0, [0] * 90), total_tokens=120, shuffle=False)
    numbers = [ids[2] for ids in found]
    assert len(numbers) == 30 and numbers == sorted(numbers) and numbers[-1] > 60


def test_other_splits_have_every_document_once_and_parts_without_shares_are_whole(tiny):
    paths = [write_part(n, [n] * 20) for n in range(4)]
    mix = {
        "a": {"data_files": {"train": paths[0], "test": paths[1]}},
        "b": {"data_files": {"train": paths[2], "test": paths[3]}},
    }
    whole = {n: 20 * (n + 4) for n in range(4)}
    assert tokens_by_part(flat(units_of(tiny, mix=mix))) == {0: whole[0], 2: whole[2]}
    sampled = {"mix": mix, "share": 1, "total_tokens": 30}
    test = flat(units_of(tiny, split="test", **sampled))
    assert tokens_by_part(test) == {1: whole[1], 3: whole[3]} and len(set(map(tuple, test))) == 40


@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
def test_shares_count_what_is_left_after_overflow(tiny, overflow):
    mix = mix_of([([1, 30] * 100, 1), ([1] * 200, 1)], 1)
    options = {"packing": "best_fit", "seq_len": 10, "overflow": overflow, "origins": True}
    tokpack.build("packed_text", tokenizer=tiny, mix=mix, total_tokens=800, out="out", **options)
    found = Counter()
    for row in folder_rows("out"):
        for part, length in zip(row["doc_part"], row["seq_lengths"], strict=True):
            found[part] += length
    assert 400 <= found["p0"] < 400 + (34 if overflow == "split" else 10) and found["p1"] == 400
    tokpack.verify("out")


def test_the_order_is_pinned(tiny):
    def splitmix(state):
        z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    start = int(hashlib.sha256(b'[3, "a"]').hexdigest()[:16], 16)
    expected = [splitmix((start + n * 0x9E3779B97F4A7C15) % 2**64) for n in range(5)]
    assert scrambled(5, 3, "a").tolist() == expected
    mix = mix_of([(list(range(12)) * 5, 7), (list(range(9)), 3)], 4)
    options = {"tokenizer": tiny, "unit_bytes": 500, "seq_len": 32, "validation_fraction": 0.2}
    rows = tokpack.load_dataset("packed_text", mix=mix, **options)
    text = json.dumps({split: pieces(rows[split]) for split in rows})
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "a00a213fb265abbc"


def test_each_seed_draws_its_own_sample(tiny):
    options = {"data_files": write_part(0, [0] * 90), "total_tokens": 120, "shuffle": False}
    first, again, other = (documents_of(tiny, seed=seed, **options) for seed in (1, 1, 2))
    assert first == again and len({*map(tuple, first)} & {*map(tuple, other)}) < 20


def test_a_share_or_a_total_that_is_a_tenth_off_is_warned_of(tiny, caplog):
    web = {"data_files": write_part(0, [6] * 200), "share": 95}
    mix = {"web": web, "book": {"data_files": write_part(1, [1996]), "share": 5}}
    ledger = tokpack.stats("packed_text", tokenizer=tiny, mix=mix, total_tokens=1000)["train"]
    assert ledger["parts"]["book"]["tokens"] == 2000
    assert "'book' is 67.8% of the tokens, not 5.0%" in caplog.text
    assert "'web' is 32.2% of the tokens, not 95.0%" in caplog.text
    assert "2,950 tokens, not the 1,000 of total_tokens" in caplog.text
    caplog.clear()
    tokpack.load_dataset("packed_text", tokenizer=tiny, data_files="part0.jsonl", total_tokens=18)
    assert "20 tokens, not the 18" in caplog.text
    caplog.clear()
    tokpack.stats("packed_text", "part0.jsonl", tokenizer=tiny, total_tokens=19)
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "lengths", "cause"),
    [
        ({"dedup": True}, [1, 2], "2 skipped as duplicate"),
        ({"packing": "best_fit", "overflow": "drop", "seq_len": 8}, [9] * 3, "3 longer than a row"),
        ({"validation_fraction": 0.999}, [9] * 3, "3 in other splits"),
        ({}, [], "holds no documents"),
    ],
)
def test_an_emptied_part_gives_the_true_cause(tiny, options, lengths, cause):
    write_part(0, lengths)
    Path("part0.jsonl").rename("b.jsonl")
    mix = {"b": "b.jsonl"} if "validation_fraction" in options else {}
    mix |= {"a": write_part(0, [1, 2, 3]), "b": "b.jsonl"}
    with pytest.raises(TokpackError, match=f"The part 'b' has no tokens for train: .*{cause}"):
        tokpack.stats("packed_text", tokenizer=tiny, mix=mix, share=1, **options)


def test_every_remedy_for_too_few_tokens_works(tiny):
    mix = {"a": write_part(0, [6] * 20), "b": write_part(1, [6] * 3), "c": write_part(2, [6] * 99)}

    def remedies(total, **options):
        with pytest.raises(TokpackError) as refusal:
            run(total_tokens=total, **options)
        found = re.findall(
            r"(max_repeats|total_tokens) to (?:at most )?([\d,.]*\d)", str(refusal.value)
        )
        return {name: json.loads(value.replace(",", "")) for name, value in found}

    def run(**options):
        return tokpack.stats(
            "packed_text", tokenizer=tiny, share=1, workers=1, **{"mix": mix} | options
        )

    assert remedies(1000) == {"max_repeats": 11.14, "total_tokens": 90}
    assert run(total_tokens=1000, max_repeats=11.14) and run(total_tokens=90)
    assert remedies("1T") == {"total_tokens": 90}
    assert remedies(1000, max_repeats=0.01) == {"max_repeats": 11.14}
    mix["b"] = {"data_files": mix["b"], "max_repeats": 2}
    with pytest.raises(TokpackError, match="Set max_repeats to 1.67 in 'a' and 11.14 in 'b'"):
        run(total_tokens=1000)


def test_a_plan_that_cannot_fit_in_memory_is_refused_with_what_it_needs(tiny):
    path = write_jsonl("a.jsonl", [{"text": [1]}] * 300_000)
    options = {"tokenizer": tiny, "total_tokens": "6B", "max_repeats": 10_000, "workers": 1}

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (20 * 10**9, 20 * 10**9))
        with pytest.raises(
            TokpackError, match=r"3,000,000,000 documents.* about 60.0 GB of memory"
        ):
            tokpack.stats("packed_text", path, **options)

    (process := multiprocessing.get_context("fork").Process(target=capped)).start()
    process.join()
    assert process.exitcode == 0


def test_an_option_that_every_part_overrides_is_warned_of(tiny, caplog):
    own = {"share": 1, "max_repeats": 2, "text_column": "text"}
    mix = {name: {"data_files": write_part(n, [1] * 9), **own} for n, name in enumerate("ab")}
    tokpack.stats("packed_text", tokenizer=tiny, mix=mix, max_repeats=1, text_column="x", seed=1)
    assert [record.message for record in caplog.records] == [
        f"{name} changed nothing, since every part sets its own."
        for name in ("max_repeats", "text_column")
    ]
    caplog.clear()
    del mix["a"]["max_repeats"]
    tokpack.stats("packed_text", tokenizer=tiny, mix=mix, max_repeats=1)
    assert not caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"text_column": "other"},
        {"data_files": "missing.jsonl"},
        {"data_files": "broken.parquet"},
        {"validation_docs": 5},
        {"filters": "score>1"},
        {"max_docs": -1},
        {},
    ],
)
def test_an_error_inside_a_part_names_the_part(tiny, options):
    Path("broken.parquet").write_text("not Parquet")
    mix = {"fine": write_part(0, [1]), "odd": {"data_files": write_part(1, [1, 20]), **options}}
    packing = {"packing": "none", "overflow": "error", "seq_len": 10}
    with pytest.raises(TokpackError, match="the part 'odd'"):
        tokpack.build("packed_text", tokenizer=tiny, mix=mix, out="out", **packing)


def test_shares_leave_out_a_chat_that_is_truncated_before_its_answer():
    chats = [{"prompt": "Well " * words, "completion": "so " * 60} for words in (1, 90, 2, 80)]
    options = {"tokenizer": SMOL, "seq_len": 64, "overflow": "truncate"}
    ledger = tokpack.stats("packed_chat", mix={"a": write_jsonl("a.jsonl", chats)}, **options)
    assert ledger["train"]["parts"]["a"]["available_tokens"] == ledger["train"]["row_tokens"] == 128


def test_each_part_has_its_own_encoding(tiny):
    path = write_jsonl("a.jsonl", [{"text": "1", "body": "2"}])
    mix = {"a": path, "b": {"data_files": path, "text_column": "body", "doc_eos": False}}
    assert units_of(tiny, mix=mix, shuffle=False) == [[[1, EOS], [2]]]
