"""The spans of an answer whose stored turns have different flags, as a text and its call may.

<header>  Let me look.  <tool_call>{"name": "find", ...}</tool_call>  <stop>
          text          call 0                                        goes with the last
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter

from tokpack.chat.assistant_mask import Rendering
from tokpack.chat.conversations import Conversation, Slot
from tokpack.chat.tags import Fragment
from tokpack.chat.turn_spans import Answer, Tags
from tokpack.core.errors import named
from tokpack.sources.source import BadRecord
from tokpack.storage.urls import common_start


def cut_by_flags(
    conversation: Conversation, rendering: Rendering, answer: Answer
) -> Iterator[tuple[int, int, bool]]:
    """Each span of the answer, and whether it is trained."""
    untrained, tags = conversation.untrained_slots, rendering.tags
    first, last = (bisect_right(tags, at, key=itemgetter(0)) for at in (answer.start, answer.stop))
    tags = tags[first:last]
    is_call = [fragment.kind == "call" for _, fragment in tags]
    has_calls = any("tool_calls" in conversation.messages[turn] for turn in answer.turns)
    if (has_calls and not rendering.has_tagged_calls) or is_call != sorted(is_call):
        raise BadRecord(
            "has an answer that is stored as several turns with different flags, which cannot be told "
            f"apart in its text. Give them the same flag, or set {named('chat_template')}."
        )
    start = answer.start
    for (at, fragment), following in pairwise([*tags, None]):  # type: ignore[misc]
        if fragment.kind != "call":
            stop = at + fragment.rest
        elif following:
            stop = _between_calls(rendering.text, answer.start, at, following, tags)
        else:
            stop = answer.stop
        slot: Slot = fragment.number if fragment.kind == "call" else "text"
        message = conversation.messages[fragment.turn]
        if fragment.kind == "reasoning" and message.get("reasoning_content"):
            slot = "thought"  # Any other reasoning is inside the text.
        yield start, stop, slot not in untrained.get(fragment.turn, ())
        start = stop
    yield start, answer.stop, "stop" not in untrained.get(answer.turns[-1], ())


def _between_calls(
    text: str, start: int, last_tag: int, following: tuple[int, Fragment], tags: Tags
) -> int:
    """Where the `following` call starts: before its name, by the text that precedes the first name."""
    first = next(at - len(fragment.name) for at, fragment in tags if fragment.kind == "call")
    name = following[0] - len(following[1].name)
    return name - len(common_start([text[start:first][::-1], text[last_tag:name][::-1]]))
