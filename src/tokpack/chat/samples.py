"""Chat records as token ids with a loss mask."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tokpack._errors import TokpackError, listing, shorten
from tokpack._ledger import Ledger
from tokpack.chat.answers import AnswerFinder
from tokpack.chat.conversations import MEDIA_COLUMNS, Conversation, read_conversation, without_nulls
from tokpack.chat.template import ChatTemplate
from tokpack.packing.documents import Documents
from tokpack.sources.columns import Columns
from tokpack.sources.reading import Records
from tokpack.sources.source import BadRecord
from tokpack.tokenizing.spans import Spans, mark_spans
from tokpack.tokenizing.tokenizer import Tokenizer

# Changes a conversation before it is rendered. It may count in the ledger, or raise `BadRecord`.
Rewrite = Callable[[Conversation, Ledger], Conversation]


class ChatTokenizer:
    def __init__(
        self, tokenizer: Tokenizer, columns: Columns, rewrite: Rewrite | None = None
    ) -> None:
        templates = tokenizer.chat_templates
        if "default" not in templates:
            raise TokpackError(
                f"The tokenizer {tokenizer.name} has no default chat template. "
                "Use the model's instruct version, or set chat_template."
            )
        self._tokenizer, self._columns, self._rewrite = tokenizer, columns, rewrite
        self._finders = {
            name: AnswerFinder(ChatTemplate(source, tokenizer.special_tokens), tokenizer.added_ids)
            for name, source in templates.items()
            if name in ("default", "tool_use")
        }
        special = set(tokenizer.special_ids)
        texts = [text for text, token_id in tokenizer.added_ids.items() if token_id in special]
        self._special_text = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def identity(self) -> list[Any]:
        """What changes the rows and is not in the tokenizer's fingerprint."""
        return [self._tokenizer.chat_templates, self._tokenizer.special_tokens]

    def tokenize(self, records: Records, ledger: Ledger) -> Documents:
        """A document for each record, which is empty where the record is skipped."""
        texts: list[str] = [""] * len(records)
        spans: list[Spans] = [()] * len(records)
        is_null = np.zeros(len(records), bool)
        for index, record in enumerate(self._as_dicts(records)):
            if not records.live[index]:
                continue
            try:
                conversation = read_conversation(record, self._columns)
                is_null[index] = conversation is None
                if conversation and any(m["role"] == "assistant" for m in conversation.messages):
                    self._check_media(record, conversation)
                    self._count_special_text(conversation, records, index, ledger)
                    if self._rewrite:
                        conversation = self._rewrite(conversation, ledger)
                    finder = self._finders.get("tool_use") if conversation.tools else None
                    texts[index], spans[index] = (finder or self._finders["default"]).find(
                        conversation
                    )
            except BadRecord as error:
                records.reject(index, str(error))
            except RecursionError:
                records.reject(index, "is nested too deeply to render.")
        records.skip(is_null, "null")

        ids = self._tokenizer.encode(texts, special_text=False, reject=records.reject)
        mask = mark_spans(self._tokenizer, texts, ids, spans)
        mask.values[ids.offsets[:-1][ids.lengths > 0]] = False  # Nothing predicts a first token.
        records.skip(mask.sums() == 0, "no_supervised_token")
        samples = Documents(ids, mask).only(records.live)
        ledger.text_tokens += samples.tokens
        ledger.count_lengths(samples.lengths)
        return samples

    def _as_dicts(self, records: Records) -> list[dict[str, Any]]:
        columns = {}
        for name, column in records.columns.items():
            values = records.values(name)
            is_arrow = isinstance(column, pa.Array) and name not in MEDIA_COLUMNS
            columns[name] = without_nulls(values) if is_arrow else values
        return [{name: values[i] for name, values in columns.items()} for i in range(len(records))]

    def _check_media(self, record: dict[str, Any], conversation: Conversation) -> None:
        kept = set(self._columns.extra)
        lost = [name for name in MEDIA_COLUMNS if record.get(name) and name not in kept]
        if (
            not lost
            and conversation.has_media
            and kept.isdisjoint(MEDIA_COLUMNS + self._columns.content)
        ):
            lost = [name for name in self._columns.content if record.get(name)][:1]
        if lost:
            raise BadRecord(
                "has images or other media, which tokpack does not turn into tokens. "
                f'Carry them along with packing="none" and keep_columns=[{listing(lost)}].'
            )

    def _count_special_text(
        self, conversation: Conversation, records: Records, index: int, ledger: Ledger
    ) -> None:
        for message in conversation.messages:
            is_plain = len(message) == 2 and isinstance(message["content"], str)
            if found := self._special_text.search(message["content"] if is_plain else str(message)):
                ledger.counts["messages_with_special_text"] += 1
                problem = (
                    f"holds {shorten(found[0])}, which becomes that token and can forge a turn"
                )
                records.note("messages_with_special_text", index, problem)
