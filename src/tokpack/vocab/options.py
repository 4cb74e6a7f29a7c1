"""The options of `select_vocab` and `tokpack vocab`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from tokpack.chat.encoding import ChatEncoding
from tokpack.core.errors import TokpackError, named
from tokpack.core.options import Option, number, option
from tokpack.sources.inputs import InputOptions
from tokpack.tokenizing.options import TokenizerOptions
from tokpack.vocab.unicode_scripts import script_names


def _ids(value: Any) -> tuple[int, ...]:
    """One id or several, or the command line's lists with commas."""
    value = value.tolist() if hasattr(value, "tolist") else () if value is None else value
    ids: list[Any] = []
    for item in value if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        is_listed = isinstance(item, str) and re.fullmatch(r"\d{1,18}(, ?\d{1,18})*", item)
        ids += map(int, item.split(",")) if is_listed else [item]
    return tuple(number(f"An id in {named('keep')}", item, int, 0) for item in ids)


class VocabOptions(TokenizerOptions, InputOptions):
    size: int | None = option(
        None, "The number of ids to keep. Required, unless a miss rate is set.", minimum=1
    )
    model: Any = option(
        None, "A Hub name or a folder, for the full size, EOS ids and tokenizer.", cli="text"
    )
    tokenizer: Any = option(
        None,
        "A Hub name, a folder or a tokenizer.json. Default: the rows', the model's or GPT-2's.",
        cli="text",
    )
    method: Literal["frequency", "input_aware", "vocab_tailor"] = option(
        "frequency", "How the ids are chosen."
    )
    text_column: str | None = option(
        None, "The column of texts or ids. Default: built rows, text, or else chats."
    )
    special_tokens: Literal["text", "parse"] = option(
        "text", "Whether a special token's text stays text, or is parsed as that token."
    )
    input_column: str | None = option(
        None, "For input_aware and vocab_tailor: what the model reads."
    )
    output_column: str | None = option(
        None, "For input_aware and vocab_tailor: what the model writes."
    )
    tolerance: int = option(
        5, "For input_aware: how far a neighbour lies from a core id.", minimum=0, maximum=1024
    )
    miss_rate: float | None = option(
        None,
        "For vocab_tailor, instead of size: the share of pairs that may lack a token.",
        minimum=0,
        maximum=1,
    )
    scripts: tuple[str, ...] = option(
        (),
        "For vocab_tailor: a Unicode script to keep, such as Latin or Han.",
        convert=script_names,
        cli="repeated",
        flag="--script",
    )
    keep: tuple[int, ...] = option(
        (), "An id to keep in any case, or several with commas.", convert=_ids, cli="repeated"
    )
    d2t: Any = option(None, "The d2t file of an EAGLE draft, whose targets are kept.", cli="text")
    lossless: bool = option(False, "Also make a tokenizer of this size that takes any text.")
    workers: int | None = option(None, "Processes to use. Default: all cores.", minimum=1)
    chat: ChatEncoding
    chat_option: str | None = None  # A given chat option, which marks the input as chats.

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], also_known: Iterable[str] = (), **fields: Any
    ) -> Self:
        given = (k for k, o in chat_options().items() if keywords.get(k) not in (None, o.default))
        return super().from_keywords(keywords, also_known, **fields, chat_option=next(given, None))

    def tokenizer_changes(self) -> dict[str, Any]:
        return self.chat.tokenizer_changes()

    def check(self) -> None:
        super().check()
        self._check_tailoring()
        if self.size is None and self.miss_rate is None:
            other = f", or set {named('miss_rate')}" if self.method == "vocab_tailor" else ""
            raise TokpackError(
                f"There is no size. Say how many ids to keep with {named('size')}{other}."
            )
        if self.method != "input_aware" and self.tolerance != self.declared()["tolerance"].default:
            raise TokpackError(
                f"{named('tolerance')} is for {named('method', 'input_aware')}. What the "
                f"VocabTailor paper calls so is {named('miss_rate')} here."
            )
        halves = [name for name in (self.input_column, self.output_column) if name]
        if self.method == "frequency" and halves:
            raise TokpackError(
                f"{named('input_column')} and {named('output_column')} are for "
                f'{named("method", "input_aware")} or "vocab_tailor". Set one of those, or name the '
                f"column to count with {named('text_column')}."
            )
        if self.method != "frequency" and (self.text_column or len(halves) == 1):
            raise TokpackError(
                f"{named('method', self.method)} reads two columns, or chats. Set "
                f"{named('input_column')} and {named('output_column')}, and no "
                f"{named('text_column')}."
            )
        if self.chat_option and (self.text_column or halves):
            raise TokpackError(
                f"{named(self.chat_option)} is for chats, and "
                f"{named('input_column' if halves else 'text_column')} is for plain text. Leave out "
                "one of them."
            )

    def _check_tailoring(self) -> None:
        if self.method != "vocab_tailor":
            if self.miss_rate is not None or self.scripts:
                raise TokpackError(
                    f"{named('miss_rate')} and {named('scripts')} are for "
                    f"{named('method', 'vocab_tailor')}. Set that."
                )
        elif self.size is not None and self.miss_rate is not None:
            raise TokpackError(
                f"{named('size')} and {named('miss_rate')} each say how many ids to keep. Set one "
                "of them."
            )
        elif self.lossless:
            raise TokpackError(
                "A vocab_tailor map leaves out the tokens that each request brings, and a lossless "
                f"tokenizer cannot add them. Leave out {named('lossless')} and use reduce_head, or "
                f"set {named('method', 'frequency')}."
            )


def chat_options() -> dict[str, Option]:
    """The options that only chats have."""
    shared = TokenizerOptions.declared()
    return {name: o for name, o in ChatEncoding.declared().items() if name not in shared}
