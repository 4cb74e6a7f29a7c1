"""Find the tokens that cover given spans of text."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tokpack.core.ragged import Ragged, offsets_of
from tokpack.tokenizing.token_bytes import byte_level_table
from tokpack.tokenizing.tokenizer import Tokenizer

Spans = Sequence[tuple[int, int]]


def span_mask(
    tokenizer: Tokenizer, texts: Sequence[str], ids: Ragged, spans: Sequence[Spans]
) -> Ragged:
    """True for each token that overlaps one of its text's spans, which count characters."""
    table = byte_level_table(tokenizer)
    ends = None if table is None else offsets_of(table.lengths[ids.values])
    text_starts = [] if ends is None else ends[ids.offsets].tolist()
    batch_places: list[int] = []  # In bytes, from the start of the first text.
    firsts, lasts = [], []
    for index, (start, stop) in enumerate(pairwise(ids.offsets.tolist())):
        if start == stop or not spans[index]:
            continue
        text, places = texts[index], [place for span in spans[index] for place in span]
        *in_bytes, size = _in_bytes(text, [*places, len(text)])
        # The fast backend gives no offsets, but byte lengths do unless a normaliser changed the text.
        if text_starts and text_starts[index + 1] - text_starts[index] == size:
            batch_places += [text_starts[index] + place for place in in_bytes]
        else:
            offsets = tokenizer.reference().encode(text, add_special_tokens=False).offsets
            token_starts, token_ends = np.array(offsets).T
            firsts.append(start + token_ends.searchsorted(places[0::2], "right"))
            lasts.append(start + token_starts.searchsorted(places[1::2], "left"))
    if ends is not None:
        firsts.append(ends[1:].searchsorted(batch_places[0::2], "right"))
        lasts.append(ends[:-1].searchsorted(batch_places[1::2], "left"))
    changes = np.zeros(len(ids.values) + 1, np.int8)
    if firsts:
        np.add.at(changes, np.concatenate(firsts), 1)
        np.add.at(changes, np.concatenate(lasts), -1)
    return ids.with_values(np.cumsum(changes[:-1], dtype=np.int8) > 0)


def _in_bytes(text: str, places: list[int]) -> list[int]:
    if text.isascii():
        return places
    pieces = (text[start:stop] for start, stop in pairwise([0, *places]))
    return list(accumulate(len(piece.encode()) for piece in pieces))
