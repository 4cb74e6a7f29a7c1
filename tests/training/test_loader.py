import copy
import functools
import json
import pickle
import shutil
import threading
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_support import logits_of, numbers, order_of, ranks, tiny_llama

import tokpack
from tokpack import Loader, TokpackError
from tokpack.core.hashing import digest
from tokpack.training.row_groups import RowGroups

from pins import pinned_2, pinned_3
from support import ROOT, counting_documents, flat, folder_rows, run_python, words, write_jsonl

RELEASED = [ROOT / "tests/pins/release-1/parquet", ROOT / "tests/pins/release-2/mix"]


def as_lists(rows):
    return [{k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in r.items()} for r in rows]


@pytest.fixture
def reads(monkeypatch):
    """The number of each row group that is read."""
    found, read = [], RowGroups.read
    monkeypatch.setattr(
        RowGroups, "read", lambda self, group: found.append(group) or read(self, group)
    )
    return found


@settings(max_examples=40)
@given(
    rows=st.sampled_from([1, 5, 64, 203]),
    seed=st.none() | st.integers(0, 2**70),
    epochs=st.integers(1, 3),
    legs=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(0, 12)), max_size=4),
    last=st.tuples(st.integers(1, 5), st.integers(1, 9), st.none()),
)
def test_a_run_resumed_on_other_ranks_gives_each_row_of_each_epoch_once(
    numbered, rows, seed, epochs, legs, last
):
    folder, seen, state = numbered[rows], [], None
    for world_size, batch_size, steps in [*legs, last]:
        loaders = ranks(
            folder, world_size, batch_size=batch_size, seed=seed, epochs=epochs, drop_last=False
        )
        for loader in loaders if state else []:
            loader.load_state_dict(json.loads(state))
        step_rows = world_size * batch_size
        assert {len(loader) for loader in loaders} == {-(-rows * epochs // step_rows)}
        length = -(-(rows * epochs - len(seen)) // step_rows)
        ahead = [list(map(loader.row_numbers, range(length)[:steps])) for loader in loaders]
        taken = [list(islice(loader, steps)) for loader in loaders]
        for expected, batches in zip(ahead, taken, strict=True):
            assert len(batches) == (length if steps is None else min(length, steps))
            assert batches == expected
        for step in zip(*taken, strict=True):
            seen += [batch[k] for k in range(batch_size) for batch in step if k < len(batch)]
        (state,) = {json.dumps(loader.state_dict()) for loader in loaders}
        assert json.loads(state)["rows_consumed"] == len(seen)
        if len(seen) == rows * epochs:
            break
    assert seen == order_of(folder, seed=seed, epochs=epochs) and len(seen) == rows * epochs
    for first in range(0, len(seen), rows):
        epoch = seen[first : first + rows]
        assert (epoch if seed is None else sorted(epoch)) == list(range(rows))


def test_the_order_never_changes(numbered):
    """A stored state is a position in this order."""
    assert order_of(numbered[5], seed=3, epochs=2) == [1, 4, 0, 2, 3, 1, 3, 4, 0, 2]
    assert digest(order_of(numbered[9001], epochs=2))[:16] == "29dfa019270c1d39"


def test_each_epoch_and_seed_has_an_order_of_its_own(numbered):
    first, second = np.reshape(order_of(numbered[203], epochs=2), (2, -1))
    assert (first == second).mean() < 0.05 > (first == order_of(numbered[203], seed=1)).mean()


def test_a_sorted_folder_shows_no_trend_and_a_step_has_many_shards(numbered):
    order = np.array(order_of(numbered[9001]))
    assert np.abs(order[:9000].reshape(20, -1).mean(1) / 9001 - 0.5).max() < 0.01
    firsts = [s["first_row"] for s in tokpack.verify(numbered[9001])["splits"]["train"]["shards"]]
    steps = np.searchsorted(firsts, order[:8992], "right").reshape(-1, 16)
    assert len(firsts) > 30 and min(len(set(step)) for step in steps.tolist()) >= 10
    # Nor does a lane go through its row groups, or a group through its rows, in their stored order.
    assert abs(np.corrcoef(np.arange(141), order[::64])[0, 1]) < 0.8
    assert (np.diff(order[::64]) == 1).mean() < 0.2


@pytest.mark.parametrize(("world_size", "times"), [(1, 1), (2, 1), (8, 1), (32, 1), (12, 3)])
def test_all_ranks_together_read_a_row_group_about_once(numbered, reads, world_size, times):
    for loader in ranks(numbered[9001], world_size, batch_size=3, start_row=7, drop_last=False):
        assert len(list(loader)) == len(loader)
    assert len(set(reads)) > 560 and 0.9 * times < len(reads) / len(set(reads)) < 1.2 * times


def test_going_to_a_row_reads_only_what_comes_next_and_row_numbers_nothing(numbered, reads):
    loader = Loader(numbered[9001], batch_size=2, epochs=10**9, start_row=10**12, collate=numbers)
    expected = loader.row_numbers(0)
    assert reads == [] and next(iter(loader)) == expected and len(reads) <= 6


def test_drop_last_gives_whole_steps_and_says_what_it_leaves(numbered, caplog):
    loaders = ranks(numbered[203], 3, batch_size=4, epochs=2)
    taken = [list(loader) for loader in loaders]
    assert {len(batch) for batches in taken for batch in batches} == {4}
    assert Counter(flat(flat(taken))) == Counter(order_of(numbered[203], epochs=2)[:396])
    assert caplog.text.count("leaves out its last 10 rows") == 1
    assert loaders[0].state_dict()["rows_consumed"] == 396


def test_a_batch_that_failed_to_collate_is_not_consumed(numbered):
    loader = Loader(numbered[64], batch_size=8, collate=lambda rows: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(iter(loader))
    assert loader.state_dict()["rows_consumed"] == 0


def test_a_loader_can_be_sent_to_another_process_and_leaves_no_thread(numbered):
    threads = threading.active_count()
    loader = Loader(numbered[203], batch_size=8, start_row=3, collate=numbers)
    next(iter(loader))
    assert threading.active_count() <= threads
    assert next(iter(pickle.loads(pickle.dumps(loader)))) == loader.row_numbers(1)
    assert next(iter(copy.deepcopy(loader))) == loader.row_numbers(1)


@pytest.mark.parametrize("folder", RELEASED)
def test_folders_of_earlier_releases_give_their_rows(folder):
    stored = folder_rows(folder)
    loader = Loader(folder, batch_size=3, drop_last=False, collate=as_lists)
    chosen = flat(loader.row_numbers(step) for step in range(len(loader)))
    assert flat(loader) == [stored[number] for number in chosen]
    assert sorted(chosen) == list(range(len(stored))) != chosen


def test_any_column_comes_as_stored_and_is_the_callers_to_change():
    rows = [
        {"input_ids": [1, 2], "on": [True, False], "gaps": [1, None], "name": "a", "names": ["x"]},
        {"input_ids": [3], "on": [True], "gaps": None, "name": None, "names": []},
    ]
    tokpack.export(datasets.Dataset.from_list(rows), out="rows")

    def spoiling(batch):
        found = as_lists(batch)
        batch[0]["input_ids"][:] = 0
        return found

    assert flat(Loader("rows", batch_size=1, seed=None, epochs=2, collate=spoiling)) == rows * 2


@pytest.mark.parametrize("flatten", [False, True])
def test_a_validation_loss_is_the_same_on_any_number_of_ranks(tiny, flatten):
    write_jsonl("a.jsonl", map(words, counting_documents([5, 9, 3, 11, 7, 6, 10])))
    options = {"seq_len": 12, "packing": "best_fit", "short_rows": "keep"}
    tokpack.build("packed_text", "a.jsonl", tokenizer=tiny, out="rows", **options)
    model, collate = tiny_llama(), tokpack.Collator(flatten=flatten)

    def loss_sum(world_size):
        loaders = ranks("rows", world_size, batch_size=2, drop_last=False, collate=collate)
        return sum(model(**batch, num_items_in_batch=1).loss.item() for batch in flat(loaders))

    assert [loss_sum(2), loss_sum(5), loss_sum(9)] == pytest.approx([loss_sum(1)] * 3)


def test_a_rank_with_no_row_left_has_no_diffusion_loss(numbered):
    collate = tokpack.DiffusionCollator(0, t_range=(1, 1), eos_id=0)
    (batch,) = ranks(numbered[1], 2, batch_size=1, drop_last=False, collate=collate)[1]
    assert tokpack.diffusion_loss(logits_of(tiny_llama(), batch), batch).item() == 0


def test_it_imports_neither_datasets_nor_torch():
    program = (
        "import sys, tokpack; collate = tokpack.Collator(return_tensors='np');"
        f"next(iter(tokpack.Loader({str(RELEASED[0])!r}, batch_size=1, collate=collate)));"
        "print({'datasets', 'torch'} & sys.modules.keys())"
    )
    assert run_python("-c", program).stdout.strip() == "set()"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no split 'test'"),
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"rank": 0, "world_size": 3}, "has 5 rows, too few for a step of 6"),
        ({"start_row": 11}, "cannot start at 11. Set epochs to 3 or more"),
        ({"drop_last": "no"}, "Give True or False"),
        ({"collate": tokpack.Collator}, r"such as tokpack.Collator\(\)"),
    ],
)
def test_mistakes_are_named(numbered, options, message):
    with pytest.raises(TokpackError, match=message):
        Loader(numbered[5], **{"batch_size": 2} | options)


def test_a_state_of_other_rows_or_another_seed_is_refused_and_a_copy_takes_it(numbered):
    state = Loader(numbered[64], batch_size=2, start_row=60).state_dict()
    for folder, seed, given_state, message in [
        (numbered[203], 0, state, "saved on other rows"),
        (numbered[64], None, state, "saved with seed=0"),
        (numbered[64], 0, {"data": state}, "not a Loader's state"),
        (numbered[64], 0, state | {"rows_consumed": -1}, "at least 0"),
    ]:
        with pytest.raises(TokpackError, match=message):
            Loader(folder, batch_size=2, seed=seed).load_state_dict(given_state)
    moved = Loader(shutil.copytree(numbered[64], "moved"), batch_size=2, collate=numbers)
    moved.load_state_dict(state)
    assert len(list(moved)) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-9], lambda b: b"", lambda b: b[:60] + bytes([b[60] ^ 1]) + b[61:]],
    ids=["cut short", "empty", "a flipped bit"],
)
def test_a_damaged_shard_is_named(numbered, damage):
    shard = next(Path(shutil.copytree(numbered[64], "rows"), "data").iterdir())
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(TokpackError, match=f"{shard.name} cannot be read"):
        order_of("rows")


def test_list_gives_the_rows_as_they_are(numbered):
    assert numbers(flat(Loader(numbered[5], batch_size=5, seed=None, collate=list))) == [*range(5)]


def test_a_split_with_no_rows_is_refused_with_a_remedy_that_works(tiny):
    write_jsonl("a.jsonl", map(words, counting_documents([5, 9])))
    files = {"train": "a.jsonl", "test": write_jsonl("b.jsonl", [])}
    tokpack.build("packed_text", files, tokenizer=tiny, seq_len=4, out="rows")
    with pytest.raises(TokpackError, match=r"test split has no rows\. Build some\.$"):
        Loader("rows", "test", batch_size=1, drop_last=False)


@pytest.mark.parametrize("names", [["input_ids"], ["input_ids", "labels"]])
def test_labels_are_int64_as_a_loss_needs_whatever_the_arrays_hold(names):
    row = dict.fromkeys(names, np.array([5, 6, 7], np.int32)) | {"seq_lengths": [3]}
    for make in (tokpack.Collator, functools.partial(tokpack.DiffusionCollator, 9)):
        assert make(return_tensors="np")([row])["labels"].dtype == np.int64


def build_numbers(tiny, documents, out="rows", **options):
    write_jsonl("a.jsonl", map(words, documents))
    settings = {"tokenizer": tiny, "seq_len": 4, "doc_eos": False, "overwrite": True, "workers": 1}
    return tokpack.build("packed_text", "a.jsonl", out=out, **settings | options)


DOCUMENTS = counting_documents([4] * 12)
# One id of a row in the middle differs, and so no count and no first or last row.
EDITED = [*DOCUMENTS[:5], [*DOCUMENTS[5][:3], 77], *DOCUMENTS[6:]]


@pytest.mark.parametrize("options", [{"origins": True}, {"positions": True}])
def test_a_state_fits_a_build_of_the_same_ids_with_other_columns(tiny, options):
    build_numbers(tiny, DOCUMENTS)
    loader = Loader("rows", batch_size=2, collate=lambda rows: [r["input_ids"][0] for r in rows])
    next(batches := iter(loader))
    state, rest = loader.state_dict(), list(batches)
    build_numbers(tiny, DOCUMENTS, **options)
    again = Loader("rows", batch_size=2, collate=lambda rows: [r["input_ids"][0] for r in rows])
    again.load_state_dict(state)
    assert list(again) == rest and len(rest) == 5


@pytest.mark.parametrize(
    ("documents", "options"),
    [(EDITED, {}), (DOCUMENTS, {"seq_len": 8}), (DOCUMENTS, {"unit_bytes": 100})],
    ids=["one id", "other rows", "other shards, and so another order"],
)
def test_a_state_fits_no_build_of_other_ids(tiny, documents, options):
    build_numbers(tiny, DOCUMENTS)
    state = Loader("rows", batch_size=2).state_dict()
    build_numbers(tiny, documents, **options)
    with pytest.raises(TokpackError, match=r"saved on other rows.*start on these\.$"):
        Loader("rows", batch_size=2).load_state_dict(state)


def test_a_state_from_a_folder_with_no_hash_of_its_ids_is_told_the_way_to_a_rebuild():
    pinned_2.copy_pins()
    loader = Loader(pinned_3.MAIN, batch_size=3, collate=numbers)
    next(batches := iter(loader))
    tokpack.build(f"{pinned_3.MAIN}/recipe.yaml", out="again", workers=1)
    with pytest.raises(TokpackError, match="give start_row=3"):
        Loader("again", batch_size=3).load_state_dict(loader.state_dict())
    assert list(Loader("again", batch_size=3, start_row=3, collate=numbers)) == list(batches)


@pytest.mark.parametrize(
    ("open_rows", "loops_before"),
    [(tokpack.stream, 0), *((functools.partial(Loader, batch_size=2), loops) for loops in (0, 1))],
)
def test_a_folder_that_is_overwritten_after_it_was_opened_is_refused(tiny, open_rows, loops_before):
    build_numbers(tiny, DOCUMENTS)
    rows = open_rows("rows")
    for _ in range(loops_before):
        assert list(rows)
    build_numbers(tiny, EDITED)
    with pytest.raises(TokpackError, match="If the folder was overwritten, open it again"):
        next(iter(rows))


def test_verify_finds_a_listed_hash_of_ids_that_is_wrong(tiny):
    (shard,) = build_numbers(tiny, DOCUMENTS)["splits"]["train"]["shards"]
    path = Path("rows/provenance.json")
    path.write_text(path.read_text().replace(shard["input_ids_xxh3"], "0" * 32))
    with pytest.raises(TokpackError, match="has other ids than listed"):
        tokpack.verify("rows")


def test_a_loop_that_goes_on_reads_no_row_group_again(numbered, reads):
    loader = Loader(numbered[203], batch_size=7, collate=numbers)
    assert sorted(flat(next(iter(loader)) for _ in range(29))) == list(range(203))
    assert len(reads) == len(set(reads))
