"""Bring the forms in which users give the chat options to one."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokpack.chat.shapes import RESERVED_ARGUMENTS
from tokpack.chat.tool_calls import parsed
from tokpack.core.errors import TokpackError, listing, named, shorten
from tokpack.core.options import pairs

NO_TEMPLATE = "none"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def template_text(value: Any) -> str:
    if isinstance(value, str) and (value == NO_TEMPLATE or re.search(r"\{[{%]", value)):
        return value
    try:
        return Path(os.fspath(value)).read_text("utf-8-sig")
    except (OSError, TypeError, UnicodeError):
        raise TokpackError(
            f"{named('chat_template')} is {shorten(value)}, which is neither a Jinja template nor a "
            f'file of one, nor "{NO_TEMPLATE}".'
        ) from None


def template_arguments(value: Any) -> dict[str, Any] | None:
    """A mapping, or NAME=VALUE texts. A value is JSON, or else text."""
    if not isinstance(value, Mapping):
        value = {k: _PYTHON_WORDS.get(text, parsed(text)) for k, text in pairs(value).items()}
    if reserved := sorted(RESERVED_ARGUMENTS & value.keys()):
        raise TokpackError(
            f"{named('chat_template_kwargs')} has {listing(reserved)}, which is no template's own "
            "argument. Remove it. Tools and documents are columns of the records."
        )
    try:
        return json.loads(json.dumps(dict(sorted(value.items())), allow_nan=False)) or None
    except (TypeError, ValueError):
        raise TokpackError(
            f"{named('chat_template_kwargs')} must hold only values that JSON has, not "
            f"{shorten(value)}."
        ) from None
