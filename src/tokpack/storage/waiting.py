"""A wait that the user is told of: on the progress line if one is live, and otherwise in the log."""

import mmap
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokpack.core.errors import printable, warn

# Forked workers share this memory with the process that draws the line. Other workers log.
_WAIT = struct.Struct("<d120s")
_IS_DRAWN = _WAIT.size
_shared = mmap.mmap(-1, _WAIT.size + 1)


def wait(seconds: float, cause: str, note: str) -> None:
    is_news = not current_wait()
    _WAIT.pack_into(_shared, 0, time.time() + seconds, cause.encode(errors="replace"))
    if is_news and not _shared[_IS_DRAWN]:
        warn(f"Waiting {duration(seconds)}: {cause}. {note}")
    time.sleep(seconds)


def current_wait() -> str:
    until, cause = _WAIT.unpack_from(_shared)
    if (left := until - time.time()) <= 0:
        return ""
    return printable(f"waiting {duration(left)}: {cause.decode(errors='ignore').rstrip(chr(0))}")


@contextmanager
def drawing_waits(is_drawn: bool) -> Iterator[None]:
    _shared[_IS_DRAWN] = is_drawn
    try:
        yield
    finally:
        _shared[_IS_DRAWN] = False


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 1):.0f} s"
