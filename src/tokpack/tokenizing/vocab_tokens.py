"""What the ids of a tokenizer stand for, which is all that a map depends on."""

import functools

import orjson

from tokpack.identity.hashing import sha256
from tokpack.tokenizing.tokenizer import Tokenizer


@functools.lru_cache(maxsize=4)
def tokens_of(tokenizer: Tokenizer) -> tuple[str | None, ...]:
    """The token of each id, or None for an id that is not in use."""
    vocab = orjson.loads(tokenizer.definition)["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram stores pairs of token and score.
        by_id = {token_id: entry[0] for token_id, entry in enumerate(vocab)}
    else:
        by_id = {token_id: token for token, token_id in vocab.items()}
    by_id |= {token_id: token for token, token_id in tokenizer.added_ids.items()}
    return tuple(map(by_id.get, range(tokenizer.size)))


def tokens_fingerprint(tokenizer: Tokenizer, size: int) -> str:
    """A hash of the first `size` tokens. Adding a token or naming another pad token keeps it."""
    return sha256(orjson.dumps(tokens_of(tokenizer)[:size]))


def overflows(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Whether a head of that size lacks ordinary tokens. Real heads do lack some added ones."""
    return not set(range(vocab_size, tokenizer.size)) <= set(tokenizer.added_ids.values())


def is_dwarfed(tokenizer: Tokenizer, vocab_size: int) -> bool:
    """Whether a head of that size has more spare rows than rounding its size up explains."""
    return not is_padding(tokenizer.size, vocab_size)


def is_padding(size: int, larger: int) -> bool:
    return larger - size <= max(size // 10, 128)
