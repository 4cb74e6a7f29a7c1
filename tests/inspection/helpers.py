"""Run `tokpack inspect`, and read what it shows."""

from html.parser import HTMLParser
from pathlib import Path

import datasets
from click.testing import CliRunner

import tokpack
from tokpack.cli import app


def inspect(*arguments, **env):
    env = {"COLUMNS": "200", "FORCE_COLOR": None, "NO_COLOR": None, "TTY_COMPATIBLE": None} | env
    result = CliRunner().invoke(app, ["inspect", *arguments], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows_of(output):
    return output[output.index("\nRow ") + 1 :].splitlines()


class Page(HTMLParser):
    """A page's tags, its text, and the text of each span by its class."""

    def __init__(self, folder, *arguments):
        super().__init__()
        inspect(folder, "--html", "page.html", *arguments)
        self.tags, self.attributes, self.text, self.spans, self.span = set(), set(), "", [], None
        self.feed(Path("page.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()
        if tag == "span":
            self.span = [dict(attributes).get("class"), ""]
            self.spans.append(self.span)

    def handle_endtag(self, tag):
        self.span = None if tag == "span" else self.span

    def handle_data(self, data):
        self.text += data
        if self.span:
            self.span[1] += data


def export(**columns):
    tokpack.export(datasets.Dataset.from_dict({k: [v] for k, v in columns.items()}), out="out")
