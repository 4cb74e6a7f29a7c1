"""Run one function over many units on a Ray cluster, as `run_locally` does on one machine."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from tokpack.core.errors import TokpackError, first_line
from tokpack.engines.local import Result, Task, limit_threads

# Enough to fill a large cluster and to show its autoscaler the demand. Waiting costs time for each.
_MAX_IN_FLIGHT = 10_000
_RETRIES = 5


@contextmanager
def run_on_ray(
    work: Callable[[Task], Result], tasks: Sequence[Task], workers: int | None
) -> Iterator[Iterator[tuple[Task, Result]]]:
    """Use the cluster that `ray.init` finds, or else a local one. `workers` caps the tasks at once."""
    try:
        import ray
    except ImportError:
        raise TokpackError("The ray engine needs Ray. Install tokpack's ray extra.") from None
    owns_ray = not ray.is_initialized()
    running: dict[Any, Task] = {}

    def finished() -> Iterator[tuple[Task, Result]]:
        remote, waiting = ray.remote(max_retries=_RETRIES)(_run_task), iter(tasks)
        payload = ray.put(_pickled(work))
        while True:
            slots = (workers or _MAX_IN_FLIGHT) - len(running)
            running.update({remote.remote(payload, task): task for task in islice(waiting, slots)})
            if not running:
                return
            ray.wait(list(running))
            for result in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                yield running.pop(result), ray.get(result)

    try:
        if owns_ray:
            ray.init(logging_level="ERROR")
        yield finished()
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TokpackError | OSError):
            raise error.cause from None
        raise
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise TokpackError(
            f"Ray failed: {first_line(error)}. Check the cluster, and run the same command again."
        ) from error
    finally:
        if owns_ray:
            ray.shutdown()
        else:
            for result in running:
                ray.cancel(result)


def _pickled(work: Callable[[Any], Any]) -> bytes:
    from ray import cloudpickle

    # Other nodes have tokpack, but not the user's builder script.
    for name, module in list(sys.modules.items()):
        if name.startswith("tokpack_script_"):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(work)


@functools.lru_cache(maxsize=1)
def _unpickled(payload: bytes) -> Callable[[Any], Any]:
    """Unpickle the work once, so that a worker keeps its loaded tokenizer between tasks."""
    from ray import cloudpickle

    limit_threads(1)
    return cloudpickle.loads(payload)


def _run_task(payload: bytes, task: Any) -> Any:
    try:
        return _unpickled(payload)(task)
    except Exception:
        _unpickled.cache_clear()  # The user's code may now corrupt the next unit.
        raise
