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
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, TypeVar

from tokpack.core.errors import TokpackError

Task = TypeVar("Task")
Result = TypeVar("Result")

# A forked worker starts at once, with `datasets` imported and the tokenizer loaded.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_MAX_WINDOWS_WORKERS = 61  # The limit of `ProcessPoolExecutor`.
_work: Callable[[Any], Any]
_failures: list[Exception] = []


class _TokpackWorker(SpawnProcess):
    """A process is named for its class, and has that name before it imports the main script."""


class _WorkerContext(SpawnContext):
    Process = _TokpackWorker


def exit_if_rerunning_script() -> None:
    """End a spawned worker that is running its parent's unguarded script. The parent says why.

    Call it before taking a lock, which the parent may hold while it waits for this worker.
    """
    is_worker = multiprocessing.current_process().name.startswith(_TokpackWorker.__name__)
    if is_worker and multiprocessing.parent_process() is None:
        sys.exit(1)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextmanager
def run_locally(
    work: Callable[[Task], Result], tasks: Sequence[Task], workers: int
) -> Iterator[Iterator[tuple[Task, Result]]]:
    """Yield each task with its result as it finishes. Leaving the block stops the workers."""
    workers = min(workers, len(tasks), _MAX_WINDOWS_WORKERS if sys.platform == "win32" else workers)
    if workers <= 1:
        yield ((task, work(task)) for task in tasks)
        return
    exit_if_rerunning_script()
    context = _WorkerContext() if _START_METHOD == "spawn" else multiprocessing.get_context("fork")
    stopped, stop = context.Pipe(duplex=False)
    started = context.RawValue("b")
    payload: Any = work
    if _START_METHOD == "spawn":
        # dill also takes the lambdas that users pass as processors. The bytes go by shared memory,
        # as a write to the pipe of a worker that died while starting would never return.
        import dill

        pickled = dill.dumps(work, recurse=True)
        payload = context.RawArray("c", len(pickled))
        payload.raw = pickled
    threads = max(1, available_cores() // workers)
    settings = payload, started, stopped, threads, sys.stdout is sys.stderr
    pool = ProcessPoolExecutor(workers, context, _start_worker, settings)
    try:
        futures = {pool.submit(_run_task, task): task for task in tasks}
        yield ((futures.pop(future), future.result()) for future in as_completed(futures))
    except BrokenProcessPool as error:
        if _START_METHOD == "spawn" and not started.value:
            raise TokpackError(
                f"The workers ended while starting. Each imports {sys.argv[0]} again, so put its calls "
                'of tokpack under `if __name__ == "__main__":`, or use one worker.'
            ) from None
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


def _start_worker(
    work: Any, started: Any, stopped: Connection, threads: int, is_redirected: bool
) -> None:
    global _work
    started.value = 1
    if is_redirected:  # The parent keeps standard output for its JSON.
        sys.stdout = sys.stderr
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    limit_threads(threads)
    threading.Thread(target=_exit_with_parent, args=(stopped,), daemon=True).start()
    if not callable(work):
        import dill

        work = dill.loads(work.raw)
    _work = work


def _exit_with_parent(stopped: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel, stopped])
    os._exit(0)


def _run_task(task: Any) -> Any:
    # A failure may have left the user's code in a state that would corrupt the next unit.
    if _failures:
        raise _failures[0]
    try:
        return _work(task)
    except Exception as error:
        _failures.append(error)
        raise
