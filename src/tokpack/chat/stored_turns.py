"""Turns as events, however they were stored: as messages, or as the items of an API's log."""

import functools
from collections.abc import Iterable
from typing import Any

from tokpack.chat.content_parts import METADATA_KEYS, PartKind, kind_named, read_content, read_part
from tokpack.chat.conversations import REASONING, RESULT_ROLES, THINK_BLOCK, Message, Unread, joined
from tokpack.chat.events import Event, StoredTurn
from tokpack.chat.tool_calls import CALL_IDS, NAMES, first_of, parsed, read_calls
from tokpack.chat.train_flags import pop_flag
from tokpack.chat.unread_fields import KEYS, ROLES, is_blank
from tokpack.core.errors import shorten
from tokpack.sources.records import is_null
from tokpack.sources.source import BadRecord

_PLAIN_ROLES = ("user", "assistant", "system")
_ROLES = {
    **{role: role for role in (*_PLAIN_ROLES, *RESULT_ROLES, "developer")},
    "human": "user",
    **dict.fromkeys(["observation", "function"], "tool"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model"], "assistant"),
}
# A role or a type may name a kind of part, as `function_call` does.
_ROLE_OF_KIND = {"thought": "assistant", "call": "assistant", "result": "tool"}
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}
_CALLS = ("tool_calls", "toolCalls", "function_call")
_CONTENT_KEYS = ("content", "value", "parts", "refusal", "function_calls", *_CALLS, *REASONING)
_LINKS = frozenset((*CALL_IDS, *NAMES)) - {"name"}
_CHANNELS = ("analysis", "commentary", "final", "final_answer")
_NAMESPACE = "functions."  # Harmony puts it before a function's name.


def read_events(turns: Iterable[Any], unread: Unread) -> list[Event]:
    """Each turn gives at least one event."""
    events = []
    for turn in turns:
        if (
            type(turn) is dict
            and len(turn) == 2
            and (role := turn.get("role")) in _PLAIN_ROLES
            and type(content := turn.get("content")) is str
        ):
            events.append(Event("text", content, StoredTurn(role, {})))
        else:
            events += _read_turn(parsed(turn), unread)
    return events


def written_role(turn: Any) -> str | None:
    """A turn's role as it is stored. Any other value, or an item with no role, gives None."""
    if not isinstance(turn, dict):
        return None
    role = turn.get("role") or turn.get("from")
    if role is None and isinstance(turn.get("author"), dict):
        role = turn["author"].get("role")
    if role is None:  # Gemini leaves out the user's role.
        role = "user" if "parts" in turn else _LANGCHAIN_ROLES.get(str(turn.get("type")))
    return role if isinstance(role, str) else None


def is_message(turn: Any) -> bool:
    return written_role(turn) is not None and not turn.keys().isdisjoint(_CONTENT_KEYS)


def is_clearly_a_turn(value: Any) -> bool:
    """Whether a value can only be a turn, and not, say, an answer's own JSON."""
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return is_message({key: item for key, item in value.items() if key != "value"})
    if "from" in value:
        return is_message(value)
    is_linked = "call_id" in value or isinstance(value.get("summary"), list)
    return is_linked and kind_named(str(value.get("type"))) in _ROLE_OF_KIND


@functools.lru_cache(maxsize=256)
def standard_role(written: str) -> str | None:
    role = written.strip().lower()
    if role.startswith(_NAMESPACE):
        return "tool"
    return _ROLES.get(role) or _ROLE_OF_KIND.get(kind_named(role) or "")


def _read_turn(given: Any, unread: Unread) -> list[Event]:
    if isinstance(given, dict) and given.keys() == {"type", "data"} and is_message(given["data"]):
        given = given["data"]  # LangChain's envelope.
    keys = {k: v for k, v in given.items() if not is_null(v)} if isinstance(given, dict) else {}
    written = written_role(given)
    if written and "role" not in keys and "from" not in keys:
        author = keys.pop("author", None)
        keys = (author if isinstance(author, dict) else {}) | keys
        keys.pop("type", None)
    for name in ("role", "from"):
        keys.pop(name, None)
    if kind := _kind_of_item(keys, written):
        turn = StoredTurn(_ROLE_OF_KIND[kind], {}, pop_flag(keys))
        return read_part(kind, keys, turn, unread) or [Event("text", "", turn)]
    if written is None or not is_message(given):
        raise _bad_turn(given, written)
    if (role := standard_role(written)) is None:
        unread.add((ROLES, written))
    if keys.get("type") == "message":
        keys = {k: v for k, v in keys.items() if k not in METADATA_KEYS}
    content = _pop_content(keys, unread)
    turn = StoredTurn(role or written.strip().lower(), keys)
    turn.is_trained = pop_flag(keys, content if role == "assistant" else None)
    if turn.role in RESULT_ROLES:
        return _results(content, written, turn, unread)
    events = _content_events(content, kind_named(written), turn, unread)
    kinds = [event.kind for event in events]
    turn.has_text = "text" in kinds
    # Calls that are listed beside the content come before any result in it.
    index = kinds.index("result") if role == "assistant" and "result" in kinds else len(events)
    events[index:index] = _listed_calls(events, turn, unread)
    events[:0] = _listed_thought(events, turn)
    return events or [Event("text" if all(map(is_blank, turn.keys.values())) else "keys", "", turn)]


def _kind_of_item(keys: Message, role: str | None) -> PartKind | None:
    """The kind of a turn that is itself a part, as the items of OpenAI's Responses are."""
    kind = kind_named(str(keys["type"])) if "type" in keys else None
    if role and not kind and keys.keys().isdisjoint(_CONTENT_KEYS) and keys:
        kind = kind_named(role)
    return kind if kind in _ROLE_OF_KIND and not first_of(keys, _CALLS[:2]) else None


def _bad_turn(given: Any, role: str | None) -> BadRecord:
    remedy = "Give each a role and content, or from and value."
    if isinstance(given, dict) and role is None:
        remedy += " If the object is itself a prompt or an answer, store it as JSON text."
    return BadRecord(f"has the message {shorten(given, 50)}. {remedy}")


def _pop_content(keys: Message, unread: Unread) -> Any:
    """Take the first content that is not blank, or else a `refusal`."""
    content = keys.pop("content", "")
    for name in ("value", "parts"):
        if (other := keys.pop(name, None)) is None:
            continue
        if is_blank(content):
            content = content if is_blank(other) else other
        elif not is_blank(other) and other != content:
            unread.add((KEYS, name))
    return keys.pop("refusal", content) if is_blank(content) else content


def _listed_thought(events: list[Event], turn: StoredTurn) -> list[Event]:
    """The reasoning in a key, unless a part has it too. The key stays for templates that read it."""
    thought = first_of(turn.keys, REASONING) if turn.role == "assistant" else None
    if not isinstance(thought, str) or ("thought", thought) in [(e.kind, e.value) for e in events]:
        return []
    return [Event("thought", thought, turn)]


def _content_events(
    content: Any, kind: PartKind | None, turn: StoredTurn, unread: Unread
) -> list[Event]:
    """Read a turn's content. `kind` is the kind of part that its role names, if any."""
    if kind == "call":
        # LLaMA-Factory lets reasoning come before the JSON of a call.
        thought = THINK_BLOCK.match(content) if isinstance(content, str) else None
        calls = read_calls((content[thought.end() :] if thought else content) or [content], unread)
        if len(calls) == 1 and (call_id := first_of(turn.keys, CALL_IDS)) is not None:
            calls[0]["id"] = call_id
            turn.keys = {key: value for key, value in turn.keys.items() if key not in CALL_IDS}
        said = [Event("text", thought[0], turn)] if thought else []
        return said + [Event("call", call, turn) for call in calls]
    events = [
        event
        for event in read_content(content, turn, unread)
        if event.kind in ("call", "result") or not is_blank(event.value)
    ]
    if turn.role != "assistant":
        # Results belong right after their calls, wherever the user's turn has them.
        return sorted(events, key=lambda event: event.kind != "result")
    channel, recipient = _pop_channel(turn.keys)
    turn.is_preamble = channel == "commentary"
    for event in (event for event in events if event.kind == "text"):
        if recipient:
            call = {"name": recipient.removeprefix(_NAMESPACE), "arguments": _text(event)}
            event.kind, (event.value,) = "call", read_calls(call, unread)
        elif kind == "thought" or channel == "analysis":
            event.kind, event.value = "thought", _text(event)
    return events


def _pop_channel(keys: Message) -> tuple[str | None, str | None]:
    """Harmony's channel, which the Responses API calls a phase, and the tool that is addressed."""
    if not keys:
        return None, None
    channels = [keys.pop(name) for name in ("channel", "phase") if keys.get(name) in _CHANNELS]
    channel, recipient = next(iter(channels), None), keys.get("recipient")
    # With no channel, the recipient may be a person.
    if isinstance(recipient, str) and (channel or recipient.startswith(_NAMESPACE)):
        del keys["recipient"]
        if recipient not in ("", "all", "user"):
            keys.pop("content_type", None)
            return None, recipient
    return channel, None


def _text(event: Event) -> str:
    if not isinstance(text := joined([event.value]), str):
        raise BadRecord("has media in its reasoning or in a call. Give text.")
    return text


def _listed_calls(events: list[Event], turn: StoredTurn, unread: Unread) -> list[Event]:
    """The calls in a turn's keys, without those that LangChain repeats from its parts."""
    given = {key: parsed(turn.keys.pop(key)) for key in _CALLS if key in turn.keys}
    listed, *others = list(filter(given.get, given)) or [""]
    unread |= {(KEYS, key) for key in others}
    known = {str(e.value["id"]) for e in events if e.kind == "call" and "id" in e.value}
    calls = read_calls(given[listed], unread) if listed else []
    return [Event("call", call, turn) for call in calls if str(call.get("id")) not in known]


def _results(content: Any, role: str, turn: StoredTurn, unread: Unread) -> list[Event]:
    keys = turn.keys
    call_id = first_of(keys, CALL_IDS)
    name = role if role.startswith(_NAMESPACE) else first_of(keys, NAMES)
    if keys.get("recipient") == "assistant":
        del keys["recipient"]
    _pop_channel(keys)
    for key in _LINKS.intersection(keys):
        del keys[key]
    unread |= {(KEYS, key) for key in _CALLS if key in keys and parsed(keys.pop(key))}
    events = read_content(content, turn, unread) or [Event("text", "", turn)]
    for event in events:
        if len(events) == 1 or event.kind == "text":
            event.call_id = call_id if event.call_id is None else event.call_id
            event.name = str(event.name or name or "").removeprefix(_NAMESPACE) or None
        event.kind = "result"
    return events
