"""A tokenizer as plain data, which pickles."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import orjson
import tokenizers

from tokpack.core import limits
from tokpack.core.errors import TokpackError, first_line, named, shorten
from tokpack.core.hashing import sha256
from tokpack.core.ragged import Ragged
from tokpack.engines.unit import Unit
from tokpack.tokenizing.backends import REFERENCE, backend_named, extras
from tokpack.tokenizing.backends.tokenizers import load as load_reference

# A function that is given the index of a text that cannot be encoded, and why.
# If it returns, the text gives no ids.
Reject = Callable[[int, str], None]
# The reference takes 10 to 30 CPU seconds for this much text.
_WORTH_AN_EXTRA = 32 * limits.MIB


def _refuse(index: int, problem: str) -> None:
    raise TokpackError(f"The text {problem}")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    name: str
    # `tokenizers` JSON with no truncation, padding or post-processor.
    definition: str = field(repr=False)
    fingerprint: str
    backend: str  # One that is always installed.
    size: int
    special_tokens: dict[str, str]  # By role, such as "eos_token".
    role_ids: dict[str, int]  # "bos", "eos", "pad" and "unk", where it has them.
    added_ids: dict[str, int] = field(repr=False)
    special_ids: list[int] = field(repr=False)
    adds_bos: bool
    chat_templates: dict[str, str] = field(repr=False)
    # What `save_pretrained` wrote.
    files: dict[str, bytes] = field(repr=False)
    # The optional library for its kind, which is probed if it was there when this was loaded.
    extra: str | None = None
    is_extra_probed: bool = False

    def __post_init__(self) -> None:
        # Backends are cached by definition, and an equal copy would be compared on every call.
        object.__setattr__(self, "definition", sys.intern(self.definition))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def is_fast(self) -> bool:
        """Whether the backend is fast without an extra, on which neither limits nor counts may depend."""
        return self.backend != REFERENCE

    @property
    def running_extra(self) -> str | None:
        """The extra that runs in this process, if any. A worker may be on a machine without it."""
        is_ready = self.extra and self.is_extra_probed and extras.is_installed(self.extra)
        return self.extra if is_ready else None

    @property
    def special_texts(self) -> list[str]:
        """The added tokens that are special, in the order of their text."""
        special = set(self.special_ids)
        return sorted(text for text, token_id in self.added_ids.items() if token_id in special)

    @property
    def template_tokens(self) -> dict[str, int]:
        """The added tokens that any branch of a chat template spells out, such as `<think>`."""
        source = "\n".join(self.chat_templates.values())
        # Runs of spaces are added tokens for GPT-NeoX, and a template is indented with them.
        return {text: i for text, i in self.added_ids.items() if text.strip() and text in source}

    def on_reference(self) -> Self:
        return replace(self, backend=REFERENCE, extra=None)

    def role_id(self, role: str, remedy: str) -> int:
        if role not in self.role_ids:
            raise TokpackError(
                f"The tokenizer {self.name} has no {role.upper()} token. Name one with "
                f"{named(role + '_token')}, or {remedy}."
            )
        return self.role_ids[role]

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "sha256": self.fingerprint,
            "backend": self.running_extra or self.backend,
            "size": self.size,
            **{f"{role}_id": token_id for role, token_id in self.role_ids.items()},
        }

    def folder_files(self) -> dict[str, bytes]:
        return {f"tokenizer/{name}": data for name, data in self.files.items()}

    def load_backend(self) -> None:
        """Load the backend before a fork, for all the workers."""
        self.encode([""], special_text=True)

    def suggest_extra(self, units: Iterable[Unit]) -> None:
        """Name a missing extra, once in a process, if these units would take long without it."""
        if not self.extra or extras.is_installed(self.extra):
            return
        if sum(unit.weight for unit in units) >= _WORTH_AN_EXTRA:
            extras.suggest(self.extra)

    def reference(self) -> tokenizers.Tokenizer:
        return load_reference(self.definition, False)

    def encode(
        self, texts: Sequence[str], *, special_text: bool, reject: Reject = _refuse
    ) -> Ragged:
        """Ids with nothing added. With `special_text`, a special token's text stays text."""
        if not (texts and (extra := self.running_extra)):
            return self._on_backend(texts, special_text, reject)
        encode_one = extras.encoder(extra, self.definition, special_text)

        def ids_of(index: int, text: str) -> np.ndarray:
            # Whether a longer text is refused is for the reference to say, as without the extra.
            if len(text) <= limits.REFERENCE_DOCUMENT_BYTES:
                with suppress(ValueError):
                    return encode_one(text)
            return self._on_backend([text], special_text, lambda _, why: reject(index, why)).values

        ids = [ids_of(index, text) for index, text in enumerate(texts)]
        return Ragged.from_lengths(np.concatenate(ids), [*map(len, ids)])

    def _on_backend(self, texts: Sequence[str], special_text: bool, reject: Reject) -> Ragged:
        if self.is_fast and max(map(len, texts), default=0) <= limits.DOCUMENT_BYTES:
            with suppress(ValueError):
                return backend_named(self.backend).encode(self.definition, texts, special_text)
        # A text that the fast backend refuses goes to the reference alone, not with its batch.
        is_small = sum(map(len, texts)) <= limits.REFERENCE_DOCUMENT_BYTES
        if len(texts) == 1 or (is_small and not self.is_fast):
            try:
                self._check_size(max(map(len, texts), default=0))
                return backend_named(REFERENCE).encode(self.definition, texts, special_text)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # A panic in `tokenizers` is no `Exception`.
                if len(texts) == 1:
                    reject(0, _explain(texts[0], error))
                    return Ragged.from_lists([[]])

        def alone(index: int, text: str) -> Ragged:
            return self._on_backend([text], special_text, lambda _, why: reject(index, why))

        return Ragged.concat([alone(index, text) for index, text in enumerate(texts)])

    def _check_size(self, longest: int) -> None:
        if longest > limits.DOCUMENT_BYTES:
            raise ValueError(f"it is over the limit of {limits.DOCUMENT_BYTES // limits.MIB} MiB")
        if longest > limits.REFERENCE_DOCUMENT_BYTES:
            cause = "a character outside the vocabulary" if self.is_fast else "this tokenizer"
            limit = limits.REFERENCE_DOCUMENT_BYTES // limits.MIB
            raise ValueError(
                f"{cause} needs the slow backend, whose limit is {limit} MiB a document"
            )


def _explain(text: str, error: BaseException) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as invalid:
        context = shorten(text[max(0, invalid.start - 12) : invalid.end + 12])
        return f"is not valid Unicode: {context} has half of a surrogate pair. Fix the text."
    return f"cannot be tokenized: {first_line(error)}. Split or fix the document."


@functools.lru_cache(maxsize=4)
def tokens_of(tokenizer: Tokenizer) -> tuple[str | None, ...]:
    """The token of each id, or None for an id that is not in use."""
    vocab = orjson.loads(tokenizer.definition)["model"]["vocab"]
    if isinstance(vocab, list):  # Unigram stores pairs of token and score.
        by_id = {token_id: pair[0] for token_id, pair in enumerate(vocab)}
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


def is_padding(size: int, larger: int) -> bool:
    """Whether rounding a head's size up explains its spare rows."""
    return larger - size <= max(size // 10, 128)
