"""A Hub dataset as the files of one commit, and the settings with which its card has them read."""

import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tokpack.core.errors import TokpackError, first_line, listing, named, shorten
from tokpack.storage.urls import locate

# What `datasets` reads of a repository to find its configs.
_DESCRIPTIONS = ("README.md", ".huggingface.yaml", "dataset_infos.json")


@dataclass(frozen=True)
class HubDataset:
    name: str
    commit: str
    urls: dict[str, list[str]]  # Of each split's files.
    config: Any  # The `BuilderConfig` that `datasets` would read them with.


def no_hub_scripts() -> dict[str, bool]:
    """The keywords that keep `datasets` from running a repository's code. Version 4 runs none."""
    import datasets

    return {"trust_remote_code": False} if datasets.__version__.startswith("3.") else {}


def find_hub_dataset(
    repo_id: str, config: str | None, revision: str | None, storage_options: Any
) -> HubDataset:
    """`datasets` knows how a card and file names define configs and splits, so it is asked.

    It is shown empty files of the same names. On the Hub it would list them again, and where a
    listing failed it would pass over that pattern or fall back on its cache, with no error.
    """
    import datasets
    from huggingface_hub import utils

    try:
        utils.validate_repo_id(repo_id)  # type: ignore[attr-defined]
    except ValueError:
        raise TokpackError(
            f"The dataset {repo_id!r} is no folder, and no name on the Hub such as USER/NAME. Check "
            f"it, or give files as {named('data_files')}."
        ) from None
    address = f"hf://datasets/{repo_id}" + (f"@{quote(revision, '')}" if revision else "")
    filesystem, path = locate(address, storage_options)
    filesystem.invalidate_cache()
    commit = filesystem.snapshot(path)[0].commit
    root = f"datasets/{repo_id}@{commit}/"
    paths = [path.removeprefix(root) for path in filesystem.find(root)]
    if f"{repo_id.rpartition('/')[2]}.py" in paths:
        raise TokpackError(
            f"The Hub dataset {repo_id!r} is a loading script, and tokpack runs none from the Hub. "
            f"Try {named('dataset_revision', 'refs/convert/parquet')}, the Hub's own copy of its "
            "rows."
        )
    described = {path: filesystem.cat_file(root + path) for path in _DESCRIPTIONS if path in paths}
    with tempfile.TemporaryDirectory() as scratch:
        outline = Path(scratch, "repository").resolve()
        try:
            _draw_outline(outline, paths, described)
            found = datasets.load_dataset_builder(
                str(outline), config, cache_dir=f"{scratch}/cache", **no_hub_scripts()
            ).config
        except Exception as error:  # `datasets` raises whatever a card makes it.
            said = " ".join(str(error).splitlines()[:2]).replace(outline.as_posix(), repo_id)
            raise TokpackError(
                f"Cannot open the Hub dataset {repo_id!r}: {first_line(Exception(said))}. Check "
                f"{named('dataset')}, {named('dataset_config')} and {named('dataset_revision')}."
            ) from error

    def url(file: str) -> str:
        if "://" in file:
            return file
        if not (path := Path(file).resolve()).is_relative_to(outline):
            raise TokpackError(
                f"The card of {repo_id!r} names {shorten(file)}, which is on this machine and not "
                "in the repository. Do not trust this dataset."
            )
        return f"hf://{root}{path.relative_to(outline).as_posix()}"

    urls = {str(split): [*map(url, files)] for split, files in found.data_files.items()}
    return HubDataset(repo_id, commit, urls, found)


def _draw_outline(folder: Path, paths: list[str], contents: dict[str, bytes]) -> None:
    folder.mkdir()
    if outside := [path for path in paths if ".." in Path(path).parts or Path(path).anchor]:
        raise ValueError(f"it lists {listing(outside, 1)}, which is no path inside it")
    for path in paths:
        if path.endswith(".py"):  # Old versions of `datasets` would take it for a script.
            continue
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        # Where the disk ignores case, two names for one file must fail rather than hide a file.
        with file.open("xb") as new:
            new.write(contents.get(path, b""))
        if path.endswith(".zip"):  # `datasets` looks inside, and gives up on an empty one.
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr("a.txt", "")
