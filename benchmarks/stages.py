"""Time what manifests cost a plain build, time a branch beside a mix, and measure its planning.

    python benchmarks/stages.py CORPUS

The main stage took seven tenths of every part, and was stopped half-way. The branch and the mix draw a
quarter or a fortieth from a full token cache. Planning makes its own input, and fails past a bound.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import yaml
from chat import TOKENIZER, write_conversations
from measure import run_process
from mixing import planning_cost, write_ids

import tokpack
from tokpack.hf.recipes import open_recipe

MAIN, SIZES = 0.7, {"a quarter": 1 / 4, "a fortieth": 1 / 40}
BYTES_A_DOCUMENT = 64
BUILD = ["-c", "from tokpack.cli import main; main()", "build"]
# No option leaves the manifests out.
NO_MANIFESTS = "import tokpack.planning.corpus_loading as c; c._for_later_stages = lambda *_: {}; "


def write_recipe(path: Path, **keys: object) -> Path:
    path.write_text(yaml.safe_dump({"builder": "packed_text", "dedup": True, **keys}))
    return path


def write_state(folder: Path, share: float) -> Path:
    """That of a `Loader` which has given this share of the rows."""
    rows = int(share * tokpack.ledger(folder)["train"]["rows"])
    path = folder.with_suffix(".state.json")
    path.write_text(json.dumps(tokpack.Loader(folder, batch_size=1, start_row=rows).state_dict()))
    return path


def compare(jobs: dict[str, list[list[object]]], heads: str, out: Path, repeats: int) -> None:
    """Each job has a command without the feature and one with it, which run in turns."""

    def timed(words: list[object]):
        run = run_process([sys.executable, *words, "--out", out])
        shutil.rmtree(out)
        return run

    print(f"\n| {heads} | Ratio | In CPU seconds |\n| --- |{' ---: |' * 4}")
    for name, commands in jobs.items():
        pairs = [list(map(timed, commands)) for _ in range(repeats + 1)][1:]
        seconds = [
            statistics.median(run.seconds for run in runs) for runs in zip(*pairs, strict=True)
        ]
        wall = statistics.median(b.seconds / a.seconds for a, b in pairs)
        cpu = statistics.median(b.cpu_seconds / a.cpu_seconds for a, b in pairs)
        print(
            f"| {name} | {seconds[0]:.2f} | {seconds[1]:.2f} | {wall:.2f} | {cpu:.2f} |", flush=True
        )


def time_manifests(corpus: Path, work: Path, repeats: int) -> None:
    write_conversations(corpus / "parquet", chats := work / "chats.jsonl")
    jobs = {
        "`packed_text`": ["packed_text", corpus / "parquet"],
        "Megatron's files": ["packed_text", corpus / "jsonl", "--format", "megatron"],
        "`packed_chat`": ["packed_chat", chats, "--tokenizer", TOKENIZER, "--seq-len", 8192],
    }
    without = ["-c", NO_MANIFESTS + BUILD[1], "build"]
    jobs = {name: [[*without, *words], [*BUILD, *words]] for name, words in jobs.items()}
    compare(jobs, "Build | Without manifests | With", work / "out", repeats)


def time_branches(corpus: Path, work: Path, repeats: int) -> None:
    files = sorted(map(str, (corpus / "parquet").resolve().iterdir()))
    parts = {"a": files[:-3], "b": files[-3:-1], "c": files[-1:]}
    mix = write_recipe(work / "mix.yaml", mix=parts, token_cache="cache")
    tokens = sum(part["tokens"] for part in tokpack.stats(mix)["train"]["parts"].values())
    tokpack.build(mix, total_tokens=int(MAIN * tokens), out=work / "main")
    after = ["--after", work / "main", "--after-state", write_state(work / "main", 0.5)]
    alone = {size: [*BUILD, mix, "--total-tokens", int(n * tokens)] for size, n in SIZES.items()}
    jobs = {size: [words, [*words, *after]] for size, words in alone.items()}
    compare(jobs, "Share of the corpus | A mix | A branch", work / "out", repeats)


def measure_planning(work: Path) -> None:
    """Each stage holds every document that it may, and the last is stopped at three tenths."""
    print("\n| Documents | Earlier stages | Planning's peak, bytes a document |")
    print("| ---: | ---: | ---: |")
    peaks = []
    for count in (500_000, 5_000_000):
        write_ids(work / "ids.parquet", count, 8)
        keys = {"data_files": "ids.parquet", "token_cache": "planned", "validation_fraction": 0.01}
        path = write_recipe(work / "stage.yaml", shuffle=True, **keys)
        for number in (1, 2, 3):
            tokpack.build(path, out=(stage := work / f"{count}-{number}"))
            keys |= {"after": stage.name, "max_repeats": number + 1}
            path = write_recipe(path, **keys)
            if number != 2:
                recipe = open_recipe(path, {"after_state": write_state(stage, 0.3)})
                peaks.append(planning_cost(recipe, count)[0])
                print(f"| {count:,} | {number} | {peaks[-1]:.1f} |", flush=True)
    if max(peaks) > BYTES_A_DOCUMENT:
        raise SystemExit(f"That is over the bound of {BYTES_A_DOCUMENT}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_manifests(arguments.corpus, Path(scratch), arguments.repeats)
        time_branches(arguments.corpus, Path(scratch), arguments.repeats)
        measure_planning(Path(scratch))
