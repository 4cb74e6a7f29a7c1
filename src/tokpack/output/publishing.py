"""Turn a recipe's finished units into a whole folder: its data files, provenance and card."""

from collections.abc import Iterator
from typing import cast

from tokpack.core.errors import TokpackError
from tokpack.core.hashing import sha256
from tokpack.core.ledger import Ledger
from tokpack.engines.unit import Unit
from tokpack.formats.format import StagedUnit
from tokpack.formats.joining import Joiner
from tokpack.formats.manifest import MANIFEST, manifest_path
from tokpack.formats.provenance import (
    FORMAT_VERSION,
    PROVENANCE,
    ListedFile,
    Provenance,
    Split,
    describe_features,
)
from tokpack.identity.fingerprint import ROWS_VERSION, version_of
from tokpack.output.card import CARD, make_card, read_card
from tokpack.output.command import command
from tokpack.output.options import OutputOptions
from tokpack.output.overwrite_check import check_room, check_sizes
from tokpack.output.recipe_file import recipe_text
from tokpack.output.staging import Receipt, Staging
from tokpack.planning.plan import Plan
from tokpack.processors.processor import changed_schema, column_types
from tokpack.recipes.files import RECIPE_FILE
from tokpack.storage.folder import Folder

_LIBRARIES = ("tokpack", "datasets", "transformers", "tokenizers", "fastokens", "pyarrow", "numpy")


def publish(
    plan: Plan,
    staging: Staging,
    finished: Iterator[tuple[Unit, Receipt]],
    options: OutputOptions,
) -> Provenance:
    """Publish the folder. `finished` gives every unit, in any order, as it is built."""
    resolved, spec = plan.resolved, plan.maker.spec
    folder, files, format = staging.folder, resolved.folder_files(), resolved.recipe.file_format
    receipts: dict[Unit, Receipt] = {}

    def staged(units: list[Unit]) -> Iterator[StagedUnit]:
        for unit in units:
            while unit not in receipts:
                receipts.update([next(finished)])
            staging.check_present(unit, receipts[unit])
            if receipts[unit]["ledger"]["rows"]:
                yield StagedUnit(unit.index, staging.path(unit), receipts[unit])

    listed = [
        ListedFile(path=path, bytes=len(data), sha256=sha256(data)) for path, data in files.items()
    ]
    splits, moves, joiner = {}, dict[str, str](), Joiner(folder, staging.root)
    for split, units in plan.units.items():
        joined = format.join(joiner, split, staged(units), spec)
        rowless = [unit for unit in units if not receipts[unit]["ledger"]["rows"]]
        splits[split] = Split(
            ledger=_total(units, receipts).as_dict(),
            ledger_of_rowless_units=_total(rowless, receipts).as_dict(),
            shards=joined.shards,
        )
        listed += joined.files
        moves |= joined.moves
    for unit in plan.all_units:
        if (manifest := receipts[unit].get(MANIFEST)) and manifest["rows"]:
            moves[staging.manifest(unit)] = path = manifest_path(unit.split, unit.index)
            figures = {name: manifest[name] for name in ("bytes", "sha256", "rows", "pieces")}
            listed.append(cast(ListedFile, {"path": path, "split": unit.split} | figures))
    next(finished, None)  # The progress bar ends before any warning.
    _review(plan, staging, receipts)
    for listed_split in splits.values():
        format.review(listed_split["shards"], spec)
    provenance = _provenance(plan, listed, splits)
    if resolved.recipe.IS_BUILDER:
        # It is the user's to edit, and names local paths, so it is neither hashed nor pushed.
        provenance["recipe_file"] = RECIPE_FILE
        files[RECIPE_FILE] = recipe_text(resolved, folder).encode()
    for path, data in {**files, CARD: card_for(folder, provenance, options)}.items():
        folder.write(staging.waiting(path), data)
    folder.write_json(staging.waiting(PROVENANCE), provenance)
    check_room(folder, resolved, owns_card=True, is_shared=True)  # Hours may have passed.
    staging.publish(moves)
    check_sizes(folder, provenance)  # On an object store, no lock keeps other machines out.
    return provenance


def card_for(folder: Folder, provenance: Provenance, options: OutputOptions) -> bytes:
    return make_card(provenance, options.license, options.description, read_card(folder)).encode()


def _provenance(plan: Plan, files: list[ListedFile], splits: dict[str, Split]) -> Provenance:
    resolved, spec = plan.resolved, plan.maker.spec
    words, python_only = command(resolved)
    return {
        "format_version": FORMAT_VERSION,
        "format": resolved.recipe.format,
        "fingerprint": resolved.identity.fingerprint,
        "sources_fingerprint": resolved.identity.input_version,
        "rows_version": ROWS_VERSION,
        **resolved.record,  # type: ignore[typeddict-item]
        "processed_columns": _processed_columns(plan),
        "command": words,
        "python_only": python_only,
        "versions": {library: version_of(library) for library in _LIBRARIES},
        "features": describe_features(spec.schema),
        "id_limit": spec.id_limit,
        "row_group_rows": spec.group_rows,
        "files": files,
        "splits": splits,
    }


def _processed_columns(plan: Plan) -> list[str]:
    """The columns that the user's processors add or change."""
    content, names = plan.resolved.content, set[str]()
    schema = content.schema
    for number, step in enumerate(plan.maker.steps):
        if number >= len(content.steps):
            names |= column_types(step, schema).keys()
        schema = changed_schema(step, schema)
    return sorted(names)


def _review(plan: Plan, staging: Staging, receipts: dict[Unit, Receipt]) -> None:
    sources = plan.resolved.content.sources
    sources.check_unchanged()
    total = _total(plan.all_units, receipts)
    try:
        if not total.rows:
            why = sources.losses(total) or "the input holds no documents"
            raise TokpackError(f"The build gave no rows: {why}.")
        for split, units in plan.units.items():
            plan.resolved.review(split, _total(units, receipts))
    except TokpackError:
        # These units can never be published, and would stand in the way of a corrected recipe.
        staging.folder.remove(staging.root)
        raise


def _total(units: list[Unit], receipts: dict[Unit, Receipt]) -> Ledger:
    return Ledger.total(Ledger.from_receipt(receipts[unit]) for unit in units)
