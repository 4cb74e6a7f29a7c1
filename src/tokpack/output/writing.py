"""Run a job into an output folder: build the missing units, then publish them all at once."""

import functools
from collections.abc import Mapping
from typing import Any

from tokpack._errors import TokpackError, first_line, log
from tokpack._hashing import digest, sha256
from tokpack._ledger import Ledger
from tokpack._progress import with_progress
from tokpack._workers import available_cores, run_locally
from tokpack.output.card import CARD, make_card
from tokpack.output.claiming import claim
from tokpack.output.folder import Folder
from tokpack.output.job import Job
from tokpack.output.options import OutputOptions
from tokpack.output.provenance import (
    FORMAT_VERSION,
    PROVENANCE,
    describe_features,
    library_versions,
)
from tokpack.output.shards import row_group_rows, write_shard
from tokpack.output.staging import Staging
from tokpack.sources.unit import Unit

Receipts = Mapping[Unit, Mapping[str, Any]]


def write_folder(job: Job, options: OutputOptions) -> dict[str, Any]:
    folder = Folder.at(options.out, options.storage_options)
    staging = Staging(folder, digest([job.fingerprint, job.stamp])[:16])
    try:
        provenance = claim(staging, job, ["data", *job.files()], options.overwrite)
        if provenance is None:
            return _publish(job, staging, _build_missing(job, staging, options), options)
        log.info("%s already holds these rows.", folder.label)
        if options.license or options.description or not folder.exists(CARD):
            folder.write(CARD, _card(folder, provenance, options))
        return provenance
    except OSError as error:
        raise TokpackError(
            f"Cannot write to {folder.label}: {first_line(error)}. "
            "Mend that and run the same command again: finished units are kept."
        ) from error
    except TokpackError:
        staging.discard_if_idle()
        raise


def _build_missing(job: Job, staging: Staging, options: OutputOptions) -> Receipts:
    units = [unit for split in job.plan.values() for unit in split]
    receipts = staging.receipts(units)
    if receipts:
        log.info("Resuming: %d of %d units are finished.", len(receipts), len(units))
    missing = [unit for unit in units if unit not in receipts]
    job.warm_up()
    work = functools.partial(_build_unit, job, staging)
    with run_locally(work, missing, options.workers or available_cores()) as finished:
        return receipts | dict(with_progress(finished, missing, "Building"))


def _build_unit(job: Job, staging: Staging, unit: Unit) -> dict[str, Any]:
    ledger = Ledger()
    with staging.folder.create(staging.part(unit)) as file:
        hashes = write_shard(job, job.rows(unit, ledger), ledger, file)
    receipt = {**file.describe(), **hashes, "ledger": ledger.as_dict()}
    staging.sign_off(unit, receipt)
    return receipt | {"examples": ledger.examples}


def _publish(
    job: Job, staging: Staging, receipts: Receipts, options: OutputOptions
) -> dict[str, Any]:
    job.check_unchanged()
    folder, splits, parts = staging.folder, {}, {}
    ledgers = {split: _total(units, receipts) for split, units in job.plan.items()}
    if not any(ledger.rows for ledger in ledgers.values()):
        folder.remove(staging.root)
        why = "; ".join(Ledger.total(ledgers.values()).losses()) or "the input holds no documents"
        raise TokpackError(f"The build gave no rows: {why}.")
    for split, ledger in ledgers.items():
        job.review(split, ledger)
        filled = [unit for unit in job.plan[split] if receipts[unit]["ledger"]["rows"]]
        shards, first_row = [], 0
        for number, unit in enumerate(filled):
            receipt = {k: v for k, v in receipts[unit].items() if k not in ("ledger", "examples")}
            path = f"data/{split}-{number:05d}-of-{len(filled):05d}.parquet"
            rows = receipts[unit]["ledger"]["rows"]
            shards.append(
                {"path": path, "unit": unit.index, "first_row": first_row, "rows": rows} | receipt
            )
            parts[staging.part(unit)] = path
            first_row += rows
        # With these and the shards' footers, the split's ledger can be added up again.
        rowless = _total(
            sorted(set(job.plan[split]) - set(filled), key=lambda u: u.index), receipts
        )
        splits[split] = {
            "ledger": ledger.as_dict(),
            "ledger_of_rowless_units": rowless.as_dict(),
            "shards": shards,
        }

    files = job.files()
    provenance = {
        "format_version": FORMAT_VERSION,
        "format": "parquet",
        "fingerprint": job.fingerprint,
        "sources_fingerprint": job.stamp,
        **job.describe(),
        "versions": library_versions(),
        "features": describe_features(job.schema),
        "row_group_rows": row_group_rows(job),
        "files": [{"path": p, "bytes": len(d), "sha256": sha256(d)} for p, d in files.items()],
        "splits": splits,
    }
    for path, data in {**files, CARD: _card(folder, provenance, options)}.items():
        folder.write(staging.waiting(path), data)
    folder.write_json(staging.waiting(PROVENANCE), provenance)
    staging.publish(parts)
    return provenance


def _total(units: list[Unit], receipts: Receipts) -> Ledger:
    ledgers = [Ledger.from_dict(receipts[unit]["ledger"]) for unit in units]
    for unit, ledger in zip(units, ledgers, strict=True):
        ledger.examples = receipts[unit].get("examples", {})
    return Ledger.total(ledgers)


def _card(folder: Folder, provenance: Mapping[str, Any], options: OutputOptions) -> bytes:
    existing = folder.read(CARD).decode("utf-8-sig", "replace") if folder.exists(CARD) else ""
    return make_card(provenance, options.license, options.description, existing).encode()
