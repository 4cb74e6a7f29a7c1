"""Time a stage with `after` beside a mix of the same size without it, and measure its planning.

    python benchmarks/stages.py CORPUS

Both draw from a full token cache. The main stage took seven tenths of every part, and the timed builds
take a quarter or a fortieth. Planning makes its own input, and fails past a bound.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import yaml
from measure import median, print_table, run_process
from mixing import planning_cost, write_ids

import tokpack
from tokpack.hf.recipes import open_recipe

MAIN, SIZES = 0.7, {"a quarter": 1 / 4, "a fortieth": 1 / 40}
TARGET, BYTES_A_DOCUMENT = 1.3, 60


def write_recipe(path: Path, **keys: object) -> Path:
    path.write_text(yaml.safe_dump({"builder": "packed_text", "dedup": True, **keys}))
    return path


def time_builds(corpus: Path, work: Path, repeats: int) -> None:
    files = sorted(map(str, corpus.resolve().iterdir()))
    parts = {"a": files[:-3], "b": files[-3:-1], "c": files[-1:]}
    mix = write_recipe(work / "mix.yaml", mix=parts, token_cache="cache")
    tokens = sum(part["tokens"] for part in tokpack.stats(mix)["train"]["parts"].values())
    tokpack.build(mix, total_tokens=int(MAIN * tokens), out=work / "main")
    flags = {}
    for size, fraction in SIZES.items():
        flags[f"{size}, alone"] = ["--total-tokens", int(fraction * tokens)]
        flags[f"{size}, with after"] = [*flags[f"{size}, alone"], "--after", work / "main"]
    runs = {name: [] for name in flags}
    for _ in range(repeats):
        for name, words in flags.items():
            command = [sys.executable, "-m", "tokpack", "build", mix, *words, "--out", work / "out"]
            runs[name].append(run_process(command))
            shutil.rmtree(work / "out")
    print_table({name: median(found) for name, found in runs.items()}, next(iter(flags)))
    print("\n| Size | With after over alone, in the same round | In CPU seconds | Target |")
    print("| --- | ---: | ---: | ---: |")
    for size in SIZES:
        pairs = list(zip(runs[f"{size}, with after"], runs[f"{size}, alone"], strict=True))
        wall = statistics.median(a.seconds / b.seconds for a, b in pairs)
        cpu = statistics.median(
            a.seconds * a.busy_cores / b.seconds / b.busy_cores for a, b in pairs
        )
        print(f"| {size} | {wall:.2f} | {cpu:.2f} | at most {TARGET} |")


def measure_planning(work: Path) -> None:
    """Each stage takes all that it may, so that the history is as large as it can be."""
    print("\n| Documents | Earlier stages | Planning's peak, bytes a document |")
    print("| ---: | ---: | ---: |")
    peaks = []
    for count in (500_000, 5_000_000):
        write_ids(work / "ids.parquet", count, 8)
        keys = {"data_files": "ids.parquet", "token_cache": "planned", "validation_fraction": 0.01}
        path = write_recipe(work / "0.yaml", shuffle=True, **keys)
        for earlier in (1, 3):
            for number in range(1, earlier + 1):
                after = {"after": f"{number - 1}.yaml", "max_repeats": number + 1}
                path = write_recipe(work / f"{number}.yaml", **keys, **after)
            peaks.append(planning_cost(open_recipe(path, {}), count)[0])
            print(f"| {count:,} | {earlier} | {peaks[-1]:.1f} |", flush=True)
    if max(peaks) > BYTES_A_DOCUMENT:
        raise SystemExit(f"That is over the bound of {BYTES_A_DOCUMENT}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_builds(arguments.corpus / "parquet", Path(scratch), arguments.repeats)
        measure_planning(Path(scratch))
