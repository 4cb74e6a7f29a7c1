"""provenance.json: what a folder holds and how it was made. docs/output.md gives the format."""

import json
import re
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

import pyarrow as pa

from tokpack.core.errors import TokpackError, first_line, shorten
from tokpack.core.ledger import Ledger
from tokpack.storage.folder import Folder

PROVENANCE = "provenance.json"
FORMAT_VERSION = 1
# Where `datasets` names a type otherwise than Arrow does.
_DATASETS_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}
_DATASETS_NAMES |= {"date32[day]": "date32", "date64[ms]": "date64"}
# No name is empty or starts with a dot, so the path can neither leave the folder nor be a pattern.
_INNER_PATH = re.compile(r"\w[\w.+ -]*(/\w[\w.+ -]*)*")


class ListedFile(TypedDict):
    path: str
    bytes: int
    sha256: str


class Shard(ListedFile):
    first_row: int
    rows: int
    first_row_sha256: str
    last_row_sha256: str
    # A Parquet shard is one unit. A token file lists the number and the tokens of each of its units.
    unit: NotRequired[int]
    unit_tokens: NotRequired[list[list[int]]]
    input_ids_xxh3: NotRequired[str]  # Only a Parquet shard has this.


class Split(TypedDict):
    ledger: dict[str, Any]
    ledger_of_rowless_units: dict[str, Any]
    shards: list[Shard]


class Provenance(TypedDict):
    """The content of provenance.json, as a plain dict. A recipe may record further keys."""

    format_version: int
    format: str
    fingerprint: str
    sources_fingerprint: str
    rows_version: NotRequired[int]
    builder: str
    script: dict[str, Any] | None
    recipe: dict[str, Any]
    tokenizer: NotRequired[dict[str, Any] | None]
    hub: NotRequired[dict[str, Any] | None]
    sources: NotRequired[dict[str, list[dict[str, Any]]]]
    about: NotRequired[dict[str, str]]
    processed_columns: NotRequired[list[str]]
    command: list[str]
    python_only: list[str]
    versions: dict[str, str | None]
    features: list[dict[str, Any]]
    id_limit: int | None
    row_group_rows: int
    files: list[ListedFile]
    splits: dict[str, Split]
    recipe_file: NotRequired[str]


def describe_features(fields: pa.Schema | pa.StructType) -> list[dict[str, Any]]:
    """Columns in the form of a card's YAML that `datasets` has read since 2.18."""
    return [{"name": field.name, **_describe_type(field.type)} for field in fields]


def _describe_type(kind: pa.DataType) -> dict[str, Any]:
    if pa.types.is_dictionary(kind):
        return _describe_type(kind.value_type)
    if pa.types.is_struct(kind):
        return {"struct": describe_features(kind)}
    if pa.types.is_nested(kind):
        inner = _describe_type(kind.value_type)
        # Under `sequence`, old versions would turn a list of structs into a struct of lists.
        if "struct" in inner:
            return {"list": inner["struct"]}
        length = {"length": kind.list_size} if pa.types.is_fixed_size_list(kind) else {}
        return {"sequence": inner.get("dtype", inner), **length}
    return {"dtype": _DATASETS_NAMES.get(str(kind), str(kind))}


def listed_files(provenance: Mapping[str, Any]) -> dict[str, ListedFile]:
    """Every file that the provenance lists, by path. The card is not among them."""
    shards = [shard for split in provenance["splits"].values() for shard in split["shards"]]
    return {file["path"]: file for file in [*shards, *provenance["files"]]}


def reduced_columns(provenance: Mapping[str, Any]) -> set[str]:
    """The columns whose ids are a vocabulary map's, and not the tokenizer's."""
    steps = (provenance.get("recipe") or {}).get("processors", [])
    reducers = (step for step in steps if step["name"] == "ReduceVocab")
    return {column for step in reducers for column in step["settings"]["columns"]}


def read_provenance(folder: Folder, name: str = PROVENANCE) -> Provenance:
    where = f"{folder.label}/{name}"
    try:
        provenance = json.loads(folder.read(name))
        if provenance["format_version"] != FORMAT_VERSION:
            raise TokpackError(
                f"{where} has format {shorten(provenance['format_version'])}, and this tokpack "
                f"reads format {FORMAT_VERSION}. Upgrade tokpack."
            )
        if missing := Provenance.__required_keys__ - provenance.keys():
            raise KeyError(min(missing))
        for path in listed_files(provenance):
            if not _INNER_PATH.fullmatch(path):
                raise TokpackError(
                    f"{where} lists {shorten(path)}, which is not a plain path inside the folder. "
                    "Do not trust this dataset."
                )
        for split in provenance["splits"].values():
            Ledger.from_dict(split["ledger"])
    except (FileNotFoundError, NotADirectoryError):
        raise TokpackError(
            f"{folder.label} has no {name}, so it is not a finished tokpack dataset. "
            "Check the path, or run the build again to finish it."
            if folder.exists("")
            else f"There is no folder {folder.label}. Check the path."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise TokpackError(
            f"{where} is damaged or not tokpack's ({type(error).__name__}: {first_line(error)}). "
            "Restore it, or build into a new folder."
        ) from error
    return provenance
