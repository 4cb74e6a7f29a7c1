"""`stable_sample`: a document's content decides whether and where it is drawn."""

import hashlib
import json
from collections import Counter
from itertools import permutations
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.mixed import document, units_of

import tokpack

from support import EOS, flat, words, write_jsonl

LONGEST = 3 + 5 + 1


def corpus(random, part, count):
    return [document(part, number, random.randrange(6)) for number in range(count)]


def units(tiny, parts, **options):
    """`parts` are, by name, a share and the documents of each file."""
    mix = {
        name: {
            "share": share,
            "data_files": [
                write_jsonl(f"{name}{n}.jsonl", map(words, f)) for n, f in enumerate(files)
            ],
        }
        for name, (share, *files) in parts.items()
    }
    return units_of(tiny, mix=mix, stable_sample=True, unit_bytes=800, **options)


def drawn(*arguments, **options):
    return Counter(map(tuple, flat(units(*arguments, **options))))


@settings(max_examples=15)
@given(st.integers().map(Random), st.sampled_from([1, 3]), st.sampled_from(["none", "best_fit"]))
def test_a_stable_sample_changes_only_by_what_changed(tiny, random, repeats, packing):
    a, b = corpus(random, 1, 120), corpus(random, 2, 60)
    a += a[:9] + b[:9]  # Copies, within a part and between the two.
    total = random.randrange(100, 500 * repeats)
    options = {
        "max_repeats": repeats,
        "total_tokens": total,
        "seed": random.randrange(9),
        "packing": packing,
    }
    parts = {"a": (2, a), "b": (1, b)}
    rows = units(tiny, parts, **options)
    first = Counter(map(tuple, flat(rows)))

    mixed = random.sample(a, len(a))
    assert units(tiny, {"z": (1, b[::-1]), "y": (2, mixed[:50], mixed[50:])}, **options) == rows
    assert (
        drawn(tiny, parts, **options | {"total_tokens": total + random.randrange(1, 300)}) >= first
    )
    assert drawn(tiny, parts, **options | {"seed": 9}) != first

    removed, added = random.sample(a[9:120], 4), corpus(random, 3, 3)
    second = drawn(
        tiny, {"a": (2, [*added, *(d for d in a if d not in removed)]), "b": (1, b)}, **options
    )
    changed = {(*ids, EOS) for ids in removed + added}
    lost, gained = (
        sum(len(ids) * n for ids, n in difference.items() if ids not in changed)
        for difference in (first - second, second - first)
    )
    # The quota's edge moves one way, by as much as the changed documents gave or took.
    moved = abs(sum(len(ids) * (first[ids] - second[ids]) for ids in changed))
    assert not (lost and gained) and lost + gained <= moved + LONGEST


def test_the_order_of_parts_does_not_decide_which_keeps_a_duplicate(tiny):
    large = corpus(Random(0), 1, 90)
    small = large[:20] + corpus(Random(0), 2, 20)
    first, second = (
        units(tiny, dict(parts), dedup=True, total_tokens=200)
        for parts in permutations({"a": (1, large), "b": (1, small)}.items())
    )
    assert first == second


def test_copies_are_spread_out(tiny):
    documents = corpus(Random(0), 1, 400)
    for parts in ({"a": (1, documents * 2)}, {"a": (1, documents), "b": (1, documents)}):
        total = sum(len(ids) + 1 for ids in documents)
        found = units(tiny, parts, total_tokens=total)
        # Each copy is drawn with a chance of a half. The bound is four standard deviations.
        assert abs(list(Counter(map(tuple, flat(found))).values()).count(1) - 200) < 40
        assert sum(len(unit) - len(set(map(tuple, unit))) for unit in found) < 25


def test_the_stable_order_is_pinned(tiny):
    a = [document(1, n, n % 6) for n in range(60)]
    parts = {"a": (7, a + a[:5]), "b": (3, [document(2, n, n % 4) for n in range(9)])}
    found = [units(tiny, parts, max_repeats=4, seed=3, packing=p) for p in ("concat", "best_fit")]
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == "10224e532aa9f14b"


def test_it_is_off_by_default_and_changes_the_fingerprint(tiny):
    path = write_jsonl("a.jsonl", map(words, corpus(Random(0), 1, 50)))
    plain, stable = (
        tokpack.build("packed_text", path, tokenizer=tiny, total_tokens=99, out=f"{n}", **options)
        for n, options in enumerate([{}, {"stable_sample": True}])
    )
    assert plain["fingerprint"] != stable["fingerprint"] and plain["splits"] != stable["splits"]
