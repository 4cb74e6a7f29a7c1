"""Choose a tokenizer's backend from the tokenizer alone, by comparing the two on fixed texts."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokpack.tokenizing.tokenizer import Backend, encode_fast, encode_reference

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


def choose_backend(definition: str, added_tokens: Sequence[str]) -> Backend:
    try:
        encode_fast(definition, [""], True)
    except ValueError:
        return "tokenizers"
    texts = [*_TEXTS, *_added_token_texts(added_tokens)]
    for special_text in (True, False):
        expected = encode_reference(definition, texts, special_text)
        for text, ids in zip(texts, expected, strict=True):
            try:
                found = encode_fast(definition, [text], special_text).values
            except ValueError:
                continue  # No silent mismatch: in a build, the reference takes such a text.
            if not np.array_equal(found, ids):
                return "tokenizers"
    return "fastokens"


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
