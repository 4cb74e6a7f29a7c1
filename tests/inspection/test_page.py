"""Which files `--html` may replace."""

from pathlib import Path

import pytest
from inspection.helpers import Page, inspect

from tokpack import TokpackError


@pytest.mark.parametrize(
    "content",
    [b"notes", b"\xff\0", b"<!DOCTYPE html>\n<title>Mine: tokpack inspect</title>", None],
)
def test_a_file_that_is_not_one_of_its_pages_is_not_replaced(build, content):
    build([3])
    path = Path("mine.html" if content else "out/provenance.json")
    path.write_bytes(content := content or path.read_bytes())
    with pytest.raises(TokpackError, match=f"{path} is not a page .* another --html"):
        inspect("out", "--html", str(path))
    assert path.read_bytes() == content


# How pages of version 0.1.0 start.
OLD_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>old: tokpack inspect</title>
"""


@pytest.mark.parametrize("before", ["", OLD_PAGE, OLD_PAGE.replace("\n", "\r\n")], ids=range(3))
def test_its_own_page_or_an_empty_file_is_replaced(build, before):
    build([3])
    Path("page.html").write_bytes(before.encode())
    assert "Row 0" in Page("out").text
    assert "Row 0" not in Page("out", "--rows", "none").text
