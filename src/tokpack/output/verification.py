"""Check a folder against its provenance, and against the rows that a recipe makes now."""

import functools

import numpy as np

from tokpack.core.errors import TokpackError, counted
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats import FORMATS
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import PROVENANCE, Provenance, listed_files, read_provenance
from tokpack.identity.fingerprint import ROWS_VERSION
from tokpack.identity.hashing import digest
from tokpack.recipes.export import Export
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.registry import RECIPES
from tokpack.storage.folder import Folder


def verify_folder(folder: Folder) -> Provenance:
    """Return the provenance, or raise for the first file that is not as it says."""
    built = Built(folder, read_provenance(folder))
    try:
        _check_listing(built)
        for file in built.provenance["files"]:
            with built.intact(file):
                pass
        for split in built.provenance["splits"]:
            _check_figures(built, split)
            FORMATS[built.provenance["format"]].check_split(built, split)
        _check_recipe(built)
    except (LookupError, TypeError, AttributeError) as error:
        problem = f"is incomplete ({type(error).__name__}: {error})"
        raise built.failure(PROVENANCE, problem) from error
    return built.provenance


def _check_listing(built: Built) -> None:
    sizes, listed = built.folder.sizes(), listed_files(built.provenance)
    for path, file in listed.items():
        built.require(path in sizes, path, "is missing")
        size, expected = sizes[path], file["bytes"]
        built.require(size == expected, path, f"has {counted(size, 'byte')}, not {expected:,}")
    folders = {path.partition("/")[0] + "/" for path in listed}
    folders |= {"tokenizer/"} if built.provenance.get("tokenizer") else set()
    for path in sorted(sizes.keys() - listed.keys()):
        is_data = path.startswith(tuple(folders)) or FORMATS[built.provenance["format"]].owns(path)
        built.require(not is_data or "/." in path, path, f"is not listed in {PROVENANCE}")


def _check_figures(built: Built, name: str) -> None:
    split, first_row = built.provenance["splits"][name], 0
    for shard in split["shards"]:
        built.require(shard["first_row"] == first_row, shard["path"], "is listed out of order")
        first_row += shard["rows"]
    ledger = Ledger.from_dict(split["ledger"])
    adds_up = (
        ledger.as_dict() == split["ledger"]
        and ledger.rows == first_row
        and ledger.is_balanced
        and ledger.parts_balance
    )
    built.require(adds_up, PROVENANCE, f"has a ledger for {name} that does not add up")


def _check_recipe(built: Built) -> None:
    """The shards hold the fingerprint too, so it vouches for the recipe."""
    provenance, builder = built.provenance, built.provenance["builder"]
    # The first release did not record the template that a chat's fingerprint covers.
    if builder == "packed_chat" and not {"chat_template_sha256", "rows_version"} & set(provenance):
        return
    hashed = RECIPES.get(builder, Export).fingerprinted(provenance)
    problem = "holds a recipe that is not the one that was built"
    built.require(digest(hashed) == provenance["fingerprint"], PROVENANCE, problem)


def compare_units(recipe: Recipe, built: Built, sample: int | None) -> None:
    """Rebuild `sample` evenly spaced units, or with None all."""
    if correction := recipe.correction_since(built.provenance["fingerprint"]):
        raise TokpackError(
            f"{built.folder.label} is intact, but cannot be compared with its input: an earlier release "
            f"built it, and {correction}. Build it again."
        )
    recipe = recipe.on(Engine())
    units = recipe.units
    planned = {(unit.split, unit.index) for unit in units}
    for name, split in built.provenance["splits"].items():
        for shard in split["shards"]:
            if any((name, index) not in planned for index in recipe.file_format.units_in(shard)):
                raise _differs(built, shard["path"])
    if sample is not None and sample < len(units):
        units = [units[i] for i in np.linspace(0, len(units) - 1, sample).round().astype(int)]
    work = functools.partial(_compare_unit, recipe.for_workers(), built)
    with Engine().run(work, units, "Rebuilding", lambda _, tokens: tokens) as finished:
        list(finished)


def _compare_unit(recipe: Recipe, built: Built, unit: Unit) -> int:
    """Return how many tokens it rebuilt."""
    ledger = Ledger()
    split, rebuilt = built.provenance["splits"].get(unit.split), recipe.rows(unit, ledger)
    for shard in split["shards"] if split else []:
        if unit.index in recipe.file_format.units_in(shard):
            if not recipe.file_format.has_rows(built, unit.split, unit.index, rebuilt):
                raise _differs(built, shard["path"])
            return ledger.document_tokens
    if next(rebuilt, None) is not None:
        raise TokpackError(
            f"{built.folder.label} lacks the rows that the input gives for unit {unit.index} of "
            f"{unit.split}."
        )
    return ledger.document_tokens


def _differs(built: Built, path: str) -> TokpackError:
    is_old = built.provenance.get("rows_version", 1) < ROWS_VERSION
    since = " An earlier release built it, and some results have been corrected since." * is_old
    return TokpackError(
        f"{built.folder.label}/{path} differs from the rows that the given input makes. "
        f"Check that it is the same input; if so, build the dataset again.{since}"
    )
