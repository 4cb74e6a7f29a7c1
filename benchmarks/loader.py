"""`Loader` on one core: its speed beside `stream`'s, its memory, a jump, and the bytes that it reads.

python benchmarks/loader.py CORPUS
"""

import os
import sys
import tempfile
from pathlib import Path

import fsspec
from fsspec.spec import AbstractBufferedFile
from measure import in_turns, run_call, run_process

import tokpack

ROUNDS, BATCH = 3, 8


class Counted(fsspec.AbstractFileSystem):
    """Local files that are buffered as S3's are, with a count of the bytes that would be downloaded."""

    protocol, root_marker, downloaded = "counted", "/", 0

    def info(self, path, **_):
        return {"name": path, "size": Path(path).stat().st_size, "type": "file"}

    def _open(self, path, mode="rb", **options):
        return CountedFile(self, path, mode, **options)


class CountedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        with Path(self.path).open("rb") as file:
            file.seek(start)
            data = file.read(end - start)
        Counted.downloaded += len(data)
        return data


def drain_loader(rows, **options):
    def count(batch):  # Only the row of a rank that has run out has labels.
        return sum("labels" not in row for row in batch)

    return sum(tokpack.Loader(rows, batch_size=BATCH, drop_last=False, collate=count, **options))


def drain_stream(rows):
    return sum(
        len(batch["input_ids"]) for batch in tokpack.stream(rows).with_format("numpy").iter(BATCH)
    )


def collating(rows):
    """Millions of tokens a second, by the rows of a batch."""
    some = next(iter(tokpack.Loader(rows, batch_size=4096, seed=None, collate=list)))
    collate, tokens = tokpack.Collator(), sum(len(row["input_ids"]) for row in some)
    collate(some[:1])  # It imports torch.

    def run(size):
        return run_call(
            lambda: [len(collate(some[i : i + size])) for i in range(0, len(some), size)]
        )

    return {size: tokens / r.seconds / 1e6 for size, r in in_turns(run, (BATCH, 64), 9).items()}


def jump(rows, batch_size):
    """From opening the folder to the first batch, far into a long run."""
    far = {
        "epochs": 1000,
        "start_row": 123_456_789 % (1000 * tokpack.ledger(rows)["train"]["rows"]),
    }
    return run_call(
        lambda: next(iter(tokpack.Loader(rows, batch_size=batch_size, collate=len, **far)))
    )


def main(corpus, rows):
    train = tokpack.build("packed_text", corpus, out=rows)["splits"]["train"]
    tokens = train["ledger"]["row_tokens"]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    drains = {"`Loader`": drain_loader, "`stream`": drain_stream}
    runs = in_turns(lambda name: run_call(lambda: drains[name](rows)), drains, ROUNDS)
    for name, run in runs.items():
        print(f"{name}: {tokens / run.seconds / 1e6:.1f}M tokens a second")
    alone = f"import tokpack; sum(tokpack.Loader({str(rows)!r}, batch_size={BATCH}, collate=len))"
    print(f"`Loader`'s peak: {run_process([sys.executable, '-c', alone]).peak_bytes / 1e6:,.0f} MB")
    for batch_size in (BATCH, 256):
        seconds = sorted(jump(rows, batch_size).seconds for _ in range(ROUNDS))[ROUNDS // 2]
        print(f"A jump, with batches of {batch_size}: {seconds:.2f} s")
    for batch_size, speed in collating(rows).items():
        print(f"`Collator`, in batches of {batch_size}: {speed:.1f}M tokens a second")
    count_bytes(rows, train)


def count_bytes(rows, train):
    stored = sum(shard["bytes"] for shard in train["shards"])
    fsspec.register_implementation("counted", Counted)
    print("\n| Reader | Times the stored bytes |\n| --- | ---: |")
    for world_size in (2, 8, 32):
        Counted.downloaded = 0
        shares = [
            drain_loader(f"counted://{rows}", rank=rank, world_size=world_size)
            for rank in range(world_size)
        ]
        assert sum(shares) == train["ledger"]["rows"]
        print(f"| `Loader`, {world_size} ranks together | {Counted.downloaded / stored:.2f} |")
    Counted.downloaded = 0
    assert drain_stream(f"counted://{rows}") == train["ledger"]["rows"]
    print(f"| `stream` | {Counted.downloaded / stored:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]) / "parquet", Path(folder) / "rows")
