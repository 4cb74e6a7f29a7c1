"""The shards of llm.c and modded-nanogpt: a header, and a fixed number of tokens."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from tokpack.core.errors import counted, named, warn
from tokpack.formats.flat import NanoGpt, listed_shard
from tokpack.formats.format import Joined, StagedUnit, WriterSpec
from tokpack.formats.joining import Joiner, Piece
from tokpack.formats.provenance import Shard

HEADER_BYTES = 1024
# The first two numbers of a header, by the type of the tokens.
MAGIC = {"<u2": (20240520, 1), "<u4": (20240801, 7)}
# llm.c asserts that each file holds a batch and one token more. By default a batch is 4 rows of 1,024.
_LEAST_TOKENS = 4 * 1024 + 1


class LlmC(NanoGpt):
    name, reader = "llmc", "llm.c"
    loading = "Give llm.c or modded-nanogpt a split's files as a glob, such as `train_*.bin`."
    cuts_shards = True
    header_bytes = HEADER_BYTES

    def token_type(self, id_limit: int | None) -> np.dtype:
        return np.dtype("<u4" if (id_limit or 0) > 2**16 else "<u2")

    def advice(self, id_limit: int | None) -> str:
        if self.token_type(id_limit).itemsize == 2:
            return self.loading
        return (
            "Give llm.c's `train_llama3.py` a split's files as a glob, such as `train_*.bin`. These "
            "ids have 32 bits, and the loader of llm.c's C programs reads only those of 16."
        )

    def review(self, shards: list[Shard], spec: WriterSpec) -> None:
        if not shards:
            return
        last = shards[-1]  # No other is smaller.
        tokens = (last["bytes"] - HEADER_BYTES) // self.token_type(spec.id_limit).itemsize
        if tokens < _LEAST_TOKENS:
            remedy = (
                f"Choose another {named('shard_tokens')}, or leave that file out of the glob."
                if len(shards) > 1
                else "Give that split more documents."
            )
            warn(
                f"{last['path']} has only {counted(tokens, 'token')}, and llm.c stops at any file "
                f"that is not longer than a batch of all its processes. {remedy}"
            )

    def names(self, splits: Iterable[str]) -> list[str]:
        return [name.removesuffix(".bin") + "_[0-9]*.bin" for name in super().names(splits)]

    def header(self, kind: np.dtype, tokens: int) -> bytes:
        return np.array([*MAGIC[kind.str], tokens], "<i4").tobytes().ljust(HEADER_BYTES, b"\0")

    def join(
        self, joiner: Joiner, split: str, units: Iterator[StagedUnit], spec: WriterSpec
    ) -> Joined:
        kind, joined, first_row = self.token_type(spec.id_limit), Joined(), 0
        waiting: deque[StagedUnit] = deque()
        held = used = 0  # The tokens that wait, and those of the first unit that do not.
        while True:
            # The header comes first and holds the count, so a shard waits for all of its units.
            while held < spec.shard_tokens and (unit := next(units, None)):
                waiting.append(unit)
                held += unit.tokens
            if not (room := min(held, spec.shard_tokens)):
                return joined
            path = f"{self.token_file(split).removesuffix('.bin')}_{len(joined.shards):06d}.bin"
            begun, pieces, header = [], [], self.header(kind, room)
            while room:
                unit, count = waiting[0], min(room, waiting[0].tokens - used)
                begun += [] if used else [unit]
                pieces.append(
                    Piece(unit.path, *(n * kind.itemsize for n in (used, count, unit.tokens)))
                )
                room, held, used = room - count, held - count, used + count
                if used == unit.tokens:
                    used -= waiting.popleft().tokens
            joined.shards.append(
                listed_shard(path, joiner.join(path, header, pieces), first_row, begun)
            )
            joined.moves[joiner.path(path)] = path
            first_row += joined.shards[-1]["rows"]
