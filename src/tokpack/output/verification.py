"""Check a folder against its provenance."""

from collections import deque

from tokpack.core.errors import counted
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.formats import FORMATS
from tokpack.formats.built_folder import Built
from tokpack.formats.manifest import MANIFEST, Manifests, check_listed
from tokpack.formats.provenance import PROVENANCE, Provenance, listed_files, read_provenance
from tokpack.recipes.export import Export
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
        if MANIFEST in built.provenance:
            check_listed(built)
            deque(Manifests.of(built), maxlen=0)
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
    """Check the recipe against the fingerprint, which the shards hold too."""
    provenance, builder = built.provenance, built.provenance["builder"]
    # The first release did not record the template that a chat's fingerprint covers.
    if builder == "packed_chat" and not {"chat_template_sha256", "rows_version"} & set(provenance):
        return
    hashed = RECIPES.get(builder, Export).fingerprinted(provenance)
    problem = "holds a recipe that is not the one that was built"
    built.require(digest(hashed) == provenance["fingerprint"], PROVENANCE, problem)
