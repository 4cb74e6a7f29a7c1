"""The optional libraries: which tokenizers each is made for, and whether it is here.

An extra runs in front of the reference, one text at a time, and hands on the texts that it might
get wrong. So nothing but the time depends on whether it is installed.
"""

import functools
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import numpy as np

from tokpack.core.errors import warn
from tokpack.identity.fingerprint import version_of

# Gives one text's ids, or raises `ValueError` to hand it on.
Encoder = Callable[[str], np.ndarray]
Settings = dict[str, Any]

# What each module hands on follows from that release's source. Before you name another, here and
# in pyproject.toml, run scripts/check_backends.py on it.
RELEASES = {"gigatoken": "0.10.0", "tokie": "0.1.4"}


def is_installed(extra: str) -> bool:
    return version_of(extra) == RELEASES[extra]


@functools.cache
def suggest(extra: str) -> None:
    warn(
        f"With {extra} {RELEASES[extra]}, this tokenizer encodes text several times as fast, and "
        f"gives the same rows. Install it with: pip install {extra}=={RELEASES[extra]}"
    )


@functools.lru_cache(maxsize=4)
def encoder(extra: str, definition: str, special_text: bool) -> Encoder:
    return import_module(f"{__package__}.{extra}").Encoder(definition, special_text)


def extra_for(settings: Settings) -> str | None:
    """Only known forms get an extra, since both libraries ignore unknown settings."""
    if _is_sentencepiece(settings):
        return "gigatoken"
    return "tokie" if _is_bert(settings) else None


def _is_sentencepiece(settings: Settings) -> bool:
    """Whether the tokenizer has `Metaspace`. The older form, with a normalizer, runs on fastokens."""
    model, splitter = settings["model"], settings["pre_tokenizer"] or {}
    if model["type"] != "BPE" or not model["byte_fallback"]:
        return False
    changes = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
    return (
        not settings["normalizer"]
        and splitter.get("type") == "Metaspace"
        and splitter["replacement"] == "▁"
        and not any(map(model.get, changes))
        # gigatoken has no unknown token, and does not tell the token "<0x41>" from "A" in a merge.
        and byte_tokens <= model["vocab"].keys()
        and not any(a in byte_tokens or b in byte_tokens for a, b in model["merges"])
        and _has_plain_added_tokens(settings["added_tokens"])
    )


def _has_plain_added_tokens(tokens: list[Settings]) -> bool:
    """Whether gigatoken finds the added tokens where the reference does."""
    if any(token["single_word"] for token in tokens):
        return False
    strips = any(token["lstrip"] or token["rstrip"] for token in tokens)
    if strips and any(token["content"] != token["content"].strip() for token in tokens):
        return False
    special = {token["content"] for token in tokens if token["special"]}
    other = {token["content"] for token in tokens} - special
    # In the reference, a special token that stays text still hides a token that it overlaps.
    return not _can_start_within(special, other)


def _can_start_within(outer: Iterable[str], inner: set[str]) -> bool:
    tails = {token[start:] for token in outer for start in range(len(token))}
    heads = {tail[:end] for tail in tails for end in range(1, len(tail) + 1)}
    return any(
        token in heads or any(token[:end] in tails for end in range(1, len(token)))
        for token in inner
    )


def _is_bert(settings: Settings) -> bool:
    model, normalizer = settings["model"], settings["normalizer"] or {}
    return (
        model["type"] == "WordPiece"
        and model["continuing_subword_prefix"] == "##"
        and any(token.startswith("##") for token in model["vocab"])
        and model["unk_token"] in model["vocab"]
        # tokie numbers the tokens by their order.
        and sorted(model["vocab"].values()) == list(range(len(model["vocab"])))
        and settings["pre_tokenizer"] == {"type": "BertPreTokenizer"}
        and normalizer.get("type") == "BertNormalizer"
        and normalizer["clean_text"]
        and normalizer["handle_chinese_chars"]
        and normalizer["strip_accents"] in (None, normalizer["lowercase"])
        # Such a token is matched in the normalized text, which a search of the input cannot see.
        and not any(token["normalized"] for token in settings["added_tokens"])
    )
