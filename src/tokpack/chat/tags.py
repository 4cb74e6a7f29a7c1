"""Show where a template puts each fragment of a conversation, and which fragments it leaves out.

Each fragment gets a numbered tag at its end, and the conversation is rendered again. The tags are
digits, which come through any quoting or change of case. With them taken out, the text must be what
it was, and so their offsets hold for the real text.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from tokpack.chat.conversations import REASONING, RESULT_ROLES, Conversation, Message, with_function

Kind = Literal["text", "reasoning", "call", "result", "tools", "documents"]
_LAST_MARKUP = re.compile(r"(<[^<>]*>|\[[A-Z_/ ]+\])\Z")
_MAX_MARKUP = 40


@dataclass(eq=False, slots=True)
class Fragment:
    kind: Kind
    turn: int  # -1 for tools and documents.
    role: str = ""
    name: str = ""  # A call's function.
    number: int = 0  # A call's index in its turn.
    rest: int = 0  # The number of characters after the tag.


class Tagged:
    """A conversation with tags on the `wanted` fragments. `text` is its untagged rendering."""

    def __init__(
        self, conversation: Conversation, text: str, wanted: Callable[[Fragment, str], bool]
    ) -> None:
        self.fragments: list[Fragment] = []
        self._wanted = wanted
        # No suffix of a key is also its prefix, so digits before a tag cannot be taken for the tag's.
        number = 0o31415265
        while (key := f"9{number:08o}8") in text:
            number += 1
        self._key = key
        self.conversation = replace(
            conversation,
            messages=[self._message(m, turn) for turn, m in enumerate(conversation.messages)],
            tools=self._first_of(conversation.tools, "tools", ("description", "name")),
            documents=self._first_of(conversation.documents, "documents", ("text", "content")),
        )

    def read(self, rendering: str) -> tuple[str, list[tuple[int, Fragment]]]:
        """The rendering without its tags, and the offset of each."""
        texts = re.split(rf"{self._key}(\d{{7}})", rendering)
        tags, offset = [], 0
        for before, number in zip(texts[::2], texts[1::2], strict=False):
            offset += len(before)
            tags.append((offset, self.fragments[int(number)]))
        return "".join(texts[::2]), tags

    def _message(self, message: Message, turn: int) -> Message:
        role, content = message["role"], message["content"]
        tagged = dict(message)
        if isinstance(thought := message.get("reasoning_content"), str) and role == "assistant":
            with_tag = self._tag(thought, Fragment("reasoning", turn, role))
            tagged |= {name: with_tag for name in REASONING if message.get(name) == thought}
        if isinstance(content, str):
            tagged["content"] = self._content(content, turn, role)
        else:
            tagged["content"] = [
                item | {"text": self._content(item["text"], turn, role)}
                if item["type"] == "text"
                else item
                for item in content
            ]
        if "tool_calls" in message:
            tagged["tool_calls"] = [
                with_function(call, name=self._tag(name, Fragment("call", turn, role, name, i)))
                for i, call in enumerate(message["tool_calls"])
                for name in [call["function"]["name"]]
            ]
        return tagged

    def _content(self, text: str, turn: int, role: str) -> str:
        opening = ""
        if role == "assistant":
            thought, closing, text = text.rpartition("</think>")
            if closing:
                opening = self._tag(thought, Fragment("reasoning", turn, role)) + closing
        kind: Kind = "result" if role in RESULT_ROLES else "text"
        return opening + self._tag(text, Fragment(kind, turn, role))

    def _first_of(self, items: list[Any] | None, kind: Kind, keys: tuple[str, ...]) -> Any:
        return items and [self._first_text(items[0], kind, keys), *items[1:]]

    def _first_text(self, item: Any, kind: Kind, keys: tuple[str, ...]) -> Any:
        if isinstance(item, str):
            return self._tag(item, Fragment(kind, -1))
        if not isinstance(item, dict):
            return item
        for key in ("function", *keys, *item):
            if key in item and (value := self._first_text(item[key], kind, keys)) != item[key]:
                return item | {key: value}
        return item

    def _tag(self, text: str, fragment: Fragment) -> str:
        end = size = len(text.rstrip())
        # Templates look for markup at the end of a message. A result's very end is needed.
        may_have_markup = fragment.kind != "result" and text[end - 1 : end] in ">]"
        while may_have_markup and (
            markup := _LAST_MARKUP.search(text, max(end - _MAX_MARKUP, 0), end)
        ):
            end = markup.start()
            while end and text[end - 1].isspace():
                end -= 1
        if not end and fragment.kind == "text":  # The text is all markup, as `<yes>` is.
            end = size
        if not (end or fragment.kind == "result") or not self._wanted(fragment, text):
            return text
        fragment.rest = size - end
        self.fragments.append(fragment)
        return f"{text[:end]}{self._key}{len(self.fragments) - 1:07}{text[end:]}"
