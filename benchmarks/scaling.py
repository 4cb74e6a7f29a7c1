"""How a build scales: one large file, ten times the input, many tiny files and many units.

python benchmarks/scaling.py CORPUS
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from measure import run_call, run_process

import tokpack
from tokpack.builders import PackedText


def processor_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main(corpus: Path, work: Path) -> None:
    def build(name: str, *inputs: Path) -> None:
        command = ["-m", "tokpack", "build", "packed_text", *inputs, "--out", work / "out"]
        before = processor_seconds()
        seconds, peak = run_process([sys.executable, *command])
        busy = (processor_seconds() - before) / seconds
        shards = len(list((work / "out/data").iterdir()))
        print(f"| {name} | {seconds:.2f} | {busy:.2f} | {shards} | {peak / 1e6:,.0f} |")
        shutil.rmtree(work / "out")

    # No timed run pays for downloading the tokenizer.
    tokpack.build("packed_text", corpus / "parquet", max_docs=1, out=work / "warm")
    with (work / "one.jsonl").open("wb") as joined:
        for file in sorted((corpus / "jsonl").iterdir()):
            joined.write(file.read_bytes())
    table = pq.read_table(corpus / "parquet")
    pq.write_table(table, work / "one.parquet", row_group_size=len(table))
    (work / "tiny").mkdir()
    for number, text in enumerate(table["text"][:20_000].to_pylist()):
        (work / f"tiny/{number}.txt").write_text(text[:200])

    print(
        "| Input | Seconds | Cores busy | Shards | Peak MB |\n| --- | ---: | ---: | ---: | ---: |"
    )
    build("the corpus", corpus / "parquet")
    build("the corpus ten times", *[corpus / "parquet"] * 10)
    build("one JSONL file", work / "one.jsonl")
    build("one Parquet row group", work / "one.parquet")
    build("20,000 tiny files", work / "tiny")

    unit_bytes = (work / "one.jsonl").stat().st_size // 100_000
    recipe = PackedText(data_files=work / "one.jsonl", unit_bytes=unit_bytes).recipe
    planning = run_call(lambda: recipe.plan)
    print(f"Planning {len(recipe.plan['train']):,} units: {planning.seconds:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
