"""Run a recipe into an output folder: build the missing units, then publish them all at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any

from tokpack.core.errors import TokpackError, counted, log, named, refuse
from tokpack.core.ledger import Ledger
from tokpack.engines.local import exit_if_rerunning_script
from tokpack.engines.unit import Unit
from tokpack.formats.format import Format
from tokpack.formats.manifest import MANIFEST, ManifestWriter
from tokpack.formats.provenance import PROVENANCE, Provenance, read_provenance
from tokpack.identity.fingerprint import ROWS_VERSION
from tokpack.output.card import CARD
from tokpack.output.locking import locked
from tokpack.output.options import OutputOptions
from tokpack.output.overwrite_check import check_same, claim
from tokpack.output.publishing import card_for, publish
from tokpack.output.staging import STAGING, Receipt, Staging
from tokpack.planning.comparison import correction_since
from tokpack.planning.plan import Plan, RowMaker, make_plan
from tokpack.planning.resolved import Resolved
from tokpack.storage.folder import Folder


def write_folder(resolved: Resolved, options: OutputOptions) -> Provenance | None:
    """Build the folder, and return its provenance, which one rank of several does not have."""
    exit_if_rerunning_script()
    folder = Folder.at(options.out, options.storage_options)
    _check_fingerprint(resolved, options.fingerprint or "")
    if _real(folder.url) in map(_real, resolved.content.stage_folders):
        problem = f"{folder.label} holds an earlier stage. Set {named('out')} to another folder."
        refuse(problem, "out")
    with folder.writing("Fix that and run the same command again: finished units are kept."):
        # A finished folder needs no lock, so it may be read-only.
        if not options.overwrite and folder.exists(PROVENANCE) and not folder.exists(STAGING):
            provenance = read_provenance(folder)
            check_same(folder, provenance, resolved)
            return _keep(folder, provenance, options)
        with locked(folder, options.rank is not None) as let_ranks_in:
            return _write(resolved, Staging(folder, resolved.identity), options, let_ranks_in)


def _real(url: str) -> str | Path:
    return url if "://" in url else Path(url).resolve()


def _check_fingerprint(resolved: Resolved, wanted: str) -> None:
    if resolved.identity.fingerprint.startswith(wanted):
        return
    if correction := correction_since(resolved, wanted):
        refuse(
            f"An earlier release built the rows with this fingerprint, and {correction}. Leave "
            f"out {named('fingerprint')} to build the corrected rows.",
            "fingerprint",
        )
    raise TokpackError(
        f"This is not the recipe with the fingerprint {wanted}: a file's name or size, the "
        "tokenizer, the script or an option differs. Compare them with that dataset's "
        f"{PROVENANCE}, or leave out {named('fingerprint')} to build other rows."
    )


def _write(
    resolved: Resolved, staging: Staging, options: OutputOptions, let_ranks_in: Callable[[], None]
) -> Provenance | None:
    if provenance := claim(staging, resolved, options.overwrite):
        return _keep(staging.folder, provenance, options)
    let_ranks_in()
    try:
        plan = make_plan(resolved, options, for_folder=True)
        with _finished_units(plan, staging, options) as units:
            if options.rank is None:
                return publish(plan, staging, units, options)
            built = counted(len(list(units)), "unit")
    except TokpackError:
        if options.rank is None:  # Other ranks may be about to write there.
            staging.discard_if_idle()
        raise
    log.info("This rank has built its %s. When all ranks have, run without a rank.", built)
    return None


def _keep(folder: Folder, provenance: Provenance, options: OutputOptions) -> Provenance:
    log.info("%s already holds these rows.", folder.label)
    if provenance.get("rows_version", 1) < ROWS_VERSION:
        remedy = named("overwrite", True)
        log.info("An earlier release built them. %s applies the corrections made since.", remedy)
    if options.license or options.description or not folder.exists(CARD):
        folder.write(CARD, card_for(folder, provenance, options))
    return provenance


@dataclass(frozen=True)
class _UnitWriter:
    """Builds one unit into the staging folder. It is all that a worker gets beside its unit."""

    maker: RowMaker
    format: Format
    staging: Staging
    local_version: str
    has_checksums: bool  # They cannot cover the files that a user's code reads by itself.
    has_manifests: bool

    def __call__(self, unit: Unit) -> Receipt:
        ledger, format, staging = Ledger(), self.format, self.staging
        # Taken first, so that a file which is replaced meanwhile shows as changed.
        read = {"local_version": self.local_version, "input_checksum": self._checksum(unit)}

        def footer() -> dict[str, Any]:
            origin = {"split": unit.split, "unit": unit.index, "ledger": ledger.as_dict()}
            return {"fingerprint": staging.identity.fingerprint} | origin

        # Other formats have no processors, and their units are hashed once they are joined.
        rows = self.maker.rows if format.holds_rows else self.maker.packed_rows
        with ExitStack() as files:
            manifest = None
            if self.has_manifests:
                manifest = ManifestWriter(
                    files.enter_context(staging.folder.create(staging.manifest(unit)))
                )
            file = files.enter_context(staging.folder.create(staging.path(unit), format.holds_rows))
            tables = rows(unit, ledger, manifest.add if manifest else None)
            hashes = format.write_unit(tables, self.maker.spec, footer, file)
            of_manifest = {MANIFEST: manifest.finish()} if manifest else {}
        self.maker.reader.check_written(unit, staging.folder, staging.path(unit))
        receipt = {**file.describe(), **hashes, **of_manifest, **ledger.as_receipt()}
        staging.mark_done(unit, receipt | read)
        return receipt

    def is_current(self, unit: Unit, receipt: Receipt) -> bool:
        """Whether the unit's input is as it was. A replaced file may have the same size and time."""
        if self.has_manifests != (MANIFEST in receipt):
            return False
        if receipt.get("local_version") == self.local_version:
            return True
        checksum = receipt["input_checksum"]
        return checksum is not None and checksum == self._checksum(unit)

    def _checksum(self, unit: Unit) -> str | None:
        return self.maker.reader.checksum(unit) if self.has_checksums else None


@contextmanager
def _finished_units(
    plan: Plan, staging: Staging, options: OutputOptions
) -> Iterator[Iterator[tuple[Unit, Receipt]]]:
    """Give the units that earlier runs finished, and then the missing ones as they are built."""
    resolved, units = plan.resolved, plan.all_units[options.share]
    format, has_checksums = resolved.recipe.file_format, not resolved.names_files
    writer = _UnitWriter(
        plan.maker,
        format,
        staging,
        resolved.local_version,
        has_checksums,
        MANIFEST in resolved.record,
    )
    found = staging.receipts(units)
    with ThreadPoolExecutor(8) as pool:
        receipts = dict(compress(found.items(), pool.map(writer.is_current, found, found.values())))
    if lost := len(found) - len(receipts):
        log.info("The input has been written or copied: building %s again.", counted(lost, "unit"))
    if receipts:
        log.info("Resuming: %d of %s finished.", len(receipts), counted(len(units), "unit"))
    missing = [unit for unit in units if unit not in receipts]
    with options.run(writer, missing, "Building", _tokens_in) as built:
        yield chain(receipts.items(), built)


def _tokens_in(unit: Unit, receipt: Receipt) -> int:
    return Ledger.from_dict(receipt["ledger"]).document_tokens
