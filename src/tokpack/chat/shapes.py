"""Read a record of any shape: its turns, and what its other columns say of them."""

import re
from typing import Any

from tokpack.chat.columns import (
    ALWAYS_READ,
    INSTRUCTIONS,
    KTO_LABELS,
    LISTS,
    REQUESTS,
    RESPONSES_INPUT,
    WEIGHTS,
    ChatColumns,
    folded_column,
    preference_problem,
)
from tokpack.chat.conversations import Note, Unread, joined
from tokpack.chat.events import Event, Transcript
from tokpack.chat.stored_turns import is_clearly_a_turn, read_events, standard_role, written_role
from tokpack.chat.tool_calls import as_list, first_of, is_declaration, parsed, read_tools
from tokpack.chat.train_flags import apply_flag_columns, is_flag_column
from tokpack.chat.unread_fields import is_blank, keys_beside
from tokpack.core.errors import listing, named, shorten
from tokpack.core.ledger import UNREAD_COLUMNS
from tokpack.sources.nested import holder_of
from tokpack.sources.records import Records
from tokpack.sources.source import BadRecord

# Arguments of `apply_chat_template` itself, which are never passed on to a template.
RESERVED_ARGUMENTS = frozenset(
    {"messages", "tools", "documents", "chat_template", "tokenize"}
    | {"add_generation_prompt", "continue_final_message", "sanitize_control_tokens"}
)
_OPENS_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*(["'])""")
_ROLE = re.compile(r"""["'](?:role|from)["']\s*:\s*["']([\w -]+)["']""")


def chat_records(records: Records, columns: ChatColumns) -> list[dict[str, Any]]:
    """Fields beside nested turns are columns too, as `input.tools` is beside `input.messages`."""
    found = records.dicts()
    if path := next((name for name in columns.content if name in columns.nested), None):
        used = {name.rpartition(".")[2] for name in columns.nested}
        for record in found:
            for name, value in holder_of(record, path).items():
                if name not in used and is_blank(record.get(name)):
                    record[name] = value
    return found


def read_transcript(record: dict[str, Any], columns: ChatColumns) -> Transcript | None:
    """Read a record that holds no null values. A null conversation gives None."""
    name, completion = _shape(record, columns)
    if name is None:
        return None
    # Each step takes out the columns that it reads.
    others = _other_columns(record, name, completion, columns)
    if not columns.named and others.get("chosen") and others.get("rejected"):
        raise BadRecord(preference_problem())
    unread: Unread = set()
    if name == RESPONSES_INPUT:
        events = _request_and_response(record[name], others.pop("output", None), unread)
    elif completion is None:
        events = read_events(as_list(record[name], REQUESTS.get(name, name)), unread)
    else:
        events = _prompt_and_completion(record, name, completion, others, columns, unread)
    transcript = Transcript(events, unread)
    if others or columns.extra:
        apply_flag_columns(others, events, columns.extra)
        _add_system(transcript, record, others, name, completion, columns)
        _add_context(transcript, others)
        unread |= {(UNREAD_COLUMNS, k) for k, v in others.items() if _is_unread(k, v, columns)}
    return transcript


def is_undesirable(record: dict[str, Any], columns: ChatColumns) -> bool:
    """KTO's data sets hold bad answers too. In CSV their label is text."""
    return any(
        str(record[name]).strip().lower() == "false"
        for name in KTO_LABELS
        if name in record and name not in columns.named
    )


def note_ignored_fields(record: dict[str, Any], columns: ChatColumns, note: Note) -> None:
    """Warn of fields that another trainer would act on, unless they are kept for it."""
    for name, value in record.items():
        if (
            (name in WEIGHTS and parsed(value) not in (1, "") and not is_flag_column(name, value))
            or (name in KTO_LABELS and parsed(value) == 0)
            or (name == "rejected_response" and value)
        ) and name not in (*columns.named, *columns.extra):
            problem = (
                f"has {shorten(value, 20)} in {name!r}, which changes no label; see "
                f"{named('filters')}"
            )
            note("training_fields_ignored", problem)


def _shape(record: dict[str, Any], columns: ChatColumns) -> tuple[str | None, str | None]:
    """The column of the messages or the prompt, and that of the completion."""
    unanswered: tuple[str | None, str | None] = None, None
    for name in (*columns.content, *REQUESTS):
        if name not in record:
            continue
        for completion in columns.completions.get(name, [None]):
            # An empty cell is CSV's null, though a prompt may well be empty.
            if record.get(completion or name, "") != "":
                return name, completion
            if completion and not unanswered[0]:
                unanswered = name, completion
    return unanswered


def _other_columns(
    record: dict[str, Any], name: str, completion: str | None, columns: ChatColumns
) -> dict[str, Any]:
    own = REQUESTS.get(name, completion)
    others = {k: v for k, v in record.items() if k != name and k != own}
    if others and (columns.named or columns.extra):  # A named column may have a second spelling.
        taken = {folded_column(name.partition(".")[0]) for name in columns.nested}
        taken |= set(map(folded_column, columns.named))
        others = {k: v for k, v in others.items() if folded_column(k) not in taken}
    return others


def _is_unread(name: str, value: Any, columns: ChatColumns) -> bool:
    is_kto_label = name in KTO_LABELS and str(value).strip().lower() in ("true", "false", "1", "0")
    is_read = name in ALWAYS_READ or name in columns.extra or is_flag_column(name, value)
    return not (is_blank(value) or is_read or is_kto_label)


def _request_and_response(request: Any, response: Any, unread: Unread) -> list[Event]:
    """A request to OpenAI's Responses API and its response are one conversation."""
    request, response = _stored_turns(request, "input"), _stored_turns(response, "output")
    if not any(
        isinstance(each, list) and each and isinstance(each[0], dict)
        for each in (request, response)
    ):
        raise BadRecord(
            f"has {shorten(request, 40)} in 'input', and no turns. Set {named('messages_column')}, or "
            f"{named('prompt_column')} and {named('completion_column')}."
        )
    answer = _turns(response, "assistant") if response else []
    return read_events([*_turns(request, "user"), *answer], unread)


def _prompt_and_completion(
    record: dict[str, Any],
    name: str,
    completion: str,
    others: dict[str, Any],
    columns: ChatColumns,
    unread: Unread,
) -> list[Event]:
    is_alpaca = name == "instruction" and name not in columns.named
    if columns.prompt_format:
        prompt = columns.prompt_format.fill(record)
    else:
        prompt = record[name] if is_alpaca else _stored_turns(record[name], name)
        if is_alpaca or (
            folded_column(name.rpartition(".")[2]) == "instruction" and isinstance(prompt, str)
        ):
            prompt = _with_input(prompt, others.pop("input", ""), unread)
    answer = _stored_turns(
        record.get(completion), completion, prompt if isinstance(prompt, str) else None
    )
    before = read_events(_turns(prompt, "user"), unread)
    after = read_events(_turns(answer, "assistant"), unread)
    # In many preference sets, `chosen` is the whole conversation, prompt and all.
    repeated = _prompt_end(before, after)
    events, size = (after, repeated) if repeated else (before + after, len(before))
    # A completion that repeats its prompt brings whatever comes before that.
    if "history" in others and isinstance(prompt, str):
        history = _history(others["history"], must_fit=is_alpaca)
        if history is not None and size == 1:
            del others["history"]
            return read_events(history, unread) + events
    for event in events[:size]:
        event.turn.is_in_prompt = True
    return events


def _stored_turns(cell: Any, column: str, prompt: str | None = None) -> Any:
    """The turns that a text holds as JSON. Any other value stays as it is.

    The answer to a plain `prompt` may well be other JSON, or a dialogue that was asked for. So its
    turns must open with the assistant's, or with that prompt again.
    """
    if not (isinstance(cell, str) and (opening := _OPENS_OBJECT.match(cell))):
        return cell
    is_list, is_python = bool(opening[1]), opening[2] == "'"
    if isinstance(value := parsed(cell), str):
        roles = set(map(standard_role, _ROLE.findall(cell))) - {None}
        has_turns = bool(roles) if prompt is None else "assistant" in roles
        if has_turns and (is_list or is_python) and cell.rstrip().endswith(("]", "}")):
            raise BadRecord(
                f"has {shorten(cell, 40)} in {column!r}, which looks like messages but is no JSON. "
                "Save the data with to_json or to_parquet, or write each list with json.dumps."
            )
        return as_list(cell, column) if column in LISTS else cell
    turns = value if is_list else [value]
    if not is_clearly_a_turn(turns[0]):
        return cell
    answers = standard_role(written_role(turns[0]) or "assistant") == "assistant"
    repeats = any(isinstance(turn, dict) and prompt in turn.values() for turn in turns[:-1][:2])
    return value if prompt is None or answers or repeats else cell


def _with_input(instruction: Any, input: Any, unread: Unread) -> str:
    turns = ({"role": "user", "content": text} for text in (instruction, input))
    texts = [joined([e.value]) if e.kind == "text" else e for e in read_events(turns, unread)]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord("has media in 'instruction' or 'input'. Write the record as messages.")
    return "\n".join(str(text) for text in texts if text)


def _prompt_end(prompt: list[Event], whole: list[Event]) -> int:
    """Where the prompt ends in a completion that repeats it, perhaps after a system turn."""
    if len(whole) <= len(prompt):
        return 0
    asked, said = ([(e.turn.role, e.value) for e in events] for events in (prompt, whole))
    start = int(said[0][0] == "system" and said[:1] != asked[:1])
    stop = start + len(asked)
    return stop if len(said) > stop and said[start:stop] == asked else 0


def _turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is a turn, a list of turns, or the content of one turn of this role."""
    if isinstance(value, dict):
        return [value]
    first = value[0] if isinstance(value, list) and value else None
    is_content = isinstance(first, dict) and "type" in first and not any(map(written_role, value))
    return (
        value if isinstance(value, list) and not is_content else [{"role": role, "content": value}]
    )


def _history(cell: Any, must_fit: bool) -> list[Any] | None:
    """The turns of a history column. Outside Alpaca's shape it may be, say, a patient's history."""
    turns, history = [], parsed(cell or [])
    for item in history if isinstance(history, list) else [history]:
        if isinstance(item, list) and len(item) == 2:
            turns += _turns(item[0], "user") + _turns(item[1], "assistant")
        elif written_role(item):
            turns.append(item)
        elif must_fit:
            raise BadRecord(
                f"has {shorten(item, 40)} in 'history'. Give pairs of a question and its answer."
            )
        else:
            return None
    return turns


def _add_system(
    transcript: Transcript,
    record: dict[str, Any],
    others: dict[str, Any],
    turns_column: str,
    completion: str | None,
    columns: ChatColumns,
) -> None:
    """Add the system column's turn, unless the conversation has its own."""
    own = INSTRUCTIONS.get(REQUESTS.get(turns_column, turns_column).rpartition(".")[2], ())
    cells = (record.get(column) for column in (turns_column, completion) if column)
    is_request = own and (turns_column in REQUESTS or any(type(parsed(c)) is list for c in cells))
    names = (columns.system, *(own if is_request else ()))
    name = next((name for name in names if others.get(name)), columns.system)
    content, events = others.pop(name, None), transcript.events
    if columns.system in columns.extra:  # The user named it, perhaps for the prompt as well.
        content = record.get(columns.system) or content
    if not (content and events):
        return
    given = content if name == columns.system else parsed(content)
    if isinstance(given, dict) and "parts" in given:  # Gemini's
        content = given["parts"]
        transcript.unread |= keys_beside(given, ("role", "parts"))
    system, *more = read_events([{"role": "system", "content": content}], transcript.unread)
    if more or system.kind != "text":
        raise BadRecord(f"has {shorten(content, 40)} in {name!r}. Give the system turn as text.")
    first = events[0]
    if first.turn.role != "system":
        system.turn.is_in_prompt = first.turn.is_in_prompt
        events.insert(0, system)
    elif first.kind in ("text", "keys") and not str(joined([first.value])).strip():
        first.kind, first.value = system.kind, system.value
    elif first.kind != "text" or joined([first.value]) != joined([system.value]):
        transcript.unread.add((UNREAD_COLUMNS, name))


def _add_context(transcript: Transcript, record: dict[str, Any]) -> None:
    tools = parsed(record.get("tools"))
    tools = [tools] if is_declaration(tools) else as_list(record.get("tools"), "tools")
    bedrock = parsed(record.get("toolConfig"))
    if not tools and isinstance(bedrock, dict) and first_of(bedrock, ["tools"]):
        tools = bedrock["tools"]
        del record["toolConfig"]
    if not tools:  # OpenAI's older format.
        functions = as_list(record.pop("functions", None), "functions")
        tools = [{"type": "function", "function": function} for function in functions]
    transcript.tools = read_tools(tools)
    transcript.documents = as_list(record.get("documents"), "documents") or None
    arguments = parsed(record.get("chat_template_kwargs") or {})
    if not isinstance(arguments, dict):
        raise BadRecord(f"has {shorten(arguments, 40)} in 'chat_template_kwargs'. Give an object.")
    if reserved := sorted(RESERVED_ARGUMENTS & arguments.keys()):
        raise BadRecord(
            f"has {listing(reserved)} in 'chat_template_kwargs', which is no template's own "
            "argument. Remove it. Tools and documents have columns of their own."
        )
    transcript.arguments = {k: v for k, v in arguments.items() if v is not None}
