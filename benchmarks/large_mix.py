"""Time warm shuffled builds as the token cache grows: in entries, and past the memory.

    python benchmarks/large_mix.py CORPUS
    systemd-run --user --scope -p MemoryMax=2400M python benchmarks/large_mix.py CORPUS --soak

The soak links the corpus's files until their cache takes 10 GB, and needs 20 GB of temporary space. It
fails unless the memory is capped at a quarter of that cache. A cap on a cgroup holds the page cache too.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

from measure import Run, in_turns, run_call, run_process

import tokpack
from tokpack.core import limits

SOAK_BYTES, MOST_RATIO, DELAY = 10e9, 1.3, 0.001
RANK_UNITS = 12
TOKPACK = [sys.executable, "-m", "tokpack"]


def cache_of(files: Path) -> Path:
    return files.with_suffix(".cache")


def entries(files: Path) -> list[Path]:
    return list(cache_of(files).glob("*.tokens"))


def run(command: str, files: Path, *flags: object) -> Run:
    recipe = ["packed_text", files, "--shuffle", "--token-cache", cache_of(files)]
    return run_process([*TOKPACK, command, *recipe, *flags])


def link(corpus: Path, files: Path, copies: int) -> Path:
    """By hard links, since a folder's symbolic links to one file are read once."""
    files.mkdir()
    for file in corpus.iterdir():
        first = shutil.copy(file, files / f"0-{file.name}")
        for copy in range(1, copies):
            (files / f"{copy}-{file.name}").hardlink_to(first)
    return files


def cut(corpus: Path, files: Path) -> Path:
    """Into files that are just large enough for an entry each."""
    files.mkdir()
    for file in corpus.iterdir():
        with file.open("rb") as whole:
            while lines := whole.readlines(limits.MIB):
                (files / f"{file.stem}-{whole.tell():012}.jsonl").write_bytes(b"".join(lines))
    return files


def compare(small: Path, large: Path, out: Path, *flags: object) -> None:
    tokens = {}

    def timed(name: str) -> Run:
        for path in entries(small) if name == str(small) else ():
            path.read_bytes()  # The other build may have pushed it out of memory.
        found = run("build", Path(name), *flags, "--out", out)
        tokens[name] = tokpack.ledger(out)["train"]["row_tokens"]
        shutil.rmtree(out)
        return found

    runs = in_turns(timed, [str(small), str(large)], 3)
    costs = {name: found.cpu_seconds / tokens[name] for name, found in runs.items()}
    print("| Entries | Cache GB | Seconds | CPU ns a token | Ratio | Peak MB |")
    print(f"|{' ---: |' * 6}")
    for name, found in runs.items():
        size, cost = sum(path.stat().st_size for path in entries(Path(name))), costs[name]
        print(
            f"| {len(entries(Path(name)))} | {size / 1e9:.2f} | {found.seconds:.1f} | "
            f"{cost * 1e9:.1f} | {cost / costs[str(small)]:.2f} | {found.peak_bytes / 1e6:,.0f} |"
        )
    print(f"\nThe target is a ratio of at most {MOST_RATIO}.\n", flush=True)


def measure_ranks(files: Path, out: Path) -> None:
    """One rank's units on one worker. Each open and read of the cache is counted, and may be delayed."""
    counts, delay, pread = Counter[str](), 0.0, os.pread

    def note(name: str) -> None:
        counts[name] += 1
        if delay:
            time.sleep(delay)

    def hook(event: str, given: tuple[object, ...]) -> None:
        if event == "open" and str(given[0]).endswith((".tokens", ".plan")):
            note("opens")

    options = {"shuffle": True, "token_cache": cache_of(files), "workers": 1, "out": out}
    units = sum(path.stat().st_size for path in entries(files)) * 2 // (32 * limits.MIB)
    world_size = units // RANK_UNITS

    def timed(rank: int, seconds: float) -> Run:
        nonlocal delay
        counts.clear()
        delay = seconds
        with patch("os.pread", lambda *given: note("reads") or pread(*given)):
            found = run_call(
                lambda: tokpack.build(
                    "packed_text", files, rank=rank, world_size=world_size, **options
                )
            )
        built = len(list(out.glob(".tokpack/*/*.json")))
        cells = f"{counts['opens']:,} | {counts['reads']:,} | {found.seconds:.2f}"
        print(f"| {rank} | {built} | {delay * 1e3:.0f} | {cells} |")
        shutil.rmtree(out)
        return found

    sys.addaudithook(hook)
    print("| Rank | Units | Delay ms | Opens | Reads | Seconds |")
    print(f"|{' ---: |' * 6}")
    timed(0, 0)
    ranks = iter(range(1, world_size))
    runs = in_turns(lambda name: timed(next(ranks), float(name)), ["0", str(DELAY)], 3)
    slowdown = runs[str(DELAY)].seconds / runs["0"].seconds
    print(f"\nRank 0 made the plan. The delay makes a later rank {slowdown:.1f} times as slow.")


def soak(corpus: Path, few: Path, work: Path) -> None:
    size = sum(path.stat().st_size for path in entries(few))
    copies = int(SOAK_BYTES // size) + 1
    if limits.memory() > copies * size / 4:
        raise SystemExit(f"Cap the memory at {copies * size / 4e6:,.0f} MB.")
    print(f"The memory is capped at {limits.memory() / 1e6:,.0f} MB.\n")
    run("tokenize", many := link(corpus, work / "many", copies))
    compare(few, many, work / "out")
    measure_ranks(many, work / "out")
    flags = ["--rank", 1, "--workers", 1, "--out", work / "out"]
    for files, ranks in ((few, 4), (many, 4 * copies)):
        peak = run("build", files, "--world-size", ranks, *flags).peak_bytes
        print(f"A rank of one process, on {len(entries(files))} entries: {peak / 1e6:,.0f} MB.")
        shutil.rmtree(work / "out")


def main(corpus: Path, is_soak: bool, work: Path) -> None:
    run("tokenize", few := link(corpus, work / "few", 1))
    if is_soak:
        soak(corpus, few, work)
    else:
        run("tokenize", many := cut(corpus, work / "many"))
        compare(few, many, work / "out", "--unit-bytes", 2_000_000)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--soak", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.corpus.resolve() / "jsonl", arguments.soak, Path(scratch))
