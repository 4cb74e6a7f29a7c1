"""Tool calls and tool definitions, from each tool's spelling to the one that templates read."""

import json
from typing import Any

from tokpack.chat.conversations import Unread
from tokpack.chat.unread_fields import keys_beside
from tokpack.core.errors import shorten
from tokpack.sources.source import BadRecord

# Llama says `parameters`, Anthropic `input`, and LangChain `args`.
_ARGUMENTS = ("arguments", "parameters", "input", "args")
_OF_A_CALL = ("id", "type", "index", "function")


def parsed(value: Any) -> Any:
    """What JSON text holds. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def as_list(value: Any, column: str) -> list[Any]:
    """In CSV, and in many Parquet files, a list is stored as JSON text."""
    if not isinstance(items := parsed(value or []), list):
        raise BadRecord(f"has {shorten(value, 40)} in {column!r}. Give a list, or a list as JSON.")
    return items


def read_calls(value: Any, unread: Unread) -> list[dict[str, Any]]:
    """One call or a list, as JSON text or not."""
    calls = parsed(value)
    return [_call(parsed(c), unread) for c in (calls if isinstance(calls, list) else [calls])]


def read_tools(tools: Any, functions: Any) -> list[Any] | None:
    """`functions` is the column of OpenAI's older format."""
    if not tools:
        tools = [{"type": "function", "function": f} for f in as_list(functions, "functions")]
    return [_tool(parsed(tool)) for tool in as_list(tools, "tools")] or None


def _call(call: Any, unread: Unread) -> dict[str, Any]:
    function = parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadRecord(
            f"has the tool call {shorten(call, 50)}. Give each call a name and arguments, as JSON."
        )
    key = next((key for key in _ARGUMENTS if function.get(key) not in (None, "")), "")
    arguments = function[key] if key else {}
    unread |= keys_beside(function, ("name", key, *_OF_A_CALL))
    if function is not call:
        unread |= keys_beside(call, _OF_A_CALL)
    if isinstance(decoded := parsed(arguments), dict):
        arguments = decoded
    if function is call:
        call = {"id": call["id"]} if call.get("id") else {}
        function = {"name": function["name"]}
    kind = call.get("type") or "function"
    return call | {"type": kind, "function": function | {"arguments": arguments}}


def _tool(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise BadRecord(f"has the tool {shorten(tool, 40)}. Give each tool as a JSON object.")
    if "input_schema" not in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}
