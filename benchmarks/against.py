"""Time the main commands of this checkout beside those of a commit, to see what a change costs.

    python benchmarks/against.py COMMIT CORPUS [WORD...]

With words, such as `chat`, only the jobs whose names hold one run.
Both are installed afresh, so that each starts as it does for a user: from compiled files.
"""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import inputs
from chat import TOKENIZER, write_conversations
from measure import run_process, take_turns

ROOT = Path(__file__).parent.parent
RUN = "import sys; sys.path.insert(0, sys.argv.pop(1)); from tokpack.cli import main; main()"


def install(commit: str, work: Path) -> Path:
    archive, target = work.with_suffix(".tar"), work.with_suffix(".installed")
    subprocess.run(["git", "-C", ROOT, "archive", "--prefix=a/", "-o", archive, commit], check=True)
    run_process([sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, archive])
    return target


def main(commit: str, corpus: Path, work: Path, wanted: list[str]) -> None:
    # A stash that is only created holds the edits to tracked files, and changes nothing.
    edited = subprocess.check_output(["git", "-C", ROOT, "stash", "create"], text=True).strip()
    trees = {"then": install(commit, work / "then"), "now": install(edited or "HEAD", work / "now")}
    chats = write_conversations(corpus / "parquet", work / "chats.jsonl", 35_000)
    tools = write_conversations(corpus / "parquet", work / "tools.jsonl", 25_000, with_tools=True)
    chat = ["build", "packed_chat", "--tokenizer", TOKENIZER, "--seq-len", 8192]
    qwen3 = ["--chat-template", distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")]
    small = inputs.small_file(corpus, work / "small.jsonl")
    text, owt = ["build", "packed_text"], ["build", "openwebtext", "--validation-docs", 1000]
    parts = {name: str(corpus / name) for name in ("parquet", "jsonl")}
    mix = [*text, "--mix", json.dumps(parts), "--validation-fraction", 0.01]
    jobs = {
        "one small file": [*text, small],
        "20,000 tiny files": [*text, inputs.tiny_files(corpus, work / "tiny")],
        "openwebtext, Parquet": [*owt, corpus / "parquet"],
        "openwebtext, JSON Lines": [*owt, corpus / "jsonl"],
        "best fit": [*text, corpus / "parquet", "--packing", "best_fit"],
        "Megatron's files": [*text, corpus / "jsonl", "--format", "megatron"],
        "chat": [*chat, chats],
        "chat, Qwen3's template": [*chat, chats, *qwen3],
        "chat with tools, Qwen3's template": [*chat, tools, *qwen3],
        "a mix, cold cache": [*mix, "--token-cache", work / "out/.cache"],
        "a mix, warm cache": [*mix, "--token-cache", work / "cache"],
        "vocab": ["vocab", corpus / "parquet", "--size", 8192],
    }

    def medians(words: list[object], rounds: int) -> list[float]:
        commands = {
            k: ["-c", RUN, tree, *words, "--out", work / "out"] for k, tree in trees.items()
        }
        return [run.seconds for run in take_turns(commands, work / "out", rounds).values()]

    print(f"| Job | Seconds at {commit} | Seconds now | Ratio |\n| --- | ---: | ---: | ---: |")
    for name, words in jobs.items():
        if not wanted or any(word in name for word in wanted):
            # The first round loads a new tokenizer or fills a cache. Short jobs get more rounds.
            rounds = 15 if min(medians(words, 1)) < 2 else 5
            then, now = medians(words, rounds)
            print(f"| {name} | {then:.2f} | {now:.2f} | {now / then:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(sys.argv[2]), Path(folder), sys.argv[3:])
