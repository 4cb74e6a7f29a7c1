"""A prompt that is made of several columns, as in "{instruction}\\n\\n{context}"."""

import re
import string
from dataclasses import dataclass
from typing import Any, Self

from tokpack.core.errors import TokpackError, named, shorten
from tokpack.sources.source import BadRecord


@dataclass(frozen=True)
class PromptFormat:
    # Each fixed text, and the column after it. `str.format` would also reach into attributes.
    pieces: tuple[tuple[str, str | None], ...]

    @classmethod
    def of(cls, text: str) -> Self:
        try:
            pieces = list(string.Formatter().parse(text))
        except ValueError:
            pieces = []
        fields = [piece[1:] for piece in pieces if piece[1] is not None]
        if not fields or any(
            spec or conversion or not re.fullmatch(r"\w[\w -]*", str(name))
            for name, spec, conversion in fields
        ):
            raise TokpackError(
                f"{named('prompt_format')} is {shorten(text)}. Put a plain column name in each pair "
                'of braces, as in "{instruction} {context}". For a brace itself, write it twice.'
            )
        return cls(tuple(piece[:2] for piece in pieces))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in self.pieces if name))

    def fill(self, record: dict[str, Any]) -> str:
        texts = []
        for fixed, name in self.pieces:
            value = record.get(name, "") if name else ""
            if type(value) not in (str, int, float):
                raise BadRecord(
                    f"has {shorten(value, 40)} in {name!r}. {named('prompt_format')} takes only "
                    "text and numbers."
                )
            texts += [fixed, str(value)]
        return "".join(texts)
