"""Errors and warnings, and the words that they are made of.

A message names an option as its reader wrote it:

    named("packing", "none")    in Python              packing="none"
                                on the command line    --packing none
                                in a recipe file       packing: none

So `named` is called where a message is made, and never on import.
"""

import difflib
import importlib
import json
import logging
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

log = logging.getLogger("tokpack")

# Control characters other than the line feed, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class TokpackError(Exception):
    """A mistake in the input or the options. Its message names the cause and the remedy.

    >>> import tokpack
    >>> tokpack.load_dataset("packed_text", data_files="missing.jsonl")
    Traceback (most recent call last):
    tokpack.TokpackError: No file matches 'missing.jsonl'. Check the path.
    """

    __module__ = "tokpack"

    # The option at fault, and the options that it lies in. A recipe file finds its line by them.
    _keys: tuple[str, ...] = ()

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@contextmanager
def option_context(*keys: str) -> Iterator[None]:
    """Mark each error raised inside as being about the option that `keys` lead to."""
    try:
        yield
    except TokpackError as error:
        error._keys = (*keys, *error._keys)
        raise


def refusal(message: str, *keys: str) -> TokpackError:
    """An error about the option that `keys` lead to."""
    error = TokpackError(message)
    error._keys = keys
    return error


def refuse(message: str, *keys: str) -> NoReturn:
    raise refusal(message, *keys)


def warn(message: str) -> None:
    log.warning("%s", printable(message))


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(value: object, limit: int = 60) -> str:
    text = repr(value[: limit + 1] if isinstance(value, str | bytes | list) else value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 row" and "2,048 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(names: Iterable[object], limit: int = 12) -> str:
    shown = [shorten(name) for name in names]
    more = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return (", ".join(shown[:limit]) or "none") + more


def suggestion(name: str, known: Iterable[str]) -> str:
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {listing(known, 40)}."


def first_line(error: BaseException) -> str:
    """The gist of another library's error, without URL queries, which may hold credentials."""
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"(://\S*?)\?\S*", r"\1", line)[:200].rstrip(". ")


def named(name: str, *value: Any, python: str | None = None) -> str:
    """An option for a message, alone or set to a value. `python` is for where that differs."""
    return current_syntax().spelling(name, value, python)


@dataclass(frozen=True, eq=False)
class OptionSyntax:
    """How the user gave the options: as keywords, as flags, or as the keys of a file."""

    # On the command line, the flags by their keywords. In Python, None.
    flags: Mapping[str, str] | None = None
    # The options that belong in a recipe file.
    keys: frozenset[str] = frozenset()

    def spelling(self, name: str, values: Sequence[Any], python: str | None) -> str:
        if name in self.keys:
            return ": ".join([name, *map(_as_yaml, values)])
        if self.flags is None:
            return python or "=".join([name, *map(_as_python, values)])
        flag = self.flags.get(name) or plain_flag(name)
        return shlex.join(flag_words(flag, *values)) if values else flag


_syntaxes = [OptionSyntax()]


def current_syntax() -> OptionSyntax:
    return _syntaxes[-1]


@contextmanager
def using_syntax(syntax: OptionSyntax) -> Iterator[None]:
    """Word the messages of all threads in this syntax."""
    _syntaxes.append(syntax)
    try:
        yield
    finally:
        _syntaxes.remove(syntax)


def as_keys(names: Iterable[str]) -> AbstractContextManager[None]:
    """Name these options as the keys of a file."""
    return using_syntax(OptionSyntax(current_syntax().flags, current_syntax().keys.union(names)))


def unsetting(values: Mapping[str, Any]) -> str:
    """A sentence on how to give these values, for those that a recipe file sets. Or nothing."""
    syntax = current_syntax()
    caller = OptionSyntax(syntax.flags)
    words = [caller.spelling(k, [v], None) for k, v in values.items() if k in syntax.keys]
    given = (", " if syntax.flags is None else " ").join(words)
    return f" To override the recipe file, give {given}." if words else ""


def plain_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_words(flag: str, value: Any) -> list[str]:
    """The command-line words that give a flag this value."""
    if isinstance(value, bool):
        return [flag if value else f"--no-{flag[2:]}"]
    if isinstance(value, Mapping):
        value = [f"{name}={item}" for name, item in value.items()]
    items = value if isinstance(value, list | tuple) else ["none" if value is None else value]
    items = items or ["none"]
    return [word for item in items for word in (flag, str(item))]


def _as_python(value: Any) -> str:
    is_word = value is None or isinstance(value, bool)
    return repr(value) if is_word else json.dumps(value, ensure_ascii=False)


def _as_yaml(value: Any) -> str:
    is_plain = isinstance(value, str) and value.isidentifier()
    return value if is_plain else json.dumps(value, ensure_ascii=False)


def require_torch(function: str) -> None:
    try:
        importlib.import_module("torch")
    except ImportError:
        raise TokpackError(
            f"{function} needs torch. Install it with: pip install 'tokpack[torch]'"
        ) from None
