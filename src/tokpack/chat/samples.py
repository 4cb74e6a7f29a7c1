"""A conversation's samples: their texts, and the spans in them that are supervised."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Literal

from tokpack.chat.assistant_mask import Rendering
from tokpack.chat.conversations import Conversation, Note, is_empty, text_of
from tokpack.chat.partial_answers import cut_by_flags
from tokpack.chat.tags import Fragment
from tokpack.chat.turn_spans import Answer
from tokpack.core.errors import named, shorten
from tokpack.sources.source import BadRecord
from tokpack.tokenizing.token_bytes import Spans

Supervise = Literal["answers", "last", "each", "all"]
Find = Callable[[Conversation], Rendering]

# For each kind of fragment that a template may leave out: its ledger key and its warning.
_LEFT_OUT = {
    "text": ("turns_left_out", "has text in a turn of the role {role}"),
    "reasoning": ("reasoning_left_out", "has reasoning"),
    "call": ("tool_calls_left_out", "calls {name}"),
    "result": ("tool_results_left_out", "has a tool's result"),
    "tools": ("tool_definitions_left_out", "defines tools"),
    "documents": ("documents_left_out", "has documents"),
}


def supervised_turns(conversation: Conversation, supervise: Supervise) -> list[int]:
    turns = [i for i, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    first = 0 if supervise == "all" else conversation.prompt_turns
    chosen = turns[-1:] if supervise == "last" else turns
    return [turn for turn in chosen if turn >= first and conversation.train_flags.get(turn, True)]


def samples_of(
    conversation: Conversation, turns: list[int], supervise: Supervise, find: Find, note: Note
) -> Iterator[tuple[str, Spans]]:
    if conversation.train_flags or conversation.prompt_turns > 1:
        _note_train_flags(conversation, supervise, note)
    if supervise != "each":
        yield _sample(conversation, find(conversation), set(turns), supervise, -1, note)
        return
    first = -1  # Earlier samples have counted what is left out before this turn.
    for turn in turns:
        so_far = replace(conversation, messages=conversation.messages[: turn + 1])
        text, spans = _sample(so_far, find(so_far), {turn}, supervise, first, note)
        if spans:
            yield text, spans
        first = turn + 1


def without_template(conversation: Conversation) -> Rendering:
    """Join a prompt and its completion. BOS and EOS are added later, as ids."""
    *asked, answer = messages = conversation.messages
    roles = [message["role"] for message in messages]
    if roles not in (["user", "assistant"], ["assistant"]) or "tool_calls" in answer:
        raise BadRecord(
            f"has more than a prompt and its completion, and {named('chat_template', 'none')} has "
            "no way to set turns or tool calls apart. Give a template."
        )
    prompt, completion, turn = "".join(map(text_of, asked)), text_of(answer), len(asked)
    fragments = {
        Fragment("tools", -1): conversation.tools,
        Fragment("documents", -1): conversation.documents,
        Fragment("reasoning", turn): answer.get("reasoning_content"),
    }
    span = Answer(len(prompt), len(prompt) + len(completion), (turn,), True)
    return Rendering(prompt + completion, [span], list(filter(fragments.get, fragments)))


def _sample(
    conversation: Conversation,
    rendering: Rendering,
    turns: Collection[int],
    supervise: Supervise,
    first: int,
    note: Note,
) -> tuple[str, Spans]:
    if rendering.left_out:
        _note_left_out(conversation, rendering, turns, first, note)
        turns = {*turns} - _emptied(conversation, rendering)
    spans: list[tuple[int, int]] = []
    others: list[tuple[int, int]] = []
    for answer in rendering.answers:
        start, stop, owners, _ = answer
        if len(owners) > 1:
            # Where turns run together, an empty one adds nothing to either side.
            owners = tuple(t for t in owners if not conversation.is_empty(t)) or owners
        is_supervised = owners[0] in turns
        if len(owners) > 1 and any((turn in turns) != is_supervised for turn in owners):
            raise BadRecord(
                f"has the turns {owners[0] + 1} and {owners[-1] + 1}, which the chat template runs "
                "together, so that one cannot be supervised without the other. Supervise both."
            )
        if is_supervised and any(turn in conversation.untrained_slots for turn in owners):
            for start, stop, is_trained in cut_by_flags(conversation, rendering, answer):
                (spans if is_trained else others).extend([(start, stop)] * (start < stop))
        else:
            (spans if is_supervised else others).append((start, stop))
    last = rendering.answers[-1] if rendering.answers else None
    if last and not last.has_end and last.turns[-1] in turns:
        problem = (
            "ends in an answer that the template leaves open, so it does not teach when to stop"
        )
        note("answers_without_end", problem)
    if supervise == "all":
        edges = [0, *(edge for span in others for edge in span), len(rendering.text)]
        spans = [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
    return rendering.text, spans


def _emptied(conversation: Conversation, rendering: Rendering) -> set[int]:
    """Answers of only reasoning and calls, all of which the template leaves out."""
    lost = Counter(f.turn for f in rendering.left_out if f.kind in ("reasoning", "call"))
    alone = {answer.turns[0] for answer in rendering.answers if len(answer.turns) == 1}
    emptied = set()
    for turn in (alone & lost.keys()) - conversation.turns_with_shown_keys:
        message = conversation.messages[turn]
        fragments = len(message.get("tool_calls", ())) + bool(message.get("reasoning_content"))
        if lost[turn] == fragments and is_empty({"content": message["content"]}):
            emptied.add(turn)
    return emptied


def _note_train_flags(conversation: Conversation, supervise: Supervise, note: Note) -> None:
    for turn, message in enumerate(conversation.messages):
        flag = conversation.train_flags.get(turn)
        if message["role"] == "assistant":
            if flag is False or turn in conversation.untrained_slots:
                note("answers_marked_off", "")
            elif turn < conversation.prompt_turns and supervise != "all":
                note("answers_in_prompts", "")
        elif flag is not None and flag != (supervise == "all"):
            role = shorten(message["role"], 20)
            problem = (
                f"marks a turn of the role {role}, but only answers obey marks; see "
                f"{named('supervise')}"
            )
            note("training_fields_ignored", problem)


def _note_left_out(
    conversation: Conversation, rendering: Rendering, turns: Collection[int], first: int, note: Note
) -> None:
    messages, last = conversation.messages, max(turns, default=-1)
    counted, shown = set(), {turn for answer in rendering.answers for turn in answer.turns}
    for fragment in rendering.left_out:
        kind, turn = fragment.kind, fragment.turn
        if kind in ("text", "result") and turn < last and turn not in shown:
            raise _missing_context(fragment)
        # The model never sees earlier reasoning again, so only supervised reasoning is lost.
        if turn < first or (kind == "reasoning" and turn not in turns):
            continue
        if kind != "call" and (kind, turn) in counted:
            continue
        counted.add((kind, turn))
        name, does = _LEFT_OUT[kind]
        remedy = f"see {named('chat_template')}"
        if kind == "reasoning" and rendering.shows_reasoning and turn + 1 < len(messages):
            remedy = f"{named('supervise', 'each')} trains on that of earlier turns too"
        does = does.format(role=shorten(fragment.role, 20), name=shorten(fragment.name))
        note(name, f"{does}, which the template leaves out; {remedy}")


def _missing_context(lost: Fragment) -> BadRecord:
    if lost.kind == "result":
        return BadRecord(
            "has a tool result, which the chat template leaves out, so the answer after it would "
            f"teach the model to make results up. Set {named('chat_template')} to one that knows tools."
        )
    return BadRecord(
        f"has a turn of the role {shorten(lost.role, 20)}, which the chat template leaves out, so the "
        "answer after it would follow from what the model cannot see. Give the turn a role that the "
        f"template shows, or set {named('chat_template')}."
    )
