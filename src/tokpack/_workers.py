"""Run one function over many units, in processes that never outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import dill

from tokpack._errors import TokpackError

Task = TypeVar("Task")
Result = TypeVar("Result")

# A forked worker starts at once, with `datasets` imported and the tokenizer loaded.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_work: Callable[[Any], Any]


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def run_locally(
    work: Callable[[Task], Result], tasks: Sequence[Task], workers: int
) -> Iterator[Iterator[tuple[Task, Result]]]:
    """Give each task with its result, as they finish. Leaving the block stops the workers."""
    workers = min(workers, len(tasks))
    if workers <= 1:
        yield ((task, work(task)) for task in tasks)
        return
    context = multiprocessing.get_context(_START_METHOD)
    stopped, stop = context.Pipe(duplex=False)
    # dill also takes the lambdas that users pass as processors.
    shipped = work if _START_METHOD == "fork" else dill.dumps(work, recurse=True)
    threads = max(1, available_cores() // workers)
    pool = ProcessPoolExecutor(workers, context, _start_worker, (shipped, stopped, threads))
    try:
        futures = {pool.submit(_run_task, task): task for task in tasks}
        yield ((futures.pop(future), future.result()) for future in as_completed(futures))
    except BrokenProcessPool as error:
        raise TokpackError(
            "A worker was killed, perhaps for lack of memory. Run again, with fewer workers if so."
        ) from error
    finally:
        stop.send(None)
        pool.shutdown()


def limit_threads(threads: int) -> None:
    """Keep this process's tokenizers to its share of the cores."""
    os.environ["FASTOKENS_BPE_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
    # The thread pool of `tokenizers` does not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _start_worker(work: Callable[[Any], Any] | bytes, stopped: Connection, threads: int) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    limit_threads(threads)
    threading.Thread(target=_exit_with_parent, args=(stopped,), daemon=True).start()
    _work = dill.loads(work) if isinstance(work, bytes) else work


def _exit_with_parent(stopped: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel, stopped])
    os._exit(0)


def _run_task(task: Any) -> Any:
    return _work(task)
