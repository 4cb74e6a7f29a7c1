"""The one form of a chat record. Nothing that takes it knows of the shape that it came in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

# A role and a content, which is text or a list of content items. Calls are as transformers takes them:
# {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
Message = dict[str, Any]
# Counts something under a name in the ledger. With a phrase about the record, it is warned about.
Note = Callable[[str, str], None]
# Names that nothing reads, each after the phrase that warns of it.
Unread = set[tuple[str, str]]

REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    documents: list[Any] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    # Whether a turn is to be trained on, by its index, where it says so itself.
    train_flags: Mapping[int, bool] = field(default_factory=dict)
    prompt_turns: int = 0  # So many turns come before a completion.
    unread: Unread = field(default_factory=set, repr=False)


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(item["text"] for item in content if item["type"] == "text")


def has_media(message: Message) -> bool:
    content = message["content"]
    return not isinstance(content, str) and any(item["type"] != "text" for item in content)


def is_empty(message: Message) -> bool:
    return not (
        text_of(message).strip()
        or message.get("tool_calls")
        or str(message.get("reasoning_content") or "").strip()
        or has_media(message)
    )


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}
