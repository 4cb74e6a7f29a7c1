"""Choose rows by number."""

import re

from tokpack.core.errors import TokpackError, counted, shorten

MOST_ROWS = 1000


def row_numbers(chosen: str | None, rows: int, split: str) -> list[int]:
    """`0,5-7,-1` among `rows` rows, in order and once each."""
    if chosen is None:
        return sorted({0, rows - 1}) if rows else []
    numbers: set[int] = set()
    for part in [] if chosen == "none" else chosen.split(","):
        match = re.fullmatch(r"(-?\d{1,18})(?:-(-?\d{1,18}))?", part.strip())
        ends = [int(end) for end in match.groups(match[1])] if match else []
        if not all(-rows <= end < rows for end in ends):
            raise TokpackError(
                f"The {split} split has {counted(rows, 'row')}, numbered from 0, so --rows cannot "
                f"take {part}."
            )
        if not ends or ends[0] % rows > ends[1] % rows:
            raise TokpackError(
                f"--rows cannot take {shorten(part)}. Give numbers and rising ranges, as in 0,5-7,-1."
            )
        numbers.update(range(ends[0] % rows, ends[1] % rows + 1)[: MOST_ROWS + 1])
        if len(numbers) > MOST_ROWS:
            raise TokpackError(f"--rows names more than {MOST_ROWS:,} rows. Choose fewer.")
    return sorted(numbers)
