"""Time whole processes and single calls, and print them side by side."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

# Otherwise `datasets` reports each use of its Parquet loader, and waits for the answer.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


class Run(NamedTuple):
    seconds: float
    peak_bytes: int = 0


def run_process(command: Sequence[object]) -> Run:
    """Wall time from start to exit, and the peak of the summed resident memory of all processes.

    The sum counts pages that forked workers share once for each of them, so it errs high.
    """
    os.sync()  # Another run's unwritten pages would be flushed on this one's time.
    peak, finished = 0, threading.Event()

    def watch(parent: psutil.Process) -> None:
        nonlocal peak
        while not finished.wait(0.1):
            with suppress(psutil.Error):
                family = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))

    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output)
        threading.Thread(target=watch, args=(psutil.Process(process.pid),)).start()
        status = process.wait()
        seconds = time.perf_counter() - start
        finished.set()
        if status:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:]}")
    return Run(seconds, peak)


def run_call(call: Callable[[], object]) -> Run:
    start = time.perf_counter()
    call()
    return Run(time.perf_counter() - start)


def median(runs: Sequence[Run]) -> Run:
    """The median time, with the highest peak."""
    return Run(sorted(runs)[len(runs) // 2].seconds, max(run.peak_bytes for run in runs))


def print_table(runs: Mapping[str, Run], baseline: str) -> None:
    print(f"| Run | Seconds | Time over {baseline}'s | Peak MB |\n| --- | ---: | ---: | ---: |")
    for name, run in runs.items():
        ratio, peak = run.seconds / runs[baseline].seconds, run.peak_bytes / 1e6
        print(f"| {name} | {run.seconds:.2f} | {ratio:.2f} | {f'{peak:,.0f}' if peak else ''} |")
