"""One build at a time in a folder, or any number of ranks.

Every build takes the folder's lock. A rank swaps it for one of its own once it has claimed the
folder, and a whole build waits for those.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from tokpack.core.errors import warn
from tokpack.core.hashing import digest
from tokpack.storage.folder import Folder
from tokpack.storage.locks import has_locks, holding


@contextmanager
def locked(folder: Folder, is_rank: bool) -> Iterator[Callable[[], None]]:
    """Lock the folder, and yield a function with which a rank releases it to the other ranks."""
    if (locks := _lock_folder(folder)) is None:
        yield lambda: None
        return
    with ExitStack() as own, ExitStack() as whole:
        whole.enter_context(_holding(locks / ".tokpack.lock", folder))
        if is_rank:
            own.enter_context(_holding(locks / f".tokpack.{uuid.uuid4().hex}.lock", folder))
        else:
            for path in locks.glob(".tokpack.*.lock"):
                whole.enter_context(_holding(path, folder))
        yield whole.close if is_rank else lambda: None


def _lock_folder(folder: Folder) -> Path | None:
    if folder.is_local:
        if (locks := Path(folder.url)).is_file():
            raise folder.is_a_file_error()
        with suppress(FileExistsError):  # A failed build is removing its empty folder.
            locks.mkdir(parents=True, exist_ok=True)
        if has_locks(locks):
            return locks
        warn(
            f"The filesystem of {folder.label} has no locks, so another build may not be noticed. "
            "Run only one there at a time, or the ranks of one."
        )
    # This guards only against builds that share the cache, as those on one machine do.
    locks = cached_assets_path("tokpack", "locks", digest(folder.url)[:32])
    return locks if has_locks(locks) else None


def _holding(path: Path, folder: Folder) -> AbstractContextManager[None]:
    waiting = f"Another build is writing to {folder.label}. Waiting for it to end."
    return holding(path, lambda: warn(waiting))
