"""The bytes of text that each token stands for, and so the tokens that cover a span of text."""

import functools
import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import orjson
import tokenizers

from tokpack.core.errors import TokpackError
from tokpack.core.ragged import Ragged, paint, pooled
from tokpack.tokenizing.tokenizer import Tokenizer

# Byte-level BPE spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNSPELL = {0x100 + i: byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
_SPACE = "\u2581"  # How SentencePiece spells one.
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
Spans = Sequence[tuple[int, int]]


def byte_level_table(tokenizer: Tokenizer) -> Ragged | None:
    """Each id's bytes, or None where the tokenizer is not byte-level BPE."""
    return _table(tokenizer.definition, tokenizer.size, sentencepiece=False)


def token_table(tokenizer: Tokenizer) -> Ragged:
    """Each id's bytes, for SentencePiece-style tokenizers too.

    Those spell the text as their normaliser left it, with any space that they put before it.
    """
    for sentencepiece in (False, True):
        table = _table(tokenizer.definition, tokenizer.size, sentencepiece=sentencepiece)
        if table is not None:
            return table
    raise TokpackError(
        f"The tokens of {tokenizer.name} do not spell out the text with its spaces. "
        "Use a byte-level BPE or a SentencePiece-style tokenizer."
    )


def token_sizes(tokenizer: Tokenizer) -> np.ndarray:
    """How many bytes of text each id stands for, which for a special token is none."""
    try:
        sizes = token_table(tokenizer).lengths.astype(np.int32)
    except TokpackError:
        sizes = _decoded_sizes(tokenizer.definition, tokenizer.size).copy()
    sizes[tokenizer.special_ids] = 0
    return sizes


@functools.lru_cache(maxsize=8)
def _decoded_sizes(definition: str, size: int) -> np.ndarray:
    """What each token adds when it follows another, such as a word and the space before it."""
    decode = tokenizers.Tokenizer.from_str(definition).decode_batch
    once, twice = (decode([[token] * times for token in range(size)]) for times in (1, 2))
    pairs = zip(once, twice, strict=True)
    return np.array([len(two.encode()) - len(one.encode()) for one, two in pairs], np.int32)


def adds_space(tokenizer: Tokenizer, after: str = "") -> bool:
    """Whether a tokenizer puts a space before a text, or before text that follows the token `after`."""
    ids = tokenizer.encode([f"{after}a"], special_text=False).values
    return token_table(tokenizer).take(ids).values.tobytes().endswith(b" a")


# The cache's key is the definition, since a tokenizer is a new object each time it is unpickled.
@functools.lru_cache(maxsize=8)
def _table(definition: str, size: int, *, sentencepiece: bool) -> Ragged | None:
    settings = orjson.loads(definition)
    model = settings["model"]
    spell: Callable[[str], bytes]
    if sentencepiece:
        steps = orjson.dumps([settings["normalizer"], settings["pre_tokenizer"]]).decode()
        if model["type"] not in ("BPE", "Unigram") or _SPACE not in steps:
            return None
        spell = functools.partial(_piece_bytes, model.get("byte_fallback", False))
    else:
        first = settings["pre_tokenizer"] or {}
        kinds = [step.get("type") for step in first.get("pretokenizers", [first])]
        if model["type"] != "BPE" or "ByteLevel" not in kinds:
            return None
        spell = _byte_level_bytes
    vocab = model["vocab"]
    # Unigram lists its pieces with their scores.
    ids = vocab.items() if isinstance(vocab, dict) else ((p, i) for i, (p, _) in enumerate(vocab))
    table = [b""] * size
    for token, token_id in ids:
        table[token_id] = spell(token)
    for added in settings["added_tokens"]:
        table[added["id"]] = added["content"].encode()
    return Ragged.from_lengths(np.frombuffer(b"".join(table), np.uint8), [*map(len, table)])


def _byte_level_bytes(token: str) -> bytes:
    return token.translate(_UNSPELL).encode("latin-1", "replace")


def _piece_bytes(has_fallback: bool, piece: str) -> bytes:
    byte = _FALLBACK_BYTE.fullmatch(piece) if has_fallback else None
    return bytes.fromhex(byte[1]) if byte else piece.replace(_SPACE, " ").encode()


def span_mask(
    tokenizer: Tokenizer, texts: Sequence[str], ids: Ragged, spans: Sequence[Spans]
) -> Ragged:
    """True for each token that overlaps one of its text's spans, which count characters."""
    table = byte_level_table(tokenizer)
    ends = None if table is None else _byte_offsets(table, ids.values)
    text_starts = [] if ends is None else ends[ids.offsets].tolist()
    byte_edges: list[int] = []  # In bytes, from the start of the first text.
    firsts, lasts = [], []
    for index, (start, stop) in enumerate(pairwise(ids.offsets.tolist())):
        if start == stop or not spans[index]:
            continue
        text, edges = texts[index], [edge for span in spans[index] for edge in span]
        *in_bytes, size = _in_bytes(text, [*edges, len(text)])
        # The fast backend gives no offsets, but byte lengths do unless a normaliser changed the text.
        if text_starts and text_starts[index + 1] - text_starts[index] == size:
            byte_edges += [text_starts[index] + edge for edge in in_bytes]
        else:
            offsets = tokenizer.reference().encode(text, add_special_tokens=False).offsets
            token_starts, token_ends = np.array(offsets).T
            firsts.append(start + token_ends.searchsorted(edges[0::2], "right"))
            lasts.append(start + token_starts.searchsorted(edges[1::2], "left"))
    if ends is not None:
        firsts.append(ends[1:].searchsorted(byte_edges[0::2], "right"))
        lasts.append(ends[:-1].searchsorted(byte_edges[1::2], "left"))
    starts, stops = (np.sort(np.concatenate([np.empty(0, int), *own])) for own in (firsts, lasts))
    stops = np.maximum(starts, stops)
    starts[1:] = np.maximum(starts[1:], stops[:-1])  # Two spans may share a token.
    return ids.with_values(paint(len(ids.values), starts, stops, np.True_, False))


def _byte_offsets(table: Ragged, ids: np.ndarray) -> np.ndarray:
    offsets = pooled(len(ids) + 1, np.int64)
    offsets[0] = 0
    table.lengths.take(ids, out=offsets[1:], mode="clip")  # The default mode writes to a copy.
    return offsets.cumsum(out=offsets)


def _in_bytes(text: str, edges: list[int]) -> list[int]:
    if text.isascii():
        return edges
    pieces = (text[start:stop] for start, stop in pairwise([0, *edges]))
    return list(accumulate(len(piece.encode()) for piece in pieces))
