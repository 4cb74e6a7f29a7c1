"""A turn's content. Its parts may be text, media, reasoning, calls and the results of calls."""

import json
from dataclasses import dataclass, field
from typing import Any

from tokpack.chat.conversations import Message, Unread
from tokpack.chat.tool_calls import read_calls
from tokpack.chat.unread import is_blank, keys_beside
from tokpack.core.errors import shorten
from tokpack.sources.records import is_null
from tokpack.sources.source import BadRecord

_TEXTS = ("text", "input_text", "output_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "tool_response", "function_response")
# Types such as `image_url` and `input_audio` hold one of these words.
_MEDIA = ("image", "audio", "video")
_FILES = ("file", "input_file", "document")
_CALL_IDS = ("tool_use_id", "tool_call_id")


@dataclass(slots=True)
class Content:
    shown: str | list[dict[str, Any]] = ""  # Text and media.
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_content(content: Any, role: str, unread: Unread) -> Content:
    if isinstance(content, str):
        return Content(content)
    if isinstance(content, list) and all(_is_part(part, role) for part in content):
        return _of_parts(content, unread)
    if role == "tool" or type(content) in (int, float):
        return Content(json.dumps(content, ensure_ascii=False, default=str))
    raise BadRecord(f"has the content {shorten(content, 40)}. Give text, or a list of parts.")


def _is_part(part: Any, role: str) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str)
    kind = part.get("type") or "text"
    if kind in _TEXTS and not isinstance(part.get(_key_of_text(part)), str):
        return False
    if role != "tool":
        return True
    # A tool may well return a list of objects that have a `type`, or a `text` among other keys.
    if not part.get("type"):
        return part.keys() <= {"text", "type"}
    return kind in _TEXTS + _RESULTS or _is_media(kind)


def _is_media(kind: Any) -> bool:
    return any(word in str(kind) for word in _MEDIA)


def _key_of_text(part: dict[str, Any]) -> str:
    keys = (str(part.get("type")), "text", "value", "content")
    present = [key for key in keys if not is_null(part.get(key))]
    return next((key for key in present if not is_blank(part[key])), present[0] if present else "")


def _of_parts(parts: list[Any], unread: Unread) -> Content:
    content, shown = Content(), []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        kind, key = part.get("type") or "text", _key_of_text(part)
        value, read = part.get(key, ""), {"type", key}
        if kind in _TEXTS:
            shown.append({"type": "text", "text": value})
        elif kind in _THOUGHTS:
            if not isinstance(value, str):
                raise BadRecord(f"has the reasoning {shorten(value, 40)}. Give text.")
            content.reasoning += value
        elif kind in _CALLS and (not key or "name" in part):
            content.calls += read_calls(part | {"type": "function"}, unread)
            continue
        elif kind in _CALLS:
            call_id = part.get("id") or part.get("tool_call_id")
            named = {"id": call_id} if call_id else {}
            content.calls += [named | call for call in read_calls(value, unread)]
            read |= {"id", "tool_call_id"}
        elif kind in _RESULTS:
            content.results += _results(part, value, unread)
            read |= set(_CALL_IDS)
        elif _is_media(kind) or kind in _FILES:
            shown.append(part)
            continue
        else:
            raise BadRecord(
                f"has a part of the unknown type {shorten(kind, 40)}. Give it the type text, "
                "reasoning, tool_call or tool_result, or remove it."
            )
        unread |= keys_beside(part, read)
    # What is left of Anthropic's parts is plain text, as the other formats would have it.
    content.shown = _joined(shown) if len(shown) < len(parts) else shown or ""
    return content


def _results(part: dict[str, Any], value: Any, unread: Unread) -> list[Message]:
    inner = read_content(value, "tool", unread)
    if inner.results and not inner.shown:
        return inner.results
    call_id = next(filter(None, map(part.get, _CALL_IDS)), None)
    result = {"role": "tool", "content": _joined(inner.shown)}
    return [*inner.results, result | ({"tool_call_id": call_id} if call_id else {})]


def _joined(parts: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(parts, str) or any(part["type"] != "text" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)
