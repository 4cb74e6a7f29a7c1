"""Build chat rows with tokpack, and with `apply_chat_template` under `.map` and then `pack_dataset`.

    python benchmarks/chat.py CORPUS

Conversations are cut from the text in CORPUS/parquet. Both sides use all cores, and imports are not
timed.
"""

import json
import os
import random
import sys
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import pyarrow.compute as pc
import pyarrow.parquet as pq
from measure import in_turns, print_table, run_call
from transformers import AutoTokenizer
from trl import pack_dataset

import tokpack

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS, SEQ_LEN, CORES = 20_000, 8192, os.cpu_count()
PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}},
    "required": ["query"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": about, "parameters": PARAMETERS}}
    for name, about in [("search", "Search the manuals."), ("define", "Look up a word.")]
]


def write_conversations(
    corpus: Path, path: Path, count: int = CONVERSATIONS, with_tools: bool = False
) -> Path:
    """One to three exchanges each. With tools, a call and its result follow the first question."""
    rng = random.Random(0)
    texts = (
        text
        for file in sorted(corpus.iterdir())
        for text in pq.read_table(file)["text"].to_pylist()
    )
    turns = (text[start : start + 500] for text in texts for start in range(0, len(text), 500))
    with path.open("w") as file:
        for _ in range(count):
            contents = enumerate(islice(turns, 2 * rng.randint(1, 3)))
            messages = [
                {"role": ("user", "assistant")[i % 2], "content": text} for i, text in contents
            ]
            record = {"messages": messages}
            if with_tools:
                question = messages[0]["content"]
                function = {"name": "search", "arguments": {"query": question[:60], "limit": 3}}
                calls = [{"type": "function", "function": function}]
                messages[1:1] = [
                    {"role": "assistant", "content": "", "tool_calls": calls},
                    {"role": "tool", "content": question[-200:]},
                ]
                record["tools"] = TOOLS
            print(json.dumps(record), file=file)
    return path


def main(corpus: Path, path: Path) -> None:
    write_conversations(corpus / "parquet", path)
    tokenizer, tokens = AutoTokenizer.from_pretrained(TOKENIZER), set()

    def ours(cache: str) -> datasets.Dataset:
        options = {
            "tokenizer": TOKENIZER,
            "seq_len": SEQ_LEN,
            "num_proc": CORES,
            "cache_dir": cache,
        }
        return tokpack.load_dataset("packed_chat", data_files=path, split="train", **options)

    def peer(cache: str) -> datasets.Dataset:
        chats = datasets.Dataset.from_json(str(path), cache_dir=cache)
        ids = chats.map(
            lambda batch: {
                "input_ids": tokenizer.apply_chat_template(batch["messages"])["input_ids"]
            },
            batched=True,
            num_proc=CORES,
            remove_columns="messages",
        )
        return pack_dataset(ids, SEQ_LEN, strategy="bfd")

    builds = {"tokpack": ours, ".map and pack_dataset": peer}

    def timed(name: str):
        with tempfile.TemporaryDirectory() as cache:
            rows = []
            run = run_call(lambda: rows.append(builds[name](cache)))
            ids = pc.list_flatten(rows[0].data["input_ids"])
            tokens.add((len(ids), pc.sum(ids).as_py()))
        return run

    runs = in_turns(timed, builds, 3)
    if len(tokens) > 1:
        raise SystemExit(f"The two give different tokens: {tokens}.")
    print_table(runs, "tokpack")


if __name__ == "__main__":
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder, "chats.jsonl"))
