"""The settings of `Scaffold`, which are also options of `packed_chat`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from tokpack.core.errors import TokpackError, named, option_context
from tokpack.core.options import Options, number, option, pairs
from tokpack.processors.scaffold.schema import MAX_SLOTS, PRESETS, load_schema

Straddle = Literal["scaffold", "value"]
OnInvalid = Literal["error", "blocks"]


def _slot_counts(value: Any) -> dict[str, int] | None:
    counts = {
        name: int(count) if isinstance(count, str) and count.isdecimal() else count
        for name, count in pairs(value).items()
    }
    return {
        name: number(f"{name!r} in {named('slots')}", counts[name], int, 1, MAX_SLOTS)
        for name in sorted(counts)
    } or None


class ScaffoldOptions(Options):
    schema: Any = option(
        None,
        "Pad JSON answers and add a scaffold, by this schema: a JSON file or a preset's name.",
        convert=load_schema,
        cli="text",
        recorded=False,
        holds="path or name",
        presets=tuple(PRESETS),
    )
    block_size: int = option(32, "With a schema, value tokens a block.", minimum=1, maximum=2**16)
    straddle: Straddle = option("scaffold", "What a token is that holds structure and content.")
    on_invalid: OnInvalid = option("error", "For an answer with broken JSON, or prose for numbers.")
    slots: dict[str, int] | None = option(
        None, "LEAF=N gives a leaf of the schema N slots.", convert=_slot_counts, cli="repeated"
    )

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        """The schema's own settings are the defaults."""
        if keywords.get("schema") is not None:
            with option_context("schema"):
                schema = load_schema(keywords["schema"])
            keywords = {**schema.settings, **keywords, "schema": schema}
        return super().from_keywords(keywords, also_known, **fields)

    def check(self) -> None:
        if self.slots and self.schema is None:
            raise TokpackError(
                f"{named('slots')} changes the budgets of a schema. Set {named('schema')}."
            )
