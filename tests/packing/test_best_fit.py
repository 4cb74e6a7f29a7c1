import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokpack.core.ledger import Ledger
from tokpack.core.ragged import Ragged
from tokpack.packing import best_fit as module
from tokpack.packing.best_fit import best_fit, fit, plan_rows
from tokpack.packing.documents import Documents

from support import counting_documents, flat


def batched(lists, size):
    ids = Ragged.from_lists(lists)
    documents = Documents(ids, ids.with_values(ids.values % 2 == 1))
    return [documents.slice(start, start + size) for start in range(0, len(lists), size)]


def pieces_by_row(batches, seq_len):
    found = []
    for rows in best_fit(batches, seq_len):
        assert (rows.content.loss_mask.values == (rows.content.ids.values % 2 == 1)).all()
        for ids, lengths in zip(rows.content.ids, rows.seq_lengths, strict=True):
            found.append([piece.tolist() for piece in Ragged.from_lengths(ids, lengths)])
    return found


@given(st.lists(st.integers(1, 12), min_size=1, max_size=60), st.sampled_from([1, 30, 10_000]))
def test_the_plan_is_that_of_plain_best_fit_decreasing(lengths, scale):
    lengths, seq_len = [length * scale for length in lengths], 12 * scale
    fills, expected = [], [None] * len(lengths)
    for piece, length in sorted(enumerate(lengths), key=lambda pair: -pair[1]):
        fitting = [fill for fill in fills if fill + length <= seq_len]
        if not fitting:
            fills.append(0)
        expected[piece] = fills.index(max(fitting, default=0))
        fills[expected[piece]] += length
    assert plan_rows(np.array(lengths), seq_len).tolist() == expected


@given(
    st.lists(st.integers(1, 6), max_size=30),
    st.integers(1, 7),
    st.integers(6, 40),
    st.integers(1, 9),
)
def test_rows_hold_every_document_whole_whatever_the_batches(
    monkeypatch, lengths, batch, window, most
):
    monkeypatch.setattr(module, "_GATHER_TOKENS", 12)
    for name, value in {
        "_WINDOW_TOKENS": window,
        "_WINDOW_ROWS": 1,
        "_WINDOW_DOCUMENTS": most,
    }.items():
        monkeypatch.setattr(module, name, value)
    documents = counting_documents(lengths)
    rows = pieces_by_row(batched(documents, batch), 6)
    assert rows == pieces_by_row(batched(documents, 99), 6)
    assert sorted(flat(rows)) == sorted(documents)
    assert all(len(flat(row)) <= 6 for row in rows)


@given(st.lists(st.integers(0, 14), max_size=12), st.sampled_from(["split", "truncate", "drop"]))
def test_overflow_equals_a_plain_loop_on_a_slice(lengths, overflow):
    documents, ledger = counting_documents(lengths), Ledger()
    expected = [
        (number, ids[start : start + 4])
        for number, ids in enumerate(documents)
        for start in range(0, len(ids), 4)
        if overflow == "split" or len(ids) <= 4 or (overflow == "truncate" and start == 0)
    ]
    notes = pa.table({"number": np.arange(-1, len(documents))})
    sliced = Documents(Ragged.from_lists([[7], *documents]), None, notes).slice(1, len(notes))
    pieces = fit(sliced, 4, overflow, ledger)
    origins = pieces.extra_columns["number"].to_pylist()
    assert [(n, ids.tolist()) for n, ids in zip(origins, pieces.ids, strict=True)] == expected
    assert ledger.dropped.total() == sum(lengths) - sum(len(ids) for _, ids in expected)


@pytest.mark.parametrize(("seq_len", "rows"), [(4, 2), (5, 2), (8, 1), (9, 1)])
def test_packing_works_next_to_a_power_of_two(seq_len, rows):
    assert len(pieces_by_row(batched(counting_documents([2] * 4), 3), seq_len)) == rows


def test_rows_are_full_and_not_sorted_by_length():
    lengths = np.random.default_rng(0).lognormal(5.3, 0.8, 40_000).clip(4, 2048).astype(int)
    rows = list(
        best_fit([Documents(Ragged.from_lengths(np.zeros(lengths.sum(), np.int32), lengths))], 2048)
    )
    assert len(rows) > 1 and lengths.sum() / sum(len(part.content) for part in rows) / 2048 > 0.998
    longest = [pieces.max() for part in rows for pieces in part.seq_lengths][:2000]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.1
