"""What was said in a chat record, in order. Every shape is read into this one list.

{"role": "assistant", "content": [text, tool_use, tool_result, text]}   one stored turn
text   call   result   text                                             four events
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokpack.chat.conversations import Message, Unread

# "keys" stands for a turn with no content, of whose other keys a template may show something.
Kind = Literal["thought", "text", "call", "result", "keys"]


@dataclass(slots=True, eq=False)
class StoredTurn:
    """The fields of an input turn other than its content."""

    role: str
    keys: Message  # Passed on to the template.
    is_trained: bool | None = None  # None without a train flag.
    is_in_prompt: bool = False
    has_text: bool = True
    is_preamble: bool = False  # More of the same answer follows.


@dataclass(slots=True, eq=False)
class Event:
    kind: Kind
    value: Any  # Text, a list of content items, or for a call its object.
    turn: StoredTurn
    # A result's link to its call: the id, and the function's name.
    call_id: Any = None
    name: Any = None


@dataclass(slots=True)
class Transcript:
    events: list[Event]
    unread: Unread
    tools: list[Any] | None = None
    documents: list[Any] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # For the template.
