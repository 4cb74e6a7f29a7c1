"""A recipe with its content and its identity, which is all that finding a finished result needs."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.identity.fingerprint import Identity
from tokpack.planning.content import Content
from tokpack.processors import pipeline
from tokpack.processors.processor import Processor
from tokpack.recipes.recipe import Recipe
from tokpack.sources.named_files import files_named, version_of
from tokpack.sources.source import Source

# From an earlier stage's recipe file and keywords to its recipe. Only `hf` can load a script.
OpenRecipe = Callable[[Path, Mapping[str, Any]], Recipe]


@dataclass(frozen=True)
class Resolved:
    recipe: Recipe
    content: Content
    steps: tuple[Processor, ...]  # The processors to run: the builder's own, then the user's.
    schema: pa.Schema | None  # The columns after them, unless only running a function can tell.
    record: dict[str, Any]  # What decides the rows, as the provenance holds it.
    identity: Identity
    all_sources: list[Source]
    names_files: bool  # Whether the arguments of a user's script or processors name some of them.
    # Unlike the identity, it changes whenever a local file is written or copied.
    local_version: str

    @classmethod
    def of(cls, recipe: Recipe, content: Content) -> Self:
        steps = (*content.steps, *recipe.processors)
        has_function = any(isinstance(step, pipeline.MapFunction) for step in steps)
        schema = None if has_function else content.schema_after(steps, None)
        record = _record(recipe, content, steps)
        script_values = recipe.script.values if recipe.script else ()
        named = files_named([script_values, *map(pipeline.arguments_of, steps)])
        sources = [*content.sources, *content.other_sources]
        reasons = [source.uncacheable_reason for source in sources if source.uncacheable_reason]
        identity = Identity.of(
            recipe.fingerprinted(record),
            content.input_version,
            pipeline.uncacheable_reasons(steps) + reasons[:1],
            version_of(named),
        )
        sources += named
        local_version = digest([*(s.local_version for s in sources), *content.stage_versions])[:32]
        return cls(
            recipe, content, steps, schema, record, identity, sources, bool(named), local_version
        )

    def folder_files(self) -> dict[str, bytes]:
        """What an output folder holds beside the rows, by path."""
        files = self.content.tokenizer.folder_files() if self.content.tokenizer else {}
        return files | {path: d for step in self.steps for path, d in step.folder_files().items()}

    def review(self, split: str, ledger: Ledger) -> None:
        """Refuse a finished split that lost too much, or else warn of its losses."""
        self.content.check_split(split, ledger)
        self.warn_of_losses(split, ledger)

    def warn_of_losses(self, split: str, ledger: Ledger) -> None:
        self.content.sources.name_lines(ledger)
        ledger.report(f"The {split} split")
        pipeline.warn_of_counts(self.steps, f"The {split} split", ledger.counts)


def _record(recipe: Recipe, content: Content, steps: tuple[Processor, ...]) -> dict[str, Any]:
    options = json.loads(json.dumps({**recipe.recorded(), **content.options}))
    options["processors"] = list(map(pipeline.describe, steps))
    script = recipe.script and {k: getattr(recipe.script, k) for k in ("name", "sha256", "code")}
    record = {"builder": recipe.BUILDER, "script": script, "recipe": options}
    if content.sources.splits:
        record["tokenizer"] = content.tokenizer and content.tokenizer.describe()
        record |= {"hub": content.sources.hub, "sources": content.sources.describe()}
    return {**record, **content.record} | ({"about": recipe.about} if recipe.about else {})
