"""The size of a model's head and the ids that stop it, and whether a map fits that model.

The configs are read as plain JSON, so any architecture will do and none of its code is run.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from tokpack.core.errors import TokpackError, named, warn
from tokpack.core.options import number
from tokpack.storage.failures import failing
from tokpack.storage.retries import explaining, with_retries
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer, is_padding, tokens_fingerprint
from tokpack.tokenizing.vocab_map import MOST_IDS, VocabMap

_GENERATION_FILE = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")
CHOOSE_AGAIN = "Choose a map for this model: `tokpack vocab --model MODEL`."


class Model(NamedTuple):
    name: str
    vocab_size: int
    eos_ids: list[int]
    tokenizer: str | None  # Where its tokenizer is, if it has one.


def read_model(model: Any, token: Any = None) -> Model:
    """Read the config of a Hub name, a folder, a config.json, or a transformers model or config."""
    if isinstance(model, str | os.PathLike):
        name, path = os.fspath(model), Path(model).expanduser()
        file = path / "config.json" if path.is_dir() else path
        file, origin = (file, str(file.parent)) if path.exists() else (_download(name, token), name)
        config, beside = _read_json(file), file.with_name(_GENERATION_FILE)
        generation = _read_json(beside) if beside.exists() else {}
    elif hasattr(own := getattr(model, "config", model), "to_dict"):
        config, origin = own.to_dict(), getattr(own, "name_or_path", "")
        name = origin or type(model).__name__
        generation = vars(getattr(model, "generation_config", None) or own)
    else:
        raise TokpackError(
            "model must be a Hub name, a folder, a config.json or a transformers model or config, "
            f"not {type(model).__name__}."
        )
    sections = _sections(config)
    if not any(section.get("vocab_size") for section in sections):
        sections = _sections(_with_defaults(config))
    size = next((section["vocab_size"] for section in sections if section.get("vocab_size")), None)
    if size is None:
        raise TokpackError(
            f"The config of {name} has no vocab_size, nor has its text_config. Leave out "
            f"{named('model')}, and the tokenizer's length is taken."
        )
    stops = [section.get("eos_token_id") for section in (*sections, generation)]
    eos_ids = [i for stop in stops for i in (stop if isinstance(stop, list) else [stop])]
    # From a folder with a config alone, AutoTokenizer silently makes an empty tokenizer.
    is_bare = Path(origin).is_dir() and not any(Path(origin, f).exists() for f in _TOKENIZER_FILES)
    return Model(
        name,
        number(f"vocab_size of {name}", size, int, 2, MOST_IDS),
        [number(f"eos_token_id of {name}", i, int, None) for i in eos_ids if i is not None],
        origin if origin and not is_bare else None,
    )


def _sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    nested = config.get("text_config")
    return [config, nested] if isinstance(nested, Mapping) else [config]


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The config with its architecture's defaults, which a saved one may leave out."""
    import transformers

    try:
        return transformers.AutoConfig.for_model(**config).to_dict()
    except Exception:  # An architecture that transformers does not know has no defaults to give.
        return config


def _download(name: str, token: Any) -> Path:
    """Download a model's config and any generation config, and return the first's path."""

    def download() -> Path:
        config = Path(hf_hub_download(name, "config.json", token=token))
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _GENERATION_FILE, token=token)
        return config

    what = f"The model {name!r} is no local path, and the Hub did not give its config"
    with explaining(what, "Check the name."):
        return with_retries(download, is_first=True)


def _read_json(path: Path) -> dict[str, Any]:
    remedy = f"Set {named('model')} to a folder with a config.json."
    with failing(f"Cannot read {path}", remedy, ValueError, RecursionError):
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it holds no JSON object")
    return config


def as_map(vocab: Any) -> VocabMap:
    if not isinstance(vocab, VocabMap | str | os.PathLike):
        raise TokpackError(
            f"vocab must be a VocabMap or its path, not {type(vocab).__name__}. "
            "VocabMap(ids) makes a map of your own ids."
        )
    return vocab if isinstance(vocab, VocabMap) else VocabMap.load(vocab)


def usable_head(model: Any) -> Any:
    """The layer that gives the logits, if its rows can be taken."""
    import torch
    import transformers

    name = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel):
        raise TokpackError(
            f"model must be a transformers model, not {name}. Load it with AutoModelForCausalLM, "
            "and merge any adapter into it."
        )
    head = model.get_output_embeddings()
    if head is None:
        raise TokpackError(
            f"{name} has no usable head: no layer of it gives a logit for each token. "
            "Load a language model, with AutoModelForCausalLM."
        )
    if (
        type(head).forward is not torch.nn.Linear.forward
        or type(head.weight) is not torch.nn.Parameter
        or not head.weight.is_floating_point()
        or head.weight.is_meta
    ):
        raise TokpackError(
            f"{name} has no usable head: its {type(head).__name__} is no plain linear layer with "
            "its weights in memory. Load it with no quantization, adapter or offloading."
        )
    return head


def checked_tokenizer(
    vocab: VocabMap, model: Model, tokenizer: Any, token: Any = None
) -> Tokenizer | None:
    """The model's tokenizer, if it is known. Refuse a map that was made for another."""
    source = model.tokenizer if tokenizer is None else tokenizer
    made_for = vocab._info.get("tokenizer")
    try:
        own = load_tokenizer(source, token) if made_for and source is not None else None
    except TokpackError as error:
        raise TokpackError(
            f"{error} The map is checked against the model's tokenizer: set {named('tokenizer')} to "
            "that."
        ) from error
    full, rows = vocab.vocab_size, model.vocab_size
    if made_for and own:
        if tokens_fingerprint(own, made_for["size"]) != made_for["tokens_sha256"]:
            raise TokpackError(
                f"The map was made for another tokenizer ({made_for['name']}, with "
                f"{made_for['size']:,} tokens) than that of {model.name} ({own.name}, with "
                f"{own.size:,}). {CHOOSE_AGAIN}"
            )
    elif full and full != rows:  # With either tokenizer unknown, the sizes are all to go by.
        sizes = f"The map is of {full:,} ids, and the head of {model.name} has {rows:,}"
        if not is_padding(*sorted((full, rows))):
            origin = f" ({made_for['name']})" if made_for else ""
            raise TokpackError(
                f"{sizes}, so it was made for another tokenizer{origin}. {CHOOSE_AGAIN}"
            )
        warn(f"{sizes}. Check that they belong together.")
    check_rows(vocab, model.name, rows)
    return own


def check_rows(vocab: VocabMap, name: str, rows: int) -> None:
    if vocab.ids[-1] >= rows:
        raise TokpackError(
            f"The map has the id {vocab.ids[-1]}, but the head of {name} has only {rows:,} rows. It "
            f"may be for another tokenizer. {CHOOSE_AGAIN}"
        )
