"""Load the fast backend on a second core while a command imports its code.

Each takes about as long as the other, and together they are most of a small build. The tokenizer is
not known before the imports, so each command leaves the definition that it loaded for the next one
that names the same tokenizer. That is only a guess: it is used if it equals the true definition.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fastokens

from tokpack.core.hashing import digest

_preloaded: dict[str, fastokens.Tokenizer] = {}
_last_loaded = ""


def load_fastokens(definition: str) -> fastokens.Tokenizer:
    global _last_loaded
    loaded = _preloaded.pop(definition, None) or fastokens.Tokenizer.from_json_str(definition)
    _last_loaded = definition
    _preloaded.clear()
    return loaded


class Preloader:
    """The guess for commands that name their tokenizer with these words."""

    def __init__(self, words: list[str]) -> None:
        # `cached_assets_path` would import the Hub's whole client first.
        from huggingface_hub.constants import HF_ASSETS_CACHE

        name = f"{digest(words)[:32]}.json"
        self._path = Path(HF_ASSETS_CACHE, "tokpack", "preload", name)
        self._guess = ""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Load during the block, which must neither fork nor change the environment.

        fastokens reads the environment without the GIL, and can crash if it changes meanwhile.
        """
        import numpy  # noqa: F401  (Its import sets a variable.)

        thread = threading.Thread(target=self._load)
        thread.start()
        try:
            yield
        finally:
            thread.join()

    def remember(self) -> None:
        """Store what this command loaded. After one that loaded nothing, the next preloads nothing."""
        from tokpack.storage.folder import Folder

        if _last_loaded != self._guess:
            with suppress(OSError):  # The cache may be read-only.
                Folder.at(self._path.parent).write(self._path.name, _last_loaded.encode())

    def _load(self) -> None:
        with suppress(OSError, ValueError):
            self._guess = self._path.read_bytes().decode()
            _preloaded[self._guess] = fastokens.Tokenizer.from_json_str(self._guess)
