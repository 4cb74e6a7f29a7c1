"""Checkpoints across epochs and passes."""

import pickle
from itertools import chain, islice, product

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

import tokpack

STREAMS = {
    "plain": lambda: tokpack.stream("rows"),
    "formatted": lambda: tokpack.stream("rows").with_format("numpy"),
    "mapped": lambda: tokpack.stream("rows").with_format("numpy").map(dict),
    "pickled": lambda: pickle.loads(pickle.dumps(tokpack.stream("rows"))),
    "a builder's": lambda: tokpack.load_dataset(
        "synthetic", num_rows=60, seq_len=8, split="train", streaming=True
    ),
}
every_stream = pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)


@pytest.fixture(autouse=True)
def built(in_own_folder):
    numbered = datasets.Dataset.from_dict({"input_ids": [[i, 0] for i in range(60)]})
    tokpack.export(numbered, out="rows", workers=1)


def ids(rows):
    return [list(row["input_ids"]) for row in rows]


def in_epoch(epoch, make=STREAMS["plain"]):
    rows = make()
    rows.set_epoch(epoch)
    return rows


def resumed(epoch, make=STREAMS["plain"]):
    """A new stream that has loaded the state after 25 rows of the epoch, and all that epoch's rows."""
    first, second = in_epoch(epoch, make), make()
    assert len(ids(islice(first, 25))) == 25
    second.load_state_dict(first.state_dict())
    return second, ids(in_epoch(epoch, make))


@every_stream
def test_a_checkpoint_brings_its_epoch(make):
    rows, expected = resumed(1, make)
    assert ids(rows) == expected[25:]


@every_stream
def test_the_pass_after_a_resumed_one_is_whole(make, caplog):
    rows, expected = resumed(0, make)
    assert [ids(rows), ids(rows)] == [expected[25:], expected]
    assert "checkpoint" not in caplog.text


def test_so_is_a_pass_in_batches():
    first, second = in_epoch(1), tokpack.stream("rows")
    assert len(list(islice(first.iter(5), 5))) == 5
    second.load_state_dict(first.state_dict())
    assert [len(list(second.iter(5))) for _ in range(2)] == [7, 12]


def batches(rows, size):
    """With no size, it is read row by row."""
    if size is None:
        return (ids([row]) for row in rows)
    return (list(map(list, batch["input_ids"])) for batch in rows.iter(size))


def saved_after_two_batches(make, size):
    first = make()
    head = list(chain(*islice(batches(first, size), 2)))
    return head, first.state_dict()


@every_stream
@pytest.mark.parametrize("saved, given", [(3, 2), (1, 3), (None, 3), (3, None)])
def test_another_batch_size_gives_the_right_rows_or_is_refused_with_one_that_does(
    make, saved, given, caplog
):
    (head, state), second = saved_after_two_batches(make, saved), make()
    second.load_state_dict(state)
    try:
        rest = list(chain(*batches(second, given)))
    except tokpack.TokpackError as error:
        assert f".iter({saved or 1})" in str(error)
        rest = list(chain(*batches(second, saved)))
    assert head + rest == ids(make()) and "checkpoint" not in caplog.text


def test_a_checkpoint_that_does_not_say_its_batch_size_still_resumes():
    (head, state), second = saved_after_two_batches(STREAMS["plain"], 3), tokpack.stream("rows")
    second.load_state_dict({key: state[key] for key in ("examples_iterable", "epoch")})
    assert head + list(chain(*batches(second, 3))) == ids(tokpack.stream("rows"))


def test_any_batch_size_may_read_from_the_first_row_or_a_later_epoch():
    (_, state), rows = saved_after_two_batches(STREAMS["plain"], 3), tokpack.stream("rows")
    rows.load_state_dict(rows.state_dict())
    assert len(list(rows.iter(5))) == 12
    rows.load_state_dict(state)
    rows.set_epoch(1)
    assert len(list(rows.iter(5))) == 12


def test_a_look_at_the_first_row_keeps_the_checkpoint_and_says_so(caplog):
    rows, expected = resumed(0)
    assert ids(islice(rows, 1)) + ids(rows) == expected[25:26] + expected[25:]
    assert "starts from its checkpoint again" in caplog.text


@pytest.mark.parametrize("more", [0, 10])
def test_a_resumed_stream_saves_its_own_place(more):
    second, expected = resumed(1)
    head, third = ids(islice(second, more)), tokpack.stream("rows")
    third.load_state_dict(second.state_dict())
    assert head + ids(third) == expected[25:]


def test_going_back_from_the_checkpoints_epoch_is_refused():
    rows, _ = resumed(2)
    rows.set_epoch(0)
    with pytest.raises(tokpack.TokpackError, match=r"Go on from set_epoch\(2\)"):
        list(rows)


def test_going_on_to_a_later_epoch_starts_it_and_says_so(caplog):
    rows, _ = resumed(1)
    rows.set_epoch(2)
    assert ids(rows) == ids(in_epoch(2))
    assert "starts epoch 2 from its first row" in caplog.text


@pytest.mark.parametrize("peeked", [0, 1])
def test_a_stream_that_left_its_checkpoint_behind_is_refused_until_it_gets_one(peeked):
    rows, expected = resumed(0)
    assert len(ids(islice(rows, peeked))) == peeked
    derived = rows.with_format("numpy").select_columns("input_ids")
    with pytest.raises(tokpack.TokpackError, match="`with_format` left the loaded checkpoint"):
        next(iter(derived))
    formatted = rows.with_format("numpy")
    formatted.load_state_dict(resumed(0, STREAMS["formatted"])[0].state_dict())
    assert ids(formatted) == ids(rows) == expected[25:]


@pytest.mark.parametrize(
    "step, format",
    [*product(["map", "filter", "both"], [False, "numpy"]), ("map", "arrow"), ("both", "arrow")],
)
def test_after_a_step_a_checkpoint_gives_the_right_rows_or_an_older_datasets_is_refused(
    step, format
):
    def make():
        rows = tokpack.stream("rows").with_format(format) if format else tokpack.stream("rows")
        if step == "both":
            return rows.map(lambda row: row).with_format(None).filter(bool)
        rows = rows.map(lambda row: row) if step == "map" else rows.filter(bool)
        return rows.with_format(None)

    try:
        rows, expected = resumed(0, make)
    except tokpack.TokpackError as error:
        assert "lies past rows" in str(error) and datasets.__version__.startswith("3.")
    else:
        assert ids(rows) == expected[25:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_dataloader_finishes_the_epoch_and_then_gives_a_whole_one(workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader(epoch):
        settings = {"num_workers": workers, "persistent_workers": bool(workers)}
        return stateful.StatefulDataLoader(in_epoch(epoch), batch_size=None, **settings)

    first, second, expected = loader(1), loader(0), ids(loader(1))
    head = ids(islice(first, 25))
    second.load_state_dict(first.state_dict())
    assert [head + ids(second), ids(second)] == [expected, expected]


@every_stream
@pytest.mark.parametrize(
    "derive",
    [
        lambda rows: rows.map(dict),
        lambda rows: split_dataset_by_node(rows, 0, 2),
        lambda rows: datasets.concatenate_datasets([rows, rows.with_format(None)]),
        lambda rows: datasets.interleave_datasets([rows, rows.with_format(None)]),
    ],
    ids=["mapped", "split by node", "concatenated", "interleaved"],
)
@pytest.mark.parametrize("taken", [10, 25])
def test_a_checkpoint_after_a_shuffle_buffer_is_exact_or_refused(make, derive, taken):
    """The newest `datasets` resumes interleaved streams from their start, while it is near that."""
    first, second = (derive(make().shuffle(seed=0, buffer_size=8)) for _ in range(2))
    whole, before = ids(first), ids(islice(first, taken))
    assert before == whole[:taken] != whole
    try:
        second.load_state_dict(first.state_dict())
        assert before + ids(second) == whole
    except tokpack.TokpackError as error:
        assert "Leave .shuffle() out" in str(error)


def test_saving_such_a_checkpoint_warns_and_leaves_the_unshuffled_stream_alone(caplog):
    rows = tokpack.stream("rows")
    rows.shuffle(seed=0).state_dict()
    assert "Leave .shuffle() out" in caplog.text
    whole, state = ids(rows), ids(islice(rows, 10)) and rows.state_dict()
    rows.load_state_dict(state)
    assert ids(rows) == whole[10:]
