"""What a map needs to know of a model: the size of its head, and the ids that stop it.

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

from tokpack.core.errors import TokpackError, first_line, named
from tokpack.core.options import number
from tokpack.storage.retries import explained, with_retries
from tokpack.tokenizing.vocab_tensors import MOST_IDS

_GENERATION_FILE = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt")


class Model(NamedTuple):
    name: str
    vocab_size: int
    eos_ids: list[int]
    tokenizer: str | None  # Where its tokenizer is, if it has one.


def read_model(model: Any, token: Any = None) -> Model:
    """`model` is a Hub name, a folder, a config.json, or a transformers model or config."""
    if isinstance(model, str | os.PathLike):
        name, path = os.fspath(model), Path(model).expanduser()
        file = path / "config.json" if path.is_dir() else path
        file, home = (file, str(file.parent)) if path.exists() else (_download(name, token), name)
        config, beside = _read_json(file), file.with_name(_GENERATION_FILE)
        generation = _read_json(beside) if beside.exists() else {}
    elif hasattr(own := getattr(model, "config", model), "to_dict"):
        config, home = own.to_dict(), getattr(own, "name_or_path", "")
        name = home or type(model).__name__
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
    # From a folder with a config alone, AutoTokenizer makes an empty tokenizer without a word.
    is_bare = Path(home).is_dir() and not any(Path(home, f).exists() for f in _TOKENIZER_FILES)
    return Model(
        name,
        number(f"vocab_size of {name}", size, int, 2, MOST_IDS),
        [number(f"eos_token_id of {name}", i, int, None) for i in eos_ids if i is not None],
        home if home and not is_bare else None,
    )


def _sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    nested = config.get("text_config")
    return [config, nested] if isinstance(nested, Mapping) else [config]


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A saved config may leave out the values that are its architecture's defaults."""
    import transformers

    try:
        return transformers.AutoConfig.for_model(**config).to_dict()
    except Exception:  # An architecture that transformers does not know has no defaults to give.
        return config


def _download(name: str, token: Any) -> Path:
    """Its config. The generation config lies beside it, if the model has one."""

    def download() -> Path:
        config = Path(hf_hub_download(name, "config.json", token=token))
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _GENERATION_FILE, token=token)
        return config

    try:
        return with_retries(download, is_first=True)
    except Exception as error:  # The client and its HTTP library share no error type.
        raise TokpackError(
            f"The model {name!r} is no local path, and the Hub did not give its config: "
            f"{explained(error, 'Check the name.')}"
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise TokpackError(
            f"Cannot read {path}: {first_line(error)}. Set {named('model')} to a folder with a "
            "config.json."
        ) from error
    return config
