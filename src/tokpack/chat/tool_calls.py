"""Tool calls and tool definitions, from each tool's spelling to the one that templates read."""

import json
from collections.abc import Iterable
from typing import Any

from tokpack.chat.conversations import Unread
from tokpack.chat.unread_fields import is_blank, keys_beside
from tokpack.core.errors import shorten
from tokpack.sources.source import BadRecord

# Llama says `parameters`, Anthropic `input`, and LangChain `args`.
_ARGUMENTS = ("arguments", "parameters", "input", "args")
NAMES = ("name", "toolName", "tool_name")
# A Responses item has a `call_id` beside its own `id`. SWE-agent's is a list of one.
CALL_IDS = (
    *("tool_call_id", "call_id", "tool_use_id", "toolCallId", "toolUseId", "callId"),
    "tool_call_ids",
)
_CALL_KEYS = ("id", "type", "index", "function", *CALL_IDS)
_DECLARATIONS = ("functionDeclarations", "function_declarations")
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")


def first_of(keys: dict[str, Any], names: Iterable[str]) -> Any:
    """The first of these values that is not blank, or None."""
    for name in names:
        if name in keys and not is_blank(value := keys[name]):
            is_listed = name == "tool_call_ids" and isinstance(value, list) and len(value) == 1
            return value[0] if is_listed else value
    return None


def parsed(value: Any) -> Any:
    """Parse JSON text, and leave any other value as it is."""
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
    calls = parsed(value)
    return [_call(parsed(c), unread) for c in (calls if isinstance(calls, list) else [calls])]


def is_declaration(tool: Any) -> bool:
    """Gemini takes one object of declarations instead of a list of tools."""
    return isinstance(tool, dict) and first_of(tool, _DECLARATIONS) is not None


def read_tools(tools: Any) -> list[Any] | None:
    return [each for tool in as_list(tools, "tools") for each in _tools(parsed(tool))] or None


def _call(call: Any, unread: Unread) -> dict[str, Any]:
    function = parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(name := first_of(function, NAMES), str)):
        raise BadRecord(
            f"has the tool call {shorten(call, 50)}. Give each call a name and arguments, as JSON."
        )
    key = next((key for key in _ARGUMENTS if function.get(key) not in (None, "")), "")
    arguments = function[key] if key else {}
    unread |= keys_beside(function, (*NAMES, key, *_CALL_KEYS))
    if function is not call:
        unread |= keys_beside(call, _CALL_KEYS)
    if isinstance(decoded := parsed(arguments), dict):
        arguments = decoded
    call_id = first_of(call, (*CALL_IDS, "id"))
    if function is call:
        call, function = {}, {}
    if call_id is not None:
        call = call | {"id": call_id}
    kind = call.get("type") or "function"
    return call | {"type": kind, "function": function | {"name": name, "arguments": arguments}}


def _tools(tool: Any) -> list[dict[str, Any]]:
    """A tool as a list, since Gemini's declares several functions. A bare function stays as it is."""
    if declared := first_of(_object(tool), _DECLARATIONS):
        functions = [_lower_types(each) for each in as_list(declared, "tools")]
    elif isinstance(tool.get("toolSpec"), dict):  # Bedrock
        functions = [tool["toolSpec"]]
    elif first_of(tool, _SCHEMAS) is not None or "input_schema" in tool:
        functions = [{k: v for k, v in tool.items() if k in ("name", "description", *_SCHEMAS)}]
    elif tool.get("type") == "function" and "name" in tool and "function" not in tool:  # Responses
        functions = [{k: v for k, v in tool.items() if k != "type"}]
    else:
        return [tool]
    return [{"type": "function", "function": _function(each)} for each in functions]


def _object(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        raise BadRecord(f"has the tool {shorten(tool, 40)}. Give each tool as a JSON object.")
    return tool


def _function(function: Any) -> dict[str, Any]:
    renamed = {"parameters" if k in _SCHEMAS else k: v for k, v in _object(function).items()}
    schema = renamed.get("parameters")
    is_wrapped = isinstance(schema, dict) and schema.keys() == {"json"}  # Bedrock
    return renamed | {"parameters": schema["json"]} if schema and is_wrapped else renamed


def _lower_types(value: Any) -> Any:
    """Gemini writes the types of JSON Schema in capitals."""
    if isinstance(value, dict):
        return {
            key: item.lower() if key == "type" and item in _GEMINI_TYPES else _lower_types(item)
            for key, item in value.items()
        }
    return list(map(_lower_types, value)) if isinstance(value, list) else value
