"""Write Megatron's files from JSON Lines with tokpack and with gigatoken, each as a whole process.

python benchmarks/megatron.py CORPUS
"""

import filecmp
import sys
import tempfile
from pathlib import Path

from measure import print_table, take_turns

import tokpack


def main(corpus: Path, work: Path) -> None:
    tokpack.build("packed_text", corpus, max_docs=1, out=work / "warm")
    peer = Path(__file__).parent / "peers/gigatoken_megatron.py"
    out, build = work / "out", ["-m", "tokpack", "build", "packed_text"]
    commands = {
        "tokpack": [*build, corpus, "--format=megatron", "--out", out],
        "gigatoken": [peer, corpus, out, work / "warm/tokenizer/tokenizer.json"],
    }
    runs, names = take_turns(commands, out, 5, kept=work), ["train.bin", "train.idx"]
    same, _, _ = filecmp.cmpfiles(work / "tokpack", work / "gigatoken", names, shallow=False)
    print(f"The files {'are the same' if same == names else 'differ'}.\n")
    print_table(runs, "gigatoken")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]) / "jsonl", Path(folder))
