from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokpack.core.ragged import Ragged, as_arrow, as_numpy, paint, regroup

from support import counting_documents, flat

lists = st.lists(st.integers(0, 5), max_size=12).map(counting_documents)


@pytest.mark.parametrize("kind", [bool, np.uint16, np.int64, np.float32])
@pytest.mark.parametrize("size", [0, 1, 19])
def test_arrays_are_converted_as_pyarrow_converts_them(kind, size):
    values = (np.arange(2 * size) % 3).astype(kind)[::2]
    assert as_arrow(values).equals(pa.array(values))
    back = as_numpy(pa.array(values)[1:])
    assert back.dtype == kind and back.tolist() == values[1:].tolist()


def as_lists(ragged):
    return [sequence.tolist() for sequence in ragged]


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@given(lists, st.integers(0, 12), st.integers(0, 12))
def test_sliced_and_chunked_arrow_is_read_from_its_own_start(kind, documents, start, middle):
    column = pa.array(documents, kind(pa.int32())).slice(min(start, len(documents)))
    chunked = pa.chunked_array([column[:middle], column[middle:]])
    assert as_lists(Ragged.from_arrow(column)) == documents[start:]
    assert Ragged.from_arrow(chunked).to_arrow().to_pylist() == documents[start:]


@given(lists, st.data())
def test_take_and_extend_equal_a_loop_on_a_slice(documents, data):
    whole = Ragged.from_lists([[7, 7], *documents])
    ragged, count = whole.cut(whole.offsets[1:]), len(documents)
    order = data.draw(st.permutations(range(count)))
    assert as_lists(ragged.take(np.array(order, int))) == [documents[i] for i in order]
    counts = st.lists(st.integers(0, 2), min_size=count, max_size=count)
    before, after = data.draw(counts), data.draw(counts)
    expected = [
        [-1] * b + ids + [-2] * a for b, ids, a in zip(before, documents, after, strict=True)
    ]
    assert as_lists(ragged.extend(before, -1, after, -2)) == expected


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=6), st.integers(0, 2))
def test_paint_equals_a_loop(runs, tail):
    expected, edges = [], []
    for value, (gap, length) in enumerate(runs):
        edges.append((len(expected) + gap, len(expected) + gap + length))
        expected += [-1] * gap + [value] * length
    expected += [-1] * tail
    starts, stops = np.array(edges, int).reshape(-1, 2).T
    assert paint(len(expected), starts, stops, np.arange(len(runs)), -1).tolist() == expected


@pytest.mark.parametrize("kind", [np.int32, bool])
@given(st.lists(st.lists(st.integers(0, 16), max_size=4), min_size=1, max_size=4), st.data())
def test_a_taker_equals_a_loop_over_slices(kind, lengths, data):
    documents = [np.array(ids).astype(kind).tolist() for ids in counting_documents(flat(lengths))]
    whole, ends = Ragged.from_lists(documents, kind), np.cumsum([0, *map(len, lengths)])
    parts = [whole.cut(whole.offsets[a : b + 1]) for a, b in pairwise(ends)]
    order = data.draw(st.permutations(range(len(documents))))
    if order:
        assert as_lists(Ragged.taker(parts)(np.array(order))) == [documents[i] for i in order]


@given(lists, st.integers(1, 6))
def test_regroup_keeps_every_row_in_tables_of_one_size(batches, size):
    tables = regroup((pa.table({"x": pa.array(batch, pa.int32())}) for batch in batches), size)
    rows = flat(batches)
    assert [t["x"].to_pylist() for t in tables] == [
        rows[i : i + size] for i in range(0, len(rows), size)
    ]
