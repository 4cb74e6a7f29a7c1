"""Run the benchmarks in turn, and print the tables of docs/speed.md under that page's headings.

    python benchmarks/all.py SMALL LARGE [NAME...]

Each corpus holds the same documents as parquet/*.parquet and jsonl/*.jsonl, in a `text` column.
With names, such as `megatron`, only those benchmarks run.
"""

import subprocess
import sys
from pathlib import Path

# Each heading's script and arguments. datatrove is slow, and runs on the small corpus.
TABLES = {
    "OpenWebText-style rows": ["text", "LARGE", "--skip=datatrove"],
    "Beside datatrove": ["text", "SMALL"],
    "Megatron's files": ["megatron", "LARGE"],
    "Kinds and sizes of input": ["scaling", "LARGE"],
    "Ten times the input, with bad records": ["bad_records", "SMALL"],
    "Mixes": ["mixing", "LARGE", "--memory"],
    "Mixes from a large cache": ["large_mix", "LARGE"],
    "Stages": ["stages", "LARGE"],
    "Tokenizers": ["backends", "LARGE", "--characters=200e6"],
    "Streams": ["streams", "LARGE"],
    "Loader": ["loader", "LARGE"],
    "Best fit and synthetic rows": ["packing"],
    "Chat": ["chat", "SMALL"],
    "Scaffolds": ["scaffold"],
    "Diffusion": ["diffusion", "SMALL"],
    "Choosing a vocabulary": ["vocab", "SMALL", "LARGE"],
    "Beside the last release": ["against", "133d2dd", "LARGE", "small", "chat"],
}


def main(small: str, large: str, *names: str) -> None:
    if unknown := set(names) - {name for name, *_ in TABLES.values()}:
        sys.exit(f"There is no benchmark {min(unknown)}.")
    corpora, failed = {"SMALL": small, "LARGE": large}, []
    for heading, (name, *words) in TABLES.items():
        if name in names or not names:
            print(f"\n## {heading}\n", flush=True)
            script = Path(__file__).with_name(f"{name}.py")
            command = [sys.executable, script, *(corpora.get(word, word) for word in words)]
            if subprocess.run(command).returncode:
                failed.append(heading)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else sys.exit(__doc__)
