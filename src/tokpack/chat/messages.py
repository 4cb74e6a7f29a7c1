"""Turns, as ShareGPT, ms-swift, OpenAI, Anthropic and torchtune write them, as messages."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokpack.chat.conversations import REASONING, Message, Unread
from tokpack.chat.tool_calls import parsed, read_calls
from tokpack.chat.unread_fields import KEYS, ROLES, is_blank, keys_beside, own_keys
from tokpack.core.errors import shorten
from tokpack.sources.records import is_null
from tokpack.sources.source import BadRecord

_PLAIN_ROLES = ("user", "assistant", "system")
_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(["observation", "tool_response", "function_response", "function"], "tool"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", *_CALL_ROLES], "assistant"),
}
_KNOWN_ROLES = {*_PLAIN_ROLES, *_ROLES, "tool", "ipython", "developer"}
_CONTENT_KEYS = ("content", "value", "refusal", "tool_calls", "function_call", *REASONING)
# Each flag, and the value by which it says that a turn is trained on.
_TRAIN_FLAGS = {
    **dict.fromkeys(["weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], 1),
    **dict.fromkeys(["train", "training", "trainable", "loss"], 1),
    "masked": 0,
}
_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_response", "function_response")
# Types such as `image_url` and `input_audio` hold one of these words.
_MEDIA = ("image", "audio", "video")
_FILES = ("file", "input_file", "document")
_CALL_IDS = ("tool_use_id", "tool_call_id")


def read_messages(turns: Iterable[Any], unread: Unread) -> tuple[list[Message], dict[int, bool]]:
    """The messages, and by index whether each one that has a flag is to be trained on."""
    messages: list[Message] = []
    train_flags: dict[int, bool] = {}
    for turn in turns:
        if (
            type(turn) is dict
            and len(turn) == 2
            and turn.get("role") in _PLAIN_ROLES
            and type(turn.get("content")) is str
        ):
            messages.append(turn)
            continue
        role, message = _fields(turn, unread)
        flag = _pop_flag(message)
        if role in _CALL_ROLES:
            message |= _call_turn(message["content"])
        made = _messages(message, unread)
        # ms-swift gives each of an answer's calls a turn of its own, after the answer's text.
        if role in _CALL_ROLES and _continues(messages, train_flags, made[-1], flag):
            calls = [*messages[-1].get("tool_calls", []), *made[-1].get("tool_calls", [])]
            messages[-1] = messages[-1] | {"tool_calls": calls}
            unread |= own_keys(made[-1])
            continue
        if flag is not None:
            train_flags |= dict.fromkeys(range(len(messages), len(messages) + len(made)), flag)
        messages += made
    return messages, train_flags


def _fields(turn: Any, unread: Unread) -> tuple[str, Message]:
    """The role as it is written, and the turn with its fields under their usual names."""
    turn = parsed(turn)
    message = {k: v for k, v in turn.items() if not is_null(v)} if isinstance(turn, dict) else {}
    role = message.get("role", message.pop("from", None))
    if not isinstance(role, str) or turn.keys().isdisjoint(_CONTENT_KEYS):
        remedy = "Give each a role and content, or from and value."
        if isinstance(turn, dict) and role is None:
            remedy += " If the object is itself a prompt or an answer, store it as JSON text."
        raise BadRecord(f"has the message {shorten(turn, 50)}. {remedy}")
    written, role = role, role.strip().lower()
    if role not in _KNOWN_ROLES:
        unread.add((ROLES, written))
    value = message.pop("value", "")
    content = message.get("content", value)
    if is_blank(content):
        content = message.pop("refusal", content) if is_blank(value) else value
    elif not is_blank(value) and value != content:
        unread.add((KEYS, "value"))
    return role, message | {"role": _ROLES.get(role, role), "content": content}


def _pop_flag(message: Message) -> bool | None:
    if name := _partial_flag(message):
        raise BadRecord(
            f"has a turn with {name}, but a turn is supervised whole or not at all. Remove it."
        )
    said = set()
    for name, trained in _TRAIN_FLAGS.items():
        if (value := message.pop(name, None)) is None:
            continue
        if value not in (0, 1):
            raise BadRecord(
                f"has a turn whose {name} is {shorten(value, 20)}. Labels cannot weigh a turn, "
                "so give 0 or 1, or false or true."
            )
        said.add(value == trained)
    return all(said) if said else None


def _partial_flag(message: Message) -> str | None:
    """axolotl flags ranges of an answer's text, or its content items."""
    if message["role"] == "assistant" and isinstance(message["content"], list):
        for item in message["content"]:
            for name in item.keys() & _TRAIN_FLAGS.keys() if isinstance(item, dict) else ():
                if item[name] == 1 - _TRAIN_FLAGS[name]:
                    return f"{name} in a part"
    return next(filter(message.get, ("train_detail", "training_detail")), None)


def _call_turn(content: Any) -> Message:
    """LLaMA-Factory lets reasoning come before the JSON of a call."""
    thought = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, closing, content = content.partition("</think>")
        thought += closing
    return {"content": thought, "tool_calls": content or [content]}


def _continues(
    messages: list[Message], train_flags: dict[int, bool], call: Message, flag: bool | None
) -> bool:
    return (
        bool(messages)
        and messages[-1]["role"] == "assistant"
        and not (call["content"] or "reasoning_content" in call)
        and train_flags.get(len(messages) - 1, True) == (flag is not False)
    )


def _messages(message: Message, unread: Unread) -> list[Message]:
    """One message, unless it holds Anthropic's results, each of which is a turn."""
    given = message.pop("tool_calls", None) or message.pop("function_call", None)
    content = _read_content(message["content"], message["role"], unread)
    message["content"] = content.shown
    if calls := (read_calls(given, unread) if given else []) + content.calls:
        message["tool_calls"] = calls
    if content.reasoning:
        message["thinking"] = f"{message.get('thinking', '')}{content.reasoning}"
    # Templates know reasoning by different names. transformers fills in the same two.
    thoughts = [message[name] for name in REASONING if name in message]
    if thoughts and message["role"] == "assistant":
        reasoning = next(filter(None, thoughts), thoughts[0])
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
        message["thinking"] = message["thinking"] or reasoning
    if not content.results or content.shown or calls or content.reasoning:
        return [*content.results, message]
    unread |= own_keys(message)
    return content.results


@dataclass(slots=True)
class _Content:
    """What a turn's content items hold."""

    shown: str | list[dict[str, Any]] = ""  # Text and media.
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def _read_content(content: Any, role: str, unread: Unread) -> _Content:
    if isinstance(content, str):
        return _Content(content)
    if isinstance(content, list) and all(_is_item(item, role) for item in content):
        return _of_items(content, unread)
    if role == "tool" or type(content) in (int, float):
        return _Content(json.dumps(content, ensure_ascii=False, default=str))
    raise BadRecord(f"has the content {shorten(content, 40)}. Give text, or a list of parts.")


def _is_item(item: Any, role: str) -> bool:
    if not isinstance(item, dict):
        return isinstance(item, str)
    kind = item.get("type") or "text"
    if kind in _TEXTS and not isinstance(item.get(_key_of_text(item)), str):
        return False
    if role != "tool":
        return True
    # A tool may well return a list of objects that have a `type`, or a `text` among other keys.
    if not item.get("type"):
        return item.keys() <= {"text", "type"}
    return kind in _TEXTS + _RESULTS or _is_media(kind)


def _is_media(kind: Any) -> bool:
    return any(word in str(kind) for word in _MEDIA)


def _key_of_text(item: dict[str, Any]) -> str:
    keys = (str(item.get("type")), "text", "value", "content")
    present = [key for key in keys if not is_null(item.get(key))]
    return next((key for key in present if not is_blank(item[key])), present[0] if present else "")


def _of_items(items: list[Any], unread: Unread) -> _Content:
    content, shown = _Content(), []
    for item in items:
        item = {"text": item} if isinstance(item, str) else item
        kind, key = item.get("type") or "text", _key_of_text(item)
        value, read = item.get(key, ""), {"type", key}
        if kind in _TEXTS:
            shown.append({"type": "text", "text": value})
        elif kind in _THOUGHTS:
            if not isinstance(value, str):
                raise BadRecord(f"has the reasoning {shorten(value, 40)}. Give text.")
            content.reasoning += value
        elif kind in _CALLS and (not key or "name" in item):
            content.calls += read_calls(item | {"type": "function"}, unread)
            continue
        elif kind in _CALLS:
            call_id = item.get("id") or item.get("tool_call_id")
            named = {"id": call_id} if call_id else {}
            content.calls += [named | call for call in read_calls(value, unread)]
            read |= {"id", "tool_call_id"}
        elif kind in _RESULTS:
            content.results += _results(item, value, unread)
            read |= set(_CALL_IDS)
        elif _is_media(kind) or kind in _FILES:
            shown.append(item)
            continue
        else:
            raise BadRecord(
                f"has a part of the unknown type {shorten(kind, 40)}. Give it the type text, "
                "reasoning, tool_call or tool_result, or remove it."
            )
        unread |= keys_beside(item, read)
    # What is left of Anthropic's items is plain text, as the other formats would have it.
    content.shown = _joined(shown) if len(shown) < len(items) else shown or ""
    return content


def _results(item: dict[str, Any], value: Any, unread: Unread) -> list[Message]:
    inner = _read_content(value, "tool", unread)
    if inner.results and not inner.shown:
        return inner.results
    call_id = next(filter(None, map(item.get, _CALL_IDS)), None)
    result = {"role": "tool", "content": _joined(inner.shown)}
    return [*inner.results, result | ({"tool_call_id": call_id} if call_id else {})]


def _joined(items: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(items, str) or any(item["type"] != "text" for item in items):
        return items
    return "".join(item["text"] for item in items)
