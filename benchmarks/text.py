"""Build OpenWebText-style rows with tokpack and with its peers, each as a whole process.

    python benchmarks/text.py CORPUS [--skip datatrove]

CORPUS holds the same documents as parquet/*.parquet and jsonl/*.jsonl, in a `text` column.
"""

import argparse
import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import datasets
import pyarrow.compute as pc
from measure import Run, print_table, run_process, take_turns

import tokpack

PEERS = Path(__file__).parent / "peers"
VALIDATION_DOCS = 1000
# The `.map` recipe's rows depend on its process count, which tokpack takes as `map_shards`.
PROCESSES = 2
MEGATRON = "Megatron's files, parquet"


def ids_checksum(rows: datasets.Dataset) -> tuple[int, str]:
    checksum = hashlib.sha256()
    for table in rows.with_format("arrow").iter(4096):
        checksum.update(pc.list_flatten(table["input_ids"]).to_numpy().astype("<i4"))
    return len(rows), checksum.hexdigest()


def quick_commands(corpus: Path, work: Path) -> dict[str, list[object]]:
    commands: dict[str, list[object]] = {}
    for kind in ("parquet", "jsonl"):
        commands[f"floor, {kind}"] = [PEERS / "floor.py", corpus / kind, work / "tokenizer.json"]
        commands[f"tokpack, {kind}"] = [
            *("-m", "tokpack", "build", "openwebtext", corpus / kind, "--out", work / "run"),
            *("--validation-docs", VALIDATION_DOCS, "--map-shards", PROCESSES),
        ]
    commands[MEGATRON] = [
        *("-m", "tokpack", "build", "packed_text", corpus / "parquet", "--out", work / "run"),
        "--format=megatron",
    ]
    options = {
        "data_files": str(corpus / "parquet"),
        "validation_docs": VALIDATION_DOCS,
        "cache_dir": str(work / "run"),
    }
    load = f"import tokpack; tokpack.load_dataset('openwebtext', **{options!r})"
    return commands | {"tokpack.load_dataset, parquet": ["-c", load]}


def run_map_recipe(corpus: Path, work: Path, built: dict[str, Path]) -> Run:
    script = PEERS / "map_recipe.py"
    run = run_process(
        [sys.executable, script, corpus / "parquet", work / "map", VALIDATION_DOCS, PROCESSES]
    )
    for split in ("train", "validation"):
        parts = (work / "map" / f"{split}.txt").read_text().splitlines()
        expected = ids_checksum(
            datasets.concatenate_datasets([*map(datasets.Dataset.from_file, parts)])
        )
        for name, folder in built.items():
            rows = datasets.load_dataset(str(folder), split=split, cache_dir=str(work / "check"))
            if ids_checksum(rows) != expected:
                raise SystemExit(f"The {split} rows of {name} differ from the .map recipe's.")
    print("tokpack's rows equal the .map recipe's.\n")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--skip", action="append", default=[], choices=["map", "datatrove"])
    parser.add_argument("--repeats", type=int, default=5, help="for the runs that take seconds")
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        # Every contender finds the tokenizer downloaded, and tokpack has seen it once.
        tokpack.build("packed_text", corpus / "parquet", max_docs=1, out=work / "warm")
        shutil.copy(work / "warm/tokenizer/tokenizer.json", work)

        commands, with_map = quick_commands(corpus, work), "map" not in arguments.skip
        runs = take_turns(commands, work / "run", arguments.repeats, work if with_map else None)
        if with_map:
            built = {name: work / name for name in commands if name.startswith("tokpack,")}
            runs[".map recipe"] = run_map_recipe(corpus, work, built)
        if "datatrove" not in arguments.skip:
            command = [PEERS / "datatrove_tokenizer.py", corpus / "parquet", work / "datatrove"]
            runs["datatrove"] = run_process([sys.executable, *command, work / "tokenizer.json"])
    print_table(runs, "tokpack, parquet")
    print()
    for name in ("tokpack, parquet", "tokpack, jsonl", MEGATRON):
        floor = runs[f"floor, {name.rpartition(' ')[2]}"]
        print(f"{name}: {runs[name].seconds / floor.seconds:.2f} times the floor.")


if __name__ == "__main__":
    main()
