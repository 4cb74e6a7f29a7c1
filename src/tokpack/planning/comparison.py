"""Compare a built folder with the rows that a recipe makes now."""

import functools

import numpy as np

from tokpack.core.errors import TokpackError, named
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats.built_folder import Built
from tokpack.formats.format import Format
from tokpack.identity.fingerprint import DECONTAMINATED_BY, ROWS_VERSION
from tokpack.mixing.decontamination.glued_rule import GLUED_RULE
from tokpack.planning.plan import RowMaker, make_plan
from tokpack.planning.resolved import Resolved


def compare_units(resolved: Resolved, built: Built, sample: int | None) -> None:
    """Rebuild `sample` evenly spaced units, or with None all."""
    if correction := correction_since(resolved, built.provenance["fingerprint"]):
        raise TokpackError(
            f"{built.folder.label} is intact, but cannot be compared with its input: an earlier release "
            f"built it, and {correction}. Build it again."
        )
    plan, format = make_plan(resolved, Engine()), resolved.recipe.file_format
    units = plan.all_units
    planned = {(unit.split, unit.index) for unit in units}
    for name, split in built.provenance["splits"].items():
        for shard in split["shards"]:
            if any((name, index) not in planned for index in format.units_in(shard)):
                raise _differs(built, shard["path"])
    if sample is not None and sample < len(units):
        units = [units[i] for i in np.linspace(0, len(units) - 1, sample).round().astype(int)]
    work = functools.partial(_compare_unit, plan.maker, format, built)
    with Engine().run(work, units, "Rebuilding", lambda _, tokens: tokens) as finished:
        list(finished)


def correction_since(resolved: Resolved, fingerprint: str) -> str | None:
    """If an earlier release gave this recipe that fingerprint, why its rows differ now."""
    corrections = {
        None: "went by tokens then. That rule was corrected to words",
        GLUED_RULE.name: "missed quotations in markup and JSON then. That rule was corrected",
    }
    for rule, correction in corrections.items() if DECONTAMINATED_BY in resolved.record else ():
        record = resolved.record | {DECONTAMINATED_BY: rule}
        if digest(resolved.recipe.fingerprinted(record)).startswith(fingerprint):
            return f"{named('decontaminate')} {correction}"
    return None


def _compare_unit(maker: RowMaker, format: Format, built: Built, unit: Unit) -> int:
    """Raise if the unit's rows differ, or else return how many tokens were rebuilt."""
    ledger = Ledger()
    split, rebuilt = built.provenance["splits"].get(unit.split), maker.rows(unit, ledger)
    for shard in split["shards"] if split else []:
        if unit.index in format.units_in(shard):
            if not format.has_rows(built, unit.split, unit.index, rebuilt):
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
