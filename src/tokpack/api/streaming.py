"""`stream`: a built split, shuffled, for one rank of many."""

from collections.abc import Mapping
from typing import Any

import datasets

from tokpack.core.errors import TokpackError, counted, warn
from tokpack.core.hashing import digest
from tokpack.core.options import number
from tokpack.hf.checkpoints import MarkedShards, Stream
from tokpack.storage.urls import Location
from tokpack.training.ranks import Ranks
from tokpack.training.row_groups import open_split
from tokpack.training.streams import StreamReader
from tokpack.training.trainers import StreamGuard


def stream(
    location: Location,
    split: str = "train",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    seed: int | None = 0,
    epoch: int = 0,
    config: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> datasets.IterableDataset:
    """One rank's share of a built split, shuffled by `seed` and `epoch`, or in order with no seed.

    Ranks get disjoint rows in equal numbers, and `state_dict` resumes exactly. In a job of several
    processes, give the data-parallel `rank` and `world_size`, unless `Trainer` divides the stream.

    >>> import tokpack
    >>> _ = tokpack.build("synthetic", num_rows=10, out="rows")
    >>> [len(list(tokpack.stream("rows", rank=rank, world_size=3))) for rank in range(3)]
    [3, 3, 3]
    """
    ranks, epoch = Ranks.of(rank, world_size), number("epoch", epoch, int, 0)
    rank, world_size = ranks.rank, ranks.world_size
    key = None if seed is None else (number("seed", seed, int, 0), epoch)
    groups = open_split(location, split, config, revision, token, storage_options)
    total, provenance = groups.rows, groups.built.provenance
    share, leftover = divmod(total, world_size)
    if not share:
        raise TokpackError(
            f"The {split} split has {counted(total, 'row')}, too few for "
            f"{counted(world_size, 'rank')}."
        )
    if leftover and rank == 0:
        warn(
            f"{leftover:,} of the {total:,} rows of {split} {'is' if leftover == 1 else 'are'} left "
            f"over, so that {world_size:,} ranks get {share:,} each."
        )
    reader = StreamReader(groups, key, rank * share, share)
    # Ranks move in step, so one rank's checkpoint serves them all.
    order = digest([split, total, world_size, key])[:16]
    digests = {
        "the recipe": provenance["fingerprint"][:12],
        "the stored shards": groups.checksum[:12],
    }
    sizes = [len(chunk) for chunk in reader.chunks]
    tokens = provenance["splits"][split]["ledger"]["row_tokens"]
    has_even_rows = tokens == total * (provenance["recipe"].get("seq_len") or tokens // total)
    guard = StreamGuard(ranks, has_even_rows)
    chunks = {"shards": list(range(len(sizes)))}
    tables = MarkedShards(reader.tables, chunks, digests, order, sizes, guard)
    info = datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(groups.schema()))
    return Stream.of(datasets.IterableDataset(tables, info, datasets.Split(split)), guard)
