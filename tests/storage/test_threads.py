import threading
import weakref
from contextlib import suppress

import pytest

from tokpack.storage.threads import read_ahead, write_behind


def test_the_next_item_is_made_while_one_is_used_and_no_more():
    made = [threading.Event() for _ in range(4)]
    items = read_ahead(event.set() or number for number, event in enumerate(made))
    assert next(items) == 0
    assert made[1].wait(60) and not made[2].is_set()
    assert list(items) == [1, 2, 3]


def test_an_error_in_reading_comes_after_the_items_before_it():
    items = read_ahead(6 // number for number in (2, 1, 0))
    assert [next(items), next(items)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_items_are_written_in_order_on_another_thread():
    written = []
    write_behind(lambda item: written.append((item, threading.get_ident())), range(50))
    assert [item for item, _ in written] == list(range(50))
    assert threading.get_ident() not in {thread for _, thread in written}


@pytest.mark.parametrize("items", [[0, 1, 1], [1, 1, 0]])
def test_no_error_in_writing_is_lost(items):
    with pytest.raises(ZeroDivisionError):
        write_behind(lambda item: 1 / item, items)


def test_a_reader_that_failed_lets_go_of_what_it_held_without_the_garbage_collector():
    def failing(held):
        yield 1 / 0

    buffer = threading.Event()
    items, alive = read_ahead(failing(buffer)), weakref.ref(buffer)
    del buffer
    with suppress(ZeroDivisionError):
        next(items)
    assert alive() is None
