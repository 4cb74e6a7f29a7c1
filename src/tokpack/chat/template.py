"""A chat template, which is given content and tool calls in the forms that it can render."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokpack.chat.conversations import (
    REASONING,
    Conversation,
    Message,
    ToolStyle,
    joined,
    text_of,
    with_function,
)
from tokpack.chat.sandbox import compile_template
from tokpack.core.errors import first_line, named, shorten
from tokpack.sources.source import BadRecord

# The contents of the made-up conversations that show what a template can do.
SAMPLE = "\ue000sample\ue001"
TOOL_NAME = "made_up_tool"
CALL_ID, OTHER_CALL_ID = "a" * 9, "b" * 9  # Mistral takes only ids of nine characters.
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_FUNCTION = {"name": TOOL_NAME, "description": "B.", "parameters": _PARAMETERS | {"required": []}}
TOOLS = [{"type": "function", "function": _FUNCTION}]


def made_up_call(call_id: str = CALL_ID, arguments: Any = None) -> dict[str, Any]:
    function = {"name": TOOL_NAME, "arguments": arguments or {"a": "b"}}
    return {"id": call_id, "type": "function", "function": function}


class RenderError(BadRecord):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"is refused by the chat template ({cause}). Fix it, or set {named('chat_template')}."
        )
        self.cause = cause


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, str]
    _forms: dict[str, set[str]] = field(default_factory=dict)

    def render(self, conversation: Conversation, *, generation_prompt: bool = False) -> str:
        return self._render(
            self._adapt_messages(conversation.messages),
            list(map(self._adapt_tool, conversation.tools or [])) or self._no_tools,
            {
                **conversation.arguments,
                "documents": conversation.documents,
                "add_generation_prompt": generation_prompt,
            },
        )

    def reads(self, setting: Conversation, role: str, key: str) -> bool:
        """Whether this key changes the rendering of made-up turns of this role."""

        def text(messages: list[Message], fields: Message) -> str | None:
            changed = [m | fields if m["role"] == role else m for m in messages]
            try:
                return self.render(replace(setting, messages=changed))
            except RenderError:
                return None

        # The key may be a flag, and may matter only beside a call.
        trials = [self._turns_around(role, "A"), self._turns_around("tool", "R")[:2]]
        return any(
            text(messages, {key: value}) != plain
            for messages in trials
            for plain in [text(messages, {})]
            for value in (SAMPLE, True, False)
        )

    def _render(self, messages: list[Message], tools: Any, others: Mapping[str, Any]) -> str:
        template = compile_template(self.source)
        try:
            return template.render(
                {**self.special_tokens, **others, "messages": messages, "tools": tools}
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RenderError(first_line(error)) from error

    def _try_render(self, messages: list[Message], tools: Any) -> str:
        """The rendering of made-up messages, which is empty if they are refused."""
        try:
            return self._render(
                messages, tools, {"documents": None, "add_generation_prompt": False}
            )
        except RenderError:
            return ""

    def _adapt_messages(self, messages: list[Message]) -> list[Message]:
        """OpenAI's newer APIs have `developer` turns instead of a system turn, or after one."""
        roles = [message["role"] for message in messages[:2]]
        size = 2 if roles == ["system", "developer"] else int(roles[:1] == ["developer"])
        if size and tuple(roles[:size]) not in self._shown_openings:
            content = joined([message["content"] for message in messages[:size]], "\n\n")
            messages = [messages[0] | {"role": "system", "content": content}, *messages[size:]]
        # Nearly every message is a text that `_adapt` would leave as it is, so it is spared the call.
        forms = self._forms
        return [
            message
            if type(message["content"]) is str
            and "tool_calls" not in message
            and "text" in forms.get(message["role"], ())
            else self._adapt(message)
            for message in messages
        ]

    @functools.cached_property
    def _shown_openings(self) -> set[tuple[str, ...]]:
        def is_shown(roles: tuple[str, ...]) -> bool:
            turns = [self._turn(role, SAMPLE) for role in (*roles, "user")]
            return self._try_render(turns, self._no_tools).count(SAMPLE) >= len(turns)

        return set(filter(is_shown, [("developer",), ("system", "developer")]))

    @functools.cached_property
    def _has_one_slot_before_calls(self) -> bool:
        """Before a call, gpt-oss writes either reasoning or text, and refuses both."""
        question, answer = self._turns_with_calls(self._adapt_call(made_up_call()))
        text, thought = self._turn("assistant", "A"), dict.fromkeys(REASONING, "B")
        alone, both = (
            self._try_render([question, answer | more | thought], TOOLS) for more in ({}, text)
        )
        return bool(alone) and not both and bool(self._try_render([question, answer | text], TOOLS))

    def _adapt(self, message: Message) -> Message:
        thought = "tool_calls" in message and message.get("reasoning_content")
        if (
            isinstance(thought, str)
            and thought
            and text_of(message)
            and self._has_one_slot_before_calls
        ):
            both = f"{thought}\n\n{text_of(message)}"
            message = (
                message | {name: both for name in REASONING if name in message} | {"content": ""}
            )
        content, forms = message["content"], self._content_forms(message["role"])
        if isinstance(content, str):
            if "text" not in forms:
                message = message | {"content": [{"type": "text", "text": content}]}
        elif "items" not in forms:
            message = message | {"content": text_of(message)}
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._adapt_call, message["tool_calls"]))}
        return message

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments, forms = call["function"]["arguments"], self._argument_forms
        if isinstance(arguments, str):
            if forms == {"object"}:
                raise BadRecord(
                    f"calls a tool with the arguments {shorten(arguments, 40)}, and the chat "
                    "template takes only an object. Fix their JSON."
                )
        elif forms == {"text"}:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call

    def _adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if "name" in tool and "function" not in tool and self._needs_wrapped_tools:
            return {"type": "function", "function": tool}
        return tool

    @functools.cached_property
    def _needs_wrapped_tools(self) -> bool:
        """LLaMA-Factory's data lists bare functions, and some templates read only `tool.function`."""
        bare, wrapped = (self._try_render([self._turn()], tools) for tools in ([_FUNCTION], TOOLS))
        return TOOL_NAME in wrapped and TOOL_NAME not in bare

    @functools.cached_property
    def _no_tools(self) -> list[Any] | None:
        """Hermes loops over the tools without asking whether there are any."""
        asking = [{"role": "user", "content": SAMPLE}]
        return [] if not self._try_render(asking, None) and self._try_render(asking, []) else None

    def _content_forms(self, role: str) -> set[str]:
        """Some templates take only text, and some only lists of items, depending on the role."""
        role = role if role in ("user", "assistant", "tool") else "system"
        if role not in self._forms:
            text, items = (
                self._try_render(self._turns_around(role, content), self._no_tools)
                for content in (SAMPLE, [{"type": "text", "text": SAMPLE}])
            )
            # A list that is printed whole shows the sample escaped, or its key in quotes.
            shown = {
                "text": SAMPLE in text,
                "items": SAMPLE in items.replace(f'": "{SAMPLE}"}}', ""),
            }
            otherwise = {"text"} if role == "user" else {min(self._content_forms("user"), key=len)}
            self._forms[role] = set(filter(shown.get, shown)) or otherwise
        return self._forms[role]

    def _turn(self, role: str = "user", content: str = "Q") -> Message:
        return self._adapt({"role": role, "content": content})

    def _turns_around(self, role: str, content: Any) -> list[Message]:
        """The shortest conversation with a turn of this role."""
        message = {"role": role, "content": content}
        if role == "user":
            return [message]
        if role == "tool":
            result = message | {"tool_call_id": CALL_ID, "name": TOOL_NAME}
            return [*self._turns_with_calls(self._adapt_call(made_up_call())), result]
        return [message, self._turn()] if role == "system" else [self._turn(), message]

    def _turns_with_calls(self, *calls: dict[str, Any]) -> list[Message]:
        keys = {"tool_calls": list(calls), "reasoning_content": ""}
        return [self._turn(), self._turn("assistant", "") | keys]

    @functools.cached_property
    def _argument_forms(self) -> set[str]:
        """DeepSeek-V3 joins the arguments as text. Qwen encodes them, and text a second time."""
        text = json.dumps({"a": SAMPLE}, ensure_ascii=False)
        of_object, of_text = (
            self._try_render(self._turns_with_calls(made_up_call(CALL_ID, arguments)), TOOLS)
            for arguments in ({"a": SAMPLE}, text)
        )
        shown = {"object": SAMPLE in of_object, "text": text in of_text}
        return set(filter(shown.get, shown))

    @functools.cached_property
    def tool_style(self) -> ToolStyle:
        a, b, other = CALL_ID, OTHER_CALL_ID, f"other_{TOOL_NAME[::-1]}"
        single, pair = self._exchange([a], [a]), self._exchange([a, b], [a, b])
        # gpt-oss shows only a turn's first call. Another template may name each result for the last.
        two_tools = self._exchange([a, b], [a, b], other)
        asked = self._try_render([self._turn()], TOOLS)
        mentions = single.count(TOOL_NAME) - asked.count(TOOL_NAME)  # In one call and its result.
        calls = self._exchange([a], [])
        return ToolStyle(
            takes_parallel_calls=mentions <= 0 or two_tools.count(other) == mentions,
            links_by_id=pair != self._exchange([a, b], [b, a]) and (a in calls or a not in pair),
            prints_ids=single != self._exchange([b], [b]),
            needs_ids=bool(single) and not self._exchange([None], [None]),
        )

    def _exchange(
        self, call_ids: list[str | None], result_ids: list[str | None], last_name: str = TOOL_NAME
    ) -> str:
        calls = [self._adapt_call(made_up_call(str(each))) for each in call_ids]
        calls[-1] = with_function(calls[-1], name=last_name)
        results = [
            self._turn("tool", "R") | {"tool_call_id": each, "name": call["function"]["name"]}
            for each, call in zip(result_ids, calls, strict=False)
        ]
        if None in call_ids:
            for message in (*calls, *results):
                message.pop("id" if "id" in message else "tool_call_id")
        return self._try_render([*self._turns_with_calls(*calls), *results], TOOLS)
