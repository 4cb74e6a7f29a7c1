"""Time whole processes and single calls, and print them side by side."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# Otherwise `datasets` reports each use of its Parquet loader, and waits for the answer.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"


class Run(NamedTuple):
    seconds: float
    peak_bytes: int = 0
    busy_cores: float = 0

    @property
    def cpu_seconds(self) -> float:
        return self.seconds * self.busy_cores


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
        start, used = time.perf_counter(), _children_seconds()
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=output)
        threading.Thread(target=watch, args=(psutil.Process(process.pid),)).start()
        status = process.wait()
        seconds = time.perf_counter() - start
        finished.set()
        if status:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:]}")
    return Run(seconds, peak, (_children_seconds() - used) / seconds)


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def take_turns(
    commands: Mapping[str, Sequence[object]], out: Path, rounds: int, kept: Path | None = None
) -> dict[str, Run]:
    """The median of each Python command, which may write to `out`.

    What each wrote in the first round goes into the folder `kept`, under the command's name.
    """

    def timed(name: str) -> Run:
        run = run_process([sys.executable, *commands[name]])
        if kept and out.exists() and not (kept / name).exists():
            out.rename(kept / name)
        shutil.rmtree(out, ignore_errors=True)
        return run

    return in_turns(timed, commands, rounds)


def in_turns(timed: Callable[[str], Run], names: Collection[str], rounds: int) -> dict[str, Run]:
    """The median of each name's runs. Turns spread the noise evenly."""
    runs = [{name: timed(name) for name in names} for _ in range(rounds)]
    return {name: median([found[name] for found in runs]) for name in names}


def run_call(call: Callable[[], object]) -> Run:
    start = time.perf_counter()
    call()
    return Run(time.perf_counter() - start)


def median(runs: Sequence[Run]) -> Run:
    """The median time, with the highest peak."""
    return sorted(runs)[len(runs) // 2]._replace(peak_bytes=max(run.peak_bytes for run in runs))


def print_table(runs: Mapping[str, Run], baseline: str) -> None:
    """Calls in this process have only the first two columns."""
    heads = ["Seconds", "Ratio", "Peak MB", "Cores busy"][: 4 if runs[baseline].busy_cores else 2]
    print(f"| Run | {' | '.join(heads)} |\n| --- |{' ---: |' * len(heads)}")
    for name, (seconds, peak, busy) in runs.items():
        ratio = seconds / runs[baseline].seconds
        cells = [f"{seconds:.2f}", f"{ratio:.2f}", f"{peak / 1e6:,.0f}", f"{busy:.2f}" * bool(busy)]
        print(f"| {name} | {' | '.join(cells[: len(heads)])} |")
