"""One spelling for a value of `validation_by`, so that a group has one side in every file format.

7, 7.0, "7", "7.0"                                          7
a timestamp, "2024-01-05 10:00", "2024-01-05T11:00+01:00"   2024-01-05T10:00:00
a date, its midnight, "2024-01-05"                          2024-01-05
"""

import datetime
import json
import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from tokpack.sources.filters import as_moment

# A float as CSV writers spell it. "1234e5" is more likely an id in hexadecimal.
_FLOAT = re.compile(r"[-+]?(\d{1,40}\.\d*([eE][-+]?\d\d?)?|\d[eE][-+]\d\d?)", re.ASCII)
_SPACED_INTEGER = re.compile(r" *-?\d+ *")


def group_key(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    plain = _plain(value)
    if isinstance(plain, dict | list):
        plain = json.dumps(plain, sort_keys=True, default=str)
    return str(plain).encode(errors="surrogatepass")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str) and _SPACED_INTEGER.fullmatch(value):
        return value.strip()
    if isinstance(value, str) and _FLOAT.fullmatch(value.strip(" ")):
        value = Decimal(value)
    if isinstance(value, Decimal):
        value = int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, float):
        if value.is_integer():
            return int(value)
        # A column of float32 gives 0.1 as 0.10000000149011612.
        return float(str(narrow)) if float(narrow := np.float32(value)) == value else value
    if isinstance(value, str | datetime.date):
        text = as_moment(value)
        if text in ("true", "false", "TRUE", "FALSE"):
            return text.lower() == "true"
        return unicodedata.normalize("NFC", text.removesuffix("T00:00:00"))
    return value
