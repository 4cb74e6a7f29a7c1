"""The least that any builder must do: read and tokenize. It writes nothing.

Usage: floor.py FOLDER TOKENIZER_JSON
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import fastokens


def batches(path: Path) -> Iterator[list[str]]:
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(1000, columns=["text"]):
            yield batch["text"].to_pylist()
    else:
        import orjson

        with path.open("rb", buffering=2**20) as file:
            while lines := file.readlines(2**22):
                yield [orjson.loads(line)["text"] for line in lines]


# fastokens spreads each batch over all cores.
tokenizer = fastokens.Tokenizer.from_file(sys.argv[2])
paths = sorted(Path(sys.argv[1]).iterdir())
print(
    sum(
        len(tokenizer.encode_batch_flat(texts)[0]) // 4 for path in paths for texts in batches(path)
    )
)
