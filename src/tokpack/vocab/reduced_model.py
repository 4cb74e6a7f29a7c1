"""`reduce_model`: save a model and its tokenizer, cut down to a lossless map."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tokpack.core.errors import TokpackError, first_line, listing, named, warn
from tokpack.storage.folder import Folder
from tokpack.storage.urls import Location, shown
from tokpack.tokenizing.tokenizer import Tokenizer
from tokpack.tokenizing.vocab_map import VocabMap
from tokpack.vocab.fitting import as_map, checked_tokenizer, require_torch, usable_head
from tokpack.vocab.lossless_tokenizer import reduced_files
from tokpack.vocab.model import read_model

_TURNS = [{"role": role, "content": "1"} for role in ("system", "user", "assistant", "user")]


def reduce_model(
    model: Any, vocab: Any, out: Location, *, tokenizer: Any = None, token: Any = None
) -> dict[str, dict[str, int]]:
    """Save a causal language model with only a lossless map's tokens, for stock transformers.

    `model` is a Hub name, a folder, or a loaded model, which is left as it is. `out` is a new or
    empty folder. `tokenizer` is the model's full one, where that does not lie with the model.
    The result has `vocab_size`, `parameters` and `bytes`, each `before` and `after`.

    >>> import datasets, tokpack, transformers
    >>> texts = datasets.Dataset.from_dict({"text": ["a b b", "a b c"]})
    >>> vocab = tokpack.select_vocab(texts, size=384, lossless=True)
    >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    >>> tokpack.reduce_model(model, vocab, "small")["parameters"]
    {'before': 411136, 'after': 12152}
    >>> transformers.AutoModelForCausalLM.from_pretrained("small").config.eos_token_id
    383
    """
    require_torch("reduce_model")
    from tokpack.vocab.cutting import cut, weigh

    folder, vocab = _free_folder(out), as_map(vocab)
    if "tokenizer.json" not in vocab._tokenizer_files:
        raise TokpackError(
            "The map is not lossless, so no tokenizer goes with it. Choose it again with "
            f"{named('lossless', True)}, or keep the whole tokenizer and use reduce_head, which "
            "takes any map."
        )
    is_named = isinstance(model, str | os.PathLike)
    if not is_named:
        usable_head(model)
    # All that can be refused is refused before any weights are fetched.
    facts = read_model(model, token)
    full = checked_tokenizer(vocab, facts, tokenizer, token)
    files = _tokenizer_files(vocab, full, facts.vocab_size)
    if is_named:
        model = _load(os.fspath(model), token)
    kind = _causal_class(model.config, type(model), facts.name)
    small = cut(model, kind, vocab.ids, len(usable_head(model).weight))
    _save(small, files, vocab, folder)
    if full:
        _review_template(folder, full, vocab)
    before, after = weigh(model), weigh(small)
    return {name: {"before": before[name], "after": after[name]} for name in before}


def _free_folder(out: Location) -> Path:
    if not isinstance(out, str | os.PathLike) or not out or "://" in os.fspath(out):
        raise TokpackError(
            f"{named('out')} must be a local folder. Name one, and copy it from there."
        )
    folder = Path(out).expanduser()
    try:
        is_taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    except OSError as error:
        raise TokpackError(f"Cannot read {shown(out)}: {first_line(error)}.") from error
    if is_taken:
        raise TokpackError(f"{shown(out)} is no empty folder. Remove it, or name a new one.")
    return folder


def _tokenizer_files(vocab: VocabMap, full: Tokenizer | None, rows: int) -> dict[str, bytes]:
    """The map may be a base model's, whose tokenizer has the same tokens but no template."""
    if full is None:
        return vocab._tokenizer_files
    if lacking := np.setdiff1d([i for i in full.special_ids if i < rows], vocab.ids).tolist():
        raise TokpackError(
            f"The map lacks the special ids {listing(lacking)} of {full.name}. Choose it again for "
            "this model: `tokpack vocab --model MODEL`."
        )
    return vocab._tokenizer_files | reduced_files(full, vocab.ids)


def _load(name: str, token: Any) -> Any:
    import transformers

    source = os.path.expanduser(name)  # noqa: PTH111 (a Hub name is no path)
    try:
        config = transformers.AutoConfig.from_pretrained(
            source, token=token, trust_remote_code=False
        )
        # Asked for a head that the checkpoint lacks, transformers makes up a random one.
        saved_as = getattr(transformers, (config.architectures or ["?"])[0], None)
        model, report = _causal_class(config, saved_as, name).from_pretrained(
            source, dtype="auto", token=token, output_loading_info=True
        )
    except TokpackError:
        raise
    except Exception as error:  # transformers raises whatever its many loaders do.
        raise TokpackError(
            f"Cannot load the model {name}: {first_line(error)}. Give a Hub name or a folder from "
            "save_pretrained, of an architecture that transformers has."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise TokpackError(
            f"{name} has no usable head, or is not whole: its checkpoint lacks {listing(missing, 4)}. "
            "Give a whole causal language model."
        )
    return model


def _causal_class(config: Any, actual: type | None, name: str) -> Any:
    """The class that AutoModelForCausalLM loads, if the model is of it."""
    import transformers

    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if kind is None or config.is_encoder_decoder or not issubclass(actual or kind, kind):
        raise TokpackError(
            f"{name} has no usable head for reduce_model: it is a {(actual or type(config)).__name__}, "
            "which is no causal language model of transformers. If it predicts tokens, use reduce_head."
        )
    if getattr(config, "quantization_config", None):
        raise TokpackError(f"{name} is quantized. Reduce the original, and quantize the result.")
    return kind


def _save(small: Any, files: dict[str, bytes], vocab: VocabMap, folder: Path) -> None:
    import safetensors
    import transformers

    is_new = not folder.exists()
    # transformers loads settings that it refuses to save, such as a temperature with no sampling.
    generation, small.generation_config = small.generation_config, transformers.GenerationConfig()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staged:
            small.save_pretrained(staged)
            generation.to_json_file(Path(staged, "generation_config.json"))
            for name, data in files.items():
                Folder.at(staged).write(name, data)
            vocab.with_input([]).save(Path(staged, "vocab"))
            # Nothing loads the folder before it has a config.
            for path in sorted(Path(staged).iterdir(), key=lambda path: path.name == "config.json"):
                shutil.move(path, folder)
    except (OSError, safetensors.SafetensorError) as error:
        raise TokpackError(
            f"Cannot write to {folder}: {first_line(error)}. Mend that and run again."
        ) from error
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # It goes only if it is still empty.


def _review_template(folder: Path, full: Tokenizer, vocab: VocabMap) -> None:
    """Text seldom holds a template's own words, and a model has never seen them in pieces."""
    import transformers

    small, texts = transformers.PreTrainedTokenizerFast.from_pretrained(folder), []
    for turns in (_TURNS, _TURNS[1:]) if small.chat_template else ():
        with suppress(jinja2.TemplateError, TypeError, ValueError):  # Not all take these turns.
            texts.append(
                small.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            )
    # The remedy names them all, since those that it keeps could push out the others.
    ids = np.setdiff1d(full.encode(texts or [""], special_text=False).values, full.special_ids)
    if lacking := np.setdiff1d(ids, vocab.ids).tolist():
        warn(
            f"The map lacks tokens of the chat template ({listing(map(vocab._token, lacking), 6)}), "
            "which the model will read in pieces. For chat, choose the map from chats, or with "
            f"{named('keep', list(map(int, ids)))}."
        )
