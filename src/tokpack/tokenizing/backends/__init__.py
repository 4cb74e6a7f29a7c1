"""The libraries that run a tokenizer, and the probe that chooses one from the tokenizer alone.

A backend is a module of this package, named for its library. Those in `FAST` are always installed,
and `extras.py` tells of the optional ones.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, Protocol

import numpy as np
import orjson

from tokpack.core.ragged import Ragged
from tokpack.identity.fingerprint import version_of
from tokpack.tokenizing.backends import extras

REFERENCE = "tokenizers"
# A tokenizer gets the first of these that agrees with the reference on the probe's texts.
FAST = ("fastokens",)

_TEXTS = [
    "",
    " ",
    "Hello, world! It's 2024; they'RE paying $1,234.56 (12345678901%) for isn't-it.",
    "  two  spaces,\ttabs\t\t, CRLF\r\n\r\n and trailing   \n\n\n ",
    "def f(x):\n        return {'a': x[0]**2}  # https://example.org/a_b?c=d\n",
    "naïve café e\u0301 Å A\u030a ﬁ ß İı ǅ Ⅻ ½ ²",
    "Привет, мир. Γειά σου. שלום עולם. مرحبا ١٢٣. नमस्ते दुनिया. สวัสดีครับ",
    "你好，世界。こんにちは、カタカナ ｶﾀｶﾅ。안녕하세요 \u1112\u1161\u11ab",
    "👩‍👩‍👧 🇫🇷 ❤️ \U0001d54f \u00a0\u2003\u3000\u200b\u2028\u0085\ufeff\ufffd",
    "a" * 300 + " " * 70 + "=" * 130 + "9" * 40,
    *(f"a{chr(code)}b {chr(code)}" for code in [*range(32), 127]),
]
# Tokenizers reserve thousands of tokens that differ only in a number.
_MOST_ADDED_TOKENS = 2000


class Backend(Protocol):
    def encode(self, definition: str, texts: Sequence[str], special_text: bool) -> Ragged:
        """Raise `ValueError` to leave this tokenizer, or one of these texts, to the reference."""


class Choice(NamedTuple):
    backend: str
    extra: str | None = None
    is_extra_probed: bool = False


def installed() -> dict[str, str]:
    """The version of each backend's library that is here. None of them is imported."""
    versions = {name: version_of(name) for name in (REFERENCE, *FAST, *extras.RELEASES)}
    return {name: version for name, version in versions.items() if version}


def backend_named(name: str) -> Backend:
    return import_module(f"{__name__}.{name}")


def choose(definition: str, added_tokens: Sequence[str]) -> Choice:
    """Choose a backend, or if no fast one passes the probe, an extra that does."""
    backend = choose_backend(definition, added_tokens)
    extra = extras.extra_for(orjson.loads(definition)) if backend == REFERENCE else None
    if not (extra and extras.is_installed(extra)):
        return Choice(backend, extra)

    def encode(text: str, special_text: bool) -> np.ndarray:
        return extras.encoder(extra, definition, special_text)(text)

    if _agrees(encode, definition, added_tokens):
        return Choice(backend, extra, is_extra_probed=True)
    return Choice(backend)


def choose_backend(definition: str, added_tokens: Sequence[str]) -> str:
    def encode(name: str, text: str, special_text: bool) -> np.ndarray:
        return backend_named(name).encode(definition, [text], special_text).values

    passed = (n for n in FAST if _agrees(functools.partial(encode, n), definition, added_tokens))
    return next(passed, REFERENCE)


def _agrees(
    encode: Callable[[str, bool], np.ndarray], definition: str, added_tokens: Sequence[str]
) -> bool:
    try:
        encode("", True)
    except ValueError:
        return False
    texts = [*_TEXTS, *_added_token_texts(added_tokens)]
    for special_text in (True, False):
        expected = backend_named(REFERENCE).encode(definition, texts, special_text)
        for text, ids in zip(texts, expected, strict=True):
            with suppress(ValueError):  # No silent mismatch: the reference takes such a text.
                if not np.array_equal(encode(text, special_text), ids):
                    return False
    return True


def _added_token_texts(tokens: Sequence[str]) -> Iterator[str]:
    if len(tokens) > _MOST_ADDED_TOKENS:
        tokens = [*tokens[: _MOST_ADDED_TOKENS // 2], *tokens[-_MOST_ADDED_TOKENS // 2 :]]
    by_prefix: dict[str, list[str]] = {}
    for token in tokens:
        for end in range(1, len(token) + 1):
            by_prefix.setdefault(token[:end], []).append(token)
    for token in tokens:
        yield f"{token}a{token}b {token} c  {token}  \n{token}{token}\n{token.upper()} {token[:-1]}"
        # One token's end as another's start: the two backends may pick different winners.
        for start in range(1, len(token)):
            for other in by_prefix.get(token[start:], [])[:4]:
                yield f"a {token[:start]}{other} b"
