import random

import pytest

from tokpack.processors.scaffold import outline
from tokpack.processors.scaffold.outline import InvalidAnswer, Outliner

FORM = 'So: {"a": "%s", "b":{"c": [%s,%s], "d": "%s"}, "n": "[[%s,%s]]"}%s'
# For each gap of the form: usual fillings, and those that change the outline or spoil the answer.
TEXTS = (
    ["x", "two words", "é: {", "x~", "~~"],
    ["", " ", "~ ", "x~ ", "x ", "\\", '\\"', "\\\\", "\\n", "\n", '", "a": "', '": "', "\\u003a"],
)
BARE = ["1", "-2.5e3", "true", "null~~"], [" 7", "  7", "", "01", "-", "nul", '"x"', "[]", "1,2"]
NUMBERS = (
    [" +01.50", " -9.25", " +3"],
    [
        "1",
        " 1.",
        " +1.",
        " +1.0e5",
        " +1.0e999",
        " +" + "9" * 400,
        "",
        " x",
        " +1.0\\u00655",
        " +1~",
    ],
)
GAPS = [TEXTS, BARE, BARE, TEXTS, NUMBERS, NUMBERS, (["", " ok"], [' {"z": 1}', "}"])]


def outcome(outliner, text, stop):
    try:
        return outliner.find(text, 2, stop)
    except InvalidAnswer as error:
        return str(error)


@pytest.mark.parametrize("spaced_fill", [False, True])
def test_cached_patterns_give_the_outlines_and_the_errors_of_a_scan(monkeypatch, spaced_fill):
    monkeypatch.setattr(outline, "_SCANS_PER_PATTERN", 9)
    rng, matched = random.Random(0), 0
    learning, scanning = (Outliner({"n": True}, "~", spaced_fill) for _ in range(2))
    monkeypatch.setattr(scanning, "_learn", lambda text, scanned: None)
    for _ in range(8000):
        text = (FORM % tuple(rng.choice(gap[rng.random() < 0.15]) for gap in GAPS)).encode()
        stop = len(text) - rng.choice([0] * 9 + [4])
        found = outcome(learning, text, stop)
        assert found == outcome(scanning, text, stop), text
        matched += not isinstance(found, str) and not found.forms
    assert matched > 500
