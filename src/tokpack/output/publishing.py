"""Turn a recipe's finished units into a whole folder: its data files, provenance and card."""

from collections.abc import Iterator

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.engines.unit import Unit
from tokpack.formats.format import StagedUnit
from tokpack.formats.joining import Joiner
from tokpack.formats.provenance import (
    FORMAT_VERSION,
    PROVENANCE,
    ListedFile,
    Provenance,
    Split,
    describe_features,
)
from tokpack.identity.fingerprint import ROWS_VERSION, version_of
from tokpack.identity.hashing import sha256
from tokpack.output.card import CARD, make_card, read_card
from tokpack.output.command import command
from tokpack.output.options import OutputOptions
from tokpack.output.overwrite_check import check_room, check_sizes
from tokpack.output.recipe_file import recipe_text
from tokpack.output.staging import Receipt, Staging
from tokpack.recipes.files import RECIPE_FILE
from tokpack.recipes.recipe import Recipe
from tokpack.storage.folder import Folder

_LIBRARIES = ("tokpack", "datasets", "transformers", "tokenizers", "fastokens", "pyarrow", "numpy")


def publish(
    recipe: Recipe,
    staging: Staging,
    finished: Iterator[tuple[Unit, Receipt]],
    options: OutputOptions,
) -> Provenance:
    """`finished` gives every unit, in any order, as it is built."""
    folder, files = staging.folder, recipe.folder_files()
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
    for split, units in recipe.plan.items():
        joined = recipe.file_format.join(joiner, split, staged(units), recipe.shape)
        rowless = [unit for unit in units if not receipts[unit]["ledger"]["rows"]]
        splits[split] = Split(
            ledger=_total(units, receipts).as_dict(),
            ledger_of_rowless_units=_total(rowless, receipts).as_dict(),
            shards=joined.shards,
        )
        listed += joined.files
        moves |= joined.moves
    next(finished, None)  # The progress bar ends before any warning.
    _review(recipe, staging, receipts)
    for listed_split in splits.values():
        recipe.file_format.review(listed_split["shards"], recipe.shape)
    provenance = _provenance(recipe, listed, splits)
    if recipe.IS_BUILDER:
        # It is the user's to edit, and names local paths, so it is neither hashed nor pushed.
        provenance["recipe_file"] = RECIPE_FILE
        files[RECIPE_FILE] = recipe_text(recipe, folder).encode()
    for path, data in {**files, CARD: card_for(folder, provenance, options)}.items():
        folder.write(staging.waiting(path), data)
    folder.write_json(staging.waiting(PROVENANCE), provenance)
    check_room(folder, recipe, owns_card=True, is_shared=True)  # Hours may have passed.
    staging.publish(moves)
    check_sizes(folder, provenance)  # On an object store, no lock keeps other machines out.
    return provenance


def card_for(folder: Folder, provenance: Provenance, options: OutputOptions) -> bytes:
    return make_card(provenance, options.license, options.description, read_card(folder)).encode()


def _provenance(recipe: Recipe, files: list[ListedFile], splits: dict[str, Split]) -> Provenance:
    words, python_only = command(recipe)
    return {
        "format_version": FORMAT_VERSION,
        "format": recipe.format,
        "fingerprint": recipe.identity.fingerprint,
        "sources_fingerprint": recipe.identity.stamp,
        "rows_version": ROWS_VERSION,
        **recipe.record,  # type: ignore[typeddict-item]
        "processed_columns": recipe.processed_columns(),
        "command": words,
        "python_only": python_only,
        "versions": {library: version_of(library) for library in _LIBRARIES},
        "features": describe_features(recipe.shape.schema),
        "id_limit": recipe.shape.id_limit,
        "row_group_rows": recipe.shape.group_rows,
        "files": files,
        "splits": splits,
    }


def _review(recipe: Recipe, staging: Staging, receipts: dict[Unit, Receipt]) -> None:
    recipe.inputs.check_unchanged()
    total = _total(recipe.units, receipts)
    try:
        if not total.rows:
            why = recipe.inputs.losses(total) or "the input holds no documents"
            raise TokpackError(f"The build gave no rows: {why}.")
        for split, units in recipe.plan.items():
            recipe.review(split, _total(units, receipts))
    except TokpackError:
        # These units can never be published, and would stand in the way of a mended recipe.
        staging.folder.remove(staging.root)
        raise


def _total(units: list[Unit], receipts: dict[Unit, Receipt]) -> Ledger:
    return Ledger.total(Ledger.from_receipt(receipts[unit]) for unit in units)
