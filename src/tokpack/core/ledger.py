"""The ledger: what became of every document and token.

    row_tokens = text_tokens + special_tokens + pad_tokens - dropped_tokens

Each term is counted by the stage where it happens and none is derived from the others, so a stage
that loses or repeats a token breaks the balance.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tokpack.core.errors import TokpackError, counted, named, warn

_TOTALS = ("documents", "text_tokens", "special_tokens", "pad_tokens", "rows", "row_tokens")
_TALLIES = {
    "skipped": "skipped_by_reason",
    "dropped": "dropped_by_reason",
    "lengths": "documents_by_length",
}
DETAILS = ("parts", "most_matched", "stopped_stages")
_MOST_NAMES = 40
# An example whose name starts with this opens the warning.
URGENT = "!"
# A count whose name starts with this only serves a warning or a decision, and is not published.
PRIVATE = "_"
UNREAD_COLUMNS = "did not read these columns"
LABELS_CHANGED = f"{PRIVATE}labels_changed"


@dataclass
class Ledger:
    documents: int = 0
    text_tokens: int = 0
    special_tokens: int = 0
    pad_tokens: int = 0
    rows: int = 0
    row_tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    # Documents by token count, under the next power of two.
    lengths: Counter[str] = field(default_factory=Counter)
    # What single builders and processors count.
    counts: Counter[str] = field(default_factory=Counter)
    # What a split has only once, such as the figures of its parts.
    details: dict[str, Any] = field(default_factory=dict)
    # The lengths of the documents that were packed, where `stats` asks for them.
    exact_lengths: Counter[int] | None = field(default=None, compare=False)
    # The first case of a skip reason or a count, for its warning. It names local paths, so it is
    # never published. A dict is a case whose line `Sources.name_lines` has yet to find.
    examples: dict[str, str | dict[str, Any]] = field(default_factory=dict, compare=False)
    # Names in the input that nothing read, with the records that have each, under the phrase that
    # warns of them. They are the user's own text, so they are never published either.
    unread: dict[str, dict[str, int]] = field(default_factory=dict, compare=False)
    # The first documents that quote evaluation data, for `stats`.
    contaminated: list[dict[str, Any]] = field(default_factory=list, compare=False)

    @classmethod
    def total(cls, ledgers: Iterable["Ledger"]) -> Self:
        total = cls()
        for ledger in ledgers:
            total.add(ledger)
        return total

    def add(self, other: "Ledger") -> None:
        for name in _TOTALS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in (*_TALLIES, "counts", "details"):
            getattr(self, name).update(getattr(other, name))
        self.examples = other.examples | self.examples
        self.contaminated += other.contaminated
        for phrase, names in other.unread.items():
            self.count_unread(phrase, names)
        if self.exact_lengths is not None:
            self.exact_lengths.update(other.exact_lengths)

    def count_unread(self, phrase: str, names: Mapping[str, int]) -> None:
        """Keep only the first names in sorted order, so that their counts are exact however work is cut."""
        total = Counter(self.unread.get(phrase)) + Counter(names)
        self.unread[phrase] = dict(sorted(total.items())[: _MOST_NAMES + 1])

    def count_lengths(self, lengths: np.ndarray) -> None:
        _, exponents = np.frexp(lengths[lengths > 0] - 1)
        for exponent, documents in enumerate(np.bincount(exponents).tolist()):
            self.lengths[str(2**exponent)] += documents

    @property
    def document_tokens(self) -> int:
        return self.text_tokens + self.special_tokens

    @property
    def packed_tokens(self) -> int:
        return self.document_tokens + self.pad_tokens - self.dropped.total()

    @property
    def is_balanced(self) -> bool:
        return self.packed_tokens == self.row_tokens

    @property
    def parts_balance(self) -> bool:
        """Whether a whole split's parts were planned to give the tokens that were then packed."""
        packed = self.document_tokens - self.dropped["overflow"]
        parts = self.details.get("parts")
        return not parts or sum(part["tokens"] for part in parts.values()) == packed

    def check_balance(self, what: str) -> None:
        if not self.is_balanced:
            raise TokpackError(
                f"The ledger of {what} does not balance: its rows hold {self.row_tokens:,} tokens, "
                f"but {self.packed_tokens:,} were packed. Do not train on these rows."
            )

    def losses(self) -> list[str]:
        """A phrase for each kind of input that did not reach the rows as it was."""
        urgent = {name for name in self.examples if name.startswith(URGENT)}
        phrases = [str(self.examples[name]) for name in sorted(urgent)]
        phrases += [
            f"dropped {counted(tokens, 'token')} {_where_dropped(reason)}"
            for reason, tokens in sorted((+self.dropped).items())
        ]
        for reason, documents in sorted((+self.skipped).items()):
            if reason == "not_sampled":  # That was asked for.
                continue
            phrases.append(
                f"skipped {documents:,} of {counted(self.documents, 'document')}: "
                f"{reason}{self._first(reason)}"
            )
        for name in sorted(self.examples.keys() - self.skipped.keys() - urgent):
            count = self.counts[name]  # What differs between workers is noted, but not counted.
            phrases.append(
                f"counted {count:,} {name}{self._first(name)}"
                if count
                else str(self.examples[name])
            )
        for phrase, names in sorted(self.unread.items()):
            shown = [f"{name} ({counted(n, 'record')})" for name, n in sorted(names.items())]
            more = " and more" * (len(shown) > _MOST_NAMES)
            if phrase == UNREAD_COLUMNS:
                options = f"{named('prompt_format')}, {named('system_column')} and "
                phrase += f" (see {options}{named('keep_columns')})"
            phrases.append(f"{phrase}: {', '.join(shown[:_MOST_NAMES])}{more}")
        return phrases

    def _first(self, name: str) -> str:
        case = self.examples.get(name)
        if isinstance(case, dict):
            case = "{source}, byte {offset} {problem}".format_map(case)
        return f" (the first: {case})" if case else ""

    def report(self, what: str) -> None:
        """Warn of the losses of a whole split, and say why if it has no rows."""
        losses = self.losses()
        if not self.rows:
            warn(f"{what} has no rows: {'; '.join(losses) or 'its input holds no documents'}.")
        elif losses:
            warn(f"{what}: {'; '.join(losses)}.")

    def as_dict(self) -> dict[str, Any]:
        """The stored and public form."""
        return {
            "documents": int(self.documents),
            "skipped_documents": int(self.skipped.total()),
            "text_tokens": int(self.text_tokens),
            "special_tokens": int(self.special_tokens),
            "pad_tokens": int(self.pad_tokens),
            "dropped_tokens": int(self.dropped.total()),
            "rows": int(self.rows),
            "row_tokens": int(self.row_tokens),
            **{k: int(n) for k, n in sorted(self.counts.items()) if not k.startswith(PRIVATE)},
            **{
                key: {name: int(count) for name, count in sorted((+getattr(self, tally)).items())}
                for tally, key in _TALLIES.items()
            },
            **self._stored_details(),
        }

    def _stored_details(self) -> dict[str, Any]:
        """Rows do not say which part lost a label to a processor, so no part's count would be true."""
        if not (self.counts[LABELS_CHANGED] and "parts" in self.details):
            return self.details
        parts = {
            name: {key: value for key, value in part.items() if not key.startswith("supervised_")}
            for name, part in self.details["parts"].items()
        }
        return self.details | {"parts": parts}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        fixed = {*_TOTALS, *_TALLIES.values(), "skipped_documents", "dropped_tokens"}
        fields = {name: stored[name] for name in _TOTALS}
        fields |= {tally: Counter(stored[key]) for tally, key in _TALLIES.items()}
        others = {name: value for name, value in stored.items() if name not in fixed}
        details = {name: others.pop(name) for name in DETAILS if name in others}
        return cls(**fields, counts=Counter(others), details=details)

    def as_receipt(self) -> dict[str, Any]:
        """The stored form with what its warning needs, for another process of the same build."""
        private = {k: int(n) for k, n in self.counts.items() if k.startswith(PRIVATE)}
        own = {"examples": self.examples, "unread": self.unread, "private": private}
        return {"ledger": self.as_dict(), **own}

    @classmethod
    def from_receipt(cls, receipt: Mapping[str, Any]) -> Self:
        ledger = cls.from_dict(receipt["ledger"])
        ledger.examples, ledger.unread = receipt["examples"], receipt["unread"]
        ledger.counts.update(receipt.get("private", {}))
        return ledger


def _where_dropped(reason: str) -> str:
    return {
        "short_rows": f"at the ends of windows or units ({named('short_rows', 'pad')} keeps them)",
        "overflow": f"of documents longer than a row (see {named('seq_len')} and {named('overflow')})",
    }[reason]


def figures(stored: Mapping[str, Any]) -> dict[str, int]:
    """A stored ledger as the lines of a table: each total, followed by its reasons."""
    reasons = {"skipped_documents": "skipped_by_reason", "dropped_tokens": "dropped_by_reason"}
    lines = {}
    for name, count in stored.items():
        if isinstance(count, int):
            lines[name] = count
        if name in reasons:
            lines |= {f"{name}: {reason}": n for reason, n in stored[reasons[name]].items()}
    return lines


def figure_table(ledgers: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Stored ledgers side by side: a line for each figure, with a cell for each split."""
    columns = [figures(ledger) for ledger in ledgers.values()]
    names = dict.fromkeys(name for column in sorted(columns, key=len)[::-1] for name in column)

    def cell(column: Mapping[str, int], name: str) -> str:
        # Only held-out splits count their bytes, so there a missing figure is no zero.
        return "" if name == "text_bytes" and name not in column else f"{column.get(name, 0):,}"

    return [[name, *(cell(column, name) for column in columns)] for name in names]


_PART_COLUMNS = {
    "documents": ("documents", ","),
    "available_tokens": ("available tokens", ","),
    "available_tokens_seen_before": ("seen before", ","),
    "tokens": ("tokens", ","),
    "tokens_seen_before": ("seen again", ","),
    "share": ("share", ".2%"),
    "repeats": ("repeats", ".2f"),
    "supervised_tokens": ("supervised", ","),
    "supervised_share": ("of the loss", ".2%"),
}


def stop_notes(stored: Mapping[str, Any]) -> list[str]:
    """A sentence for each earlier stage of a stored ledger that stopped part of the way."""
    return [
        f"The earlier stage {stop['fingerprint'][:16]} stopped after {stop['rows_consumed']:,} of its "
        f"{counted(stop['rows'], 'row')}."
        for stop in stored.get("stopped_stages", [])
    ]


def part_table(stored: Mapping[str, Any]) -> list[list[str]]:
    """A stored ledger's parts, under a line of heads. It is empty without a mix."""
    parts = stored.get("parts", {})
    shown = {k: v for k, v in _PART_COLUMNS.items() if all(k in part for part in parts.values())}
    lines = [
        [name, *(format(part[key], style) for key, (_, style) in shown.items())]
        for name, part in parts.items()
    ]
    return lines and [["part", *(head for head, _ in shown.values())], *lines]
