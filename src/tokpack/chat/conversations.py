"""A chat record in the form that a template takes, whatever shape it was stored in."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Content = str | list[dict[str, Any]]  # Text, or items of text and media.
# A role and a content. Calls are as transformers takes them:
# {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
Message = dict[str, Any]
# Counts a case under a name in the ledger, and warns if given a phrase about the record.
Note = Callable[[str, str], None]
# Pairs of a warning's phrase and a name that nothing reads.
Unread = set[tuple[str, str]]
# A span of an answer: "thought", "text" or "stop", or a call by its number in the turn.
Slot = str | int

REASONING = ("reasoning_content", "thinking", "reasoning")
RESULT_ROLES = ("tool", "ipython")
THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass(frozen=True)
class ToolStyle:
    """What a template can do with calls and their results."""

    takes_parallel_calls: bool
    links_by_id: bool  # The text shows which call a result answers, in any order.
    prints_ids: bool
    needs_ids: bool


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    documents: list[Any] | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    # The train flags of the turns that have one, by index.
    train_flags: dict[int, bool] = field(default_factory=dict)
    # The masked slots of answers that were stored as several turns with different flags.
    untrained_slots: dict[int, set[Slot]] = field(default_factory=dict)
    # The answers of which the template shows a key, such as OLMo's `function_calls`.
    turns_with_shown_keys: set[int] = field(default_factory=set)
    prompt_turns: int = 0  # The number of turns before the completion.
    unread: Unread = field(default_factory=set, repr=False)

    def is_empty(self, turn: int) -> bool:
        return is_empty(self.messages[turn]) and turn not in self.turns_with_shown_keys


def text_of(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(item["text"] for item in content if item["type"] == "text")


def joined(contents: Sequence[Content], separator: str = "") -> Content:
    """Join contents into one text, or into a list of items if any has media."""
    items = []
    for number, content in enumerate(contents):
        items += [{"type": "text", "text": separator}] if number and separator else []
        items += [{"type": "text", "text": content}] if isinstance(content, str) else content
    is_text = all(item["type"] == "text" for item in items)
    return "".join(item["text"] for item in items) if is_text else items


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


def texts_of(conversation: Conversation, others: list[Any]) -> list[str]:
    """The texts of a conversation and of `others` that decontamination searches."""
    messages = conversation.messages
    others = [conversation.tools, conversation.documents, conversation.arguments, *others]
    turns: list[Any] = [message | {"content": None} for message in messages if len(message) > 2]
    # A template may join a list of texts or separate them. Media never reach the rows.
    lists = (each for message in messages if isinstance(each := message["content"], list))
    turns += [[item.get("text") for item in items] for items in lists if len(items) > 1]
    return [
        *map(text_of, messages),
        *(_strings_in([turns, others]) if turns or any(others) else ()),
    ]


def _strings_in(value: Any) -> tuple[str, str]:
    """A value's strings, joined since code may be a list of lines, and its joined keys."""
    strings, keys, waiting = list[str](), list[str](), [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            strings.append(item)
        elif isinstance(item, dict):
            keys += map(str, item)
            waiting += reversed(item.values())
        elif isinstance(item, (list, tuple)):
            waiting += reversed(item)
        elif isinstance(item, (int, float)):
            strings.append(str(item))
    return "\n".join(strings), "\n".join(keys)
