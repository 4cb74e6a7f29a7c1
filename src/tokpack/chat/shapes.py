"""Which columns of a record hold its conversation, and what the others say of its training."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self

from tokpack.chat.conversations import (
    Conversation,
    Message,
    Note,
    Unread,
    has_media,
    is_empty,
    text_of,
)
from tokpack.chat.messages import read_messages
from tokpack.chat.tool_calls import as_list, parsed, read_tools
from tokpack.chat.unread_fields import COLUMNS, is_blank
from tokpack.core.errors import TokpackError, listing, named, shorten
from tokpack.sources.columns import Columns, MissingColumn, absent, spellings
from tokpack.sources.source import BadRecord

MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
# Arguments of `apply_chat_template` itself, which therefore never reach a template by this way.
RESERVED_ARGUMENTS = frozenset(
    {"messages", "tools", "documents", "chat_template", "tokenize"}
    | {"add_generation_prompt", "continue_final_message", "sanitize_control_tokens"}
)
_LISTS = ("messages", "conversations")
_VERDICTS = ("label", "kto_tag")
_WEIGHTS = ("weight", "sample_weight", "loss_scale")
# Beside any shape, each of these is used, refused, or has a warning of its own.
_ALWAYS_READ = (
    *("tools", "documents", "chat_template_kwargs", "rejected_response"),
    *(*_WEIGHTS, *MEDIA_COLUMNS),
)
_OPTIONAL = (*_ALWAYS_READ, *_VERDICTS, "input", "history", "functions", "chosen", "rejected")
_OPENS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value)["']\s*:""")
_PREFERENCE = (
    "holds a preference pair, 'chosen' and 'rejected'. To train on the better answer, set "
    f"{named('completion_column', 'chosen')}, or {named('messages_column')} if one column holds the "
    "whole conversation."
)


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


@dataclass(frozen=True)
class ChatColumns(Columns):
    # For each of `content` that is a prompt, the columns that may hold its completion.
    completions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    named: tuple[str, ...] = ()  # Those that the user chose for the turns.
    system: str = "system"
    prompt_format: PromptFormat | None = None
    warns_of_others: bool = True

    def in_record(self, keys: tuple[str, ...], is_shard: bool = False) -> dict[str, str]:
        """Only here is a missing column told from a null one."""
        present = [name for name in self.content if spellings(name, keys)]
        if self.prompt_format and (lacking := [n for n in self.content if n not in present]):
            raise MissingColumn(f"{absent(lacking[0], keys)} Check {self.option}.")
        answers = (answer for name in present for answer in self.completions.get(name, [name]))
        if not any(spellings(answer, keys) for answer in answers):
            if not self.named and spellings("chosen", keys) and spellings("rejected", keys):
                raise MissingColumn(_PREFERENCE)
            if present:
                raise MissingColumn(
                    f"has {present[0]!r} but no completion: it "
                    f"{absent(self.completions[present[0]][0], keys)} Set "
                    f"{named('completion_column')}."
                )
        return super().in_record(keys, is_shard)


def chat_columns(
    messages: str | None,
    prompt: str | PromptFormat | None,
    completion: str | None,
    system: str | None,
    kept: tuple[str, ...],
) -> ChatColumns:
    remedy = (
        f"{named('messages_column')}, or {named('prompt_column')} and {named('completion_column')}"
    )
    completions: dict[str, tuple[str, ...]] = {
        "prompt": ("completion",),
        "instruction": ("output",),
    }
    completions.pop(system or "", None)
    content: tuple[str, ...] = (*_LISTS, *completions)
    prompt_format = prompt if isinstance(prompt, PromptFormat) else None
    prompts = prompt.columns if isinstance(prompt, PromptFormat) else (prompt,) if prompt else ()
    if messages:
        content, completions, remedy = (messages,), {}, named("messages_column")
    elif prompt or completion:
        content = prompts or (*completions, *_LISTS)
        usual = ("completion", "output")[: 1 + ("instruction" in map(_folded, prompts))]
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


def read_conversation(record: dict[str, Any], columns: ChatColumns) -> Conversation | None:
    """None for a record whose conversation is null. `record` holds no null values."""
    name, completion = _shape(record, columns)
    if name is None:
        return None
    # Each step takes out the columns that it reads. A named one may have a second spelling.
    others = {k: v for k, v in record.items() if k != name and k != completion}
    if others and columns.named:
        taken = set(map(_folded, columns.named))
        others = {k: v for k, v in others.items() if _folded(k) not in taken}
    if not columns.named and others.get("chosen") and others.get("rejected"):
        raise BadRecord(_PREFERENCE)
    system = others.pop(columns.system, None)
    if columns.system in columns.extra:  # The user named it, perhaps for the prompt as well.
        system = record.get(columns.system)
    unread: Unread = set()
    if completion is None:
        messages, train_flags = read_messages(as_list(record[name], name), unread)
        conversation = Conversation(messages, train_flags=train_flags, unread=unread)
    else:
        is_alpaca = name == "instruction" and name not in columns.named
        if columns.prompt_format:
            prompt = columns.prompt_format.fill(record)
        else:
            prompt = record[name] if is_alpaca else _decoded(record[name], name in _LISTS)
            if is_alpaca or (_folded(name) == "instruction" and isinstance(prompt, str)):
                prompt = _with_input(prompt, others.pop("input", ""), unread)
        conversation = _exchange(prompt, record.get(completion), unread)
        if "history" in others and isinstance(prompt, str):
            _add_history(conversation, others, must_fit=is_alpaca)
    if system and conversation.messages and not _add_system(conversation, system):
        unread.add((COLUMNS, columns.system))
    if others:
        _add_context(conversation, others)
        unread |= {(COLUMNS, k) for k, v in others.items() if _is_unread(k, v, columns)}
    return conversation


def _folded(name: str) -> str:
    return name.strip().casefold()


def _is_unread(name: str, value: Any, columns: ChatColumns) -> bool:
    is_verdict = name in _VERDICTS and str(value).strip().lower() in ("true", "false", "1", "0")
    return not (is_blank(value) or name in _ALWAYS_READ or is_verdict or name in columns.extra)


def is_undesirable(record: dict[str, Any], columns: ChatColumns) -> bool:
    """KTO's data sets hold bad answers too. In CSV the verdict is text."""
    return any(
        str(record[name]).strip().lower() == "false"
        for name in _VERDICTS
        if name in record and name not in columns.named
    )


def note_ignored_fields(record: dict[str, Any], columns: ChatColumns, note: Note) -> None:
    """Fields that another trainer would act on. A kept one reaches the trainer."""
    for name, value in record.items():
        if (
            (name in _WEIGHTS and parsed(value) not in (1, ""))
            or (name in _VERDICTS and parsed(value) == 0)
            or (name == "rejected_response" and value)
        ) and name not in (*columns.named, *columns.extra):
            problem = (
                f"has {shorten(value, 20)} in {name!r}, which changes no label; see "
                f"{named('filters')}"
            )
            note("training_fields_ignored", problem)


def _shape(record: dict[str, Any], columns: ChatColumns) -> tuple[str | None, str | None]:
    """The column of the messages or the prompt, and that of the completion."""
    unanswered: tuple[str | None, str | None] = None, None
    for name in columns.content:
        if name not in record:
            continue
        for completion in columns.completions.get(name, [None]):
            # An empty cell is CSV's null, though a prompt may well be empty.
            if record.get(completion or name, "") != "":
                return name, completion
            if completion and not unanswered[0]:
                unanswered = name, completion
    return unanswered


def _decoded(prompt: Any, is_list: bool) -> Any:
    """A prompt may be messages stored as JSON."""
    if isinstance(prompt, str) and (opening := _OPENS_MESSAGES.match(prompt)):
        return as_list(prompt, "prompt") if opening[1] or is_list else _message_or_text(prompt)
    return prompt


def _with_input(instruction: Any, input: Any, unread: Unread) -> str:
    turns = ({"role": "user", "content": text} for text in (instruction, input))
    asked, _ = read_messages(turns, unread)
    if any(map(has_media, asked)):
        raise BadRecord("has media in 'instruction' or 'input'. Write the record as messages.")
    return "\n".join(filter(None, map(text_of, asked)))


def _exchange(prompt: Any, completion: Any, unread: Unread) -> Conversation:
    """The completion may be messages stored as JSON. After a plain prompt, that is the answer."""
    if isinstance(completion, str) and _OPENS_MESSAGES.match(completion):
        # A list that repeats the prompt cannot be meant as the answer's text.
        decoded = _message_or_text(completion)
        repeats = isinstance(decoded, list) and decoded[:1] == _turns(prompt, "user")
        if repeats or not isinstance(prompt, str):
            completion = decoded
    before, train_flags = read_messages(_turns(prompt, "user"), unread)
    after, later_flags = read_messages(_turns(completion, "assistant"), unread)
    # In many preference sets, `chosen` is the whole conversation, prompt and all.
    if repeated := _end_of(before, after):
        return Conversation(after, train_flags=later_flags, prompt_turns=repeated, unread=unread)
    train_flags |= {len(before) + index: flag for index, flag in later_flags.items()}
    return Conversation(
        before + after, train_flags=train_flags, prompt_turns=len(before), unread=unread
    )


def _end_of(prompt: list[Message], whole: list[Message]) -> int:
    """Where the prompt ends in a completion that repeats it, perhaps after a system turn."""
    start = int(bool(whole) and whole[0]["role"] == "system" and whole[:1] != prompt[:1])
    stop = start + len(prompt)
    return stop if len(whole) > stop and whole[start:stop] == prompt else 0


def _message_or_text(text: str) -> Any:
    value = parsed(text)
    is_message = isinstance(value, dict) and not value.keys().isdisjoint(("role", "from"))
    return value if is_message or isinstance(value, list) else text


def _turns(value: Any, role: str) -> list[Any]:
    if isinstance(value, dict):
        return [value]
    first = value[0] if isinstance(value, list) and value else None
    is_content = isinstance(first, dict) and "type" in first and not {"role", "from"} & first.keys()
    return (
        value if isinstance(value, list) and not is_content else [{"role": role, "content": value}]
    )


def _add_history(conversation: Conversation, record: dict[str, Any], must_fit: bool) -> None:
    """Outside Alpaca's shape, a column of this name may be anything, such as a patient's history."""
    turns, history = [], parsed(record["history"] or [])
    for item in history if isinstance(history, list) else [history]:
        if isinstance(item, list) and len(item) == 2:
            turns += _turns(item[0], "user") + _turns(item[1], "assistant")
        elif isinstance(item, dict) and item.keys() & {"role", "from"}:
            turns.append(item)
        elif must_fit:
            raise BadRecord(
                f"has {shorten(item, 40)} in 'history'. Give pairs of a question and its answer."
            )
        else:
            return
    # A completion that repeats its prompt brings whatever comes before that.
    if conversation.prompt_turns == 1:
        del record["history"]
        earlier, train_flags = read_messages(turns, conversation.unread)
        later = {len(earlier) + index: flag for index, flag in conversation.train_flags.items()}
        conversation.messages[:0] = earlier
        conversation.train_flags, conversation.prompt_turns = train_flags | later, 0


def _add_system(conversation: Conversation, content: Any) -> bool:
    """Whether the conversation now opens with it. A system turn of its own stays."""
    messages, turn = conversation.messages, {"role": "system", "content": content}
    system = read_messages([turn], conversation.unread)[0][-1]
    if messages[0]["role"] != "system":
        messages.insert(0, system)
        conversation.train_flags = {
            index + 1: flag for index, flag in conversation.train_flags.items()
        }
        conversation.prompt_turns += bool(conversation.prompt_turns)
    elif is_empty(messages[0]):
        messages[0] = messages[0] | system
    return text_of(messages[0]) == text_of(system)


def _add_context(conversation: Conversation, record: dict[str, Any]) -> None:
    tools = as_list(record.get("tools"), "tools")
    conversation.tools = read_tools(tools, None if tools else record.pop("functions", None))
    conversation.documents = as_list(record.get("documents"), "documents") or None
    arguments = parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(arguments, dict):
        raise BadRecord(f"has {shorten(arguments, 40)} in 'chat_template_kwargs'. Give an object.")
    if reserved := sorted(RESERVED_ARGUMENTS & arguments.keys()):
        raise BadRecord(
            f"has {listing(reserved)} in 'chat_template_kwargs', which is no template's own "
            "argument. Remove it. Tools and documents have columns of their own."
        )
    conversation.arguments = {k: v for k, v in arguments.items() if v is not None}
