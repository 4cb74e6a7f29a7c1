"""`verify`: check a built dataset, and compare it with its input if that is given."""

import json
import os
import posixpath
from collections.abc import Mapping
from typing import Any

from tokpack.chat.encoding import NO_TEMPLATE
from tokpack.core.errors import TokpackError, named
from tokpack.core.options import Options, number
from tokpack.formats.built_folder import Built, stored_tokenizer
from tokpack.formats.locating import open_dataset
from tokpack.formats.provenance import Provenance
from tokpack.hf.recipes import open_recipe, opened
from tokpack.output.verification import verify_folder
from tokpack.planning.comparison import compare_units, stored_reducers
from tokpack.planning.migration import old_defaults
from tokpack.planning.resolving import resolve
from tokpack.processors.scaffold.schema import SCHEMA_FILE
from tokpack.recipes.export import Export
from tokpack.recipes.files import RECIPE_FILE, is_recipe_file
from tokpack.recipes.keywords import hub_keywords, keywords_of, needs_file
from tokpack.recipes.recipe import Recipe
from tokpack.recipes.registry import RECIPES
from tokpack.sources.inputs import InputOptions
from tokpack.storage.folder import Folder
from tokpack.storage.urls import Location, shown


def verify(
    location: Location,
    *,
    against: Any = None,
    sample: int | None = 3,
    config: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Check a folder or a Hub repository, and return its provenance. A failure names the shard.

    With `against`, the input, a recipe file or the exported cache, it also rebuilds `sample` units
    (None for all) with the reference tokenizer and compares their rows.

    >>> import tokpack
    >>> _ = tokpack.build("synthetic", out="rows")
    >>> tokpack.verify("rows")["splits"]["train"]["ledger"]["rows"]
    10
    """
    sample = None if sample is None else number(named("sample"), sample)
    folder = open_dataset(location, config, revision, token, storage_options)
    provenance = verify_folder(folder)
    if against is not None:
        access = {"token": token, "storage_options": storage_options}
        recipe = _recipe_again(folder, provenance, against, access)
        compare_units(resolve(recipe, open_recipe), Built(folder, provenance), sample)
    return dict(provenance)


def _recipe_again(
    folder: Folder, provenance: Provenance, against: Any, access: Mapping[str, Any]
) -> Recipe:
    recipe_class = RECIPES.get(provenance["builder"], Export)
    declared = recipe_class.declared()
    if not recipe_class.IS_BUILDER:
        return Export(cache=against, **keywords_of(provenance, declared, {}))
    tokenizer = stored_tokenizer(folder, provenance)
    unrecorded = {"tokenizer": tokenizer and tokenizer.on_reference(), **access}
    # Where files could name the input, a .json file is taken for one of them.
    is_yaml = _names_recipe(against) and not os.fspath(against).lower().endswith(".json")
    if needs_file(provenance, declared) or (is_yaml and provenance.get("tokenizer")):
        if not _names_recipe(against):
            raise TokpackError(
                f"{folder.label} was built from more than one input, stage or evaluation file. For "
                f"{named('against')}, give its recipe file, "
                f"such as {folder.label}/{RECIPE_FILE}."
            )
        unrecorded |= old_defaults(provenance)
        with opened(against, None, unrecorded, Options) as (recipe, _):
            return recipe
    reducers = stored_reducers(Built(folder, provenance))
    is_reshaped = "input_ids" in provenance["processed_columns"] and not reducers
    if tokenizer is None or provenance["script"] or is_reshaped:
        raise TokpackError(
            f"{folder.label} cannot be rebuilt from an input alone: it is synthetic, or a script or "
            f"a processor made its ids. Verify it without {named('against')}."
        )
    unrecorded |= {"processors": reducers} | _chat_options(folder, provenance)
    unrecorded |= _input(provenance, against, access)
    return recipe_class.from_keywords(keywords_of(provenance, declared, unrecorded))


def _chat_options(folder: Folder, provenance: Provenance) -> dict[str, Any]:
    """The options of chats that the record lacks. Any template is in the stored tokenizer."""
    has_none = provenance.get("chat_template_sha256") == NO_TEMPLATE
    unrecorded = {"chat_template": NO_TEMPLATE} if has_none else {}
    steps = [step["name"] for step in provenance["recipe"]["processors"]]
    # One that the user did not give as a processor came from `schema`.
    if steps.count("Scaffold") > provenance["python_only"].count("Scaffold"):
        unrecorded["schema"] = json.loads(folder.read(SCHEMA_FILE))
    return unrecorded


def _input(provenance: Provenance, against: Any, access: Mapping[str, Any]) -> dict[str, Any]:
    if hub := provenance["hub"]:
        return hub_keywords(hub) | {"dataset": against}
    first = next(iter(provenance["sources"].values()))[0]
    if first["name"].endswith(f"@{first['fingerprint']}"):
        return {"dataset": against}
    return {"data_files": _same_files(provenance, against, access), "splits": None}


def _names_recipe(against: Any) -> bool:
    return isinstance(against, str | os.PathLike) and is_recipe_file(against)


def _same_files(
    provenance: Provenance, against: Any, access: Mapping[str, Any]
) -> dict[str, list[str]]:
    """The files of `against` that were each split's sources, found by name."""
    given = InputOptions(
        data_files=against, input_format=provenance["recipe"]["input_format"], **access
    )
    by_name: dict[str, list[str]] = {}
    for sources in given.find().splits.values():
        for source in sources:
            url = getattr(source, "url")  # noqa: B009 (files have one)
            by_name.setdefault(posixpath.basename(shown(url)), []).append(url)

    def find(name: str) -> str:
        urls = [
            u for u in by_name.get(posixpath.basename(name), []) if shown(u).endswith(f"/{name}")
        ]
        if not urls:
            raise TokpackError(
                f"The dataset was built from {name!r}, which is not in the given input."
            )
        return min(urls, key=len)

    return {
        split: [find(s["name"]) for s in sources]
        for split, sources in provenance["sources"].items()
    }
