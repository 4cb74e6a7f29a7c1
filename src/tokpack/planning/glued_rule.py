"""The rule of 0.3.0, which deleted punctuation. It only finds out what such a stage trained on."""

import functools
import unicodedata
from collections.abc import Sequence

from tokpack.chat.conversations import Message, text_of
from tokpack.chat.encoding import ChatEncoding
from tokpack.documents.part import Part
from tokpack.mixing.decontamination.rule import Rule
from tokpack.mixing.decontamination.words import Words, is_word_alone
from tokpack.sources.records import Records
from tokpack.sources.token_files import IDS


class _Spacing(dict[int, str | None]):
    def __missing__(self, code: int) -> str | None:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            self[code] = " " if character.isspace() else None
        else:
            self[code] = f" {character} " if is_word_alone(character) else character
        return self[code]


def _words(spacing: _Spacing, texts: Sequence[str]) -> Words:
    whole = (text.encode(errors="ignore").decode() for text in texts)
    folded = (unicodedata.normalize("NFKC", text).casefold() for text in whole)
    return Words.of_spaced([text.translate(spacing) for text in folded])


def _texts(part: Part, records: Records) -> list[list[str]]:
    if IDS in records.columns or not isinstance(part.encoding, ChatEncoding):
        return part.texts(records)
    return [
        [text for turn in conversation.messages for text in _texts_of_turn(turn)]
        for _, conversation in part.encoding.conversations(records)
    ]


def _texts_of_turn(message: Message) -> list[str]:
    found = [text_of(message), message.get("reasoning_content")]
    for call in message.get("tool_calls", ()):
        arguments = call["function"].get("arguments")
        found += arguments.values() if isinstance(arguments, dict) else [arguments]
    return [text for text in found if isinstance(text, str)]


GLUED_RULE = Rule("words", _texts, functools.partial(_words, _Spacing()))
