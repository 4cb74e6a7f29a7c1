"""`build` and `export`: write rows to an output folder."""

from typing import Any

from tokpack.hf.recipes import Builder, open_recipe, opened, separate_options
from tokpack.output.options import OutputOptions
from tokpack.output.writing import write_folder
from tokpack.planning.export import resolve_export
from tokpack.planning.resolving import resolve
from tokpack.recipes.export import Export


def build(builder: Builder, data_files: Any = None, **options: Any) -> dict[str, Any]:
    """Write a builder's rows to the folder `out`, and return the provenance.

    `builder` is a name, a script, a class or a recipe file. It takes the builder's options and those of
    `tokpack build`. Running it again after a failure builds only the units that are missing. One
    `rank` of several returns an empty dict.

    >>> import datasets, tokpack
    >>> texts = datasets.Dataset.from_dict({"text": ["Hello world", "Bye"]})
    >>> provenance = tokpack.build("packed_text", dataset=texts, seq_len=4, out="rows")
    >>> provenance["splits"]["train"]["shards"][0]["path"]
    'data/train-00000-of-00001.parquet'
    """
    with opened(builder, data_files, options, OutputOptions) as (recipe, output):
        return dict(write_folder(resolve(recipe, open_recipe), output) or {})


def export(cache: Any, **options: Any) -> dict[str, Any]:
    """Write existing rows to the folder `out`, unchanged, and return the provenance.

    `cache` is a `save_to_disk` folder, a `Dataset`, a `DatasetDict`, or a dict that names a split
    for each of several such.

    >>> import datasets, tokpack
    >>> rows = datasets.Dataset.from_dict({"input_ids": [[5, 6], [7, 0]], "attention_mask": [[1, 1], [1, 0]]})
    >>> tokpack.export(rows, out="exported")["splits"]["train"]["ledger"]["pad_tokens"]
    1
    """
    output, own = separate_options(options, OutputOptions, Export)
    return dict(write_folder(resolve_export(Export(cache=cache, **own)), output) or {})
