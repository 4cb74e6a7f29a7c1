"""`reduce_model`: save a model and its tokenizer, cut down to a lossless map.

A model of the smaller size is made with no weights. Whichever of its tensors has another shape than
the full model's has a row or a column for each token, and gets the kept ones. All others are shared,
so the full model stays as it is and no architecture needs code of its own.
"""

import copy
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import tokenizers

from tokpack.core.errors import TokpackError, listing, named, require_torch, warn
from tokpack.storage.failures import failing
from tokpack.storage.folder import Folder
from tokpack.storage.urls import Location, shown
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer
from tokpack.tokenizing.vocab_map import VocabMap
from tokpack.training.model_check import inference
from tokpack.vocab.evaluation import read_scored, score
from tokpack.vocab.lossless_tokenizer import reduced_files
from tokpack.vocab.model import CHOOSE_AGAIN, as_map, checked_tokenizer, read_model, usable_head

_TURNS = [{"role": role, "content": "1"} for role in ("system", "user", "assistant", "user")]
_PROBED_TOKENS = 16
_REMEDY = "Use reduce_head for it."
_NAMES_TOKENS = re.compile(r"token_(ids?|index)$")
_LOADABLE = (
    "Give a Hub name or a folder from save_pretrained, of an architecture that transformers has."
)
# Gemma 4 has a second table of embeddings, which feeds each layer.
_SIZES = ("vocab_size", "vocab_size_per_layer_input")
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")


def reduce_model(
    model: Any,
    vocab: Any,
    out: Location,
    *,
    tokenizer: Any = None,
    evaluate: Any = None,
    token: Any = None,
) -> dict[str, dict[str, float]]:
    """Save a causal language model with only a lossless map's tokens, for stock transformers.

    `model` is a Hub name, a folder, or a loaded model, which is left as it is. `out` is a new or
    empty folder. `tokenizer` is the model's full one, where that does not lie with the model.
    The result has `vocab_size`, `parameters` and `bytes`, each `before` and `after`. With
    `evaluate`, files of texts or chats, it also has their `bits_per_byte` and `tokens`.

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
    folder, vocab = _empty_folder(out), as_map(vocab)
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
    documents = (
        [] if evaluate is None else read_scored(evaluate, _tokenizer_pair(full, files), token)
    )
    if is_named:
        model = _load(os.fspath(model), token)
    kind = _causal_class(model.config, type(model), facts.name)
    small = _cut(model, kind, vocab.ids, len(usable_head(model).weight))
    before, after = _measure(model), _measure(small)
    if documents:
        before |= score(model, documents[0])
        after |= score(small, documents[1])
    _save(small, files, vocab, folder)
    if full:
        _check_template(folder, full, vocab, facts.vocab_size)
    return {name: {"before": before[name], "after": after[name]} for name in before}


def _empty_folder(out: Location) -> Path:
    if not isinstance(out, str | os.PathLike) or not out or "://" in os.fspath(out):
        raise TokpackError(
            f"{named('out')} must be a local folder. Name one, and copy it from there."
        )
    folder = Path(out).expanduser()
    with failing(f"Cannot read {shown(out)}"):
        is_taken = folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if is_taken:
        raise TokpackError(f"{shown(out)} is no empty folder. Remove it, or name a new one.")
    return folder


def _tokenizer_files(vocab: VocabMap, full: Tokenizer | None, rows: int) -> dict[str, bytes]:
    """The reduced tokenizer's files, from `full` if known, as the map's may lack its template."""
    if full is None:
        return vocab._tokenizer_files
    if lacking := np.setdiff1d([i for i in full.special_ids if i < rows], vocab.ids).tolist():
        raise TokpackError(
            f"The map lacks the special ids {listing(lacking)} of {full.name}. {CHOOSE_AGAIN}"
        )
    return vocab._tokenizer_files | reduced_files(full, vocab.ids)


def _tokenizer_pair(full: Tokenizer | None, files: dict[str, bytes]) -> list[Tokenizer]:
    """The full tokenizer, and the reduced one that `files` hold."""
    if full is None:
        raise TokpackError(
            f"{named('evaluate')} needs the model's tokenizer. Set {named('tokenizer')}."
        )
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Folder.at(folder).write(name, data)
        return [full, replace(load_tokenizer(folder), name=f"{full.name}, reduced")]


def _load(name: str, token: Any) -> Any:
    import transformers

    source = os.path.expanduser(name)  # noqa: PTH111 (a Hub name is no path)
    # transformers raises whatever its many loaders do.
    with failing(f"Cannot load the model {name}", _LOADABLE, Exception):
        config = transformers.AutoConfig.from_pretrained(
            source, token=token, trust_remote_code=False
        )
        # Asked for a head that the checkpoint lacks, transformers makes up a random one.
        saved_as = getattr(transformers, (config.architectures or ["?"])[0], None)
        model, report = _causal_class(config, saved_as, name).from_pretrained(
            source, dtype="auto", token=token, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise TokpackError(
            f"{name} has no usable head, or is not whole: its checkpoint lacks {listing(missing, 4)}. "
            "Give a whole causal language model."
        )
    return model


def _causal_class(config: Any, actual: type | None, name: str) -> Any:
    """The model's class in transformers, if AutoModelForCausalLM loads its checkpoints."""
    import transformers

    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # For some vision models that class is only the text half, but the whole model is cut.
    whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if kind and whole and actual and issubclass(actual, whole):
        kind = whole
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

    # transformers loads settings that it refuses to save, such as a temperature with no sampling.
    generation, small.generation_config = small.generation_config, transformers.GenerationConfig()
    with Folder.at(folder).writing("Fix that and run again.", safetensors.SafetensorError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staged:
            small.save_pretrained(staged)
            generation.to_json_file(Path(staged, "generation_config.json"))
            for name, data in files.items():
                Folder.at(staged).write(name, data)
            vocab.with_input([]).save(Path(staged, "vocab"))
            _check_saved_tokenizer(staged, small.config.model_type)
            _check_saved_weights(staged, small)
            # Nothing loads the folder before it has a config.
            for path in sorted(Path(staged).iterdir(), key=lambda path: path.name == "config.json"):
                shutil.move(path, folder)


def _check_saved_tokenizer(folder: str, model_type: str) -> None:
    """Raise if AutoTokenizer gives other ids, as some architectures ignore the saved class."""
    import transformers

    saved = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    with failing(f"AutoTokenizer cannot load the reduced {model_type}", _REMEDY, Exception):
        found = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    # A rule that splits text elsewhere shows within some token, or between two.
    words = saved.decode_batch([[i] for i in range(saved.get_vocab_size())], False)
    texts = ["".join(words), " ".join(words), "\n".join(words), "e\u0301"]
    expected = [encoding.ids for encoding in saved.encode_batch(texts)]
    if found.get_vocab() != saved.get_vocab() or found(texts, verbose=False).input_ids != expected:
        raise TokpackError(
            f"For a saved {model_type} model AutoTokenizer builds a {type(found).__name__}, which "
            f"gives other ids than this model's tokenizer. {_REMEDY}"
        )


def _check_saved_weights(folder: str, small: Any) -> None:
    import torch

    with failing("The reduced model does not load as it was saved", _REMEDY, Exception):
        loaded = type(small).from_pretrained(folder, dtype="auto")
        found = dict(loaded.named_parameters(remove_duplicate=False))
        for name, saved in small.named_parameters(remove_duplicate=False):
            if not torch.equal(found[name], saved.to(found[name])):
                raise ValueError(f"{name} differs")


def _check_template(folder: Path, full: Tokenizer, vocab: VocabMap, rows: int) -> None:
    """Warn if the map lacks chat template tokens, which the model has never seen in pieces."""
    import transformers

    small, texts = transformers.PreTrainedTokenizerFast.from_pretrained(folder), []
    for turns in (_TURNS, _TURNS[1:]) if small.chat_template else ():
        with suppress(jinja2.TemplateError, TypeError, ValueError):  # Not all take these turns.
            texts.append(
                small.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
            )
    written = [
        *full.encode(texts or [""], special_text=False).values,
        *full.template_tokens.values(),
    ]
    # The remedy names them all, since those that it keeps could push out the others.
    ids = np.setdiff1d([i for i in written if i < rows], full.special_ids)
    if lacking := np.setdiff1d(ids, vocab.ids).tolist():
        warn(
            f"The map lacks tokens of the chat template ({listing(map(vocab._token, lacking), 6)}), "
            "which the model will read in pieces. For chat, choose the map from chats, or with "
            f"{named('keep', list(map(int, ids)))}."
        )


def _cut(model: Any, kind: type, ids: np.ndarray, rows: int) -> Any:
    """A model of the class `kind` that has only `ids` of the full model's `rows` ids."""
    import torch

    config, generation = copy.deepcopy(model.config), copy.deepcopy(model.generation_config)
    new_ids = {old: new for new, old in enumerate(ids.tolist())}
    for settings in (config, generation):
        _renumber(settings, new_ids, rows)
    for section in (config, config.get_text_config()):
        for name in _SIZES:
            if name in vars(section):
                setattr(section, name, len(ids))
    config.get_text_config().vocab_size = len(ids)
    kept = torch.tensor(ids, dtype=torch.int64)
    # Each architecture fails in its own way.
    with failing(f"Cannot cut a {kind.__name__}", _REMEDY, Exception):
        with torch.device("meta"):
            small = kind(config).eval()
        small.generation_config = generation
        _fill(small, model, kept, rows)
        _compare(small, model, kept)
    return small


def _measure(model: Any) -> dict[str, float]:
    """A model's sizes, in which tied weights count once."""
    return {
        "vocab_size": len(model.get_output_embeddings().weight),
        "parameters": sum(p.numel() for p in model.parameters()),
        "bytes": sum(p.nbytes for p in model.parameters()),
    }


def _tensors(model: Any) -> Iterator[tuple[str, Any]]:
    return itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )


def _fill(small: Any, model: Any, kept: Any, rows: int) -> None:
    shapes = {name: tensor.shape for name, tensor in _tensors(small)}
    whole = dict(_tensors(model))
    if odd := shapes.keys() ^ whole.keys():
        raise ValueError(f"its config does not account for {min(odd)}")
    done: dict[int, Any] = {}  # What was tied stays tied.
    for name, tensor in whole.items():
        if id(tensor) not in done:
            done[id(tensor)] = _cut_tensor(name, tensor, shapes[name], kept, rows)
        owner, _, attribute = name.rpartition(".")
        setattr(small.get_submodule(owner), attribute, done[id(tensor)])


def _cut_tensor(name: str, tensor: Any, shape: Any, kept: Any, rows: int) -> Any:
    import torch

    values = tensor.detach()
    for axis, (before, after) in enumerate(zip(tensor.shape, shape, strict=True)):
        if before != after:
            if before < rows or after != len(kept):
                raise ValueError(f"{name} does not have one entry for each token")
            values = values.index_select(axis, kept.to(values.device))
    return torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values


def _compare(small: Any, model: Any, kept: Any) -> None:
    """Raise if the logits differ, as when a model uses ids in a way that no shape shows."""
    import torch

    reduced = torch.linspace(0, len(kept) - 1, _PROBED_TOKENS).long()[None]
    with inference(model):
        expected = model(kept[reduced].to(model.device), use_cache=False, return_dict=True)
        found = small(reduced.to(model.device), use_cache=False, return_dict=True)
    expected, found = expected.logits.float().cpu()[..., kept], found.logits.float().cpu()
    is_given = ~expected.isneginf()  # After `reduce_head`, some are not.
    expected, found = expected[is_given], found[is_given]
    # Sums of another shape may be taken in another order.
    tolerance = max(1e-4, 4 * torch.finfo(model.dtype).eps) * float(expected.abs().max())
    if not torch.allclose(found, expected, rtol=0, atol=tolerance):
        raise ValueError("the smaller model's logits differ from the full one's")


def _renumber(config: Any, new_ids: Mapping[int, int], rows: int) -> None:
    """Renumber the ids of a config or generation config in place. `rows` is the full size."""
    for name, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            _renumber(value, new_ids, rows)
        elif value is None:
            continue
        elif _NAMES_TOKENS.search(name):
            is_list = isinstance(value, list | tuple)
            ids = [_new_id(name, i, new_ids, rows) for i in (value if is_list else [value])]
            kept = [i for i in ids if i is not None]
            setattr(config, name, (kept or None) if is_list else ids[0])
        elif name in _SUPPRESSED:  # A token that is gone needs no suppressing.
            setattr(config, name, [new_ids[i] for i in value if i in new_ids] or None)
        elif name == "bad_words_ids":
            words = [_new_ids(name, ids, new_ids) for ids in value]
            setattr(config, name, [ids for ids in words if ids] or None)
        elif name == "sequence_bias":
            given = value.items() if isinstance(value, Mapping) else value
            biased = [[_new_ids(name, ids, new_ids), bias] for ids, bias in given]
            setattr(config, name, [pair for pair in biased if pair[0]] or None)


def _new_id(name: str, token_id: Any, new_ids: Mapping[int, int], rows: int) -> Any:
    if not isinstance(token_id, int) or token_id < 0:
        return token_id
    if token_id in new_ids or token_id >= rows:  # Past the head, it never stood for a token.
        return new_ids.get(token_id)
    if name == "pad_token_id":  # It may be a spare row, which no tokenizer can hold.
        warn(f"The map lacks the model's pad_token_id {token_id}, so the reduced model has none.")
        return None
    raise TokpackError(
        f"The map lacks the model's {name} {token_id}. Choose it again with "
        f"{named('keep', int(token_id))}."
    )


def _new_ids(name: str, ids: list[int], new_ids: Mapping[int, int]) -> list[int]:
    if all(i in new_ids for i in ids):
        return [new_ids[i] for i in ids]
    warn(f"The map lacks a token of {list(ids)} in the model's {name}, so that entry is left out.")
    return []
