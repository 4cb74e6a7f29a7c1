"""Tokens a second on one core: streams of NumPy batches, and builds with each kind of tokenizer.

python benchmarks/streams.py CORPUS [TOKENIZER...]
"""

import functools
import os
import sys
import tempfile
from pathlib import Path

import datasets
from measure import run_call

import tokpack

TOKENIZERS = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]


def rate(stream: datasets.IterableDataset) -> str:
    sizes = []
    run = run_call(
        lambda: sizes.extend(b["input_ids"].size for b in stream.with_format("numpy").iter(32))
    )
    return f"{sum(sizes) / run.seconds / 1e6:.1f}"


def main(corpus: Path, work: Path) -> None:
    print("| Stream | Million tokens a second |\n| --- | ---: |")
    for builder in ("openwebtext", "packed_text"):
        stream = tokpack.load_dataset(builder, data_files=corpus, split="train", streaming=True)
        print(f"| `{builder}`, tokenizing as it goes | {rate(stream)} |")
    tokpack.build("packed_text", corpus, out=work / "rows")
    print(f"| `tokpack.stream`, shuffled | {rate(tokpack.stream(work / 'rows'))} |")

    print("\n| Tokenizer | Backend | MB of text a second |\n| --- | --- | ---: |")
    first = min(corpus.iterdir())
    size = sum(
        len(text.encode())
        for text in datasets.Dataset.from_parquet(str(first), cache_dir=work)["text"]
    )
    for number, name in enumerate([*TOKENIZERS, *sys.argv[2:]]):
        used = tokpack.build(
            "packed_text",
            first,
            tokenizer=name,
            doc_eos=False,
            short_rows="keep",
            max_docs=1,
            out=work / f"warm{number}",
        )
        options = {
            "tokenizer": name,
            "doc_eos": False,
            "short_rows": "keep",
            "out": work / str(number),
        }
        run = run_call(functools.partial(tokpack.build, "packed_text", first, **options))
        cells = [
            used["tokenizer"]["name"],
            used["tokenizer"]["backend"],
            f"{size / run.seconds / 1e6:.1f}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]) / "parquet", Path(folder))
