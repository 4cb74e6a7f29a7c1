"""The command: its figures, the rows that it picks, its output and its errors."""

import re
from pathlib import Path

import pytest
from inspection.helpers import Page, inspect, rows_of

import tokpack
from tokpack import TokpackError

from support import folder_files, run_cli, write_jsonl

pytest_plugins = ["hub.client"]

HOSTILE = (
    "<script>alert(1)</script> [bold red]a[/] [/x] :smile: {{ 7*7 }} &amp; \x1b[31m\x9b\x07\r\u202e"
)
SPELLED = HOSTILE.encode("unicode_escape").decode()


def test_the_figures_are_those_of_the_chosen_split(build):
    build([1, 3, 4, 4, 20, 2], seq_len=10, validation_docs=1, short_rows="keep")
    output = inspect("out", "--rows", "none")
    assert re.search(r"text_tokens +32 +2\s", output) and "Row " not in output
    assert "Fill rate of train: 92.50%" in output  # 37 tokens in 4 rows of 10.
    bars = re.findall(r"^ +([\d-]+) +(\d+) *(■*) *$", output, re.MULTILINE)
    assert [(lengths, int(count), len(bar)) for lengths, count, bar in bars] == [
        ("1", 1, 13),
        ("2", 0, 0),
        ("3-4", 3, 40),
        ("5-8", 0, 0),
        ("9-16", 0, 0),
        ("17-32", 1, 13),
    ]
    assert "Fill rate of validation: 30.00%" in inspect("out", "--split", "validation")
    assert all(part in Page("out").text for part in ("92.50%", "17-32", "text_tokens322"))


def test_rows_are_found_across_shards_and_row_groups(monkeypatch):
    monkeypatch.setattr("tokpack.formats.format._ROW_GROUP_TOKENS", 12)
    path = write_jsonl("a.jsonl", [f"Row {i}" for i in range(40)])
    provenance = tokpack.build(
        "packed_text", path, seq_len=4, packing="none", unit_bytes=200, out="out", workers=1
    )
    assert len(provenance["splits"]["train"]["shards"]) > 2 and provenance["row_group_rows"] == 3

    def shown(*arguments):
        output = inspect("out", *arguments)
        assert re.findall(r"^Row (\d+)", output, re.M) == re.findall(
            r"^\|  Row (\d+)", output, re.M
        )
        return [int(number) for number in re.findall(r"^Row (\d+)", output, re.M)]

    assert shown() == [0, 39] and shown("--rows", "0--1") == list(range(40))
    assert shown("--rows", "-2, 5-7,6") == [5, 6, 7, 38]


def test_a_repository_is_read_one_row_group_at_a_time(hub, client):
    provenance = tokpack.build("synthetic", num_rows=4096, seq_len=1024, out="out", workers=1)
    shard = provenance["splits"]["train"]["shards"][0]
    assert shard["rows"] == 4 * provenance["row_group_rows"]
    hub.create("me/rows", {f"mock/{path}": data for path, data in folder_files("out").items()})
    output = client.shell("tokpack inspect me/rows --config mock --rows 1500", COLUMNS="200").stdout
    assert rows_of(output) == rows_of(inspect("out", "--rows", "1500"))
    read = sum(size for path, size in hub.served if path.endswith(".parquet"))
    assert 0.2 < read / shard["bytes"] < 0.3


def test_markup_and_escapes_stay_text():
    Path("[red]<b>").mkdir()
    out, path = "[red]<b>/\x1b[1mout", write_jsonl("a.jsonl", [HOSTILE])
    tokpack.build("packed_text", path, seq_len=64, out=out)
    for env in ({}, {"FORCE_COLOR": "1", "TERM": "xterm-256color"}):
        output = inspect(out, **env)
        assert "\x1b[31m" not in output and not re.search("[\x9b\x07\r\u202e]", output)
        plain = re.sub(r"\x1b\[[\d;]+m", "", output)
        assert SPELLED in plain and plain.startswith(r"[red]<b>/\x1b[1mout:")
    page = Page(out)
    assert ["text", SPELLED] in page.spans and r"[red]<b>/\x1b[1mout" in page.text
    assert not page.tags & {"script", "link", "img", "a", "iframe"} and "url(" not in page.text
    assert page.attributes <= {
        *("lang", "charset", "name", "content", "http-equiv", "class", "style", "aria-hidden")
    }


def test_a_legacy_encoding_does_not_stop_the_command():
    tokpack.build("packed_text", write_jsonl("a.jsonl", ["日本\nok"]), seq_len=16, out="out")
    assert "|  ??\\n\n|  ok" in run_cli("inspect", "out", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize("format", ["megatron", "nanogpt"])
def test_a_flat_format_shows_its_stream_of_tokens_and_no_fill_rate(build, format):
    build([3, 2], format=format)
    for text in (inspect("out"), Page("out").text):
        assert "a stream of tokens" in text and "3-4" in text and "text_tokens" in text
        assert "7 tokens, 2 documents" in text and "fill rate" not in text.lower()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out", "--rows", "2000"], "has 2,000 rows, numbered from 0"),
        (["out", "--rows", "-2001"], "has 2,000 rows"),
        (["out", "--rows", "3-1"], "Give numbers and rising ranges"),
        (["out", "--rows", "1:3"], "cannot take '1:3'"),
        (["out", "--rows", "0-1000"], "more than 1,000 rows"),
        (["out", "--split", "trian"], "Did you mean 'train'"),
        (["out", "--html", "no/page.html"], "Cannot write no/page.html"),
        (["out", "--revision", "v1"], "not a Hub repository"),
        (["nowhere"], "There is no folder nowhere"),
        (["out/data"], "has no provenance.json"),
    ],
)
def test_a_mistake_is_refused(arguments, message):
    tokpack.build("synthetic", num_rows=2000, seq_len=8, out="out", workers=1)
    with pytest.raises(TokpackError, match=message):
        inspect(*arguments)


@pytest.mark.parametrize("path", ["data/train-00000-of-00001.parquet", "tokenizer/tokenizer.json"])
def test_a_damaged_file_is_named(build, path):
    build([3])
    Path("out", path).write_bytes(b"damaged")
    with pytest.raises(TokpackError, match=f"Cannot read out/{path}: .* Run `tokpack verify`"):
        inspect("out")
