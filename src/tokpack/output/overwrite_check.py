"""Decide whether a recipe may write to a folder, so that no two builds mix and no file is lost."""

from fnmatch import fnmatchcase
from pathlib import Path

from tokpack.core.errors import TokpackError, named, warn
from tokpack.formats.manifest import MANIFEST, MANIFEST_FOLDER
from tokpack.formats.provenance import PROVENANCE, Provenance, listed_files, read_provenance
from tokpack.output.card import CARD
from tokpack.output.staging import STAGING, Staging, refuse_foreign
from tokpack.planning.comparison import correction_since
from tokpack.planning.resolved import Resolved
from tokpack.recipes.files import RECIPE_FILE
from tokpack.storage.folder import Folder


def claim(staging: Staging, resolved: Resolved, overwrite: bool) -> Provenance | None:
    """Make the folder ready for this build, or return its provenance if it has these rows already."""
    folder = staging.folder
    was_begun = bool(folder.sizes(STAGING))
    if was_begun:
        staging.rollback()
    if not overwrite and folder.exists(PROVENANCE):
        previous = read_provenance(folder)
        check_same(folder, previous, resolved)
        folder.remove(staging.root)
        staging.discard_if_idle()
        return previous

    check_room(folder, resolved, owns_card=was_begun, is_shared=overwrite)
    for root in staging.other_builds():
        if not overwrite:
            raise TokpackError(
                f"{folder.label} holds an unfinished build of another recipe, or of input that "
                f"has changed since. {_remedy()}"
            )
        folder.remove(root)
    return None


def check_room(folder: Folder, resolved: Resolved, *, owns_card: bool, is_shared: bool) -> None:
    """Refuse others' files. In a folder that `is_shared`, only those where the recipe's own go."""
    names = [*resolved.recipe.file_format.names(resolved.content.splits), *resolved.folder_files()]
    names += [MANIFEST_FOLDER] * (MANIFEST in resolved.record)
    if "" in (sizes := folder.sizes()):
        raise folder.is_a_file_error()
    previous = read_provenance(folder) if PROVENANCE in sizes else None
    own = {PROVENANCE, *listed_files(previous)} if previous else set()
    if previous or owns_card:
        own.add(CARD)
    if previous and "recipe_file" in previous:
        own.add(RECIPE_FILE)
    tops = {name.partition("/")[0] for name in [CARD, RECIPE_FILE, *names, *own]}
    refuse_foreign(
        folder,
        (
            name
            for name in sizes.keys() - own
            if any(fnmatchcase(name.partition("/")[0], top) for top in tops)
            or not (is_shared or name.startswith("."))
        ),
    )


def check_same(folder: Folder, previous: Provenance, resolved: Resolved) -> None:
    if previous["fingerprint"] != resolved.identity.fingerprint:
        if correction := correction_since(resolved, previous["fingerprint"]):
            raise TokpackError(
                f"An earlier release built {folder.label}, and {correction}. {_remedy()}"
            )
        before, now = previous["recipe"], resolved.record["recipe"]
        changed = [name for name in now if name in before and before[name] != now[name]]
        what = ", ".join(map(named, changed)) or "the builder, its code, the tokenizer or the input"
        raise TokpackError(
            f"{folder.label} holds another recipe: it differs in {what}. {_remedy()}"
        )
    if previous["sources_fingerprint"] != resolved.identity.input_version:
        raise TokpackError(f"The input has changed since {folder.label} was built. {_remedy()}")
    check_sizes(folder, previous)
    if folder.is_local:
        built = Path(folder.url, PROVENANCE).stat().st_mtime
        if later := [source for source in resolved.all_sources if source.changed_at > built]:
            warn(
                f"{later[0].label} was written or copied after {folder.label} was built, though its "
                f"size and time are the same. If its content is not, pass {named('overwrite', True)}."
            )


def check_sizes(folder: Folder, provenance: Provenance) -> None:
    sizes = folder.sizes()
    for path, listed in listed_files(provenance).items():
        if sizes.get(path) != listed["bytes"]:
            raise TokpackError(f"{folder.label}/{path} is missing or damaged. {_remedy()}")


def _remedy() -> str:
    return f"Choose another folder, or pass {named('overwrite', True)} to replace it."
