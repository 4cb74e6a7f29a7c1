"""`DiffusionCollator` on one core: tokens a second, and the memory that a flex mask takes.

python benchmarks/diffusion.py CORPUS
"""

import itertools
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import torch

import tokpack

BATCH, BATCHES = 32, 8
MASK_ID = 60_000


def first_rows(builder: str, **options) -> datasets.Dataset:
    stream = tokpack.load_dataset(builder, split="train", streaming=True, **options)
    rows = list(itertools.islice(stream, BATCH * BATCHES))
    return datasets.Dataset.from_list(rows, features=stream.features)


def invoices(count: int) -> datasets.Dataset:
    def record(number: int) -> dict:
        answer = {
            "vendor": {"name": "Fjord Paper", "address": {"city": "Bergen", "country": "Norway"}},
            "lines": [{"item": "notebook", "quantity": number % 100, "price": 2.5}],
            "total": number % 100 * 2.5,
            "paid": number % 2 == 0,
            "notes": "Deliver to the back door.",
        }
        return {"prompt": f"Write invoice {number}.", "completion": json.dumps(answer)}

    return datasets.Dataset.from_list([record(number) for number in range(count)])


def rate(rows: list, **options) -> str:
    """Million stored tokens a CPU second, in the median of five passes."""
    collate, seconds = tokpack.DiffusionCollator(MASK_ID, seed=0, **options), []
    for _ in range(5):
        start = time.process_time()
        for first in range(0, len(rows), BATCH):
            collate(rows[first : first + BATCH])
        seconds.append(time.process_time() - start)
    return f"{sum(len(row['input_ids']) for row in rows) / np.median(seconds) / 1e6:.1f}"


def resident_megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def flex_cost(length: int) -> tuple[float, float]:
    """The CPU seconds for one row, and how far it raises the process's peak resident memory."""
    collate = tokpack.DiffusionCollator(MASK_ID, "block", block_size=16, attention="flex")
    collate([{"input_ids": [1], "seq_lengths": [1]}])
    row = {"input_ids": np.ones(length, np.int32), "seq_lengths": [length]}
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_megabytes("VmRSS"), time.process_time()
    collate([row])
    return time.process_time() - start, resident_megabytes("VmHWM") - before


def main(corpus: Path) -> None:
    texts = first_rows("openwebtext", data_files=corpus)
    options = {
        "dataset": invoices(12 * BATCH * BATCHES),
        "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "add_tokens": ["|<MASK>|", "<|NULL|>"],
    }
    chats = first_rows("packed_chat", **options)
    scaffolded = first_rows("packed_chat", schema="invoice", **options)
    cases = {
        "`openwebtext`, `full`": (texts, {}),
        "`openwebtext`, blocks of 16": (texts, {"mode": "block", "block_size": 16}),
        "Invoices as plain chats, with `eos_fill=16`": (
            chats,
            {"mode": "block", "block_size": 16, "eos_fill": 16},
        ),
        "Scaffolded invoices, with `sections`": (
            scaffolded,
            {"mode": "block", "sections": "invoice"},
        ),
    }
    print("| Million tokens a second | No mask | `flex` | `dense` | No mask, NumPy rows |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, (rows, options) in cases.items():
        lists = rows.to_list()
        cells = [rate(lists, attention=kind, **options) for kind in ("none", "flex")]
        cells.append(rate(lists[:BATCH], **options))
        cells.append(rate(list(rows.with_format("numpy")), attention="none", **options))
        print(f"| {name} | {' | '.join(cells)} |")

    print("\n| Tokens in the row | Seconds | Peak MB | MB of a dense mask |")
    print("| ---: | ---: | ---: | ---: |")
    for length in (8192, 32_768, 131_072):
        # A new process has no freed memory to reuse unseen.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak = pool.apply(flex_cost, [length])
        print(f"| {length:,} | {seconds:.3f} | {peak:.0f} | {(2 * length) ** 2 / 1e6:,.0f} |")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    main(Path(sys.argv[1]) / "parquet")
