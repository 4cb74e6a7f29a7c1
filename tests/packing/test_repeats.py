"""Under best fit, the repeats of a document lie in different rows, about a pass apart."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from mixing.mixed import pieces, write_part

import tokpack
from tokpack.packing.best_fit import plan_rows

from support import SMOL, flat, folder_rows, write_jsonl


def check_spread(rows, seq_len, passes):
    held = [list(map(tuple, pieces([row]))) for row in rows]
    assert sum(len(set(row)) < len(row) for row in held) < 0.05 * len(rows)
    lengths = np.array(list(map(len, flat(held))))
    plain = plan_rows(lengths, seq_len).max() + 1
    assert lengths.sum() / seq_len * (1 / plain - 1 / len(rows)) <= 0.005
    places = defaultdict(list)
    for number, row in enumerate(held):
        for piece in row:
            places[piece].append(number)
    gaps = np.concatenate([np.diff(numbers) for numbers in places.values()]) * passes / len(rows)
    assert 0.7 < np.median(gaps) < 1.3 and np.mean(gaps < 0.25) < 0.1
    return Counter(flat(held))


def test_three_epochs_of_chats_do_not_fall_into_one_step():
    sizes = np.random.default_rng(0).lognormal(4.5, 0.6, 200).astype(int)
    chats = [{"prompt": f"Say {n}.", "completion": "so " * size} for n, size in enumerate(sizes)]
    mix = {"a": {"data_files": write_jsonl("a.jsonl", chats), "share": 1, "max_repeats": 3}}
    tokpack.build("packed_chat", mix=mix, tokenizer=SMOL, out="out", workers=1)
    assert list(check_spread(folder_rows("out"), 1024, 3).values()) == [3] * 200


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    ("documents", "repeats", "others"), [(200, 2.5, 0), (60, 10, 0), (20, 30, 900), (3, 90, 1500)]
)
def test_repeats_of_text_are_spread(tiny, documents, repeats, others, shuffle):
    lengths = np.random.default_rng(documents).integers(20, 90, documents + others)
    sizes = [int((some + 4).sum()) for some in np.split(lengths, [documents])]
    mix = {"a": {"data_files": write_part(1, lengths[:documents]), "share": sizes[0] * repeats}}
    if others:
        mix["b"] = {"data_files": write_part(2, lengths[documents:]), "share": sizes[1]}
    options = {"packing": "best_fit", "seq_len": 400, "max_repeats": repeats, "shuffle": shuffle}
    if others:
        options["total_tokens"] = int(sizes[0] * repeats + sizes[1])
    tokpack.build("packed_text", mix=mix, tokenizer=tiny, out="out", workers=1, **options)
    counts = check_spread(folder_rows("out"), 400, repeats)
    assert len(counts) == documents + others and max(counts.values()) == np.ceil(repeats)


def test_passes_stay_apart_in_a_unit_of_several_windows(tiny, monkeypatch):
    monkeypatch.setattr("tokpack.packing.best_fit._WINDOW_DOCUMENTS", 1000)
    path = write_part(1, [6] * 1000)
    options = {"packing": "best_fit", "seq_len": 100, "total_tokens": 30_000, "max_repeats": 3}
    tokpack.build("packed_text", path, tokenizer=tiny, out="out", workers=1, **options)
    assert len(check_spread(folder_rows("out"), 100, 3)) == 1000


def test_copies_share_a_row_rather_than_leave_it_empty(tiny):
    options = {"packing": "best_fit", "seq_len": 100, "total_tokens": 1000, "max_repeats": 50}
    path = write_part(1, [6, 6])
    rows = tokpack.load_dataset("packed_text", data_files=path, tokenizer=tiny, **options)["train"]
    assert [sum(row["seq_lengths"]) for row in rows] == [100] * 10
