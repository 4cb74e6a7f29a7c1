"""Cut a byte-level BPE tokenizer down to some of its tokens, so that it still takes any text.

h   e   l   l   o        The bytes are always kept, so no text is lost.
 he      ll              Keeping `hell` keeps `he` and `ll`, through which BPE reaches it.
    hell                 Text whose tokens are all kept is therefore cut as before,
        hello            and a token that is not kept falls into smaller ones.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
from tokenizers.pre_tokenizers import ByteLevel

from tokpack.core.errors import TokpackError, listing, named, warn
from tokpack.core.ragged import Ragged
from tokpack.tokenizing.token_bytes import byte_level_table
from tokpack.tokenizing.tokenizer import Tokenizer, tokens_of

_CARRIED_SETTINGS = ("model_max_length", "model_input_names", "padding_side", "truncation_side")


class MergeTree:
    def __init__(self, tokenizer: Tokenizer) -> None:
        model = orjson.loads(tokenizer.definition)["model"]
        table = byte_level_table(tokenizer)
        if table is None or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise TokpackError(
                f"{named('lossless')} needs a byte-level BPE tokenizer, which {tokenizer.name} is "
                "not. Leave it out, and choose what ReduceVocab does with missing tokens."
            )
        self._tokenizer, self._bytes, self._tokens = tokenizer, table, tokens_of(tokenizer)
        self._ids: dict[str, int] = model["vocab"]
        self._ranks = {tuple(pair): rank for rank, pair in enumerate(model["merges"])}
        self._parents = {left + right: (left, right) for left, right in self._ranks}
        # Tokenizers converted from tiktoken list every way to split a token. BPE uses one.
        ways = Counter(left + right for left, right in self._ranks)
        self._ambiguous = {token for token, count in ways.items() if count > 1}
        self.byte_ids = [self._ids[byte] for byte in ByteLevel.alphabet() if byte in self._ids]
        # UTF-8 never uses 13 of the bytes, so their lack costs nothing.
        known = set(table.take(np.array(self.byte_ids)).values.tolist())
        if lacking := sorted({*range(0xC0), *range(0xC2, 0xF5)} - known):
            warn(
                f"{tokenizer.name} has no token for the bytes {listing(map(hex, lacking), 4)}. "
                "It drops them from a text, and so will the reduced tokenizer."
            )

    def with_ancestors(self, ids: Iterable[int], kept: np.ndarray) -> set[int]:
        """The ids and all that they are merged from, except those already kept."""
        found, waiting = set(), list(ids)
        while waiting:
            token_id = waiting.pop()
            if not kept[token_id] and token_id not in found:
                found.add(token_id)
                waiting += (
                    self._ids[parent] for parent in self._parents_of(self._tokens[token_id])
                )
        return found

    def take(self, kept: np.ndarray, candidates: np.ndarray, slots: int) -> int:
        """Keep each candidate that fits together with its ancestors. Return the slots left.

        If all ids are candidates, no slot is left: a token whose parents are kept would have fitted.
        """
        for candidate in candidates.tolist():
            if not slots:
                break
            if self.is_token(candidate):
                needed = self.with_ancestors([candidate], kept)
                if len(needed) <= slots:
                    kept[list(needed)] = True
                    slots -= len(needed)
        return slots

    def is_token(self, token_id: int) -> bool:
        return token_id < len(self._tokens) and self._tokens[token_id] is not None

    def extra_tokens(self, ids: np.ndarray, documents: Ragged) -> float:
        """By what share these documents grow when the reduced tokenizer takes their text."""
        full = self._tokenizer
        reduced = dataclasses.replace(full, definition=_reduced(full.definition, ids).decode())
        before = after = 0
        for batch in np.array_split(np.arange(len(documents)), min(16, len(documents))):
            tokens = documents.take(batch)
            spelled = self._bytes.take(tokens.values)
            pieces = spelled.cut(spelled.offsets[tokens.offsets])
            texts = [piece.tobytes().decode(errors="replace") for piece in pieces]
            before += len(full.encode(texts, special_text=False).values)
            after += len(reduced.encode(texts, special_text=False).values)
        return (after - before) / max(before, 1)

    def _parents_of(self, token: Any) -> tuple[str, ...]:
        if token in self._ambiguous:
            self._ambiguous.remove(token)
            self._parents[token] = self._last_merge(token) or self._parents[token]
        return self._parents.get(token, ())

    def _last_merge(self, token: str) -> tuple[str, str] | None:
        """Run BPE on a token's own text. It takes the same steps wherever it makes that token."""
        symbols = list(token)
        while len(symbols) > 2:
            ranks = [self._ranks.get(pair, math.inf) for pair in pairwise(symbols)]
            first = ranks.index(min(ranks))
            if ranks[first] == math.inf:
                return None
            symbols[first : first + 2] = [symbols[first] + symbols[first + 1]]
        return (symbols[0], symbols[1]) if tuple(symbols) in self._ranks else None


def reduced_files(tokenizer: Tokenizer, ids: np.ndarray) -> dict[str, bytes]:
    """A folder for AutoTokenizer, whose id i is the original `ids[i]`."""
    original = tokenizer.files
    settings = orjson.loads(original["tokenizer_config.json"])
    tokens = set(map(tokens_of(tokenizer).__getitem__, ids.tolist()))
    config = {
        # A model's own class would rebuild some of tokenizer.json, with the original ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **{key: settings[key] for key in _CARRIED_SETTINGS if key in settings},
        **{k: token for k, token in tokenizer.special_tokens.items() if token in tokens},
    }
    return {
        "tokenizer.json": _reduced(original["tokenizer.json"], ids),
        "tokenizer_config.json": orjson.dumps(config, option=orjson.OPT_INDENT_2),
        **{name: data for name, data in original.items() if name.endswith(".jinja")},
    }


def _reduced(definition: str | bytes, ids: np.ndarray) -> bytes:
    new_ids = {old: new for new, old in enumerate(ids.tolist())}
    settings = orjson.loads(definition)
    model = settings["model"]
    vocab = {token: new_ids[old] for token, old in model["vocab"].items() if old in new_ids}
    model["vocab"] = vocab
    model["merges"] = [
        (left, right)
        for left, right in model["merges"]
        if left in vocab and right in vocab and left + right in vocab
    ]
    settings["added_tokens"] = [
        token | {"id": new_ids[token["id"]]}
        for token in settings["added_tokens"]
        if token["id"] in new_ids
    ]
    _renumber(settings["post_processor"] or {}, new_ids)
    return orjson.dumps(settings)


def _renumber(step: dict[str, Any], new_ids: Mapping[int, int]) -> None:
    """Give new ids to the tokens that a post-processor adds around a text."""
    for inner in step.get("processors", []):
        _renumber(inner, new_ids)
    for added in step.get("special_tokens", {}).values():
        added["ids"] = [new_ids[old] for old in added["ids"]]
    for role in step.keys() & {"cls", "sep"}:
        step[role][1] = new_ids[step[role][1]]
