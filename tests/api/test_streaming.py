import json
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

import tokpack
from tokpack.training import streams as streaming

from support import ROOT, flat

ROWS = 3001


def export(rows, out):
    numbered = datasets.Dataset.from_dict({"input_ids": [[i, 0] for i in range(rows)]})
    tokpack.export(numbered, out=out, unit_bytes=9000, workers=1)
    return out


@pytest.fixture(params=[32, 2**20], ids=["small row groups", "one a shard"])
def built(request, monkeypatch):
    monkeypatch.setattr("tokpack.formats.format._ROW_GROUP_TOKENS", request.param)
    return export(ROWS, "out")


def numbers(rows):
    return [int(row["input_ids"][0]) for row in rows]


def test_rows_are_shuffled_across_and_within_shards_by_seed_and_epoch(built):
    order = numbers(tokpack.stream(built))
    assert sorted(order) == numbers(tokpack.stream(built, seed=None)) == list(range(ROWS))
    assert order == numbers(tokpack.stream(built))
    assert (
        len(
            {
                tuple(order),
                *(tuple(numbers(tokpack.stream(built, **o))) for o in ({"seed": 1}, {"epoch": 1})),
            }
        )
        == 3
    )
    assert (
        np.mean(np.abs(np.diff(order)) == 1) < 0.05
        and np.median(np.abs(np.diff(order))) > ROWS / 10
    )


@pytest.mark.parametrize("world_size", [2, 7])
def test_ranks_are_disjoint_and_equal(built, world_size, caplog):
    shares = [
        numbers(tokpack.stream(built, rank=rank, world_size=world_size))
        for rank in range(world_size)
    ]
    assert {len(share) for share in shares} == {ROWS // world_size}
    assert len(set(flat(shares))) == ROWS - ROWS % world_size
    left = {2: "1 of the 3,001 rows of train is", 7: "5 of the 3,001 rows of train are"}
    assert f"{left[world_size]} left over" in caplog.text


def test_five_rows_for_two_ranks_leave_one_that_changes_with_the_epoch(caplog):
    export(5, "five")
    epochs = [
        [numbers(tokpack.stream("five", rank=rank, world_size=2, epoch=epoch)) for rank in (0, 1)]
        for epoch in range(6)
    ]
    assert all(len(first) == len(second) == 2 for first, second in epochs)
    assert set(flat(flat(epochs))) == set(range(5))
    assert "1 of the 5 rows" in caplog.text


@pytest.mark.parametrize("form", [None, "numpy"])
def test_a_checkpoint_anywhere_resumes_without_reading_earlier_parts(built, form, monkeypatch):
    expected, read, rows = numbers(tokpack.stream(built)), [], streaming.StreamReader._rows
    monkeypatch.setattr(
        streaming.StreamReader, "_rows", lambda self, a, b: read.append((a, b)) or rows(self, a, b)
    )
    # A part is eight slices, which are a row group or 1/128 of the rows.
    part = 8 * min(tokpack.verify(built)["row_group_rows"], 24)
    for stop in (0, 1, part - 1, part, part + 1, 1500, ROWS - 1, ROWS):
        first, second = (tokpack.stream(built).with_format(form) for _ in range(2))
        head = numbers(islice(first, stop))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        read.clear()
        assert head + numbers(second) == expected
        assert all(end >= stop - 1 for _, end in read)


def test_stateful_dataloaders_with_two_workers_resume_and_run_out_together(built):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader(rank=0):
        rows = tokpack.stream(built, rank=rank, world_size=2).with_format("torch")
        return stateful.StatefulDataLoader(rows, batch_size=7, num_workers=2)

    def batches(loaded):
        return [batch["input_ids"][:, 0].tolist() for batch in loaded]

    expected, other = batches(loader()), batches(loader(1))
    assert len(set(flat(expected + other))) == len(flat(expected + other)) == ROWS - 1
    assert list(map(len, expected)) == list(map(len, other))
    for stop in (1, 28, 107, len(expected) - 1):
        first, second = loader(), loader()
        head = batches(islice(first, stop))
        second.load_state_dict(first.state_dict())
        assert head + batches(second) == expected


def test_the_order_of_a_stored_folder_never_changes():
    """A stored checkpoint is a place in this order."""
    rows = tokpack.stream(ROOT / "tests/fixtures/format-1", seed=3, epoch=1)
    assert numbers(rows) == [5, 4, 1, 9]
    assert list(rows.features) == ["input_ids", "seq_lengths"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "no split 'test'"),
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"rank": 0, "world_size": 6}, "too few for 6 ranks"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tokpack.TokpackError, match=message):
        tokpack.stream(export(5, "five"), **options)


@pytest.mark.parametrize("other", [{"rank": 0, "world_size": 2}, {"seed": 1}, {"epoch": 1}])
def test_a_checkpoint_of_another_order_is_refused(other):
    taken = tokpack.stream(export(300, "out"))
    assert len(list(islice(taken, 20))) == 20
    rows = tokpack.stream("out", **other)
    rows.load_state_dict(taken.state_dict())
    with pytest.raises(tokpack.TokpackError, match="another world_size, seed or epoch"):
        list(rows)


def test_a_flipped_bit_is_never_streamed():
    (shard,) = Path(export(300, "out"), "data").iterdir()
    column, whole = pq.read_metadata(shard).row_group(0).column(0), shard.read_bytes()
    end = column.data_page_offset + column.total_compressed_size
    for place in range(end - 100, end, 5):
        shard.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(tokpack.TokpackError, match=f"{shard.name} cannot be read"):
            list(tokpack.stream("out"))


def test_the_refusal_of_another_number_of_ranks_names_the_loader():
    rows = tokpack.stream(export(300, "out"), rank=0, world_size=2)
    rows.load_state_dict(tokpack.stream("out").state_dict())
    with pytest.raises(tokpack.TokpackError, match="tokpack.Loader resumes on any number of ranks"):
        list(rows)
