"""The rank and the number of ranks that a reader of rows was given, checked against its job."""

import os
import sys
from dataclasses import dataclass
from typing import Self

from tokpack.core.errors import TokpackError
from tokpack.core.options import number

# Ranks that share a model's layers or a row's tokens need the same rows, so the job's cannot be assumed.
_GIVE_BOTH = (
    "Give rank and world_size of the data-parallel group: torch.distributed.get_rank() and "
    'get_world_size(), or with tensor or context parallelism mesh["dp"].get_local_rank() and '
    'mesh["dp"].size().'
)


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    is_given: bool

    @classmethod
    def of(cls, rank: int | None, world_size: int | None) -> Self:
        size = 1 if world_size is None else number("world_size", world_size)
        if rank is None and size > 1:
            raise TokpackError(
                f"world_size is {size:,} and there is no rank, so every rank would get the same rows. "
                + _GIVE_BOTH
            )
        if world_size is None and rank is not None and number("rank", rank, int, 0):
            raise TokpackError(f"rank is {rank:,} and there is no world_size. {_GIVE_BOTH}")
        rank = 0 if rank is None else number("rank", rank, int, 0, size - 1)
        return cls(rank, size, world_size is not None)

    def check_job(self, reader: str) -> None:
        """Raise if several processes would each read all the rows, and no `world_size` asks for that."""
        if not self.is_given and (processes := _job_size()) > 1:
            raise TokpackError(
                f"This {reader} has no world_size, so each of the job's {processes:,} processes would "
                f"get the same rows. {_GIVE_BOTH} If this process is to read all rows, give world_size=1."
            )


def _job_size() -> int:
    launched = os.environ.get("WORLD_SIZE", "")
    torch = sys.modules.get("torch.distributed")
    has_group = torch and torch.is_available() and torch.is_initialized()
    return max(
        int(launched) if launched.isdecimal() else 1,
        torch.get_world_size() if torch and has_group else 1,
    )
