"""Locks between processes. The system frees the lock of one that is killed."""

import errno
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from tokpack.storage.urls import Location


def has_locks(folder: Location) -> bool:
    """Whether `flock` works in a local folder, as on Lustre and NFS it may not.

    There filelock fails, or falls back on marker files. Such a marker outlives a killed process, and
    no other machine ever takes it for stale.
    """
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        with tempfile.TemporaryFile(prefix=".tokpack", dir=folder) as probe:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Any other fault is for the real lock to report.
        return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


@contextmanager
def holding(path: Path, on_waiting: Callable[[], None]) -> Iterator[None]:
    lock, timeout = filelock.FileLock(path), 1
    while not lock.is_locked:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # A failed build has just removed its empty folder.
                lock.acquire(timeout)
        except filelock.Timeout:
            on_waiting()
            timeout = -1
    try:
        yield
    finally:
        # filelock notices a file that was removed under it, and so the folder is left clean.
        with suppress(OSError):
            path.unlink()
        lock.release()
