"""The recipes that read an input, encode its records as documents, and pack those into rows."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from tokpack.core.options import Options
from tokpack.documents.encoding import Encoding
from tokpack.mixing.options import MixOptions
from tokpack.packing.packing import Packing
from tokpack.recipes.parts import PartOptions, parts_of, warn_of_unused
from tokpack.recipes.recipe import Recipe
from tokpack.sources.inputs import InputOptions

# The options that a stage takes from those before it.
INHERITED = (
    *("tokenizer", "add_tokens", "bos_token", "eos_token", "pad_token"),
    *("doc_bos", "doc_eos", "dedup"),
    *("decontaminate", "decontaminate_ngram", "decontaminate_columns"),
)


class DocumentRecipe(Recipe):
    """Four groups of options, to which a subclass gives narrower types."""

    input: InputOptions
    encoding: Encoding
    ordering: Options
    packing: Packing

    # The options that were set, which no earlier stage changes.
    given: frozenset[str] = frozenset()
    parts: Sequence[PartOptions] = ()  # `check` sets them. Without `mix` there is one.

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        given = frozenset(name for name, value in keywords.items() if value is not None)
        recipe = super().from_keywords(keywords, also_known, **fields, given=given)
        warn_of_unused(recipe.mixing, keywords)
        return recipe

    def check(self) -> None:
        super().check()
        self.set("parts", parts_of(PartOptions(self.input, self.encoding, self.mixing)))
        if self.chat_parts:
            self.set("packing", dataclasses.replace(self.packing, has_labels=True))

    @property
    def mixing(self) -> MixOptions:
        """The options of mixing, which are at their defaults for a builder that has none."""
        return self.ordering if isinstance(self.ordering, MixOptions) else MixOptions()

    @property
    def chat_parts(self) -> list[PartOptions]:
        return [part for part in self.parts if part.encoding.HAS_LABELS]
