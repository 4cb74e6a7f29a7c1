"""The extra for SentencePiece-style BPE, as in Llama 2 and Mistral 7B."""

import gigatoken
import numpy as np
import orjson

# gigatoken remembers every word that it has seen, so it is loaded anew after this many tokens.
_TOKENS_A_LOAD = 2**24


class Encoder:
    """An encoder of one text at a time. `encode_batch` forgets words, and its threads survive no fork."""

    def __init__(self, definition: str, special_text: bool) -> None:
        settings = orjson.loads(definition)
        if special_text:
            settings["added_tokens"] = [t for t in settings["added_tokens"] if not t["special"]]
        self._definition = orjson.dumps(settings)
        self._load()

    def __call__(self, text: str) -> np.ndarray:
        if self._tokens > _TOKENS_A_LOAD:
            self._load()
        # As bytes, so that a lone surrogate is a `ValueError`.
        ids = self._tokenizer.encode(text.encode())
        self._tokens += len(ids)
        return ids.view(np.int32)

    def _load(self) -> None:
        self._tokenizer, self._tokens = gigatoken.Tokenizer.from_json(self._definition), 0
