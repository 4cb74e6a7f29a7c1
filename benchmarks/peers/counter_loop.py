"""Choose the most frequent ids as existing tools do: `tokenizer.encode` and a `Counter`.

python benchmarks/peers/counter_loop.py PARQUET_FOLDER SIZE RESULT.json
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
from transformers import AutoTokenizer

folder, size, result = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
start = time.perf_counter()
counts: Counter[int] = Counter()
for file in sorted(Path(folder).glob("*.parquet")):
    for batch in pq.ParquetFile(file).iter_batches(256, columns=["text"]):
        for text in batch["text"].to_pylist():
            counts.update(tokenizer.encode(text, split_special_tokens=True, verbose=False))
seconds = time.perf_counter() - start
ranked = sorted(counts.keys() - {tokenizer.eos_token_id}, key=lambda i: (-counts[i], i))
ids = sorted([tokenizer.eos_token_id, *ranked[: int(size) - 1]])
Path(result).write_text(json.dumps({"seconds": seconds, "tokens": counts.total(), "ids": ids}))
