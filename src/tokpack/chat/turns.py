"""Make a template's turns from events. Only this module decides where a turn ends.

    user | thought  text  call  call | result | result | text | text

The assistant's turn lasts until another speaks, however many stored turns it spans. Only a text that
was stored apart from the text just before it opens a new one. A template has one slot for reasoning,
one for text and one for calls, in that order, so what comes twice is joined by a blank line.
"""

from collections.abc import Iterator
from typing import Any

from tokpack.chat.conversations import (
    REASONING,
    RESULT_ROLES,
    THINK_BLOCK,
    Content,
    Conversation,
    Message,
    Note,
    Slot,
    ToolStyle,
    Unread,
    joined,
)
from tokpack.chat.events import Event, StoredTurn, Transcript
from tokpack.chat.tool_calls import first_of
from tokpack.chat.tool_results import match_results
from tokpack.chat.unread_fields import KEYS, is_blank, keys_beside
from tokpack.sources.source import BadRecord

_BLANK_LINE = "\n\n"
_TEMPLATE_ORDER = {"thought": 0, "text": 1, "call": 2, "keys": 2}


def conversation_of(
    transcript: Transcript, style: ToolStyle | None = None, note: Note = lambda *_: None
) -> Conversation:
    """With no `style`, calls and results stay as they were stored."""
    turns: list[list[Event]] = []
    for event in transcript.events:
        if turns and _continues(turns[-1][-1], event):
            turns[-1].append(event)
        else:
            turns.append([event])
    if any(event.kind in ("call", "result") for event in transcript.events):
        turns = list(_split_after_unanswered_calls(turns))
        if style:
            turns = match_results(turns, style, note)
    conversation = Conversation(
        [], transcript.tools, transcript.documents, transcript.arguments, unread=transcript.unread
    )
    for number, events in enumerate(turns):
        first, stored = events[0], events[0].turn
        if first.kind == "text" and len(events) == 1 and not stored.keys:
            conversation.messages.append({"role": stored.role, "content": first.value})
        else:
            conversation.messages.append(_message(events, transcript.unread))
        if len(events) > 1 or stored.is_trained is not None:
            _add_flags(conversation, number, events)
        if stored.is_in_prompt:
            conversation.prompt_turns = number + 1
    if any(_loses_order(events) for events in turns if len(events) > 1):
        problem = (
            "has an answer whose reasoning, texts and calls alternate. Templates cannot keep that "
            "order, so its texts are parted by a blank line"
        )
        note("conversations_reordered", problem)
    return conversation


def _continues(last: Event, event: Event) -> bool:
    before, stored = last.turn, event.turn
    if before.role != stored.role or "result" in (last.kind, event.kind):
        return False
    if before is stored:
        return True
    if stored.role != "assistant" or before.is_in_prompt != stored.is_in_prompt:
        return False
    if len({turn.keys["name"] for turn in (before, stored) if _has_name(turn.keys)}) > 1:
        return False  # Two agents speak.
    if (before.is_trained is False) != (stored.is_trained is False):
        # An answer that is masked may be followed by a second try.
        is_another = last.kind == "text" and event.kind == "thought" and stored.has_text
        if is_another or last.kind == "keys":
            return False
    are_texts = last.kind == event.kind == "text"
    return not are_texts or before.is_preamble or _is_thought(last) or _is_thought(event)


def _split_after_unanswered_calls(turns: list[list[Event]]) -> Iterator[list[Event]]:
    """The assistant stopped for a result that the log lacks, so what it stored later is another turn."""
    for events, following in zip(turns, [*turns[1:], None], strict=True):
        calls = [event for event in events if event.kind == "call"] if len(events) > 1 else []
        if calls and not (following and following[0].kind == "result"):
            size = 1 + max(n for n, event in enumerate(events) if event.turn is calls[-1].turn)
            yield from filter(None, [events[:size], events[size:]])
        else:
            yield events


def _has_name(keys: Message) -> bool:
    return isinstance(keys.get("name"), str) and bool(keys["name"])


def _is_thought(text: Event) -> bool:
    content = joined([text.value])
    thought = THINK_BLOCK.match(content) if isinstance(content, str) else None
    return thought is not None and not str(content[thought.end() :]).strip()


def _message(events: list[Event], unread: Unread) -> Message:
    first = events[0]
    if first.kind == "result":
        return _result(first, unread)
    message: Message = {"role": first.turn.role, "content": _content(events)}
    thoughts = [event.value for event in events if event.kind == "thought"]
    reasoning = _BLANK_LINE.join(filter(None, thoughts))
    for turn in dict.fromkeys(event.turn for event in events):
        for key, value in turn.keys.items():
            if key in REASONING and value in thoughts:
                message[key] = reasoning
            elif key in REASONING and _is_read_as_thought(value, turn):
                continue  # The reasoning went to another turn made from this stored one.
            elif is_blank(message.get(key)):
                message[key] = value
            elif key == "function_calls" and type(value) is type(message[key]) is str:
                message[key] += f"\n{value}"  # As OLMo writes parallel calls.
            elif value != message[key] and not is_blank(value):
                unread.add((KEYS, key))
    if calls := [event.value for event in events if event.kind == "call"]:
        message["tool_calls"] = calls
    given = [message[name] for name in REASONING if name in message]
    if message["role"] == "assistant" and (reasoning or given):
        # Templates know reasoning by different names. transformers fills in the same two.
        message["reasoning_content"] = reasoning or next(filter(None, given), given[0])
    if thought := reasoning or message.get("reasoning_content"):
        message["thinking"] = message.get("thinking") or thought
    elif "reasoning_content" in message:
        message.setdefault("thinking", message["reasoning_content"])
    return message


def _is_read_as_thought(value: Any, turn: StoredTurn) -> bool:
    is_first = value == first_of(turn.keys, REASONING)
    return turn.role == "assistant" and isinstance(value, str) and is_first


def _result(event: Event, unread: Unread) -> Message:
    stored = event.turn
    if stored.role in RESULT_ROLES:
        message = {"role": stored.role, "content": event.value} | stored.keys
    else:
        message = {"role": "tool", "content": event.value}
        unread |= keys_beside(stored.keys, REASONING) if stored.role != "assistant" else set()
    links = {"tool_call_id": event.call_id, "name": event.name}
    return message | {key: value for key, value in links.items() if value is not None}


def _content(events: list[Event]) -> Content:
    texts = [event.value for event in events if event.kind == "text"]
    if len(events) == 1 and texts:
        return texts[0]
    texts = [joined([text]) for text in texts]
    texts = [text for text in texts if not str(text).isspace()] or texts[:1]
    if len(texts) < 2:
        return texts[0] if texts else ""
    # A template finds only one block of reasoning in a text, at its start.
    blocks = [THINK_BLOCK.match(text) if isinstance(text, str) else None for text in texts]
    thoughts = [block[1] for block in blocks if block]
    texts = [
        t[block.end() :].lstrip("\n") if block else t
        for t, block in zip(texts, blocks, strict=True)
    ]
    opening = [f"<think>{_BLANK_LINE.join(thoughts)}</think>"] if thoughts else []
    return joined([*opening, *filter(None, texts)], _BLANK_LINE)


def _loses_order(events: list[Event]) -> bool:
    kinds = [
        "thought" if event.kind == "text" and _is_thought(event) else event.kind
        for event in events
        if event.kind != "text" or str(joined([event.value])).strip()
    ]
    order = [_TEMPLATE_ORDER[kind] for kind in kinds]
    return order != sorted(order)


def _add_flags(conversation: Conversation, number: int, events: list[Event]) -> None:
    flags = {event.turn.is_trained for event in events}
    if flags == {None} or (events[0].kind == "result" and events[0].turn.role == "assistant"):
        return
    conversation.train_flags[number] = flags != {False}
    if False not in flags or flags == {False}:
        return
    slots: dict[Slot, set[bool]] = {}
    calls = 0
    for event in events:
        slot: Slot = calls if event.kind == "call" else event.kind
        calls += event.kind == "call"
        slots.setdefault(slot, set()).add(event.turn.is_trained is not False)
    if "keys" in slots or any(len(said) > 1 for said in slots.values()):
        raise BadRecord(
            "has an answer that is stored as several turns, whose flags differ where the chat "
            "template joins them. Give those turns the same flag."
        )
    slots["stop"] = {events[-1].turn.is_trained is not False}
    conversation.untrained_slots[number] = {slot for slot, said in slots.items() if False in said}
