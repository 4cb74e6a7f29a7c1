"""`load_dataset` for builders and scripts, and the ledger of what it returns."""

import inspect
import os
from pathlib import Path
from typing import Any

import datasets

from tokpack.builders import BY_NAME
from tokpack.core.errors import TokpackError, suggestion
from tokpack.core.options import Options
from tokpack.formats.locating import open_dataset
from tokpack.formats.provenance import read_provenance
from tokpack.hf.builder import RowBuilder, stored_ledgers
from tokpack.hf.processed import ProcessedBuilder
from tokpack.hf.recipes import Builder, with_recipe_file
from tokpack.hf.scripts import find_script, plain_builder
from tokpack.processors.pipeline import as_processors
from tokpack.sources.hub_datasets import no_hub_scripts

_STOCK = inspect.signature(datasets.load_dataset)
_FOR_PREPARING = ("download_config", "download_mode", "verification_mode", "num_proc")
# `datasets` has these keywords too, in its own signature or for its CSV and text loaders.
_SHARED_NAMES = {*_STOCK.parameters, "encoding", "delimiter", "filters"}


def load_dataset(path: Builder, *args: Any, **options: Any) -> Any:
    """Run a builder, by name, script, class or recipe file, as `datasets.load_dataset` would.

    It takes that function's arguments and the builder's options, and returns the stock types. Any
    other `path` goes to `datasets`. Every builder takes `processors`.

    >>> import datasets, tokpack
    >>> texts = datasets.Dataset.from_dict({"text": ["Hello world", "Bye"]})
    >>> tokpack.load_dataset("packed_text", dataset=texts, seq_len=8, split="train")[0]
    {'input_ids': [15496, 995, 50256, 3886, 68, 50256, 50256, 50256], 'seq_lengths': [3, 3]}
    """
    options |= dict(zip(list(_STOCK.parameters)[1:], args, strict=False))
    options.pop("trust_remote_code", None)  # A local script is run, and one on the Hub never is.
    with with_recipe_file(path, options, Options) as (builder, keywords):
        return _load(builder, keywords)


def _load(path: Builder, options: dict[str, Any]) -> Any:
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    builder_class = BY_NAME.get(str(path)) or find_script(path)
    is_ours = builder_class is not None and issubclass(builder_class, RowBuilder)
    steps = () if is_ours else as_processors(options.pop("processors", None))
    if builder_class is None:
        _refuse_builder_options(str(path), options)
        if not steps:
            return datasets.load_dataset(str(path), **options, **no_hub_scripts())

    split, streaming = options.pop("split", None), options.pop("streaming", False)
    in_memory = options.pop("keep_in_memory", None)
    preparing = {name: options.pop(name, None) for name in _FOR_PREPARING}
    options.pop("save_infos", None)
    if streaming and preparing["num_proc"] is not None:
        raise TokpackError("A stream takes no num_proc. Read it with a DataLoader's num_workers.")
    if builder_class is None:
        downloading = {name: preparing[name] for name in ("download_config", "download_mode")}
        builder = datasets.load_dataset_builder(
            str(path), **options, **downloading, **no_hub_scripts()
        )
    else:
        builder = _made(builder_class, options, is_loaded=path is not builder_class)
    if steps:
        builder = ProcessedBuilder(builder, steps, options.get("cache_dir"))
    if streaming:
        return builder.as_streaming_dataset(split=split)
    builder.download_and_prepare(**preparing)
    return builder.as_dataset(split=split, in_memory=bool(in_memory))


def _made(builder: Any, options: dict[str, Any], is_loaded: bool) -> datasets.DatasetBuilder:
    if options.pop("revision", None) is not None:
        raise TokpackError("A builder has no revision. For its Hub input, set dataset_revision.")
    if (name := options.pop("name", None)) is not None:
        options["config_name"] = name
    if is_loaded:  # A script finds its own files from its folder.
        options = {"base_path": str(Path(inspect.getfile(builder)).parent)} | options
    return (
        builder(**options) if issubclass(builder, RowBuilder) else plain_builder(builder, options)
    )


def _refuse_builder_options(path: str, options: dict[str, Any]) -> None:
    ours = {name for builder in BY_NAME.values() for name in builder.RECIPE.declared()}
    for name in options:
        if name in ours - _SHARED_NAMES:
            raise TokpackError(
                f"{name} is a builder's option, but {path!r} is no builder. "
                f"{suggestion(path, BY_NAME)} To read {path!r} with one, pass dataset={path!r}."
            )


def ledger(dataset: Any) -> dict[str, Any]:
    """What became of every document and token of a whole split, cached or fresh.

    For a `DatasetDict`, an output folder or a Hub repository, it is a dict of each split's ledger.

    >>> import datasets, tokpack
    >>> texts = datasets.Dataset.from_dict({"text": ["Hello world", ""]})
    >>> rows = tokpack.load_dataset("packed_text", dataset=texts, seq_len=8, split="train")
    >>> [tokpack.ledger(rows)[name] for name in ("skipped_documents", "text_tokens", "pad_tokens")]
    [1, 2, 5]
    """
    if isinstance(dataset, str | os.PathLike):
        splits = read_provenance(open_dataset(dataset))["splits"]
        return {name: split["ledger"] for name, split in splits.items()}
    if isinstance(dataset, dict):
        return {name: ledger(split) for name, split in dataset.items()}
    if not isinstance(dataset, datasets.Dataset):
        raise TokpackError("Only a prepared split has a ledger. A stream logs its losses instead.")
    stored = stored_ledgers(dataset.info).get(str(dataset.split))
    if stored is None or stored["rows"] != len(dataset):
        raise TokpackError(
            "This dataset is not a whole split from a tokpack builder, so it has no ledger. "
            "Pass the split before slicing or filtering it, or the path of an output folder."
        )
    return stored
