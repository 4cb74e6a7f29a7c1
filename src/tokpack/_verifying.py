"""`verify`: check a built dataset, and compare it with its input if that is given."""

import dataclasses
import functools
import posixpath
import tempfile
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokpack._errors import TokpackError
from tokpack._ledger import Ledger
from tokpack._options import number
from tokpack._progress import with_progress
from tokpack._ragged import regroup
from tokpack._storage import Location, shown
from tokpack._workers import available_cores, run_locally
from tokpack.builders import BY_NAME
from tokpack.output import flat
from tokpack.output.export import Export
from tokpack.output.folder import Folder
from tokpack.output.job import Job
from tokpack.output.locating import open_dataset
from tokpack.output.verifying import verify_folder
from tokpack.sources.inputs import InputOptions
from tokpack.sources.unit import Unit
from tokpack.tokenizing.loading import load_tokenizer

Provenance = Mapping[str, Any]


def verify(
    location: Location,
    *,
    against: Any = None,
    sample: int | None = 3,
    config: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Check a folder or a Hub repository, and return its provenance. A failure names the shard.

    With `against`, the input or the exported cache, it also rebuilds `sample` units (None for all)
    with the reference tokenizer and compares their rows.

    >>> import tokpack
    >>> _ = tokpack.build("synthetic", out="rows")
    >>> tokpack.verify("rows")["splits"]["train"]["ledger"]["rows"]
    10
    """
    sample = None if sample is None else number("sample", sample)
    folder = open_dataset(location, config, revision, token, storage_options)
    provenance = verify_folder(folder)
    if against is not None:
        with tempfile.TemporaryDirectory() as scratch:
            access = {"token": token, "storage_options": storage_options}
            _compare(
                _job_again(folder, provenance, against, Path(scratch), access),
                folder,
                provenance,
                sample,
            )
    return provenance


def _job_again(
    folder: Folder, provenance: Provenance, against: Any, scratch: Path, access: Mapping[str, Any]
) -> Job:
    options = {name: value for name, value in provenance["recipe"].items() if name != "processors"}
    if provenance["builder"] == "export":
        return Export(cache=against, **options)
    if (
        provenance["script"]
        or "sources" not in provenance
        or "input_ids" in provenance["processed_columns"]
    ):
        raise TokpackError(
            f"{folder.label} cannot be rebuilt from an input alone: it is synthetic, or a script or a "
            "processor made its ids. Verify it without against."
        )
    for entry in provenance["files"]:
        if not entry["path"].endswith(".idx"):
            Folder.at(scratch).write(entry["path"], folder.read(entry["path"]))
    tokenizer = dataclasses.replace(load_tokenizer(scratch / "tokenizer"), backend="tokenizers")
    options |= {"tokenizer": tokenizer, **access}
    if hub := provenance["hub"]:
        options |= {"dataset_config": hub["config"], "dataset_revision": hub["revision"]}
    first = next(iter(provenance["sources"].values()))[0]
    if hub or first["name"].endswith(f"@{first['fingerprint']}"):
        options["dataset"] = against
    else:
        options |= {"data_files": _same_files(provenance, against, access), "splits": None}
    return BY_NAME[provenance["builder"]].RECIPE.from_keywords(options)


def _same_files(
    provenance: Provenance, against: Any, access: Mapping[str, Any]
) -> dict[str, list[str]]:
    """The files of `against` that were each split's sources, found by name."""
    given = InputOptions(
        data_files=against, input_format=provenance["recipe"]["input_format"], **access
    )
    by_name: dict[str, list[str]] = {}
    for sources in given.inputs.splits.values():
        for source in sources:
            url = getattr(source, "url")  # noqa: B009 (files have one)
            by_name.setdefault(posixpath.basename(shown(url)), []).append(url)

    def find(name: str) -> str:
        urls = [
            u for u in by_name.get(posixpath.basename(name), []) if shown(u).endswith(f"/{name}")
        ]
        if not urls:
            raise TokpackError(
                f"The dataset was built from {name!r}, which is not in the given input."
            )
        return min(urls, key=len)

    return {
        split: [find(s["name"]) for s in sources]
        for split, sources in provenance["sources"].items()
    }


def _compare(job: Job, folder: Folder, provenance: Provenance, sample: int | None) -> None:
    units = [unit for split in job.plan.values() for unit in split]
    planned = {(unit.split, unit.index) for unit in units}
    for name, split in provenance["splits"].items():
        for shard in split["shards"]:
            indices = [index for index, _ in shard.get("unit_tokens", [[shard.get("unit"), 0]])]
            if any((name, index) not in planned for index in indices):
                raise _differs(folder, shard["path"])
    if sample is not None and sample < len(units):
        units = [units[i] for i in np.linspace(0, len(units) - 1, sample).round().astype(int)]
    work = functools.partial(_compare_unit, job, folder, provenance)
    with run_locally(work, units, available_cores()) as finished:
        list(with_progress(finished, units, "Rebuilding"))


def _compare_unit(job: Job, folder: Folder, provenance: Provenance, unit: Unit) -> None:
    shards = provenance["splits"].get(unit.split, {"shards": []})["shards"]
    rebuilt = job.rows(unit, Ledger())
    for shard in shards:
        if shard.get("unit") == unit.index:
            is_same = _same_rows(rebuilt, folder, provenance, shard)
        elif unit.index in dict(shard.get("unit_tokens", [])):
            is_same = _same_tokens(rebuilt, folder, provenance, shard, unit)
        else:
            continue
        if not is_same:
            raise _differs(folder, shard["path"])
        return
    if next(rebuilt, None) is not None:
        raise TokpackError(
            f"{folder.label} lacks the rows that the input gives for unit {unit.index} of {unit.split}."
        )


def _same_rows(
    rebuilt: Iterator[pa.Table], folder: Folder, provenance: Provenance, shard: Provenance
) -> bool:
    with folder.open(shard["path"]) as stored:
        file = pq.ParquetFile(stored)
        names = [
            n for n in file.schema_arrow.names if n not in provenance.get("processed_columns", [])
        ]
        groups = (file.read_row_group(group, names) for group in range(file.num_row_groups))
        return all(
            ours is not None
            and theirs is not None
            and all(_same_column(ours, theirs, name) for name in names)
            for ours, theirs in zip_longest(groups, regroup(rebuilt, provenance["row_group_rows"]))
        )


def _same_column(stored: pa.Table, rebuilt: pa.Table, name: str) -> bool:
    if name not in rebuilt.column_names:
        return False
    # As text, a NaN equals itself.
    return stored[name].equals(rebuilt[name]) or repr(stored[name].to_pylist()) == repr(
        rebuilt[name].to_pylist()
    )


def _same_tokens(
    rebuilt: Iterator[pa.Table],
    folder: Folder,
    provenance: Provenance,
    shard: Provenance,
    unit: Unit,
) -> bool:
    kind, tokens = (
        flat.token_type(provenance["format"], provenance["id_limit"]),
        dict(shard["unit_tokens"]),
    )
    left = tokens[unit.index]
    with folder.open(shard["path"]) as file:
        file.seek(
            sum(count for index, count in tokens.items() if index < unit.index) * kind.itemsize
        )
        for table in rebuilt:
            ids = pc.list_flatten(table["input_ids"]).to_numpy()
            left -= len(ids)
            if not np.array_equal(ids, np.frombuffer(file.read(len(ids) * kind.itemsize), kind)):
                return False
    return left == 0


def _differs(folder: Folder, path: str) -> TokpackError:
    return TokpackError(
        f"{folder.label}/{path} differs from the rows that the given input makes. "
        "Check that it is the same input; if so, build the dataset again."
    )
