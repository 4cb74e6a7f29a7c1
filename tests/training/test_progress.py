"""What each `for` loop over a `Loader` gives, however the last one ended."""

import json
from itertools import islice

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_support import numbers, order_of, ranks

import tokpack
from tokpack import Loader

from support import flat


class PlainRun:
    """The run as a list of loops, each a list of rows, from which steps are taken."""

    def __init__(self, order, loop_rows):
        self.loops = [order[first : first + loop_rows] for first in range(0, len(order), loop_rows)]
        self.is_over = self.is_resumed = False

    def take(self, most_steps, step_rows, drop_last):
        def has_step():
            return len(self.loops[0]) >= (step_rows if drop_last else 1)

        if self.is_over or not (has_step() or self.is_resumed):
            del self.loops[0]
        steps = []
        while len(steps) != most_steps and has_step():
            steps.append(self.loops[0][:step_rows])
            del self.loops[0][:step_rows]
        self.is_over, self.is_resumed = len(steps) != most_steps, False
        return steps


SHAPES = st.tuples(st.integers(1, 4), st.integers(1, 4))  # Ranks, and the rows of a batch.
LOOPS = st.lists(st.none() | st.integers(1, 9), max_size=4)  # The steps after which each is cut.


@settings(max_examples=80)
@given(
    rows=st.sampled_from([5, 64]),
    seed=st.none() | st.integers(0, 9),
    epochs=st.integers(1, 4),
    drop_last=st.booleans(),
    jobs=st.lists(st.tuples(SHAPES, LOOPS), min_size=1, max_size=4),
)
def test_loops_that_are_cut_ended_and_resumed_follow_a_plain_run(
    numbered, rows, seed, epochs, drop_last, jobs
):
    folder, loop_rows, state = numbered[rows], rows * epochs, None
    drop_last &= loop_rows >= 16
    loops = 1 + sum(len(cuts) for _, cuts in jobs)
    long_run = Loader(folder, batch_size=loop_rows * loops, epochs=epochs * loops, seed=seed)
    plain = PlainRun(long_run.row_numbers(0), loop_rows)
    for (world_size, batch_size), cuts in jobs:
        options = {"batch_size": batch_size, "seed": seed, "epochs": epochs, "drop_last": drop_last}
        loaders, step_rows = ranks(folder, world_size, **options), world_size * batch_size
        for loader in loaders if state else []:
            loader.load_state_dict(json.loads(state))
            plain.is_resumed = True
        for cut in cuts:
            steps = plain.take(cut, step_rows, drop_last)
            for rank, loader in enumerate(loaders):
                assert list(islice(loader, cut)) == [step[rank::world_size] for step in steps]
        whole = loop_rows // step_rows if drop_last else -(-loop_rows // step_rows)
        assert {len(loader) for loader in loaders} == {whole}
        (state,) = {json.dumps(loader.state_dict()) for loader in loaders}


@pytest.fixture
def make(numbered):
    return lambda **options: Loader(numbered[64], batch_size=8, collate=numbers, **options)


@pytest.fixture
def steps(make):
    """Those of three epochs, which have eight each."""
    return list(make(epochs=3))


def test_rounds_that_are_cut_short_go_on_and_so_does_the_state(make, steps):
    loader = make()
    assert flat(islice(loader, 2) for _ in range(5)) == steps[:10]
    assert loader.state_dict()["rows_consumed"] == 80


def test_each_further_loop_has_the_next_epoch(make, steps):
    loader = make()
    assert flat(loader for _ in range(3)) == steps and steps[:8] != steps[8:16]


def test_a_state_of_a_loops_last_batch_gives_it_no_more_and_one_of_its_end_gives_the_next(
    make, steps
):
    loader = make()
    at_last_batch = [loader.state_dict() for _ in loader][-1]
    for state, loops in [(at_last_batch, [[], steps[8:16]]), (loader.state_dict(), [steps[8:16]])]:
        resumed = make()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert [list(resumed) for _ in loops] == loops


def test_a_finished_run_goes_on_under_more_epochs(make, steps):
    list(loader := make())
    longer = make(epochs=3)
    longer.load_state_dict(loader.state_dict())
    assert list(longer) == steps[8:]


def test_len_is_a_whole_loops_whatever_was_loaded(make, steps):
    loader = make()
    loader.load_state_dict(loader.state_dict() | {"rows_consumed": 40})
    assert len(loader) == 8 and loader.row_numbers(0) == steps[5]
    assert list(loader) == steps[5:8] and len(loader) == 8


def test_start_row_shortens_only_the_first_loop(make, steps):
    loader = make(start_row=16)
    assert len(loader) == 6 and list(loader) == steps[2:8]
    assert list(loader) == steps[8:16] and len(loader) == 8


def test_row_numbers_tell_of_the_loop_that_runs_or_has_just_ended(make, steps):
    loader = make()
    for first in (0, 8):
        assert all(loader.row_numbers(step) == batch for step, batch in enumerate(loader))
        assert loader.row_numbers(3) == steps[first + 3]


def test_a_state_loaded_in_the_loop_takes_effect_at_once(make, steps):
    loader, seen = make(), []
    for step, batch in enumerate(loader):
        seen.append(batch)
        if step == 1:
            state = loader.state_dict()
        if step == 4:
            loader.load_state_dict(state)
    assert seen == steps[:5] + steps[2:8]


def test_a_loop_inside_another_takes_none_of_its_rows(make, steps):
    loader = make()
    assert [batch for batch in loader if list(islice(loader, 3))] == steps[:8]
    assert list(loader) == steps[8:16]


def test_set_epoch_moves_between_loops_and_never_skips_the_rest_of_one(make, steps):
    loader = make()
    loader.set_epoch(1)
    assert list(islice(loader, 3)) == steps[8:11]
    loader.set_epoch(2)
    assert list(islice(loader, 5)) == steps[11:16]
    for epoch, rest in [(1, []), (2, steps[16:])]:
        resumed = make()
        resumed.load_state_dict(loader.state_dict())
        resumed.set_epoch(epoch)
        assert list(resumed) == rest


def test_under_lightning_larger_steps_are_refused_in_the_middle_of_an_epoch(numbered, make):
    def resumed(batch_size, epoch):
        other = Loader(numbered[64], batch_size=batch_size, collate=numbers)
        other.load_state_dict(loader.state_dict())
        other.batch_sampler.sampler.set_epoch(epoch)
        return len(list(other))

    loader = make()
    loader.batch_sampler.sampler.set_epoch(0)
    list(islice(loader, 2))
    assert resumed(4, 0) == 12
    with pytest.raises(tokpack.TokpackError, match="Keep batch_size times world_size at 8"):
        resumed(16, 0)
    list(islice(loader, 6))
    assert resumed(16, 1) == 4


def test_another_split_starts_again_so_that_evaluations_compare():
    rows = datasets.Dataset.from_dict({"input_ids": [[number] for number in range(9)]})
    tokpack.export(datasets.DatasetDict(train=rows, test=rows), out="rows", workers=1)
    loader, resumed = (Loader("rows", "test", batch_size=3, collate=numbers) for _ in range(2))
    whole = list(loader)
    assert flat(whole) == order_of("rows")
    resumed.load_state_dict(loader.state_dict())
    loader.set_epoch(1)
    assert list(resumed) == list(loader) == whole
    assert next(iter(loader)) == next(iter(loader)) == whole[0]
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == whole[1:] and list(resumed) == whole
