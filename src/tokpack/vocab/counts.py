"""How often each id occurs in what a model writes, in what it reads, and in both.

ids        7 8 | 8 5 | 6 | 5 6 9       Two prompts, each with its answer.
outputs          8 5       5 6 9
uncopied         . 5       . . 9       An answer can copy all that stands before it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tokpack.core.ragged import Ragged, offsets_of

# Marks an output token that also occurs in its own input.
COPIED = -1


class Pairs(NamedTuple):
    """A batch of documents. Plain text is outputs alone."""

    outputs: Ragged
    inputs: Ragged | None = None
    uncopied: Ragged | None = None  # The outputs with `COPIED` in them, for vocab_tailor.

    def take(self, order: np.ndarray) -> "Pairs":
        return Pairs(self.outputs.take(order), *(p and p.take(order) for p in self[1:]))


def pairs_of_columns(outputs: Ragged, inputs: Ragged, marks_copies: bool) -> Pairs:
    if not marks_copies:
        return Pairs(outputs, inputs)
    # A sentinel keeps every search in bounds.
    known = np.append(np.sort(_keys(inputs)), np.iinfo(np.int64).max)
    wanted = _keys(outputs)
    return Pairs(outputs, inputs, _without(outputs, known[known.searchsorted(wanted)] == wanted))


def pairs_of_chats(ids: Ragged, is_output: np.ndarray, marks_copies: bool) -> Pairs:
    outputs, inputs = (
        Ragged(ids.values[mask], offsets_of(mask)[ids.offsets]) for mask in (is_output, ~is_output)
    )
    if not marks_copies:
        return Pairs(outputs, inputs)
    _, firsts, kinds = np.unique(_keys(ids), return_index=True, return_inverse=True)
    # The last position before each token's answer. One in an earlier document is before all `firsts`.
    prompt_ends = np.maximum.accumulate(np.where(is_output, -1, np.arange(len(is_output))))
    return Pairs(outputs, inputs, _without(outputs, (firsts[kinds] <= prompt_ends)[is_output]))


def _distinct(documents: Ragged) -> np.ndarray:
    """Each document's distinct ids, except `COPIED`."""
    keys = np.sort(_keys(documents)[documents.values != COPIED])
    return keys[np.diff(keys, prepend=-1) != 0] & 0xFFFFFFFF


def _keys(documents: Ragged) -> np.ndarray:
    """A number for each token, which is equal only for the same id in the same document."""
    numbers = np.arange(len(documents), dtype=np.int64)
    return np.repeat(numbers << 32, documents.lengths) + documents.values


def _without(outputs: Ragged, is_copied: np.ndarray) -> Ragged:
    return outputs.with_values(np.where(is_copied, COPIED, outputs.values).astype("<i4"))


@dataclass
class Counts:
    outputs: np.ndarray
    inputs: np.ndarray
    copied: np.ndarray  # Output tokens that also occur in their own input.
    needs: np.ndarray  # For each id, the documents that output it and cannot copy it.
    documents: int = 0

    @classmethod
    def zeros(cls, width: int) -> Self:
        return cls(*(np.zeros(width, np.int64) for _ in range(4)))  # type: ignore[arg-type]

    def add(self, pairs: Pairs) -> None:
        outputs, width = pairs.outputs.values, len(self.outputs)
        self.outputs += np.bincount(outputs, minlength=width)
        if pairs.inputs is not None:
            self.inputs += np.bincount(pairs.inputs.values, minlength=width)
        if pairs.uncopied is not None:
            self.copied += np.bincount(outputs[pairs.uncopied.values == COPIED], minlength=width)
            self.needs += np.bincount(_distinct(pairs.uncopied), minlength=width)
        self.documents += int(np.count_nonzero(pairs.outputs.lengths))

    def __add__(self, other: Self) -> Self:
        return type(self)(**{k: v + getattr(other, k) for k, v in vars(self).items()})

    def __sub__(self, other: Self) -> Self:
        return type(self)(**{k: v - getattr(other, k) for k, v in vars(self).items()})
