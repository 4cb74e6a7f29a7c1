"""Compare a built folder with the rows that a recipe makes now."""

import functools
from typing import Any

import numpy as np

from tokpack.core.errors import TokpackError, named
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.engines.unit import Unit
from tokpack.formats.built_folder import Built
from tokpack.formats.format import Format
from tokpack.identity.fingerprint import DECONTAMINATED_BY, ROWS_VERSION
from tokpack.planning.content import OnRows
from tokpack.planning.glued_rule import GLUED_RULE
from tokpack.planning.plan import RowMaker, make_plan
from tokpack.planning.resolved import Resolved
from tokpack.processors.reduce_vocab import ReduceVocab
from tokpack.recipes.documents import INHERITED, DocumentRecipe
from tokpack.tokenizing.vocab_map import VocabMap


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
    compare = functools.partial(compare_unit, plan.maker, format, built)

    def work(unit: Unit) -> int:
        compare(unit, ledger := Ledger(), None)
        return ledger.document_tokens

    with Engine().run(work, units, "Rebuilding", lambda _, tokens: tokens) as finished:
        list(finished)


def correction_since(resolved: Resolved, fingerprint: str) -> str | None:
    """If an earlier release gave this recipe that fingerprint, why its rows differ now."""
    record, recipe, options = resolved.record, resolved.recipe, resolved.record["recipe"]
    earlier: list[tuple[str, dict[str, Any]]] = []
    if DECONTAMINATED_BY in record:
        then = f"{named('decontaminate')} went by tokens then. That rule was corrected to words"
        earlier.append((then, {DECONTAMINATED_BY: None}))
        then = f"{named('decontaminate')} missed quotations in markup and JSON then. That rule was corrected"
        earlier.append((then, {DECONTAMINATED_BY: GLUED_RULE.name}))
    if "chat_template_sha256" in record and options.get("packing") == "best_fit":
        then = f"joined its chats, as {named('packing', 'concat')} still does"
        earlier.append((then, {"recipe": options | {"packing": "concat"}}))
    if isinstance(recipe, DocumentRecipe) and recipe.mixing.after:
        own = {k: v for k, v in options.items() if k in recipe.given or k not in INHERITED}
        rule = record.get(DECONTAMINATED_BY) if "decontaminate" in own else None
        earlier.append(
            ("a stage inherited no option then", {"recipe": own, DECONTAMINATED_BY: rule})
        )
    for then, changes in earlier:
        changed = recipe.fingerprinted(record | changes)
        if changed != recipe.fingerprinted(record) and digest(changed).startswith(fingerprint):
            return then
    return None


def compare_unit(
    maker: RowMaker, format: Format, built: Built, unit: Unit, ledger: Ledger, on_rows: OnRows
) -> None:
    """Make a unit's rows again, and raise if the folder has others."""
    split, rebuilt = built.provenance["splits"].get(unit.split), maker.rows(unit, ledger, on_rows)
    for shard in split["shards"] if split else []:
        if unit.index in format.units_in(shard):
            if not format.has_rows(built, unit.split, unit.index, rebuilt):
                raise _differs(built, shard["path"])
            return
    if next(rebuilt, None) is not None:
        raise TokpackError(
            f"{built.folder.label} lacks the rows that the input gives for unit {unit.index} of "
            f"{unit.split}."
        )


def _differs(built: Built, path: str) -> TokpackError:
    is_old = built.provenance.get("rows_version", 1) < ROWS_VERSION
    since = " An earlier release built it, and some results have been corrected since." * is_old
    return TokpackError(
        f"{built.folder.label}/{path} differs from the rows that the given input makes. "
        f"Check that it is the same input; if so, build the dataset again.{since}"
    )


def stored_reducers(built: Built) -> list[ReduceVocab]:
    """The one processor that changes `input_ids`, and so must run again."""
    folder, provenance = built.folder, built.provenance
    steps = [
        p["settings"] for p in provenance["recipe"]["processors"] if p["name"] == "ReduceVocab"
    ]
    return [
        ReduceVocab(
            VocabMap.load(folder.url, folder.storage_options),
            ["input_ids"],
            step["missing"],
            step.get("unk_id"),
        )
        for step in steps
        if "input_ids" in step["columns"]
    ]
