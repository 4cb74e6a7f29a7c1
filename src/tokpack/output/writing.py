"""Run a recipe into an output folder: build the missing units, then publish them all at once."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, compress
from pathlib import Path
from typing import Any

from tokpack.core.errors import TokpackError, counted, log, named, refuse, worded
from tokpack.core.ledger import Ledger
from tokpack.engines.local import exit_if_rerunning_script
from tokpack.engines.unit import Unit
from tokpack.formats.provenance import PROVENANCE, Provenance, read_provenance
from tokpack.identity.fingerprint import ROWS_VERSION
from tokpack.output.card import CARD
from tokpack.output.locking import locked
from tokpack.output.options import OutputOptions
from tokpack.output.overwrite_check import check_same, claim
from tokpack.output.publishing import card_for, publish
from tokpack.output.staging import STAGING, Receipt, Staging
from tokpack.recipes.recipe import Recipe
from tokpack.storage.folder import Folder


def write_folder(recipe: Recipe, options: OutputOptions) -> Provenance | None:
    """Return the provenance, which one rank of several does not have."""
    exit_if_rerunning_script()
    recipe = recipe.on(options, shares_plan=True)
    _ = recipe.shape  # A mistake in the processors is refused before anything is made.
    folder = Folder.at(options.out, options.storage_options)
    if not recipe.identity.fingerprint.startswith(options.fingerprint or ""):
        if correction := recipe.correction_since(str(options.fingerprint)):
            refuse(
                f"An earlier release built the rows with this fingerprint, and {correction}. Leave "
                f"out {named('fingerprint')} to build the corrected rows.",
                "fingerprint",
            )
        raise TokpackError(
            f"This is not the recipe with the fingerprint {options.fingerprint}: a file's name or "
            "size, the tokenizer, the script or an option differs. Compare them with that "
            f"dataset's {PROVENANCE}, or leave out {named('fingerprint')} to build other rows."
        )
    if folder.is_local and Path(folder.url).resolve() in recipe.stage_folders:
        problem = f"{folder.label} holds an earlier stage. Set {named('out')} to another folder."
        refuse(problem, "out")
    with folder.writing("Fix that and run the same command again: finished units are kept."):
        # A finished folder needs no lock, so it may be read-only.
        if not options.overwrite and folder.exists(PROVENANCE) and not folder.exists(STAGING):
            provenance = read_provenance(folder)
            check_same(folder, provenance, recipe)
            return _keep(folder, provenance, options)
        with locked(folder, options.rank is not None) as let_ranks_in:
            return _write(recipe, Staging(folder, recipe.identity), options, let_ranks_in)


def _write(
    recipe: Recipe, staging: Staging, options: OutputOptions, let_ranks_in: Callable[[], None]
) -> Provenance | None:
    if provenance := claim(staging, recipe, options.overwrite):
        return _keep(staging.folder, provenance, options)
    let_ranks_in()
    if options.rank is not None:
        with _finished_units(recipe, staging, options) as units:
            built = len(list(units))
        log.info(
            "This rank has built its %s. When all ranks have, run without a rank.",
            counted(built, "unit"),
        )
        return None
    try:
        with _finished_units(recipe, staging, options) as units:
            return publish(recipe, staging, units, options)
    except TokpackError:
        staging.discard_if_idle()
        raise


def _keep(folder: Folder, provenance: Provenance, options: OutputOptions) -> Provenance:
    log.info("%s already holds these rows.", folder.label)
    if provenance.get("rows_version", 1) < ROWS_VERSION:
        remedy = worded(named("overwrite", True))
        log.info("An earlier release built them. %s applies the corrections made since.", remedy)
    if options.license or options.description or not folder.exists(CARD):
        folder.write(CARD, card_for(folder, provenance, options))
    return provenance


@contextmanager
def _finished_units(
    recipe: Recipe, staging: Staging, options: OutputOptions
) -> Iterator[Iterator[tuple[Unit, Receipt]]]:
    """Those of earlier runs, and then the missing ones as they are built."""
    recipe.warm_up()
    _ = recipe.places  # Once, for all the workers.
    units = recipe.units[options.share]
    receipts = _of_this_input(recipe, staging.receipts(units))
    if receipts:
        log.info("Resuming: %d of %s finished.", len(receipts), counted(len(units), "unit"))
    missing = [unit for unit in units if unit not in receipts]
    work = functools.partial(_build_unit, recipe.for_workers(), staging)
    with options.run(work, missing, "Building", _tokens_in) as built:
        yield chain(receipts.items(), built)


def _of_this_input(recipe: Recipe, receipts: dict[Unit, Receipt]) -> dict[Unit, Receipt]:
    """A file can be replaced by one of the same size and time, which the stamp does not show."""

    def is_current(unit: Unit) -> bool:
        if receipts[unit].get("places") == recipe.places:
            return True
        checksum = receipts[unit].get("input_checksum")
        return checksum is not None and checksum == recipe.input_checksum(unit)

    with ThreadPoolExecutor(8) as pool:
        kept = {unit: receipts[unit] for unit in compress(receipts, pool.map(is_current, receipts))}
    if lost := len(receipts) - len(kept):
        log.info("The input has been written or copied: building %s again.", counted(lost, "unit"))
    return kept


def _tokens_in(unit: Unit, receipt: Receipt) -> int:
    return Ledger.from_dict(receipt["ledger"]).document_tokens


def _build_unit(recipe: Recipe, staging: Staging, unit: Unit) -> Receipt:
    ledger, format = Ledger(), recipe.file_format
    # Taken first, so that it never vouches for rows of a file that was replaced meanwhile.
    read = {"places": recipe.places, "input_checksum": recipe.input_checksum(unit)}

    def footer() -> dict[str, Any]:
        origin = {
            "fingerprint": recipe.identity.fingerprint,
            "split": unit.split,
            "unit": unit.index,
        }
        return origin | {"ledger": ledger.as_dict()}

    # The units of other formats are hashed once they are joined.
    with staging.folder.create(staging.path(unit), hashed=format.holds_rows) as file:
        rows = recipe.rows(unit, ledger, as_packed=not format.holds_rows)
        hashes = format.write_unit(rows, recipe.shape, footer, file)
    recipe.check_written(unit, staging.folder, staging.path(unit))
    receipt = {**file.describe(), **hashes, **ledger.as_receipt()}
    staging.mark_done(unit, receipt | read)
    return receipt
