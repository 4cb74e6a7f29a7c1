"""Compare a built folder with the rows that a recipe makes now."""

import functools

import numpy as np

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats.built_folder import Built
from tokpack.identity.fingerprint import ROWS_VERSION
from tokpack.recipes.recipe import Recipe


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
