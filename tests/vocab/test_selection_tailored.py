import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from tokpack import select_vocab
from tokpack.vocab import coverage as coverage_module

from support import GPT2, auto_tokenizer, flat, words, write_jsonl

SPECIAL = {97, 98, 99}
TAILOR = {"method": "vocab_tailor", "input_column": "source", "output_column": "target"}
documents = st.lists(st.sampled_from([0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 96, 99]), max_size=8)


def plain_tailor(pairs, size=None, miss_rate=None, required=SPECIAL):
    needs = Counter(i for source, target in pairs for i in set(target) - set(source) - required)
    ranked = sorted(needs, key=lambda i: (-needs[i], i))
    if size is None:
        allowed = Fraction(str(miss_rate)) * sum(bool(target) for _, target in pairs)
        while ranked and needs[ranked[-1]] <= allowed:
            allowed -= needs[ranked.pop()]
        return sorted(required | set(ranked))
    read, written = (Counter(flat(half)) for half in zip(*pairs, strict=True))
    kept = set(required)
    for i in ranked + sorted(range(100), key=lambda i: (-written[i], -read[i], i)):
        if len(kept) < size:
            kept.add(i)
    return sorted(kept)


def plain_shares(ids, pairs):
    hits = [[i in ids or i in source for i in target] for source, target in pairs if target]
    return np.mean(flat(hits)), np.mean([all(line) for line in hits])


def write_pairs(path, pairs):
    return write_jsonl(path, [{"source": words(a), "target": words(b)} for a, b in pairs])


def zipf_pairs(count):
    rng = np.random.default_rng(0)
    return [
        tuple((rng.zipf(1.5, rng.integers(1, most)) * 7 % 97).tolist() for most in (9, 4))
        for _ in range(count)
    ]


@settings(max_examples=120)
@given(
    pairs=st.lists(st.tuples(documents, documents), max_size=20),
    keep=st.sets(st.integers(0, 9), max_size=2),
    limit=st.fixed_dictionaries({"size": st.integers(5, 20)})
    | st.fixed_dictionaries({"miss_rate": st.integers(0, 20).map(lambda n: n / 20)}),
    data=st.data(),
)
def test_it_equals_a_plain_loop_in_any_order(tiny, pairs, keep, limit, data):
    pairs = [*pairs, ([3], [6])]
    file = write_pairs("in.jsonl", data.draw(st.permutations(pairs)))
    vocab = select_vocab(file, tokenizer=tiny, keep=keep, **TAILOR, **limit)
    ids = vocab.ids.tolist()
    assert ids == plain_tailor(pairs, required=SPECIAL | keep, **limit)
    assert (vocab.coverage["tokens"], vocab.coverage["documents"]) == plain_shares(ids, pairs)
    assert 1 - vocab.coverage["documents"] <= limit.get("miss_rate", 1) + 1e-9


@settings(max_examples=8)
@given(seed=st.integers(0, 99), workers=st.integers(2, 3), unit_bytes=st.integers(800, 6000))
def test_ids_and_coverage_ignore_order_units_and_workers(
    tiny, monkeypatch, seed, workers, unit_bytes
):
    monkeypatch.setattr(coverage_module, "SAMPLE_TOKENS", 60)
    pairs, options = zipf_pairs(300), {"tokenizer": tiny, "miss_rate": 0.3, **TAILOR}
    first = select_vocab(write_pairs("a.jsonl", pairs), workers=1, **options)
    random.Random(seed).shuffle(pairs)
    files = [write_pairs("b.jsonl", pairs[:99]), write_pairs("c.jsonl", pairs[99:])]
    second = select_vocab(files, workers=workers, unit_bytes=unit_bytes, **options)
    assert first.ids.tolist() == second.ids.tolist() == plain_tailor(pairs, miss_rate=0.3)
    assert first.coverage == second.coverage and first.coverage["sampled"]["documents"] <= 60


def test_held_out_pairs_are_judged_with_their_own_input_at_every_size(tiny):
    pairs = zipf_pairs(400)
    coverage = select_vocab(
        write_pairs("a.jsonl", pairs), size=20, tokenizer=tiny, **TAILOR
    ).coverage
    held = [pair for pair in pairs if xxh3_64_intdigest(np.array(pair[1], "<i4")) % 10 == 0]
    others = [pair for pair in pairs if pair not in held]
    assert len(held) > 10 and len(coverage["by_size"]) == 6
    for line in coverage["by_size"]:
        expected = plain_shares(plain_tailor(others, line["size"]), held)
        assert (line["held_out_tokens"], line["held_out_documents"]) == expected


def test_a_miss_rate_is_the_decimal_that_was_written(tiny):
    pairs = [([0], [i]) for i in range(1, 31)] + [([0], [0])] * 70
    vocab = select_vocab(write_pairs("a.jsonl", pairs), miss_rate=0.29, tokenizer=tiny, **TAILOR)
    assert vocab.ids.tolist() == [1, 97, 98, 99]


@pytest.mark.parametrize("tokenizer", [GPT2, "google-bert/bert-base-uncased"])
def test_scripts_keep_their_letters_with_digits_and_punctuation(tokenizer):
    texts = {"Latin": "café, 42!", "Cyrillic": "мир, 42!", "Han": "中文"}
    file = write_jsonl("a.jsonl", [{"source": "x", "target": text} for text in texts.values()])
    full = auto_tokenizer(tokenizer)
    for scripts in (["Cyrillic"], "latin,Han"):
        vocab = select_vocab(file, miss_rate=0, scripts=scripts, tokenizer=tokenizer, **TAILOR)
        for script, text in texts.items():
            is_covered = set(full.encode(text)) <= set(vocab.ids.tolist())
            assert is_covered == (script.lower() in str(scripts).lower())


def test_neither_spare_slots_nor_the_start_of_a_character_bring_back_another_script():
    file = write_jsonl("a.jsonl", [{"source": "x", "target": " the 42\u4e16"}])
    ids = set(select_vocab(file, size=8, scripts="Greek", **TAILOR).ids.tolist())
    # The bytes E4 B8 start only characters of Han. The byte 96 ends characters of any script.
    x, the, number, start, end = auto_tokenizer(GPT2).encode("x the 42\u4e16")
    assert {number, end} <= ids and ids.isdisjoint({x, the, start})
