"""The tokenizer options of every builder that reads."""

import functools
from typing import Any

from tokpack.core.errors import named
from tokpack.core.options import Options, option, strings
from tokpack.tokenizing.loading import DEFAULT_TOKENIZER, load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer


class TokenizerOptions(Options):
    tokenizer: Any = option(
        DEFAULT_TOKENIZER,
        "A Hub name, a folder or a tokenizer.json.",
        cli="text",
        recorded=False,
        holds="path or name",
    )
    add_tokens: tuple[str, ...] = option(
        (), "A special token to add, such as a mask token.", convert=strings, cli="repeated"
    )
    bos_token: str | None = option(None, "The BOS token, if not the tokenizer's own.")
    eos_token: str | None = option(None, "The EOS token, if not the tokenizer's own.")
    pad_token: str | None = option(None, "The padding token. Default: the tokenizer's, or EOS.")
    token: Any = option(None, "A Hub token.", cli="none", recorded=False)

    def load_tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.tokenizer, self.token, **self.tokenizer_changes())

    @functools.cached_property
    def loaded_tokenizer(self) -> Tokenizer:
        return self.load_tokenizer()

    @property
    def pad_id(self) -> int:
        role_ids = self.loaded_tokenizer.role_ids
        role = "eos" if "eos" in role_ids and "pad" not in role_ids else "pad"
        return self.role_id(
            role, f"set {named('short_rows')} and {named('align')} so that nothing is padded"
        )

    def role_id(self, role: str, remedy: str) -> int:
        return self.loaded_tokenizer.role_id(role, remedy)

    def tokenizer_changes(self) -> dict[str, Any]:
        names = ("add_tokens", "bos_token", "eos_token", "pad_token")
        return {name: getattr(self, name) for name in names}
