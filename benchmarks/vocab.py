"""Choose a vocabulary with `tokpack vocab`, and with a loop of `tokenizer.encode` and `Counter`.

    python benchmarks/vocab.py SMALL LARGE

Each corpus holds parquet/*.parquet, with a `text` column. The loop runs on the small one only, and
is timed without its start-up. tokpack is timed as a whole process, coverage report included.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from measure import Run, median, print_table, run_process

import tokpack

LOOP = Path(__file__).parent / "peers/counter_loop.py"
SIZE = 8192


def text_bytes(folder: Path) -> int:
    texts = (pq.read_table(file, columns=["text"])["text"] for file in folder.glob("*.parquet"))
    return sum(pc.sum(pc.binary_length(column)).as_py() for column in texts)


def select(inputs: list[Path], out: Path, *flags: object) -> Run:
    command = ["-m", "tokpack", "vocab", *inputs, "--size", SIZE, "--out", out, *flags]
    return run_process([sys.executable, *command])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path)
    parser.add_argument("large", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="for the large corpus")
    arguments = parser.parse_args()
    small, large = arguments.small / "parquet", arguments.large / "parquet"
    with tempfile.TemporaryDirectory() as name:
        out, result = Path(name, "vocab"), Path(name, "loop.json")
        select([small], out, "--max-docs", 1)  # Both find the tokenizer downloaded.
        peak = run_process([sys.executable, LOOP, small, SIZE, result]).peak_bytes
        loop = json.loads(result.read_text())
        runs = {"loop, small": Run(loop["seconds"], peak), "tokpack, small": select([small], out)}
        if tokpack.VocabMap.load(out).ids.tolist() != loop["ids"]:
            raise SystemExit("tokpack's ids differ from the loop's.")
        runs["tokpack, large"] = median([select([large], out) for _ in range(arguments.repeats)])
        tokens = tokpack.VocabMap.load(out).coverage["counted"]["tokens"]
        runs["tokpack, large twice over"] = select([large, large], out)
    print("tokpack's ids equal the loop's.\n")
    print_table(runs, "tokpack, large")
    ratio = loop["seconds"] / runs["tokpack, large"].seconds
    by_bytes, by_tokens = text_bytes(large) / text_bytes(small), tokens / loop["tokens"]
    print(
        f"\nOn the large corpus tokpack takes {ratio * by_bytes:.1f} times as many bytes a second as "
        f"the loop, and {ratio * by_tokens:.1f} times as many tokens."
    )


if __name__ == "__main__":
    main()
