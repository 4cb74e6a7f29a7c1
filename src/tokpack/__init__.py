"""Turn text into training-ready token rows, as Hugging Face `datasets` builders.

The public names are those in `__all__` here, in `tokpack.processors` and in `tokpack.builders`.
Every other module is private and may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokpack.core.errors import TokpackError

if TYPE_CHECKING:
    from tokpack import builders as builders
    from tokpack import processors as processors
    from tokpack.api.building import build, export
    from tokpack.api.loading import ledger, load_dataset
    from tokpack.api.schemas import infer_schema
    from tokpack.api.stats import stats
    from tokpack.api.streaming import stream
    from tokpack.api.verifying import verify
    from tokpack.hub.pushing import push
    from tokpack.tokenizing.vocab_map import VocabMap
    from tokpack.training.collator import Collator
    from tokpack.training.diffusion.collator import DiffusionCollator
    from tokpack.training.diffusion.loss import diffusion_loss
    from tokpack.training.loader import Loader
    from tokpack.training.model_check import check_model
    from tokpack.training.token_ids import token_id
    from tokpack.vocab.reduced_head import reduce_head
    from tokpack.vocab.reduced_model import reduce_model
    from tokpack.vocab.selection import select_vocab

__all__ = [
    "Collator",
    "DiffusionCollator",
    "Loader",
    "TokpackError",
    "VocabMap",
    "build",
    "check_model",
    "diffusion_loss",
    "export",
    "infer_schema",
    "ledger",
    "load_dataset",
    "push",
    "reduce_head",
    "reduce_model",
    "select_vocab",
    "stats",
    "stream",
    "token_id",
    "verify",
]

# Importing `datasets` takes a second, which `tokpack --help` should not pay.
_HOMES = {
    "Collator": "training.collator",
    "DiffusionCollator": "training.diffusion.collator",
    "Loader": "training.loader",
    "VocabMap": "tokenizing.vocab_map",
    "build": "api.building",
    "check_model": "training.model_check",
    "diffusion_loss": "training.diffusion.loss",
    "export": "api.building",
    "infer_schema": "api.schemas",
    "ledger": "api.loading",
    "load_dataset": "api.loading",
    "push": "hub.pushing",
    "reduce_head": "vocab.reduced_head",
    "reduce_model": "vocab.reduced_model",
    "select_vocab": "vocab.selection",
    "stats": "api.stats",
    "stream": "api.streaming",
    "token_id": "training.token_ids",
    "verify": "api.verifying",
}


def __getattr__(name: str) -> object:
    if name in ("builders", "processors"):
        return import_module(f"tokpack.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tokpack' has no attribute {name!r}")
    return getattr(import_module(f"tokpack.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
