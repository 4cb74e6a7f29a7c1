"""A rule says which texts of a record are searched, and how a text is parted into words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokpack.documents.part import Part
from tokpack.mixing.decontamination.escapes import with_unescaped
from tokpack.mixing.decontamination.words import Words
from tokpack.sources.records import Records


@dataclass(frozen=True)
class Rule:
    name: str  # As a folder's provenance has it.
    texts: Callable[[Part, Records], list[list[str]]]
    words: Callable[[Sequence[str]], Words]


def _texts(part: Part, records: Records) -> list[list[str]]:
    return [[each for text in own for each in with_unescaped(text)] for own in part.texts(records)]


RULE = Rule("parted words", _texts, Words.of)
