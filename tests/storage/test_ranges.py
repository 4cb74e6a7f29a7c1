import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokpack.storage.ranges import read_ranges

CONTENTS = [bytes(range(n, n + 60)) for n in range(12)]


@pytest.fixture
def paths():
    """The last is missing."""
    for number, data in enumerate(CONTENTS):
        Path(f"{number}").write_bytes(data)
    return list(map(str, range(len(CONTENTS) + 1)))


def read(paths, ranges):
    return list(map(bytes, read_ranges(paths, *np.array(ranges, np.uint8).reshape(-1, 3).T)))


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 7), st.integers(0, 3)), max_size=200))
def test_ranges_are_the_slices_of_their_files(paths, monkeypatch, ranges):
    monkeypatch.setattr("tokpack.storage.ranges._LONGEST_READ", 32)
    monkeypatch.setattr("tokpack.storage.ranges._BATCH_READS", 5)
    ranges, held = (
        [(f, 9 * start, 9 * n) for f, start, n in sorted(ranges)],
        psutil.Process().num_fds(),
    )
    assert read(paths, ranges) == [[*CONTENTS, b""][f][a : a + n] for f, a, n in ranges]
    assert psutil.Process().num_fds() <= held


def test_ranges_that_touch_are_one_read(paths, monkeypatch):
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *given: reads.append(given[1:]) or pread(*given))
    read(paths, [(0, 2, 3), (0, 5, 4), (0, 10, 1), (1, 11, 2)])
    assert reads == [(7, 2), (1, 10), (2, 11)]


def test_slow_reads_run_side_by_side_and_keep_their_order(paths, monkeypatch):
    threads, pread = set(), os.pread

    def slowly(*given):
        threads.add(threading.get_ident())
        time.sleep(0.001)
        return pread(*given)

    monkeypatch.setattr(os, "pread", slowly)
    monkeypatch.setattr("tokpack.storage.ranges._BATCH_READS", 10)
    ranges = [(f, start, 1) for f in range(12) for start in range(0, 60, 2)]
    assert b"".join(read(paths, ranges)) == b"".join(data[::2] for data in CONTENTS)
    assert len(threads) > 2


def test_a_system_without_pread_reads_the_same(paths, monkeypatch):
    for name in ("pread", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    assert read(paths, [(1, 3, 2), (1, 7, 1)]) == [b"\4\5", b"\10"]


def test_a_range_may_lie_past_four_gigabytes():
    with Path("sparse").open("wb") as file:
        file.write(b"near")
        file.seek(2**32)
        file.write(b"far")
    found = read_ranges(["sparse"], *np.array([[0, 0], [0, 2**32], [4, 3]]))
    assert list(map(bytes, found)) == [b"near", b"far"]
