"""Most answers differ from an earlier one only in their values, and need no scan of their own.

    answer   {"city": "Oslo", "n": 7}
    pattern  {"city": "(text)", "n":( bare)}

A pattern is a scanned answer as a regular expression: its own bytes, with a group for each span. It knows
no JSON. The scan says what each span may hold, and whatever does not fit is scanned.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain


class AnswerPattern:
    def __init__(
        self, text: bytes, edges: Sequence[int], forms: Sequence[bytes], anchors: Sequence[int]
    ) -> None:
        """`edges` are the object's start, those of its spans, and its stop. `anchors` lie outside spans."""
        fixed = [re.escape(text[a:b]) for a, b in zip(edges[0::2], edges[1::2], strict=True)]
        groups = (b"(%b)%b" % pair for pair in zip(forms, fixed[1:], strict=True))
        self._pattern = re.compile(fixed[0] + b"".join(groups))
        nearest = [bisect_right(edges, anchor) - 1 for anchor in anchors]
        self._anchors = [(i, anchor - edges[i]) for i, anchor in zip(nearest, anchors, strict=True)]

    def fit(self, text: bytes, start: int, stop: int) -> tuple[list[int], list[int]] | None:
        """The edges and the anchors of the object at `start`, if it fits."""
        if not (found := self._pattern.match(text, start, stop)):
            return None
        edges = [start, *chain.from_iterable(found.regs[1:]), found.end()]
        return edges, [edges[index] + distance for index, distance in self._anchors]
