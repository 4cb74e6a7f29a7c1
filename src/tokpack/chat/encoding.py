"""Chat records as token ids with a loss mask."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokpack.chat.assistant_mask import AnswerFinder
from tokpack.chat.checks import SpecialText, check_media
from tokpack.chat.columns import ChatColumns, PromptFormat, chat_columns
from tokpack.chat.conversations import (
    Conversation,
    Message,
    Note,
    Unread,
    has_media,
    is_empty,
    text_of,
    texts_of,
)
from tokpack.chat.events import Transcript
from tokpack.chat.kept_columns import kept_columns
from tokpack.chat.samples import Supervise, samples_of, supervised_turns, without_template
from tokpack.chat.shapes import (
    RESERVED_ARGUMENTS,
    chat_records,
    is_undesirable,
    note_ignored_fields,
    read_transcript,
)
from tokpack.chat.template import ChatTemplate
from tokpack.chat.tool_calls import parsed
from tokpack.chat.turns import conversation_of
from tokpack.chat.unread_fields import add_unrendered_keys, count_unread, own_keys
from tokpack.core.errors import TokpackError, listing, named, option_context, shorten
from tokpack.core.hashing import digest
from tokpack.core.ledger import Ledger
from tokpack.core.options import option, pairs, strings
from tokpack.documents.encoding import Encoding
from tokpack.packing.documents import Documents, delimit
from tokpack.sources.records import Records
from tokpack.sources.source import BadRecord
from tokpack.tokenizing.token_bytes import Spans, span_mask
from tokpack.tokenizing.tokenizer import Tokenizer

_SKIP_REASONS = ("null", "undesirable", "empty")
_NO_SAMPLE: list[tuple[str, Spans]] = [("", ())]
NO_TEMPLATE = "none"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Rewrite:
    """A change to the text of each answer, before it is rendered. It may raise `BadRecord`."""

    change: Callable[[str, Note], str]
    settings: Any  # All that the change depends on.
    # Special tokens that the change removes, so that answers may hold them without a warning.
    removes: tuple[str, ...] = ()

    def apply(self, conversation: Conversation, note: Note) -> Conversation:
        messages = [
            message | {"content": self.change(text_of(message), note)}
            if message["role"] == "assistant" and not has_media(message)
            else message
            for message in conversation.messages
        ]
        return replace(conversation, messages=messages)


def _template_text(value: Any) -> str:
    if isinstance(value, str) and (value == NO_TEMPLATE or re.search(r"\{[{%]", value)):
        return value
    try:
        return Path(os.fspath(value)).read_text("utf-8-sig")
    except (OSError, TypeError, UnicodeError):
        raise TokpackError(
            f"{named('chat_template')} is {shorten(value)}, which is neither a Jinja template nor a "
            f'file of one, nor "{NO_TEMPLATE}".'
        ) from None


def _template_arguments(value: Any) -> dict[str, Any] | None:
    """Read a mapping, or NAME=VALUE texts whose values are JSON or else text."""
    if not isinstance(value, Mapping):
        value = {k: _PYTHON_WORDS.get(text, parsed(text)) for k, text in pairs(value).items()}
    if reserved := sorted(RESERVED_ARGUMENTS & value.keys()):
        raise TokpackError(
            f"{named('chat_template_kwargs')} has {listing(reserved)}, which is no template's own "
            "argument. Remove it. Tools and documents are columns of the records."
        )
    try:
        return json.loads(json.dumps(dict(sorted(value.items())), allow_nan=False)) or None
    except (TypeError, ValueError):
        raise TokpackError(
            f"{named('chat_template_kwargs')} must hold only values that JSON has, not "
            f"{shorten(value)}."
        ) from None


class ChatEncoding(Encoding):
    HAS_LABELS = True
    PROMPT = "prompt"

    tokenizer: Any = option(
        None,
        "A Hub name, a folder or a tokenizer.json. Required.",
        cli="text",
        recorded=False,
        holds="path or name",
    )
    chat_template: str | None = option(
        None,
        "A Jinja template or its file, or none for a base model. Default: the tokenizer's.",
        convert=_template_text,
        holds="path or name",
        presets=(NO_TEMPLATE,),
        recorded=False,
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        None,
        "NAME=VALUE, an argument for the template.",
        convert=_template_arguments,
        cli="repeated",
    )
    supervise: Supervise = option("answers", "Which tokens get labels.")
    messages_column: str | None = option(None, "The column of messages, if it has another name.")
    prompt_column: str | None = option(None, "The column of prompts, if it has another name.")
    prompt_format: str | None = option(
        None, "Make each prompt from the columns in braces, as in '{instruction} {context}'."
    )
    completion_column: str | None = option(None, "The column of answers to those prompts.")
    system_column: str | None = option(None, "The column of system turns, if it has another name.")
    keep_columns: tuple[str, ...] = option(
        (), "A column to carry along, with packing none.", convert=strings, cli="repeated"
    )
    rewrite: Rewrite | None = None  # Planning sets it, once the tokenizer is loaded.

    def check(self) -> None:
        super().check()
        if self.messages_column and (self.prompt_column or self.completion_column):
            raise TokpackError(
                f"{named('messages_column')} holds whole conversations, so {named('prompt_column')} "
                f"and {named('completion_column')} have no effect. Set the one or the others."
            )
        if self.prompt_format is not None:
            with option_context("prompt_format"):
                PromptFormat.of(self.prompt_format)
                if self.messages_column or self.prompt_column:
                    other = "messages_column" if self.messages_column else "prompt_column"
                    raise TokpackError(
                        f"{named('prompt_format')} and {named(other)} both give the prompt. Set one."
                    )
        if self.chat_template_kwargs and not self.has_template:
            raise TokpackError(
                f"{named('chat_template_kwargs')} has no effect with "
                f"{named('chat_template', 'none')}."
            )

    @property
    def has_template(self) -> bool:
        return self.chat_template != NO_TEMPLATE

    @functools.cached_property
    def columns(self) -> ChatColumns:
        prompt = PromptFormat.of(self.prompt_format) if self.prompt_format else self.prompt_column
        return chat_columns(
            self.messages_column,
            prompt,
            self.completion_column,
            self.system_column,
            self.keep_columns,
        )

    def tokenizer_changes(self) -> dict[str, Any]:
        template = self.chat_template if self.has_template else None
        return super().tokenizer_changes() | {"chat_template": template}

    def settings(self) -> list[Any]:
        rewrite = self.rewrite and self.rewrite.settings
        return [*super().settings(), self.template_digest, rewrite, str(self.kept)]

    def load_tokenizer(self) -> Tokenizer:
        """A part of a text mix may have a template that the mix's tokenizer lacks."""
        tokenizer, own = super().load_tokenizer(), self.tokenizer_changes()["chat_template"]
        return replace(tokenizer, chat_templates={"default": own}) if own else tokenizer

    @property
    def template_digest(self) -> str:
        """A hash of what changes the rows but is not in the options or the tokenizer's fingerprint."""
        if not self.has_template:
            return NO_TEMPLATE
        return digest([self.loaded_tokenizer.chat_templates, self.loaded_tokenizer.special_tokens])

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled templates, which cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "_finders"}

    def check_template(self) -> None:
        """Refuse a missing or broken template, or with none a tokenizer that has no EOS."""
        if not self._finders:
            self.role_id("eos", f"set {named('chat_template')}")

    @functools.cached_property
    def _finders(self) -> dict[str, AnswerFinder]:
        """A finder for each of the tokenizer's templates, by name."""
        tokenizer = self.loaded_tokenizer
        if not self.has_template:
            return {}
        finders = {
            name: AnswerFinder(
                ChatTemplate(source, tokenizer.special_tokens),
                tokenizer.added_ids,
                "" if self.chat_template else tokenizer.name,
            )
            for name in ("default", "tool_use")
            if (source := tokenizer.chat_templates.get(name))
        }
        if not finders:
            raise self._no_template()
        # Beside a default, the template for tools is checked only once a record needs it.
        name, finder = next(iter(finders.items()))
        finder.check(self.chat_template_kwargs or {}, with_tools=name == "tool_use")
        return finders

    def encode(self, records: Records, ledger: Ledger) -> Documents:
        return self._encoded(records, ledger, None)

    def encode_with_contents(
        self, records: Records, ledger: Ledger
    ) -> tuple[Documents, list[bytes]]:
        contents = [b""] * len(records)
        return self._encoded(records, ledger, contents), contents

    def _encoded(self, records: Records, ledger: Ledger, contents: list[bytes] | None) -> Documents:
        """Fill in `contents` on the way, if it is given, since parsing again would cost a sixth more."""
        self.check_template()
        found = [_NO_SAMPLE] * len(records)
        skipped = {reason: np.zeros(len(records), bool) for reason in _SKIP_REASONS}
        unread: dict[int, Unread] = {}
        for index, record in enumerate(chat_records(records, self.columns)):
            if not records.live[index]:
                continue
            try:
                transcript = read_transcript(record, self.columns)
                note = functools.partial(_note, records, index)
                if contents and transcript:
                    contents[index] = _content_of(transcript)
                result = self._samples(record, transcript, note) if transcript else "null"
            except BadRecord as error:
                records.reject(index, str(error))
            except RecursionError:
                records.reject(index, "is nested too deeply to render.")
            else:
                unread[index] = transcript.unread if transcript else set()
                if isinstance(result, str):
                    skipped[result][index] = True
                else:
                    found[index] = result
        for reason, which in skipped.items():
            records.skip(which, reason)
        count_unread(records, unread)
        return self._tokenized(found, records, ledger)

    def split_contents(self, records: Records) -> list[bytes]:
        found = (each.messages for _, each in self.conversations(records))
        return [_canonical(turns) if turns else b"" for turns in found]

    def texts(self, records: Records) -> list[list[str]]:
        found = []
        for record, conversation in self.conversations(records):
            found.append(texts_of(conversation, [record.get(name) for name in self.keep_columns]))
            if not self.has_template:  # The rows then hold a prompt and its completion as one text.
                found[-1].append("".join(map(text_of, conversation.messages)))
        return found

    def prompts(self, records: Records) -> list[Any]:
        """Each record's first user turn, or its whole conversation if that turn has no text."""
        return [
            next((text_of(turn) for turn in each.messages if turn["role"] == "user"), "")
            or _canonical(each.messages)
            for _, each in self.conversations(records)
        ]

    def conversations(self, records: Records) -> Iterator[tuple[dict[str, Any], Conversation]]:
        """Each record with its turns, whatever the template. A skipped record has no turns."""
        for record, is_live in zip(chat_records(records, self.columns), records.live, strict=True):
            conversation = None
            # `encode` refuses or counts a bad record.
            with suppress(BadRecord, RecursionError):
                transcript = read_transcript(record, self.columns) if is_live else None
                conversation = transcript and conversation_of(transcript)
            yield record, conversation or Conversation([])

    def _samples(
        self, record: dict[str, Any], transcript: Transcript, note: Note
    ) -> list[tuple[str, Spans]] | str:
        """The record's samples, or the reason to skip it."""
        if len(record) > 1:
            if is_undesirable(record, self.columns):
                return "undesirable"
            note_ignored_fields(record, self.columns, note)
        finder = self._finder(transcript)
        style = finder.template.tool_style if finder else None
        conversation = conversation_of(transcript, style, note)
        if conversation.arguments or self.chat_template_kwargs:
            conversation.arguments = {**(self.chat_template_kwargs or {}), **conversation.arguments}
        messages, turns = conversation.messages, supervised_turns(conversation, self.supervise)
        if not turns and (self.supervise != "all" or all(map(is_empty, messages))):
            return _NO_SAMPLE
        if finder:
            _find_shown_keys(conversation, finder)
        if empty := [turn for turn in turns if conversation.is_empty(turn)]:
            if empty == turns:
                return "empty"
            turns = sorted({*turns} - {*empty})
            note("empty_answers", "has an empty answer, which is not supervised")
        check_media(record, conversation, self.columns)
        self._special_text.check(conversation, note)
        if self.rewrite:
            conversation = self.rewrite.apply(conversation, note)
        if conversation.arguments:
            for name in sorted(conversation.arguments.keys() - self._template_words):
                problem = f"has the argument {shorten(name)}, which the template never reads"
                note("template_arguments_ignored", problem)
        find = finder.find if finder else without_template
        samples = list(samples_of(conversation, turns, self.supervise, find, note))
        add_unrendered_keys(conversation, finder.reads if finder else lambda *_: False)
        return samples or _NO_SAMPLE

    def _finder(self, transcript: Transcript) -> AnswerFinder | None:
        if not (finders := self._finders):
            return None
        name = "tool_use" if transcript.tools and "tool_use" in finders else "default"
        if name not in finders:
            raise self._no_template()
        return finders[name]

    def _tokenized(
        self, found: list[list[tuple[str, Spans]]], records: Records, ledger: Ledger
    ) -> Documents:
        owners = np.repeat(np.arange(len(found)), list(map(len, found)))
        texts = [text for samples in found for text, _ in samples]
        spans = [spans for samples in found for _, spans in samples]
        ids = self.loaded_tokenizer.encode(
            texts, special_text=False, reject=lambda i, why: records.reject(int(owners[i]), why)
        )
        mask = span_mask(self.loaded_tokenizer, texts, ids, spans)
        if self.has_template or not self.loaded_tokenizer.adds_bos:
            # Nothing predicts a first token.
            mask.values[ids.offsets[:-1][ids.lengths > 0]] = False
        # With no template, the EOS that is yet to come is supervised.
        labelled = mask.sums() if self.has_template else np.array(list(map(len, spans)))
        records.skip(np.bincount(owners, labelled, len(found)) == 0, "no_supervised_token")
        extra_columns = self.kept and kept_columns(self.kept, records).take(owners)
        samples = Documents(ids, mask, extra_columns).only(records.live[owners])
        ledger.documents += int(records.live[owners].sum() - records.live.sum())
        ledger.text_tokens += samples.tokens
        ledger.count_lengths(samples.lengths)
        if not self.has_template:
            samples = self._delimited(samples, texts, spans, ledger)
        return replace(samples, of_records=owners)

    def _delimited(
        self, samples: Documents, texts: list[str], spans: list[Spans], ledger: Ledger
    ) -> Documents:
        ids, is_filled = self.loaded_tokenizer.role_ids, samples.lengths > 0
        bos_id = ids["bos"] if self.loaded_tokenizer.adds_bos else None
        samples = delimit(samples, is_filled, bos_id, ids["eos"], ledger, unless_present=True)
        assert samples.loss_mask is not None
        ends = [bool(s) and s[-1][1] == len(text) for text, s in zip(texts, spans, strict=True)]
        samples.loss_mask.values[samples.offsets[1:][is_filled & ends] - 1] = True
        samples.loss_mask.values[samples.offsets[:-1][is_filled]] = False
        return samples

    @functools.cached_property
    def _special_text(self) -> SpecialText:
        removed = self.rewrite.removes if self.rewrite else ()
        return SpecialText(self.loaded_tokenizer, removed, self.has_template)

    @functools.cached_property
    def _template_words(self) -> set[str]:
        sources = [finder.template.source for finder in self._finders.values()]
        return set(re.findall(r"\w+", " ".join(sources)))

    def _no_template(self) -> TokpackError:
        return TokpackError(
            f"The tokenizer {self.loaded_tokenizer.name} has no default chat template. Use the model's "
            f"instruct version, give {named('chat_template')}, or for a base model set "
            f"{named('chat_template', 'none')}."
        )


def _find_shown_keys(conversation: Conversation, finder: AnswerFinder) -> None:
    for turn, message in enumerate(conversation.messages):
        if len(message) > 2 and message["role"] == "assistant" and "tool_calls" not in message:
            keys = {key: message[key] for _, key in own_keys(message)}
            if keys and not text_of(message).strip() and finder.shows(conversation, keys):
                conversation.turns_with_shown_keys.add(turn)


def _canonical(messages: list[Message]) -> bytes:
    """Messages as JSON, without what differs by shape: call ids, text lists and reasoning keys."""
    said = [
        [
            message["role"],
            message["content"] if has_media(message) else text_of(message),
            message.get("reasoning_content") or "",
            [call["function"] for call in message.get("tool_calls", ())],
        ]
        for message in messages
    ]
    return json.dumps(said, sort_keys=True, default=str).encode()


def _content_of(transcript: Transcript) -> bytes:
    """What a record's events say, without the ids of calls. It costs a tenth of `_canonical`."""
    said: list[str] = []
    for event in transcript.events:
        value = event.value["function"] if event.kind == "call" else event.value
        said += (
            event.kind,
            event.turn.role,
            value if isinstance(value, str) else json.dumps(value, default=str),
        )
    return "\0".join(said).encode(errors="surrogatepass")


def _note(records: Records, index: int, name: str, problem: str) -> None:
    records.add(name, [index], problem)
