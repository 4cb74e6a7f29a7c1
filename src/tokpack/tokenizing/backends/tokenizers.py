"""The reference backend, which transformers runs too. It takes any tokenizer."""

import functools
from collections.abc import Sequence

import orjson
import tokenizers

from tokpack.core.ragged import Ragged


def encode(definition: str, texts: Sequence[str], special_text: bool) -> Ragged:
    encodings = load(definition, special_text).encode_batch_fast(texts, add_special_tokens=False)
    return Ragged.from_lists([encoding.ids for encoding in encodings])


@functools.lru_cache(maxsize=8)
def load(definition: str, special_text: bool) -> tokenizers.Tokenizer:
    reference = tokenizers.Tokenizer.from_str(definition)
    if isinstance(reference.model, tokenizers.models.Unigram):
        # `from_str` parses scores to the last bit but one, which breaks some ties the other way.
        model = orjson.loads(definition)["model"]
        scores = [tuple(pair) for pair in model["vocab"]]
        reference.model = tokenizers.models.Unigram(scores, model["unk_id"], model["byte_fallback"])
    reference.encode_special_tokens = special_text
    return reference
