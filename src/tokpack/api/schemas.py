"""`infer_schema` reads the answers three times: for kinds, for slots, and to check the fit."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from tokpack.chat.conversations import has_media, text_of
from tokpack.chat.encoding import ChatEncoding
from tokpack.chat.samples import supervised_turns
from tokpack.chat.shapes import chat_records, is_undesirable, read_transcript
from tokpack.chat.turns import conversation_of
from tokpack.core.errors import TokpackError, counted, log, named, printable, shorten, warn
from tokpack.core.ledger import Ledger
from tokpack.core.options import Option, option
from tokpack.processors.scaffold import Scaffold
from tokpack.processors.scaffold.draft import Draft, SlotMeter, check_size, slots_by_path
from tokpack.processors.scaffold.json_schema import read_json_schema
from tokpack.processors.scaffold.normalizer import parse
from tokpack.processors.scaffold.outline import InvalidAnswer
from tokpack.processors.scaffold.schema import Schema, load_schema
from tokpack.processors.scaffold.template import NoTemplate
from tokpack.sources.inputs import Input, InputOptions
from tokpack.sources.reading import InputUnit, read_unit
from tokpack.sources.records import Records
from tokpack.sources.source import BadRecord
from tokpack.sources.units import plan_units
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.tokenizer import Tokenizer

MASK_TOKEN, FILL_TOKEN = "|<MASK>|", "<|NULL|>"
# Options of chats that change no answer's tokens.
_UNUSED_OPTIONS = (
    *("bos_token", "eos_token", "pad_token"),
    *("chat_template", "chat_template_kwargs", "keep_columns"),
)
_COSTLIEST = 3
_BATCH_TOKENS = 2**20  # Batches go by tokens, as padding can make answers far longer.


class SchemaOptions(InputOptions):
    json_schema: Any = option(
        None, "A JSON Schema, such as pydantic's. Default: take kinds from the answers.", cli="text"
    )
    mask_token: str = option(MASK_TOKEN, "The token that stands in a template's slots.")
    fill_token: str = option(FILL_TOKEN, "The token that pads a value to its slots.")
    chat: ChatEncoding

    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {name: o for name, o in super().declared().items() if name not in _UNUSED_OPTIONS}

    def check(self) -> None:
        super().check()
        if self.chat.tokenizer is None:
            raise TokpackError(f"Slots count a tokenizer's tokens. Set {named('tokenizer')}.")
        load_schema(self.schema_of({"any": {"kind": "short", "slots": 1}}))

    def schema_of(self, sections: dict[str, Any]) -> dict[str, Any]:
        return {"mask_token": self.mask_token, "fill_token": self.fill_token, "sections": sections}


class _Chats(NamedTuple):
    """The chats that the options name, planned once for all three readings."""

    options: SchemaOptions
    input: Input
    units: list[InputUnit]


class _Answer(NamedTuple):
    text: str
    value: dict[str, Any]
    records: Records
    record: int


def infer_schema(
    data_files: Any = None,
    tokenizer: Any = None,
    json_schema: Any = None,
    mask_token: str = MASK_TOKEN,
    fill_token: str = FILL_TOKEN,
    **options: Any,
) -> dict[str, Any]:
    """A schema for `Scaffold` that gives each value the slots that these chats' answers need.

    Kinds come from `json_schema`, a file or a dict, or else from the answers. `options` say how to
    read the chats, as for `packed_chat`. It logs how many answers fit, and warns if some do not.

    >>> import datasets, tokpack
    >>> answers = ['{"item": "green tea", "count": 2}', '{"item": "ink"}']
    >>> chats = datasets.Dataset.from_dict({"prompt": ["Tea", "Ink"], "completion": answers})
    >>> tokpack.infer_schema(dataset=chats, tokenizer="openai-community/gpt2")["sections"]
    {'item': {'kind': 'short', 'slots': 2}, 'count': {'kind': 'number', 'slots': 1, 'nullable': True}}
    """
    given = {"data_files": data_files, "tokenizer": tokenizer, "json_schema": json_schema}
    settings = SchemaOptions.from_keywords(
        options | given | {"mask_token": mask_token, "fill_token": fill_token}
    )
    draft = Draft() if json_schema is None else read_json_schema(json_schema)
    added = (*settings.chat.add_tokens, mask_token, fill_token)
    loaded = load_tokenizer(tokenizer, settings.token, add_tokens=tuple(dict.fromkeys(added)))
    input = settings.find()
    chats = _Chats(settings, input, list(chain(*plan_units(input, settings.chat.columns).values())))
    _observe(draft, chats)

    content = settings.schema_of(draft.sections())
    schema = Schema(name="custom", remove=[], **content)
    check_size(schema.sections)
    meter = SlotMeter(schema, loaded, block_size=1)
    meter.measure_unseen(draft, schema.root)
    for answer in _answers(chats, Ledger()):
        meter.measure(answer.value, schema.root)
    check_size(schema.sections)
    _report(schema, loaded, chats)
    input.check_unchanged()
    return content


def _answers(chats: _Chats, ledger: Ledger) -> Iterator[_Answer]:
    """The supervised answers of every split."""
    options = chats.options
    for unit in chats.units:
        for records in read_unit(chats.input, unit, options.chat.columns, ledger):
            for index, record in enumerate(chat_records(records, options.chat.columns)):
                try:
                    texts = _texts(record, options) if records.live[index] else []
                    yield from [_Answer(text, _object(text), records, index) for text in texts]
                except BadRecord as error:
                    records.reject(index, str(error))
                except RecursionError:
                    records.reject(index, "is nested too deeply to read.")


def _texts(record: dict[str, Any], options: SchemaOptions) -> list[str]:
    chat = options.chat
    transcript = read_transcript(record, chat.columns)
    if not transcript or is_undesirable(record, chat.columns):
        return []
    conversation = conversation_of(transcript)
    turns = (conversation.messages[turn] for turn in supervised_turns(conversation, chat.supervise))
    texts = (text_of(turn).replace(options.fill_token, "") for turn in turns if not has_media(turn))
    return [text for text in texts if text.strip()]


def _object(text: str) -> dict[str, Any]:
    try:
        return parse(text)[1]
    except InvalidAnswer as error:
        raise BadRecord(f"has the answer {shorten(text, 40)}, which {error}. Fix it.") from None


def _observe(draft: Draft, chats: _Chats) -> None:
    ledger = Ledger()
    for answer in _answers(chats, ledger):
        draft.observe(answer.value)
    losses = chats.input.losses(ledger)
    if not draft.seen or not draft.fields:
        raise TokpackError(
            f"The input has no answer that is a JSON object with a key{losses and f' ({losses})'}. "
            "Check it and its columns."
        )
    if losses:
        warn(f"The input: {losses}.")


def _report(schema: Schema, tokenizer: Tokenizer, chats: _Chats) -> None:
    costliest = slots_by_path(schema.root).most_common(_COSTLIEST)
    costs = ", ".join(f"{shorten(path)} ({counted(slots, 'slot')})" for path, slots in costliest)
    scaffold = Scaffold(tokenizer, json.loads(schema.to_json()))
    try:
        is_frozen = scaffold.template()["scaffold_mask"]
    except NoTemplate as error:
        warn(str(error))
    else:
        total, misfits, first = _check_fit(
            scaffold, tokenizer, chats, _BATCH_TOKENS // len(is_frozen)
        )
        fit = (
            f"The template fits {total - misfits:,} of {counted(total, 'answer')}. It has "
            f"{counted(len(is_frozen), 'token')}, with {counted(is_frozen.count(False), 'slot')}."
        )
        if first:
            warn(
                f"{fit} The first that does not fit is {shorten(first.text, 200)}, in "
                f"{first.records.place(first.record)}. Check its keys and their types, and put any "
                "prose around it on lines of its own."
            )
        else:
            log.info("%s", fit)
    log.info("The costliest values: %s.", printable(costs))


def _check_fit(
    scaffold: Scaffold, tokenizer: Tokenizer, chats: _Chats, batch_size: int
) -> tuple[int, int, _Answer | None]:
    """The number of answers, how many are off the template, and the first of those."""

    def count_misfits(answers: list[_Answer]) -> int:
        texts = [scaffold._normalize(a.text, lambda *_: None) for a in answers]
        ids = tokenizer.encode(texts, special_text=False).to_arrow()
        scaffold.process(pa.table({"input_ids": ids, "labels": ids}), counts := Counter[str]())
        return counts["answers_off_template"]

    total, misfits, first = 0, 0, None
    answers = _answers(chats, Ledger())
    while batch := list(islice(answers, max(batch_size, 1))):
        total, misfits = total + len(batch), misfits + count_misfits(batch)
        if misfits and not first:
            first = next(answer for answer in batch if count_misfits([answer]))
    return total, misfits, first
