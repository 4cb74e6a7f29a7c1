"""Give a folder that was built without manifests its own, so that a stage can follow it.

It is planned again from its `recipe.yaml`, by the rules of the release that built it, and every row is
compared with the stored one. The manifests go into a hidden folder inside it, or into the token cache
if it cannot be written to. No other module but `glued_rule.py` draws or skips documents by those rules.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from tokpack.core.errors import TokpackError, named
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.formats.built_folder import Built
from tokpack.formats.manifest import MANIFEST, MIGRATED_FOLDER, Manifests
from tokpack.identity.fingerprint import DECONTAMINATED_BY
from tokpack.mixing.cache.store import TokenCache
from tokpack.mixing.decontamination.rule import RULE
from tokpack.mixing.history import History
from tokpack.mixing.seen import Runs, Seen
from tokpack.mixing.selection import Selection
from tokpack.planning.comparison import compare_unit, stored_reducers
from tokpack.planning.corpus_loading import load_corpus
from tokpack.planning.glued_rule import GLUED_RULE
from tokpack.planning.replanning import made_once, only_pack, plan_again, write_manifests
from tokpack.planning.resolved import OpenRecipe, Resolved
from tokpack.planning.stage import Stage
from tokpack.processors.flags import ProcessorFlags
from tokpack.recipes.documents import DocumentRecipe
from tokpack.storage.folder import Folder

_RULES = {rule.name: rule for rule in (RULE, GLUED_RULE)}
_COMPARED = ("documents", "skipped_by_reason", "text_tokens", "rows")


class _WholeDocuments(History):
    """How 0.3.0 followed a stage: with no groups, no stretches, and each part on its own."""

    def keep_groups(self, selection: Selection, engine: Engine) -> Selection:
        return selection

    def skip_in_other_parts(self, selection: Selection) -> Selection:
        return selection

    def seen(self, is_used: np.ndarray, tokens: np.ndarray) -> Seen:
        by_ids, by_content = self.copies(is_used)
        by_ids.ranks[:] = by_content.ranks[:] = 0  # Every copy's share was rounded up.
        counts = by_ids.shares(self.coverage.highest()) + by_content.shares(self.whole_counts)
        return Seen.of(counts.astype(np.uint16), Runs(*np.empty((4, 0), np.int64)), Ledger())


def check_rule(provenance: Mapping[str, Any]) -> None:
    if provenance["recipe"].get("decontaminate") and DECONTAMINATED_BY not in provenance:
        raise TokpackError(
            "It was decontaminated by shared tokens, a rule that is gone, so what it trained on cannot "
            "be told. Remove the fingerprint from its recipe.yaml, and build it again with "
            f"{named('overwrite', True)}."
        )


def old_defaults(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a folder's recipe file may leave out, though their defaults have changed."""
    joined_chats = MANIFEST not in provenance and "chat_template_sha256" in provenance
    return {"packing": provenance["recipe"]["packing"]} if joined_chats else {}


def migrated_manifests(
    built: Built,
    earlier: Sequence[Stage],
    open_recipe: OpenRecipe,
    access: Mapping[str, Any],
    engine: Engine,
) -> Manifests:
    folder, cache = built.folder, TokenCache.at(access.get("token_cache"))
    inside = Folder.at(f"{folder.url}/{MIGRATED_FOLDER}", folder.storage_options)
    homes = [inside, Folder.at(cache.folder)]
    is_writable = folder.is_local and os.access(folder.url, os.W_OK)
    key = digest([built.provenance["fingerprint"], built.provenance["splits"]])

    def make(home: Folder) -> list[Any]:
        resolved = _resolved(built, earlier, open_recipe, access)
        plan = plan_again(folder.label, resolved, engine)
        pack = functools.partial(compare_unit, plan.maker, resolved.recipe.file_format, built)
        if _has_other_ids(built.provenance):
            pack = functools.partial(only_pack, plan.maker)
        files, ledgers = write_manifests(plan, pack, engine, home, key)
        for name, split in built.provenance["splits"].items():
            now = ledgers.get(name, Ledger()).as_dict()
            if any(split["ledger"][figure] != now[figure] for figure in _COMPARED):
                raise TokpackError(
                    f"Its input no longer gives the documents that the ledger of {name} counts, or "
                    "a result has been corrected since it was built. Restore the input, or build "
                    "that stage again."
                )
        return files

    return made_once(key, homes if is_writable else homes[::-1], cache, make)


def _resolved(
    built: Built,
    earlier: Sequence[Stage],
    open_recipe: OpenRecipe,
    access: Mapping[str, Any],
) -> Resolved:
    """The folder's recipe as its release read it, which inherited nothing and joined chats."""
    provenance: Mapping[str, Any] = built.provenance
    if not (built.folder.is_local and "recipe_file" in provenance):
        raise TokpackError(
            "It was built with no manifest, and has no recipe.yaml on this machine that leads to its "
            f"input. Give {named('after')} its local folder, or a recipe file with the line "
            f"`fingerprint: {provenance['fingerprint'][:16]}`."
        )
    # Processors draw no document, and only Python could give some of them.
    keywords = {
        **access,
        "processors": stored_reducers(built),
        **dict.fromkeys(ProcessorFlags.declared()),
        **old_defaults(provenance),
    }
    recipe = open_recipe(Path(built.folder.url, provenance["recipe_file"]), keywords)
    corpus = load_corpus(cast(DocumentRecipe, recipe), earlier)
    rule = _RULES[provenance.get(DECONTAMINATED_BY, RULE.name)]
    # A stored plan or result of today's rules must not be taken for it.
    versions = [*corpus.stage_versions, "migrated", rule.name]
    corpus = dataclasses.replace(
        corpus, rule=rule, history=_WholeDocuments, stage_versions=versions
    )
    resolved = Resolved.of(recipe, corpus)
    record = resolved.record | {
        "recipe": resolved.record["recipe"] | {"processors": provenance["recipe"]["processors"]},
        DECONTAMINATED_BY: provenance.get(DECONTAMINATED_BY),
    }
    if digest(recipe.fingerprinted(record)) != provenance["fingerprint"]:
        raise TokpackError(
            f"{_difference(record, provenance)} since it was built. Restore that, or build it again."
        )
    return resolved


def _has_other_ids(provenance: Mapping[str, Any]) -> bool:
    """Whether a user's processor may have changed the ids, so that only the ledgers can be compared."""
    has_code = any("code" in step for step in provenance["recipe"]["processors"])
    return has_code and "input_ids" in provenance["processed_columns"]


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
