"""Which columns of a chat record are read, and the advice for a record that has none of them."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

from tokpack.chat.train_flags import TRAIN_FLAGS
from tokpack.core.errors import TokpackError, named, shorten
from tokpack.sources.columns import Columns, MissingColumn, absent, spellings
from tokpack.sources.source import BadRecord

MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
LISTS = ("messages", "conversations")
KTO_LABELS = ("label", "kto_tag")
WEIGHTS = ("weight", "sample_weight", "loss_scale")
# In a record of any shape, these columns are used, refused, or have their own warning.
ALWAYS_READ = (
    *("tools", "documents", "chat_template_kwargs", "rejected_response"),
    *(*WEIGHTS, *MEDIA_COLUMNS),
)
# The columns of turns in requests to Gemini and to OpenAI's Responses API. They have other uses too,
# so they are read under these aliases, and only in a record that has no usual column.
RESPONSES_INPUT = "Responses' input"
REQUESTS = {"Gemini's contents": "contents", RESPONSES_INPUT: "input"}
# The columns of those requests' system turns.
INSTRUCTIONS = {"contents": ("systemInstruction", "system_instruction"), "input": ("instructions",)}
_OPTIONAL = (
    *(*ALWAYS_READ, *KTO_LABELS, *TRAIN_FLAGS, *REQUESTS, *chain(*INSTRUCTIONS.values())),
    *("input", "history", "functions", "toolConfig", "chosen", "rejected"),
)
_USE_A_SCRIPT = "make them messages in a builder script, as docs/chat.md shows"
_TREE_COLUMNS = ("message_tree_id", "parent_id", "replies", "mapping")


@dataclass(frozen=True)
class PromptFormat:
    # Each fixed text, and the column after it. `str.format` would also reach into attributes.
    segments: tuple[tuple[str, str | None], ...]

    @classmethod
    def of(cls, text: str) -> Self:
        try:
            segments = list(string.Formatter().parse(text))
        except ValueError:
            segments = []
        fields = [segment[1:] for segment in segments if segment[1] is not None]
        if not fields or any(
            spec or conversion or not re.fullmatch(r"\w[\w -]*(\.[^\W_][\w -]*)*", str(name))
            for name, spec, conversion in fields
        ):
            raise TokpackError(
                f"{named('prompt_format')} is {shorten(text)}. Put a plain column name in each pair "
                'of braces, as in "{instruction} {context}". For a brace itself, write it twice.'
            )
        return cls(tuple(segment[:2] for segment in segments))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in self.segments if name))

    def fill(self, record: dict[str, Any]) -> str:
        texts = []
        for fixed, name in self.segments:
            value = record.get(name, "") if name else ""
            if type(value) not in (str, int, float):
                raise BadRecord(
                    f"has {shorten(value, 40)} in {name!r}. {named('prompt_format')} takes only "
                    "text and numbers."
                )
            texts += [fixed, str(value)]
        return "".join(texts)


@dataclass(frozen=True)
class ChatColumns(Columns):
    # For each prompt column, the columns that may hold its completion.
    completions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    system: str = "system"
    prompt_format: PromptFormat | None = None
    warns_of_others: bool = True

    def in_record(self, keys: tuple[str, ...], is_shard: bool = False) -> dict[str, str]:
        """A missing column can be told from a null one only while its keys are known."""
        present = [name for name in self.content if self.is_among(name, keys)]
        if self.prompt_format and (lacking := [n for n in self.content if n not in present]):
            raise MissingColumn(f"{absent(lacking[0], keys)} Check {self.option}.")
        answers = (answer for name in present for answer in self.completions.get(name, [name]))
        if not any(self.is_among(answer, keys) for answer in answers):
            if spellings("preferred_output", keys) and spellings("input", keys):
                raise MissingColumn(
                    "holds a preference pair. To train on the better answer, set "
                    f"{named('prompt_column', 'input.messages')} and "
                    f"{named('completion_column', 'preferred_output')}."
                )
            if not self.named and any(spellings(name, keys) for name in _TREE_COLUMNS):
                raise MissingColumn(
                    "belongs to a tree of replies, and no option can choose its threads. To train on "
                    f"those, {_USE_A_SCRIPT}."
                )
            if not self.named and spellings("chosen", keys) and spellings("rejected", keys):
                raise MissingColumn(preference_problem())
            if present:
                raise MissingColumn(
                    f"has {present[0]!r} but no completion: it "
                    f"{absent(self.completions[present[0]][0], keys)} Set "
                    f"{named('completion_column')}."
                )
            for name, column in () if self.named else REQUESTS.items():
                if spellings(column, keys):
                    request = replace(self, content=(column,), optional=(*self.optional, "output"))
                    found = Columns.in_record(request, keys, is_shard)
                    return {name: found[column]} | found
        return super().in_record(keys, is_shard)


def chat_columns(
    messages: str | None,
    prompt: str | PromptFormat | None,
    completion: str | None,
    system: str | None,
    kept: tuple[str, ...],
) -> ChatColumns:
    remedy = (
        f"{named('messages_column')}, or {named('prompt_column')} and {named('completion_column')}. "
        f"Those take dots, as in input.messages. If no columns hold the turns, {_USE_A_SCRIPT}"
    )
    completions: dict[str, tuple[str, ...]] = {
        "prompt": ("completion",),
        "instruction": ("output",),
    }
    completions.pop(system or "", None)
    content: tuple[str, ...] = (*LISTS, *completions)
    prompt_format = prompt if isinstance(prompt, PromptFormat) else None
    prompts = prompt.columns if isinstance(prompt, PromptFormat) else (prompt,) if prompt else ()
    if messages:
        content, completions, remedy = (messages,), {}, named("messages_column")
    elif prompt or completion:
        content = prompts or (*completions, *LISTS)
        usual = ("completion", "output")[: 1 + ("instruction" in map(folded_column, prompts))]
        completions = dict.fromkeys(content, (completion,) if completion else usual)
        remedy = named("prompt_format" if prompt_format else "prompt_column")
    return ChatColumns(
        content,
        remedy,
        (*kept, system) if system else kept,
        (*chain(*completions.values()), system or "system", *_OPTIONAL),
        completions=completions,
        named=tuple(filter(None, [messages, *prompts, completion])),
        system=system or "system",
        prompt_format=prompt_format,
    )


def preference_problem() -> str:
    return (
        "holds a preference pair, 'chosen' and 'rejected'. To train on the better answer, set "
        f"{named('completion_column', 'chosen')}, or {named('messages_column')} if one column holds the "
        "whole conversation."
    )


def folded_column(name: str) -> str:
    return name.strip().casefold()
