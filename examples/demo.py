"""Build 1024-token rows from the Python manual, which comes with every Python, and show one.

Usage: python examples/demo.py FOLDER
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import datasets
from tokenizers import Tokenizer

import tokpack

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    corpus, out = folder / "manual.jsonl", folder / "rows"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))

    tokpack.build("openwebtext", corpus, validation_docs=10, out=out, overwrite=True)

    splits = datasets.load_dataset(str(out))  # From here on, tokpack is not needed.
    ids = splits["train"][0]["input_ids"]
    print(splits)
    print(f"The first row has {len(ids)} ids: {ids[:8]} ... {ids[-3:]}")
    print(Tokenizer.from_file(str(out / "tokenizer/tokenizer.json")).decode(ids[:60], False), "...")
