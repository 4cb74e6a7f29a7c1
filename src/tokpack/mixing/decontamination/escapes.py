"""What JSON's escapes hide. `"def f():\\n\\treturn 1"` has no word `return` until they are read."""

import json
import re
from collections.abc import Iterator

_LETTER_ESCAPE = re.compile(r"\\[nrtu]")
_CODE_POINTS = re.compile(r"\\u[0-9a-fA-F]{4}(?:\\u[0-9a-fA-F]{4})*")
# JSON in JSON, as in a file that a tool returns inside a call's arguments.
_MOST_LEVELS = 4


def with_unescaped(text: str) -> Iterator[str]:
    """The text, and then its lines that have escapes, with one more level of those read each time.

    The text itself counts too, since a backslash may also be LaTeX's or a program's own.
    """
    yield text
    for _ in range(_MOST_LEVELS):
        if "\\" not in text or not (lines := "\n".join(_escaped_lines(text))):
            return
        if (text := _unescaped(lines)) == lines:
            return
        yield text


def _escaped_lines(text: str) -> Iterator[str]:
    """The lines that have escapes. A JSON string never spans two."""
    stop = 0
    while escape := _LETTER_ESCAPE.search(text, stop):
        start = text.rfind("\n", stop, escape.start()) + 1
        stop = end if (end := text.find("\n", escape.end())) >= 0 else len(text)
        yield text[start:stop]


def _unescaped(text: str) -> str:
    """Read only the escapes that change words, which those of quotes and slashes do not."""
    text = text.replace("\\\\", "\0")
    for letter in "nrtbf":
        text = text.replace(f"\\{letter}", " ")
    return _CODE_POINTS.sub(lambda run: json.loads(f'"{run[0]}"'), text).replace("\0", "\\")
