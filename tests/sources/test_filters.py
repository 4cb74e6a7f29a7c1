import csv
import datetime
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokpack
from tokpack import TokpackError
from tokpack.sources.filters import as_filters

from support import call_cli, folder_files, write_jsonl, write_parquet

COLUMNS = {
    "score": [0.95, 0.5, None, 1.0, 0.9],
    "lang": ["en", "zh-CN", "no", "de", "en"],
    "safe": [True, False, True, None, False],
}
TEXTS = list("abcde")
RECORDS = [
    {"text": text} | {name: values[i] for name, values in COLUMNS.items() if values[i] is not None}
    for i, text in enumerate(TEXTS)
]


@pytest.mark.parametrize(
    "filters",
    [
        [("score", ">=", 0.9)],
        [("score", "!=", 0.5), ("lang", "=", "en")],
        [[("score", "<", 0.9)], [("lang", "in", {"de", "no"}), ("safe", "==", True)]],
        [("score", "not in", [0.5, 1.0])],
    ],
)
def test_every_format_keeps_what_pyarrow_keeps(read, filters):
    expected = pq.read_table(write_parquet("a.parquet", TEXTS, **COLUMNS), filters=filters)[
        "text"
    ].to_pylist()
    with Path("a.csv").open("w") as file:
        writer = csv.DictWriter(file, ["text", *COLUMNS])
        writer.writeheader()
        writer.writerows(RECORDS)
    assert 0 < len(expected) < 5
    for path in ("a.parquet", "a.csv", write_jsonl("a.jsonl", RECORDS)):
        assert read(path, filters=filters) == expected


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("score>=0.9", "ade"),
        ("score < .9", "b"),
        ("lang=zh-CN", "b"),
        ("lang == 'no'", "c"),
        ("lang in en,de", "ade"),
        ('lang not in ["en"]', "bcd"),
        ("safe=true", "ac"),
        ("lang != 'a and b=c'", "abcde"),
        ("score in [null]", "c"),
    ],
)
def test_a_condition_may_be_text(read, text, kept):
    assert "".join(read(write_jsonl("a.jsonl", RECORDS), filters=[text])) == kept


def test_nested_fields_and_dates(read):
    days = [datetime.date(2020 + i, 1, 1) for i in range(5)]
    path = write_parquet(
        "a.parquet", TEXTS, meta=[{"score": score} for score in COLUMNS["score"]], day=days
    )
    assert read(path, filters=["meta.score>=0.9", ("day", ">", days[0])]) == ["d", "e"]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        (("at", "==", datetime.date(2024, 1, 1)), "a"),
        (("at", ">", datetime.date(2024, 1, 1)), "bc"),
        (("at", "<", datetime.datetime(2024, 1, 1, 12)), "ab"),
        ("at>=2024-01-01 05:00:00", "bc"),
        ("at>=2024-01-01T05:00-02:00", "c"),
    ],
)
def test_times_compare_as_moments_however_they_are_written(read, condition, kept):
    times = [datetime.datetime(2024, 1, 1, hour) for hour in (0, 6, 18)]
    write_parquet("a.parquet", list("abcd"), at=[*times, None])
    Path("a.csv").write_text(f"text,at\na,2024-01-01\nb,{times[1]}\nc,{times[2].isoformat()}Z\nd,")
    for path in ("a.parquet", "a.csv"):
        assert "".join(read(path, filters=[condition])) == kept


def test_a_rare_column_can_be_filtered_by(read, caplog, monkeypatch):
    monkeypatch.setattr("tokpack.sources.reading._SEARCHED_BYTES", 10**6)
    late = write_jsonl("late.jsonl", [*["x" * 2000] * 3000, {"text": "z", "flag": "spam"}])
    assert read(late, filters="flag=spam") == ["z"] and not caplog.text
    assert len(read(late, filters="flag not in spam", unit_bytes=10**6)) == 3000
    assert "have no column 'flag'" in caplog.text
    assert read(late, filters="flag=spam", unit_bytes=10**6, on_bad_record="skip") == ["z"]


def test_filtered_records_are_counted_and_the_flag_is_in_the_card():
    path = write_jsonl("a.jsonl", RECORDS)
    call_cli(
        "build",
        "packed_text",
        path,
        "--filter",
        "score>=0.9",
        "--filter",
        "lang=en",
        "--out",
        "cli",
    )
    tokpack.build(
        "packed_text", path, filters=[("score", ">=", 0.9), ("lang", "==", "en")], out="python"
    )
    assert folder_files("cli") == folder_files("python")
    assert tokpack.ledger("cli")["train"]["skipped_by_reason"] == {"filtered": 3}
    assert (
        """--filter 'score >= 0.9' --filter 'lang == "en"'""" in Path("cli/README.md").read_text()
    )
    tokpack.verify("cli", against=path)


@pytest.mark.parametrize(
    ("path", "filters", "message"),
    [
        ("a.parquet", ["scroe>1"], "has no column 'scroe'. It has 'text', 'score'"),
        ("a.jsonl", ["scroe>1"], "have no column 'scroe'"),
        ("a.jsonl", ["lang>1"], "line 1 has 'en' in 'lang', which cannot be compared with 1"),
        ("a.jsonl", ["lang.x=1"], "have no column 'lang.x'"),
        ("a.jsonl", ["lang!=de and score>0"], "more than one condition"),
        ("a.jsonl", ["lang in en,de or safe"], "more than one condition"),
        ("a.jsonl", ["lang == it's or lang == that's"], "more than one condition"),
        ("a.jsonl", ['lang in "en, de'], "quote that does not enclose"),
        ("a.jsonl", ["score>=0,9"], "has a comma"),
        ("a.jsonl", ["score"], "Cannot read the filter"),
        ("a.jsonl", [("score", "~", 1)], "Cannot read the filter"),
    ],
)
def test_a_filter_that_cannot_work_is_refused(read, path, filters, message):
    write_parquet("a.parquet", TEXTS, **COLUMNS), write_jsonl("a.jsonl", RECORDS)
    with pytest.raises(TokpackError, match=message):
        read(path, filters=filters)


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ('"MIT, modified"', ["MIT, modified"]),
        ("'MIT, modified', BSD", ["MIT, modified", "BSD"]),
        ("""['a, b', "c, d", 1, '2']""", ["a, b", "c, d", 1, "2"]),
        ("('a, b',)", ["a, b"]),
        (r'"a \", or b", c', ['a ", or b', "c"]),
        (r'"C:\dir", c', [r"C:\dir", "c"]),
        ("'it's, too', b", ["it's, too", "b"]),
        ("it's,that's,dogs','90s", ["it's", "that's", "dogs'", "'90s"]),
        ("BSD,GPL (v2)", ["BSD", "GPL (v2)"]),
        ("[deleted],[removed]", ["[deleted]", "[removed]"]),
    ],
)
def test_a_list_may_quote_each_of_its_values(listed, values):
    assert as_filters(f"licence in {listed}") == as_filters(("licence", "in", values))


PIECES = st.sampled_from([*"a1 ,'\"\\[]()=<!\n", " in ", " not", " and ", "null"])
AWKWARD = st.lists(PIECES, max_size=6).map("".join)
VALUES = AWKWARD | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.dates()


@given(
    st.tuples(AWKWARD, st.sampled_from(["==", "!=", "<", ">="]), VALUES)
    | st.tuples(AWKWARD, st.sampled_from(["in", "not in"]), st.lists(VALUES | st.none()))
)
def test_the_text_of_a_condition_reads_back_as_that_condition(triple):
    ((condition,),) = as_filters(triple)
    assert as_filters(str(condition)) == ((condition,),)


def test_a_doubted_column_is_counted_in_the_ledger_and_warned_of_by_the_parent(tiny, caplog):
    path = write_jsonl("a.jsonl", ["1"] * 4)
    options = {"filters": "flag not in spam", "unit_bytes": 28, "workers": 2}
    tokpack.build("packed_text", path, tokenizer=tiny, out="out", **options)
    assert tokpack.ledger("out")["train"]["filter_columns_not_found"] == 1
    assert caplog.text.count("a.jsonl, line 1 and the unit's other records have no column") == 1
