"""The usual two steps of `datasets.map`: tokenize, then group into framed rows.

Usage: map_recipe.py PARQUET_FOLDER OUT VALIDATION_DOCS PROCESSES
The rows stay in the cache under OUT, and OUT/<split>.txt lists their files.
"""

import sys
from itertools import chain
from pathlib import Path

import datasets
from transformers import AutoTokenizer

PAYLOAD = 1022
tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
EOS = tokenizer.eos_token_id


def tokenize(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
    encoded = tokenizer(batch["text"], add_special_tokens=False, return_attention_mask=False)
    return {"input_ids": [[*ids, EOS] for ids in encoded["input_ids"]]}


def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[float]]]:
    joined = list(chain.from_iterable(batch["input_ids"]))
    starts = range(0, len(joined) - PAYLOAD + 1, PAYLOAD)
    rows = [[EOS, *joined[start : start + PAYLOAD], EOS] for start in starts]
    return {"input_ids": rows, "attention_mask": [[1.0] * (PAYLOAD + 2)] * len(rows)}


if __name__ == "__main__":
    folder, out, held_out, processes = Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:])
    files = sorted(map(str, folder.iterdir()))
    for split, part in {"train": f"[:-{held_out}]", "validation": f"[-{held_out}:]"}.items():
        texts = datasets.load_dataset(
            "parquet", data_files=files, split=f"train{part}", cache_dir=str(out)
        )
        ids = texts.map(
            tokenize, batched=True, num_proc=processes, remove_columns=texts.column_names
        )
        rows = ids.map(group, batched=True, num_proc=processes)
        (out / f"{split}.txt").write_text("\n".join(file["filename"] for file in rows.cache_files))
