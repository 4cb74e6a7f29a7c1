"""Time a shuffled, deduplicated mix and `decontaminate` beside a plain build, or measure planning's memory.

    python benchmarks/mixing.py CORPUS [--datatrove]
    python benchmarks/mixing.py --memory

The mix takes every file whole, so it has the plain build's tokens but for the copies. The run fails if
a second build matches the same evaluation data again, or if matching takes more memory for more files.
datatrove takes minutes on the large corpus. `--memory` makes its own input, and fails past a bound.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import median, print_table, run_process

import tokpack
from tokpack.engines.engine import Engine
from tokpack.hf.recipes import open_recipe
from tokpack.planning.plan import make_plan
from tokpack.planning.resolving import resolve
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.text import PackedTextRecipe

STRINGS, QUOTED, WORDS = 100_000, 1000, 40
COLD, WARM, CLEAN = "mix, cold cache", "mix, warm cache", "plain with decontaminate, cold cache"
AGAIN, QUARTER = "mix with decontaminate, after that", "a quarter of the files with decontaminate"
FIRST_COLD, FIRST_WARM = (
    f"first batch of a stream of the mix, {n} cache" for n in ("cold", "warm")
)
TARGETS = {COLD: 1.6, WARM: 0.7, CLEAN: 1.6}
MOST_GROWTH = 1.25  # Of the peak, for four times the files. Samples of it differ by a tenth.
BYTES_A_DOCUMENT = 40
BUILD = [sys.executable, "-m", "tokpack", "build", "packed_text"]


def write_evaluation(file: Path, path: Path) -> None:
    """Strings of 40 words, as a test question has.

    One in a hundred is a real quotation, and the rest are the corpus's words in random order.
    """
    texts = pq.read_table(file)["text"].to_pylist()[:4000]
    rng = random.Random(0)
    words = " ".join(texts).split()
    strings = [words[start : start + WORDS] for start in rng.sample(range(len(words)), QUOTED)]
    words = [word for word in words if word.isalpha()]
    strings += [rng.choices(words, k=WORDS) for _ in range(STRINGS - QUOTED)]
    path.write_text("".join(json.dumps({"question": " ".join(s)}) + "\n" for s in strings))


def stored_matches(cache: Path) -> dict[str, int]:
    """A file that is written again has another inode."""
    return {path.name: path.stat().st_ino for path in cache.glob("*.matches")}


def time_builds(corpus: Path, work: Path, repeats: int, with_datatrove: bool) -> None:
    files = sorted(map(str, corpus.iterdir()))
    write_evaluation(Path(files[0]), work / "evaluation.jsonl")
    tokpack.build("packed_text", corpus, max_docs=1, out=work / "warm")
    parts = {"a": files[:-3], "b": files[-3:-1], "c": files[-1:]}
    mix = ["--mix", json.dumps(parts), "--dedup", "--token-cache", work / "cache"]
    clean = ["--decontaminate", work / "evaluation.jsonl", "--token-cache", work / "cache"]
    flags = {"plain": [corpus], COLD: mix, WARM: mix, CLEAN: [corpus, *clean]}
    flags[AGAIN] = ["--mix", json.dumps(parts), *clean]
    flags[QUARTER] = [*files[: len(files) // 4], *clean]
    commands = {name: [*BUILD, *words, "--out", work / "out"] for name, words in flags.items()}
    options = {"mix": parts, "dedup": True, "token_cache": str(work / "cache"), "split": "train"}
    stream = f"tokpack.load_dataset('packed_text', streaming=True, **{options!r})"
    first = [sys.executable, "-c", f"import tokpack; next({stream}.with_format('numpy').iter(8))"]
    commands |= {FIRST_COLD: first, FIRST_WARM: first}
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            if name not in (WARM, AGAIN, FIRST_WARM):
                shutil.rmtree(work / "cache", ignore_errors=True)
            before = stored_matches(work / "cache")
            runs[name].append(run_process(command))
            if name == AGAIN and not (before and before == stored_matches(work / "cache")):
                raise SystemExit("The mix matched the same evaluation data again.")
            if name == CLEAN:
                ledger = tokpack.ledger(work / "out")["train"]
            shutil.rmtree(work / "out", ignore_errors=True)
    medians = {name: median(found) for name, found in runs.items()}
    if with_datatrove:
        script = Path(__file__).parent / "peers/datatrove_tokenizer.py"
        words = [corpus, work / "datatrove", work / "warm/tokenizer/tokenizer.json", "shuffle"]
        peer = run_process([sys.executable, script, *words])
        medians["datatrove, shuffled and merged"] = peer
    print_table(medians, "plain")
    print("\n| Run | Over plain's in the same round | Lowest | Highest | Target |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, target in TARGETS.items():
        ratios = [a.seconds / b.seconds for a, b in zip(runs[name], runs["plain"], strict=True)]
        cells = " | ".join(f"{ratio:.2f}" for ratio in np.percentile(ratios, [50, 0, 100]))
        print(f"| {name} | {cells} | at most {target} |")
    skipped = ledger["skipped_by_reason"]["contaminated"]
    print(f"\nDecontamination skipped {skipped:,} of {ledger['documents']:,} documents.")
    if medians[CLEAN].peak_bytes > MOST_GROWTH * medians[QUARTER].peak_bytes:
        raise SystemExit("Its memory grew with the corpus.")
    if with_datatrove:
        print(f"\nA cold mix takes {medians[COLD].seconds / peer.seconds:.3f} of datatrove's time.")


def write_ids(path: Path, documents: int, length: int) -> None:
    ids = np.random.default_rng(0).integers(0, 50_000, documents * length, np.int32)
    column = pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, length, np.int32), ids)
    pq.write_table(
        pa.table({"text": column}), path, row_group_size=2**19 // length, use_dictionary=False
    )


def planning_cost(recipe: Recipe, documents: int) -> tuple[float, float]:
    """The peak in bytes and the CPU microseconds, for each document, from a full cache."""
    resolved = resolve(recipe, open_recipe)
    resolved.content.fill_cache(Engine())
    tracemalloc.start()
    start = time.process_time()
    make_plan(resolved, Engine(workers=1))
    seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / documents, seconds * 1e6 / documents


def measure_planning(work: Path) -> None:
    print(
        "\n| Documents | Planning's peak, bytes a document | CPU µs a document |\n| ---: | ---: | ---: |"
    )
    for count in (500_000, 5_000_000):
        write_ids(work / "ids.parquet", count, 8)
        keywords = {"data_files": work / "ids.parquet", "token_cache": work / "planned"}
        keywords |= {"dedup": True, "shuffle": True, "validation_fraction": 0.01}
        peak, microseconds = planning_cost(PackedTextRecipe.from_keywords(keywords), count)
        print(f"| {count:,} | {peak:.1f} | {microseconds:.2f} |")
        if peak > BYTES_A_DOCUMENT:
            raise SystemExit(f"That is over the bound of {BYTES_A_DOCUMENT}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--datatrove", action="store_true")
    parser.add_argument("--memory", action="store_true")
    arguments = parser.parse_args()
    if not (arguments.corpus or arguments.memory):
        parser.error("give a corpus, or --memory")
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        if arguments.corpus:
            time_builds(arguments.corpus / "parquet", work, arguments.repeats, arguments.datatrove)
        if arguments.memory:
            measure_planning(work)
