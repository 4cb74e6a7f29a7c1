"""Run `Scaffold` and `ReduceVocab` on Fast-dDrive rows on one core, beside a loop over the tokens.

    python benchmarks/scaffold.py [TOKENIZER]

Each row has a prompt of about 700 tokens and a normalised answer of about 410. The loop knows only this
schema and checks nothing, and both must give the same columns. It fails below 20,000 rows a second.
"""

import json
import os
import random
import re
import sys
import tempfile
from collections import Counter
from pydoc_data.topics import topics

import datasets
import numpy as np
import pyarrow.compute as pc
from measure import in_turns, print_table, run_call

import tokpack
from tokpack.processors import ReduceVocab, Scaffold
from tokpack.tokenizing.loading import load_tokenizer

ROWS, BATCH, TARGET = 5_000, 1_000, 20_000
ADDED = ["|<MASK>|", "<|NULL|>"]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
SECTIONS = ["critical_objects", "explanation", "future_meta_behavior", "trajectory"]
WORDS = re.findall("[a-z]+", " ".join(topics.values()))


def record(rng: random.Random, blank: dict) -> dict[str, str]:
    def prose(words: int) -> str:
        start = rng.randrange(len(WORDS) - words)
        return " ".join(WORDS[start : start + words]) + "."

    points = (f"[{rng.uniform(0, 99):+06.2f},{rng.uniform(-9, 9):+06.2f}]" for _ in range(5))
    answer = {
        "critical_objects": {key: rng.choice(["yes", "no"]) for key in blank["critical_objects"]},
        "explanation": prose(rng.randint(60, 110)),
        "future_meta_behavior": {"longitudinal": "keep speed", "lateral": "go straight"},
        "trajectory": f"[{', '.join(points)}]",
    }
    return {"prompt": prose(660), "completion": json.dumps(answer)}


def token_loop(batch: dict, pieces: list[str]) -> dict[str, list]:
    columns: dict[str, list] = {"scaffold_mask": [], "block_idx": []}
    for labels in batch["labels"]:
        text = "".join(pieces[label] for label in labels if label != -100).replace("Ġ", " ")
        keys = [text.index(f'"{name}":') for name in SECTIONS[1:]]
        spans = [found.span(1) for found in re.finditer(': "([^"]*)"', text[: keys[-1]])]
        spans += [found.span() for found in re.compile(r" [+-][\d.]+").finditer(text, keys[-1])]
        stop, end, first, values = text.rindex("}") + 1, 0, 0, 0
        frozen, blocks = [False] * len(labels), [-1] * len(labels)
        for index, label in enumerate(labels):
            if label == -100 or end >= stop:
                continue
            start, end = end, end + len(pieces[label])
            if keys and keys[0] < end:
                keys, first, values = keys[1:], first + max(values - 1, 0) // 32 + 1, 0
            if spans and spans[0][1] <= start:
                del spans[0]
            frozen[index] = not (spans and spans[0][0] <= start and end <= spans[0][1])
            values += not frozen[index]
            blocks[index] = first + max(values - 1, 0) // 32
        columns["scaffold_mask"].append(frozen)
        columns["block_idx"].append(blocks)
    return columns


def main(name: str) -> None:
    scaffold = Scaffold(name, "fast_ddrive", add_tokens=ADDED)
    tokenizer = load_tokenizer(name, add_tokens=ADDED)
    fill, template = tokenizer.added_ids[ADDED[1]], scaffold.template()["tokens"]
    blank = scaffold.decode([fill if token == scaffold.mask_id else token for token in template])
    rng = random.Random(0)
    records = datasets.Dataset.from_list([record(rng, blank) for _ in range(ROWS)])
    options = {"tokenizer": name, "add_tokens": ADDED, "chat_template": CHATML, "seq_len": None}
    options["pad_token"] = ADDED[1]  # A bare tokenizer.json names none.

    def build(**more: object) -> datasets.Dataset:
        with tempfile.TemporaryDirectory() as cache:
            settings = {"packing": "none", "cache_dir": cache, "keep_in_memory": True} | options
            return tokpack.load_dataset(
                "packed_chat", dataset=records, split="train", **settings, **more
            )

    rows = build(schema="fast_ddrive").select_columns(["input_ids", "labels", "seq_lengths"])
    tables = list(rows.with_format("arrow").iter(BATCH))
    rows = datasets.Dataset(rows.with_format("arrow")[:])
    pieces = [*map(tokenizer.reference().id_to_token, range(tokenizer.size))]
    used = np.unique(pc.list_flatten(rows.data["input_ids"]))
    reduce, results = ReduceVocab(tokpack.VocabMap(used)), {}
    calls = {
        "Scaffold": lambda: [scaffold.process(table, Counter()) for table in tables],
        ".map(Scaffold)": lambda: rows.map(scaffold, batched=True),
        ".map(token loop)": lambda: rows.map(
            token_loop, batched=True, fn_kwargs={"pieces": pieces}, new_fingerprint="unhashed"
        ),
        "ReduceVocab": lambda: [reduce.process(table, Counter()) for table in tables],
        ".map(ReduceVocab)": lambda: rows.map(reduce, batched=True),
        ".map that changes nothing": lambda: rows.with_format("arrow").map(
            lambda table: table, batched=True
        ),
        "packed_chat with a schema": lambda: build(schema="fast_ddrive"),
        "packed_chat without": build,
    }

    def timed(label: str):
        return run_call(lambda: results.update({label: calls[label]()}))

    runs = in_turns(timed, calls, 15)
    for column in ("scaffold_mask", "block_idx"):
        ours, theirs = (results[label].data[column] for label in list(calls)[1:3])
        if not ours.equals(theirs.cast(ours.type)):
            raise SystemExit(f"The two give different values of {column}.")
    print_table(runs, "Scaffold")
    tokens = sum(len(table["input_ids"].combine_chunks().flatten()) for table in tables)
    alone, mapped = (ROWS / runs[label].seconds for label in list(calls)[:2])
    print(f"\n{ROWS:,} rows of {tokens // ROWS:,} tokens: {alone:,.0f} rows a second, ", end="")
    print(f"and {mapped:,.0f} under .map.")
    if alone < TARGET:
        raise SystemExit(f"That is below the target of {TARGET:,}.")


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    datasets.disable_progress_bars()
    main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct")
