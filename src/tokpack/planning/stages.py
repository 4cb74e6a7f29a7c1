"""Open the earlier stages of a run, which `after` names."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tokpack.core.errors import TokpackError, named, refuse
from tokpack.core.hashing import digest
from tokpack.formats.built_folder import Built
from tokpack.formats.provenance import read_provenance
from tokpack.identity.fingerprint import DECONTAMINATED_BY
from tokpack.planning.corpus import Stage, about_stage
from tokpack.planning.resolved import Resolved
from tokpack.processors.flags import ProcessorFlags
from tokpack.recipes.documents import DocumentRecipe
from tokpack.storage.folder import Folder

# From a recipe file and keywords to its resolved recipe.
Open = Callable[[Path, Mapping[str, Any]], Resolved]
# While stages are being opened, each by its path. None marks those that lead to the current one.
_opening: ContextVar[dict[Path, Stage | None]] = ContextVar("stages")


def open_stages(recipe: DocumentRecipe, open: Open) -> list[Stage]:
    """The stages that `after` names and the stages before them, each once."""
    access = {"token": recipe.input.token, "storage_options": recipe.input.storage_options}
    access["token_cache"] = recipe.mixing.token_cache
    access = {name: value for name, value in access.items() if value is not None}
    opening, found = _opening.get({}), {}
    reset = _opening.set(opening)
    try:
        for location in recipe.mixing.after:
            path = Path(location).expanduser().resolve()
            if path not in opening:
                opening[path] = None
                with about_stage(location):
                    opening[path] = _open_stage(location, path, access, open)
            if (stage := opening[path]) is None:
                refuse(
                    f"The stages go in a circle: {location} comes before itself. Fix its "
                    f"{named('after')}.",
                    "after",
                )
            for each in (*stage.corpus.stages, stage):
                key = each.fingerprint, each.corpus.input_version
                if key not in found or each.built:  # A folder can be checked.
                    found[key] = each
    finally:
        _opening.reset(reset)
    return [found[key] for key in sorted(found)]


def _open_stage(label: str, path: Path, access: Mapping[str, Any], open: Open) -> Stage:
    if "://" in label or not path.exists():
        raise TokpackError(
            "It is no folder or file of this machine. Give its folder or its recipe file."
        )
    if not path.is_dir():
        resolved = _of_mixable(open(path, access))
        return Stage(label, resolved, resolved.identity.fingerprint)
    folder = Folder.at(label)
    provenance = read_provenance(folder)
    if "recipe_file" not in provenance:
        raise TokpackError(
            "It has no recipe.yaml that leads to its input. Give a recipe file for it."
        )
    # Processors draw no document, and only Python could give some of them.
    plain = {**access, "processors": (), **dict.fromkeys(ProcessorFlags.declared())}
    resolved = _of_mixable(open(path / provenance["recipe_file"], plain))
    record = resolved.record | {
        "recipe": resolved.record["recipe"] | {"processors": provenance["recipe"]["processors"]},
        DECONTAMINATED_BY: provenance.get(DECONTAMINATED_BY),
    }
    if digest(resolved.recipe.fingerprinted(record)) != provenance["fingerprint"]:
        raise TokpackError(
            f"{_difference(record, provenance)} since it was built. Restore that, or build it again."
        )
    return Stage(label, resolved, provenance["fingerprint"], Built(folder, provenance))


def _of_mixable(resolved: Resolved) -> Resolved:
    if "after" not in resolved.recipe.declared():
        raise TokpackError(
            f"It is a build of {resolved.recipe.BUILDER}. Give one of packed_text or packed_chat."
        )
    return resolved


def _difference(now: Mapping[str, Any], then: Mapping[str, Any]) -> str:
    if now["tokenizer"]["sha256"] != then["tokenizer"]["sha256"]:
        return "Its tokenizer has changed"
    sizes = {(s["name"], s["size"]) for found in then["sources"].values() for s in found}
    changed = [
        s for found in now["sources"].values() for s in found if (s["name"], s["size"]) not in sizes
    ]
    if changed:
        return f"Its input {changed[0]['name']} has changed"
    return "Its recipe.yaml, its evaluation data or a stage before it has changed"
