"""Checks for content that the rows would not show as its author meant."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Any

from tokpack.chat.columns import MEDIA_COLUMNS, REQUESTS
from tokpack.chat.conversations import Conversation, Note, has_media, text_of
from tokpack.chat.turn_delimiters import any_of
from tokpack.core.errors import named, shorten
from tokpack.sources.columns import Columns
from tokpack.sources.source import BadRecord
from tokpack.tokenizing.tokenizer import Tokenizer


def check_media(record: dict[str, Any], conversation: Conversation, columns: Columns) -> None:
    kept = columns.extra
    lost = [name for name in record if name in MEDIA_COLUMNS and record[name] and name not in kept]
    if (
        not lost
        and any(map(has_media, conversation.messages))
        and set(kept).isdisjoint((*MEDIA_COLUMNS, *columns.content, *REQUESTS.values()))
    ):
        lost = [REQUESTS.get(n, n) for n in (*columns.content, *REQUESTS) if record.get(n)][:1]
    if lost:
        raise BadRecord(
            "has images, audio, video or other media, which tokpack does not turn into tokens. "
            f"Carry them along with {named('packing', 'none')} and "
            f"{named('keep_columns', list(lost))}."
        )


@dataclass(frozen=True)
class SpecialText:
    """Finds the text of special tokens in messages. Answers may hold those in `removed`."""

    tokenizer: Tokenizer
    removed: tuple[str, ...]
    has_template: bool

    def check(self, conversation: Conversation, note: Note) -> None:
        for message in conversation.messages:
            text = text_of(message) if len(message) == 2 else str(message)
            if message["role"] == "assistant":
                for token in self.removed:
                    text = text.replace(token, "")
                if not self.has_template:  # A completion may bring its own EOS.
                    text = text.removesuffix(self.tokenizer.special_tokens.get("eos_token", ""))
            if found := self._special.search(text):
                problem = (
                    f"holds {shorten(found[0])}, which becomes that token and can forge a turn"
                )
                note("messages_with_special_text", problem)
        if self._sanitized and (found := self._sanitized.search(str(conversation))):
            raise BadRecord(
                f"holds {shorten(found[0])}. The tokenizer sets sanitize_control_tokens, so "
                "transformers would keep that as text, which tokpack cannot. Remove the one or the other."
            )

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        return any_of(self.tokenizer.special_texts)

    @functools.cached_property
    def _sanitized(self) -> re.Pattern[str] | None:
        settings = json.loads(self.tokenizer.files.get("tokenizer_config.json", "{}"))
        if not (self.has_template and settings.get("sanitize_control_tokens")):
            return None
        if (listed := settings.get("chat_control_tokens")) is None:
            listed = self.tokenizer.template_tokens
        return any_of({*self.tokenizer.special_texts, *listed})
