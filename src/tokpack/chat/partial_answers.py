"""The spans of an answer whose stored turns have different flags, as a text and its call may.

<header>  Let me look.  <tool_call>{"name": "find", ...}</tool_call>  <stop>
          text          call 0                                        with what is last
"""

from collections.abc import Iterator
from itertools import pairwise

from tokpack.chat.assistant_mask import Rendering
from tokpack.chat.conversations import Conversation, Slot
from tokpack.chat.tags import Piece
from tokpack.chat.turn_spans import Answer
from tokpack.core.errors import named
from tokpack.sources.source import BadRecord
from tokpack.storage.urls import common_start


def cut_by_flags(
    conversation: Conversation, rendering: Rendering, answer: Answer
) -> Iterator[tuple[int, int, bool]]:
    """Each span of the answer, and whether it is trained."""
    untrained = conversation.untrained_slots
    tags = [(at, p) for at, p in rendering.places if answer.start < at <= answer.stop]
    known = {(p.turn, _slot(p)) for p in (*(p for _, p in rendering.places), *rendering.left_out)}
    calls = (
        (turn, number)
        for turn in untrained.keys() & answer.turns
        for number in range(len(conversation.messages[turn].get("tool_calls", ())))
    )
    is_call = [piece.kind == "call" for _, piece in tags]
    if not known.issuperset(calls) or is_call != sorted(is_call):
        raise BadRecord(
            "has an answer that is stored as several turns with different flags, which cannot be told "
            f"apart in its text. Give them the same flag, or set {named('chat_template')}."
        )
    start = answer.start
    for (at, piece), following in pairwise([*tags, None]):  # type: ignore[misc]
        if piece.kind != "call":
            stop = at + piece.rest
        elif following:
            stop = _between_calls(rendering.text, answer.start, (at, piece), following, tags)
        else:
            stop = answer.stop
        slot, off = _slot(piece), untrained.get(piece.turn, ())
        if slot == "thought" and not conversation.messages[piece.turn].get("reasoning_content"):
            slot = "text"  # It was written inside the text.
        yield start, stop, slot not in off
        start = stop
    yield start, answer.stop, "stop" not in untrained.get(answer.turns[-1], ())


def _slot(piece: Piece) -> Slot:
    if piece.kind == "call":
        return piece.number
    return "thought" if piece.kind == "reasoning" else "text"


def _between_calls(
    text: str,
    start: int,
    call: tuple[int, Piece],
    following: tuple[int, Piece],
    tags: list[tuple[int, Piece]],
) -> int:
    """A call's tag is at its name. What opens it is the text that comes before the first name too."""
    first = next(at - len(piece.name) for at, piece in tags if piece.kind == "call")
    name = following[0] - len(following[1].name)
    return name - len(common_start([text[start:first][::-1], text[call[0] : name][::-1]]))
