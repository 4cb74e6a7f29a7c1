"""The bytes of text that each token stands for."""

import functools

import numpy as np
import orjson

from tokpack._ragged import Ragged
from tokpack.tokenizing.tokenizer import Tokenizer

# Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNSPELL = {0x100 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


@functools.lru_cache(maxsize=4)
def byte_level_table(tokenizer: Tokenizer) -> Ragged | None:
    """Each id's bytes, or None where the tokenizer is not byte-level BPE."""
    settings = orjson.loads(tokenizer.definition)
    steps = settings["pre_tokenizer"] or {}
    kinds = [step.get("type") for step in steps.get("pretokenizers", [steps])]
    if settings["model"]["type"] != "BPE" or "ByteLevel" not in kinds:
        return None
    table = [b""] * tokenizer.size
    for token, token_id in settings["model"]["vocab"].items():
        table[token_id] = token.translate(_UNSPELL).encode("latin-1", "replace")
    for token, token_id in tokenizer.added_ids.items():
        table[token_id] = token.encode()
    return Ragged.from_lengths(np.frombuffer(b"".join(table), np.uint8), [*map(len, table)])
