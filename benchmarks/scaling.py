"""Build the same text from one file of each kind, and then very little text.

python benchmarks/scaling.py CORPUS
"""

import sys
import tempfile
from pathlib import Path

import inputs
from measure import print_table, run_call, take_turns

import tokpack
from tokpack.builders import PackedText

BASELINE = "eight JSON Lines files"


def main(corpus: Path, work: Path) -> None:
    def build(path: Path) -> list[object]:
        return ["-m", "tokpack", "build", "packed_text", path, "--out", work / "out"]

    # No timed run pays for downloading the tokenizer.
    tokpack.build("packed_text", corpus / "parquet", max_docs=1, out=work / "warm")
    commands = {
        BASELINE: build(corpus / "jsonl"),
        "one .jsonl file": build(inputs.one_jsonl(corpus, work / "one.jsonl")),
        "one .jsonl.zst file": build(inputs.one_jsonl(corpus, work / "one.jsonl.zst")),
        "one .jsonl.gz file": build(inputs.one_jsonl(corpus, work / "one.jsonl.gz")),
        "one CSV file": build(inputs.one_csv(corpus, work / "one.csv")),
        "one Parquet row group": build(inputs.one_row_group(corpus, work / "one.parquet")),
        "one file of 100 documents": build(inputs.small_file(corpus, work / "small.jsonl")),
        "20,000 files of 200 characters": build(inputs.tiny_files(corpus, work / "tiny")),
    }
    print_table(take_turns(commands, work / "out", 3), BASELINE)

    unit_bytes = (work / "one.jsonl").stat().st_size // 100_000
    builder = PackedText(data_files=work / "one.jsonl", unit_bytes=unit_bytes)
    planning = run_call(builder._planned)
    print(f"\nPlanning {len(builder._planned().all_units):,} units takes {planning.seconds:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
