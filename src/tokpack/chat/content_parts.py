"""A turn's content as events. Content is text, or a list of parts in any API's format."""

import functools
import json
from typing import Any, Literal

from tokpack.chat.conversations import RESULT_ROLES, Unread, joined
from tokpack.chat.events import Event, StoredTurn
from tokpack.chat.tool_calls import CALL_IDS, NAMES, first_of, read_calls
from tokpack.chat.unread_fields import KEYS, is_blank, keys_beside
from tokpack.core.errors import shorten
from tokpack.sources.records import is_null
from tokpack.sources.source import BadRecord

PartKind = Literal["text", "thought", "call", "result", "media"]
_TYPES: dict[PartKind, str] = {
    "text": "text input_text output_text refusal",
    "thought": "thinking thought reasoning reasoning_text reasoning_content summary_text",
    "call": "tool_use tool_call function_call custom_tool_call server_tool_use mcp_tool_use",
    "result": "tool_result tool_response tool_output function_result function_response "
    "function_call_output custom_tool_call_output mcp_tool_result web_search_tool_result",
    "media": "file input_file document document_url inline_data file_data",
}
# Types such as `image_url` and `input_audio` hold one of these words.
_MEDIA = ("image", "audio", "video")
_GEMINI_MEDIA = ("inlinedata", "filedata")
_VALUES = ("text", "value", "content", "output", "result", "response", "reasoningText", "summary")
METADATA_KEYS = ("type", "id", "status", "signature", "thoughtSignature", "thought_signature")


def _folded(name: Any) -> str:
    """`tool_call`, `tool-call` and `toolCall` are one name."""
    return str(name).lower().replace("_", "").replace("-", "").replace(" ", "")


_KINDS = {_folded(name): kind for kind, names in _TYPES.items() for name in names.split()}


@functools.lru_cache(maxsize=256)
def kind_named(name: str) -> PartKind | None:
    name = _folded(name)
    return _KINDS.get(name) or ("media" if any(word in name for word in _MEDIA) else None)


def read_content(content: Any, turn: StoredTurn, unread: Unread) -> list[Event]:
    """Adjacent parts of text and media become one event."""
    if isinstance(content, str):
        return [Event("text", content, turn)]
    is_result = turn.role in RESULT_ROLES
    if isinstance(content, list) and all(_is_part(item, is_result) for item in content):
        return _read_parts(content, turn, unread)
    if is_result or type(content) in (int, float):
        return [Event("text", _as_text(content), turn)]
    raise BadRecord(f"has the content {shorten(content, 40)}. Give text, or a list of parts.")


def read_part(
    kind: PartKind, part: dict[str, Any], turn: StoredTurn, unread: Unread
) -> list[Event]:
    key = _key_of_value(part)
    value, read = part.get(key, ""), (key, *METADATA_KEYS, *CALL_IDS)
    call_id = first_of(part, (*CALL_IDS, "id"))
    if kind == "thought":
        unread |= keys_beside(part, (*read, "thought"))
        return [Event("thought", _thought(value, "\n\n" if key == "summary" else ""), turn)]
    if kind == "result":
        value = _unwrapped(value, key)
        media = part.get("parts")  # Gemini puts media beside the value.
        if isinstance(media, list) and media:
            value = [{"text": _as_text(value)}, *media]
        unread |= keys_beside(part, (*read, *NAMES, "parts"))
        unread |= {(KEYS, "status")} if part.get("status") == "error" else set()
        return _results(value, turn, call_id, first_of(part, NAMES), unread)
    if not key or first_of(part, NAMES):
        calls = read_calls({k: v for k, v in part.items() if k not in METADATA_KEYS}, unread)
    else:
        calls = read_calls(value, unread)
        unread |= keys_beside(part, read)
    return [Event("call", ({} if call_id is None else {"id": call_id}) | c, turn) for c in calls]


def _read_parts(parts: list[Any], turn: StoredTurn, unread: Unread) -> list[Event]:
    events: list[Event] = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if part.keys() == {"cachePoint"}:  # Bedrock's cache marker.
            continue
        kind, key = _kind_of(part)
        if kind is None:
            raise BadRecord(
                f"has a part of the unknown type {shorten(part['type'], 40)}. Give it the type text, "
                "reasoning, tool_call or tool_result, or remove it."
            )
        if kind in ("text", "media"):
            if not (events and events[-1].kind == "text"):
                events.append(Event("text", [], turn))
            events[-1].value.append(_item(kind, key, part, unread))
            continue
        if key:
            unread |= keys_beside(part, (key, *METADATA_KEYS))
        for event in read_part(kind, part[key] if key else part, turn, unread):
            if events and events[-1].kind == event.kind == "thought":
                events[-1].value += event.value
            else:
                events.append(event)
    if len(events) > 1:  # Beside other parts, text is a string, as the other formats have it.
        for event in events:
            event.value = joined([event.value]) if event.kind == "text" else event.value
    return events


def _kind_of(part: dict[str, Any]) -> tuple[PartKind | None, str]:
    """A part's kind, and the key that names it where there is no type, as in Gemini and Bedrock."""
    if part.get("type"):
        return kind_named(str(part["type"])), ""
    for key, value in part.items():
        if isinstance(value, dict) and (kind := kind_named(key)) and kind != "text":
            return kind, key
    return "thought" if part.get("thought") is True else "text", ""


def _is_part(item: Any, is_result: bool) -> bool:
    """A tool may well return a list of strings, or of objects with a `type` or a `text` of their own."""
    if not isinstance(item, dict):
        return isinstance(item, str) and not is_result
    kind, key = _kind_of(item)
    if item.keys() == {"cachePoint"}:
        return True
    if kind == "text":
        is_bare = bool(item.get("type")) or item.keys() <= {"text", "type"}
        return isinstance(item.get(_key_of_value(item)), str) and (is_bare or not is_result)
    is_media = (
        any(word in str(item.get("type")) for word in _MEDIA) or _folded(key) in _GEMINI_MEDIA
    )
    is_alone = not key or item.keys() <= {key, *METADATA_KEYS}
    return not is_result or (is_alone and (kind == "result" or is_media))


def _key_of_value(part: dict[str, Any]) -> str:
    present = [key for key in (str(part.get("type")), *_VALUES) if not is_null(part.get(key))]
    return next((key for key in present if not is_blank(part[key])), present[0] if present else "")


def _item(kind: PartKind, key: str, part: dict[str, Any], unread: Unread) -> dict[str, Any]:
    """A part of text or media in the format of transformers."""
    if kind == "text":
        unread |= keys_beside(part, (key := _key_of_value(part), "thought", *METADATA_KEYS))
        return {"type": "text", "text": part[key]}
    if not key:
        return part
    hint = f"{key} {first_of(part[key], ('mimeType', 'mime_type'))}"
    return part | {"type": next((word for word in _MEDIA if word in hint), "file")}


def _thought(value: Any, separator: str) -> str:
    """Reasoning may itself be a list of parts."""
    parts = value if isinstance(value, list) else [value]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    has_media = any(isinstance(part, dict) and _kind_of(part)[0] == "media" for part in parts)
    if has_media or not all(isinstance(text, str) for text in texts):
        raise BadRecord(f"has the reasoning {shorten(value, 40)}. Give text.")
    return separator.join(map(str, texts))


def _unwrapped(value: Any, key: str) -> Any:
    """A result, without the envelope that its API defines."""
    if key == "response" and isinstance(value, dict) and value.keys() == {"output"}:  # Gemini
        return _as_text(value["output"])
    if key == "output" and isinstance(value, dict) and value.keys() == {"type", "value"}:  # AI SDK
        return value["value"]
    is_single = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)
    return value[0]["json"] if is_single and value[0].keys() == {"json"} else value  # Bedrock


def _results(value: Any, turn: StoredTurn, call_id: Any, name: Any, unread: Unread) -> list[Event]:
    inner = read_content(value, StoredTurn("tool", {}), unread) or [Event("text", "", turn)]
    return [
        Event("result", joined([each.value]), turn, call_id, name)
        if each.kind == "text"
        else Event("result", each.value, turn, each.call_id or call_id, each.name or name)
        for each in inner
    ]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
