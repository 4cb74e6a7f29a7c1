"""Turn text into training-ready token rows, as Hugging Face `datasets` builders.

The public names are those in `__all__` here, in `tokpack.processors` and in `tokpack.builders`.
Every other module is private and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokpack._errors import TokpackError

if TYPE_CHECKING:
    from tokpack._building import build
    from tokpack._collator import Collator
    from tokpack._exporting import export
    from tokpack._loading import ledger, load_dataset
    from tokpack._selecting import select_vocab
    from tokpack._verifying import verify
    from tokpack.output.pushing import push
    from tokpack.output.streaming import stream
    from tokpack.processors.vocab import VocabMap

__all__ = [
    "Collator",
    "TokpackError",
    "VocabMap",
    "build",
    "export",
    "ledger",
    "load_dataset",
    "push",
    "select_vocab",
    "stream",
    "verify",
]

# Importing `datasets` takes a second, which `tokpack --help` should not pay.
_HOMES = {
    "push": "output.pushing",
    "VocabMap": "processors.vocab",
    "select_vocab": "_selecting",
    "stream": "output.streaming",
    "export": "_exporting",
    "verify": "_verifying",
    "Collator": "_collator",
    "build": "_building",
    "ledger": "_loading",
    "load_dataset": "_loading",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokpack' has no attribute {name!r}")
    return getattr(import_module(f"tokpack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
