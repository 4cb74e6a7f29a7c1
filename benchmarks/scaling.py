"""How a build scales: one large file, ten times the input, many tiny files and many units.

python benchmarks/scaling.py CORPUS
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from measure import Run, print_table, run_call, run_process

from tokpack.builders import PackedText


def main(corpus: Path, work: Path) -> None:
    runs: dict[str, Run] = {}

    def build(name: str, *inputs: Path) -> None:
        before = os.times()
        runs[name] = run_process(
            [
                sys.executable,
                "-m",
                "tokpack",
                "build",
                "packed_text",
                *inputs,
                "--out",
                work / "out",
            ]
        )
        after = os.times()
        busy = (
            after.children_user
            + after.children_system
            - before.children_user
            - before.children_system
        )
        shards = len(list((work / "out/data").iterdir()))
        print(f"{name}: {busy / runs[name].seconds:.2f} cores busy, {shards} shards.")
        shutil.rmtree(work / "out")

    with (work / "one.jsonl").open("wb") as joined:
        for file in sorted((corpus / "jsonl").iterdir()):
            joined.write(file.read_bytes())
    table = pq.read_table(corpus / "parquet")
    pq.write_table(table, work / "one.parquet", row_group_size=len(table))
    (work / "tiny").mkdir()
    for number, text in enumerate(table["text"][:20_000].to_pylist()):
        (work / f"tiny/{number}.txt").write_text(text[:200])

    build("20,000 tiny files", work / "tiny")
    build("one JSONL file", work / "one.jsonl")
    build("one Parquet row group", work / "one.parquet")
    build("the corpus", corpus / "parquet")
    build("the corpus ten times", *[corpus / "parquet"] * 10)
    print_table(runs, "the corpus")

    unit_bytes = (work / "one.jsonl").stat().st_size // 100_000
    recipe = PackedText(data_files=work / "one.jsonl", unit_bytes=unit_bytes).recipe
    planning = run_call(lambda: recipe.plan)
    print(f"Planning {len(recipe.plan['train']):,} units: {planning.seconds:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
