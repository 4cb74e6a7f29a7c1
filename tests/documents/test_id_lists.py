import struct

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mixing.mixed import documents_of

from tokpack import TokpackError
from tokpack.documents.pretokenized import are_below, id_bytes, id_lists

from support import write_jsonl


@given(st.lists(st.none() | st.lists(st.integers(0, 2**31 - 1), max_size=4), max_size=6))
def test_the_bytes_of_lists_of_ids_equal_a_loop_on_a_slice(lists):
    expected = [struct.pack(f"<{len(ids or [])}i", *ids or []) for ids in lists]
    assert id_bytes(id_lists([[7], *lists])[1:]) == expected


@pytest.mark.parametrize("odd", ["text", [True], [1.0], [None], [[1]], [2**63], {"a": 1}, 1])
def test_a_column_with_anything_but_ids_is_left_to_be_read_by_record(odd):
    assert id_lists([[1, 2], None, []]).to_pylist() == [[1, 2], None, []]
    assert id_lists([[1, 2], odd]) is None
    assert id_lists(pa.array([[1.0]])) is None


@pytest.mark.parametrize("kind", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f8"])
def test_ids_out_of_range_are_noticed_at_every_width(kind):
    for ids in ([], [0, 99], [100], [3, -1], [-128]):
        values = np.array(ids, np.int64).astype(kind)
        for size in (100, 50_000):
            assert are_below(values, size) == all(0 <= value < size for value in values.tolist())
    assert not are_below(np.array([1, np.nan]), 100)


@pytest.mark.parametrize("is_file", [True, False])
def test_lists_of_ids_are_packed_and_an_unknown_id_names_its_record(tiny, is_file):
    def packed(lists):
        rows = datasets.Dataset.from_dict({"text": lists})
        path = write_jsonl("in.jsonl", rows.to_list())
        return documents_of(tiny, **{"data_files": path} if is_file else {"dataset": rows})

    assert packed([[1, 2], None, [], [3]]) == [[1, 2], [3]]
    for unknown in (-1, 100, 2**32 + 1):
        with pytest.raises(TokpackError, match=f"(line|row) 3 has the id {unknown},"):
            packed([[1, 2], None, [3, unknown]])
