"""Drop-ins for NeMo Automodel's mock data."""

import random
from typing import Any

import datasets
import numpy as np

from tokpack.core import limits
from tokpack.core.errors import TokpackError
from tokpack.core.options import number
from tokpack.planning.synthetic import EOS, FIRST_WORD, length_shares, sentence_table
from tokpack.recipes.synthetic import SyntheticRecipe

# In a row longer than this, sentences of varied sizes are as likely to end at any position.
_MIXING_LENGTH = 2**15


def make_vocab(vocab_size: int = 100) -> dict[str, int]:
    """The name of each id in synthetic rows.

    >>> from tokpack.builders.synthetic import make_vocab
    >>> make_vocab(4)
    {'<pad>': 0, '<eos>': 1, 'tok_2': 2, 'tok_3': 3}
    """
    words = range(FIRST_WORD, number("vocab_size", vocab_size, int, FIRST_WORD))
    return {"<pad>": 0, "<eos>": EOS} | {f"tok_{word}": word for word in words}


def build_packed_dataset(
    *,
    num_blocks: int = 10,
    block_size: int = 128,
    mean_len: float = 20.0,
    std_len: float = 6.0,
    vocab_size: int = 100,
    max_sentence_len: int = 64,
    seed: int = 0,
    tokenizer: Any = None,
) -> datasets.Dataset:
    """The very rows of NeMo Automodel's function of this name, for tests that pin them.

    Like it, this keeps only the rows that come out exactly full, so it is slow, and it ignores
    `tokenizer`. Unlike it, it refuses options with which no row can be filled.

    >>> from tokpack.builders.synthetic import build_packed_dataset
    >>> build_packed_dataset(num_blocks=1)[0]["input_ids"][:5]
    [35, 33, 25, 36, 37]
    """
    recipe = SyntheticRecipe(
        num_rows=number("num_blocks", num_blocks, int, 0),
        seq_len=number("block_size", block_size, int, 2, limits.SEQ_LEN),
        mean_len=mean_len,
        std_len=std_len,
        vocab_size=vocab_size,
        max_sentence_len=max_sentence_len,
    )
    patience = _tries_to_allow(recipe) if num_blocks else 0
    rng, words = random.Random(seed), range(FIRST_WORD, vocab_size)
    ids: list[int] = []
    row: list[int] = []
    tries = 0
    while len(ids) < num_blocks * block_size:
        if tries >= patience:
            raise TokpackError(
                f"Sentences of {mean_len} ± {std_len} words and EOS (almost) never add up to "
                f"block_size={block_size}. Raise std_len, or use the synthetic builder."
            )
        length = max(1, min(max_sentence_len, int(rng.gauss(mean_len, std_len))))
        if len(row) + length + 1 > block_size:
            tries = 0 if len(row) == block_size else tries + 1
            ids += row if len(row) == block_size else []
            row = []
        row += [*rng.choices(words, k=length), EOS]
    flat = np.array(ids, np.int64)
    return datasets.Dataset(sentence_table(flat, np.flatnonzero(flat == EOS) + 1, block_size))


def _tries_to_allow(recipe: SyntheticRecipe) -> int:
    """Far more rows than the drop-in should discard in a run, or 0 if an exact fit is too rare."""
    shares = length_shares(recipe, 1)
    # With its EOS, a sentence has 2 tokens or more.
    chance_of_size = np.diff([0, 0, 0, *shares, 1])
    exact = _chance_of_exact_fit(chance_of_size, recipe.seq_len)
    return int(100 / exact) if exact * len(chance_of_size) > 1e-3 else 0


def _chance_of_exact_fit(chance_of_size: np.ndarray, row_length: int) -> float:
    (sizes,) = np.nonzero(chance_of_size > 1e-12)
    if len(sizes) == 1:
        return float(row_length % sizes[0] == 0)
    chances = chance_of_size[sizes]
    if row_length > _MIXING_LENGTH:
        return 1 / float(chances @ sizes)
    # The chance that a sentence ends at each position. The zeros in front are positions before the row.
    ends = np.zeros(sizes[-1] + row_length + 1)
    ends[sizes[-1]] = 1
    for position in range(sizes[-1] + 1, len(ends)):
        ends[position] = chances @ ends[position - sizes]
    return float(ends[-1])
